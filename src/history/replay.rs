//! Plays demand at some capacity, and sums up the waits.

use std::collections::BTreeSet;

use serde::Serialize;

pub use super::demand::Demand;
use super::demand::Kind;
use super::world::World;
use crate::api::pool::PoolSpec;

/// Seconds from a preemptor's coming to its victim's eviction, at most.
const TO_EVICT: i64 = 5;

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
    /// The holds that were cut short by preemption, and asked again.
    pub preempted: usize,
}

/// What became of one ask. Times are milliseconds.
#[derive(Clone, Copy, Default)]
struct Fate {
    /// The last, unless it has been evicted since.
    start: Option<i64>,
    /// When its units are free again.
    end: i64,
    /// Since when it has waited, if it does.
    asked: i64,
    waited: i64,
    held: i64,
    evictions: usize,
}

/// At one time they come in this order, each with the number of its ask.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    End(usize),
    Book(usize),
    /// Asks that were evicted together, or a booking whose time has come.
    Ask(Vec<usize>),
}

/// `demand` is in the order of arrival. `rules` are the pool's, of which its size does not count.
pub fn run(demand: &[Demand], rules: &PoolSpec, capacity: u32) -> Run {
    let fates = play(demand, rules, capacity);
    let served = || demand.iter().zip(&fates).filter(|(_, fate)| fate.start.is_some());
    let asks = served().filter(|(ask, _)| !ask.is_background());
    let mut waits = Vec::from_iter(asks.map(|(_, fate)| fate.waited as f64 / 1_000.0));
    waits.sort_by(f64::total_cmp);
    let taken: f64 = served().map(|(ask, fate)| f64::from(ask.count) * fate.held as f64).sum();
    let last_end = served().map(|(_, fate)| fate.end).max();
    let length = last_end.zip(demand.first()).map_or(0, |(end, first)| end - first.arrival);
    Run {
        capacity,
        mean_wait_seconds: waits.iter().fold(0.0, |sum, wait| sum + wait) / waits.len().max(1) as f64,
        p95_wait_seconds: waits.get((waits.len() * 95).div_ceil(100).saturating_sub(1)).copied().unwrap_or(0.0),
        longest_wait_seconds: waits.last().copied().unwrap_or(0.0),
        utilisation: if length > 0 { taken / (f64::from(capacity) * length as f64) } else { 0.0 },
        never_start: demand.iter().filter(|ask| !ask.is_background()).count() - waits.len(),
        preempted: fates.iter().map(|fate| fate.evictions).sum(),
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

/// When each ask starts for the last time, if it ever does.
pub fn starts(demand: &[Demand], rules: &PoolSpec, capacity: u32) -> Vec<Option<i64>> {
    play(demand, rules, capacity).into_iter().map(|fate| fate.start).collect()
}

fn play(demand: &[Demand], rules: &PoolSpec, capacity: u32) -> Vec<Fate> {
    let mut world = World::new(demand, rules, capacity);
    let mut fates = Vec::from_iter(demand.iter().map(|ask| Fate { asked: ask.arrival, ..Fate::default() }));
    let (mut events, mut others) = (BTreeSet::new(), Vec::new());
    for (number, ask) in demand.iter().enumerate() {
        match ask.kind {
            Kind::Booking(made) => drop(events.insert((made.min(ask.arrival), Event::Book(number)))),
            _ => others.push(number),
        }
    }
    let mut arrivals = others.chunk_by(|a, b| are_fellows(&demand[*a], &demand[*b])).peekable();
    loop {
        let next = arrivals
            .peek()
            .map(|asks| demand[asks[0]].arrival)
            .into_iter()
            .chain(events.first().map(|(time, _)| *time));
        let Some(now) = next.min().map(|time| time.min(world.valid_until.unwrap_or(time))) else { return fates };
        world.reach(now);
        while let Some((_, event)) =
            events.first().is_some_and(|(time, _)| *time <= now).then(|| events.pop_first()).flatten()
        {
            match event {
                Event::End(number) => world.release(number),
                Event::Book(number) => drop(events.insert((world.book(number, now), Event::Ask(vec![number])))),
                Event::Ask(asks) => world.arrive(&asks, now),
            }
        }
        while let Some(asks) = arrivals.next_if(|asks| demand[asks[0]].arrival <= now) {
            world.arrive(asks, now);
        }
        for number in world.serve(now) {
            let (fate, duration) = (&mut fates[number], demand[number].duration);
            (fate.start, fate.end) = (Some(now), now.saturating_add(duration));
            (fate.waited, fate.held) = (fate.waited + (now - fate.asked), fate.held + duration);
            events.insert((fate.end, Event::End(number)));
        }
        let mut victims = world.preempt(now);
        victims.sort_by_key(|number| (&demand[*number].gang, *number));
        for fellows in victims.chunk_by(|a, b| are_fellows(&demand[*a], &demand[*b])) {
            evict(fellows, demand, &mut fates, &mut events, now);
        }
    }
}

fn are_fellows(a: &Demand, b: &Demand) -> bool {
    !a.gang.is_empty() && a.gang == b.gang
}

/// They end after their grace period, and then ask again for their whole length. One that ends by then anyway does
/// not: most likely it was preempted in fact, and its next try is in the record.
fn evict(victims: &[usize], demand: &[Demand], fates: &mut [Fate], events: &mut BTreeSet<(i64, Event)>, now: i64) {
    let mut again = Vec::new();
    for &number in victims {
        let (ask, fate) = (&demand[number], &mut fates[number]);
        let end = now + i64::from(ask.grace) * 1_000 + ask.rest;
        if end + TO_EVICT * 1_000 < fate.end {
            events.remove(&(fate.end, Event::End(number)));
            events.insert((end, Event::End(number)));
            *fate =
                Fate { start: None, end, held: fate.held - (fate.end - end), evictions: fate.evictions + 1, ..*fate };
            again.push(number);
        }
    }
    if let Some(asked) = again.iter().map(|number| fates[*number].end).max() {
        again.iter().for_each(|number| fates[*number].asked = asked);
        events.insert((asked, Event::Ask(again)));
    }
}
