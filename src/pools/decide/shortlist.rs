//! Cuts a long list of passing nodes down to the best few, since the scheduler's scoring of
//! hundreds of nodes costs more than everything that Berth does for a pod.

use crate::cluster::pod::Pod;
use crate::fit::node::{Load, Node};
use crate::pools::decide::filter::Offered;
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

impl State {
    /// Keeps the `length` best of `passed`, which indexes `offered`. A length of 0 keeps all.
    pub fn shortlist(&self, pod: &Pod, shape: &Shape, offered: &[Offered], passed: &mut Vec<usize>, length: usize) {
        if length == 0 || passed.len() <= length.max(WORTH_CUTTING) || is_choosy(pod) {
            return;
        }
        let pools: Vec<&PoolEntry> = self.pools_of(shape).iter().filter_map(|name| self.pools.get(name)).collect();
        let shuffle = fastrand::u32(..);
        let merit = |at: usize| {
            let name = offered[at].name;
            let site = self.nodes.get(name).and_then(|entry| Some((entry.node.as_ref()?, &entry.load)));
            let shares =
                pools.iter().filter(|pool| pool.is_per_host() && !pool.ledger.shared_on(name).is_empty()).count();
            let welcome = site.is_some_and(|(node, _)| shape.constraints.is_welcome(node));
            let liking: i64 = pools.iter().map(|pool| pool.liking(name)).sum();
            // Equals take turns, so that pods in quick succession are not all shown the same few.
            (shares, welcome, liking, site.map_or(0, room), (at as u32 ^ shuffle).wrapping_mul(0x9E37_79B1), at)
        };
        let mut ranked: Vec<_> = passed.iter().map(|at| merit(*at)).collect();
        ranked.select_nth_unstable_by(length, |a, b| b.cmp(a));
        *passed = ranked[..length].iter().map(|merit| merit.5).collect();
    }
}

/// The free share of cpu plus that of memory, in percent: what the scheduler prefers by default.
fn room((node, load): (&Node, &Load)) -> i64 {
    let free = |all: i64, used: i128| (100.0 - 100.0 * used as i64 as f32 / all.max(1) as f32) as i64;
    free(node.allocatable.milli_cpu, load.milli_cpu).saturating_add(free(node.allocatable.memory, load.memory))
}
