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

/// The scheduler spreads these owners' pods over hosts and zones unless they say otherwise.
fn is_spread_by_default(pod: &Pod) -> bool {
    let is_spread = |kind: &str| matches!(kind, "ReplicaSet" | "StatefulSet" | "ReplicationController");
    pod.metadata.owner_references.iter().any(|owner| is_spread(&owner.kind))
}

/// How many of this many nodes kube-scheduler scores when it is left to its defaults.
fn usual_sample(nodes: usize) -> usize {
    let percent = 50usize.saturating_sub(nodes / 125).max(5);
    (nodes * percent / 100).max(WORTH_CUTTING + 1)
}

pub struct Shortlist<'a> {
    state: &'a State,
    shape: &'a Shape,
    pools: Vec<&'a PoolEntry>,
    offered: usize,
    /// How many of the passing nodes to keep, if not all.
    length: Option<usize>,
    /// How many passing nodes are enough to choose from, if not all.
    sample: Option<usize>,
}

impl<'a> Shortlist<'a> {
    /// A `length` of 0 keeps every node.
    pub fn new(state: &'a State, pod: &Pod, shape: &'a Shape, offered: usize, length: usize) -> Self {
        let pools: Vec<&PoolEntry> = state.pools_of(shape).iter().filter_map(|name| state.pools.get(name)).collect();
        let (length, sample) = if length == 0 || pod.has_preferences() || shape.asks_nothing() {
            (None, None)
        } else if is_spread_by_default(pod) {
            (None, Some(usual_sample(offered)))
        } else {
            (Some(length), Some(length.max(WORTH_CUTTING).saturating_add(1)))
        };
        // To pack or to share, only the very best node will do.
        let spreads = pools.iter().all(|pool| pool.spec.placement == Placement::Spread && !pool.is_per_host());
        Self { state, shape, pools, offered, length, sample: sample.filter(|_| spreads) }
    }

    /// The order in which to judge the offered nodes. A sample starts anywhere.
    pub fn order(&self) -> impl Iterator<Item = usize> + use<> {
        let samples = self.sample.is_some_and(|sample| sample <= self.offered);
        let start = if samples { fastrand::usize(..self.offered) } else { 0 };
        (start..self.offered).chain(0..start)
    }

    pub fn has_seen_enough(&self, passed: usize) -> bool {
        self.sample.is_some_and(|sample| passed >= sample)
    }

    pub fn cut(&self, offered: &[Offered], Filtered { passed, failed, .. }: &mut Filtered) {
        let Some(length) = self.length.filter(|length| passed.len() > WORTH_CUTTING.max(*length)) else { return };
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
        ranked.select_nth_unstable_by_key(length, |(merit, _)| *merit);
        *passed = ranked[..length].iter().map(|(_, each)| *each).collect();
    }
}

/// The free share of cpu plus that of memory, in percent: what the scheduler prefers by default.
fn room((node, load): (&Node, &Load)) -> i64 {
    let free = |all: i64, used: i128| (100.0 - 100.0 * used as i64 as f32 / all.max(1) as f32) as i64;
    free(node.allocatable.milli_cpu, load.milli_cpu).saturating_add(free(node.allocatable.memory, load.memory))
}
