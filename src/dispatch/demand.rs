//! Running totals of who wants each pool, so that admission need not go down the line.

use std::collections::BTreeMap;

use crate::Name;
use crate::facts::Facts;
use crate::facts::asker::Asker;
use crate::hash::HashMap;

#[derive(Default)]
pub(super) struct PoolDemand {
    /// By pool and priority.
    totals: HashMap<Name, BTreeMap<i32, Totals>>,
    /// By UID: the priority of each pod that the scheduler has yet to try, and the units that it would have to itself.
    untried: HashMap<Name, (i32, Vec<(Name, u32)>)>,
    /// The waiters that the scheduler sees, in all pools.
    at_the_front: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub waiters: i64,
    /// Those of them that the scheduler sees.
    at_the_front: i64,
    pub untried_pods: i64,
    pub untried_units: i64,
}

impl Totals {
    fn plus(self, other: Self) -> Self {
        Self {
            waiters: self.waiters + other.waiters,
            at_the_front: self.at_the_front + other.at_the_front,
            untried_pods: self.untried_pods + other.untried_pods,
            untried_units: self.untried_units + other.untried_units,
        }
    }
}

impl PoolDemand {
    /// Of those with this priority or a higher one.
    pub fn from(&self, pool: &str, priority: i32) -> Totals {
        let totals = self.totals.get(pool).into_iter().flat_map(|totals| totals.range(priority..));
        totals.fold(Totals::default(), |sum, (_, totals)| sum.plus(*totals))
    }

    /// The pods that the scheduler has to deal with, apart from those of one pool.
    pub(super) fn beside(&self, pool: &str) -> usize {
        let own = self.from(pool, i32::MIN);
        (self.at_the_front + self.untried.len() as i64 - own.at_the_front - own.untried_pods).max(0) as usize
    }

    pub(super) fn count_at_the_front(&mut self, pools: &[Name], priority: i32, step: i64) {
        self.at_the_front += step;
        pools.iter().for_each(|pool| self.shift(pool, priority, Totals { at_the_front: step, ..Totals::default() }));
    }

    pub(super) fn count_waiter(&mut self, pool: &Name, priority: i32, step: i64) {
        self.shift(pool, priority, Totals { waiters: step, ..Totals::default() });
    }

    pub(super) fn add_untried(&mut self, pod: &Asker, facts: &Facts) {
        self.remove_untried(&pod.object.uid);
        let mut asks = pod.shape.units.clone();
        asks.retain(|(pool, _)| facts.pools.get(pool).is_none_or(|pool| !pool.is_per_host_for(&pod.shape)));
        self.count_untried(pod.priority, &asks, 1);
        self.untried.insert(pod.object.uid.clone(), (pod.priority, asks));
    }

    pub(super) fn remove_untried(&mut self, uid: &str) {
        if let Some((priority, asks)) = self.untried.remove(uid) {
            self.count_untried(priority, &asks, -1);
        }
    }

    fn count_untried(&mut self, priority: i32, asks: &[(Name, u32)], step: i64) {
        for (pool, units) in asks {
            self.shift(
                pool,
                priority,
                Totals { untried_pods: step, untried_units: step * i64::from(*units), ..Totals::default() },
            );
        }
    }

    fn shift(&mut self, pool: &Name, priority: i32, by: Totals) {
        let of_pool = self.totals.entry(pool.clone()).or_default();
        let sum = of_pool.remove(&priority).unwrap_or_default().plus(by);
        if sum != Totals::default() {
            of_pool.insert(priority, sum);
        } else if of_pool.is_empty() {
            self.totals.remove(pool);
        }
    }
}
