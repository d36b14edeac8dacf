//! Every write to a Claim, and the allocation and release of its units.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::info;

use super::Ledger;
use super::LedgerError;
use super::clear::Patience;
use super::holds::Use;
use super::locks::{Lock, LockGuard};
use crate::api::claim::{ALLOCATED, BOOKED, ClaimStatus, EXPIRED};
use crate::api::condition::condition;
use crate::api::keys::{FINALIZER, fresh_value};
use crate::api::loan::YOUR_TURN;
use crate::api::meta::ObjectRef;
use crate::api::path::{PODS, Path};
use crate::api::undecodable::Understood;
use crate::api::{CLAIMS, Claim};
use crate::cluster::client::ApiError;
use crate::cluster::queue::Next;
use crate::dispatch::tickets::ClaimWrite;
use crate::facts::asker::Asker;
use crate::model::pod::Pod;
use crate::model::shape::Shape;
use crate::plan::assess::reason::units;

/// Those listed together must all be bound before another replica calls their binds abandoned.
const LARGEST_BATCH: usize = 64;

impl Claim {
    /// The status with its `Allocated` condition set. `waits` is the reason and message if it has no units.
    pub fn described(&self, mut status: ClaimStatus, waits: Option<(&str, String)>) -> ClaimStatus {
        let allocated = !status.devices.is_empty();
        let (reason, message) = match waits {
            Some((EXPIRED, message)) => (EXPIRED, message),
            _ if self.is_expired() => {
                (EXPIRED, self.status.conditions.first().map(|old| old.message.clone()).unwrap_or_default())
            }
            _ if allocated => (ALLOCATED, format!("holds {} of pool {}", units(self.spec.count), self.spec.pool)),
            Some(waits) => waits,
            None if self.is_immediate() => ("Waiting", "its units are being taken".into()),
            None => ("WaitingForFirstConsumer", "takes its units when its first pod is bound".into()),
        };
        let generation = self.metadata.generation;
        status.conditions.retain(|each| each.type_ == BOOKED && !allocated);
        status
            .conditions
            .insert(0, condition(&self.status.conditions, ALLOCATED, allocated, reason, message, generation));
        status.observed_generation = Some(generation);
        status
    }
}

impl Ledger {
    pub async fn lock_claim(&self, claim: &ObjectRef) -> LockGuard<'_> {
        self.locks.take(vec![Lock::Claim((claim.namespace.clone(), claim.name.clone()))]).await
    }

    /// Adds the finalizer, so that the Claim cannot vanish under its pods.
    pub async fn protect_claim(&self, seen: &Arc<Claim>) -> Result<Arc<Claim>, LedgerError> {
        if seen.metadata.finalizers.iter().any(|each| each == FINALIZER) {
            return Ok(seen.clone());
        }
        let finalizers: Vec<&str> =
            seen.metadata.finalizers.iter().map(|each| each.as_str()).chain([FINALIZER]).collect();
        self.patch_claim(seen, path_of(seen), "/metadata/finalizers", json!(finalizers)).await
    }

    pub(super) async fn commit_claim(&self, write: &ClaimWrite, pod: Option<&ObjectRef>) -> Result<(), LedgerError> {
        let ClaimWrite { seen, devices, node_name, node_selector, most_sharers } = write;
        let (key, mut pods) = (seen.key(), seen.status.pods.clone());
        if pod.is_some_and(|pod| self.joiners.is_listed(&key, pod) && pods.contains(pod)) {
            return Ok(());
        }
        pods.extend(pod.filter(|pod| !seen.status.pods.contains(pod)).cloned());
        let mut joiners = if seen.is_allocated() { self.joiners.unlisted(&key) } else { Vec::new() };
        joiners.retain(|(joiner, _)| !pods.contains(joiner));
        joiners.truncate(most_sharers.saturating_sub(pods.len()).min(LARGEST_BATCH));
        pods.extend(joiners.iter().map(|(joiner, _)| joiner.clone()));
        let parameters = self.parameters_for_claim(seen).await?;
        let status = ClaimStatus {
            parameters,
            devices: devices.clone(),
            node_name: node_name.clone(),
            node_selector: node_name.is_empty().then(|| node_selector.clone()),
            pods,
            former_users: seen.status.former_users.or((!seen.is_allocated()).then_some(0)),
            expires_at: seen.status.expires_at,
            recalled_at: seen.status.recalled_at,
            booked_devices: if seen.status.booked_devices.is_empty() { Vec::new() } else { devices.clone() },
            outside: self.store.read(|state| state.outside_on_commit(seen)),
            ..ClaimStatus::default()
        };
        self.write_claim_status(seen, seen.described(status, None)).await?;
        self.joiners.mark_listed(&key, &joiners);
        if !seen.is_allocated() {
            let given = self.store.read(|state| state.describe_units(&seen.spec.pool, devices, seen.spec.count));
            let message = format!("Given {given} of pool {}", seen.spec.pool);
            let (events, object) = (&self.context.events, seen.metadata.to_ref());
            // Whoever waited may have looked away.
            let has_waited = seen.status.place.is_some() || seen.spec.not_before.is_some();
            match seen.is_loan() && has_waited {
                true => events.normal(CLAIMS, &object, YOUR_TURN, format!("Its turn has come. {message}")),
                false => events.routine(CLAIMS, &object, ALLOCATED, message),
            }
        }
        Ok(())
    }

    pub(super) async fn leave_claim(&self, seen: &Claim, pod: &ObjectRef, used: Use) -> Result<(), LedgerError> {
        let mut status = ClaimStatus { former_users: used.tally(seen.status.former_users), ..seen.status.clone() };
        status.pods.retain(|each| each.uid != pod.uid);
        if used == Use::Maybe && self.store.read(|state| state.has_licence_server(&seen.spec.pool)) {
            status.outside.get_or_insert_default().left_at = Some(crate::clock::now());
        }
        self.write_claim_status(seen, status).await.map(drop)
    }

    /// Whether pods still run on a Claim that is gone, because someone removed its finalizer.
    async fn has_orphans(&self, claim: &ObjectRef) -> Result<bool, LedgerError> {
        if self.store.read(|state| state.pods.askers().any(|pod| state.is_orphan(pod, claim))) {
            return Ok(true);
        }
        // Absence from the cache proves nothing.
        let pods: Vec<Pod> = self.context.client.list(PODS.all(&claim.namespace)).await?;
        let mut live =
            pods.iter().filter(|pod| !pod.is_finished()).map(|pod| Asker::new(pod, Arc::new(Shape::of(pod))));
        Ok(self.store.read(|state| live.any(|pod| state.is_orphan(&pod, claim))))
    }

    /// Returns the units that the Claim no longer needs or never committed, and lets a deleted
    /// Claim go. The caller has taken its lock.
    pub async fn clear_claim(&self, object: &ObjectRef, patience: Patience) -> Result<Next, LedgerError> {
        let (mut holds, since, cached) = self.store.read(|state| {
            (state.written_holds(&object.uid), state.holds.gained_at(&object.uid), state.claims.find(object).cloned())
        });
        let Some(mut claim) = cached else {
            if holds.is_empty() {
                return Ok(Next::Done);
            }
            if self.reread_claim(object).await? {
                return Ok(Next::After(std::time::Duration::from_millis(100)));
            }
            if self.has_orphans(object).await? {
                return Ok(Next::After(std::time::Duration::from_secs(1)));
            }
            self.check_rules_are_known(&holds)?;
            self.release_claimed(&holds, None).await?;
            return Ok(Next::Done);
        };

        let committed = holds.iter().filter(|(_, hold)| claim.has_committed(&hold.spec)).count();
        let unused = claim.is_allocated() && claim.status.pods.is_empty();
        let is_cut_short = unused && (claim.is_deleted() || claim.is_expired());
        if let Some(left) = claim.command_stops_by().filter(|_| is_cut_short).and_then(crate::clock::until) {
            return Ok(Next::After(left));
        }
        let finished = unused
            && (claim.is_deleted()
                || claim.is_expired()
                || !claim.is_immediate()
                || self.lost_its_holds(&claim, committed).await?);
        if finished {
            self.check_rules_are_known(&holds)?;
            self.withdraw_loans_secret(&claim).await?;
            // An Immediate Claim's owner needs no pod to use a device, and a stored Claim may have no count of users.
            let used =
                if claim.is_immediate() || claim.status.former_users.is_none() { Use::Maybe } else { Use::Never };
            let expires_at = claim.status.expires_at.filter(|_| claim.is_expired());
            let status = ClaimStatus {
                expires_at,
                former_users: used.tally(claim.status.former_users),
                ..ClaimStatus::default()
            };
            claim = self.write_claim_status(&claim, claim.described(status, None)).await?;
            self.release_claimed(&holds, claim.status.former_users).await?;
            info!(claim = %object, "released its units");
            self.context.events.routine(
                CLAIMS,
                object,
                "Released",
                format!("Let go of its units of pool {}", claim.spec.pool),
            );
        } else if committed < holds.len() {
            if let Some(left) = patience.left(since) {
                return Ok(Next::After(left));
            }
            // This write fails any commit in flight, and proves that the cached status is current.
            claim = self.write_claim_status(&claim, claim.status.clone()).await?;
            holds.retain(|(_, hold)| !claim.has_committed(&hold.spec));
            self.release_claimed(&holds, claim.status.former_users.or(Some(0))).await?;
        }

        let finalizers = &claim.metadata.finalizers;
        if claim.is_deleted() && !claim.is_allocated() && finalizers.iter().any(|each| each == FINALIZER) {
            let others: Vec<_> = finalizers.iter().filter(|each| *each != FINALIZER).collect();
            self.patch_claim(&claim, path_of(&claim), "/metadata/finalizers", json!(others)).await?;
        }
        Ok(Next::Done)
    }

    /// Whether the status names units that the Claim does not hold, as after a restore from a backup.
    async fn lost_its_holds(&self, claim: &Claim, committed_in_cache: usize) -> Result<bool, ApiError> {
        let named = claim.status.devices.len();
        if committed_in_cache >= named {
            return Ok(false);
        }
        let holds = self.reread_pool(&claim.spec.pool).await?;
        let own = holds.iter().filter(|hold| hold.spec.claim().is_some_and(|holder| holder.uid == claim.metadata.uid));
        Ok(own.filter(|hold| claim.has_committed(&hold.spec)).count() < named)
    }

    /// Replaces the status, if the Claim is still as seen. The version always moves.
    pub async fn write_claim_status(&self, seen: &Claim, status: ClaimStatus) -> Result<Arc<Claim>, LedgerError> {
        let mut status = json!(ClaimStatus { revision: Some(fresh_value()), ..status });
        if let Some(fields) = status.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        self.patch_claim(seen, path_of(seen).join("status"), "/status", status).await
    }

    async fn patch_claim(
        &self,
        seen: &Claim,
        path: Path,
        field: &str,
        value: Value,
    ) -> Result<Arc<Claim>, LedgerError> {
        let patch = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": seen.metadata.resource_version},
            {"op": "add", "path": field, "value": value},
        ]);
        match self.context.client.edit::<Claim>(path, &patch).await {
            Ok(claim) => {
                self.store.edit(|facts| facts.observe_claim(claim.clone(), Instant::now()));
                Ok(Arc::new(claim))
            }
            Err(error) if error.is_conflict() || error.is_not_found() => {
                self.reread_claim(&seen.metadata.to_ref()).await?;
                Err(LedgerError::Outdated(format!("claim {} changed meanwhile", seen.metadata.name)))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Brings the cache up to date, and says whether this very Claim exists.
    pub async fn reread_claim(&self, object: &ObjectRef) -> Result<bool, ApiError> {
        let found = self.context.client.get(CLAIMS.one(&object.namespace, &object.name)).await?;
        let found: Option<Claim> = found.map(|Understood(claim)| claim);
        let exists = found.as_ref().is_some_and(|found| found.metadata.uid == object.uid);
        self.store.update(|state| match found {
            Some(claim) => state.edit().observe_claim(claim, Instant::now()),
            None => state.edit().forget_claim(object, Instant::now()),
        });
        Ok(exists)
    }
}

fn path_of(claim: &Claim) -> Path {
    CLAIMS.one(&claim.metadata.namespace, &claim.metadata.name)
}
