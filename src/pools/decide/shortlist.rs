//! Cuts a long list of passing nodes down to the best few, since the scheduler's scoring of
//! hundreds of nodes costs more than everything that Berth does for a pod.

use std::cmp::Reverse;

use crate::api::pool::Placement;
use crate::cluster::pod::Pod;
use crate::fit::node::{Load, Node};
use crate::pools::decide::filter::{Filtered, Offered};
use crate::pools::state::State;
use crate::pools::state::pool::PoolEntry;
use crate::pools::state::shape::Shape;

/// With no more than this, kube-scheduler does not sample the nodes either.
const WORTH_CUTTING: usize = 100;

/// Whether the scheduler might rank nodes for this pod in a way that Berth cannot see.
fn is_choosy(pod: &Pod) -> bool {
    // The scheduler spreads these owners' pods by default.
    let is_spread = |kind: &str| matches!(kind, "ReplicaSet" | "StatefulSet" | "ReplicationController");
    pod.has_preferences() || pod.metadata.owner_references.iter().any(|owner| is_spread(&owner.kind))
}

pub struct Shortlist<'a> {
    state: &'a State,
    shape: &'a Shape,
    pools: Vec<&'a PoolEntry>,
    /// 0 keeps every node.
    length: usize,
    /// The best of a sample will do. To pack or to share, only the very best node does.
    samples: bool,
}

impl<'a> Shortlist<'a> {
    pub fn new(state: &'a State, pod: &Pod, shape: &'a Shape, length: usize) -> Self {
        let length = if is_choosy(pod) || shape.asks_nothing() { 0 } else { length };
        let pools: Vec<&PoolEntry> = state.pools_of(shape).iter().filter_map(|name| state.pools.get(name)).collect();
        let samples =
            length > 0 && pools.iter().all(|pool| pool.spec.placement == Placement::Spread && !pool.is_per_host());
        Self { state, shape, pools, length, samples }
    }

    /// The order in which to judge this many offered nodes. A sample starts anywhere.
    pub fn order(&self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let start = if self.samples && count > WORTH_CUTTING { fastrand::usize(..count) } else { 0 };
        (start..count).chain(0..start)
    }

    pub fn has_seen_enough(&self, passed: usize) -> bool {
        self.samples && self.is_long(passed)
    }

    fn is_long(&self, passed: usize) -> bool {
        self.length > 0 && passed > self.length.max(WORTH_CUTTING)
    }

    pub fn cut(&self, offered: &[Offered], Filtered { passed, failed, .. }: &mut Filtered) {
        if !self.is_long(passed.len()) {
            return;
        }
        // The scheduler shows reasons only if no node passes.
        failed.clear();
        let merit = |name: &str| {
            let site = self.state.site(name);
            let shares =
                self.pools.iter().filter(|pool| pool.is_per_host() && !pool.ledger.shared_on(name).is_empty()).count();
            let welcome = site.is_some_and(|(node, _)| self.shape.constraints.is_welcome(node));
            let liking: i64 = self.pools.iter().map(|pool| pool.liking(name)).sum();
            // Equals take turns, so that pods in quick succession are not all shown the same few.
            (shares, welcome, liking, site.map_or(0, room), fastrand::u32(..))
        };
        let mut ranked: Vec<_> = passed.iter().map(|each| (Reverse(merit(offered[each.at].name)), *each)).collect();
        ranked.select_nth_unstable_by_key(self.length, |(merit, _)| *merit);
        *passed = ranked[..self.length].iter().map(|(_, each)| *each).collect();
    }
}

/// The free share of cpu plus that of memory, in percent: what the scheduler prefers by default.
fn room((node, load): (&Node, &Load)) -> i64 {
    let free = |all: i64, used: i128| (100.0 - 100.0 * used as i64 as f32 / all.max(1) as f32) as i64;
    free(node.allocatable.milli_cpu, load.milli_cpu).saturating_add(free(node.allocatable.memory, load.memory))
}
