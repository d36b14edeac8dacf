//! Pools, Claims and Holds: who gets which unit, and why the count is exact.
//!
//! - `state`: the cache, fed by the watches in `store`.
//! - `decide`: plain functions over it.
//! - `protocol`: the writes that take and return units.
//! - `controllers`: the background work that carries decisions out.

mod controllers;
pub mod decide;
mod metrics;
pub mod protocol;
#[cfg(test)]
pub mod simulation;
pub mod state;
pub mod stock;
pub mod store;

use std::sync::Arc;

use self::metrics::PoolMetrics;
use self::protocol::audit::PoolReads;
use self::protocol::gates::Gates;
use self::state::State;
use self::store::Store;
use crate::cluster::lease::Elector;
use crate::fit::verdict::Ignored;
use crate::server::Context;

pub struct Allocator {
    pub store: Store,
    pub context: Context,
    gates: Gates,
    pool_reads: PoolReads,
    metrics: PoolMetrics,
}

impl Allocator {
    /// Starts the watches and the controllers. `fit` is `None` to leave resource fit to kube-scheduler.
    pub fn start(context: &Context, fit: Option<Ignored>) -> Arc<Self> {
        let store = Store::new(State::new(fit));
        let metrics = PoolMetrics::start(context, &store);
        let (gates, pool_reads) = Default::default();
        let allocator = Arc::new(Self { store, context: context.clone(), gates, pool_reads, metrics });
        controllers::start(&allocator);
        allocator.store.follow(context);
        allocator
    }

    /// Stands for the Lease whenever this replica could do the background work, for ever.
    pub async fn campaign(&self, elector: &Elector) {
        self.store.synced().await;
        elector.run(|| self.context.health.fitness(&["pods", "holds", "claims"])).await;
    }

    /// Lets waiters evict holders of lower priority, in the pools that allow it.
    pub fn start_preemption(self: &Arc<Self>, evictor: crate::eviction::Evictor) {
        controllers::preempt::start(self, evictor);
    }
}
