//! How long each pool's holds have lately lasted, and when each namespace last got units.

use std::collections::VecDeque;

use jiff::Timestamp;

use super::Facts;
use super::holds::HoldEntry;
use super::pool::PoolEntry;
use super::usage::namespaces_of;
use crate::Name;
use crate::api::shares;
use crate::hash::HashMap;

const KEPT: usize = 128;
/// The summary is renewed after this many holds, so that it seldom costs a write of its own.
const QUANTILES: usize = 8;
/// The least default of `collectSeconds`.
const LEAST_PATIENCE: u32 = 900;
/// In a Pool's status. Any other namespace was served before all of these.
const NAMESPACES_STORED: usize = 64;

/// Later is greater. The number tells apart what came within one second.
pub type LastServed = (Timestamp, u64);

#[derive(Default)]
pub struct RecentUse {
    seconds: VecDeque<u32>,
    since_summary: usize,
    summary: Vec<u32>,
    /// The Holds of one holder end together, and count once.
    last_holder: Name,
    /// By namespace.
    last_served: HashMap<Name, LastServed>,
}

impl Facts {
    pub(super) fn note_hold_length(&mut self, HoldEntry { spec, created, .. }: &HoldEntry) {
        let was_used = !self.pods.was_never_bound(&spec.holder.uid)
            && self.pods.get(&spec.holder.uid).is_none_or(|pod| pod.is_served());
        let Some(created) = created.filter(|_| was_used && self.pools.contains_key(&spec.pool)) else { return };
        let lengths = self.recent_use.entry(spec.pool.clone()).or_default();
        if std::mem::replace(&mut lengths.last_holder, spec.holder.uid.clone()) == spec.holder.uid {
            return;
        }
        // Both times are rounded down.
        lengths
            .seconds
            .push_front((crate::clock::now().as_second() - created.as_second()).clamp(0, i32::MAX.into()) as u32);
        lengths.seconds.truncate(KEPT);
        lengths.since_summary = (lengths.since_summary + 1) % QUANTILES;
        if lengths.since_summary == 0 {
            let mut sorted = Vec::from(lengths.seconds.clone());
            sorted.sort_unstable();
            lengths.summary = (0..QUANTILES).map(|at| sorted[(2 * at + 1) * sorted.len() / (2 * QUANTILES)]).collect();
        }
    }

    pub(super) fn note_served(&mut self, hold: &HoldEntry) {
        if self.pools.get(&hold.spec.pool).is_some_and(|pool| pool.spec.is_fair()) {
            let known = &mut self.recent_use.entry(hold.spec.pool.clone()).or_default().last_served;
            for namespace in namespaces_of(&hold.spec) {
                let last = known.entry(namespace.clone()).or_default();
                *last = (hold.created.unwrap_or_default(), hold.version.0).max(*last);
            }
            if known.len() > 2 * self.namespaces.len().max(NAMESPACES_STORED * 16) {
                known.retain(|namespace, _| self.namespaces.contains_key(namespace));
            }
        }
    }

    pub fn last_served(&self, pool: &PoolEntry, namespace: &str) -> LastServed {
        let seen = self.recent_use.get(&pool.meta.name).and_then(|recent| recent.last_served.get(namespace));
        let stored =
            || pool.status.last_served.iter().find(|each| each.namespace == namespace).map(|each| (each.at, 0));
        seen.copied().or_else(stored).unwrap_or_default()
    }

    /// For the Pool's status, the latest first.
    pub fn lately_served(&self, pool: &PoolEntry) -> Vec<shares::LastServed> {
        let stored = pool.status.last_served.iter().map(|each| &each.namespace);
        let seen = self.recent_use.get(&pool.meta.name).into_iter().flat_map(|recent| recent.last_served.keys());
        let namespaces = stored.chain(seen).filter(|_| pool.spec.is_fair());
        let all = std::collections::BTreeSet::from_iter(namespaces.map(|name| (self.last_served(pool, name), name)));
        let latest = all.into_iter().rev().take(NAMESPACES_STORED);
        latest.map(|((at, _), namespace)| shares::LastServed { namespace: namespace.clone(), at }).collect()
    }

    pub fn collect_seconds(&self, pool: &PoolEntry) -> u32 {
        let seen = self.recent_use.get(&pool.meta.name).into_iter().flat_map(|recent| &recent.seconds);
        let longest =
            || seen.chain(&pool.status.recent_hold_seconds).max().map_or(0, |seconds| seconds.saturating_mul(2));
        pool.spec.collect_seconds.unwrap_or_else(|| longest().max(LEAST_PATIENCE))
    }

    /// Evenly spaced quantiles, from the Pool's status until this process has seen enough holds end. There may be none.
    pub fn recent_hold_seconds<'a>(&'a self, pool: &'a PoolEntry) -> &'a [u32] {
        let own = self.recent_use.get(&pool.meta.name).map(|lengths| &lengths.summary);
        own.filter(|summary| !summary.is_empty()).unwrap_or(&pool.status.recent_hold_seconds)
    }
}
