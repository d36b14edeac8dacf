//! Who joins the line and who leaves it, as the facts change.

use super::offers::Offers;
use super::waiter::Stage;
use super::{Dispatcher, Gate, Signal, Urgency, Waiter};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::facts::asker::{Asker, Gated, LastTry};
use crate::facts::{Change, Facts};
use crate::model::rank::{Rank, Standing};
use crate::plan::{Member, Request, Who};

impl Dispatcher {
    pub(super) fn follow(&mut self, change: &Change, facts: &Facts) {
        match change {
            Change::Asker(uid) => match facts.pods.get(uid) {
                // It comes and goes with its gang.
                Some(pod) if pod.can_be_served() && pod.shape.gang.is_some() => {}
                Some(pod) if pod.can_be_served() => self.follow_pod(pod, facts),
                other => {
                    self.dismiss(uid, other.is_some_and(Asker::is_served));
                    if other.is_none_or(|pod| pod.terminating) {
                        self.note_early_end(uid, facts);
                    }
                }
            },
            Change::Gang(id) => self.follow_gang(id, facts),
            Change::Workload(uid) => self.follow_workload(uid, facts),
            Change::Rules(pool) => self.follow_workloads_of(pool, facts),
            Change::Claim(claim) => self.follow_claim(claim, facts),
            Change::Room { pool, freed: true } => self.disturb([pool], Urgency::BeforeNextAnswer),
            Change::Room { pool, freed: false } => self.disturb([pool], Urgency::Soon),
            Change::Nodes | Change::Namespaces => self.disturb_where(|_| true, Urgency::BeforeNextAnswer),
            Change::Load => self.disturb_where(|pool| pool.awaits_nodes, Urgency::Soon),
            _ => {}
        }
    }

    /// A reservation that counted on this holder's time limit may begin sooner, and a newcomer must not see that first.
    fn note_early_end(&mut self, uid: &Name, facts: &Facts) {
        let now = crate::clock::now();
        let pools = facts.holds.of_user(uid).map(|(_, hold)| &hold.spec.pool);
        let pools = Vec::from_iter(pools.filter(|pool| self.schedule.on_units(pool).any(|span| span.from > now)));
        self.disturb(pools, Urgency::BeforeNextAnswer);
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
            || (pod.is_granted && pod.last_try == LastTry::None)
            || pod.gated == Gated::InLine
            || self.get(uid).is_some()
        {
            self.join_pod(pod, facts);
        } else if pod.last_try == LastTry::None && !self.is_underway(uid) {
            self.demand.edit().add_untried(pod, facts);
        } else {
            self.demand.edit().remove_untried(uid);
        }
    }

    /// Adds the pod, or brings its entry up to date. One of a gang joins only with its wave.
    pub(super) fn join_pod(&mut self, pod: &Asker, facts: &Facts) {
        if pod.shape.gang.is_none() {
            self.join(Request::of_pod(facts, pod), facts);
        }
    }

    fn follow_claim(&mut self, object: &ObjectRef, facts: &Facts) {
        let claim = facts.claims.find(object);
        self.preempting_claims.remove(object);
        self.preempting_claims.extend(claim.filter(|claim| claim.status.preempting).map(|_| object.clone()));
        let is_a_part = self.follow_part(object, facts);
        match claim.filter(|claim| claim.is_pending() && claim.begins_after(crate::clock::now()).is_none()) {
            _ if is_a_part => {}
            Some(claim) => self.join(Request::of_claim(facts, claim), facts),
            None => self.dismiss(&object.uid, claim.is_some_and(|claim| claim.is_allocated())),
        }

        // The Claim may be new, gone, allocated or edited. What holds for its first pod holds for all.
        let key = (object.namespace.clone(), object.name.clone());
        let workloads = self.wanting(&key).filter(|waiter| waiter.who == Who::Workload).map(|it| it.request.clone());
        Vec::from_iter(workloads).iter().for_each(|uid| self.review_workload(uid, facts));
        let pod_of = |waiter: &Waiter| facts.pods.get(&waiter.object().uid);
        let is_current = |pod: &Asker| {
            pod.shape.gang.is_none() && self.line.get(&pod.object.uid) == Some(&Request::of_pod(facts, pod))
        };
        if self.wanting(&key).find_map(pod_of).is_some_and(|first| !is_current(first)) {
            let pods = Vec::from_iter(self.wanting(&key).filter_map(pod_of));
            pods.iter().for_each(|pod| self.join_pod(pod, facts));
            let gangs = std::collections::BTreeSet::from_iter(pods.iter().filter_map(|pod| pod.shape.gang.as_ref()));
            gangs.into_iter().for_each(|id| self.follow_gang(id, facts));
        }
    }

    /// Adds the request and its members, or brings them up to date.
    pub(super) fn join(&mut self, request: Request, facts: &Facts) {
        if self.waiters.is_empty() {
            // No offer is left, so the names of past nodes can go.
            self.offers = Offers::default();
        }
        request
            .members
            .iter()
            .filter(|member| member.who != Who::Vacancy)
            .for_each(|member| self.seat(member, &request, facts));
        let old = self.line.get(request.id());
        if old == Some(&request) {
            return;
        }
        // Until it is planned, the next small ask would take what it is to collect.
        let has_idle_units = |pool: &Name| facts.pools.get(pool).is_some_and(|pool| facts.unused(pool) > 0);
        let is_urgent = old.is_some()
            || request.members[0].who != Who::Pod
            || request.rank.standing() != Standing::Waiting
            || (request.is_large(facts) && request.pools.iter().any(has_idle_units));
        let pools = Vec::from_iter(old.into_iter().chain([&request]).flat_map(|request| request.pools.clone()));
        for pool in &request.pools {
            self.pools.entry(pool.clone()).or_default();
        }
        self.doubts.judge_newcomer(&request, facts);
        self.line.insert(request, facts);
        self.disturb(&pools, if is_urgent { Urgency::BeforeNextAnswer } else { Urgency::Soon });
    }

    fn seat(&mut self, Member { who, uid, shape }: &Member, request: &Request, facts: &Facts) {
        let pod = facts.pods.get(uid).filter(|_| *who == Who::Pod);
        let is_gated = pod.is_some_and(|pod| pod.gated == Gated::InLine);
        let claim = || facts.claims.get(&shape.namespace, shape.claims.first()?);
        let own = || pod.map(Asker::rank).or_else(|| Some(Request::of_claim(facts, claim()?).rank));
        let rank = (uid != request.id()).then(own).flatten().unwrap_or_else(|| request.rank.clone());
        let known = self.get(uid);
        let gate = match known {
            _ if !is_gated => Gate::Open,
            Some(known) if known.gate == Gate::Opening => Gate::Opening,
            _ => Gate::Closed,
        };
        let pools = if request.members.len() == 1 { request.pools.clone() } else { facts.pools_of(shape) };
        if let Some(pod) = pod.filter(|pod| is_gated && !pod.has_reason && known.is_none()) {
            self.signal(Signal::Gated(pod.object.clone()));
        }
        self.demand.edit().remove_untried(uid);
        let is_the_same = |known: &Waiter| known.rank == rank && known.shape == *shape && known.pools == pools;
        if self.get(uid).is_some_and(is_the_same) {
            self.set_gate(uid, gate);
        } else {
            let old = self.take(uid).unwrap_or_else(|| Waiter::new(rank.clone()));
            let mut waiter = Waiter { rank, who: *who, shape: shape.clone(), pools, gate, ..old };
            if !waiter.is_paused() {
                (waiter.stage, waiter.wasted_its_victims) = (Stage::Waiting, false);
            }
            if !waiter.rank.is_preempting() {
                waiter.offered.iter_mut().for_each(|offer| offer.omits_mark = None);
            }
            self.put(waiter);
        }
        let Some(waiter) = self.get_mut(uid) else { return };
        waiter.request = request.id().clone();
        pod.into_iter().for_each(|pod| self.follow_tries(pod, facts));
    }

    /// Notes what the pod shows of the scheduler's tries, of wakes and of preemption.
    fn follow_tries(&mut self, pod: &Asker, facts: &Facts) {
        let cleared_node =
            pod.preempting_on.clone().filter(|node| !node.is_empty() && facts.nodes_differ_for(&pod.shape));
        let Some(waiter) = self.get_mut(&pod.object.uid) else { return };
        let mut is_news =
            std::mem::replace(&mut waiter.last_try, pod.last_try) != pod.last_try && pod.shape.gang.is_some();
        if std::mem::replace(&mut waiter.nudge, pod.nudge) != pod.nudge {
            waiter.turn_mut().into_iter().for_each(|turn| turn.wake_pending = false);
        }
        if waiter.cleared_node != cleared_node {
            // Turns that it missed here were on nodes that the scheduler may never have offered.
            if cleared_node.is_some() && waiter.offered.is_none() && !waiter.wasted_its_victims {
                (waiter.missed_turns, waiter.stage) = (0, Stage::Waiting);
            }
            (waiter.cleared_node, is_news) = (cleared_node, true);
        }
        if is_news {
            self.disturb_for(&pod.object.uid, Urgency::BeforeNextAnswer);
        }
    }

    /// It has its units, or no longer wants them.
    pub(super) fn dismiss(&mut self, uid: &str, served: bool) {
        self.demand.edit().remove_untried(uid);
        self.withdraw_set_aside(uid);
        let Some(waiter) = self.leave(uid) else { return };
        self.end_underway(uid);
        if served {
            self.stalls.end(&waiter.pools);
            // Other preemptors may have been waiting to see where this one leaves them room.
            if waiter.rank.is_preempting() {
                self.offers.outdate();
            }
        }
    }

    pub(super) fn leave(&mut self, uid: &str) -> Option<Waiter> {
        let waiter = self.take(uid)?;
        self.line.remove(uid);
        waiter.allotments.iter().for_each(|allotment| self.schedule.edit().withdraw(allotment));
        // In any case another may now be near the front.
        self.disturb(
            &waiter.pools,
            if waiter.allotments.is_empty() { Urgency::Soon } else { Urgency::BeforeNextAnswer },
        );
        Some(waiter)
    }

    pub(super) fn set_gate(&mut self, uid: &str, gate: Gate) {
        if let Some(mut waiter) = self.waiters.remove(uid) {
            if waiter.gate != gate {
                self.count_gate(&waiter, -1);
                waiter.gate = gate;
                self.count_gate(&waiter, 1);
            }
            self.waiters.insert(uid.into(), waiter);
        }
    }

    fn put(&mut self, waiter: Waiter) {
        for name in &waiter.shape.claims {
            let key = (waiter.shape.namespace.clone(), name.clone());
            self.claims_wanted.entry(key).or_default().insert(waiter.rank.clone());
        }
        self.count(&waiter, 1);
        self.waiters.insert(waiter.object().uid.clone(), Box::new(waiter));
    }

    fn take(&mut self, uid: &str) -> Option<Waiter> {
        let waiter = *self.waiters.remove(uid)?;
        for name in &waiter.shape.claims {
            let key = (waiter.shape.namespace.clone(), name.clone());
            let is_last = |ranks: &mut std::collections::BTreeSet<Rank>| ranks.remove(&waiter.rank) && ranks.is_empty();
            if self.claims_wanted.get_mut(&key).is_some_and(is_last) {
                self.claims_wanted.remove(&key);
            }
        }
        self.count(&waiter, -1);
        Some(waiter)
    }

    fn count(&mut self, waiter: &Waiter, step: isize) {
        for name in &waiter.pools {
            let pool = self.pools.entry(name.clone()).or_default();
            toggle(&mut pool.all, &waiter.object().uid, step);
            pool.claims = pool.claims.saturating_add_signed(step * isize::from(waiter.who == Who::Claim));
            self.demand.edit().count_waiter(name, waiter.rank.priority(), step as i64);
            self.signal(Signal::Waiters(name.clone()));
        }
        self.count_gate(waiter, step);
    }

    fn count_gate(&mut self, waiter: &Waiter, step: isize) {
        if waiter.is_seen_by_the_scheduler() {
            self.demand.edit().count_at_the_front(&waiter.pools, waiter.rank.priority(), step as i64);
        }
        for pool in &waiter.pools {
            let pool = self.pools.entry(pool.clone()).or_default();
            if waiter.is_seen_by_the_scheduler() {
                toggle(&mut pool.open, &waiter.object().uid, step);
            }
            pool.gated = pool.gated.saturating_add_signed(step * isize::from(waiter.is_in_the_tail()));
        }
        for resource in waiter.shape.requests.servable().filter(|_| waiter.gate == Gate::Open) {
            let count = self.passed_resources.entry(resource.clone()).or_default();
            *count = count.saturating_add_signed(step);
            self.passed_resources.retain(|_, count| *count > 0);
        }
    }
}

fn toggle(set: &mut crate::hash::HashSet<Name>, uid: &Name, step: isize) {
    if step > 0 {
        set.insert(uid.clone());
    } else {
        set.remove(uid);
    }
}
