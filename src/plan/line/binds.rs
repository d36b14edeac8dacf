//! Askers on their way to their units: from filter's yes to the bind's arrival, and on to its end.

use std::time::Duration;

use tokio::time::Instant;

use super::turns::{SHORT_TURN, TURN};
use super::waiter::{Failure, Stage};
use super::{Line, Urgency, Waiter};
use crate::Name;
use crate::backoff::Backoff;
use crate::facts::Facts;
use crate::plan::promises::Promise;

/// While others wait. With a turn before it and a stall after, a free unit idles for under 30 s.
const FOR_A_VOLUME: Duration = Duration::from_secs(15);
const FOR_A_PREEMPTOR: Duration = Duration::from_secs(120);
/// kube-scheduler's own limit on the wait for volumes.
const LONGEST_PREBIND: Duration = Duration::from_secs(600);

/// After the second failure in a row. It may grow longer for each Hold that a try writes, and
/// for each other waiter that fails, so that the writes of all together stay few.
const FAILURE_PAUSE: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };
const LONGER_FOR_EACH: Duration = Duration::from_millis(500);
/// A failure this long after the pause for the last one is not in a row with it.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

/// An ask that writes no more Holds than this is never held back for others.
const SMALL_ASK: u32 = 16;
/// A slow API server takes this many Holds well within the scheduler's 15 s for a bind.
const MOST_WRITES: u32 = 400;

pub(super) struct Underway {
    pub pools: Vec<Name>,
    /// The Holds that it is about to write, if it is a large ask.
    writes: u32,
    step: Step,
}

enum Step {
    Passed {
        promises: Vec<Promise>,
        /// From then on, it gives way to any waiter.
        due: Instant,
        limit: Instant,
    },
    Binding,
}

/// What a pod may have to wait for between filter and its bind.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    Nothing,
    Volumes,
}

/// How a try at taking units ended.
pub enum Outcome {
    Served,
    /// The units were not to be had.
    Refused,
    Failed(String),
}

impl Underway {
    pub fn promises(&self) -> &[Promise] {
        match &self.step {
            Step::Passed { promises, .. } => promises,
            Step::Binding => &[],
        }
    }
}

impl Line {
    pub fn is_underway(&self, uid: &str) -> bool {
        self.underway.contains_key(uid)
    }

    /// How many pods have passed filter or are being bound.
    pub fn underway_count(&self) -> usize {
        self.underway.len()
    }

    /// For the pods whose binds have yet to arrive.
    pub fn set_aside(&self) -> impl Iterator<Item = &Promise> {
        self.underway.values().flat_map(Underway::promises)
    }

    /// The Holds that large asks are writing, or are about to.
    pub fn writes_underway(&self) -> u32 {
        self.underway.values().map(|underway| underway.writes).sum()
    }

    /// Whether a pod that was not called must wait before it writes this many Holds.
    pub fn is_too_busy_for(&self, uid: &str, writes: u32) -> bool {
        let is_expected = || self.has_turn(uid) || self.is_underway(uid);
        writes > SMALL_ASK && !is_expected() && Self::is_too_much(self.writes_underway() + self.called_writes, writes)
    }

    pub fn is_too_much(ahead: u32, writes: u32) -> bool {
        Self::large(writes) > 0 && ahead > 0 && ahead + writes > MOST_WRITES
    }

    pub fn large(writes: u32) -> u32 {
        if writes > SMALL_ASK { writes } else { 0 }
    }

    /// Filter has passed the pod. A second pass changes what is set aside, but not for how long.
    pub(in crate::plan) fn pass(
        &mut self,
        uid: &Name,
        (pools, promises, writes): (Vec<Name>, Vec<Promise>, u32),
        patience: Patience,
        now: Instant,
    ) {
        let is_doubted = self.stalls.is_hurried(&pools, now) || self.get(uid).is_some_and(Waiter::has_missed_a_turn);
        let is_preempting = self.ranks.get(uid).is_some_and(|rank| rank.is_preempting());
        let (due, limit) = match (self.underway.get(uid).map(|earlier| &earlier.step), patience) {
            (Some(Step::Binding), _) => return,
            (Some(Step::Passed { due, limit, .. }), _) => (*due, *limit),
            (None, Patience::Volumes) if is_preempting => (now + FOR_A_PREEMPTOR, now + LONGEST_PREBIND),
            (None, Patience::Volumes) => {
                (now + if is_doubted { SHORT_TURN } else { FOR_A_VOLUME }, now + LONGEST_PREBIND)
            }
            (None, Patience::Nothing) => (now + if is_doubted { SHORT_TURN } else { TURN }, now + TURN),
        };
        if ![&promises[..], &[]].contains(&self.promises_to(uid)) {
            self.disturb(Urgency::BeforeNextAnswer);
        } else {
            self.disturb(Urgency::Soon);
        }
        // Its bind may be minutes away, and must not hold up other large asks meanwhile.
        let writes = if patience == Patience::Volumes { 0 } else { Self::large(writes) };
        self.start(uid, Underway { pools, writes, step: Step::Passed { promises, due, limit } });
        self.next_deadline = Some(self.next_deadline.map_or(due, |next| next.min(due)));
    }

    /// Whether its bind has come after its time, and all that is set aside is for those behind it.
    /// It may then have their units, or slow volumes would let nobody bind.
    pub(in crate::plan) fn is_late_and_first(&self, uid: &str) -> bool {
        let is_late = self.get(uid).is_some_and(|own| own.is_with_the_scheduler() && own.has_missed_a_turn());
        let Some(rank) = self.ranks.get(uid).filter(|_| is_late) else { return false };
        self.front.range(..rank).all(|ahead| self.promises_to(&ahead.object.uid).is_empty())
    }

    /// Its units are being taken, so they no longer need to be set aside.
    pub(in crate::plan) fn begin_bind(&mut self, uid: &Name, pools: Vec<Name>, writes: u32) {
        self.start(uid, Underway { pools, writes: Self::large(writes), step: Step::Binding });
    }

    fn start(&mut self, uid: &Name, underway: Underway) {
        self.demand.remove_untried(uid);
        let own = self.get_mut(uid).map(|waiter| std::mem::take(&mut waiter.promises)).unwrap_or_default();
        let earlier = self.underway.remove(uid);
        for promise in own.iter().chain(earlier.iter().flat_map(Underway::promises)) {
            self.promised.withdraw(promise);
        }
        underway.promises().iter().for_each(|promise| self.promised.make(promise));
        self.underway.insert(uid.clone(), underway);
    }

    pub(super) fn end_underway(&mut self, uid: &str) -> Option<Underway> {
        let underway = self.underway.remove(uid)?;
        underway.promises().iter().for_each(|promise| self.promised.withdraw(promise));
        self.disturb(if underway.promises().is_empty() { Urgency::Soon } else { Urgency::BeforeNextAnswer });
        Some(underway)
    }

    /// A bind in progress is left to end by itself.
    pub(super) fn withdraw_set_aside(&mut self, uid: &str) {
        if self.underway.get(uid).is_some_and(|underway| matches!(underway.step, Step::Passed { .. })) {
            self.end_underway(uid);
        }
    }

    fn lapse_of(&self, Underway { pools, step, .. }: &Underway) -> Option<Instant> {
        let Step::Passed { due, limit, .. } = step else { return None };
        Some(if pools.iter().any(|pool| self.contested.contains(pool)) { *due } else { *limit })
    }

    pub(super) fn next_lapse(&self) -> Option<Instant> {
        self.underway.values().filter_map(|underway| self.lapse_of(underway)).min()
    }

    /// Takes back what was set aside for binds that have not come in time.
    pub(super) fn end_overdue(&mut self, now: Instant) {
        let is_overdue = |underway| self.lapse_of(underway).is_some_and(|lapse| lapse <= now);
        let overdue: Vec<Name> =
            self.underway.iter().filter(|(_, each)| is_overdue(each)).map(|(uid, _)| uid.clone()).collect();
        for uid in overdue {
            let Some(underway) = self.end_underway(&uid) else { continue };
            self.stalls.note_miss(&underway.pools, &uid, underway.promises(), now);
            if let Some(waiter) = self.get_mut(&uid) {
                // No wake reaches a pod that the scheduler is still binding.
                waiter.stage = Stage::Paused { until: now + LONGEST_PREBIND, until_tried: true };
                (waiter.missed_turns, waiter.wasted_its_victims) = (waiter.missed_turns + 1, true);
            }
        }
    }

    pub(in crate::plan) fn end_bind(&mut self, facts: &Facts, uid: &str, outcome: Outcome, now: Instant) {
        if let (Outcome::Served, Some(_), Some(underway)) = (&outcome, self.ranks.get(uid), self.underway.get_mut(uid))
        {
            // It stays underway until the watch shows it served.
            underway.writes = 0;
            return self.disturb(Urgency::Soon);
        }
        self.end_underway(uid);
        match outcome {
            Outcome::Served => return,
            Outcome::Refused => {}
            Outcome::Failed(cause) => self.note_failure(facts, uid, cause, now),
        }
        self.disturb(Urgency::BeforeNextAnswer);
    }

    fn note_failure(&mut self, facts: &Facts, uid: &str, cause: String, now: Instant) {
        if let Some(pod) = facts.pods.get(uid).filter(|pod| pod.can_be_served()) {
            self.join_pod(pod, facts);
        }
        let failing = self.distinct().filter(|(rank, other)| other.failure.is_some() && rank.object.uid != uid).count();
        let Some(waiter) = self.ranks.get(uid).and_then(|rank| self.waiters.get_mut(rank)) else { return };
        let recent = waiter.failure.as_ref().filter(|failure| failure.is_recent(now));
        let count = recent.map_or(0, |failure| failure.count).saturating_add(1);
        let longest = FAILURE_PAUSE.longest + LONGER_FOR_EACH * (facts.holds_wanted_by(&waiter.shape) + failing as u32);
        // One failure may be bad luck, and must not cost it the units that it has collected.
        let pause = count.checked_sub(2).map(|earlier| Backoff { longest, ..FAILURE_PAUSE }.after(earlier));
        let refused_until = pause.map(|pause| now + pause);
        let forgotten_at = refused_until.unwrap_or(now) + FORGOTTEN_AFTER;
        waiter.failure = Some(Box::new(Failure { count, cause, refused_until, forgotten_at }));
        if let Some(until) = refused_until {
            (waiter.stage, waiter.wasted_its_victims) = (Stage::Paused { until, until_tried: false }, true);
        }
        if refused_until.is_some() || self.stalls.is_hurried(&waiter.pools, now) {
            self.stalls.note_miss(&waiter.pools, uid, &[], now);
        }
    }

    /// Why this waiter must not try now, if it is pausing after a failure.
    pub fn pausing_for(&self, uid: &str, now: Instant) -> Option<&str> {
        let failure = self.get(uid)?.failure.as_ref()?;
        (failure.refused_until? > now).then_some(failure.cause.as_str())
    }
}
