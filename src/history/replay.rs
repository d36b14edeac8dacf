//! Plays demand at some capacity, and sums up the waits.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use serde::Serialize;

use super::span::Span;
use super::world::World;
use crate::Name;
use crate::api::pool::PoolSpec;

/// Times are milliseconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    pub arrival: i64,
    pub duration: i64,
    pub count: u32,
    pub namespace: Name,
    pub priority: i32,
    /// Its time limit in seconds, by which others are backfilled.
    pub limit: Option<u32>,
    /// It takes units, but nobody waits for it: a hold that had begun before, or a device that is out of order.
    pub is_background: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub capacity: u32,
    pub mean_wait_seconds: f64,
    /// The least that 95 in 100 waits do not exceed.
    pub p95_wait_seconds: f64,
    pub longest_wait_seconds: f64,
    /// The part of the capacity that was taken, from the first arrival to the last end.
    pub utilisation: f64,
    /// Asks that are larger than the capacity or their namespace's limit. They are in no other figure.
    pub never_start: usize,
}

impl Demand {
    /// What a recorded hold asks of a replay that begins at `from`, in Unix seconds.
    pub fn of(span: &Span, from: i64) -> impl Iterator<Item = Self> {
        let background = |start: i64, end: i64, count| Self {
            arrival: start.max(from).saturating_mul(1_000),
            duration: end.saturating_sub(start.max(from)).saturating_mul(1_000),
            count,
            namespace: span.namespace.clone(),
            priority: i32::MAX,
            limit: None,
            is_background: true,
        };
        // A failed reset keeps one device away, not all those of its ask.
        let failed = span.failed_resets.iter().min().map(|after| span.start.saturating_add((*after).into()));
        let mut held = background(span.start, failed.unwrap_or(span.end()), span.asked);
        if span.start >= from && !span.is_restored {
            let arrival = span.start.saturating_sub(span.waited.unwrap_or(0).into()).saturating_mul(1_000);
            held = Self { arrival, priority: span.priority, is_background: false, ..held };
        }
        let outage = failed.map(|failed| background(failed, span.end(), 1));
        [held].into_iter().chain(outage).filter(|ask| ask.count > 0 && (ask.duration > 0 || !ask.is_background))
    }
}

/// `demand` is in the order of arrival. Of `rules`, only the order, the shares, the namespace limit and collectSeconds count.
pub fn run(demand: &[Demand], rules: &PoolSpec, capacity: u32) -> Run {
    let starts = starts(demand, rules, capacity);
    let served = || demand.iter().zip(&starts).filter_map(|(ask, start)| Some((ask, (*start)?)));
    let asks = served().filter(|(ask, _)| !ask.is_background);
    let mut waits = Vec::from_iter(asks.map(|(ask, start)| (start - ask.arrival) as f64 / 1_000.0));
    waits.sort_by(f64::total_cmp);
    let taken: f64 = served().map(|(ask, _)| f64::from(ask.count) * ask.duration as f64).sum();
    let last_end = served().map(|(ask, start)| start.saturating_add(ask.duration)).max();
    let length = last_end.zip(demand.first()).map_or(0, |(end, first)| end - first.arrival);
    Run {
        capacity,
        mean_wait_seconds: waits.iter().fold(0.0, |sum, wait| sum + wait) / waits.len().max(1) as f64,
        p95_wait_seconds: waits.get((waits.len() * 95).div_ceil(100).saturating_sub(1)).copied().unwrap_or(0.0),
        longest_wait_seconds: waits.last().copied().unwrap_or(0.0),
        utilisation: if length > 0 { taken / (f64::from(capacity) * length as f64) } else { 0.0 },
        never_start: demand.iter().filter(|ask| !ask.is_background).count() - waits.len(),
    }
}

/// The most units that would be in use at once if nobody waited.
pub fn peak(demand: &[Demand]) -> i64 {
    let steps = demand.iter().flat_map(|ask| {
        [(ask.arrival, i64::from(ask.count)), (ask.arrival + ask.duration.max(1), -i64::from(ask.count))]
    });
    let mut steps = Vec::from_iter(steps);
    steps.sort_unstable();
    steps.iter().fold((0, 0), |(now, most), (_, step)| (now + step, most.max(now + step))).1
}

/// When each ask starts, if it ever does.
pub fn starts(demand: &[Demand], rules: &PoolSpec, capacity: u32) -> Vec<Option<i64>> {
    let (mut world, mut starts) = (World::new(demand, rules, capacity), vec![None; demand.len()]);
    let mut arrivals = demand.iter().enumerate().peekable();
    let mut ends: BinaryHeap<Reverse<(i64, usize, Name)>> = BinaryHeap::new();
    loop {
        let next = arrivals.peek().map(|(_, ask)| ask.arrival).into_iter().chain(ends.peek().map(|end| end.0.0));
        let Some(time) = next.min().map(|time| time.min(world.valid_until.unwrap_or(time))) else { return starts };
        while let Some(end) = ends.peek_mut().filter(|end| end.0.0 <= time) {
            let Reverse((_, number, hold)) = PeekMut::pop(end);
            world.release(number, &hold);
        }
        while let Some((number, _)) = arrivals.next_if(|(_, ask)| ask.arrival <= time) {
            world.arrive(number);
        }
        for (number, hold) in world.serve(time) {
            starts[number] = Some(time);
            ends.push(Reverse((time.saturating_add(demand[number].duration), number, hold)));
        }
    }
}
