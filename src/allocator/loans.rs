//! Ends the loans that nobody else would: those whose `berth borrow` died in line, and those under a
//! `NoExecute` taint. It also clears away the ones that have ended.
//!
//! Other Claims are left alone, since whatever applied one would make it again if it were deleted.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::{Allocator, lead};
use crate::Name;
use crate::api::claim::{ClaimStatus, EXPIRED};
use crate::api::loan::{ENDED_KEPT_FOR, LONGEST_SILENCE, TIME_TO_STOP};
use crate::api::meta::ObjectRef;
use crate::api::{CLAIMS, Claim};
use crate::clock::{now, until};
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::State;
use crate::eviction::{Evictor, loan_eviction};
use crate::facts::{Change, Facts};
use crate::hash::HashMap;
use crate::ledger::LedgerError;

/// Most loans are gone long before their deadlines, and should not be remembered until then.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(1);
const WATCHES: &[&str] = &["pools", "pooltaints", "holds", "claims"];

struct Loans {
    allocator: Arc<Allocator>,
    evictor: Evictor,
    /// By UID: each waiting borrower's last sign of life, and when it was first seen. No other machine's clock counts.
    heard: Mutex<HashMap<Name, (Name, Instant)>>,
}

pub fn start(allocator: &Arc<Allocator>, evictor: Evictor) {
    let queue = Queue::new("loans");
    let this = Arc::new(Loans { allocator: allocator.clone(), evictor, heard: Mutex::default() });
    let (changed, listener) = (queue.clone(), Arc::downgrade(&this));
    allocator.store.subscribe(move |change, facts| match change {
        Change::Claim(object) => {
            let claim = facts.claims.find(object);
            if let Some(this) = listener.upgrade() {
                this.silence_of(object, claim.and_then(|claim| claim.sign_of_life()));
            }
            claim.filter(|claim| claim.is_loan()).inspect(|_| changed.add(object.clone()));
        }
        Change::Taints(pool) => {
            let holders = facts.holds.of_pool(pool).filter_map(|(_, hold)| facts.claims.find(hold.spec.claim()?));
            holders.filter(|claim| claim.is_loan()).for_each(|claim| changed.add(claim.metadata.to_ref()));
        }
        _ => {}
    });
    // A new term may follow an outage, in which no borrower could be heard.
    let (leadership, listener) = (allocator.context.leadership.clone(), this.clone());
    let start_afresh = async move { leadership.on_each_term(|| listener.heard.lock().clear()).await };
    allocator.context.tasks.spawn("signs of life", start_afresh);
    let all = |state: &State| state.claims.all().filter(|it| it.is_loan()).map(|it| it.metadata.to_ref()).collect();
    lead(allocator, "loans", queue, all, move |_, object| this.clone().reconcile(object));
}

impl Loans {
    async fn reconcile(self: Arc<Self>, object: ObjectRef) -> Result<Next, LedgerError> {
        let Allocator { store, context, .. } = self.allocator.as_ref();
        let found = store.read(|state| state.claims.find(&object).filter(|claim| !claim.is_deleted()).cloned());
        let Some(claim) = found else { return Ok(Next::Done) };
        if !context.health.are_current(WATCHES) {
            self.heard.lock().remove(&object.uid);
            return Ok(Next::After(POLL));
        }
        let wait = if claim.is_expired() {
            self.clear(&claim).await?
        } else {
            [self.end_if_deserted(&claim).await?, self.end_if_tainted(&object).await?].into_iter().flatten().min()
        };
        Ok(wait.map_or(Next::Done, |wait| Next::After(wait.min(LONGEST_WAIT))))
    }

    /// How long this has been its latest sign of life.
    fn silence_of(&self, claim: &ObjectRef, sign: Option<&Name>) -> Option<Duration> {
        let mut heard = self.heard.lock();
        let known = heard.remove(&claim.uid).filter(|(known, _)| Some(known) == sign);
        let (sign, since) = known.unwrap_or((sign?.clone(), Instant::now()));
        heard.insert(claim.uid.clone(), (sign, since));
        Some(since.elapsed())
    }

    /// This and the next two return the time until they have something to do.
    async fn end_if_deserted(&self, claim: &Claim) -> Result<Option<Duration>, LedgerError> {
        let object = claim.metadata.to_ref();
        let Some(silence) = self.silence_of(&object, claim.sign_of_life()) else { return Ok(None) };
        if silence < LONGEST_SILENCE {
            return Ok(Some(LONGEST_SILENCE - silence));
        }
        match self.delete(claim).await {
            // What keeps Berth from the API server may have kept the borrower from it too.
            Err(LedgerError::Api(error)) if error.is_transient() => {
                self.heard.lock().remove(&object.uid);
                Err(error.into())
            }
            deleted => {
                deleted?;
                let seconds = LONGEST_SILENCE.as_secs();
                let message = format!("Deleted, since `berth borrow` has given no sign of life for {seconds} s");
                self.allocator.context.events.warning(CLAIMS, &object, "Deserted", message);
                Ok(None)
            }
        }
    }

    async fn end_if_tainted(&self, object: &ObjectRef) -> Result<Option<Duration>, LedgerError> {
        let Allocator { store, context, ledger, .. } = self.allocator.as_ref();
        let verdict = || store.read(|state| taint_verdict(state, object, now()));
        let pool = match verdict() {
            Verdict::Wait(wait) => return Ok(wait),
            Verdict::End(..) if self.evictor.is_dry_run() => return Ok(None),
            Verdict::End(claim, _) => claim.spec.pool.clone(),
        };
        // The taint may be lifted while it waits for its turn.
        let still_due = async { matches!(verdict(), Verdict::End(..)).then_some(()) };
        let Some(()) = self.evictor.in_turn(&pool, still_due).await else { return Ok(Some(POLL)) };
        let _lock = ledger.lock_claim(object).await;
        let Verdict::End(claim, cause) = verdict() else { return Ok(Some(POLL)) };
        let end = if claim.runs_a_command() { now() + TIME_TO_STOP } else { now() };
        let expires_at = claim.status.expires_at.into_iter().chain(Timestamp::from_second(end.as_second()).ok()).min();
        let status = ClaimStatus { expires_at, ..claim.status.clone() };
        ledger.write_claim_status(&claim, claim.described(status, Some((EXPIRED, cause.clone())))).await?;
        context.events.warning(CLAIMS, object, EXPIRED, format!("The loan has ended, since {cause}"));
        Ok(None)
    }

    async fn clear(&self, claim: &Claim) -> Result<Option<Duration>, LedgerError> {
        match clearing_time(claim).map(until) {
            Some(None) => self.delete(claim).await.map(|()| None),
            wait => Ok(wait.flatten()),
        }
    }

    /// Only as it was seen, so that a sign of life that has just come saves it.
    async fn delete(&self, Claim { metadata, .. }: &Claim) -> Result<(), LedgerError> {
        let options = json!({"preconditions": {"uid": metadata.uid, "resourceVersion": metadata.resource_version}});
        match self.allocator.context.client.delete_with(CLAIMS.one(&metadata.namespace, &metadata.name), &options).await
        {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// For one that has expired. `None` while it has units.
fn clearing_time(claim: &Claim) -> Option<Timestamp> {
    let end = claim.status.expires_at.or(claim.metadata.creation_timestamp).filter(|_| !claim.is_allocated())?;
    end.checked_add(ENDED_KEPT_FOR).ok()
}

enum Verdict {
    Wait(Option<Duration>),
    /// With the cause.
    End(Arc<Claim>, String),
}

fn taint_verdict(facts: &Facts, object: &ObjectRef, now: Timestamp) -> Verdict {
    let Some(claim) = facts.claims.find(object) else { return Verdict::Wait(None) };
    let Some(eviction) = loan_eviction(facts, claim) else { return Verdict::Wait(None) };
    // Its pods are evicted by the taint, with its safeguards. The Claim's end would pass over those.
    let has_pods = claim.status.pods.iter().filter_map(|pod| facts.pods.get(&pod.uid)).any(|pod| !pod.terminating);
    match Duration::try_from(eviction.due.duration_since(now)) {
        Ok(left) if !left.is_zero() => Verdict::Wait(Some(left)),
        _ if has_pods => Verdict::Wait(Some(POLL)),
        _ => Verdict::End(claim.clone(), eviction.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::report::scene::{NOW, Scene, reference};

    /// The cause of its end, or else the seconds until the next look.
    fn verdict(effect: &str, spec: Value, pods: &[&str]) -> Result<String, Option<u64>> {
        let mut scene = Scene::default();
        scene.pool("rigs", json!({"capacity": 2})).held_claim("a/mine", "rigs", "1", pods);
        for pod in pods {
            scene.pod(
                pod,
                "rigs",
                0,
                json!({"metadata": {"annotations": {"berth.dev/claims": "mine"}}, "spec": {"nodeName": "n1"}}),
            );
        }
        let object: ObjectRef = serde_json::from_value(reference("a/mine")).unwrap();
        let mut claim = Claim::clone(scene.state.claims.find(&object).unwrap());
        (claim.spec, claim.metadata.resource_version.0) = (serde_json::from_value(spec).unwrap(), u64::MAX);
        scene.state.edit().apply_claim(claim, Instant::now());
        let spec = json!({"pool": "rigs", "taint": {"key": "broken", "effect": effect, "device": "1"}});
        let taint = json!({"metadata": {"name": "t", "creationTimestamp": NOW}, "spec": spec});
        scene.state.edit().apply_pool_taint(serde_json::from_value(taint).unwrap());
        match taint_verdict(&scene.state, &object, NOW) {
            Verdict::End(_, cause) => Ok(cause),
            Verdict::Wait(wait) => Err(wait.map(|wait| wait.as_secs())),
        }
    }

    #[test]
    fn a_taint_ends_a_loan_when_it_would_a_pod_and_after_its_pods() {
        let loan = |tolerations| json!({"pool": "rigs", "allocationMode": "Immediate", "borrower": "ada", "tolerations": tolerations});
        let cause = "device 1 of pool rigs has the taint broken:NoExecute";
        assert_eq!(verdict("NoExecute", loan(json!([])), &[]), Ok(cause.into()));
        assert_eq!(verdict("NoExecute", loan(json!([])), &["a/pod"]), Err(Some(1)));
        assert_eq!(verdict("NoExecute", loan(json!([{"key": "broken", "tolerationSeconds": 90}])), &[]), Err(Some(90)));
        assert_eq!(verdict("NoExecute", loan(json!([{"key": "broken"}])), &[]), Err(None));
        assert_eq!(verdict("NoSchedule", loan(json!([])), &[]), Err(None));
        assert_eq!(verdict("NoExecute", json!({"pool": "rigs", "allocationMode": "Immediate"}), &[]), Err(None));
    }
}
