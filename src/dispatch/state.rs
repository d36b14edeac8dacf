//! The facts and the line, kept in step, and what is read from both.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};

use jiff::Timestamp;
use tokio::time::Instant;

use super::published::{Edit, Published, Reader};
use super::{Dispatcher, FRONT_LENGTH, Gate, Outcome, Signal, Waiter};
use crate::Name;
use crate::facts::asker::{Asker, LastTry};
use crate::facts::{Change, Facts};
use crate::hash::HashMap;
use crate::model::constraints::Reach;
use crate::model::rank::Standing;
use crate::model::verdict::Ignored;
use crate::plan::forecast::{Forecast, forecast};
use crate::plan::schedule::Allotment;
use crate::plan::{Dispatch, Member, Offered, Outlook, Request, Seat, Who, in_order};

/// It reads as its [`Facts`]. Those change only through [`Self::edit`], so the line never misses a change.
pub struct State {
    pub(super) facts: Published<Facts>,
    pub dispatch: Dispatcher,
    changes: Vec<Change>,
}

impl Deref for State {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.facts
    }
}

impl State {
    /// `fit` is `None` to leave resource fit to kube-scheduler.
    pub fn new(fit: Option<Ignored>) -> Self {
        let dispatch = Dispatcher { front_length: FRONT_LENGTH, ..Dispatcher::default() };
        Self { facts: Published::new(Facts::new(fit)), dispatch, changes: Vec::new() }
    }

    pub fn edit(&mut self) -> Editor<'_> {
        Editor { facts: self.facts.edit(), dispatch: &mut self.dispatch, changes: &mut self.changes }
    }

    pub fn facts_reader(&self) -> Reader<Facts> {
        self.facts.reader()
    }

    /// What has happened to the facts and to the line since the last call.
    pub fn take_news(&mut self) -> (Vec<Change>, Vec<Signal>) {
        (std::mem::take(&mut self.changes), std::mem::take(&mut self.dispatch.signals))
    }

    /// The facts now, with what is set aside.
    pub fn outlook(&self) -> Outlook<'_> {
        Outlook::new(&self.facts, Cow::Borrowed(&self.dispatch.schedule), crate::clock::now())
    }

    /// The facts now, with what is set aside for those who are starting in the pool or have preempted there.
    pub fn outlook_for_bookings(&self, pool: &str) -> Outlook<'_> {
        let Dispatcher { pools, underway, .. } = &self.dispatch;
        let planned = pools.get(pool).into_iter().flat_map(|pool| &pool.planned);
        let is_granted = |waiter: &&Waiter| {
            let is_preempting = self.dispatch.line.get(&waiter.request).is_some_and(|it| it.rank.is_preempting());
            (waiter.turn().is_some() || is_preempting) && !underway.contains_key(&waiter.object().uid)
        };
        let granted = planned.filter_map(|uid| self.dispatch.get(uid)).filter(is_granted);
        let allotments = granted.flat_map(|waiter| &waiter.allotments);
        let schedule = allotments.chain(underway.values().flat_map(|each| each.allotments())).collect();
        Outlook::new(&self.facts, Cow::Owned(schedule), crate::clock::now())
    }

    /// A try at taking units is over. Unless it succeeded, the asker has its place again.
    pub fn end_bind(&mut self, uid: &str, outcome: Outcome, now: Instant) {
        self.dispatch.end_bind(&self.facts, uid, outcome, now);
    }

    /// Those who wait for this pool, in the order in which they would be served if nobody came or went.
    pub fn waiting_for(&self, pool: &str) -> impl Iterator<Item = &Waiter> + use<'_> {
        let (members, pool) = (self.requests_for(pool).flat_map(|request| &request.members), Name::from(pool));
        members.filter_map(|member| self.dispatch.get(&member.uid)).filter(move |waiter| waiter.pools.contains(&pool))
    }

    pub(super) fn requests_for(&self, pool: &str) -> impl Iterator<Item = &Request> + use<'_> {
        in_order(&Outlook::unplanned(&self.facts, crate::clock::now()), &self.dispatch.line, pool)
    }

    /// For about the first `depth` in the pool's line.
    pub fn forecast(&self, pool: &Name, depth: usize, now: Timestamp) -> Forecast {
        forecast((&self.facts, &self.dispatch.line), &self.dispatch.line.connected(pool), self, depth, now)
    }

    /// What fit skips for waiters. The scheduler has passed each on some node, so what they request
    /// and no node advertises is served in another way.
    pub fn ignored_for_waiters(&self) -> Ignored {
        let served = self.dispatch.passed_resources.keys();
        let served = served.filter(|name| !self.known_nodes().any(|(node, _)| node.allocatable.lists(name)));
        Ignored { served: served.cloned().collect(), ..self.fit.clone().unwrap_or_default() }
    }

    /// Tells the Claims among a pool's first hundred waiters their places. Past ten those are rounded up, so
    /// that a hand-off changes few of them.
    pub fn number_claims(&mut self, pool: &str) {
        const MOST: u32 = 100;
        if self.dispatch.pools.get(pool).is_none_or(|pool| pool.claims == 0) {
            return;
        }
        let uid = |waiter: &Waiter| waiter.object().uid.clone();
        let places: HashMap<Name, u32> = self.waiting_for(pool).map(uid).zip(1..=MOST).collect();
        for claim in Vec::from_iter(self.dispatch.waiters_of(pool).filter(|waiter| waiter.who == Who::Claim).map(uid)) {
            let place = places.get(&claim).map(|place| if *place > 10 { place.next_multiple_of(10) } else { *place });
            self.dispatch.get_mut(&claim).into_iter().for_each(|waiter| waiter.place = place);
        }
    }
}

impl Dispatch for State {
    fn starts_take_time(&self) -> bool {
        true
    }

    fn is_backing_off(&self, request: &Request) -> bool {
        let (Dispatcher { stalls, gangs, doubts, line, .. }, first) = (&self.dispatch, &request.members[0]);
        if request.rank.standing() == Standing::Waiting && doubts.hold_back(request, line) {
            return true;
        }
        if first.who == Who::Workload && self.lacks_quota(request.id()) {
            return true;
        }
        let has_failed = |waiter: &Waiter| waiter.is_paused() || stalls.has_tried(&waiter.pools, &waiter.object().uid);
        let mut waiters = request.members.iter().filter_map(|member| self.dispatch.get(&member.uid));
        let Some(id) = first.shape.gang.as_ref() else {
            return waiters.any(has_failed)
                || (first.shape.has_claimed_volumes && stalls.has_given_up_on_volumes(&request.pools));
        };
        // A pod with affinity may have a node once another of its gang has.
        let has_no_node =
            |waiter: &Waiter| waiter.last_try == LastTry::Elsewhere && waiter.shape.constraints.reach == Reach::Nowhere;
        gangs.is_paused(id)
            || request.pools.iter().any(|pool| stalls.spare_calls(pool) > 0)
            || (!gangs.joins_a_run(id, request.id()) && waiters.any(|waiter| has_failed(waiter) || has_no_node(waiter)))
    }

    fn is_underway(&self, uid: &str) -> bool {
        self.dispatch.is_underway(uid)
    }

    fn called_with(&self, uid: &str) -> &[Allotment] {
        self.dispatch.get(uid).filter(|waiter| waiter.turn().is_some()).map_or(&[], |waiter| &waiter.allotments)
    }

    fn seats_of_workload(&self, member: &Member) -> &[Seat] {
        let of_pod = || Some(self.workloads.of_pod(self.pods.get(&member.uid)?)?.object.uid.as_str());
        let uid = member.uid.split_once('/').map(|(workload, _)| workload).or_else(of_pod);
        uid.and_then(|uid| self.dispatch.workloads.seats.get(uid)).map_or(&[], Vec::as_slice)
    }

    fn fit(&self) -> Option<Ignored> {
        self.fit.is_some().then(|| self.ignored_for_waiters())
    }

    fn offer(&self, uid: &str, node: &Name) -> Option<Offered> {
        let (waiter, offers) =
            (self.dispatch.get(uid).filter(|waiter| !waiter.goes_by_shape())?, &self.dispatch.offers);
        Some(match waiter.offered.as_deref() {
            // A cleared node stays its own until the mark is off, even if refused, so no second victim moves in.
            _ if waiter.cleared_node.as_ref() == Some(node) => Offered::Yes,
            Some(offer) if offers.lists(offer, node) => Offered::Yes,
            Some(offer) if offers.allows(offer, node) => Offered::Perhaps,
            _ => Offered::No,
        })
    }

    fn may_evict(&self, request: &Request) -> bool {
        let has_failed = request.members[0].shape.gang.as_ref().is_some_and(|id| self.dispatch.gangs.has_failed(id));
        !has_failed && self.refused_node(request.id()).is_none()
    }

    fn may_clear(&self, pod: &Asker, node: &Name) -> bool {
        let is_unoffered = |waiter: &Waiter| pod.preempting_on.is_none() && waiter.offered.is_none();
        self.dispatch
            .get(&pod.object.uid)
            .is_some_and(|waiter| is_unoffered(waiter) || self.is_on_offer(waiter, pod, node))
    }
}

impl Waiter {
    /// The scheduler has passed it on some node.
    pub(super) fn is_seen_by_the_scheduler(&self) -> bool {
        self.gate != Gate::Closed && self.needs_scheduler()
    }
}

/// The facts, open to change. The line catches up when this is dropped.
pub struct Editor<'a> {
    facts: Edit<'a, Facts>,
    dispatch: &'a mut Dispatcher,
    changes: &'a mut Vec<Change>,
}

impl Deref for Editor<'_> {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.facts
    }
}

impl DerefMut for Editor<'_> {
    fn deref_mut(&mut self) -> &mut Facts {
        &mut self.facts
    }
}

impl Drop for Editor<'_> {
    fn drop(&mut self) {
        let Self { facts, dispatch, changes } = self;
        if facts.synced {
            facts.regroup();
            facts.recount_changed(Instant::now());
        }
        let news = facts.take_changes();
        facts.finish();
        for change in news {
            dispatch.follow(&change, facts);
            changes.push(change);
        }
    }
}
