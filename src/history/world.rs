//! The planner that `berth serve` uses, with one pool, no nodes and no scheduler. An ask is known by its number.

use std::collections::BTreeSet;

use jiff::Timestamp;
use smol_str::ToSmolStr;
use tokio::time::Instant;

use super::replay::Demand;
use crate::Name;
use crate::api::hold::HoldSpec;
use crate::api::keys::{ASSIGN_GATE, ASSIGNED_AT, HOLD_SECONDS, UNITS};
use crate::api::meta::{Meta, Version};
use crate::api::pool::PoolSpec;
use crate::api::{Hold, Pool};
use crate::facts::Facts;
use crate::model::pod::{Pod, SchedulingGate};
use crate::plan::{Assumptions, Line, Purpose, Request, Verdict, plan};

const POOL: Name = Name::new_static("pool");

pub(super) struct World<'a> {
    demand: &'a [Demand],
    facts: Facts,
    line: Line,
    pools: BTreeSet<Name>,
    /// Each ask is made of this one.
    pod: Pod,
    version: Version,
    /// When the last plan runs out, in milliseconds.
    pub valid_until: Option<i64>,
}

fn time(millis: i64) -> Timestamp {
    Timestamp::from_millisecond(millis).unwrap_or(Timestamp::MAX)
}

impl<'a> World<'a> {
    pub fn new(demand: &'a [Demand], rules: &PoolSpec, capacity: u32) -> Self {
        let PoolSpec { order, shares, max_per_namespace, collect_seconds, .. } = rules.clone();
        // The default is twice the longest hold, which no hold of a replay outlasts.
        let collect_seconds = collect_seconds.or(Some(i32::MAX as u32));
        let spec = PoolSpec {
            tokens: Some(capacity),
            order,
            shares,
            max_per_namespace,
            collect_seconds,
            ..PoolSpec::default()
        };
        let (mut facts, mut pod) = (Facts::new(None), Pod::default());
        facts.apply_pool(Pool { metadata: Meta { name: POOL, ..Meta::default() }, spec, ..Pool::default() });
        pod.spec.termination_grace_period_seconds = Some(0);
        Self { demand, facts, line: Line::default(), pools: [POOL].into(), pod, version: Version(0), valid_until: None }
    }

    fn next_version(&mut self) -> Version {
        self.version.0 += 1;
        self.version
    }

    /// Makes the ask's pod: waiting, or with its units since then.
    fn apply(&mut self, number: usize, served: Option<i64>) {
        self.pod.metadata.resource_version = self.next_version();
        let (ask, metadata) = (&self.demand[number], &mut self.pod.metadata);
        let tells_teams_apart = self.facts.pools[&POOL].spec.tells_teams_apart();
        metadata.namespace = if tells_teams_apart { ask.namespace.clone() } else { Name::default() };
        metadata.uid = number.to_smolstr();
        // Only the order of ages matters.
        metadata.creation_timestamp = Timestamp::from_second(number as i64).ok();
        let limit = ask.limit.map(|seconds| (HOLD_SECONDS.into(), seconds.to_string()));
        let served = served.map(|millis| (ASSIGNED_AT.into(), time(millis).to_string()));
        self.pod.spec.scheduling_gates =
            Vec::from_iter(served.is_none().then(|| SchedulingGate { name: ASSIGN_GATE.into() }));
        metadata.annotations =
            Some([(UNITS.into(), format!("{POOL}={}", ask.count))].into_iter().chain(limit).chain(served).collect());
        self.pod.spec.priority = Some(ask.priority);
        self.facts.apply_pod(&self.pod);
    }

    pub fn arrive(&mut self, number: usize) {
        self.apply(number, None);
        let request = self.facts.pods.get(&self.pod.metadata.uid).map(|pod| Request::of_pod(&self.facts, pod));
        request.into_iter().for_each(|request| self.line.insert(request, &self.facts));
    }

    /// Starts all whom the plan starts at this time. Returns each one's number and the name of its Hold.
    pub fn serve(&mut self, now: i64) -> Vec<(usize, Name)> {
        self.facts.take_changes();
        if !self.line.has_requests_for(&POOL) || self.facts.unused(&self.facts.pools[&POOL]) <= 0 {
            self.valid_until = None;
            return Vec::new();
        }
        let plan = plan(&self.facts, &self.line, &Assumptions::new(&self.pools, Purpose::Serve), time(now));
        self.valid_until = plan.valid_until.map(Timestamp::as_millisecond).filter(|until| *until > now);
        plan.kept_places.into_iter().for_each(|(pool, places)| self.line.keep_places(&pool, places));
        let starts = plan.decisions.into_iter().filter(|decision| matches!(decision.verdict, Verdict::Start(_)));
        starts.filter_map(|start| start.request.parse().ok()).map(|number| (number, self.start(number, now))).collect()
    }

    fn start(&mut self, number: usize, now: i64) -> Name {
        self.apply(number, Some(now));
        let holder = self.pod.to_ref();
        self.line.remove(&holder.uid);
        let spec = HoldSpec {
            pool: POOL,
            device: holder.uid.clone(),
            count: Some(self.demand[number].count),
            holder,
            ..HoldSpec::default()
        };
        let (name, uid) = (spec.name(), spec.device.clone());
        let metadata = Meta { name: name.clone(), uid, resource_version: self.next_version(), ..Meta::default() };
        self.facts.apply_hold(Hold { metadata, spec, ..Hold::default() }, Instant::now());
        name
    }

    pub fn release(&mut self, number: usize, hold: &Name) {
        let version = self.next_version();
        self.facts.remove_pod(&number.to_smolstr(), version);
        self.facts.remove_hold(hold, version, Instant::now());
    }
}
