//! How long each pool's holds have lately lasted.

use std::collections::VecDeque;

use super::Facts;
use super::holds::HoldEntry;
use super::pool::PoolEntry;
use crate::Name;

const KEPT: usize = 128;
/// The summary is renewed after this many holds, so that it seldom costs a write of its own.
const QUANTILES: usize = 8;

#[derive(Default)]
pub struct HoldLengths {
    seconds: VecDeque<u32>,
    since_summary: usize,
    summary: Vec<u32>,
    /// The Holds of one holder end together, and count once.
    last_holder: Name,
}

impl Facts {
    pub(super) fn note_hold_length(&mut self, HoldEntry { spec, created, .. }: &HoldEntry) {
        let was_used = !self.pods.was_never_bound(&spec.holder.uid)
            && self.pods.get(&spec.holder.uid).is_none_or(|pod| pod.is_served());
        let Some(created) = created.filter(|_| was_used && self.pools.contains_key(&spec.pool)) else { return };
        let lengths = self.hold_lengths.entry(spec.pool.clone()).or_default();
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

    /// Evenly spaced quantiles, from the Pool's status until this process has seen enough holds end. There may be none.
    pub fn recent_hold_seconds<'a>(&'a self, pool: &'a PoolEntry) -> &'a [u32] {
        let own = self.hold_lengths.get(&pool.meta.name).map(|lengths| &lengths.summary);
        own.filter(|summary| !summary.is_empty()).unwrap_or(&pool.status.recent_hold_seconds)
    }
}
