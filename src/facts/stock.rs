//! Totals of a pool for those who watch it: the metrics page and `berth status`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Facts;
use super::asker::Asker;
use super::pool::PoolEntry;
use super::time_limits::later;
use crate::Name;
use crate::api::MAX_UNITS;
use crate::api::hold::HoldSpec;
use crate::api::meta::ObjectRef;
use crate::api::pool::Scope;
use crate::api::reset::DueReset;
use crate::model::shape::Shape;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stock {
    /// `None` if the pool is unlimited.
    pub capacity: Option<i64>,
    /// Held, resting or uncounted.
    pub used: i64,
    pub resting: i64,
    /// Of those that rest: the ones whose last reset has failed.
    pub failed: i64,
    /// In use by pods that have no Hold for them.
    pub uncounted: i64,
    /// Held for a pod on a node that has stopped reporting or is gone.
    pub stuck: i64,
    /// Held for a pod that got them before scheduling, and has no node yet.
    pub nodeless: i64,
    /// Unused, and kept from new holders by a taint.
    pub tainted: i64,
    /// Unused and untainted. `None` if the pool is unlimited.
    pub free: Option<i64>,
}

impl Facts {
    pub fn stock(&self, pool: &PoolEntry) -> Stock {
        let capacity = self.capacity(pool);
        let selected = self.known_nodes().filter(|(node, _)| pool.spec.node_selector.matches(&node.labels));
        let domains: Vec<&str> = match pool.spec.scope {
            _ if capacity.is_none() => Vec::new(),
            Scope::Cluster => vec![""],
            Scope::Node => selected.map(|(node, _)| node.name.as_str()).collect(),
        };
        let unused: i64 = domains.iter().map(|domain| pool.usage.free(domain, &[]).max(0)).sum();
        let free: i64 = domains.iter().map(|domain| untainted(pool, domain)).sum();
        let held_for = |test: &dyn Fn(&Asker) -> bool| {
            let has_such =
                |hold: &&HoldSpec| self.users_of(hold).iter().filter_map(|pod| self.pods.get(&pod.uid)).any(test);
            self.holds.of_pool(&pool.meta.name).map(|(_, hold)| &hold.spec).filter(has_such).map(HoldSpec::units).sum()
        };
        let gaps = self.uncounted.confirmed().flat_map(|pod| &pod.gaps).filter(|gap| gap.hold.pool == pool.meta.name);
        let uncounted: BTreeMap<_, _> = gaps.map(|gap| (&gap.key, gap.hold.units())).collect();
        Stock {
            capacity,
            used: pool.usage.used,
            resting: pool.usage.resting,
            failed: self.failed_units(pool),
            uncounted: uncounted.values().sum(),
            stuck: held_for(&|pod| self.is_lost(&pod.node)),
            nodeless: held_for(&|pod| pod.nodeless_since().is_some()),
            tainted: unused - free,
            free: capacity.map(|_| free),
        }
    }

    pub fn failed_units(&self, pool: &PoolEntry) -> i64 {
        self.due_resets(pool).filter(|(_, reset)| reset.failed).count() as i64
    }

    /// Those whose reset has neither succeeded nor failed, though it has had its time: no Job or no pod will start.
    pub fn overdue_resets(&self, pool: &PoolEntry, now: Timestamp) -> i64 {
        let is_late = |since: Timestamp| later(since, pool.spec.turnaround()) < now;
        self.due_resets(pool).filter(|(since, reset)| !reset.failed && is_late(*since)).count() as i64
    }

    /// Each with the time since which it has been due.
    fn due_resets<'a>(&'a self, pool: &'a PoolEntry) -> impl Iterator<Item = (Timestamp, &'a DueReset)> {
        let holds = pool.spec.reset.iter().flat_map(|_| self.holds.of_pool(&pool.meta.name));
        holds.filter_map(|(_, hold)| hold.spec.free_at.zip(hold.spec.due_reset()))
    }

    /// The pods that use the unit, by themselves or through a Claim.
    pub fn users_of<'a>(&'a self, hold: &'a HoldSpec) -> &'a [ObjectRef] {
        let claim = hold.claim().and_then(|claim| self.claims.find(claim));
        claim.map_or(hold.users(), |claim| &claim.status.pods)
    }

    /// Whether an Immediate Claim keeps the unit even when no pod uses it.
    pub fn outlives_its_pods(&self, hold: &HoldSpec) -> bool {
        let claim = hold.claim().and_then(|claim| self.claims.find(claim));
        claim.is_some_and(|claim| claim.is_immediate() && !claim.is_deleted())
    }

    /// Whether nobody is left to say that this node's pods have ended.
    pub fn is_lost(&self, node: &str) -> bool {
        !node.is_empty() && self.node(node).is_none_or(|node| node.unreachable)
    }

    /// The units of the pool that a waiter has yet to take. A Claim that has its units adds none.
    pub fn wanted_by(&self, shape: &Shape, pool: &str) -> u32 {
        let claims = shape.claims.iter().filter_map(|name| self.claims.get(&shape.namespace, name));
        let unmet = claims.filter(|claim| claim.spec.pool == pool && !claim.is_allocated());
        unmet.fold(shape.units_of(pool), |sum, claim| sum.saturating_add(claim.spec.count))
    }

    /// The most Holds that its bind would make.
    pub fn holds_wanted_by(&self, shape: &Shape) -> u32 {
        let holds = |pool: &Name| match self.pools.get(pool).is_some_and(PoolEntry::has_tokens) {
            true => 1,
            false => self.wanted_by(shape, pool).min(MAX_UNITS),
        };
        shape.ways().map(|way| self.pools_of(way).iter().map(holds).sum()).max().unwrap_or(0)
    }

    /// What a holder was given, for people: its devices, or how many tokens.
    pub fn describe_units(&self, pool: &str, devices: &[Name], count: u32) -> String {
        match self.pools.get(pool).is_some_and(PoolEntry::has_tokens) {
            true => format!("{count} token{}", if count == 1 { "" } else { "s" }),
            false => devices.join(","),
        }
    }
}

/// The domain's unused units that a pod without tolerations could have.
fn untainted(pool: &PoolEntry, domain: &str) -> i64 {
    let mut numbers = Vec::new();
    for taint in pool.taints.iter().map(|active| &active.taint) {
        if taint.keeps_off() && taint.covers_node(domain) {
            if taint.device.is_empty() {
                return 0;
            }
            numbers.extend(pool.usage.inventory.number(domain, &taint.device));
        }
    }
    numbers.sort_unstable();
    numbers.dedup();
    pool.usage.free(domain, &numbers).max(0)
}
