//! Plays demand through the planner that `berth serve` uses, as a pool of tokens that needs no nodes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use jiff::Timestamp;
use serde::Serialize;
use smol_str::ToSmolStr;
use tokio::time::Instant;

use crate::Name;
use crate::api::hold::HoldSpec;
use crate::api::keys::{ASSIGN_GATE, UNITS};
use crate::api::meta::{Meta, ObjectRef, Version};
use crate::api::pool::PoolSpec;
use crate::api::{Hold, Pool};
use crate::model::pod::{Pod, SchedulingGate};
use crate::plan::State;
use crate::plan::line::{Signal, Urgency};

const POOL: Name = Name::new_static("pool");

/// Times are milliseconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    pub arrival: i64,
    pub duration: i64,
    pub count: u32,
    pub namespace: Name,
    pub priority: i32,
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

/// `demand` is in the order of arrival. Of `rules`, only the order, the shares and the namespace limit count.
pub fn run(demand: &[Demand], rules: &PoolSpec, capacity: u32) -> Run {
    let starts = starts(demand, rules, capacity);
    let served = || demand.iter().zip(&starts).filter_map(|(ask, start)| Some((ask, (*start)?)));
    let mut waits = Vec::from_iter(served().map(|(ask, start)| (start - ask.arrival) as f64 / 1_000.0));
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
        never_start: demand.len() - waits.len(),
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
    let mut world = World::new(rules, capacity);
    let mut starts = vec![None; demand.len()];
    let mut arrivals = demand.iter().enumerate().peekable();
    let mut ends: BinaryHeap<Reverse<(i64, Name)>> = BinaryHeap::new();
    while let Some(time) =
        arrivals.peek().map(|(_, ask)| ask.arrival).into_iter().chain(ends.peek().map(|end| end.0.0)).min()
    {
        while let Some(end) = ends.peek_mut().filter(|end| end.0.0 <= time) {
            world.release(&std::collections::binary_heap::PeekMut::pop(end).0.1);
        }
        while let Some((number, ask)) = arrivals.next_if(|(_, ask)| ask.arrival <= time) {
            world.ask(number, ask);
        }
        while let called @ [_, ..] = &world.called()[..] {
            for (pod, number) in called.iter().filter_map(|pod| Some((pod, pod.uid.parse::<usize>().ok()?))) {
                starts[number] = Some(time);
                ends.push(Reverse((time.saturating_add(demand[number].duration), world.serve(pod, &demand[number]))));
            }
        }
    }
    starts
}

struct World {
    state: State,
    /// Each ask is made of this one.
    pod: Pod,
    /// Only the planner's own time-outs go by it, and none must run out.
    now: Instant,
    version: Version,
    tells_namespaces_apart: bool,
    /// Someone who was called may have been left for the next plan.
    must_plan: bool,
}

impl World {
    fn new(rules: &PoolSpec, capacity: u32) -> Self {
        let (order, shares, max_per_namespace) = (rules.order, rules.shares.clone(), rules.max_per_namespace);
        let tells_namespaces_apart = rules.is_fair() || !shares.is_empty() || max_per_namespace.is_some();
        let spec = PoolSpec { tokens: Some(capacity), order, shares, max_per_namespace, ..PoolSpec::default() };
        let (mut state, mut pod) = (State::new(None), Pod::default());
        state.edit().apply_pool(Pool { metadata: Meta { name: POOL, ..Meta::default() }, spec, ..Pool::default() });
        pod.spec.scheduling_gates = vec![SchedulingGate { name: ASSIGN_GATE.into() }];
        Self { state, pod, now: Instant::now(), version: Version(0), tells_namespaces_apart, must_plan: false }
    }

    fn next_version(&mut self) -> Version {
        self.version.0 += 1;
        self.version
    }

    fn ask(&mut self, number: usize, ask: &Demand) {
        self.pod.metadata.resource_version = self.next_version();
        let metadata = &mut self.pod.metadata;
        // A pass looks at one pod of each namespace and size.
        metadata.namespace = if self.tells_namespaces_apart { ask.namespace.clone() } else { Name::default() };
        metadata.uid = number.to_smolstr();
        // Only the order of ages matters.
        metadata.creation_timestamp = Timestamp::from_second(number as i64).ok();
        metadata.annotations = Some([(UNITS.into(), format!("{POOL}={}", ask.count))].into());
        self.pod.spec.priority = Some(ask.priority);
        self.state.edit().apply_pod(&self.pod);
        self.must_plan = true;
    }

    /// Whose turn it is.
    fn called(&mut self) -> Vec<ObjectRef> {
        let has_room = self.state.pools.get(&POOL).is_some_and(|pool| self.state.unused(pool) > 0);
        if std::mem::take(&mut self.must_plan) && has_room {
            self.state.plan_if(Urgency::Soon, self.now);
        }
        let signals = self.state.take_news().1.into_iter();
        signals.filter_map(|signal| if let Signal::Assign(pod) = signal { Some(pod) } else { None }).collect()
    }

    /// Returns the name of its Hold.
    fn serve(&mut self, pod: &ObjectRef, ask: &Demand) -> Name {
        let spec = HoldSpec {
            pool: POOL,
            device: pod.uid.clone(),
            count: Some(ask.count),
            holder: pod.clone(),
            ..HoldSpec::default()
        };
        let (name, version) = (spec.name(), self.next_version());
        let metadata = Meta { name: name.clone(), uid: pod.uid.clone(), resource_version: version, ..Meta::default() };
        let mut facts = self.state.edit();
        facts.remove_pod(&pod.uid, version);
        facts.apply_hold(Hold { metadata, spec, ..Hold::default() }, self.now);
        self.must_plan = true;
        name
    }

    fn release(&mut self, hold: &Name) {
        let version = self.next_version();
        self.state.edit().remove_hold(hold, version, self.now);
        self.must_plan = true;
    }
}
