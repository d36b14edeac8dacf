//! Allocates Immediate Claims, releases finished ones, and keeps each status current.

use std::sync::Arc;

use tracing::warn;

use super::lead;
use crate::allocator::Allocator;
use crate::api::Claim;
use crate::api::claim::ClaimStatus;
use crate::api::meta::ObjectRef;
use crate::cluster::queue::{Next, Queue};
use crate::facts::Change;
use crate::ledger::LedgerError;
use crate::ledger::clear::Patience;
use crate::model::shape::Shape;
use crate::plan::State;
use crate::plan::assess::Assessment;
use crate::plan::line::Signal;

pub fn start(allocator: &Arc<Allocator>) -> Queue<ObjectRef> {
    let queue = Queue::new("claims");
    let changed = queue.clone();
    allocator.store.subscribe(move |change, _| {
        if let Change::Claim(claim) = change {
            changed.add(claim.clone());
        }
    });
    let called = queue.clone();
    allocator.store.subscribe_to_line(move |signal, _| {
        if let Signal::Allocate(claim) = signal {
            called.add(claim.clone());
        }
    });
    lead(allocator, "claim-controller", queue.clone(), all_claims, reconcile);
    queue
}

/// Those that exist, and those that live on only in a Hold.
fn all_claims(state: &State) -> Vec<ObjectRef> {
    let holders = state.holds.all().filter_map(|(_, hold)| hold.spec.claim().cloned());
    state.claims.all().map(|claim| claim.metadata.to_ref()).chain(holders).collect()
}

async fn reconcile(this: Arc<Allocator>, object: ObjectRef) -> Result<Next, LedgerError> {
    let _lock = this.ledger.lock_claim(&object).await;
    let mut next = this.ledger.clear_claim(&object, Patience::Grace).await?;
    let has_turn = this.store.read(|state| state.line.has_turn(&object.uid));
    if has_turn && let Err(error) = this.allocate_claim(&object).await {
        if !matches!(error, LedgerError::Refused(_)) {
            warn!(claim = %object, "not allocated: {error}");
        }
        // Its turn may outlast this, and then nothing else would bring it back.
        next = Next::After(std::time::Duration::from_secs(1));
    }
    let update = this.store.read(|state| {
        let claim = state.claims.find(&object)?;
        outdated_status(state, claim).map(|status| (claim.clone(), status))
    });
    if let Some((claim, status)) = update {
        this.ledger.write_claim_status(&claim, status).await?;
    }
    Ok(next)
}

/// The status that the Claim should have, if it has another.
pub fn outdated_status(state: &State, claim: &Claim) -> Option<ClaimStatus> {
    let mut status = claim.status.clone();
    let pool = state.pools.get(&claim.spec.pool);
    let mut waits = None;
    if claim.is_deleted() && !claim.is_allocated() {
        return None;
    } else if claim.is_allocated() {
        if let Some(pool) = pool.filter(|_| status.node_name.is_empty()) {
            status.node_selector = Some(pool.spec.node_selector.clone());
        }
    } else if state.holds.gained_at(&claim.metadata.uid).is_some() {
        // A commit is in flight, and this write would fail it.
        return None;
    } else if pool.is_none() || claim.is_immediate() {
        let shape = Shape::of_claim(&claim.metadata.namespace, &claim.metadata.name);
        waits = state.node_for_claim(&shape, &claim.metadata.uid).err().map(|reason| ("Waiting", reason));
        let failure = state.line.get(&claim.metadata.uid).and_then(|waiter| waiter.failure.as_ref());
        waits = waits.or(failure.map(|failure| ("Failed", format!("will be tried again: {}", failure.cause))));
    } else if let Some((rank, first)) = state.line.wanting(&claim.key()).next() {
        let promised = state.line.promised.seen_by(&first.promises);
        if first.turn().is_some() || state.line.is_underway(&rank.object.uid) || promised.claim(&claim.key()) {
            // A commit is about to start.
            return None;
        }
        let cause = Assessment::new(state, &first.shape, first.who, &rank.object.uid, promised).holdup(&first.shape);
        waits = cause.map(|cause| ("Waiting", cause));
    }
    Some(claim.described(status, waits)).filter(|status| *status != claim.status)
}
