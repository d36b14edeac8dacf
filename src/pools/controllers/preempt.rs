//! Carries out preemption: marks the preemptor, then has the eviction engine remove its victims.
//!
//! The mark is a condition on the pod, so every replica keeps the freed units for it. The leader
//! does all this, except that any replica marks a pod whose possible nodes it alone has been told.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::budgets::Budgets;
use crate::api::keys::PREEMPTING;
use crate::cluster::meta::ObjectRef;
use crate::cluster::queue::{Next, Queue};
use crate::cluster::rest::{ApiError, PODS};
use crate::eviction::{Evictor, Grounds, Order};
use crate::pools::Allocator;
use crate::pools::decide::preempt::{Standing, Takeover};
use crate::pools::state::Change;
use crate::pools::state::line::Waiter;

const GROUNDS: Grounds = Grounds {
    source: "preemption",
    condition_reason: "PreemptionByBerth",
    condition_message: "Berth: preempting to give its units to a pod of higher priority",
    event_reason: "Preempted",
    respects_budgets: true,
};

const COALESCE: Duration = Duration::from_millis(200);
/// Budgets are not watched, so a choice that depends on them is looked at again.
const RECHECK: Duration = Duration::from_secs(5);
/// Choices made anew in one pass, each without the victims that budgets ruled out of the last.
const MAX_ROUNDS: usize = 8;

/// Each victim that the engine has an order for, with its preemptor.
type Orders = HashMap<ObjectRef, ObjectRef>;

pub fn start(allocator: &Arc<Allocator>, evictor: Evictor) {
    evictor.introduce(&GROUNDS);
    let queue = Queue::new("preemption");
    let changed = queue.clone();
    allocator.store.subscribe(move |change, _| {
        if matches!(change, Change::Planned | Change::Pod(_) | Change::Pool(_)) {
            changed.add_after((), COALESCE);
        }
    });
    let this = allocator.clone();
    allocator.context.tasks.spawn("preemption", async move {
        this.store.synced().await;
        let orders = Mutex::new(Orders::default());
        let on_taking_over = this.context.leadership.on_each_term(|| queue.add(()));
        let work = queue.run(1, |()| async { Ok(reconcile(&this, &evictor, &mut *orders.lock().await).await?) });
        tokio::join!(on_taking_over, work);
    });
}

async fn reconcile(this: &Allocator, evictor: &Evictor, orders: &mut Orders) -> Result<Next, ApiError> {
    let mut standing =
        Standing { chosen: orders.keys().map(|victim| victim.uid.clone()).collect(), ..Standing::default() };
    let leads = this.context.leadership.is_leader();
    let may_mark = |waiter: &Waiter| leads || waiter.offered.is_some();
    let concerned =
        this.store.read(|state| state.has_preemption() && state.line.iter().any(|(_, waiter)| may_mark(waiter)));
    let mut takeovers = if concerned { choose(this, &mut standing).await? } else { Vec::new() };
    let marked = this.store.read(|state| {
        state.pods.preemptors().map(|pod| (pod.object.clone(), pod.preempting_on.clone())).collect::<HashMap<_, _>>()
    });
    if !leads {
        takeovers.retain(|Takeover { pod, .. }| {
            !marked.contains_key(pod) && this.store.read(|state| state.line.get(&pod.uid).is_some_and(may_mark))
        });
    }
    let is_marked =
        |takeover: &&Takeover| marked.get(&takeover.pod).is_some_and(|node| node.as_ref() == Some(&takeover.node));

    // Nobody is evicted until the mark is in place, or a replacement could take the freed unit.
    let wanted = takeovers
        .iter()
        .filter(is_marked)
        .flat_map(|takeover| takeover.victims.iter().map(|victim| (victim.clone(), takeover.pod.clone())));
    let old = std::mem::replace(orders, wanted.collect());
    old.keys().filter(|victim| !orders.contains_key(victim)).for_each(|victim| evictor.cancel(victim, &GROUNDS));
    for (victim, pod) in orders.iter().filter(|(victim, _)| !old.contains_key(victim)) {
        // Another team's pod names are not for this namespace's Events.
        let message = format!("its units go to a pod of higher priority (UID {})", pod.uid);
        evictor.schedule(victim, Order { grounds: &GROUNDS, due: Timestamp::now(), message, version: None });
    }

    for Takeover { pod, node, victims } in takeovers.iter().filter(|takeover| !is_marked(takeover)) {
        let message = format!("holders of lower priority are making room on node {node}");
        let condition = json!({"type": PREEMPTING, "status": "True", "reason": "LowerPriority", "message": message, "lastTransitionTime": Time(Timestamp::now())});
        patch_condition(this, pod, condition).await?;
        this.context.events.normal(
            PODS,
            pod,
            "Preempting",
            format!("Holders of lower priority to evict: {}", victims.len()),
        );
    }
    for pod in marked.keys().filter(|pod| leads && !takeovers.iter().any(|takeover| takeover.pod == **pod)) {
        // While it is being bound, a patch would only fail its Binding.
        if this.store.read(|state| state.line.get(&pod.uid).is_none_or(|waiter| !waiter.binding)) {
            patch_condition(this, pod, json!({"type": PREEMPTING, "$patch": "delete"})).await?;
        }
    }
    Ok(if orders.is_empty() && standing.protected.is_empty() { Next::Done } else { Next::After(RECHECK) })
}

/// The takeovers whose victims can all be evicted within their disruption budgets.
async fn choose(this: &Allocator, standing: &mut Standing) -> Result<Vec<Takeover>, ApiError> {
    let mut budgets = Budgets::new(&this.context.rest);
    let mut takeovers = Vec::new();
    for _ in 0..MAX_ROUNDS {
        takeovers = this.store.read(|state| state.takeovers(standing));
        let victims: Vec<&ObjectRef> = takeovers.iter().flat_map(|takeover| &takeover.victims).collect();
        let protected = budgets.protected(&victims).await?;
        if protected.is_empty() {
            break;
        }
        standing.protected.extend(protected);
    }
    takeovers.retain(|takeover| takeover.victims.iter().all(|victim| !standing.protected.contains(&victim.uid)));
    Ok(takeovers)
}

async fn patch_condition(this: &Allocator, pod: &ObjectRef, condition: Value) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}});
    let path = PODS.one(&pod.namespace, &pod.name).join("status");
    match this.context.rest.merge_lists(path, &patch).await {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}
