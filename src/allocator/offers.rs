//! Holds preemption to the scheduler's word on where a pod can run: asks for it before a node is
//! chosen, and ends a preemption whose node the scheduler then refuses.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use tokio::time::Instant;
use tracing::debug;

use crate::allocator::Allocator;
use crate::api::keys::{PREEMPTING, PREEMPTION_FAILED};
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::backoff::Backoff;
use crate::cluster::client::ApiError;
use crate::dispatch::preemption::{Preemptor, Refused};
use crate::facts::asker::Gated;
use crate::hash::HashMap;

/// The scheduler tries every waiting pod each 5 minutes anyway.
const PAUSE: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(300) };

/// The pods that the scheduler has been asked to try, each with when it may be asked again, and how often it was.
#[derive(Default)]
pub struct Inquiries(HashMap<ObjectRef, (Instant, u32)>);

impl Inquiries {
    /// Wakes these pods, so that the scheduler offers them nodes, and forgets all others.
    pub async fn ask(&mut self, this: &Allocator, unsure: &[&Preemptor]) {
        self.0.retain(|pod, _| unsure.iter().any(|each| each.object == *pod));
        for Preemptor { object: pod, node, .. } in unsure {
            let asked = match self.0.get(pod) {
                Some((due, _)) if *due > Instant::now() => continue,
                known => known.map_or(0, |(_, asked)| *asked),
            };
            self.0.insert(pod.clone(), (Instant::now() + PAUSE.after(asked), asked + 1));
            let wake = this.store.update(|state| {
                state.dispatch.open_gate(&pod.uid);
                let was_sampled = state.dispatch.get(&pod.uid)?.offered.as_ref().is_some_and(|offer| offer.is_sample);
                let pod = state.pods.get(&pod.uid).filter(|pod| pod.gated == Gated::No)?;
                Some((pod.version, was_sampled.then_some(node)))
            });
            let Some((version, nominee)) = wake else { continue };
            if let Err(error) = this.ledger.nudge(pod, version, nominee).await {
                debug!(%pod, "cannot wake the pod to learn its nodes: {error}");
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.values().map(|(due, _)| *due).min()
    }
}

/// Any replica does this, since only the one that the scheduler talks to may know.
pub async fn end_refused(this: &Allocator, Refused { pod, node, evicted }: &Refused) -> Result<(), ApiError> {
    let message = match node.as_str() {
        "" => "This pod could not be given the units that were freed for it. It waits for free units and evicts \
               nobody else; see its Events for the cause, then make the pod again"
            .into(),
        _ => format!(
            "This pod could not be placed on node {node}, where holders were evicted for it. It waits for free \
             units and evicts nobody else; see its PodScheduled condition for the cause, then make the pod again"
        ),
    };
    let mut conditions = vec![json!({"type": PREEMPTING, "$patch": "delete"})];
    conditions.extend(evicted.then(|| {
        json!({"type": PREEMPTION_FAILED, "status": "True", "reason": "NodeRefused", "message": message, "lastTransitionTime": Time(crate::clock::now())})
    }));
    let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": conditions}});
    match this.context.client.merge_lists(PODS.one(&pod.namespace, &pod.name).join("status"), &patch).await {
        Ok(()) if *evicted => this.context.events.warning(PODS, pod, "PreemptionFailed", message),
        Err(error) if !error.is_not_found() => return Err(error),
        _ => {}
    }
    Ok(())
}
