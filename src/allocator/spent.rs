//! Notes on a preemptor that it has had its victims, so that no later leader evicts again for a seat that lingers.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use super::Allocator;
use crate::Name;
use crate::api::claim::ClaimStatus;
use crate::api::keys::HAS_EVICTED;
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::dispatch::State;
use crate::hash::HashSet;
use crate::ledger::LedgerError;

/// Of these requests, the pod or Claim of each that lacks the note.
pub fn unnoted(state: &State, requests: &HashSet<Name>) -> Vec<ObjectRef> {
    (requests.iter().filter_map(|id| state.dispatch.line.get(id)))
        .filter(|request| {
            request.pools.iter().any(|pool| state.has_licence_server(pool)) && !request.has_evicted(state)
        })
        .filter_map(|request| request.members.iter().find_map(|member| state.dispatch.get(&member.uid)))
        .map(|waiter| waiter.object().clone())
        .collect()
}

pub async fn note(this: &Allocator, object: &ObjectRef) -> Result<(), LedgerError> {
    if this.store.read(|state| state.pods.get(&object.uid).is_none()) {
        let _lock = this.ledger.lock_claim(object).await;
        let claim = this.store.read(|state| state.claims.find(object).filter(|claim| claim.is_pending()).cloned());
        let Some(claim) = claim else { return Ok(()) };
        let status = ClaimStatus { has_evicted: true, ..claim.status.clone() };
        return this.ledger.write_claim_status(&claim, status).await.map(drop);
    }
    let message = "holders were evicted for it, and no more will be if the licence server does not give it their seats";
    let condition = json!({"type": HAS_EVICTED, "status": "True", "reason": "VictimsGone", "message": message, "lastTransitionTime": Time(crate::clock::now())});
    let patch = json!({"metadata": {"uid": object.uid}, "status": {"conditions": [condition]}});
    match this.context.client.merge_lists(PODS.one(&object.namespace, &object.name).join("status"), &patch).await {
        Err(error) if !error.is_not_found() => Err(error.into()),
        _ => Ok(()),
    }
}
