//! Goes down the waiting line once and sets the free units aside for those at its head.
//!
//! A waiter for which everything is set aside has a turn, and is woken. Nobody else is, so a
//! freed seat costs one patch however long the line.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::assess::{Assessment, Source, Take};
use super::promises::{Promise, Promises};
use super::reason::Why;
use crate::Name;
use crate::cluster::backoff::Backoff;
use crate::fit::node::{Load, Node};
use crate::fit::verdict::{self, Ignored};
use crate::hash::{HashMap, HashSet};
use crate::pools::state::line::{Missed, Turn, Urgency, Waiter, Who};
use crate::pools::state::offers::Offer;
use crate::pools::state::pods::LastTry;
use crate::pools::state::pool::PoolEntry;
use crate::pools::state::shape::Shape;
use crate::pools::state::{Change, State};

/// The longest that units stay idle for a pod that could have them but is not bound.
pub const TURN: Duration = Duration::from_secs(10);
/// A wake can cross a try that is under way, so it is repeated once.
const SECOND_WAKE: Duration = Duration::from_secs(3);
/// After a missed turn a waiter is passed over for this long.
const PAUSE: Backoff = Backoff { first: Duration::from_secs(30), longest: Duration::from_secs(300) };

type Site<'a> = (&'a Node, &'a Load);

/// Finds nodes for waiters, remembering what earlier ones were given.
pub struct Planner<'a> {
    pub state: &'a State,
    pub promised: Promises,
    /// `None` leaves resource fit to kube-scheduler.
    fit: Option<Ignored>,
    /// Whether `promised` counts units that are yet to come back, so that a full shelf may have room.
    counts_returns: bool,
    /// Loads that include the waiters placed so far.
    loads: HashMap<&'a str, Load>,
    /// The nodes worth trying, by the pool that narrows them; `None` has every node.
    sites: HashMap<Option<Name>, Rc<[Site<'a>]>>,
    /// For each shape, how many of its sites have proved useless. Room only shrinks during a pass.
    tried: HashMap<*const Shape, usize>,
    /// Shapes of which one waiter could neither be placed nor keep anything.
    hopeless: HashSet<*const Shape>,
    /// The per-host units that waiters were placed to take, by pool and node.
    hosts: Vec<(Name, &'a Name)>,
}

impl State {
    /// Plans the line if something has changed that is at least this urgent, or a deadline has passed.
    pub fn plan_if(&mut self, urgency: Urgency, now: Instant) {
        if self.line.outdated >= Some(urgency) || self.line.next_deadline.is_some_and(|deadline| deadline <= now) {
            self.plan(now);
        }
    }

    fn fit_for_waiters(&self) -> Option<Ignored> {
        self.fit.is_some().then(|| self.ignored_for_waiters())
    }

    pub fn has_turn(&mut self, uid: &str, now: Instant) -> bool {
        self.plan_if(Urgency::BeforeNextAnswer, now);
        self.line.get(uid).is_some_and(|waiter| waiter.turn.is_some())
    }

    pub fn plan(&mut self, now: Instant) {
        let fit = self.fit_for_waiters();
        let mut waiters = std::mem::take(&mut self.line.waiters);
        let mut planner = Planner::new(self, fit);
        let (mut due, mut lapsed) = (Vec::new(), Vec::new());
        let (mut unserved_shapes, mut unserved_pools) = (HashSet::default(), HashSet::default());
        let (mut last_served, mut next_deadline) = (None, None::<Instant>);
        for (rank, waiter) in waiters.iter_mut().filter(|(_, waiter)| !waiter.binding) {
            let uid = &rank.object.uid;
            if waiter.run_clocks(now) && self.pods.get(uid).is_some_and(|pod| pod.last_try == LastTry::Elsewhere) {
                lapsed.push(uid.clone());
            }
            waiter.promises.clear();
            if waiter.missed.until.is_none() && planner.serve(waiter, uid) {
                let turn = waiter.turn.get_or_insert(Turn { since: now, wakes: 0, wake_pending: false, tried: false });
                if turn.wakes == 0 || (turn.wakes == 1 && now >= turn.since + SECOND_WAKE) {
                    (turn.wakes, turn.wake_pending) =
                        (turn.wakes + 1, waiter.lingers_until.is_none_or(|until| until <= now));
                    let object = rank.object.clone();
                    due.push(if waiter.who == Who::Pod { Change::Wake(object) } else { Change::Claim(object) });
                }
            } else {
                waiter.turn = None;
            }
            waiter.is_next = false;
            if waiter.turn.is_none() && unserved_shapes.insert(Arc::as_ptr(&waiter.shape)) {
                self.pools_of(&waiter.shape).into_iter().for_each(|pool| waiter.is_next |= unserved_pools.insert(pool));
            }
            if !waiter.promises.is_empty() {
                last_served = Some(rank);
            }
            next_deadline = next_deadline.into_iter().chain(waiter.deadline()).min();
        }
        self.line.promised = planner.promised;
        self.line.last_served = last_served.cloned();
        (self.line.waiters, self.line.next_deadline, self.line.outdated) = (waiters, next_deadline, None);
        due.into_iter().for_each(|change| self.note(change));
        lapsed.iter().for_each(|uid| drop(self.leave_line(uid)));
        self.note(Change::Planned);
    }
}

impl Waiter {
    /// Ends whatever has run out. True if that was its turn.
    fn run_clocks(&mut self, now: Instant) -> bool {
        self.missed.until = self.missed.until.filter(|until| now < *until);
        self.offered.take_if(|offer| offer.expiry() <= now);
        let Some(turn) = self.turn.take_if(|turn| turn.since + TURN <= now && self.who == Who::Pod) else {
            return false;
        };
        let pause = PAUSE.after(self.missed.count);
        self.missed = Missed { count: self.missed.count + 1, until: Some(now + pause), blameless: !turn.tried };
        true
    }

    fn deadline(&self) -> Option<Instant> {
        let turn = self.turn.as_ref().filter(|_| self.who == Who::Pod);
        let turn = turn.map(|turn| turn.since + if turn.wakes == 1 { SECOND_WAKE } else { TURN });
        [turn, self.missed.until, self.confinement().map(Offer::expiry)].into_iter().flatten().min()
    }
}

impl<'a> Planner<'a> {
    /// A planner that counts these units, which are yet to come back, as free.
    pub fn expecting(state: &'a State, returns: &[Promise]) -> Self {
        let mut planner = Self { counts_returns: true, ..Self::new(state, state.fit_for_waiters()) };
        planner.expect(returns);
        planner
    }

    pub fn expect(&mut self, returns: &[Promise]) {
        returns.iter().for_each(|promise| self.promised.make(promise));
        self.tried.clear();
    }

    fn new(state: &'a State, fit: Option<Ignored>) -> Self {
        Self {
            state,
            promised: Promises::default(),
            fit,
            counts_returns: false,
            loads: HashMap::default(),
            sites: HashMap::default(),
            tried: HashMap::default(),
            hopeless: Default::default(),
            hosts: Vec::new(),
        }
    }

    /// Sets aside all that the waiter needs and returns true, or as much as it may keep.
    fn serve(&mut self, waiter: &mut Waiter, uid: &str) -> bool {
        let shape = Arc::as_ptr(&waiter.shape);
        let typical = self.is_typical(waiter, uid);
        if typical && self.hopeless.contains(&shape) {
            return false;
        }
        if let Some(promises) = self.place(waiter, uid) {
            waiter.promises = promises;
            return true;
        }
        self.keep_share(waiter, uid);
        if typical && waiter.promises.is_empty() {
            self.hopeless.insert(shape);
        }
        false
    }

    /// Whether what holds for other waiters of its shape holds for this one.
    fn is_typical(&self, waiter: &Waiter, uid: &str) -> bool {
        waiter.goes_by_shape()
            && waiter.who == Who::Pod
            && self.state.holds.gained_at(uid).is_none()
            && self.state.claims.joined_at(uid).is_none()
    }

    /// Finds a node that meets the waiter's needs now, and sets them aside there.
    pub fn place(&mut self, waiter: &Waiter, uid: &str) -> Option<Vec<Promise>> {
        let promised = std::mem::take(&mut self.promised);
        let assessment = self.state.assess(&waiter.shape, waiter.who, uid, promised.seen_by(&[]));
        let found = self.find(&assessment, waiter, uid).map(|node| {
            let takes = assessment.outcomes(node).map(Result::unwrap_or_default);
            for ask in assessment.asks.iter().filter(|ask| ask.source == Source::Host && self.counts_returns) {
                self.hosts.extend(node.map(|node| (ask.pool_name.clone(), &node.name)));
            }
            (node, promises_for(&assessment, &waiter.shape, node, takes))
        });
        self.promised = promised;
        let (node, promises) = found?;
        promises.iter().for_each(|promise| self.promised.make(promise));
        if let Some(node) = node.filter(|_| waiter.who == Who::Pod) {
            let load = || self.state.nodes.get(&node.name).map(|entry| entry.load.clone()).unwrap_or_default();
            self.loads.entry(&node.name).or_insert_with(load).add(&waiter.shape.requests);
        }
        Some(promises)
    }

    /// Whether the waiter's best hope of a per-host unit is to share that of one placed earlier.
    pub fn would_follow(&self, waiter: &Waiter, uid: &str) -> bool {
        let shared = self.hosts.iter().filter(|(pool, _)| waiter.shape.units_of(pool) > 0);
        if !shared.filter_map(|(_, node)| self.state.site(node)).any(|site| self.suits(waiter, site)) {
            return false;
        }
        let assessment = self.state.assess(&waiter.shape, waiter.who, uid, self.promised.seen_by(&[]));
        let has_host_units = |node| {
            let mut outcomes = assessment.asks.iter().zip(assessment.outcomes(Some(node)));
            outcomes.all(|(ask, outcome)| ask.source != Source::Host || outcome.is_ok_and(|take| !take.is_short()))
        };
        // With one ask, it has nothing else to preempt for.
        assessment.asks.len() == 1
            || !self.state.known_nodes().any(|site| has_host_units(site.0) && self.suits(waiter, site))
    }

    /// `Some(None)` is a Claim that needs no node.
    fn find(&mut self, assessment: &Assessment, waiter: &Waiter, uid: &str) -> Option<Option<&'a Node>> {
        if assessment.fails_everywhere() {
            return None;
        }
        if !needs_node(assessment, waiter) {
            return Some(None);
        }
        let typical = self.is_typical(waiter, uid);
        let shape = Arc::as_ptr(&waiter.shape);
        let sites = self.sites_for(assessment);
        let from = if typical { self.tried.get(&shape).copied().unwrap_or(0) } else { 0 };
        let found =
            (from..sites.len()).find(|at| assessment.verdict(sites[*at].0).is_ok() && self.suits(waiter, sites[*at]));
        if typical {
            self.tried.insert(shape, found.unwrap_or(sites.len()));
        }
        Some(Some(sites[found?].0))
    }

    /// Lets a waiter that needs several units collect them as they come free, so that smaller
    /// ones behind it cannot starve it. It collects only in pools that it has found short: until
    /// then, a unit that it could have at any time need not lie idle.
    fn keep_share(&mut self, waiter: &mut Waiter, uid: &str) {
        let promised = std::mem::take(&mut self.promised);
        let shape = waiter.shape.clone();
        let assessment = self.state.assess(&shape, waiter.who, uid, promised.seen_by(&[]));
        let wanted: u64 =
            assessment.asks.iter().filter(|ask| ask.source != Source::HeldClaim).map(|ask| u64::from(ask.count)).sum();
        let preempting_on = self.state.pods.get(uid).and_then(|pod| pod.preempting_on.as_ref());
        if wanted > 1
            && let Some(node) = self.find_short(&assessment, waiter, preempting_on)
        {
            let takes: Vec<Take> = assessment.outcomes(node).map(Result::unwrap_or_default).collect();
            for (ask, take) in assessment.asks.iter().zip(&takes) {
                if (take.is_short() || preempting_on.is_some()) && !waiter.waited_for.contains(&ask.pool_name) {
                    waiter.waited_for.push(ask.pool_name.clone());
                }
            }
            let kept = assessment.asks.iter().zip(takes).map(|(ask, take)| {
                let new = if waiter.waited_for.contains(&ask.pool_name) { take.new.min(take.room).max(0) } else { 0 };
                Take { new, quota: new.min(take.quota), ..take }
            });
            waiter.promises = promises_for(&assessment, &shape, node, kept);
            if !waiter.promises.iter().any(|promise| matches!(promise, Promise::Units { .. })) {
                waiter.promises.clear();
            }
            // Held back by its own namespace, it collects that namespace's allowance and no units.
            let mut outcomes = assessment.asks.iter().zip(assessment.outcomes(node));
            if let Some((ask, _)) = outcomes.find(|(_, outcome)| outcome.is_err()) {
                let (pool, namespace) = (ask.pool_name.clone(), shape.namespace.clone());
                waiter.promises = (ask.quota > 0)
                    .then_some(Promise::Quota { pool, namespace, count: ask.quota })
                    .into_iter()
                    .collect();
            }
        }
        self.promised = promised;
        waiter.promises.iter().for_each(|promise| self.promised.make(promise));
    }

    /// A node where nothing but a shortage of units stands in the waiter's way.
    fn find_short(
        &mut self,
        assessment: &Assessment,
        waiter: &Waiter,
        first: Option<&Name>,
    ) -> Option<Option<&'a Node>> {
        let curable = |node| {
            let mut outcomes = assessment.asks.iter().zip(assessment.outcomes(node));
            outcomes.all(|(ask, outcome)| {
                outcome.map_or_else(|why| why == Why::NamespaceLimit && ask.could_fit_quota(), |_| true)
            })
        };
        if !curable(None) {
            return None;
        }
        if !needs_node(assessment, waiter) {
            return Some(None);
        }
        let (likely, all) = (self.sites_for(assessment), self.sites(None));
        let only_short = |site: &&Site<'a>| curable(Some(site.0)) && self.suits(waiter, **site);
        let first = first.and_then(|name| self.state.site(name));
        first.iter().chain(likely.iter()).chain(all.iter()).find(only_short).map(|(node, _)| Some(*node))
    }

    /// Whether the scheduler would offer this node, as far as Berth can tell.
    pub fn suits(&self, waiter: &Waiter, (node, load): Site) -> bool {
        let load = self.loads.get(node.name.as_str()).unwrap_or(load);
        let requests = &waiter.shape.requests;
        let has_room = || {
            if waiter.goes_by_shape() {
                return self.fit.as_ref().is_none_or(|ignored| verdict::check(requests, node, load, ignored).is_ok());
            }
            // A cleared node stays its own until the mark is off, even if refused, so no second victim moves in.
            let offered =
                waiter.offered.as_ref().is_some_and(|offer| self.state.line.offers.includes(offer, &node.name));
            (offered || waiter.cleared_node.as_ref() == Some(&node.name))
                && self.state.check_offered(requests, node, load).is_ok()
        };
        waiter.who == Who::Claim || (waiter.shape.constraints.allow(node) && has_room())
    }

    fn sites_for(&mut self, assessment: &Assessment) -> Rc<[Site<'a>]> {
        if let Some(pinned) = assessment.asks.iter().find_map(|ask| ask.pinned) {
            return self.state.site(pinned).into_iter().collect();
        }
        let narrows =
            |ask: &&super::assess::Ask| ask.held.is_empty() && ask.pool.is_some_and(PoolEntry::ties_claims_to_a_node);
        self.sites(assessment.asks.iter().find(narrows).map(|ask| ask.pool_name.clone()))
    }

    /// The nodes where the pool has something to give, those with the most first.
    fn sites(&mut self, pool: Option<Name>) -> Rc<[Site<'a>]> {
        let (state, promised_back) = (self.state, self.counts_returns);
        let ledger = pool.as_ref().and_then(|pool| state.pools.get(pool)).map(|pool| &pool.ledger);
        let list = || {
            let Some(ledger) = ledger.filter(|_| !promised_back) else { return state.known_nodes().collect() };
            let worth =
                |node: &Node| (!ledger.shared_on(&node.name).is_empty(), ledger.free(ledger.shelf(&node.name), &[]));
            let mut sites: Vec<_> = state
                .known_nodes()
                .map(|site| (worth(site.0), site))
                .filter(|((shares, free), _)| *shares || *free > 0)
                .collect();
            sites.sort_unstable_by_key(|(worth, (node, _))| (std::cmp::Reverse(*worth), &node.name));
            sites.into_iter().map(|(_, site)| site).collect()
        };
        self.sites.entry(pool).or_insert_with(list).clone()
    }
}

fn needs_node(assessment: &Assessment, waiter: &Waiter) -> bool {
    waiter.who == Who::Pod || assessment.ties_to_a_node()
}

pub fn promises_for(
    assessment: &Assessment,
    shape: &Shape,
    node: Option<&Node>,
    takes: impl Iterator<Item = Take>,
) -> Vec<Promise> {
    let mut promises = Vec::new();
    for (ask, take) in assessment.asks.iter().zip(takes) {
        let Some(entry) = ask.pool else { continue };
        let pool = ask.pool_name.clone();
        if take.new > 0 {
            let shelf = entry.ledger.shelf(node.map_or("", |node| &node.name)).into();
            promises.push(Promise::Units { pool: pool.clone(), shelf, count: take.new });
        }
        if take.quota > 0 && entry.spec.max_per_namespace.is_some() {
            promises.push(Promise::Quota { pool, namespace: shape.namespace.clone(), count: take.quota });
        }
        if let Some(claim) = ask.claim.filter(|claim| !claim.is_allocated() || !entry.spec.shareable) {
            promises.push(Promise::Claim(claim.key()));
        }
    }
    promises
}
