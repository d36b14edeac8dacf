//! Carries out preemption: marks the preemptor, then has the eviction engine remove its victims.
//!
//! The mark is a condition on the pod, so every replica keeps the freed units for it. The leader
//! does all this, except that any replica marks a pod whose possible nodes it alone has been told.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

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
/// Where reading the budgets takes long, they are left alone for this many times as long.
const REST_FACTOR: u32 = 20;

/// What one pass leaves for the next.
#[derive(Default)]
struct Memory {
    /// Each victim that the engine has an order for, with its preemptor.
    orders: HashMap<ObjectRef, ObjectRef>,
    standing: Standing,
    /// Until then, those whom budgets have ruled out stay so.
    protected_until: Option<Instant>,
    /// The preemptors that have been told that a budget is in their way.
    blocked: HashSet<ObjectRef>,
}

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
        let memory = Mutex::new(Memory::default());
        let on_taking_over = this.context.leadership.on_each_term(|| queue.add(()));
        let work = queue.run(1, |()| async { Ok(reconcile(&this, &evictor, &mut *memory.lock().await).await?) });
        tokio::join!(on_taking_over, work);
    });
}

async fn reconcile(this: &Allocator, evictor: &Evictor, memory: &mut Memory) -> Result<Next, ApiError> {
    if memory.protected_until.take_if(|until| *until <= Instant::now()).is_some() {
        memory.standing.protected.clear();
    }
    let leads = this.context.leadership.is_leader();
    let may_mark = |waiter: &Waiter| leads || waiter.offered.is_some();
    let concerned =
        this.store.read(|state| state.has_preemption() && state.line.iter().any(|(_, waiter)| may_mark(waiter)));
    let mut takeovers = if concerned { choose(this, memory).await? } else { Vec::new() };
    let marked = this.store.read(|state| {
        state.pods.preemptors().map(|pod| (pod.object.clone(), pod.preempting_on.clone())).collect::<HashMap<_, _>>()
    });
    if !leads {
        takeovers.retain(|Takeover { pod, .. }| {
            !marked.contains_key(pod) && this.store.read(|state| state.line.get(&pod.uid).is_some_and(may_mark))
        });
    }

    // Nobody is evicted until the mark is in place, or a replacement could take the freed unit.
    // A dry run marks nobody, since that would change who is served.
    let (ready, unmarked): (Vec<&Takeover>, Vec<_>) = takeovers.iter().partition(|takeover| {
        evictor.is_dry_run() || marked.get(&takeover.pod).is_some_and(|node| node.as_ref() == Some(&takeover.node))
    });
    memory.give_orders(evictor, &ready);
    for takeover in unmarked {
        mark(this, takeover).await?;
    }
    let keeps_mark = |pod: &ObjectRef| !evictor.is_dry_run() && takeovers.iter().any(|takeover| takeover.pod == *pod);
    for pod in marked.keys().filter(|pod| leads && !keeps_mark(pod)) {
        // While it is being bound, a patch would only fail its Binding.
        if this.store.read(|state| state.line.get(&pod.uid).is_none_or(|waiter| !waiter.binding)) {
            patch_condition(this, pod, json!({"type": PREEMPTING, "$patch": "delete"})).await?;
        }
    }
    Ok(match memory.protected_until {
        Some(until) => Next::After(until.saturating_duration_since(Instant::now())),
        None if memory.orders.is_empty() => Next::Done,
        None => Next::After(RECHECK),
    })
}

impl Memory {
    /// Makes the engine's orders those for these takeovers' victims.
    fn give_orders(&mut self, evictor: &Evictor, takeovers: &[&Takeover]) {
        let wanted = takeovers
            .iter()
            .flat_map(|takeover| takeover.victims.iter().map(|victim| (victim.clone(), takeover.pod.clone())));
        let old = std::mem::replace(&mut self.orders, wanted.collect());
        self.standing.chosen = self.orders.keys().map(|victim| victim.uid.clone()).collect();
        old.keys()
            .filter(|victim| !self.orders.contains_key(victim))
            .for_each(|victim| evictor.cancel(victim, &GROUNDS));
        for (victim, pod) in self.orders.iter().filter(|(victim, _)| !old.contains_key(victim)) {
            // Another team's pod names are not for this namespace's Events.
            let message = format!("its units go to a pod of higher priority (UID {})", pod.uid);
            evictor.schedule(victim, Order { grounds: &GROUNDS, due: Timestamp::now(), message, version: None });
        }
    }
}

/// The takeovers whose victims can all be evicted within their disruption budgets.
async fn choose(this: &Allocator, memory: &mut Memory) -> Result<Vec<Takeover>, ApiError> {
    let (started, mut budgets) = (Instant::now(), Budgets::new(&this.context.rest));
    let mut takeovers = this.store.read(|state| state.takeovers(&memory.standing));
    let mut hopeful: HashSet<ObjectRef> = takeovers.iter().map(|takeover| takeover.pod.clone()).collect();
    // Each round rules out at least one more victim, so the rounds end.
    loop {
        let victims: Vec<&ObjectRef> = takeovers.iter().flat_map(|takeover| &takeover.victims).collect();
        let protected = budgets.protected(&victims).await?;
        if protected.is_empty() {
            break;
        }
        memory.standing.protected.extend(protected);
        takeovers = this.store.read(|state| state.takeovers(&memory.standing));
        tokio::task::yield_now().await;
    }
    if !memory.standing.protected.is_empty() {
        memory.protected_until.get_or_insert(Instant::now() + RECHECK.max(started.elapsed() * REST_FACTOR));
    }
    hopeful.retain(|pod| takeovers.iter().all(|takeover| takeover.pod != *pod));
    this.store.read(|state| {
        hopeful.retain(|pod| state.line.get(&pod.uid).is_some_and(|waiter| waiter.turn.is_none()));
        memory.blocked.retain(|pod| state.line.get(&pod.uid).is_some());
    });
    for pod in hopeful.iter().filter(|pod| memory.blocked.insert((*pod).clone())) {
        let message = "Holders of lower priority could make room, but a PodDisruptionBudget forbids evicting them";
        this.context.events.warning(PODS, pod, "PreemptionBlocked", message);
    }
    Ok(takeovers)
}

async fn mark(this: &Allocator, Takeover { pod, node, victims }: &Takeover) -> Result<(), ApiError> {
    // Every replica reads the node from the message's last word.
    let message = format!("holders of lower priority are making room on node {node}");
    let condition = json!({"type": PREEMPTING, "status": "True", "reason": "LowerPriority", "message": message, "lastTransitionTime": Time(Timestamp::now())});
    patch_condition(this, pod, condition).await?;
    let message = format!("Holders of lower priority to evict: {}", victims.len());
    this.context.events.normal(PODS, pod, "Preempting", message);
    Ok(())
}

async fn patch_condition(this: &Allocator, pod: &ObjectRef, condition: Value) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}});
    let path = PODS.one(&pod.namespace, &pod.name).join("status");
    match this.context.rest.merge_lists(path, &patch).await {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}
