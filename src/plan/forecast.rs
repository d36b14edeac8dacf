//! When each request may expect to start: the plan, made several times over, each hold lasting as some recent one did.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Assumptions, Dispatch, Lengths, Line, Purpose, Verdict, VictimHints, plan};
use crate::Name;
use crate::facts::Facts;
use crate::hash::{HashMap, HashSet};

/// The range leaves out the earliest and the latest.
const PLAYS: u64 = 11;
/// Each request in a play looks at every hold and at every request before it.
const MOST_STEPS: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpectedStart {
    pub earliest: Timestamp,
    pub likely: Timestamp,
    pub latest: Timestamp,
}

/// By request, for at most the first `depth` of these connected pools. One is left out if its start cannot be known.
pub fn forecast(
    (facts, line): (&Facts, &Line),
    pools: &BTreeSet<Name>,
    dispatch: &dyn Dispatch,
    depth: usize,
    now: Timestamp,
) -> HashMap<Name, ExpectedStart> {
    let entries = || pools.iter().filter_map(|pool| facts.pools.get(pool));
    let holds = entries().map(|pool| facts.holds.count_in(&pool.meta.name)).sum::<usize>();
    let depth = depth.min(depth * MOST_STEPS / holds.max(1)).max(1);
    let decide =
        |purpose| plan(facts, line, &Assumptions { dispatch, ..Assumptions::new(pools, purpose) }, now).decisions;
    let (hints, mut evicted) = (VictimHints { dry_run: true, ..VictimHints::default() }, HashSet::default());
    if entries().any(|pool| pool.spec.preempts()) {
        for verdict in decide(Purpose::Preempt(&hints)).into_iter().map(|decision| decision.verdict) {
            let Verdict::Evict(victims) = verdict else { continue };
            evicted.extend(victims.iter().map(|victim| victim.object().uid.clone()));
        }
    }
    let has_lengths = entries().any(|pool| !facts.recent_hold_seconds(pool).is_empty());
    let plays = Vec::from_iter(
        (0..if has_lengths { PLAYS } else { 1 }).map(|seed| Lengths { seed: Some(seed), evicted: Some(&evicted) }),
    );
    let mut starts: HashMap<Name, Vec<Timestamp>> = HashMap::default();
    for decision in plays.iter().flat_map(|lengths| decide(Purpose::Foresee { lengths, depth })) {
        let start = if let Verdict::Reserve(start) = decision.verdict { start } else { Some(now) };
        starts
            .entry(decision.request)
            .or_default()
            .extend(start.and_then(|start| start.round(jiff::Unit::Second).ok()));
    }
    let expect = |mut starts: Vec<Timestamp>| {
        starts.sort_unstable();
        match plays.len() {
            // Time limits alone say only when it starts at the latest.
            1 => Some(ExpectedStart {
                earliest: now.round(jiff::Unit::Second).ok()?,
                likely: *starts.first()?,
                latest: starts[0],
            }),
            all => Some(ExpectedStart { latest: *starts.get(all - 2)?, earliest: starts[1], likely: starts[all / 2] }),
        }
    };
    starts.into_iter().filter_map(|(request, starts)| Some((request, expect(starts)?))).collect()
}
