//! Which of the nodes that pass are best for the pod's pools.

use crate::facts::Facts;
use crate::facts::pool::PoolEntry;
use crate::model::shape::Shape;

pub const MAX_SCORE: i64 = 10;
/// With the extender's weight of 5 this is 50 points, less than any one preference of the pod's own.
const DEFERENT_SCORE: i64 = 1;

/// Whether where one such pod goes decides where the next can or should.
pub fn shares_units(facts: &Facts, shape: &Shape) -> bool {
    !shape.claims.is_empty()
        || shape.all_units().any(|(pool, _)| facts.pools.get(pool).is_some_and(PoolEntry::is_per_host))
}

/// A score from 0 to [`MAX_SCORE`] for each node. Placement yields to a pod with preferences
/// of its own; sharing a per-host unit does not, because that saves a unit.
pub fn score(facts: &Facts, shape: &Shape, has_preferences: bool, nodes: &[&str]) -> Vec<i64> {
    let pools: Vec<&PoolEntry> = facts.pools_of(shape).iter().filter_map(|name| facts.pools.get(name)).collect();
    let per_host: Vec<&PoolEntry> =
        pools.iter().copied().filter(|pool| pool.is_per_host() && shape.units_of(&pool.meta.name) > 0).collect();
    let sharing = spread(nodes, MAX_SCORE, |node| {
        per_host.iter().filter(|pool| !pool.usage.shared_on(node).is_empty()).count() as i64
    });
    if sharing.iter().any(|score| *score > 0) {
        return sharing;
    }
    let top = if has_preferences { DEFERENT_SCORE } else { MAX_SCORE };
    let mut totals = vec![0; nodes.len()];
    for pool in &pools {
        for (total, score) in totals.iter_mut().zip(spread(nodes, top, |node| pool.placement_score(node))) {
            *total += score;
        }
    }
    totals.into_iter().map(|total| total / pools.len().max(1) as i64).collect()
}

/// Stretches the nodes' values over `0..=top`; only the best get `top`. All 0 if they are equal.
fn spread(nodes: &[&str], top: i64, value: impl Fn(&str) -> i64) -> Vec<i64> {
    let values: Vec<i64> = nodes.iter().map(|node| value(node)).collect();
    let (low, high) = (values.iter().copied().min().unwrap_or(0), values.iter().copied().max().unwrap_or(0));
    values.into_iter().map(|value| (value - low) * top / (high - low).max(1)).collect()
}
