//! Carries out preemption: marks the preemptor, then has the eviction engine remove its victims.
//!
//! The mark is a condition on the pod, so every replica keeps the freed units for it. The leader
//! does all this, except that any replica marks a pod whose possible nodes it alone has been told.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::budgets::Budgets;
use super::offers::{Inquiries, end_refused};
use super::reach::Reach;
use super::victims::Victims;
use crate::Name;
use crate::allocator::Allocator;
use crate::api::keys::PREEMPTING;
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::backoff::Backoff;
use crate::cluster::client::ApiError;
use crate::cluster::queue::{Next, Queue};
use crate::eviction::{Evictor, may_not_delete_pods};
use crate::facts::Change;
use crate::hash::{HashMap, HashSet};
use crate::plan::State;
use crate::plan::line::{Signal, Waiter};
use crate::plan::preempt::{Preemptor, VictimHints};

const COALESCE: Duration = Duration::from_millis(200);
/// Budgets are not watched, so a choice that depends on them is looked at again.
const RECHECK: Duration = Duration::from_secs(5);
/// Where reading the budgets takes long, they are left alone for this many times as long.
const IDLE_FACTOR: u32 = 20;
const REWRITE: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(60) };

/// What one pass leaves for the next.
#[derive(Default)]
struct Memory {
    hints: VictimHints,
    /// Until then, those whom budgets or rights have ruled out stay so.
    protected_until: Option<Instant>,
    /// The preemptors that have been told what is in their way.
    blocked: HashSet<ObjectRef>,
    /// The pods whose condition could not be written: how often, and until when it is not tried again.
    unwritable: HashMap<ObjectRef, (u32, Instant)>,
    inquiries: Inquiries,
    /// By UID: each preemptor with each of its victims.
    evicting: Vec<(Name, Name)>,
}

pub fn start(allocator: &Arc<Allocator>, evictor: Evictor) {
    let (queue, victims) = (Queue::new("preemption"), Arc::new(Victims::new(evictor)));
    let (changed, spared) = (queue.clone(), victims.clone());
    allocator.store.subscribe(move |change, state| {
        // At once, since a pass may be held up by the API server.
        if let Change::Pod(pod) = change {
            spared.spare_if_needless(pod, state);
        }
        if matches!(change, Change::Pod(_) | Change::Pool(_)) {
            changed.add_after((), COALESCE);
        }
    });
    let planned = queue.clone();
    allocator.store.subscribe_to_line(move |signal, _| {
        if matches!(signal, Signal::Planned | Signal::Waiters(_)) {
            planned.add_after((), COALESCE);
        }
    });
    let this = allocator.clone();
    allocator.context.tasks.spawn("preemption", async move {
        this.store.synced().await;
        let memory = Mutex::new(Memory::default());
        let on_taking_over = this.context.leadership.on_each_term(|| queue.add(()));
        let work = queue.run(1, |()| async { Ok(reconcile(&this, &victims, &mut *memory.lock().await).await?) });
        tokio::join!(on_taking_over, work);
    });
}

async fn reconcile(this: &Allocator, victims: &Victims, memory: &mut Memory) -> Result<Next, ApiError> {
    if memory.protected_until.take_if(|until| *until <= Instant::now()).is_some() {
        memory.hints.protected.clear();
    }
    memory.hints.dry_run = victims.is_dry_run();
    let (leads, started) = (this.context.leadership.is_leader(), Instant::now());
    let may_mark = |state: &State, waiter: &Waiter| leads || state.knows_nodes_of(waiter);
    let concerned = this
        .store
        .read(|state| state.has_preemption() && state.line.distinct().any(|(_, waiter)| may_mark(state, waiter)));
    this.store.read(|state| {
        let gone =
            memory.evicting.iter().filter(|(_, victim)| state.pods.get(victim).is_none_or(|pod| pod.terminating));
        memory.hints.has_evicted.extend(gone.map(|(preemptor, _)| preemptor.clone()));
        memory.hints.has_evicted.retain(|uid| state.line.get(uid).is_some());
    });
    let chosen = if concerned { choose(this, memory).await } else { Ok(Vec::new()) };
    // A choice that cannot be checked again may have become needless.
    let mut preemptors = chosen.inspect_err(|_| this.store.read(|state| victims.replace(&[], state)))?;
    let marked = this.store.read(|state| {
        state.pods.preemptors().map(|pod| (pod.object.clone(), pod.preempting_on.clone())).collect::<HashMap<_, _>>()
    });
    if !leads {
        preemptors.retain(|Preemptor { pod, .. }| {
            !marked.contains_key(pod)
                && this.store.read(|state| state.line.get(&pod.uid).is_some_and(|waiter| may_mark(state, waiter)))
        });
    }

    // Nobody is evicted until the mark is in place, or a replacement could take the freed unit.
    // A dry run marks nobody, since that would change who is served.
    let (ready, unmarked): (Vec<&Preemptor>, Vec<_>) = preemptors.iter().partition(|preemptor| {
        victims.is_dry_run() || marked.get(&preemptor.pod).is_some_and(|node| node.as_ref() == Some(&preemptor.node))
    });
    this.store.read(|state| victims.replace(&ready, state));
    memory.hints.chosen = ready.iter().flat_map(|preemptor| &preemptor.victims).map(|pod| pod.uid.clone()).collect();
    let pairs =
        ready.iter().flat_map(|each| each.victims.iter().map(|victim| (each.pod.uid.clone(), victim.uid.clone())));
    memory.evicting = pairs.collect();
    let keeps_mark =
        |pod: &ObjectRef| !victims.is_dry_run() && preemptors.iter().any(|preemptor| preemptor.pod == *pod);
    // While it is being bound, here or through another replica, it must keep what was freed for it.
    let is_idle = |pod: &ObjectRef| {
        this.store.read(|state| {
            !state.line.is_underway(&pod.uid) && !state.line.get(&pod.uid).is_some_and(Waiter::is_with_the_scheduler)
        })
    };
    let refused = this.store.read(State::refused_preemptors);
    let is_refused = |pod: &ObjectRef| refused.iter().any(|each| each.pod == *pod);
    let stale: Vec<&ObjectRef> = marked.keys().filter(|pod| leads && !keeps_mark(pod) && !is_refused(pod)).collect();
    let (vouched, unsure): (Vec<&Preemptor>, Vec<_>) = this.store.read(|state| {
        unmarked
            .into_iter()
            .partition(|preemptor| state.is_vouched_for(&preemptor.pod.uid, Some(&preemptor.node), started))
    });
    memory.unwritable.retain(|pod, _| {
        stale.contains(&pod) || is_refused(pod) || vouched.iter().any(|preemptor| preemptor.pod == *pod)
    });
    for refusal in &refused {
        memory.write(&refusal.pod, end_refused(this, refusal)).await;
    }
    memory.inquiries.ask(this, &unsure).await;
    for preemptor in vouched {
        memory.write(&preemptor.pod, mark(this, preemptor)).await;
    }
    for pod in stale.into_iter().filter(|pod| is_idle(pod)) {
        memory.write(pod, patch_condition(this, pod, json!({"type": PREEMPTING, "$patch": "delete"}))).await;
    }

    let now = Instant::now();
    let recheck = (!memory.hints.chosen.is_empty()).then_some(now + RECHECK);
    let rewrites = memory.unwritable.values().map(|(_, until)| (*until).max(now + COALESCE));
    let next = memory.protected_until.or(recheck).into_iter().chain(rewrites).chain(memory.inquiries.next_due()).min();
    Ok(next.map_or(Next::Done, |next| Next::After(next.saturating_duration_since(now))))
}

impl Memory {
    /// One pod whose status cannot be written must not hold up the others.
    async fn write(&mut self, pod: &ObjectRef, write: impl Future<Output = Result<(), ApiError>>) {
        let (failures, until) = self.unwritable.get(pod).copied().unwrap_or((0, Instant::now()));
        if until > Instant::now() {
            return;
        }
        self.unwritable.remove(pod);
        if let Err(error) = write.await {
            warn!(%pod, "cannot write the condition {PREEMPTING}, and will try again: {error}");
            self.unwritable.insert(pod.clone(), (failures + 1, Instant::now() + REWRITE.after(failures)));
        }
    }
}

/// The preemptors whose victims can all be evicted, within Berth's rights and their disruption budgets.
async fn choose(this: &Allocator, memory: &mut Memory) -> Result<Vec<Preemptor>, ApiError> {
    let (started, mut budgets) = (Instant::now(), Budgets::new(&this.context.client));
    let mut preemptors = this.store.read(|state| state.choose_victims(&memory.hints));
    let mut hopeful: HashSet<ObjectRef> = preemptors.iter().map(|preemptor| preemptor.pod.clone()).collect();
    let mut reach = Reach::new(&this.context.client);
    // Each round rules out at least one more victim, so the rounds end.
    loop {
        let victims: Vec<&ObjectRef> = preemptors.iter().flat_map(|preemptor| &preemptor.victims).collect();
        let closed = if memory.hints.dry_run { HashSet::default() } else { reach.closed(&preemptors).await? };
        let protected = if closed.is_empty() {
            budgets.protected(&victims).await?
        } else {
            this.store.read(|state| {
                let pods = state.pods.askers().map(|pod| &pod.object).chain(victims);
                pods.filter(|pod| closed.contains(&pod.namespace)).map(|pod| pod.uid.clone()).collect()
            })
        };
        if protected.is_empty() {
            break;
        }
        memory.hints.protected.extend(protected);
        preemptors = this.store.read(|state| state.choose_victims(&memory.hints));
        tokio::task::yield_now().await;
    }
    if !memory.hints.protected.is_empty() {
        memory.protected_until.get_or_insert(Instant::now() + RECHECK.max(started.elapsed() * IDLE_FACTOR));
    }
    hopeful.retain(|pod| preemptors.iter().all(|preemptor| preemptor.pod != *pod));
    this.store.read(|state| {
        hopeful.retain(|pod| state.line.get(&pod.uid).is_some_and(|waiter| waiter.turn().is_none()));
        memory.blocked.retain(|pod| state.line.get(&pod.uid).is_some());
    });
    for pod in hopeful.iter().filter(|pod| memory.blocked.insert((*pod).clone())) {
        let cause = match reach.closed_to(pod) {
            Some(namespace) => may_not_delete_pods(namespace),
            None => "a PodDisruptionBudget forbids evicting them".into(),
        };
        let message = format!("Holders of lower priority could make room, but {cause}");
        this.context.events.warning(PODS, pod, "PreemptionBlocked", message);
    }
    Ok(preemptors)
}

async fn mark(this: &Allocator, Preemptor { pod, node, victims }: &Preemptor) -> Result<(), ApiError> {
    // Every replica reads the node from the message's last word.
    let place = if node.is_empty() { String::new() } else { format!(" on node {node}") };
    let message = format!("holders of lower priority are making room{place}");
    let condition = json!({"type": PREEMPTING, "status": "True", "reason": "LowerPriority", "message": message, "lastTransitionTime": Time(Timestamp::now())});
    patch_condition(this, pod, condition).await?;
    let message = format!("Holders of lower priority to evict: {}", victims.len());
    this.context.events.normal(PODS, pod, "Preempting", message);
    Ok(())
}

async fn patch_condition(this: &Allocator, pod: &ObjectRef, condition: Value) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}});
    let path = PODS.one(&pod.namespace, &pod.name).join("status");
    match this.context.client.merge_lists(path, &patch).await {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}
