//! Carries the line's plans out, through the ledger and the evictor: the binds, and the background
//! work, in which each controller turns changes into keys and reconciles them.

mod allowance;
mod assign;
mod binds;
mod bookings;
mod budgets;
mod claims;
mod gate;
mod last_waves;
mod loans;
mod metrics;
mod new_nodes;
mod offers;
mod outside;
mod preempt;
mod reach;
mod release;
mod restores;
mod secrets;
mod series;
mod spent;
mod status;
mod teams;
mod uncounted;
mod victims;
mod wake;
mod workloads;

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use self::metrics::PoolMetrics;
use crate::Name;
use crate::cluster::lease::Elector;
use crate::cluster::queue::{Behind, Next, Queue};
use crate::dispatch::{Gatekeeper, State};
use crate::eviction::Evictor;
use crate::facts::time_limits::TimeLimit;
use crate::hash::HashMap;
use crate::ledger::{Ledger, LedgerError};
use crate::runtime::{Context, Store};

const WORKERS: usize = 16;
/// In one plan. The next starts more as these are served.
const MOST_STARTS: usize = 256;

pub struct Allocator {
    pub store: Store,
    pub context: Context,
    pub ledger: Ledger,
    metrics: PoolMetrics,
    gatekeeper: Gatekeeper,
    gate_rights: gate::Rights,
    /// By pool: each booking must see the one before it.
    booking: dashmap::DashMap<Name, Arc<tokio::sync::Mutex<()>>>,
    /// The UIDs of the bookings whose owners have been told that they are late.
    late_bookings: parking_lot::Mutex<crate::hash::HashSet<Name>>,
    /// By UID: the limit of whose end each Claim has been warned.
    warned_claims: parking_lot::Mutex<HashMap<Name, TimeLimit>>,
}

impl Allocator {
    /// Starts the watches and the controllers, on a state that has only its settings.
    pub fn start(context: &Context, mut state: State) -> Arc<Self> {
        state.dispatch.most_starts = Some(MOST_STARTS);
        let (gatekeeper, store) = (state.gatekeeper(), Store::new(state));
        let ledger = Ledger::new(context, &store);
        let metrics = PoolMetrics::start(context, &store, [ledger.allocations.clone(), ledger.releases.clone()]);
        let this = Arc::new(Self {
            store,
            context: context.clone(),
            ledger,
            metrics,
            gatekeeper,
            gate_rights: Default::default(),
            booking: Default::default(),
            late_bookings: Default::default(),
            warned_claims: Default::default(),
        });
        release::start(&this);
        restores::start(&this);
        let claims = claims::start(&this);
        bookings::start(&this, claims.clone());
        status::start(&this, claims);
        series::start(&this);
        secrets::start(&this);
        teams::start(&this);
        wake::start(&this);
        gate::start(&this);
        assign::start(&this);
        last_waves::start(&this);
        workloads::start(&this);
        outside::start(&this);
        uncounted::start(&this);
        context.tasks.spawn("new-nodes", new_nodes::wake_pods(this.clone()));
        this.store.follow(context);
        this
    }

    /// Stands for the Lease whenever this replica could do the background work, for ever.
    pub async fn campaign(&self, elector: &Elector) {
        self.store.synced().await;
        elector.run(|| self.context.health.fitness(&["pods", "holds", "claims"])).await;
    }

    /// Ends and clears the Claims of `berth borrow`.
    pub fn start_loans(self: &Arc<Self>, evictor: Evictor) {
        loans::start(self, evictor);
    }

    /// Lets waiters evict holders of lower priority, in the pools that allow it.
    pub fn start_preemption(self: &Arc<Self>, evictor: Evictor) {
        preempt::start(self, evictor);
    }
}

/// Runs a queue on the leader, once the state is synced. `all_keys` fills it at each take-over.
fn lead<K, F>(
    allocator: &Arc<Allocator>,
    name: &'static str,
    queue: Queue<K>,
    all_keys: fn(&State) -> Vec<K>,
    reconcile: impl Fn(Arc<Allocator>, K) -> F + Send + Sync + 'static,
) where
    K: Clone + Eq + Hash + Debug + Send + Sync + 'static,
    F: Future<Output = Result<Next, LedgerError>> + Send,
{
    let this = allocator.clone();
    allocator.context.tasks.spawn(name, async move {
        this.store.synced().await;
        let requeue_all = || this.store.read(all_keys).into_iter().for_each(|key| queue.add(key));
        let reconcile = |key| {
            let work = reconcile(this.clone(), key);
            async move {
                match work.await {
                    Ok(next) => Ok(next),
                    Err(LedgerError::Outdated(cause)) => Err(Behind(cause).into()),
                    Err(LedgerError::Api(error)) => Err(error.into()),
                    Err(refused) => Err(refused.into()),
                }
            }
        };
        queue.run_as_leader(&this.context.leadership, requeue_all, WORKERS, reconcile).await;
    });
}
