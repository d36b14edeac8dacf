//! Returns the units of pods that have ended, and ends the rest of freed units.

use std::sync::Arc;
use std::time::Duration;

use super::lead;
use crate::Name;
use crate::allocator::Allocator;
use crate::api::meta::ObjectRef;
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::State;
use crate::facts::Change;
use crate::ledger::LedgerError;

/// A Hold that need not rest is removed by whoever let it go. This is for when that fails.
const SECOND_LOOK: Duration = Duration::from_millis(250);

pub fn start(allocator: &Arc<Allocator>) {
    let (pods, resting) = (Queue::new("release"), Queue::new("rest"));
    let queues = (pods.clone(), resting.clone());
    allocator.store.subscribe(move |change, state| match change {
        Change::Pod(pod) => {
            if let Some(due) = state.tickets_due(&pod.uid) {
                queues.0.add_after(pod.clone(), due);
            }
        }
        Change::Reading(pool) | Change::Rules(pool) => {
            let resting = state.holds.of_pool(pool).filter(|(_, hold)| hold.spec.is_resting());
            resting.for_each(|(name, _)| queues.1.add(name.clone()));
        }
        Change::Resting(name) => queues.1.add_after(name.clone(), SECOND_LOOK),
        _ => {}
    });
    lead(allocator, "release", pods, pods_to_look_at, |this, pod| async move { this.ledger.settle_pod(&pod).await });
    lead(allocator, "rest", resting, resting_holds, end_rest);
}

fn pods_to_look_at(state: &State) -> Vec<ObjectRef> {
    let on_holds = state.holds.all().flat_map(|(_, hold)| hold.spec.users());
    let on_claims = state.claims.all().flat_map(|claim| &claim.status.pods);
    on_holds.chain(on_claims).filter(|pod| state.tickets_due(&pod.uid).is_some()).cloned().collect()
}

fn resting_holds(state: &State) -> Vec<Name> {
    state.holds.all().filter(|(_, hold)| hold.spec.is_resting()).map(|(name, _)| name.clone()).collect()
}

async fn end_rest(this: Arc<Allocator>, name: Name) -> Result<Next, LedgerError> {
    let Some(hold) = this.store.read(|state| state.holds.get(&name).cloned()) else { return Ok(Next::Done) };
    // The end of its reset brings it back here.
    let Some(free_at) = hold.spec.free_at.filter(|_| hold.spec.reset.is_none()) else { return Ok(Next::Done) };
    match crate::clock::until(free_at) {
        Some(left) if !left.is_zero() => return Ok(Next::After(left)),
        // The next reading brings it back here, and so does that one going stale.
        _ if this.store.read(|state| state.awaits_reading(&hold.spec).is_some()) => {}
        _ => this.ledger.end_rest(&name, &hold).await?,
    }
    Ok(Next::Done)
}
