//! Who joins the line and who leaves it, as the facts change.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::Arc;

use super::offers::Offers;
use super::waiter::Stage;
use super::{Gate, Line, Signal, Urgency, Waiter, Who};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::facts::pods::{Asker, Gated, LastTry};
use crate::facts::{Change, Facts};
use crate::hash::HashMap;
use crate::model::rank::Rank;
use crate::model::shape::Shape;

impl Line {
    pub(in crate::plan) fn follow(&mut self, change: &Change, facts: &Facts) {
        match change {
            Change::Asker(uid) => match facts.pods.get(uid) {
                // It comes and goes with its gang.
                Some(pod) if pod.can_be_served() && pod.shape.gang.is_some() => {}
                Some(pod) if pod.can_be_served() => self.follow_pod(pod, facts),
                other => self.dismiss(uid, other.is_some_and(Asker::is_served)),
            },
            Change::Gang(id) => self.follow_gang(id, facts),
            Change::Claim(claim) => self.follow_claim(claim, facts),
            Change::Room { freed: true } => self.disturb(Urgency::BeforeNextAnswer),
            Change::Room { freed: false } => self.disturb(Urgency::Soon),
            _ => {}
        }
    }

    fn follow_pod(&mut self, pod: &Asker, facts: &Facts) {
        let uid = &pod.object.uid;
        // The scheduler's word on an earlier try may come after Berth's own refusal.
        let was_placeable = |waiter: &Waiter| match waiter.last_try {
            LastTry::Berth => !waiter.refused_for_fit,
            LastTry::None => !waiter.refused_here,
            LastTry::Elsewhere => false,
        };
        if pod.last_try == LastTry::Elsewhere && self.get(uid).is_some_and(was_placeable) && !self.is_underway(uid) {
            self.leave(uid);
        } else if pod.last_try == LastTry::Berth
            || pod.has_reason
            || pod.gated == Gated::InLine
            || self.get(uid).is_some()
        {
            self.join_pod(pod, facts);
        } else if pod.last_try == LastTry::None && !self.is_underway(uid) {
            self.demand.add_untried(pod, facts);
        } else {
            self.demand.remove_untried(uid);
        }
    }

    /// Adds the pod, or brings its entry up to date.
    pub(in crate::plan) fn join_pod(&mut self, pod: &Asker, facts: &Facts) {
        let rank = if pod.shape.gang.is_some() { self.ranks.get(&pod.object.uid).cloned() } else { Some(pod.rank()) };
        rank.into_iter().for_each(|rank| self.join_as(rank, pod, facts));
    }

    pub(super) fn join_as(&mut self, rank: Rank, pod: &Asker, facts: &Facts) {
        let uid = &pod.object.uid;
        if pod.gated == Gated::InLine && !pod.has_reason && self.get(uid).is_none() {
            self.signal(Signal::Gated(pod.object.clone()));
        }
        self.demand.remove_untried(uid);
        self.join(rank, &pod.shape, Some(pod), facts);
        let cleared_node = pod.preempting_on.clone().filter(|_| facts.nodes_differ_for(&pod.shape));
        let Some(waiter) = self.get_mut(uid) else { return };
        waiter.last_try = pod.last_try;
        if std::mem::replace(&mut waiter.nudge, pod.nudge) != pod.nudge {
            waiter.turn_mut().into_iter().for_each(|turn| turn.wake_pending = false);
        }
        if waiter.cleared_node != cleared_node {
            // Turns that it missed here were on nodes that the scheduler may never have offered.
            if cleared_node.is_some() && waiter.offered.is_none() && !waiter.wasted_its_victims {
                (waiter.missed_turns, waiter.stage) = (0, Stage::Waiting);
            }
            waiter.cleared_node = cleared_node;
            self.disturb(Urgency::BeforeNextAnswer);
        }
    }

    fn follow_claim(&mut self, object: &ObjectRef, facts: &Facts) {
        let claim = facts.claims.find(object);
        match claim.filter(|claim| claim.is_pending() && claim.begins_after(crate::clock::now()).is_none()) {
            Some(claim) => {
                // Claims have no priority, and no finer age than the second: they follow that second's pods.
                let created = claim.in_line_since();
                let priority = if claim.is_certain() { i32::MAX } else { 0 };
                let rank = Rank::new(false, priority, created, jiff::Timestamp::MAX, object);
                let shape = Arc::new(Shape::of_claim(&object.namespace, &object.name));
                self.join(rank, &shape, None, facts);
            }
            None => self.dismiss(&object.uid, claim.is_some_and(|claim| claim.is_allocated())),
        }

        // The Claim may be new, gone, or on another pool.
        let key = (object.namespace.clone(), object.name.clone());
        if self.wanting(&key).next().is_some_and(|(_, first)| first.pools != facts.pools_of(&first.shape)) {
            for rank in self.wanting(&key).map(|(rank, _)| rank.clone()).collect::<Vec<_>>() {
                if let Some(waiter) = self.take(&rank) {
                    self.put(rank, Waiter { pools: facts.pools_of(&waiter.shape), ..waiter });
                }
            }
        }
    }

    fn join(&mut self, rank: Rank, shape: &Arc<Shape>, pod: Option<&Asker>, facts: &Facts) {
        let (who, gated) = pod.map_or((Who::Claim, false), |pod| (Who::Pod, pod.gated == Gated::InLine));
        if let Some(waiter) = self.waiters.get(&rank).filter(|waiter| waiter.shape == *shape) {
            if !gated && waiter.gate != Gate::Open {
                self.move_to_front(&rank, Gate::Open);
            }
            return;
        }
        if self.ranks.is_empty() {
            // No offer is left, so the names of past nodes can go.
            self.offers = Offers::default();
        }
        let old = self.leave(&rank.object.uid);
        let urgency = if who == Who::Claim || old.is_some() { Urgency::BeforeNextAnswer } else { Urgency::Soon };
        let gate = match &old {
            _ if !gated => Gate::Open,
            Some(old) if old.gate == Gate::Opening => Gate::Opening,
            _ => Gate::Closed,
        };
        let (shape, pools) = (shape.clone(), facts.pools_of(shape));
        let mut waiter = Waiter { who, shape, pools, gate, promises: Vec::new(), ..old.unwrap_or_default() };
        if !waiter.is_paused() {
            (waiter.stage, waiter.wasted_its_victims) = (Stage::Waiting, false);
        }
        waiter.lane = (Arc::as_ptr(&waiter.shape).addr(), pod.is_some_and(|pod| pod.may_preempt));
        if !rank.is_preempting() {
            waiter.offered.iter_mut().for_each(|offer| offer.omits_mark = None);
        }
        self.put(rank, waiter);
        self.disturb(urgency);
    }

    /// It has its units, or no longer wants them.
    pub(super) fn dismiss(&mut self, uid: &str, served: bool) {
        self.demand.remove_untried(uid);
        self.withdraw_set_aside(uid);
        let Some((rank, waiter)) = self.ranks.get(uid).cloned().zip(self.leave(uid)) else { return };
        self.end_underway(uid);
        if served {
            self.stalls.end(&waiter.pools);
            waiter.shape.gang.iter().for_each(|id| self.drop_member(id, &rank));
            // Other preemptors may have been waiting to see where this one leaves them room.
            if rank.is_preempting() {
                self.offers.outdate();
            }
        }
    }

    pub(super) fn leave(&mut self, uid: &str) -> Option<Waiter> {
        let waiter = self.take(&self.ranks.get(uid)?.clone())?;
        waiter.promises.iter().for_each(|promise| self.promised.withdraw(promise));
        // In any case another may now be near the front.
        self.disturb(if waiter.promises.is_empty() { Urgency::Soon } else { Urgency::BeforeNextAnswer });
        Some(waiter)
    }

    pub(super) fn move_to_front(&mut self, rank: &Rank, gate: Gate) {
        let Some(waiter) = self.waiters.get_mut(rank) else { return };
        if std::mem::replace(&mut waiter.gate, gate) == Gate::Closed {
            remove_from(&mut self.tail, &waiter.lane, rank);
            self.front.insert(rank.clone());
        }
    }

    fn put(&mut self, rank: Rank, waiter: Waiter) {
        let lane =
            if waiter.gate == Gate::Closed { self.tail.entry(waiter.lane).or_default() } else { &mut self.front };
        lane.insert(rank.clone());
        for name in &waiter.shape.claims {
            self.claims_wanted.entry((waiter.shape.namespace.clone(), name.clone())).or_default().insert(rank.clone());
        }
        self.count(&rank, &waiter.pools, 1);
        self.ranks.insert(rank.object.uid.clone(), rank.clone());
        self.waiters.insert(rank, Box::new(waiter));
    }

    fn take(&mut self, rank: &Rank) -> Option<Waiter> {
        let waiter = *self.waiters.remove(rank)?;
        self.ranks.remove(&rank.object.uid);
        if !self.front.remove(rank) {
            remove_from(&mut self.tail, &waiter.lane, rank);
        }
        for name in &waiter.shape.claims {
            remove_from(&mut self.claims_wanted, &(waiter.shape.namespace.clone(), name.clone()), rank);
        }
        self.count(rank, &waiter.pools, -1);
        Some(waiter)
    }

    fn count(&mut self, rank: &Rank, pools: &[Name], step: i64) {
        for pool in pools {
            self.demand.count_waiter(pool, rank.priority(), step);
            self.signal(Signal::Waiters(pool.clone()));
        }
    }
}

fn remove_from<K: Eq + Hash>(index: &mut HashMap<K, BTreeSet<Rank>>, key: &K, rank: &Rank) {
    if index.get_mut(key).is_some_and(|ranks| ranks.remove(rank) && ranks.is_empty()) {
        index.remove(key);
    }
}
