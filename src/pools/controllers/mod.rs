//! The background work. Each controller turns the state's changes into keys, and reconciles them.

mod budgets;
mod claims;
mod new_nodes;
mod offers;
pub mod preempt;
mod release;
mod status;
mod uncounted;
mod victims;
mod wake;

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use super::Allocator;
use super::protocol::Setback;
use super::state::State;
use crate::cluster::queue::{Behind, Next, Queue};

const WORKERS: usize = 16;

pub fn start(allocator: &Arc<Allocator>) {
    release::start(allocator);
    status::start(allocator, claims::start(allocator));
    wake::start(allocator);
    uncounted::start(allocator);
    allocator.context.tasks.spawn("new-nodes", new_nodes::wake_pods(allocator.clone()));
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
    F: Future<Output = Result<Next, Setback>> + Send,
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
                    Err(Setback::Outdated(cause)) => Err(Behind(cause).into()),
                    Err(Setback::Api(error)) => Err(error.into()),
                    Err(refused) => Err(refused.into()),
                }
            }
        };
        queue.run_as_leader(&this.context.leadership, requeue_all, WORKERS, reconcile).await;
    });
}
