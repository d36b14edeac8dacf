//! Evicts pods whose time is up: to find a node in, or to have their units for.

use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::{BudgetRule, EvictionKind, EvictionOrder, Evictor, JOB_ADVICE};
use crate::Name;
use crate::api::keys::PREEMPTED;
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::cluster::queue::{Next, Queue};
use crate::facts::asker::Asker;
use crate::facts::{Change, Facts};
use crate::hash::HashMap;
use crate::runtime::{Context, Store};

pub(super) const NOT_STARTED: EvictionKind = EvictionKind {
    source: "start",
    condition_reason: "StartLimitOfBerth",
    condition_message: "Berth: deleting, since it held units with no node for longer than startSeconds",
    event_reason: "NotStarted",
    budgets: BudgetRule::Ignored,
    watches: &["pods", "pools", "claims"],
};

pub(super) const TIME_IS_UP: EvictionKind = EvictionKind {
    source: "time",
    condition_reason: "TimeLimitOfBerth",
    condition_message: "Berth: deleting, since its time with its units is up",
    event_reason: "TimeIsUp",
    ..NOT_STARTED
};

/// Its loan was recalled. As with any preemption, that is no failure of its own.
const RECALLED: EvictionKind = EvictionKind {
    source: "recall",
    condition_reason: PREEMPTED,
    condition_message: "Berth: deleting, since its claim's units go back to a team that is below its guarantee",
    event_reason: "Preempted",
    ..NOT_STARTED
};

/// Nearly every pod has a node by then, and so is not remembered any longer.
const FIRST_LOOK: Duration = Duration::from_secs(1);
/// Most pods end well within their limits, and are forgotten at the next look.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

struct Limits {
    context: Context,
    evictor: Evictor,
    /// By UID: the end of which each pod has been warned.
    warned: Mutex<HashMap<Name, Timestamp>>,
}

pub fn start(context: &Context, evictor: Evictor, store: Store) {
    [NOT_STARTED, TIME_IS_UP, RECALLED].iter().for_each(|kind| evictor.introduce(kind));
    let queue = Queue::new("time limits");
    let (changed, canceller) = (queue.clone(), evictor.clone());
    store.subscribe(move |change, facts| match change {
        Change::Pod(pod) => {
            let asker = facts.pods.get(&pod.uid);
            // At once, so that a pod that has just been bound is spared.
            if asker.is_none_or(|asker| asker.nodeless_since().is_none()) {
                canceller.cancel(pod, &NOT_STARTED);
            }
            match asker.is_some_and(|asker| has_a_limit(facts, asker)) {
                true => changed.add_after(pod.clone(), FIRST_LOOK),
                false => [&TIME_IS_UP, &RECALLED].into_iter().for_each(|kind| canceller.cancel(pod, kind)),
            }
        }
        Change::Claim(claim) => {
            let ending = facts.claims.find(claim).filter(|claim| claim.status.expires_at.is_some());
            let delay = if ending.is_some_and(|claim| claim.is_expired()) { Duration::ZERO } else { FIRST_LOOK };
            ending.iter().flat_map(|claim| &claim.status.pods).for_each(|pod| changed.add_after(pod.clone(), delay));
        }
        Change::Rules(pool) => {
            let users = facts.holds.of_pool(pool).flat_map(|(_, hold)| facts.users_of(&hold.spec));
            users.for_each(|pod| changed.add(pod.clone()));
        }
        _ => {}
    });
    let limits = Limits { context: context.clone(), evictor, warned: Mutex::default() };
    context.tasks.spawn("time limits", async move {
        store.synced().await;
        let look_at_all = || {
            store.read(|facts| {
                facts.pods.askers().filter(|pod| has_a_limit(facts, pod)).for_each(|pod| queue.add(pod.object.clone()))
            })
        };
        // Under the lock, so that no order is given for a pod that has just been bound, or has gone.
        let review = |pod| std::future::ready(Ok(store.read(|facts| limits.review(facts, &pod))));
        queue.run_as_leader(&limits.context.leadership, look_at_all, 1, review).await;
    });
}

fn has_a_limit(facts: &Facts, pod: &Asker) -> bool {
    pod.is_served() && !pod.terminating && (pod.nodeless_since().is_some() || facts.time_is_up_at(pod).is_some())
}

impl Limits {
    /// An order is given only when it is due, since the engine announces each one in an Event.
    fn review(&self, facts: &Facts, object: &ObjectRef) -> Next {
        let (pod, now) = (facts.pods.get(&object.uid).filter(|pod| has_a_limit(facts, pod)), crate::clock::now());
        let mut next = vec![pod.and_then(|pod| self.warn(facts, pod, now))];
        for (kind, for_jobs, end) in [
            (&NOT_STARTED, JOB_ADVICE, pod.and_then(|pod| not_started(facts, pod))),
            (&TIME_IS_UP, ". Its Job counts this as a failure", pod.and_then(|pod| time_is_up(facts, pod))),
            (&RECALLED, JOB_ADVICE, pod.and_then(|pod| recalled(facts, pod))),
        ] {
            next.push(end.as_ref().map(|(due, _)| *due));
            match end.filter(|(due, _)| *due <= now).zip(pod) {
                Some(((due, cause), pod)) => {
                    let message = format!("{cause}{}", if pod.belongs_to_job { for_jobs } else { "" });
                    self.evictor.schedule(object, EvictionOrder::for_holder(facts, pod, kind, due, message));
                }
                None => self.evictor.cancel(object, kind),
            }
        }
        if pod.is_none() {
            self.warned.lock().remove(&object.uid);
            return Next::Done;
        }
        let waits = next.into_iter().flatten().filter_map(|time| Duration::try_from(time.duration_since(now)).ok());
        Next::After(waits.fold(LONGEST_WAIT, Duration::min))
    }

    /// Gives the warning if it is due. Returns when that is.
    fn warn(&self, facts: &Facts, pod: &Asker, now: Timestamp) -> Option<Timestamp> {
        let claims = facts.claims.of_pod(&pod.object.uid).filter(|claim| !claim.spec.renewed);
        let limits =
            claims.filter_map(|claim| claim.granted_limit()).chain(facts.pod_limit(pod).map(|(limit, _)| limit));
        let limit = limits.min_by_key(|limit| limit.end())?;
        if limit.warning() <= now && self.warned.lock().insert(pod.object.uid.clone(), limit.end()) != Some(limit.end())
        {
            let message = format!("Its time with its units is up at {}, and it is evicted then", limit.end());
            self.context.events.warning(PODS, &pod.object, "TimeAlmostUp", message);
        }
        Some(limit.warning())
    }
}

fn not_started(facts: &Facts, pod: &Asker) -> Option<(Timestamp, String)> {
    let (due, pool) = start_deadline(facts, pod)?;
    let cause = format!(
        "no scheduler found it a node within the startSeconds of pool {pool}, whose units it holds; \
         its FailedScheduling Events have the cause"
    );
    Some((due, cause))
}

/// A Claim counts only once its status says that it has expired, after which no extension can come between.
fn time_is_up(facts: &Facts, pod: &Asker) -> Option<(Timestamp, String)> {
    let own = facts.pod_limit(pod).map(|(limit, pool)| {
        let source = pool.map_or("its annotation berth.dev/hold-seconds".into(), |pool| {
            let is_plain = facts.pools.get(pool).is_some_and(|pool| pool.spec.max_hold_seconds == Some(limit.seconds));
            format!("{}the maxHoldSeconds of pool {pool}", if is_plain { "" } else { "its notice past " })
        });
        (limit.end(), format!("it has had its units for {} s, which is {source}", limit.seconds))
    });
    let expired = facts.claims.of_pod(&pod.object.uid).filter(|claim| claim.is_expired());
    let expired = expired.filter(|claim| claim.status.recalled_at.is_none()).map(|claim| {
        (claim.status.expires_at.unwrap_or_default(), format!("its claim {} has expired", claim.metadata.name))
    });
    expired.chain(own).min()
}

fn recalled(facts: &Facts, pod: &Asker) -> Option<(Timestamp, String)> {
    let claim =
        facts.claims.of_pod(&pod.object.uid).find(|claim| claim.is_expired() && claim.status.recalled_at.is_some())?;
    Some((claim.status.expires_at?, format!("its claim {} was recalled for a guarantee", claim.metadata.name)))
}

/// When the pod is evicted unless it has a node by then, and the pool whose limit that is.
pub fn start_deadline(facts: &Facts, pod: &Asker) -> Option<(Timestamp, Name)> {
    let since = pod.nodeless_since()?;
    // Its whole gang goes first.
    let more = if pod.shape.gang.is_some() { 5 } else { 0 };
    let deadline = |pool: Name| Some((since.plus(facts.pools.get(&pool)?.spec.start_limit()? + more), pool));
    facts.pools_of(&pod.shape).into_iter().filter_map(deadline).min()
}
