//! Cuts short the grace period of a pod whose time is up, which would otherwise let it keep its units for as long as it liked.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::Evictor;
use super::rights::{may_not_delete_pods, withholds_deletion};
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::cluster::queue::{Next, Queue};
use crate::facts::{Change, Facts};
use crate::runtime::{Context, Store};

/// Most pods have ended by then, and are forgotten.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub fn start(context: &Context, evictor: &Evictor, store: Store) {
    if evictor.is_dry_run() {
        return;
    }
    let (queue, owned) = (Queue::new("overstays"), context.clone());
    let changed = queue.clone();
    store.subscribe(move |change, facts| match change {
        Change::Pod(pod) if last_moment(facts, pod).is_some() => changed.add_after(pod.clone(), LONGEST_WAIT),
        _ => {}
    });
    context.tasks.spawn("overstays", async move {
        store.synced().await;
        let look_at_all = || {
            store.read(|facts| {
                facts.pods.askers().filter(|pod| pod.terminating).for_each(|pod| queue.add(pod.object.clone()))
            })
        };
        queue.run_as_leader(&owned.leadership, look_at_all, 1, |pod| hasten(&owned, &store, pod)).await;
    });
}

fn last_moment(facts: &Facts, object: &ObjectRef) -> Option<Timestamp> {
    let pod = facts.pods.get(&object.uid).filter(|pod| pod.terminating)?;
    let of_claims = facts.claims.of_pod(&object.uid).filter_map(|claim| claim.granted_limit());
    of_claims.chain(facts.pod_limit(pod).map(|(limit, _)| limit)).map(|limit| limit.last_moment()).min()
}

async fn hasten(context: &Context, store: &Store, pod: ObjectRef) -> anyhow::Result<Next> {
    let Some(due) = store.read(|facts| last_moment(facts, &pod)) else { return Ok(Next::Done) };
    if let Some(left) = crate::clock::until(due) {
        return Ok(Next::After(left.min(LONGEST_WAIT)));
    }
    // With 0 the pod would go before its processes have.
    let options = json!({"gracePeriodSeconds": 1, "preconditions": {"uid": pod.uid}});
    match context.client.delete_with(PODS.one(&pod.namespace, &pod.name), &options).await {
        Err(error) if withholds_deletion(&error) => anyhow::bail!(may_not_delete_pods(&pod.namespace)),
        Err(error) if !error.is_not_found() && !error.is_conflict() => Err(error.into()),
        _ => Ok(Next::Done),
    }
}
