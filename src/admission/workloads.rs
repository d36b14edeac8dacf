//! Finds the Workload of a pod whose controller belongs to something that Kueue queues, as a JobSet's Jobs do.

use serde::Deserialize;

use crate::Name;
use crate::allocator::Allocator;
use crate::api::keys::QUEUED_AS;
use crate::api::path::{JOBS, Kind};
use crate::model::pod::{Owner, Pod, PodMeta};
use crate::server::review::{Denial, Patch};

/// The kinds that stand between a pod and the owner of its Workload.
const BETWEEN: [Kind; 3] = [
    JOBS,
    Kind::new("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets"),
    Kind::new("ray.io/v1", "RayCluster", "rayclusters"),
];

#[derive(Deserialize)]
struct Owned {
    metadata: PodMeta,
}

/// Only the owners count. What the pod says itself may have been copied.
pub async fn note_owner(patch: &mut Patch, allocator: &Allocator, pod: &Pod) -> Result<(), Denial> {
    match queued_ancestor(allocator, pod).await? {
        Some(uid) => patch.add(&["metadata", "annotations", QUEUED_AS], uid),
        None if pod.annotation(QUEUED_AS).is_some() => patch.remove(&["metadata", "annotations", QUEUED_AS]),
        None => {}
    }
    Ok(())
}

async fn queued_ancestor(allocator: &Allocator, pod: &Pod) -> Result<Option<Name>, Denial> {
    let is_queued = |owner: &Owner| allocator.store.facts(|facts| facts.workloads.owned_by(&owner.uid).is_some());
    let has_checks = allocator.store.facts(|facts| !facts.workloads.checks.is_empty());
    let mut owner = pod.metadata.controller().filter(|owner| has_checks && !is_queued(owner)).cloned();
    for _ in BETWEEN {
        let Some((child, kind)) =
            owner.and_then(|it| BETWEEN.iter().find(|kind| kind.kind == it.kind).map(|kind| (it, kind)))
        else {
            break;
        };
        let found = match allocator.context.client.get::<Owned>(kind.one(&pod.metadata.namespace, &child.name)).await {
            Err(error) if error.is_transient() => {
                return Err(Denial::unavailable(format!(
                    "Berth cannot read the pod's {}; try again: {error}",
                    kind.kind
                )));
            }
            read => read.ok().flatten().filter(|found| found.metadata.uid == child.uid),
        };
        owner = found.and_then(|found| found.metadata.controller().cloned());
        if let Some(queued) = owner.as_ref().filter(|owner| is_queued(owner)) {
            return Ok(Some(queued.uid.clone()));
        }
    }
    Ok(None)
}
