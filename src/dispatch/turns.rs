//! Turns: how a plan starts them, how the scheduler's tries bear on them, and how they run out.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::offers::Offer;
use super::waiter::{Stage, Turn};
use super::{Alarm, Dispatcher, Gate, Signal, State, Urgency, Waiter};
use crate::Name;
use crate::api::hold::StartCause;
use crate::api::meta::ObjectRef;
use crate::backoff::Backoff;
use crate::facts::Facts;
use crate::facts::asker::LastTry;
use crate::hash::HashSet;
use crate::plan::schedule::Allotment;
use crate::plan::{Assumptions, Decision, Plan, Purpose, Seat, Verdict, Who, plan};

/// The longest that units stay idle for a pod that has yet to pass filter.
pub const TURN: Duration = Duration::from_secs(10);
/// In a stalled pool. It outlasts the scheduler's backoff of a second.
pub(super) const SHORT_TURN: Duration = Duration::from_secs(2);
/// A wake can cross a try that is under way, so it is repeated once.
const SECOND_WAKE: Duration = Duration::from_secs(3);
/// After a missed turn a waiter is passed over for this long.
const PAUSE: Backoff = Backoff { first: Duration::from_secs(30), longest: Duration::from_secs(300) };
/// The leader takes the units of this many pods well within their turns. In a burst, the rest keep theirs meanwhile.
const MOST_CALLED_WITHOUT_SCHEDULER: usize = 64;
/// A plan is made again this often at least, if time bears on it.
const LONGEST_ALARM: Duration = Duration::from_secs(60);

/// The calls of one plan so far.
#[derive(Default)]
struct Calls {
    /// The Holds that large asks are writing or are called to write, in all pools.
    writes: u32,
    /// Once a large ask must wait to write, no later one goes before it.
    is_held_up: bool,
    without_scheduler: usize,
    uids: HashSet<Name>,
}

impl State {
    /// Plans every pool for which anyone waits.
    pub fn plan(&mut self, now: Instant) {
        self.dispatch.disturb_where(|_| true, Urgency::Soon);
        self.plan_if(Urgency::Soon, now);
    }

    /// Plans the pools in which something has changed that is at least this urgent, or a deadline has passed.
    pub fn plan_if(&mut self, urgency: Urgency, now: Instant) {
        // With no Hold in sight, every unit would seem free.
        if self.facts.partial.is_some() {
            return;
        }
        self.dispatch.run_clocks(&self.facts, now);
        let due = self.dispatch.outdated.iter().filter(|(_, known)| **known >= urgency).map(|(pool, _)| pool.clone());
        let mut due = BTreeSet::from_iter(due);
        while let Some(pool) = due.pop_first() {
            let pools = self.dispatch.line.connected(&pool);
            due.retain(|pool| !pools.contains(pool));
            self.plan_pools(&pools, now);
        }
    }

    fn plan_pools(&mut self, pools: &BTreeSet<Name>, now: Instant) {
        self.dispatch.recall_kept_places(pools, &self.facts);
        let (time, (assumptions, hidden)) = (crate::clock::now(), self.assumptions(pools, Purpose::Serve));
        let mut plan = plan(&self.facts, &self.dispatch.line, &assumptions, time);
        hidden.iter().for_each(|allotment| plan.schedule.add(allotment));
        self.dispatch.adopt(pools, plan, &self.facts, (now, time));
        self.move_the_front(pools);
        self.dispatch.tidy_up(pools);
    }

    /// With them comes what is set aside for those whose units a stalled pool offers again, which the plan must not see.
    pub(super) fn assumptions<'a>(
        &'a self,
        pools: &'a BTreeSet<Name>,
        purpose: Purpose<'a>,
    ) -> (Assumptions<'a>, Vec<Allotment>) {
        let Dispatcher { stalls, underway, most_starts, .. } = &self.dispatch;
        let mut given = Assumptions {
            dispatch: self,
            most_starts: most_starts.unwrap_or(usize::MAX),
            ..Assumptions::new(pools, purpose)
        };
        if let Purpose::Serve = purpose {
            given.spare_calls = pools
                .iter()
                .map(|pool| (pool.clone(), stalls.spare_calls(pool)))
                .filter(|(_, spare)| *spare > 0)
                .collect();
        }
        let mut hidden = Vec::new();
        for each in underway.values() {
            let allotments = each.allotments().iter().filter(|allotment| pools.contains(&allotment.pool));
            match given.spare_calls.iter_mut().find(|(pool, spare)| **spare > 0 && each.pools.contains(pool)) {
                Some((_, spare)) if !each.allotments().is_empty() => {
                    *spare -= 1;
                    hidden.extend(allotments.cloned());
                }
                _ => allotments.for_each(|allotment| given.set_aside.add(allotment)),
            }
        }
        (given, hidden)
    }
}

impl Dispatcher {
    /// A replica that has just started, or a command, takes the kept places from the Pool's status.
    fn recall_kept_places(&mut self, pools: &BTreeSet<Name>, facts: &Facts) {
        for (name, pool) in pools.iter().filter_map(|name| facts.pools.get_key_value(name)) {
            let known = self.line.kept_places(name);
            let is_news =
                |place: &&crate::api::pool::KeptPlace| known.iter().all(|known| known.request != place.request);
            let stored = pool.status.kept_places.iter().filter(is_news);
            let places = Vec::from_iter(stored.chain(known).cloned());
            self.line.keep_places(name, places);
        }
    }

    fn adopt(&mut self, pools: &BTreeSet<Name>, plan: Plan, facts: &Facts, (now, time): (Instant, Timestamp)) {
        let mut before = Vec::new();
        for name in pools {
            self.outdated.remove(name);
            let pool = self.pools.entry(name.clone()).or_default();
            (pool.awaits_nodes, pool.called_writes, pool.awaits_writes) = (plan.awaits_nodes, 0, false);
            before.append(&mut pool.planned);
        }
        before.sort_unstable();
        before.dedup();
        for uid in &before {
            self.get_mut(uid).into_iter().for_each(|waiter| (waiter.allotments, waiter.is_next) = (Vec::new(), false));
        }
        self.schedule.edit().replace(pools, plan.schedule);
        for (pool, places) in plan.kept_places {
            if places != self.line.kept_places(&pool) {
                self.line.keep_places(&pool, places);
                self.signal(Signal::Waiters(pool));
            }
        }
        let reserved = plan
            .decisions
            .iter()
            .filter_map(|each| if let Verdict::Reserve(start) = each.verdict { start } else { None });
        if let Some((until, pool)) = reserved.chain(plan.valid_until).min().zip(pools.first()) {
            let left = Duration::try_from(until.duration_since(time)).unwrap_or_default().min(LONGEST_ALARM);
            self.set_pools_alarm(pool, now + left);
        }

        let called_elsewhere = self.pools.values().map(|pool| pool.called_writes).sum::<u32>();
        let mut calls = Calls { writes: self.writes_underway() + called_elsewhere, ..Calls::default() };
        let (mut gangs, mut started) = (Vec::new(), HashSet::default());
        for Decision { request, verdict, seats } in plan.decisions {
            let cause = if let Verdict::Start(cause) = verdict { Some(cause) } else { None };
            if cause.is_some() {
                self.remember_seats(&request, &seats);
            }
            if let Some(id) =
                seats.first().and_then(|seat| self.get(&seat.uid)?.shape.gang.clone()).filter(|_| cause.is_some())
            {
                gangs.push((id, request.clone(), true));
                started.insert(request);
            }
            seats.into_iter().for_each(|seat| self.adopt_seat(seat, cause, &mut calls, facts, now));
        }
        for uid in before.into_iter().filter(|uid| !calls.uids.contains(uid)) {
            let is_underway = self.is_underway(&uid);
            let Some(waiter) = self.waiters.get_mut(&uid) else { continue };
            if is_underway {
                waiter
                    .pools
                    .iter()
                    .for_each(|pool| self.pools.entry(pool.clone()).or_default().planned.push(uid.clone()));
                continue;
            } else if waiter.turn().is_some() {
                waiter.stage = Stage::Waiting;
            }
            let uncalled = waiter.shape.gang.clone().filter(|_| !started.contains(&waiter.request));
            gangs.extend(uncalled.map(|id| (id, waiter.request.clone(), false)));
        }
        let outdated = self.outdated.clone();
        gangs.sort_unstable();
        gangs.dedup();
        gangs.into_iter().for_each(|(id, request, is_called)| self.call_gang(&id, &request, is_called, facts));
        self.outdated = outdated;

        // Those who had their try in a stall may have another.
        for pool in pools {
            let is_calling =
                calls.uids.iter().any(|uid| self.get(uid).is_some_and(|waiter| waiter.pools.contains(pool)))
                    || self.underway.values().any(|each| each.pools.contains(pool));
            if !is_calling && self.stalls.end(std::slice::from_ref(pool)) {
                self.disturb([pool], Urgency::BeforeNextAnswer);
            }
            self.signal(Signal::Planned(pool.clone()));
        }
    }

    /// With a `cause`, everything is set aside for it, and it is called unless it must wait to write.
    fn adopt_seat(
        &mut self,
        Seat { uid, chosen, node, allotments }: Seat,
        cause: Option<StartCause>,
        calls: &mut Calls,
        facts: &Facts,
        now: Instant,
    ) {
        let Some(waiter) = self.waiters.get_mut(&uid) else { return };
        let keeps_units = allotments.iter().any(|each| each.units_at(&each.pool, crate::clock::now()) > 0);
        waiter.allotments = allotments;
        if cause.is_some() {
            waiter.chosen = chosen;
        }
        let writes = cause.map_or(0, |_| Self::large(facts.holds_wanted_by(&waiter.shape)));
        calls.is_held_up |= Self::is_too_much(calls.writes, writes);
        calls.writes += writes;
        calls.without_scheduler += usize::from(cause.is_some() && waiter.shape.is_nodeless());
        let awaits_writes = calls.is_held_up && writes > 0;
        let is_in_backlog = waiter.shape.is_nodeless() && calls.without_scheduler > MOST_CALLED_WITHOUT_SCHEDULER;
        for (at, pool) in waiter.pools.iter().enumerate() {
            let pool = self.pools.entry(pool.clone()).or_default();
            pool.planned.push(uid.clone());
            pool.awaits_writes |= awaits_writes;
            pool.called_writes += if at == 0 && !awaits_writes { writes } else { 0 };
        }
        let mut wakes = false;
        if let Some(cause) = cause.filter(|_| !awaits_writes && !is_in_backlog && !waiter.is_paused()) {
            let length = if self.stalls.is_hurried(&waiter.pools, now) { SHORT_TURN } else { TURN };
            wakes = waiter.call(node, cause, length, now);
            calls.uids.insert(uid.clone());
        }
        // Units are kept only for a pod that the scheduler can be asked about, and a gang's go through together.
        let opens = waiter.gate == Gate::Closed && (cause.is_some() || (keeps_units && waiter.shape.gang.is_none()));
        let signal = match (waiter.needs_scheduler(), waiter.gate, waiter.who) {
            (true, Gate::Closed, _) if opens => Some(Signal::Lift as fn(_) -> _),
            _ if !wakes => None,
            (true, Gate::Open, _) => Some(Signal::Wake as _),
            (true, ..) => Some(Signal::Lift as _),
            (false, _, Who::Claim) => Some(Signal::Allocate as _),
            (false, _, Who::Workload) => Some((|workload: ObjectRef| Signal::Answer(workload.uid)) as _),
            (false, ..) => Some(Signal::Assign as _),
        };
        let signal = signal.map(|signal| signal(waiter.object().clone()));
        if opens {
            self.set_gate(&uid, Gate::Opening);
        }
        signal.into_iter().for_each(|signal| self.signal(signal));
        self.set_waiters_alarm(&uid);
    }

    /// Forgets the pools for which nobody waits.
    fn tidy_up(&mut self, pools: &BTreeSet<Name>) {
        for pool in pools.iter().filter(|pool| !self.line.has_requests_for(pool)) {
            self.pools.remove(pool);
            self.outdated.remove(pool);
        }
    }

    fn set_pools_alarm(&mut self, name: &Name, time: Instant) {
        let old = self.pools.entry(name.clone()).or_default().alarm.replace(time);
        if let Some(old) = old {
            self.alarms.remove(&(old, Alarm::Pool(name.clone())));
        }
        self.set_alarm(time, Alarm::Pool(name.clone()));
    }

    pub(super) fn set_waiters_alarm(&mut self, uid: &Name) {
        let deadline = self.get(uid).and_then(Waiter::deadline);
        deadline.into_iter().for_each(|time| self.set_alarm(time, Alarm::Waiter(uid.clone())));
    }

    /// Ends whatever has run out.
    fn run_clocks(&mut self, facts: &Facts, now: Instant) {
        for (left, alarm) in std::mem::take(&mut self.due) {
            self.set_alarm(now + left, alarm);
        }
        self.end_overdue(now);
        while let Some((_, alarm)) =
            self.alarms.first().filter(|(time, _)| *time <= now).cloned().and_then(|_| self.alarms.pop_first())
        {
            match alarm {
                Alarm::Waiter(uid) => self.run_waiters_clock(&uid, facts, now),
                Alarm::Pool(pool) => self.disturb([&pool], Urgency::BeforeNextAnswer),
                Alarm::Doubt(pool) => self.run_doubts_clock(&pool, now),
                Alarm::Gang(id) => self.run_gangs_clock(&id, facts, now),
                Alarm::Workload(uid) => self.follow_workload(&uid, facts),
            }
        }
    }

    fn run_waiters_clock(&mut self, uid: &Name, facts: &Facts, now: Instant) {
        let is_underway = self.is_underway(uid);
        let Some(waiter) = self.waiters.get_mut(uid).filter(|_| !is_underway) else { return };
        if waiter.deadline().is_none_or(|deadline| deadline > now) {
            return self.set_waiters_alarm(uid);
        }
        waiter.offered.take_if(|offer| offer.expiry() <= now);
        let mut is_unplaceable = false;
        match waiter.stage {
            Stage::Paused { until, .. } if until <= now => waiter.stage = Stage::Waiting,
            Stage::Called(Turn { until, tried, .. }) if until <= now && waiter.can_miss_its_turn() => {
                waiter.stage = Stage::Paused { until: now + PAUSE.after(waiter.missed_turns), until_tried: !tried };
                waiter.missed_turns += 1;
                // A scheduler that is away is no reason to hurry through the line.
                if tried {
                    self.stalls.note_miss(&waiter.pools, uid, false, now);
                }
                is_unplaceable = facts
                    .pods
                    .get(uid)
                    .is_some_and(|pod| pod.last_try == LastTry::Elsewhere && pod.shape.gang.is_none());
            }
            _ => {}
        }
        // A second wake is the plan's to send, and it sets the next alarm.
        let next = waiter.deadline().filter(|deadline| *deadline > now);
        self.disturb_for(uid, Urgency::BeforeNextAnswer);
        next.into_iter().for_each(|time| self.set_alarm(time, Alarm::Waiter(uid.clone())));
        if is_unplaceable {
            self.leave(uid);
        }
    }

    /// The scheduler has got to this pod. True if the last plan did not reckon with it.
    pub(super) fn resume(&mut self, uid: &str) -> bool {
        let Some(waiter) = self.get_mut(uid) else { return true };
        let resumes = waiter.is_with_the_scheduler();
        if resumes {
            waiter.stage = Stage::Waiting;
        }
        resumes
    }

    /// This is the try that a wake would have asked for.
    pub(super) fn mark_tried(&mut self, uid: &str) {
        let Some(waiter) = self.get_mut(uid) else { return };
        waiter.lingers_until = None;
        waiter.turn_mut().into_iter().for_each(|turn| (turn.tried, turn.wake_pending) = (true, false));
    }

    /// The scheduler is being told to leave this pod for now, so this replica must wake it later.
    pub(super) fn note_refusal(&mut self, uid: &str) {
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
        self.disturb_where(|_| true, Urgency::BeforeNextAnswer);
    }
}

impl Waiter {
    /// Starts its turn, or goes on with it. True if it is to be woken.
    fn call(&mut self, node: Option<Name>, cause: StartCause, length: Duration, now: Instant) -> bool {
        if self.turn().is_none() {
            let turn = Turn {
                since: now,
                until: now + length,
                node: None,
                cause,
                wakes: 0,
                wake_pending: false,
                tried: false,
            };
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
