//! Askers on their way to their units: from filter's yes to the bind's arrival, and on to its end.

use std::time::Duration;

use tokio::time::Instant;

use super::turns::{SHORT_TURN, TURN};
use super::waiter::{FailedTries, Stage};
use super::{Alarm, Dispatcher, Urgency, Waiter};
use crate::Name;
use crate::backoff::Backoff;
use crate::facts::Facts;
use crate::facts::time_limits::later;
use crate::plan::schedule::Allotment;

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
        allotments: Vec<Allotment>,
        /// From then on, it gives way to any waiter.
        due: Instant,
        limit: Instant,
    },
    Binding,
}

/// What a pod may have to wait for between filter and its bind.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BindWait {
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
    pub fn allotments(&self) -> &[Allotment] {
        match &self.step {
            Step::Passed { allotments, .. } => allotments,
            Step::Binding => &[],
        }
    }
}

impl Dispatcher {
    pub fn is_underway(&self, uid: &str) -> bool {
        self.underway.contains_key(uid)
    }

    /// How many pods have passed filter or are being bound.
    pub fn underway_count(&self) -> usize {
        self.underway.len()
    }

    /// The Holds that large asks are writing, or are about to.
    pub fn writes_underway(&self) -> u32 {
        self.underway.values().map(|underway| underway.writes).sum()
    }

    /// Whether a pod that was not called must wait before it writes this many Holds.
    pub fn is_too_busy_for(&self, uid: &str, writes: u32) -> bool {
        let called = || self.pools.values().map(|pool| pool.called_writes).sum::<u32>();
        writes > SMALL_ASK && !self.is_called(uid) && Self::is_too_much(self.writes_underway() + called(), writes)
    }

    pub fn is_too_much(ahead: u32, writes: u32) -> bool {
        Self::large(writes) > 0 && ahead > 0 && ahead + writes > MOST_WRITES
    }

    pub fn large(writes: u32) -> u32 {
        if writes > SMALL_ASK { writes } else { 0 }
    }

    /// Filter has passed the pod. A second pass changes what is set aside, but not for how long.
    pub(super) fn pass(
        &mut self,
        uid: &Name,
        (pools, mut allotments, writes): (Vec<Name>, Vec<Allotment>, u32),
        patience: BindWait,
        now: Instant,
    ) {
        let is_doubted = self.stalls.is_hurried(&pools, now) || self.get(uid).is_some_and(Waiter::has_missed_a_turn);
        let is_preempting = self.get(uid).is_some_and(|waiter| waiter.rank.is_preempting());
        let (due, limit) = match (self.underway.get(uid).map(|earlier| &earlier.step), patience) {
            (Some(Step::Binding), _) => return,
            (Some(Step::Passed { due, limit, .. }), _) => (*due, *limit),
            (None, BindWait::Volumes) if is_preempting => (now + FOR_A_PREEMPTOR, now + LONGEST_PREBIND),
            (None, BindWait::Volumes) => {
                (now + if is_doubted { SHORT_TURN } else { FOR_A_VOLUME }, now + LONGEST_PREBIND)
            }
            (None, BindWait::Nothing) => (now + if is_doubted { SHORT_TURN } else { TURN }, now + TURN),
        };
        let (own, place) = (self.allotted_to(uid), |each: &Allotment| (each.account.clone(), each.span.units.clone()));
        let has_moved = !own.is_empty() && !own.iter().map(place).eq(allotments.iter().map(place));
        self.disturb(&pools, if has_moved { Urgency::BeforeNextAnswer } else { Urgency::Soon });
        // Its time limit runs only from its bind.
        let delay = limit.saturating_duration_since(now).as_secs() as u32;
        allotments.iter_mut().for_each(|allotment| allotment.span.until = later(allotment.span.until, delay));
        // Its bind may be minutes away, and must not hold up other large asks meanwhile.
        let writes = if patience == BindWait::Volumes { 0 } else { Self::large(writes) };
        self.start(uid, Underway { pools, writes, step: Step::Passed { allotments, due, limit } });
        [due, limit].into_iter().for_each(|time| self.set_alarm(time, Alarm::Waiter(uid.clone())));
    }

    /// Whether its bind has come after its time, and all that is set aside is for those behind it.
    /// It may then have their units, or slow volumes would let nobody bind.
    pub(super) fn is_late_and_first(&self, uid: &str) -> bool {
        let is_late = self.get(uid).is_some_and(|own| own.is_with_the_scheduler() && own.has_missed_a_turn());
        let Some(own) = self.get(uid).filter(|_| is_late) else { return false };
        let planned = own.pools.iter().filter_map(|pool| self.pools.get(pool)).flat_map(|pool| &pool.planned);
        let mut ahead = planned.filter(|other| self.get(other).is_some_and(|other| other.rank < own.rank));
        ahead.all(|other| self.allotted_to(other).is_empty())
    }

    /// The scheduler may have chosen another node than the one for which a per-host unit was set aside.
    pub(super) fn move_host_units(&mut self, uid: &str, node: &str, facts: &Facts) {
        let Some(Step::Passed { allotments, .. }) = self.underway.get_mut(uid).map(|each| &mut each.step) else {
            return;
        };
        for allotment in allotments.iter_mut().filter(|each| facts.node(&each.span.owner).is_some()) {
            self.schedule.edit().withdraw(allotment);
            allotment.span.owner = node.into();
            self.schedule.edit().add(allotment);
        }
    }

    /// Its units are being taken, so they no longer need to be set aside.
    pub(super) fn begin_bind(&mut self, uid: &Name, pools: Vec<Name>, writes: u32) {
        self.start(uid, Underway { pools, writes: Self::large(writes), step: Step::Binding });
    }

    fn start(&mut self, uid: &Name, underway: Underway) {
        self.demand.edit().remove_untried(uid);
        let own = self.get_mut(uid).map(|waiter| std::mem::take(&mut waiter.allotments)).unwrap_or_default();
        let earlier = self.underway.remove(uid);
        for allotment in own.iter().chain(earlier.iter().flat_map(Underway::allotments)) {
            self.schedule.edit().withdraw(allotment);
        }
        underway.allotments().iter().for_each(|allotment| self.schedule.edit().add(allotment));
        self.underway.insert(uid.clone(), underway);
    }

    pub(super) fn end_underway(&mut self, uid: &str) -> Option<Underway> {
        let underway = self.underway.remove(uid)?;
        underway.allotments().iter().for_each(|allotment| self.schedule.edit().withdraw(allotment));
        self.disturb(
            &underway.pools,
            if underway.allotments().is_empty() { Urgency::Soon } else { Urgency::BeforeNextAnswer },
        );
        self.end_writes(underway.writes);
        Some(underway)
    }

    fn end_writes(&mut self, writes: u32) {
        if writes > 0 {
            self.disturb_where(|pool| pool.awaits_writes, Urgency::Soon);
        }
    }

    /// A bind in progress is left to end by itself.
    pub(super) fn withdraw_set_aside(&mut self, uid: &str) {
        if self.underway.get(uid).is_some_and(|underway| matches!(underway.step, Step::Passed { .. })) {
            self.end_underway(uid);
        }
    }

    fn lapse_of(&self, Underway { pools, step, .. }: &Underway) -> Option<Instant> {
        let Step::Passed { due, limit, .. } = step else { return None };
        Some(if pools.iter().any(|pool| self.pools.get(pool).is_some_and(|pool| pool.is_contested)) {
            *due
        } else {
            *limit
        })
    }

    /// A plan has found that others wait, so binds that are late already must give way.
    pub(super) fn hasten_lapses(&mut self, pool: &Name) {
        let lapses = self.underway.iter().filter(|(_, each)| each.pools.contains(pool));
        let first = lapses.filter_map(|(uid, each)| Some((self.lapse_of(each)?, uid.clone()))).min();
        first.into_iter().for_each(|(time, uid)| self.set_alarm(time, Alarm::Waiter(uid)));
    }

    /// Takes back what was set aside for binds that have not come in time.
    pub(super) fn end_overdue(&mut self, now: Instant) {
        let is_overdue = |underway| self.lapse_of(underway).is_some_and(|lapse| lapse <= now);
        let overdue: Vec<Name> =
            self.underway.iter().filter(|(_, each)| is_overdue(each)).map(|(uid, _)| uid.clone()).collect();
        for uid in overdue {
            let Some(underway) = self.end_underway(&uid) else { continue };
            self.stalls.note_miss(&underway.pools, &uid, !underway.allotments().is_empty(), now);
            if let Some(waiter) = self.get_mut(&uid) {
                // No wake reaches a pod that the scheduler is still binding.
                waiter.stage = Stage::Paused { until: now + LONGEST_PREBIND, until_tried: true };
                (waiter.missed_turns, waiter.wasted_its_victims) = (waiter.missed_turns + 1, true);
            }
            self.set_waiters_alarm(&uid);
        }
    }

    pub(super) fn end_bind(&mut self, facts: &Facts, uid: &str, outcome: Outcome, now: Instant) {
        if let (Outcome::Served, Some(_), Some(underway)) =
            (&outcome, self.waiters.get(uid), self.underway.get_mut(uid))
        {
            // It stays underway until the watch shows it served.
            let writes = std::mem::take(&mut underway.writes);
            self.end_writes(writes);
            return self.disturb_for(uid, Urgency::Soon);
        }
        self.end_underway(uid);
        match outcome {
            Outcome::Served => return,
            Outcome::Refused => {}
            Outcome::Failed(cause) => self.note_failure(facts, uid, cause, now),
        }
        self.set_waiters_alarm(&uid.into());
        self.disturb_for(uid, Urgency::BeforeNextAnswer);
    }

    fn note_failure(&mut self, facts: &Facts, uid: &str, cause: String, now: Instant) {
        if let Some(pod) = facts.pods.get(uid).filter(|pod| pod.can_be_served()) {
            self.join_pod(pod, facts);
        }
        self.failing.retain(|other| self.waiters.contains_key(other));
        self.failing.insert(uid.into());
        let (failing, Some(waiter)) = (self.failing.len() - 1, self.waiters.get_mut(uid)) else { return };
        let recent = waiter.failure.as_ref().filter(|failure| failure.is_recent(now));
        let count = recent.map_or(0, |failure| failure.count).saturating_add(1);
        let longest = FAILURE_PAUSE.longest + LONGER_FOR_EACH * (facts.holds_wanted_by(&waiter.shape) + failing as u32);
        // One failure may be bad luck, and must not cost it the units that it has collected.
        let pause = count.checked_sub(2).map(|earlier| Backoff { longest, ..FAILURE_PAUSE }.after(earlier));
        let refused_until = pause.map(|pause| now + pause);
        let forgotten_at = refused_until.unwrap_or(now) + FORGOTTEN_AFTER;
        waiter.failure = Some(Box::new(FailedTries { count, cause, refused_until, forgotten_at }));
        if let Some(until) = refused_until {
            (waiter.stage, waiter.wasted_its_victims) = (Stage::Paused { until, until_tried: false }, true);
        }
        if refused_until.is_some() || self.stalls.is_hurried(&waiter.pools, now) {
            self.stalls.note_miss(&waiter.pools, uid, false, now);
        }
    }

    /// Why this waiter must not try now, if it is pausing after a failure.
    pub fn pausing_for(&self, uid: &str, now: Instant) -> Option<&str> {
        let failure = self.get(uid)?.failure.as_ref()?;
        (failure.refused_until? > now).then_some(failure.cause.as_str())
    }
}
