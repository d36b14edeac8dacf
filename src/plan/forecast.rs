//! When each waiter of a pool may expect to start.
//!
//! The line is played through several times, each hold lasting as some recent one did, within its limit.
//! It knows nothing of who is yet to come, of preemption or backfill, or of which node a unit is on.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::State;
use crate::facts::catalogue::Selection;
use crate::facts::pool::PoolEntry;

/// The range leaves out the two earliest and the two latest.
const PLAYS: usize = 21;
const LEFT_OUT: usize = 2;
/// Units that one play looks at. Waiters past that get no answer.
const MOST_STEPS: usize = 500_000;
const NEVER: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpectedStart {
    pub earliest: Timestamp,
    pub likely: Timestamp,
    pub latest: Timestamp,
}

/// A pod, a Claim or a whole gang.
pub struct Request {
    pub count: i64,
    pub selection: Option<Selection>,
    /// Its own time limit.
    pub seconds: Option<u32>,
}

/// Units that come free together. Times are milliseconds from now.
#[derive(Clone, Copy)]
struct Lot {
    count: i64,
    /// In the pool's list of devices.
    position: Option<usize>,
    /// How long it has been held, if that says anything of its end.
    held_for: Option<u64>,
    free_by: u64,
}

impl State {
    /// For each request, in the order of service.
    pub fn forecast(&self, pool: &PoolEntry, requests: &[Request], now: Timestamp) -> Vec<Option<ExpectedStart>> {
        let lengths = Vec::from_iter(self.recent_hold_seconds(pool).iter().map(|seconds| u64::from(*seconds) * 1_000));
        let lots = self.lots(pool, requests.iter().any(|request| request.selection.is_some()), now);
        let plays = Vec::from_iter(
            (0..if lengths.is_empty() { 1 } else { PLAYS }).map(|seed| play(pool, &lots, requests, &lengths, seed)),
        );
        let time = |wait: u64| {
            now.checked_add(SignedDuration::from_millis(wait.try_into().ok()?)).ok()?.round(jiff::Unit::Second).ok()
        };
        let expect = |at: usize| {
            let mut waits = Vec::from_iter(plays.iter().map(|play| play.get(at).copied().unwrap_or(NEVER)));
            waits.sort_unstable();
            // Time limits alone say only when it starts at the latest.
            let [earliest, likely, latest] = if let [only] = waits[..] {
                [0, only, only]
            } else {
                [LEFT_OUT, PLAYS / 2, PLAYS - 1 - LEFT_OUT].map(|at| waits[at])
            };
            Some(ExpectedStart { earliest: time(earliest)?, likely: time(likely)?, latest: time(latest)? })
        };
        (0..requests.len()).map(expect).collect()
    }

    fn lots(&self, pool: &PoolEntry, by_device: bool, now: Timestamp) -> Vec<Lot> {
        let (usage, millis) =
            (&pool.usage, |from: Timestamp, to: Timestamp| to.duration_since(from).as_millis().max(0) as u64);
        let mut holds = Vec::from_iter(
            self.holds
                .of_pool(&pool.meta.name)
                .filter(|(_, hold)| !pool.is_tainted(&hold.spec.node_name, &hold.spec.device)),
        );
        holds.sort_by_key(|(name, _)| *name);
        let held = holds.into_iter().map(|(_, hold)| Lot {
            count: hold.spec.units(),
            position: usage.inventory.position(usage.domain(&hold.spec.node_name), &hold.spec.device),
            // Half a second was lost when its time was rounded down.
            held_for: hold
                .created
                .filter(|_| !hold.spec.is_resting() && !self.outlives_its_pods(&hold.spec))
                .map(|since| millis(since, now).saturating_sub(500)),
            free_by: self.free_by(pool, &hold.spec, now).map_or(NEVER, |end| millis(now, end)),
        });
        let free = |count, position| Lot { count, position, held_for: None, free_by: 0 };
        let listed = usage.inventory.listed("");
        if by_device && !listed.is_empty() {
            let idle = usage
                .untaken("")
                .filter_map(|number| listed.get(number as usize))
                .filter(|(name, _)| !pool.is_tainted("", name));
            return held.chain(idle.map(|(_, position)| free(1, Some(*position)))).collect();
        }
        held.chain([free(self.stock(pool).free.unwrap_or(i64::MAX), None)]).filter(|lot| lot.count > 0).collect()
    }
}

/// How long each request waits, as far as that can be told.
fn play(pool: &PoolEntry, lots: &[Lot], requests: &[Request], lengths: &[u64], seed: usize) -> Vec<u64> {
    let (mut random, rest) =
        (fastrand::Rng::with_seed(seed as u64), u64::from(pool.spec.release_delay_seconds) * 1_000);
    let mut remaining = |held: u64| {
        match &lengths[lengths.partition_point(|length| *length < held)..] {
            _ if lengths.is_empty() => NEVER,
            // It has outlasted them all, and may last as long again.
            [] => random.u64(..=held),
            longer => longer[random.usize(..longer.len())] - held,
        }
        .saturating_add(rest)
    };
    let mut coming: BTreeMap<(u64, usize), Lot> = (lots.iter().enumerate())
        .map(|(id, lot)| ((lot.held_for.map_or(NEVER, &mut remaining).min(lot.free_by), id), *lot))
        .collect();
    let (mut waits, mut steps) = (Vec::new(), lots.len());
    for Request { count, selection, seconds } in requests {
        let (mut missing, mut taken) = (*count, Vec::new());
        for (key, lot) in coming.iter().take_while(|((free_at, _), _)| *free_at != NEVER) {
            steps += 1;
            if missing > 0 && selection.as_ref().is_none_or(|all| lot.position.is_some_and(|at| all.contains(at))) {
                taken.push((*key, lot.count.min(missing)));
                missing -= lot.count;
            }
            if missing <= 0 {
                break;
            }
        }
        let start = if missing > 0 { NEVER } else { taken.last().map_or(0, |((free_at, _), _)| *free_at) };
        let limit = pool.spec.hold_limit(*seconds).map_or(NEVER, |limit| u64::from(limit) * 1_000 + rest);
        let end = start.saturating_add(remaining(0).min(limit));
        for (key, count) in taken {
            let Some(lot) = coming.remove(&key) else { continue };
            steps += 1;
            coming.extend((lot.count > count).then_some((key, Lot { count: lot.count - count, ..lot })));
            coming.insert((end, steps), Lot { count, ..lot });
        }
        waits.push(start);
        if steps > MOST_STEPS {
            break;
        }
    }
    waits
}
