//! The order of service.
//!
//! Each pool has its own: what was granted, then teams below their guarantees, then priority. Within one priority a
//! FairShare pool goes by kept places, share and the time since each team was served, from the top of the tree of teams
//! down. Last comes age. A request that asks several pools comes up when it is first in all of them.

mod standing;
mod stream;

use self::standing::{Key, Standings, Tier};
use self::stream::Stream;
use super::line::{Lane, Line};
use super::outlook::Outlook;
use super::request::Request;
use crate::Name;
use crate::facts::Facts;
use crate::hash::{HashMap, HashSet};

pub(super) struct Order<'a> {
    seen: Seen<'a>,
    pools: Vec<PoolOrder<'a>>,
}

struct PoolOrder<'a> {
    standings: Standings<'a>,
    stream: Stream<'a>,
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
        let standings = pools.into_iter().filter_map(|pool| Standings::new(outlook, line, pool));
        Self {
            seen,
            pools: standings.map(|standings| PoolOrder { stream: Stream::of_all(&standings), standings }).collect(),
        }
    }

    pub fn next(&mut self) -> Option<&'a Request> {
        let seen = &self.seen;
        let firsts = self.pools.iter_mut().filter_map(|order| Some((order.standings.pool, order.first(seen)?)));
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

    /// Counts the request's units as those of its namespace, and of each team that this is part of.
    pub fn charge(&mut self, request: &Request) {
        for PoolOrder { standings, .. } in
            self.pools.iter_mut().filter(|order| request.pools.contains(order.standings.pool))
        {
            standings.charge(request.namespace(), request.wants(self.seen.facts, standings.pool));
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
        let priority = |key: Key| (key.tier == Tier::Ordinary).then_some(key.rank.priority());
        self.pools.retain_mut(|order| {
            order.standings.pool != pool || order.first(seen).is_some_and(|key| !is_spent(priority(key)))
        });
    }
}

impl<'a> PoolOrder<'a> {
    fn first(&mut self, seen: &Seen<'a>) -> Option<Key<'a>> {
        self.stream.first_among_teams(&self.standings, seen, None)
    }
}
