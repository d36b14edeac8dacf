//! The front of the line is the waiters that the scheduler sees. The tail stays behind Berth's gate.

use std::collections::BTreeSet;

use super::demand::PoolDemand;
use super::{Dispatcher, Gate, Signal, State, Waiter};
use crate::Name;
use crate::facts::Facts;
use crate::facts::pool::PoolEntry;
use crate::hash::{HashMap, HashSet};
use crate::plan::schedule::Schedule;

/// Beyond those that have a turn, a look for the front passes over this many that have no place in it.
const MOST_PASSED_OVER: usize = 512;
/// Unless `--line-front` is less.
const SHORTEST_FRONT: usize = 4;

/// Its waiters can neither evict, nor have a node with more units made for them.
pub(super) fn is_simply_full(pool: &PoolEntry, idle_units: i64) -> bool {
    idle_units == 0 && !pool.spec.preempts() && !pool.differs_by_node()
}

/// What the length of each pool's front follows from.
pub(super) struct Front<'a> {
    pub facts: &'a Facts,
    pub schedule: &'a Schedule,
    pub demand: &'a PoolDemand,
    /// `--line-front`.
    pub longest: usize,
}

impl Front<'_> {
    pub fn idle_units(&self, pool: &PoolEntry) -> i64 {
        self.facts.unused(pool).saturating_sub(self.schedule.kept(&pool.meta.name, crate::clock::now()).max(0)).max(0)
    }

    /// The scheduler tries all that it sees whenever any pod ends, and other pods wait meanwhile. So full pools share
    /// one short front.
    pub fn length(&self, pool: &PoolEntry, idle_units: i64) -> usize {
        if !is_simply_full(pool, idle_units) {
            return self.longest;
        }
        let short = (self.longest / 4).max(SHORTEST_FRONT).min(self.longest);
        short.saturating_sub(self.demand.beside(&pool.meta.name))
    }
}

impl State {
    /// After a plan: lifts the gates of those who are near the front of all their pools, and notes who is next in each.
    pub(super) fn move_the_front(&mut self, pools: &BTreeSet<Name>) {
        let mut votes: HashMap<Name, usize> = HashMap::default();
        let mut near = Vec::new();
        for pool in pools {
            let (next, front) = self.front_of(pool);
            front.iter().for_each(|uid| *votes.entry(uid.clone()).or_default() += 1);
            near.extend(front);
            let entry = self.dispatch.pools.entry(pool.clone()).or_default();
            entry.is_contested = next.is_some();
            entry.planned.extend(next.clone());
            self.dispatch.hasten_lapses(pool);
            next.and_then(|uid| self.dispatch.get_mut(&uid)).into_iter().for_each(|waiter| waiter.is_next = true);
        }
        near.retain(|uid| self.dispatch.get(uid).is_some_and(|waiter| votes[uid] >= waiter.pools.len()));
        near.iter().for_each(|uid| self.dispatch.open_gate(uid));
    }

    /// The first waiter without a turn, and those in the tail for whom the front has room.
    fn front_of(&self, name: &Name) -> (Option<Name>, Vec<Name>) {
        let (dispatch, Some(waiters)) = (&self.dispatch, self.dispatch.pools.get(name)) else {
            return (None, Vec::new());
        };
        let uid = |waiter: &Waiter| waiter.object().uid.clone();
        let waits = |waiter: &&Waiter| {
            waiter.turn().is_none() && !waiter.is_paused() && !dispatch.is_underway(&waiter.object().uid)
        };
        let most = if dispatch.front_length == 0 {
            usize::MAX
        } else {
            dispatch.front_length + waiters.planned.len() + MOST_PASSED_OVER
        };
        let mut line = self.waiting_for(name).take(most).filter(waits).peekable();
        let next = line.peek().map(|waiter| uid(waiter));
        if waiters.gated == 0 {
            return (next, Vec::new());
        }
        let open = || waiters.open.iter().filter_map(|uid| dispatch.get(uid)).filter(waits);
        let line = line.filter(|waiter| waiter.needs_scheduler() && waiter.shape.gang.is_none());
        let line = line.filter(|waiter| !dispatch.stalls.has_tried(&waiter.pools, &waiter.object().uid));
        let is_gated = |waiter: &&Waiter| waiter.is_in_the_tail();
        let pool = self.pools.get(name);
        let Dispatcher { schedule, demand, front_length, .. } = dispatch;
        let fronts = Front { facts: self, schedule, demand, longest: *front_length };
        let idle_units = pool.map_or(0, |pool| fronts.idle_units(pool));
        let mut front = match pool.map_or(dispatch.front_length, |pool| fronts.length(pool, idle_units)) {
            _ if dispatch.front_length == 0 => Vec::from_iter(line.filter(is_gated)),
            // The order of a FairShare pool keeps changing, so all who were let through count, wherever they now stand.
            length if pool.is_some_and(|pool| pool.spec.is_fair()) => {
                line.filter(is_gated).take(length - open().take(length).count()).collect()
            }
            length => line.take(length).filter(is_gated).collect(),
        };
        // The lifting of a gate at its turn is all the wake that a pod needs. Before that, only one that lacks a node
        // gains by being seen. In a stall, the scheduler sorts out in advance those that it cannot place.
        let is_stalled = dispatch.stalls.has_stalled(name);
        if dispatch.front_length > 0 && !is_stalled && pool.is_some_and(|pool| is_simply_full(pool, idle_units)) {
            front.retain(|waiter| !self.has_room_for_pod(&waiter.shape));
        }
        // Where units idle, those at the front cannot use them. Each namespace then has one place of its
        // own, since its pod may only need the scheduler or an autoscaler to make room on a node.
        if idle_units > 0 {
            let mut present: HashSet<&Name> =
                open().chain(front.iter().copied()).map(|waiter| &waiter.shape.namespace).collect();
            let firsts = dispatch.line.firsts_of_each_team(name).filter_map(|request| dispatch.get(request.id()));
            let mut firsts = Vec::from_iter(firsts.filter(waits).filter(is_gated));
            firsts.sort_by_key(|waiter| &waiter.rank);
            front.extend(firsts.into_iter().filter(|waiter| present.insert(&waiter.shape.namespace)));
        }
        (next, front.into_iter().map(uid).collect())
    }
}

impl Dispatcher {
    /// Brings a pod from the tail to the front.
    pub fn open_gate(&mut self, uid: &str) {
        if let Some(pod) = self.get(uid).filter(|waiter| waiter.is_in_the_tail()).map(|waiter| waiter.object().clone())
        {
            self.set_gate(uid, Gate::Opening);
            self.signal(Signal::Lift(pod));
        }
    }
}

impl Waiter {
    /// Its gate is closed, and may be lifted before its turn.
    pub(super) fn is_in_the_tail(&self) -> bool {
        self.gate == Gate::Closed && self.needs_scheduler() && self.shape.gang.is_none()
    }
}
