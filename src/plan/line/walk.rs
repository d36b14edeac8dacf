//! Goes down the line in the order of service, and can pass over a whole lane of the tail.
//!
//! The waiters of one priority in a FairShare pool all stand where the oldest of them does. Among
//! them, the order follows from what each namespace holds and has been promised so far.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, btree_set};

use super::Waiter;
use crate::Name;
use crate::api::shares::ShareUsed;
use crate::facts::pool::PoolEntry;
use crate::hash::HashMap;
use crate::model::rank::Rank;
use crate::plan::State;
use crate::plan::promises::Promises;

/// The first waiter of a lane: where it stands, its namespace's share when last looked at, itself, and its lane.
type Head<'a> = (&'a Rank, ShareUsed, &'a Rank, usize);

pub struct Walk<'a> {
    state: &'a State,
    /// Those of the front come first.
    lanes: Vec<btree_set::Range<'a, Rank>>,
    front_lanes: usize,
    heads: BinaryHeap<Reverse<Head<'a>>>,
    has_fair_pools: bool,
    /// By pool and priority.
    oldest: HashMap<(&'a Name, i32), &'a Rank>,
    /// The lane of the last waiter, whose next one is yet to be looked at.
    last: Option<usize>,
}

impl State {
    pub fn walk(&self) -> Walk<'_> {
        let (front, has_fair_pools) = (&self.line.front, self.pools.values().any(|pool| pool.spec.is_fair()));
        let mut lanes = match has_fair_pools {
            true => Vec::from_iter(front.iter().map(|rank| front.range(rank..=rank))),
            false => vec![front.range::<Rank, _>(..)],
        };
        let front_lanes = lanes.len();
        lanes.extend(self.line.tail.values().map(|lane| lane.range::<Rank, _>(..)));
        let mut firsts = Vec::from_iter(lanes.iter_mut().enumerate().filter_map(|(at, lane)| Some((lane.next()?, at))));
        if has_fair_pools {
            firsts.sort_unstable();
        }
        let (heads, oldest) = Default::default();
        let mut walk = Walk { state: self, lanes, front_lanes, heads, has_fair_pools, oldest, last: None };
        firsts.into_iter().for_each(|(rank, lane)| walk.push(rank, lane));
        walk
    }

    /// The first of its pools that goes by shares. A preemptor stays at the head.
    fn fair_pool_of(&self, rank: &Rank, waiter: &Waiter) -> Option<&PoolEntry> {
        let mut pools = waiter.pools.iter().filter_map(|pool| self.pools.get(pool));
        pools.find(|pool| pool.spec.is_fair() && !rank.is_preempting())
    }

    /// Those who wait for this pool, in the order in which they would be served if nobody came or went.
    pub fn waiting_for<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = (&'a Rank, &'a Waiter)> {
        let mut all = self.line.iter().filter(move |(_, waiter)| waiter.pools.iter().any(|each| each == pool));
        let mut sorted = Vec::new();
        if let Some(entry) = self.pools.get(pool).filter(|entry| entry.spec.is_fair()) {
            let mut held: HashMap<&Name, i64> = HashMap::default();
            sorted.extend(all.by_ref().map(|(rank, waiter)| {
                let namespace = &waiter.shape.namespace;
                let held = held.entry(namespace).or_insert_with(|| entry.usage.used_by(namespace));
                let used = entry.spec.share_used(namespace, *held);
                *held += i64::from(self.wanted_by(&waiter.shape, pool));
                ((!rank.is_preempting(), Reverse(rank.priority()), used), rank, waiter)
            }));
            sorted.sort_by_key(|(key, ..)| *key);
        }
        sorted.into_iter().map(|(_, rank, waiter)| (rank, waiter)).chain(all)
    }
}

impl<'a> Walk<'a> {
    /// If the last waiter is in the tail, leaves out the rest of its shape there.
    pub fn skip_its_like(&mut self) {
        self.last.take_if(|lane| *lane >= self.front_lanes);
    }

    fn fair_pool_of(&self, rank: &Rank) -> Option<&'a PoolEntry> {
        let state = self.has_fair_pools.then_some(self.state)?;
        state.fair_pool_of(rank, state.line.entry(rank)?.1)
    }

    fn push(&mut self, rank: &'a Rank, lane: usize) {
        let pool = self.fair_pool_of(rank);
        let stands = pool.map_or(rank, |pool| *self.oldest.entry((&pool.meta.name, rank.priority())).or_insert(rank));
        self.heads.push(Reverse((stands, ShareUsed::LEAST, rank, lane)));
    }

    pub fn next(&mut self, promised: &Promises) -> Option<(&'a Rank, &'a Waiter)> {
        if let Some(lane) = self.last.take()
            && let Some(rank) = self.lanes[lane].next()
        {
            self.push(rank, lane);
        }
        loop {
            let Reverse((stands, was, rank, lane)) = self.heads.pop()?;
            let used = self.fair_pool_of(rank).map_or(was, |PoolEntry { meta, spec, usage, .. }| {
                let namespace = &rank.object.namespace;
                spec.share_used(
                    namespace,
                    usage.used_by(namespace) + promised.seen_by(&[]).for_namespace(&meta.name, namespace),
                )
            });
            if used <= was {
                self.last = Some(lane);
                return self.state.line.entry(rank);
            }
            self.heads.push(Reverse((stands, used, rank, lane)));
        }
    }
}
