//! Takes the units of a pod or an Immediate Claim, trying again while that is likely to help.

use std::time::Duration;

use futures::TryFutureExt;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::Allocator;
use crate::Name;
use crate::api::hold::StartCause;
use crate::api::meta::ObjectRef;
use crate::api::path::PODS;
use crate::backoff::Backoff;
use crate::dispatch::Outcome;
use crate::dispatch::State;
use crate::dispatch::tickets::Reservation;
use crate::facts::asker::Asker;
use crate::ledger::LedgerError;
use crate::ledger::clear::Patience;
use crate::ledger::locks::Lock;

/// No new try starts after this long. The line then decides when to start afresh.
const WINDOW: Duration = Duration::from_secs(4);
const PAUSE: Backoff = Backoff { first: Duration::from_millis(1), longest: Duration::from_millis(500) };
/// Each try writes every ticket again, so an asker that has used up a window before gets no second one.
const TRIES_AFTER_A_FAILURE: u32 = 3;
/// Between those few, so that a watch has time to catch up.
const LONGER_PAUSE: Backoff = Backoff { first: Duration::from_millis(250), ..PAUSE };

impl Allocator {
    /// Succeeds if the pod ends up on `node`, whether by this call or an earlier one.
    pub async fn bind(&self, pod: &ObjectRef, node: &Name) -> Result<(), LedgerError> {
        self.serve(pod, Some(node)).await
    }

    /// With no `node`, the pod gets its units before scheduling.
    pub(super) async fn serve(&self, pod: &ObjectRef, node: Option<&Name>) -> Result<(), LedgerError> {
        let _own = self.ledger.locks.take(vec![Lock::Pod { uid: pod.uid.clone() }]).await;
        let report = |bound: Option<_>| bound.iter().for_each(|(asker, given)| self.report(asker, node, given));
        let result = self.keep_trying(pod, |first| self.ledger.try_serve(pod, node, first).map_ok(report)).await;
        if let Err(error) = &result {
            info!(%pod, node = node.map(Name::as_str), "not bound: {error}");
            let mut backed_out = self.ledger.back_out(pod).await;
            if backed_out.as_ref().is_err_and(LedgerError::is_worth_retrying) {
                backed_out = self.ledger.back_out(pod).await;
            }
            if let Err(error) = backed_out {
                warn!(%pod, "its units stay taken until the leader can clear them: {error}");
            }
        }
        self.end_bind(pod, &result);
        self.metrics.binds.with_label_values(&[if result.is_ok() { "bound" } else { "failed" }]).inc();
        result
    }

    /// The caller has taken the Claim's lock.
    pub(super) async fn allocate_claim(&self, claim: &ObjectRef) -> Result<(), LedgerError> {
        let reserve = |state: &mut State| state.reserve_for_claim(claim, Instant::now());
        let result = self.keep_trying(claim, |_| self.ledger.commit(reserve, None).map_ok(drop)).await;
        if result.is_err() {
            self.ledger.clear_claim(claim, Patience::None).await.ok();
        }
        self.end_bind(claim, &result);
        result
    }

    fn end_bind(&self, asker: &ObjectRef, result: &Result<(), LedgerError>) {
        let outcome = match result {
            Ok(()) => Outcome::Served,
            Err(LedgerError::Refused(_)) => Outcome::Refused,
            Err(error) => Outcome::Failed(error.to_string()),
        };
        self.store.update(|state| state.end_bind(&asker.uid, outcome, Instant::now()));
    }

    /// `attempt` is told whether it is the first.
    async fn keep_trying<F: Future<Output = Result<(), LedgerError>>>(
        &self,
        asker: &ObjectRef,
        attempt: impl Fn(bool) -> F,
    ) -> Result<(), LedgerError> {
        let started = Instant::now();
        let failed_before = self.store.read(|state| {
            state
                .dispatch
                .get(&asker.uid)
                .and_then(|own| own.failure.as_ref())
                .is_some_and(|last| last.is_recent(started))
        });
        let (most, backoff) = if failed_before { (TRIES_AFTER_A_FAILURE, LONGER_PAUSE) } else { (u32::MAX, PAUSE) };
        let mut tries = 0;
        loop {
            match attempt(tries == 0).await {
                Err(error) if error.is_worth_retrying() && started.elapsed() < WINDOW && tries + 1 < most => {
                    debug!(%asker, "trying again: {error}");
                    // Random, so that two replicas that want the same unit fall out of step.
                    let longest = backoff.after(tries).as_millis() as u64;
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(0..longest))).await;
                    tries += 1;
                }
                outcome => return outcome,
            }
        }
    }

    fn report(&self, asker: &Asker, node: Option<&Name>, reservation: &Reservation) {
        let waited = crate::clock::now().duration_since(asker.created).as_secs_f64().max(0.0);
        let mut given = Vec::new();
        for (pool, devices) in &reservation.devices {
            self.metrics.wait.with_label_values(&[pool, &asker.object.namespace]).observe(waited);
            let claimed = reservation.claims.iter().map(|write| &write.seen.spec).filter(|claim| claim.pool == *pool);
            let count = claimed.fold(asker.shape.units_of(pool), |sum, claim| sum.saturating_add(claim.count));
            given.push(format!(
                "{} of pool {pool}",
                self.store.read(|state| state.describe_units(pool, devices, count))
            ));
        }
        let given = given.join(" and ");
        let (verb, place) =
            node.map_or(("assigned", "before scheduling".into()), |node| ("bound", format!("on {node}")));
        info!(pod = %asker.object, node = node.map(Name::as_str), units = given, cause = reservation.cause.words(), "{verb}");
        let is_usual = matches!(reservation.cause, StartCause::AtOnce | StartCause::InTurn);
        let cause = if is_usual { String::new() } else { format!(", {}", reservation.cause.words()) };
        let (events, message) = (&self.context.events, format!("Given {given} {place}{cause}"));
        match reservation.cause {
            _ if given.is_empty() => {}
            StartCause::Preemption => events.normal(PODS, &asker.object, "Allocated", message),
            _ => events.routine(PODS, &asker.object, "Allocated", message),
        }
    }
}
