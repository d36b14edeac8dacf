//! Turns: how a plan starts them, how the scheduler's tries bear on them, and how they run out.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::offers::Offer;
use super::waiter::{Stage, Turn};
use super::{Gate, Line, Signal, Urgency, Waiter, Who};
use crate::Name;
use crate::backoff::Backoff;
use crate::facts::Facts;
use crate::facts::pods::LastTry;
use crate::hash::{HashMap, HashSet};
use crate::model::gang::GangId;
use crate::model::rank::Rank;
use crate::plan::choice::Wanted;
use crate::plan::planner::Share;

/// The longest that units stay idle for a pod that has yet to pass filter.
pub const TURN: Duration = Duration::from_secs(10);
/// In a stalled pool. It outlasts the scheduler's backoff of a second.
pub(super) const SHORT_TURN: Duration = Duration::from_secs(2);
/// A wake can cross a try that is under way, so it is repeated once.
const SECOND_WAKE: Duration = Duration::from_secs(3);
/// After a missed turn a waiter is passed over for this long.
const PAUSE: Backoff = Backoff { first: Duration::from_secs(30), longest: Duration::from_secs(300) };

/// What is set aside for whom, and who may go.
#[derive(Default)]
pub struct Plan {
    /// For everyone who is at the front from now on, in the order of service.
    pub assignments: Vec<Assignment>,
    /// The pools in which someone is left without a turn.
    pub contested: HashSet<Name>,
    /// The Holds that the large asks among the called will write.
    pub called_writes: u32,
    pub wanted: HashMap<Name, Arc<Wanted>>,
    pub called_gangs: HashSet<GangId>,
}

pub struct Assignment {
    pub rank: Rank,
    pub share: Share,
    pub is_called: bool,
    /// It is the first without a turn in one of its pools.
    pub is_next: bool,
}

impl Line {
    pub(in crate::plan) fn adopt(
        &mut self,
        Plan { assignments, contested, called_writes, wanted, called_gangs }: Plan,
        now: Instant,
    ) {
        self.promised = self.set_aside().collect();
        self.promised.wanted = wanted;
        (self.contested, self.called_writes, self.last_served, self.outdated) = (contested, called_writes, None, None);
        self.next_deadline = self.next_lapse().into_iter().chain(self.next_end_of_a_gang_pause()).min();
        self.gangs.called = called_gangs;
        for rank in std::mem::take(&mut self.gangs.collecting) {
            self.waiters.entry(rank).and_modify(|waiter| waiter.promises.clear());
        }
        let mut calling: HashSet<Name> = self.underway.values().flat_map(|each| each.pools.iter().cloned()).collect();
        for Assignment { rank, share, is_called, is_next } in assignments {
            let Some(waiter) = self.waiters.get_mut(&rank) else { continue };
            share.promises.iter().for_each(|promise| self.promised.make(promise));
            waiter.waited_for.extend(share.newly_short);
            (waiter.promises, waiter.is_next) = (share.promises, is_next);
            let mut wake = false;
            if is_called {
                let length = if self.stalls.is_hurried(&waiter.pools, now) { SHORT_TURN } else { TURN };
                wake = waiter.call(share.node, length, now);
                calling.extend(waiter.pools.iter().cloned());
            } else if waiter.turn().is_some() {
                waiter.stage = Stage::Waiting;
            }
            self.next_deadline = self.next_deadline.into_iter().chain(waiter.deadline()).min();
            if !waiter.promises.is_empty() {
                self.last_served = Some(rank.clone());
            }
            if waiter.gate == Gate::Closed
                && waiter.shape.gang.as_ref().is_some_and(|id| !self.gangs.called.contains(id))
            {
                self.gangs.collecting.push(rank);
                continue;
            }
            let (needs_scheduler, gate, who, object) =
                (waiter.needs_scheduler(), waiter.gate, waiter.who, rank.object.clone());
            if gate == Gate::Closed {
                self.move_to_front(&rank, Gate::Opening);
            }
            match (needs_scheduler, gate, who) {
                (true, Gate::Closed, _) => self.signal(Signal::Lift(object)),
                _ if !wake => {}
                (true, Gate::Opening, _) => self.signal(Signal::Lift(object)),
                (true, Gate::Open, _) => self.signal(Signal::Wake(object)),
                (false, _, Who::Pod) => self.signal(Signal::Assign(object)),
                (false, _, Who::Claim) => self.signal(Signal::Allocate(object)),
            }
        }
        // Those who had their try in a stall may have another.
        if self.stalls.keep_only(|pool| calling.contains(pool)) {
            self.disturb(Urgency::BeforeNextAnswer);
        }
        self.signal(Signal::Planned);
    }

    /// Brings a pod from the tail to the front.
    pub fn open_gate(&mut self, uid: &str) {
        let is_in_tail =
            |waiter: &Waiter| waiter.gate == Gate::Closed && waiter.needs_scheduler() && waiter.shape.gang.is_none();
        if let Some(rank) = self.ranks.get(uid).filter(|rank| is_in_tail(&self.waiters[rank])).cloned() {
            self.move_to_front(&rank, Gate::Opening);
            self.signal(Signal::Lift(rank.object.clone()));
        }
    }

    /// Ends whatever has run out.
    pub(in crate::plan) fn run_clocks(&mut self, facts: &Facts, now: Instant) {
        self.end_overdue(now);
        self.end_gang_pauses(now);
        let mut unplaceable = Vec::new();
        for rank in self.front.iter().filter(|rank| !self.underway.contains_key(&rank.object.uid)) {
            let (Some(waiter), uid) = (self.waiters.get_mut(rank), &rank.object.uid) else { continue };
            waiter.offered.take_if(|offer| offer.expiry() <= now);
            match waiter.stage {
                Stage::Paused { until, .. } if until <= now => waiter.stage = Stage::Waiting,
                Stage::Called(Turn { until, tried, .. }) if until <= now && waiter.can_miss_its_turn() => {
                    waiter.stage = Stage::Paused { until: now + PAUSE.after(waiter.missed_turns), until_tried: !tried };
                    waiter.missed_turns += 1;
                    // A scheduler that is away is no reason to hurry through the line.
                    if tried {
                        self.stalls.note_miss(&waiter.pools, uid, &[], now);
                    }
                    if facts
                        .pods
                        .get(uid)
                        .is_some_and(|pod| pod.last_try == LastTry::Elsewhere && pod.shape.gang.is_none())
                    {
                        unplaceable.push(uid.clone());
                    }
                }
                _ => {}
            }
        }
        unplaceable.iter().for_each(|uid| drop(self.leave(uid)));
    }

    /// The scheduler has got to this pod. True if the last plan did not reckon with it.
    pub(in crate::plan) fn resume(&mut self, uid: &str) -> bool {
        let Some(waiter) = self.get_mut(uid) else { return true };
        let resumes = waiter.is_with_the_scheduler();
        if resumes {
            waiter.stage = Stage::Waiting;
        }
        resumes
    }

    /// This is the try that a wake would have asked for.
    pub(in crate::plan) fn mark_tried(&mut self, uid: &str) {
        let Some(waiter) = self.get_mut(uid) else { return };
        waiter.lingers_until = None;
        waiter.turn_mut().into_iter().for_each(|turn| (turn.tried, turn.wake_pending) = (true, false));
    }

    /// The scheduler is being told to leave this pod for now, so this replica must wake it later.
    pub(in crate::plan) fn note_refusal(&mut self, uid: &str) {
        self.withdraw_set_aside(uid);
        self.get_mut(uid).into_iter().for_each(|waiter| waiter.refused_here = true);
    }

    /// Notes that the scheduler is kept waiting for this pod, if it is next in line.
    pub fn linger(&mut self, uid: &str, until: Instant) -> bool {
        self.get_mut(uid).filter(|waiter| waiter.is_next).map(|waiter| waiter.lingers_until = Some(until)).is_some()
    }

    /// For a new leader: the last one may have died before it woke those whose turn had come.
    pub fn renew_untried_turns(&mut self) {
        for waiter in self.waiters.values_mut() {
            if let Stage::Called(Turn { tried: false, .. }) | Stage::Paused { until_tried: true, .. } = waiter.stage {
                waiter.stage = Stage::Waiting;
            }
        }
        self.disturb(Urgency::BeforeNextAnswer);
    }
}

impl Waiter {
    /// Starts its turn, or goes on with it. True if it is to be woken.
    fn call(&mut self, node: Option<Name>, length: Duration, now: Instant) -> bool {
        if self.turn().is_none() {
            let turn =
                Turn { since: now, until: now + length, node: None, wakes: 0, wake_pending: false, tried: false };
            self.stage = Stage::Called(turn);
        }
        // The lifting of its gate wakes it.
        let needs_patch = self.gate == Gate::Open && self.lingers_until.is_none_or(|until| until <= now);
        let Some(turn) = self.turn_mut() else { return false };
        turn.node = node;
        let is_due = turn.wakes == 0 || (turn.wakes == 1 && now >= turn.since + SECOND_WAKE);
        if is_due {
            (turn.wakes, turn.wake_pending) = (turn.wakes + 1, needs_patch);
        }
        is_due
    }

    /// The leader keeps trying those that it serves itself, and pauses them by their failures. Other replicas see none of that.
    fn can_miss_its_turn(&self) -> bool {
        self.needs_scheduler() || self.failure.is_none()
    }

    fn deadline(&self) -> Option<Instant> {
        let of_stage = match &self.stage {
            Stage::Called(turn) if self.needs_scheduler() && turn.wakes == 1 => {
                Some(turn.until.min(turn.since + SECOND_WAKE))
            }
            Stage::Called(turn) if self.can_miss_its_turn() => Some(turn.until),
            Stage::Paused { until, .. } => Some(*until),
            _ => None,
        };
        of_stage.into_iter().chain(self.confinement().map(Offer::expiry)).min()
    }
}
