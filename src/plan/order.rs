//! The order of service.
//!
//! Each pool has its own: what was granted, then teams below their guarantees, then priority. Within one priority a
//! FairShare pool goes by kept places, share and the time since each team was served. Last comes age.
//! A request that asks several pools comes up when it is first in all of them.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, btree_set};
use std::iter::Peekable;

use jiff::Timestamp;

use super::line::{Lane, Line};
use super::outlook::Outlook;
use super::request::Request;
use crate::Name;
use crate::api::shares::NamespaceShare;
use crate::facts::Facts;
use crate::facts::recent_use::LastServed;
use crate::facts::time_limits::later;
use crate::hash::{HashMap, HashSet};
use crate::model::rank::{Rank, Standing};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Granted,
    Guaranteed,
    Ordinary,
}

/// The least is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key<'a> {
    tier: Tier,
    standing: Standing,
    priority: Reverse<i32>,
    kept_place: usize,
    /// In fixed point.
    used_for_its_weight: i128,
    last_served: LastServed,
    rank: &'a Rank,
}

struct Team {
    weight: u32,
    guaranteed: i64,
    /// With what it has been given in this pass.
    used: i64,
    /// The units of its bookings that are near enough to keep others off them.
    booked: i64,
    last_served: LastServed,
}

/// Requests of one team, in the order of their ranks.
struct Stream<'a> {
    team: usize,
    /// It has only those that keep the team within its guarantee.
    is_guarantee: bool,
    heads: Peekable<btree_set::Iter<'a, Rank>>,
    /// The next of each lane whose head has gone by.
    followers: BinaryHeap<Reverse<&'a Rank>>,
}

struct PoolOrder<'a> {
    pool: &'a Name,
    is_fair: bool,
    teams: Vec<Team>,
    team_numbers: HashMap<&'a Name, usize>,
    kept_places: HashMap<&'a Name, usize>,
    streams: Vec<Stream<'a>>,
    /// For each stream, a key that is no greater than that of its first request.
    firsts: BinaryHeap<Reverse<(Key<'a>, usize)>>,
    served: u64,
}

pub(super) struct Order<'a> {
    seen: Seen<'a>,
    pools: Vec<PoolOrder<'a>>,
}

struct Seen<'a> {
    facts: &'a Facts,
    line: &'a Line,
    requests: HashSet<&'a Name>,
    skipped: HashSet<Lane>,
}

/// Those who wait for this pool, as they would be served if nobody came or went.
pub fn in_order<'a>(outlook: &Outlook<'a>, line: &'a Line, pool: &str) -> impl Iterator<Item = &'a Request> + use<'a> {
    let mut order = Order::new(outlook, line, line.name_of(pool));
    std::iter::from_fn(move || order.next().inspect(|request| order.charge(request)))
}

impl<'a> Order<'a> {
    pub fn new(outlook: &Outlook<'a>, line: &'a Line, pools: impl IntoIterator<Item = &'a Name>) -> Self {
        let seen = Seen { facts: outlook.facts, line, requests: HashSet::default(), skipped: HashSet::default() };
        Self { seen, pools: pools.into_iter().filter_map(|pool| PoolOrder::new(outlook, line, pool)).collect() }
    }

    pub fn next(&mut self) -> Option<&'a Request> {
        let seen = &self.seen;
        let firsts = self.pools.iter_mut().filter_map(|order| Some((order.pool, order.first(seen)?)));
        let firsts: HashMap<&Name, Key> = firsts.collect();
        let requests = firsts.values().filter_map(|key| Some((key, seen.line.get(&key.rank.object.uid)?)));
        // If two pools disagree on two requests, neither is first in both.
        let (_, request) = requests.min_by_key(|(key, request)| {
            let is_behind = |pool| firsts.get(pool).is_some_and(|first: &Key| first.rank != key.rank);
            (request.pools.iter().any(is_behind), key.tier, key.rank)
        })?;
        self.seen.requests.insert(request.id());
        Some(request)
    }

    /// Counts the request's units as its team's.
    pub fn charge(&mut self, request: &Request) {
        for order in self.pools.iter_mut().filter(|order| request.pools.contains(order.pool)) {
            let Some(team) = order.team_numbers.get(request.team()).map(|at| &mut order.teams[*at]) else { continue };
            order.served += 1;
            team.used += request.wants(self.seen.facts, order.pool);
            team.last_served = (Timestamp::MAX, order.served);
        }
    }

    /// Leaves out the rest of those that fare as this one does.
    pub fn skip_lane_of(&mut self, request: &Request) {
        if self.seen.line.behind_in_lane(request).is_some() {
            self.seen.skipped.insert(request.lane());
        }
    }

    /// Leaves out the rest of this pool's line, but for those that another pool brings up. The test gets the
    /// priority of the next in it, unless that has a grant or a guarantee.
    pub fn skip_pool_if(&mut self, pool: &str, mut is_spent: impl FnMut(Option<i32>) -> bool) {
        let seen = &self.seen;
        let priority = |key: Key| (key.tier == Tier::Ordinary).then_some(key.priority.0);
        self.pools
            .retain_mut(|order| order.pool != pool || order.first(seen).is_some_and(|key| !is_spent(priority(key))));
    }
}

impl<'a> PoolOrder<'a> {
    fn new(outlook: &Outlook<'a>, line: &'a Line, pool: &'a Name) -> Option<Self> {
        let (facts, waiting) = (outlook.facts, line.of(pool)?);
        let entry = facts.pools.get(pool);
        let is_fair = entry.is_some_and(|entry| entry.spec.is_fair());
        let shares = entry.into_iter().flat_map(|entry| &entry.spec.shares);
        let shares: HashMap<&Name, &NamespaceShare> = shares.map(|share| (&share.namespace, share)).collect();
        let mut booked: HashMap<&Name, i64> = HashMap::default();
        if let Some((entry, lead)) =
            entry.filter(|_| is_fair).and_then(|entry| Some((entry, entry.spec.max_hold_seconds?)))
        {
            for near in facts.bookings(entry, outlook.now).filter(|booking| booking.start < later(outlook.now, lead)) {
                *booked.entry(&near.claim.metadata.namespace).or_default() += i64::from(near.claim.spec.count);
            }
        }
        let kept = waiting.kept_places.iter().filter(|_| is_fair).filter_map(|place| line.get(&place.request));
        let kept = Vec::from_iter(kept.filter(|request| request.pools.contains(pool)));
        let mut order = Self {
            pool,
            is_fair,
            teams: Vec::new(),
            team_numbers: HashMap::default(),
            kept_places: kept.iter().map(|request| request.id()).zip(0..).collect(),
            streams: Vec::new(),
            firsts: BinaryHeap::new(),
            served: 0,
        };
        for (name, heads) in &waiting.heads {
            let share = shares.get(name);
            let team = Team {
                weight: share.map_or(1, |share| share.weight.max(1)),
                guaranteed: share.map_or(0, |share| share.guaranteed.into()),
                used: entry.filter(|_| is_fair || share.is_some()).map_or(0, |entry| outlook.used_by(entry, name)),
                booked: booked.get(name).copied().unwrap_or(0),
                last_served: entry.filter(|_| is_fair).map(|entry| facts.last_served(entry, name)).unwrap_or_default(),
            };
            let (at, is_below) = (order.teams.len(), team.used < team.guaranteed);
            order.team_numbers.insert(name, at);
            order.teams.push(team);
            order.add(at, false, heads.iter(), None);
            if is_below {
                order.add(at, true, heads.iter(), None);
            }
        }
        for request in kept {
            order.add(order.team_numbers[request.team()], false, Default::default(), Some(&request.rank));
        }
        Some(order)
    }

    fn add(&mut self, team: usize, is_guarantee: bool, heads: btree_set::Iter<'a, Rank>, alone: Option<&'a Rank>) {
        let followers = alone.into_iter().map(Reverse).collect();
        let mut stream = Stream { team, is_guarantee, heads: heads.peekable(), followers };
        let first = stream.peek().map(|rank| Reverse((self.key(&stream, rank), self.streams.len())));
        self.firsts.extend(first);
        self.streams.push(stream);
    }

    fn key(&self, stream: &Stream, rank: &'a Rank) -> Key<'a> {
        let (team, standing) = (&self.teams[stream.team], rank.standing());
        let tier = match standing {
            Standing::Granted(_) => Tier::Granted,
            Standing::Waiting if stream.is_guarantee => Tier::Guaranteed,
            Standing::Waiting => Tier::Ordinary,
        };
        let goes_by_share = self.is_fair && tier != Tier::Granted;
        let used = (i128::from(team.used + team.booked) << 32) / i128::from(team.weight);
        Key {
            tier,
            standing,
            priority: Reverse(rank.priority()),
            kept_place: self.kept_places.get(&rank.object.uid).copied().unwrap_or(usize::MAX),
            used_for_its_weight: if goes_by_share { used } else { 0 },
            last_served: if goes_by_share { team.last_served } else { LastServed::default() },
            rank,
        }
    }

    fn first(&mut self, seen: &Seen<'a>) -> Option<Key<'a>> {
        loop {
            let Reverse((was, at)) = self.firsts.pop()?;
            let Some(key) = self.first_of(at, seen).map(|rank| self.key(&self.streams[at], rank)) else { continue };
            self.firsts.push(Reverse((key, at)));
            if key <= was {
                return Some(key);
            }
        }
    }

    /// Moves the stream on to its first request that is yet to come up.
    fn first_of(&mut self, at: usize, seen: &Seen<'a>) -> Option<&'a Rank> {
        let stream = &mut self.streams[at];
        let left = self.teams[stream.team].guaranteed - self.teams[stream.team].used;
        loop {
            let rank = stream.peek().filter(|_| !stream.is_guarantee || left > 0)?;
            let request = seen.line.get(&rank.object.uid)?;
            let is_seen = seen.requests.contains(request.id());
            let is_too_large = stream.is_guarantee && !is_seen && request.wants(seen.facts, self.pool) > left;
            // Its team's smaller requests must not use the guarantee to pass one that collects.
            if is_too_large && seen.line.kept_places(self.pool).iter().any(|place| place.request == *request.id()) {
                return None;
            }
            let ends_lane = is_too_large || (!seen.skipped.is_empty() && seen.skipped.contains(&request.lane()));
            if !is_seen && !ends_lane {
                return Some(rank);
            }
            if stream.heads.next_if(|head| *head == rank).is_none() {
                stream.followers.pop();
            }
            stream.followers.extend(seen.line.behind_in_lane(request).filter(|_| !ends_lane).map(Reverse));
        }
    }
}

impl<'a> Stream<'a> {
    fn peek(&mut self) -> Option<&'a Rank> {
        self.heads.peek().copied().into_iter().chain(self.followers.peek().map(|next| next.0)).min()
    }
}
