//! Finds room for one waiter after another, remembering what earlier ones were given.

use std::rc::Rc;
use std::sync::Arc;

use super::State;
use super::assess::{Ask, Assessment, Source, Take};
use super::backfill::Returns;
use super::line::{Gate, Waiter, Who};
use super::promises::{Promise, Promises};
use super::reason::Why;
use crate::Name;
use crate::facts::pool::PoolEntry;
use crate::hash::{HashMap, HashSet};
use crate::model::node::{Load, Node};
use crate::model::shape::Shape;
use crate::model::verdict::{self, Ignored};

type Site<'a> = (&'a Node, &'a Load);

/// What a waiter is to have set aside.
#[derive(Default)]
pub struct Share {
    pub promises: Vec<Promise>,
    /// It is all that the waiter needs.
    pub is_complete: bool,
    pub node: Option<Name>,
    /// The pools that it finds short for the first time.
    pub newly_short: Vec<Name>,
}

pub struct Planner<'a> {
    pub state: &'a State,
    pub promised: Promises,
    /// `None` leaves resource fit to kube-scheduler.
    fit: Option<Ignored>,
    /// Whether `promised` counts units that are yet to come back, so that a full domain may have room.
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
    /// By pool and domain, once needed.
    pub(super) returns: HashMap<(Name, Name), Returns>,
}

impl State {
    /// What fit skips for waiters. The scheduler has passed each on some node, so what they request
    /// and no node advertises is served in another way.
    pub fn ignored_for_waiters(&self) -> Ignored {
        let mut served: HashSet<&Name> = self
            .line
            .distinct()
            .filter(|(_, waiter)| waiter.gate == Gate::Open)
            .flat_map(|(_, waiter)| waiter.shape.requests.servable())
            .collect();
        served.retain(|name| !self.known_nodes().any(|(node, _)| node.allocatable.lists(name)));
        Ignored { served: served.into_iter().cloned().collect(), ..self.fit.clone().unwrap_or_default() }
    }
}

impl<'a> Planner<'a> {
    /// A planner that counts these units, which are yet to come back, as free.
    pub fn expecting(state: &'a State, returns: &[Promise]) -> Self {
        Self { counts_returns: true, ..Self::new(state, state.line.set_aside().chain(returns).collect()) }
    }

    pub fn expect(&mut self, returns: &[Promise]) {
        returns.iter().for_each(|promise| self.promised.make(promise));
        self.tried.clear();
    }

    pub fn new(state: &'a State, promised: Promises) -> Self {
        Self {
            state,
            promised,
            fit: state.fit.is_some().then(|| state.ignored_for_waiters()),
            counts_returns: false,
            loads: HashMap::default(),
            sites: HashMap::default(),
            tried: HashMap::default(),
            hopeless: Default::default(),
            hosts: Vec::new(),
            returns: HashMap::default(),
        }
    }

    /// Sets aside all that the waiter needs, or as much as it may keep.
    pub fn serve(&mut self, waiter: &Waiter, uid: &str) -> Share {
        let mut share = self.place_or_collect(waiter, uid);
        if !share.is_complete && !share.promises.is_empty() {
            let wanted = |pool: &Name| (pool.clone(), i64::from(self.state.wanted_by(&waiter.shape, pool)));
            let wanted = Vec::from_iter(waiter.pools.iter().map(wanted));
            let loans = self.lend(&Vec::from_iter(&share.promises), &wanted);
            share.promises.extend(loans);
        }
        share
    }

    /// Takes back the room on a node that [`Self::place`] gave the waiter.
    pub(super) fn unplace(&mut self, waiter: &Waiter, node: Option<&Name>) {
        if let Some(load) = node.and_then(|node| self.loads.get_mut(node.as_str())) {
            load.remove(&waiter.shape.requests);
        }
    }

    pub(super) fn place_or_collect(&mut self, waiter: &Waiter, uid: &str) -> Share {
        let shape = Arc::as_ptr(&waiter.shape);
        let typical = self.is_typical(waiter, uid);
        if typical && self.hopeless.contains(&shape) {
            return Share::default();
        }
        let share = self.place(waiter, uid).unwrap_or_else(|| self.collect(waiter, uid));
        if typical && !share.is_complete && share.promises.is_empty() {
            self.hopeless.insert(shape);
        }
        share
    }

    /// Whether what holds for other waiters of its shape holds for this one.
    fn is_typical(&self, waiter: &Waiter, uid: &str) -> bool {
        waiter.goes_by_shape()
            && waiter.who == Who::Pod
            && self.state.holds.gained_at(uid).is_none()
            && self.state.claims.joined_at(uid).is_none()
    }

    /// Finds a node that meets the waiter's needs now, and sets them aside there.
    pub fn place(&mut self, waiter: &Waiter, uid: &str) -> Option<Share> {
        let promised = std::mem::take(&mut self.promised);
        let assessment = Assessment::new(self.state, &waiter.shape, waiter.who, uid, promised.seen_by(&[]));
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
        Some(Share { promises, is_complete: true, node: node.map(|node| node.name.clone()), newly_short: Vec::new() })
    }

    /// Whether the waiter's best hope of a per-host unit is to share that of one placed earlier.
    pub fn would_follow(&self, waiter: &Waiter, uid: &str) -> bool {
        let shared = self.hosts.iter().filter(|(pool, _)| waiter.shape.units_of(pool) > 0);
        if !shared.filter_map(|(_, node)| self.state.site(node)).any(|site| self.suits(waiter, site)) {
            return false;
        }
        let assessment = Assessment::new(self.state, &waiter.shape, waiter.who, uid, self.promised.seen_by(&[]));
        let has_host_units = |node| {
            let mut outcomes = assessment.asks.iter().zip(assessment.outcomes(Some(node)));
            outcomes.all(|(ask, outcome)| ask.source != Source::Host || outcome.is_ok_and(|take| !take.is_short()))
        };
        // With one ask, it has nothing else to preempt for.
        assessment.asks.len() == 1
            || !self.state.known_nodes().any(|site| has_host_units(site.0) && self.suits(waiter, site))
    }

    /// `Some(None)` is a waiter that needs no node.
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
        let does = |at: &usize| assessment.verdict(sites[*at].0).is_ok() && self.suits(waiter, sites[*at]);
        // A node outside the scheduler's sample is only a guess.
        let is_listed = |at: &usize| {
            waiter.confinement().is_none_or(|offer| self.state.line.offers.lists(offer, &sites[*at].0.name))
        };
        let guess =
            || waiter.confinement().filter(|offer| offer.is_sample).and_then(|_| (from..sites.len()).find(does));
        let is_cleared = |at: &usize| waiter.cleared_node.as_ref() == Some(&sites[*at].0.name);
        let found = (from..sites.len()).filter(|at| is_listed(at) || is_cleared(at)).find(does).or_else(guess);
        if typical {
            self.tried.insert(shape, found.unwrap_or(sites.len()));
        }
        Some(Some(sites[found?].0))
    }

    /// Lets a waiter that needs several units collect them as they come free, so that smaller
    /// ones behind it cannot starve it. It collects only in pools that it has found short: until
    /// then, a unit that it could have at any time need not lie idle.
    fn collect(&mut self, waiter: &Waiter, uid: &str) -> Share {
        let (promised, shape, mut share) = (std::mem::take(&mut self.promised), &waiter.shape, Share::default());
        let assessment = Assessment::new(self.state, shape, waiter.who, uid, promised.seen_by(&[]));
        let wanted: u64 =
            assessment.asks.iter().filter(|ask| ask.source != Source::HeldClaim).map(|ask| u64::from(ask.count)).sum();
        let preempting_on = self.state.pods.get(uid).and_then(|pod| pod.preempting_on.as_ref());
        if wanted > 1
            && let Some(node) = self.find_short(&assessment, waiter, preempting_on)
        {
            let takes: Vec<Take> = assessment.outcomes(node).map(Result::unwrap_or_default).collect();
            let mut short = waiter.waited_for.clone();
            for (ask, take) in assessment.asks.iter().zip(&takes) {
                if (take.is_short() || preempting_on.is_some()) && !short.contains(&ask.pool_name) {
                    short.push(ask.pool_name.clone());
                }
            }
            let kept = assessment.asks.iter().zip(takes).map(|(ask, take)| {
                let new = if short.contains(&ask.pool_name) { take.new.min(take.room).max(0) } else { 0 };
                Take { new, quota: new.min(take.quota), ..take }
            });
            share.promises = promises_for(&assessment, shape, node, kept);
            share.newly_short = short.split_off(waiter.waited_for.len());
            if !share.promises.iter().any(|promise| matches!(promise, Promise::Units { .. })) {
                share.promises.clear();
            }
            // Held back by its own namespace, it collects that namespace's allowance and no units.
            let mut outcomes = assessment.asks.iter().zip(assessment.outcomes(node));
            if let Some((ask, _)) = outcomes.find(|(_, outcome)| outcome.is_err()) {
                let (pool, namespace) = (ask.pool_name.clone(), shape.namespace.clone());
                let allowance = (ask.quota > 0).then_some(Promise::Quota { pool, namespace, count: ask.quota });
                share.promises = allowance.into_iter().collect();
            }
        }
        self.promised = promised;
        share.promises.iter().for_each(|promise| self.promised.make(promise));
        share
    }

    /// A node where nothing but a shortage of units stands in the waiter's way.
    pub(super) fn find_short(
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
            let offered = waiter.offered.as_ref().is_some_and(|offer| self.state.line.offers.allows(offer, &node.name));
            (offered || waiter.cleared_node.as_ref() == Some(&node.name))
                && self.state.check_offered(requests, node, load).is_ok()
        };
        waiter.who == Who::Claim || (waiter.shape.constraints.allow(node) && has_room())
    }

    fn sites_for(&mut self, assessment: &Assessment) -> Rc<[Site<'a>]> {
        if let Some(pinned) = assessment.asks.iter().find_map(|ask| ask.pinned) {
            return self.state.site(pinned).into_iter().collect();
        }
        let narrows = |ask: &&Ask| ask.held.is_empty() && ask.pool.is_some_and(PoolEntry::ties_claims_to_a_node);
        self.sites(assessment.asks.iter().find(narrows).map(|ask| ask.pool_name.clone()))
    }

    /// The nodes where the pool has something to give, the best by its placement first.
    fn sites(&mut self, pool: Option<Name>) -> Rc<[Site<'a>]> {
        let state = self.state;
        let entry = pool.as_ref().and_then(|pool| state.pools.get(pool)).filter(|_| !self.counts_returns);
        let list = || {
            let Some(entry @ PoolEntry { usage, .. }) = entry else { return state.known_nodes().collect() };
            let worth = |Node { name, .. }: &Node| {
                let shares = !usage.shared_on(name).is_empty();
                (shares || usage.free(usage.domain(name), &[]) > 0).then(|| (shares, entry.placement_score(name)))
            };
            let mut sites: Vec<_> = state.known_nodes().filter_map(|site| Some((worth(site.0)?, site))).collect();
            sites.sort_unstable_by_key(|(worth, (node, _))| (std::cmp::Reverse(*worth), &node.name));
            sites.into_iter().map(|(_, site)| site).collect()
        };
        self.sites.entry(pool).or_insert_with(list).clone()
    }
}

fn needs_node(assessment: &Assessment, waiter: &Waiter) -> bool {
    waiter.needs_scheduler() || assessment.ties_to_a_node()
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
            let domain: Name = entry.usage.domain(node.map_or("", |node| &node.name)).into();
            let device = |number: &u32| Promise::Device {
                pool: pool.clone(),
                domain: Name::clone(&domain),
                number: *number,
                count: 1,
            };
            promises.extend(take.devices.iter().map(device));
            promises.push(Promise::Units { pool: pool.clone(), domain, count: take.new });
        }
        if take.quota > 0 && (ask.limit.is_some() || entry.spec.is_fair()) {
            promises.push(Promise::Quota { pool, namespace: shape.namespace.clone(), count: take.quota });
        }
        if let Some(claim) =
            ask.claim.filter(|claim| !claim.is_allocated() || !entry.spec.shareable || entry.spec.max_sharers.is_some())
        {
            promises.push(Promise::Claim(claim.key()));
        }
    }
    promises
}
