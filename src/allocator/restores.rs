//! Keeps each Claim's end where a backup has it, and marks a Claim that comes back after its end.
//! After a reinstall, gives back the finalizers that the uninstall took.

use std::sync::Arc;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::json;

use super::{Allocator, lead};
use crate::api::claim::EXPIRED;
use crate::api::keys::{ENDS_AT, FINALIZER};
use crate::api::meta::ObjectRef;
use crate::api::{CLAIMS, Claim};
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::State;
use crate::facts::Change;
use crate::ledger::LedgerError;

/// Spares brief Claims the write, and keeps it from failing a command's that follows the change.
const DELAY: Duration = Duration::from_secs(1);

pub fn start(allocator: &Arc<Allocator>) {
    let queue = Queue::new("restores");
    let changed = queue.clone();
    allocator.store.subscribe(move |change, state| match change {
        Change::Claim(claim) if state.claims.find(claim).is_some_and(|claim| needs_a_write(claim)) => {
            changed.add_after(claim.clone(), DELAY)
        }
        _ => {}
    });
    lead(allocator, "restores", queue, those_behind, reconcile);
    // Only at a take-over, or it would undo an uninstall that is under way.
    lead(allocator, "finalizers", Queue::new("finalizers"), those_unprotected, protect);
}

fn is_unprotected(claim: &Claim) -> bool {
    claim.is_allocated() && !claim.is_deleted() && !claim.metadata.finalizers.iter().any(|each| each == FINALIZER)
}

fn those_unprotected(state: &State) -> Vec<ObjectRef> {
    state.claims.all().filter(|claim| is_unprotected(claim)).map(|claim| claim.metadata.to_ref()).collect()
}

async fn protect(this: Arc<Allocator>, object: ObjectRef) -> Result<Next, LedgerError> {
    let _lock = this.ledger.lock_claim(&object).await;
    if let Some(claim) =
        this.store.read(|state| state.claims.find(&object).filter(|claim| is_unprotected(claim)).cloned())
    {
        this.ledger.protect_claim(&claim).await?;
    }
    Ok(Next::Done)
}

fn needs_a_write(claim: &Claim) -> bool {
    claim.end_to_note(crate::clock::now()).is_some()
        || (claim.ended_before_it_was_made().is_some() && claim.status.conditions.is_empty())
}

fn those_behind(state: &State) -> Vec<ObjectRef> {
    state.claims.all().filter(|claim| needs_a_write(claim)).map(|claim| claim.metadata.to_ref()).collect()
}

async fn reconcile(this: Arc<Allocator>, object: ObjectRef) -> Result<Next, LedgerError> {
    let _lock = this.ledger.lock_claim(&object).await;
    let claim = this.store.read(|state| state.claims.find(&object).filter(|claim| needs_a_write(claim)).cloned());
    let Some(claim) = claim else { return Ok(Next::Done) };
    if let Some(end) = claim.ended_before_it_was_made() {
        let message =
            format!("its time was up at {end}, before it was restored or copied; it takes nothing, so delete it");
        let mut status = claim.described(claim.status.clone(), Some((EXPIRED, message)));
        status.expires_at = Some(end);
        this.ledger.write_claim_status(&claim, status).await?;
    } else if let Some(note) = claim.end_to_note(crate::clock::now()) {
        let patch =
            json!({"metadata": {"resourceVersion": claim.metadata.resource_version, "annotations": {ENDS_AT: note}}});
        match this.context.client.merge::<IgnoredAny>(CLAIMS.one(&object.namespace, &object.name), &patch).await {
            // After these two, the watch brings what has changed.
            Err(error) if !error.is_conflict() && !error.is_not_found() => return Err(error.into()),
            _ => drop(this.ledger.reread_claim(&object).await?),
        }
    }
    Ok(Next::Done)
}
