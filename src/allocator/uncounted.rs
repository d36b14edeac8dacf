//! Confirms which pods run without Holds, makes lost Holds again, and tells the pods' owners.
//!
//! Every replica confirms for itself, since its metrics say what it knows. The leader writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::WORKERS;
use crate::Name;
use crate::allocator::Allocator;
use crate::api::hold::HoldSpec;
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::cluster::client::ApiError;
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::State;
use crate::facts::Change;
use crate::facts::uncounted::{Certainty, UncountedPod};
use crate::facts::usage::Usage;
use crate::model::pod::Pod;
use crate::model::shape::Shape;
use crate::plan::assess::reason::units;

/// Watches seldom differ by this much, so a healthy cluster costs no reads.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn start(allocator: &Arc<Allocator>) {
    let queue = Queue::new("uncounted");
    let changed = queue.clone();
    allocator.store.subscribe(move |change, _| {
        if *change == Change::Uncounted {
            changed.add_after((), PATIENCE);
        }
    });
    let this = allocator.clone();
    allocator.context.tasks.spawn("uncounted", async move {
        this.store.synced().await;
        let warned = Mutex::default();
        queue.add_after((), PATIENCE);
        queue.run(1, |()| async { Ok(review(&this, &mut *warned.lock().await).await?) }).await;
    });
}

/// `warned` has the UIDs of the pods that have had their Event.
async fn review(this: &Allocator, warned: &mut BTreeSet<Name>) -> Result<Next, ApiError> {
    // A Pool or Claim that one of them names may have come into being.
    this.store.update(|state| {
        let uids: Vec<Name> = state.uncounted.all().map(|each| each.pod.uid.clone()).collect();
        uids.iter().for_each(|uid| state.edit().recount(uid, Instant::now()));
        warned.retain(|uid| state.uncounted.contains(uid));
    });
    confirm(this).await?;
    if this.context.leadership.is_leader() {
        let restored = restore(this).await;
        this.store.read(|state| {
            for each in state.uncounted.confirmed().filter(|each| warned.insert(each.pod.uid.clone())) {
                warn_of(this, each);
            }
        });
        restored?;
    }
    Ok(if this.store.read(|state| state.uncounted.all().next().is_some()) { Next::After(PATIENCE) } else { Next::Done })
}

/// Reads the Holds and Claims of the suspects, and then the pods. One that still runs had no Hold while it ran.
async fn confirm(this: &Allocator) -> Result<(), ApiError> {
    let is_due = |each: &&UncountedPod| {
        !each.gaps.is_empty() && matches!(each.certainty, Certainty::Suspected(since) if since.elapsed() >= PATIENCE)
    };
    let suspects: Vec<UncountedPod> = this.store.read(|state| state.uncounted.all().filter(is_due).cloned().collect());
    let holds = || suspects.iter().flat_map(|each| &each.gaps).map(|gap| &gap.hold);
    let (claims, pools): (BTreeSet<&ObjectRef>, BTreeSet<&Name>) =
        (holds().filter_map(HoldSpec::claim).collect(), holds().map(|hold| &hold.pool).collect());
    for claim in claims {
        this.ledger.reread_claim(claim).await?;
    }
    for pool in pools {
        this.ledger.reread_pool(pool).await?;
    }
    let reads: Vec<_> = suspects.iter().map(|each| confirm_pod(this, &each.pod)).collect();
    futures::stream::iter(reads).buffer_unordered(WORKERS).try_collect().await
}

async fn confirm_pod(this: &Allocator, pod: &ObjectRef) -> Result<(), ApiError> {
    if this.store.read(|state| state.uncounted.contains(&pod.uid)) {
        let found: Option<Pod> = this.context.client.get(PODS.one(&pod.namespace, &pod.name)).await?;
        let running = found.filter(|found| found.metadata.uid == pod.uid && !found.is_finished());
        this.store.update(|state| {
            // The step for which it had the units may have ended.
            running.iter().for_each(|found| state.edit().observe_pod(found, &Shape::of(found)));
            state.edit().settle_suspicion(&pod.uid, running.is_some(), Instant::now());
        });
    }
    Ok(())
}

/// A pod that ends meanwhile has its new Hold released like any other.
async fn restore(this: &Allocator) -> Result<(), ApiError> {
    let lost = this.store.read(lost_holds);
    let writes: Vec<_> = lost.iter().map(|(name, (hold, pods))| restore_hold(this, name, hold, pods)).collect();
    futures::stream::iter(writes).buffer_unordered(WORKERS).try_collect().await
}

async fn restore_hold(this: &Allocator, name: &Name, hold: &HoldSpec, pods: &[ObjectRef]) -> Result<(), ApiError> {
    match this.ledger.create_hold(hold).await {
        Err(error) if error.is_conflict() => return Ok(()),
        outcome => outcome?,
    };
    for pod in pods {
        warn!(%pod, hold = %name, "made a lost Hold again");
        let message = format!("Hold {name} was removed while this pod ran, and has been made again");
        this.context.events.warning(PODS, pod, "HoldRestored", message);
    }
    Ok(())
}

/// By name: the Holds whose units are still free, each with its pods.
fn lost_holds(state: &State) -> BTreeMap<Name, (HoldSpec, Vec<ObjectRef>)> {
    let mut lost = BTreeMap::<Name, (HoldSpec, Vec<ObjectRef>)>::new();
    for UncountedPod { pod, gaps, .. } in state.uncounted.confirmed() {
        for hold in gaps.iter().filter(|gap| gap.restorable).map(|gap| &gap.hold) {
            // Tokens have no name to be taken, so they are free if the pool has room for them.
            let has_room = |usage: &Usage| hold.count.is_none() || usage.free(usage.domain(&hold.node_name), &[]) >= 0;
            let offered =
                state.pools.get(&hold.pool).is_some_and(|pool| pool.usage.offers(hold) && has_room(&pool.usage));
            if !offered || state.holds.get(&hold.name()).is_some() {
                continue;
            }
            // Nobody knows who has used it before, so it will rest.
            let first = || (HoldSpec { pods: Vec::new(), former_users: None, ..hold.clone() }, Vec::new());
            let (restored, pods) = lost.entry(hold.name()).or_insert_with(first);
            if restored.holder == hold.holder {
                restored.pods.extend(hold.pods.iter().cloned());
                pods.push(pod.clone());
            }
        }
    }
    lost
}

fn warn_of(this: &Allocator, each: &UncountedPod) {
    let lacks: Vec<String> =
        each.units().iter().map(|(pool, count)| format!("{} of pool {pool}", units(*count))).collect();
    let lacks = lacks.join(" and ");
    warn!(pod = %each.pod, "runs with no Hold for {lacks}");
    let message = format!(
        "Runs with no Hold for {lacks}: it was bound around Berth, or its Hold was removed. \
         That many count as used until it ends. Delete the pod, and make it again to have it counted"
    );
    this.context.events.warning(PODS, &each.pod, "Uncounted", message);
}
