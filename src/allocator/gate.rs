//! The gate behind which the tail of a long line waits: who gets it, why they wait, and its lifting.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;
use tracing::warn;

use super::{Allocator, WORKERS};
use crate::Name;
use crate::api::keys::LINE_GATE;
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::State;
use crate::dispatch::{Gate, Signal, TURN, Waiter};
use crate::facts::asker::{Gated, REASON_PREFIX};
use crate::hash::HashMap;
use crate::model::shape::Shape;
use crate::plan::Who;

const REVIEW_INTERVAL: Duration = Duration::from_secs(60);
const AFTER_A_FAILED_REVIEW: Duration = Duration::from_secs(5);
/// The leader may be gone, so its patch has this long to show.
const FOR_THE_LEADER: Duration = Duration::from_millis(250);
/// A pod that gets its units before scheduling is gated even if they are free, and then needs no reason.
const UNLESS_SERVED_WITHIN: Duration = Duration::from_millis(500);

/// Few, so that a flood of new pods leaves the API server time for binds.
const EXPLAINERS: usize = 2;

/// A namespace in which a lift was refused gets no gates for this long.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(600);

/// Where a gate could be lifted again.
#[derive(Default)]
pub struct Rights(Mutex<KnownRights>);

#[derive(Default)]
struct KnownRights {
    may_patch_pods: bool,
    /// When a lift was last refused, by namespace.
    refusals: HashMap<Name, Instant>,
}

impl Allocator {
    /// Whether the webhook should give this new pod the gate.
    pub fn should_gate(&self, shape: &Shape, priority: i32) -> bool {
        let may_lift = {
            let rights = self.gate_rights.0.lock();
            rights.may_patch_pods && !rights.refusals.contains_key(&shape.namespace)
        };
        may_lift && self.gatekeeper.gates(shape, priority)
    }
}

pub fn start(allocator: &Arc<Allocator>) {
    let (lifts, reasons) = (Queue::new("lift"), Queue::new("gate-reason"));
    let (queues, leadership) = ((lifts.clone(), reasons.clone()), allocator.context.leadership.clone());
    allocator.store.subscribe_to_line(move |signal, state| match signal {
        Signal::Lift(pod) if leadership.is_leader() => queues.0.add(pod.clone()),
        Signal::Lift(pod) => queues.0.add_after(pod.clone(), FOR_THE_LEADER),
        Signal::Gated(pod) if state.dispatch.get(&pod.uid).is_some_and(|waiter| waiter.shape.is_nodeless()) => {
            queues.1.add_after(pod.clone(), UNLESS_SERVED_WITHIN);
        }
        Signal::Gated(pod) => queues.1.add(pod.clone()),
        _ => {}
    });
    let this = allocator.clone();
    allocator.context.tasks.spawn("gate", async move {
        let work = async {
            this.store.synced().await;
            let requeue_all = || this.store.read(|state| unexplained(state).for_each(|pod| reasons.add(pod.clone())));
            let explaining =
                reasons.run_as_leader(&this.context.leadership, requeue_all, EXPLAINERS, |pod| explain(&this, pod));
            tokio::join!(lifts.run(WORKERS, |pod| lift(&this, pod)), explaining)
        };
        tokio::join!(review_rights(&this), work);
    });
}

async fn review_rights(this: &Allocator) {
    let mut warned = this.store.read(|state| state.dispatch.front_length == 0);
    loop {
        let allowed = this.context.client.may_in("patch", PODS, "").await;
        allowed.iter().for_each(|allowed| this.gate_rights.0.lock().may_patch_pods = *allowed);
        this.gate_rights.0.lock().refusals.retain(|_, refused| refused.elapsed() < AFTER_A_REFUSAL);
        if matches!(allowed, Ok(false)) && !std::mem::replace(&mut warned, true) {
            warn!(
                "no pod gets the gate {LINE_GATE}, so long lines are slow; apply this release's roles, which allow `patch` on pods"
            );
        }
        tokio::time::sleep(if allowed.is_ok() { REVIEW_INTERVAL } else { AFTER_A_FAILED_REVIEW }).await;
    }
}

async fn lift(this: &Allocator, pod: ObjectRef) -> anyhow::Result<Next> {
    if !this.store.read(|state| state.dispatch.get(&pod.uid).is_some_and(|waiter| waiter.gate == Gate::Opening)) {
        return Ok(Next::Done);
    }
    let lifted = this.context.client.lift_gate(&pod, LINE_GATE).await;
    if let Some(error) = lifted.as_ref().err().filter(|error| error.is_refusal()) {
        this.gate_rights.0.lock().refusals.insert(pod.namespace.clone(), Instant::now());
        let (has_turn, is_news) = this.store.read(|state| {
            (
                state.dispatch.has_turn(&pod.uid),
                state.dispatch.get(&pod.uid).is_some_and(|waiter| waiter.failure.is_none()),
            )
        });
        if is_news {
            this.context.events.warning(
                PODS,
                &pod,
                "GateNotLifted",
                format!("Cannot lift the gate {LINE_GATE}: {error}"),
            );
        }
        // Each of its turns brings it back here.
        if !has_turn {
            return Ok(Next::Done);
        }
    }
    this.note_wake(&pod, lifted)
}

fn unexplained(state: &State) -> impl Iterator<Item = &ObjectRef> {
    let gated = state.pods.askers().filter(|pod| pod.gated == Gated::InLine && !pod.has_reason);
    gated.map(|pod| &pod.object)
}

/// Puts Berth's reason where the scheduler would have. It is written once, since a long line has many.
async fn explain(this: &Allocator, pod: ObjectRef) -> anyhow::Result<Next> {
    let due = this.store.read(|state| {
        let stays_gated = |waiter: &&Waiter| waiter.gate == Gate::Closed || waiter.shape.is_nodeless();
        let waiter = state.dispatch.get(&pod.uid).filter(stays_gated)?;
        let asker = state.pods.get(&pod.uid).filter(|asker| !asker.has_reason)?;
        let holdup = state.outlook().holdup(&waiter.shape, Who::Pod, &pod.uid);
        let behind = || format!("others wait ahead of it for pool {}", waiter.pools.join(" and "));
        let message = match (holdup, waiter.shape.is_nodeless()) {
            // It is about to have its units, and this write would fail that.
            (None, true) => None,
            (Some(reason), true) => {
                Some(format!("{reason}. It waits in line, and is let through the gate with its units"))
            }
            (reason, false) => Some(format!(
                "{}. It waits in line, and is let through the gate by its turn",
                reason.unwrap_or_else(behind)
            )),
        };
        Some((asker.version, message))
    });
    let Some((version, message)) = due else { return Ok(Next::Done) };
    let Some(message) = message.map(|message| format!("{REASON_PREFIX}{message}")) else {
        return Ok(Next::After(TURN));
    };
    let condition = json!({"type": "PodScheduled", "status": "False", "reason": "SchedulingGated", "message": message});
    let patch = json!({"metadata": {"resourceVersion": version}, "status": {"conditions": [condition]}});
    match this.context.client.merge_lists(PODS.one(&pod.namespace, &pod.name).join("status"), &patch).await {
        Err(error) if error.is_conflict() || error.is_transient() => Err(error.into()),
        _ => Ok(Next::Done),
    }
}
