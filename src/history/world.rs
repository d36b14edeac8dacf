//! The planner that `berth serve` uses, with one pool of tokens and no nodes. An ask is known by its number.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::Timestamp;
use smol_str::ToSmolStr;
use tokio::time::Instant;

use super::replay::Demand;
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

/// By priority, then number: whether the planner has been shown it.
type Waiters = BTreeMap<(Reverse<i32>, usize), bool>;

pub(super) struct World<'a> {
    pub demand: &'a [Demand],
    spec: PoolSpec,
    state: State,
    /// By namespace. A plan costs as much as the sizes that it sees, so it sees only those that could start or block.
    waiting: BTreeMap<&'a str, Waiters>,
    /// Units' worth of waiters that it sees beyond those. A test shows that they change nothing.
    pub extra_shown: i64,
    /// Each ask is made of this one.
    pod: Pod,
    /// Only the planner's own time-outs go by it, and none must run out.
    now: Instant,
    version: Version,
}

impl<'a> World<'a> {
    pub fn new(demand: &'a [Demand], rules: &PoolSpec, capacity: u32) -> Self {
        let (order, shares, max_per_namespace) = (rules.order, rules.shares.clone(), rules.max_per_namespace);
        let spec = PoolSpec { tokens: Some(capacity), order, shares, max_per_namespace, ..PoolSpec::default() };
        let (mut state, mut pod) = (State::new(None), Pod::default());
        let metadata = Meta { name: POOL, ..Meta::default() };
        state.edit().apply_pool(Pool { metadata, spec: spec.clone(), ..Pool::default() });
        pod.spec.scheduling_gates = vec![SchedulingGate { name: ASSIGN_GATE.into() }];
        let (waiting, now) = (BTreeMap::new(), Instant::now());
        Self { demand, spec, state, waiting, extra_shown: 0, pod, now, version: Version(0) }
    }

    fn next_version(&mut self) -> Version {
        self.version.0 += 1;
        self.version
    }

    /// Empty unless the pool's rules tell namespaces apart.
    fn namespace(&self, number: usize) -> &'a str {
        let matters = self.spec.is_fair() || !self.spec.shares.is_empty() || self.spec.max_per_namespace.is_some();
        if matters { &self.demand[number].namespace } else { "" }
    }

    /// One that could never start is in nobody's way.
    pub fn arrive(&mut self, number: usize) {
        let (ask, namespace) = (&self.demand[number], self.namespace(number));
        if self.spec.tokens.into_iter().chain(self.spec.limit_for(namespace)).all(|most| ask.count <= most) {
            self.waiting.entry(namespace).or_default().insert((Reverse(ask.priority), number), false);
        }
    }

    /// Whose turn it is.
    pub fn called(&mut self) -> Vec<ObjectRef> {
        let Some(pool) = self.state.pools.get(&POOL) else { return Vec::new() };
        let (unused, mut unshown, mut any_fits) = (self.state.unused(pool), Vec::new(), false);
        for (namespace, waiters) in self.waiting.iter_mut().filter(|_| unused > 0) {
            let quota = self.spec.limit_for(namespace).map(|most| i64::from(most) - pool.usage.used_by(namespace));
            let mut room = quota.unwrap_or(unused).min(unused) + self.extra_shown;
            for ((_, number), is_shown) in waiters {
                unshown.extend((!std::mem::replace(is_shown, true)).then_some(*number));
                room -= i64::from(self.demand[*number].count);
                any_fits |= room >= 0;
                if room <= 0 {
                    break;
                }
            }
        }
        unshown.into_iter().for_each(|number| self.show(number));
        if any_fits {
            self.state.plan_if(Urgency::Soon, self.now);
        }
        let signals = self.state.take_news().1.into_iter();
        signals.filter_map(|signal| if let Signal::Assign(pod) = signal { Some(pod) } else { None }).collect()
    }

    fn show(&mut self, number: usize) {
        self.pod.metadata.resource_version = self.next_version();
        self.pod.metadata.namespace = self.namespace(number).into();
        let (ask, metadata) = (&self.demand[number], &mut self.pod.metadata);
        metadata.uid = number.to_smolstr();
        // Only the order of ages matters.
        metadata.creation_timestamp = Timestamp::from_second(number as i64).ok();
        metadata.annotations = Some([(UNITS.into(), format!("{POOL}={}", ask.count))].into());
        self.pod.spec.priority = Some(ask.priority);
        self.state.edit().apply_pod(&self.pod);
    }

    /// Returns the name of its Hold.
    pub fn serve(&mut self, pod: &ObjectRef, number: usize) -> Name {
        let (ask, namespace) = (&self.demand[number], self.namespace(number));
        let waiters = self.waiting.entry(namespace).or_default();
        waiters.remove(&(Reverse(ask.priority), number));
        if waiters.is_empty() {
            self.waiting.remove(namespace);
        }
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
        name
    }

    pub fn release(&mut self, hold: &Name) {
        let version = self.next_version();
        self.state.edit().remove_hold(hold, version, self.now);
    }
}
