//! The planner that `berth serve` uses, with one pool of tokens and no nodes. An ask is known by its number.

use std::cmp::Reverse;
use std::collections::btree_map::Keys;
use std::collections::{BTreeMap, BinaryHeap};

use jiff::Timestamp;
use smol_str::ToSmolStr;
use tokio::time::Instant;

use super::replay::Demand;
use crate::Name;
use crate::api::hold::HoldSpec;
use crate::api::keys::{ASSIGN_GATE, UNITS};
use crate::api::meta::{Meta, ObjectRef, Version};
use crate::api::pool::PoolSpec;
use crate::api::shares::ShareUsed;
use crate::api::{Hold, Pool};
use crate::model::pod::{Pod, SchedulingGate};
use crate::plan::State;
use crate::plan::line::{Signal, Urgency};

const POOL: Name = Name::new_static("pool");

/// A waiter's priority, then its number.
type Order = (Reverse<i32>, usize);
/// Each with whether the planner has been shown it.
type Waiters = BTreeMap<Order, bool>;
/// A namespace, the units that it would have so far, and its waiters from there on.
type Queue<'a> = (&'a str, i64, Keys<'a, Order, bool>);

pub(super) struct World<'a> {
    pub demand: &'a [Demand],
    spec: PoolSpec,
    state: State,
    /// By namespace. A plan costs as much as the namespaces and sizes that it sees, so it sees only the front.
    waiting: BTreeMap<&'a str, Waiters>,
    /// Units' worth of waiters that it sees beyond that. A test shows that they change nothing.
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
        let (front, any_fits) = self.front();
        for number in front {
            let key = (Reverse(self.demand[number].priority), number);
            if self.waiting.entry(self.namespace(number)).or_default().insert(key, true) == Some(false) {
                self.show(number);
            }
        }
        if any_fits {
            self.state.plan_if(Urgency::Soon, self.now);
        }
        let signals = self.state.take_news().1.into_iter();
        signals.filter_map(|signal| if let Signal::Assign(pod) = signal { Some(pod) } else { None }).collect()
    }

    /// The waiters as far down the line as the free units reach, and whether any of them could start.
    fn front(&self) -> (Vec<usize>, bool) {
        let (mut front, mut any_fits) = (Vec::new(), false);
        let Some(pool) = self.state.pools.get(&POOL) else { return (front, any_fits) };
        let mut room = self.state.unused(pool) + self.extra_shown;
        let queues = self.waiting.iter().take_while(|_| room > 0);
        let mut queues = Vec::from_iter(queues.map(|(name, all)| (*name, pool.usage.used_by(name), all.keys())));
        let head = |at: usize, (namespace, used, waiters): &mut Queue| {
            let share = if self.spec.is_fair() { self.spec.share_used(namespace, *used) } else { ShareUsed::LEAST };
            waiters.next().map(|(priority, number)| Reverse((*priority, share, *number, at)))
        };
        let mut heads = BinaryHeap::from_iter(queues.iter_mut().enumerate().filter_map(|(at, queue)| head(at, queue)));
        while let Some(Reverse((.., number, at))) = heads.pop().filter(|_| room > 0) {
            let (queue, count) = (&mut queues[at], i64::from(self.demand[number].count));
            front.push(number);
            queue.1 += count;
            if self.spec.limit_for(queue.0).is_none_or(|most| queue.1 <= i64::from(most) + self.extra_shown) {
                room -= count;
                any_fits |= room >= 0;
                heads.extend(head(at, queue));
            }
        }
        (front, any_fits)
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
