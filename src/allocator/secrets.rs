//! Gives each holder of a pool with `secrets` its copy, once it has its units.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Allocator, lead};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::api::{CLAIMS, Claim};
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::State;
use crate::facts::asker::Asker;
use crate::facts::{Change, Facts};
use crate::hash::HashMap;
use crate::ledger::LedgerError;
use crate::ledger::locks::Lock;

/// How far it has got with each holder, by UID.
type Outcomes = Mutex<HashMap<Name, Outcome>>;

#[derive(PartialEq)]
enum Outcome {
    /// With the number of its Holds, which falls as a step ends.
    Given(usize),
    Refused(String),
}

pub fn start(allocator: &Arc<Allocator>) {
    let (queue, outcomes) = (Queue::new("secrets"), Arc::new(Outcomes::default()));
    let (changed, known) = (queue.clone(), outcomes.clone());
    allocator.store.subscribe(move |change, state| {
        let (Change::Pod(holder) | Change::Claim(holder)) = change else { return };
        match is_due(state, holder) {
            true => changed.add(holder.clone()),
            false => drop(known.lock().remove(&holder.uid)),
        }
    });
    let all = |state: &State| {
        // A pod that runs has mounted its copies.
        let pods = state.pods.askers().filter(|pod| pod.running_since.is_none()).map(|pod| pod.object.clone());
        let holders = pods.chain(state.claims.all().map(|claim| claim.metadata.to_ref()));
        holders.filter(|holder| is_due(state, holder)).collect()
    };
    lead(allocator, "secrets", queue, all, move |this, holder| reconcile(this, outcomes.clone(), holder));
}

fn is_due(facts: &Facts, holder: &ObjectRef) -> bool {
    let of_pod = |pod: &Asker| {
        let alternatives = pod.shape.alternatives.iter().flatten().map(|(pool, _)| pool.clone());
        let mut pools = facts.pools_of(&pod.shape).into_iter().chain(alternatives).chain(pod.shape.given_back.clone());
        pod.is_served() && !pod.terminating && pools.any(|pool| facts.has_secrets(&pool))
    };
    facts.pods.get(&holder.uid).is_some_and(of_pod) || loan(facts, holder).is_some()
}

fn loan<'a>(facts: &'a Facts, holder: &ObjectRef) -> Option<&'a Arc<Claim>> {
    let live =
        facts.claims.find(holder).filter(|claim| claim.is_allocated() && !claim.is_deleted() && !claim.is_expired());
    live.filter(|claim| claim.is_loan() && facts.has_secrets(&claim.spec.pool))
}

/// Each is made under the lock that its withdrawal takes, so none comes after that.
async fn reconcile(this: Arc<Allocator>, outcomes: Arc<Outcomes>, holder: ObjectRef) -> Result<Next, LedgerError> {
    let is_a_pod = this.store.read(|state| state.pods.get(&holder.uid).is_some());
    let _lock = match is_a_pod {
        true => this.ledger.locks.take(vec![Lock::Pod { uid: holder.uid.clone() }]).await,
        false => this.ledger.lock_claim(&holder).await,
    };
    let found = this.store.read(|state| {
        let given = Outcome::Given(state.holds.of_user(&holder.uid).count());
        is_due(state, &holder).then(|| (given, loan(state, &holder).cloned()))
    });
    let Some((given, loan)) = found.filter(|(given, _)| outcomes.lock().get(&holder.uid) != Some(given)) else {
        return Ok(Next::Done);
    };
    let made = match &loan {
        Some(claim) => this.ledger.give_loan_its_secret(claim).await,
        None => this.ledger.give_pod_its_secrets(&holder).await,
    };
    let outcome = match &made {
        Ok(()) => given,
        Err(LedgerError::Refused(cause)) => Outcome::Refused(cause.clone()),
        Err(_) => return made.map(|()| Next::Done),
    };
    if let Outcome::Refused(cause) = &outcome
        && outcomes.lock().get(&holder.uid) != Some(&outcome)
    {
        let message = format!("It cannot be given its devices' Secret yet: {cause}");
        this.context.events.warning(if is_a_pod { PODS } else { CLAIMS }, &holder, "NoSecret", message);
    }
    this.store.read(|state| is_due(state, &holder).then(|| outcomes.lock().insert(holder.uid.clone(), outcome)));
    made.map(|()| Next::Done)
}
