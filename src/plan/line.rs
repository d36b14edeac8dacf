//! Every request, indexed so that a pass costs what it looks at, however many wait.
//!
//! Requests that fare alike share a *lane*. Each pool lists, by namespace, only the first request of each lane.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use super::assess::Wanted;
use super::request::{Request, Who};
use crate::Name;
use crate::api::pool::KeptPlace;
use crate::facts::Facts;
use crate::hash::HashMap;
use crate::model::rank::{Rank, Standing};
use crate::model::shape::Shape;

/// The address of their shape, whether they may preempt, their standing, and what else sets them apart.
pub(super) type Lane = (usize, bool, Standing, Name);

#[derive(Default)]
pub struct Line {
    requests: HashMap<Name, Entry>,
    lanes: HashMap<Lane, BTreeSet<Rank>>,
    pools: HashMap<Name, PoolLine>,
}

struct Entry {
    request: Request,
    /// By pool, as they were when it joined.
    selectors: Box<[(Name, Name)]>,
}

#[derive(Default)]
pub struct PoolLine {
    /// By namespace: the first request of each lane.
    pub heads: HashMap<Name, BTreeSet<Rank>>,
    pub requests: usize,
    /// Those whose pods name Claims, and so may need no free unit.
    pub claim_users: usize,
    pub kept_places: Vec<KeptPlace>,
    /// How many requests have each selector.
    selectors: BTreeMap<Name, usize>,
    /// How many requests have a pod that asks for so many units, with that time limit.
    sizes: BTreeMap<(u32, u32), usize>,
    /// How many requests also ask each other pool.
    links: HashMap<Name, usize>,
}

impl PoolLine {
    /// For each count that is asked for, from the least: the shortest time limit that comes with it.
    pub fn easiest_asks(&self) -> impl Iterator<Item = (u32, u32)> {
        let above =
            |(count, _): &(u32, u32)| self.sizes.range((count.checked_add(1)?, 0)..).next().map(|(ask, _)| *ask);
        std::iter::successors(self.sizes.keys().next().copied(), above)
    }
}

impl Request {
    /// The least that any member asks of the pool. One with Claims may need nothing.
    fn least_ask(&self, pool: &str) -> (u32, u32) {
        let ask = |shape: &Shape| match shape.claims.is_empty() {
            true => {
                Some((shape.units_of(pool), shape.hold_seconds.unwrap_or(u32::MAX))).filter(|(count, _)| *count > 0)
            }
            false => Some((0, 0)),
        };
        self.members.iter().filter_map(|member| ask(&member.shape)).min().unwrap_or_default()
    }

    /// Only single pods share one.
    pub(super) fn lane(&self) -> Lane {
        let first = &self.members[0];
        let alone = if first.who == Who::Pod && first.shape.gang.is_none() && first.shape.claims.is_empty() {
            Name::default()
        } else if first.who == Who::Pod && first.shape.gang.is_none() {
            self.pools.join(",").into()
        } else {
            self.id().clone()
        };
        (Arc::as_ptr(&first.shape).addr(), self.may_preempt, self.rank.standing(), alone)
    }

    fn uses_claims(&self) -> bool {
        self.members.iter().any(|member| member.who == Who::Pod && !member.shape.claims.is_empty())
    }
}

impl Line {
    pub fn get(&self, id: &str) -> Option<&Request> {
        self.requests.get(id).map(|entry| &entry.request)
    }

    /// Those for which any request waits.
    pub fn pools(&self) -> impl Iterator<Item = &Name> {
        self.pools.keys()
    }

    pub fn has_requests_for(&self, pool: &str) -> bool {
        self.pools.contains_key(pool)
    }

    pub(super) fn name_of(&self, pool: &str) -> Option<&Name> {
        self.pools.get_key_value(pool).map(|(name, _)| name)
    }

    /// The first few of each team's requests that differ, in no order.
    pub fn firsts_of_each_team(&self, pool: &str) -> impl Iterator<Item = &Request> + use<'_> {
        let heads = self.pools.get(pool).into_iter().flat_map(|line| line.heads.values());
        heads.flat_map(|heads| heads.iter().take(4)).filter_map(|rank| self.get(&rank.object.uid))
    }

    pub(super) fn of(&self, pool: &str) -> Option<&PoolLine> {
        self.pools.get(pool)
    }

    pub(super) fn behind_in_lane(&self, request: &Request) -> Option<&Rank> {
        self.lanes.get(&request.lane())?.range((Bound::Excluded(&request.rank), Bound::Unbounded)).next()
    }

    /// The pool, and all that requests tie to it.
    pub fn connected(&self, pool: &Name) -> BTreeSet<Name> {
        let (mut found, mut next) = (BTreeSet::from([pool.clone()]), vec![pool]);
        while let Some(pool) = next.pop() {
            let linked = self.pools.get(pool).into_iter().flat_map(|line| line.links.keys());
            next.extend(linked.filter(|other| found.insert((*other).clone())));
        }
        found
    }

    pub(super) fn wanted(&self, pool: &str) -> Wanted {
        let line = self.pools.get(pool);
        Wanted::new(line.into_iter().flat_map(|line| line.selectors.keys()), line.is_some_and(|line| line.requests > 1))
    }

    pub fn kept_places(&self, pool: &str) -> &[KeptPlace] {
        self.pools.get(pool).map_or(&[], |line| &line.kept_places)
    }

    pub fn keep_places(&mut self, pool: &str, places: Vec<KeptPlace>) {
        if let Some(line) = self.pools.get_mut(pool) {
            line.kept_places = places;
        }
    }

    /// Adds the request, in place of any with its ID.
    pub fn insert(&mut self, request: Request, facts: &Facts) {
        let kept =
            Vec::from_iter(request.pools.iter().map(|pool| self.pools.get(pool).map(|line| line.kept_places.clone())));
        self.remove(request.id());
        let shapes = request.members.chunk_by(|a, b| Arc::ptr_eq(&a.shape, &b.shape)).map(|alike| &alike[0].shape);
        let selectors = shapes.flat_map(|shape| {
            let claims = shape.claims.iter().filter_map(|name| facts.claims.get(&shape.namespace, name));
            let claimed = claims.filter(|claim| !claim.is_allocated());
            claimed
                .map(|claim| (claim.spec.pool.clone(), claim.spec.selector.clone()))
                .chain(shape.selectors.iter().cloned())
        });
        let entry = Entry { selectors: selectors.filter(|(_, selector)| !selector.is_empty()).collect(), request };
        let lane = self.lanes.entry(entry.request.lane()).or_default();
        let old_head = lane.first().cloned();
        lane.insert(entry.request.rank.clone());
        let new_head = lane.first().cloned();
        self.index(&entry, (old_head, new_head), 1);
        for (pool, kept) in entry.request.pools.iter().zip(kept) {
            kept.into_iter().for_each(|places| self.keep_places(pool, places));
        }
        self.requests.insert(entry.request.id().clone(), entry);
    }

    pub fn remove(&mut self, id: &str) -> Option<Request> {
        let entry = self.requests.remove(id)?;
        let key = entry.request.lane();
        let lane = self.lanes.get_mut(&key)?;
        let old_head = lane.first().cloned();
        lane.remove(&entry.request.rank);
        let new_head = lane.first().cloned();
        if new_head.is_none() {
            self.lanes.remove(&key);
        }
        self.index(&entry, (old_head, new_head), -1);
        Some(entry.request)
    }

    fn index(&mut self, Entry { request, selectors }: &Entry, (old, new): (Option<Rank>, Option<Rank>), step: isize) {
        let shift = |count: &mut usize| {
            *count = count.saturating_add_signed(step);
            *count
        };
        for pool in &request.pools {
            let line = self.pools.entry(pool.clone()).or_default();
            let heads = line.heads.entry(request.namespace().clone()).or_default();
            if let Some(old) = &old {
                heads.remove(old);
            }
            heads.extend(new.clone());
            if heads.is_empty() {
                line.heads.remove(request.namespace());
            }
            if request.uses_claims() {
                shift(&mut line.claim_users);
            }
            for (_, selector) in selectors.iter().filter(|(of, _)| of == pool) {
                if shift(line.selectors.entry(selector.clone()).or_default()) == 0 {
                    line.selectors.remove(selector);
                }
            }
            let size = request.least_ask(pool);
            if shift(line.sizes.entry(size).or_default()) == 0 {
                line.sizes.remove(&size);
            }
            for other in request.pools.iter().filter(|other| *other != pool) {
                if shift(line.links.entry(other.clone()).or_default()) == 0 {
                    line.links.remove(other);
                }
            }
            if shift(&mut line.requests) == 0 {
                self.pools.remove(pool);
            }
        }
    }
}
