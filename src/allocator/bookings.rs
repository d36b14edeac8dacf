//! Looks again at a pool's bookings as its holders and bookings change, since one may have become certain or been broken.

use std::sync::Arc;
use std::time::Duration;

use super::{Allocator, claims, lead};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::State;
use crate::facts::Change;
use crate::ledger::LedgerError;

const COALESCE: Duration = Duration::from_millis(500);
/// Each is weighed against all the others, so a full calendar is looked at less often.
const LONGER_FOR_EACH: Duration = Duration::from_millis(40);
/// So many are weighed for one taking of the lock.
const BATCH: usize = 16;

pub fn start(allocator: &Arc<Allocator>, claims: Queue<ObjectRef>) {
    let queue = Queue::new("bookings");
    let changed = queue.clone();
    allocator.store.subscribe(move |change, state| {
        let (Change::Pool(pool) | Change::Rules(pool) | Change::Taints(pool) | Change::Bookings(pool)) = change else {
            return;
        };
        match (state.asked_bookings(pool).len() as u32, change) {
            (0, _) => {}
            (count, Change::Pool(_)) => changed.add_after(pool.clone(), COALESCE + LONGER_FOR_EACH * count),
            (count, _) => changed.add_after(pool.clone(), COALESCE + LONGER_FOR_EACH * count / 10),
        }
    });
    // A new leader looks at every Claim anyway.
    lead(allocator, "bookings", queue, |_: &State| Vec::new(), move |this, pool| review(this, pool, claims.clone()));
}

async fn review(this: Arc<Allocator>, pool: Name, queue: Queue<ObjectRef>) -> Result<Next, LedgerError> {
    let all = this.store.read(|state| Vec::from_iter(state.asked_bookings(&pool).cloned()));
    for batch in all.chunks(BATCH) {
        this.store.read(|state| {
            let outlook = state.outlook_for_bookings(&pool);
            let outdated = batch.iter().filter(|claim| claims::outdated_status(state, &outlook, claim).is_some());
            outdated.for_each(|claim| queue.add(claim.metadata.to_ref()));
        });
        tokio::task::yield_now().await;
    }
    Ok(Next::Done)
}
