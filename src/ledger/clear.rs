//! Takes back a pod's tickets once it or the step that they were for has ended, or when a bind was abandoned halfway.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;
use tracing::info;

use super::Ledger;
use super::LedgerError;
use super::holds::{PARALLEL_WRITES, Use};
use super::locks::Lock;
use crate::Name;
use crate::api::Claim;
use crate::api::hold::{HoldSpec, HolderKind};
use crate::api::keys::{DEVICES_PREFIX, NUDGE, fresh_value};
use crate::api::meta::{ObjectRef, Version};
use crate::api::path::PODS;
use crate::cluster::client::ApiError;
use crate::cluster::queue::Next;
use crate::dispatch::State;
use crate::facts::asker::Asker;
use crate::facts::holds::HoldEntry;
use crate::model::pod::Pod;
use crate::model::shape::Shape;

/// How long a bind may take before another replica calls it abandoned. Clearing sooner would
/// be just as safe, but would undo binds that are about to succeed.
pub const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// The caller is the binder that gave up.
    None,
    /// Some other binder may still be at work.
    Grace,
}

impl Patience {
    /// How much longer to leave alone what was taken at `since`.
    pub(super) fn left(self, since: Option<Instant>) -> Option<Duration> {
        let left = (since? + GRACE).saturating_duration_since(Instant::now());
        (self == Self::Grace && !left.is_zero()).then_some(left)
    }
}

struct Tickets {
    holds: Vec<(Name, HoldEntry)>,
    claims: Vec<Arc<Claim>>,
    since: Option<Instant>,
}

impl State {
    fn tickets(&self, uid: &str) -> Tickets {
        Tickets {
            holds: self.written_holds(uid),
            claims: self.claims.of_pod(uid).cloned().collect(),
            since: self.holds.gained_at(uid).max(self.claims.joined_at(uid)),
        }
    }

    /// Only the watch can tell whether a deleted pod was ever bound, or may still run. `None` if that matters, and it has yet to.
    fn use_by_deleted(&self, uid: &str, Tickets { holds, claims, .. }: &Tickets) -> Option<Use> {
        let mut pools =
            holds.iter().map(|(_, hold)| &hold.spec.pool).chain(claims.iter().map(|claim| &claim.spec.pool));
        let matters = pools.any(|pool| self.pools.get(pool).is_some_and(|pool| pool.spec.rest_seconds().is_some()));
        match self.pods.get(uid) {
            Some(pod) if pod.running_since.is_some() || (matters && !pod.is_bound()) => None,
            _ if self.pods.was_never_bound(uid) => Some(Use::Never),
            _ => Some(self.forced.may_run_until(uid).map_or(Use::Maybe, Use::Until)),
        }
    }

    /// Whether a rest keeps everyone off these units. It would not stop a reset, nor the next pod of a Claim or a host.
    fn can_rest(&self, Tickets { holds, claims, .. }: &Tickets) -> bool {
        let has_no_reset = |pool: &Name| self.pools.get(pool).is_some_and(|pool| pool.spec.reset.is_none());
        claims.is_empty()
            && holds.iter().all(|(_, hold)| hold.spec.holder_kind == HolderKind::Pod && has_no_reset(&hold.spec.pool))
    }

    /// The Holds of a pod or Claim that exist in the API server, as last seen.
    pub(super) fn written_holds(&self, uid: &str) -> Vec<(Name, HoldEntry)> {
        self.holds
            .of_user(uid)
            .filter(|(_, hold)| !hold.is_reservation())
            .map(|(name, hold)| (name.clone(), hold.clone()))
            .collect()
    }

    /// When the pod's tickets need a look, going by the cache. `None` if they are in order.
    pub fn tickets_due(&self, uid: &str) -> Option<Duration> {
        let since = self.holds.gained_at(uid).max(self.claims.joined_at(uid))?;
        let Some(asker) = self.pods.get(uid) else { return Some(Duration::ZERO) };
        if !asker.is_served() {
            return Some(Patience::Grace.left(Some(since)).unwrap_or_default());
        }
        let holds = self.holds.of_user(uid).map(|(_, hold)| &hold.spec);
        let own: i64 = holds.filter(|hold| hold.holder_kind == HolderKind::Pod).map(HoldSpec::units).sum();
        let per_pod = |pool: &Name| self.pools.get(pool).is_none_or(|pool| !pool.is_per_host_for(&asker.shape));
        let asked: i64 =
            asker.shape.units.iter().filter(|(pool, _)| per_pod(pool)).map(|(_, count)| i64::from(*count)).sum();
        let is_stray =
            |hold: &HoldSpec| hold.node_name != *asker.node_of_holds() || asker.shape.units_of(&hold.pool) == 0;
        (own > asked || self.holds.of_user(uid).any(|(_, hold)| is_stray(&hold.spec))).then_some(Duration::ZERO)
    }
}

impl Ledger {
    /// The background look at one pod's tickets.
    pub async fn settle_pod(&self, pod: &ObjectRef) -> Result<Next, LedgerError> {
        let _own = self.locks.take(vec![Lock::Pod { uid: pod.uid.clone() }]).await;
        match self.store.read(|state| state.tickets_due(&pod.uid)) {
            None => Ok(Next::Done),
            Some(Duration::ZERO) => self.clear_tickets(pod, Patience::Grace).await,
            Some(later) => Ok(Next::After(later)),
        }
    }

    /// The caller has taken the pod's lock.
    pub(super) async fn clear_tickets(&self, pod: &ObjectRef, patience: Patience) -> Result<Next, LedgerError> {
        let _shared = self.locks.take(self.store.read(|state| state.tickets(&pod.uid)).locks()).await;
        let mut tickets = self.store.read(|state| state.tickets(&pod.uid));
        if tickets.holds.is_empty() && tickets.claims.is_empty() {
            return Ok(Next::Done);
        }
        // Absence from the cache proves nothing, so the pod is read, and only after its tickets.
        let found: Option<Pod> = self.context.client.get(PODS.one(&pod.namespace, &pod.name)).await?;
        let mut next = Next::Done;
        let (used, cause) = match found.filter(|found| found.metadata.uid == pod.uid) {
            None => match self.store.read(|state| state.use_by_deleted(&pod.uid, &tickets)) {
                Some(Use::Until(stopped)) if !self.store.read(|state| state.can_rest(&tickets)) => {
                    return Ok(Next::After(crate::clock::until(stopped).unwrap_or_default()));
                }
                Some(used @ Use::Until(_)) => (used, "the pod was deleted by force, so they rest for its grace period"),
                Some(used) => (used, "the pod has ended"),
                // The news of its deletion brings it back here.
                None => return Ok(Next::Done),
            },
            Some(ended) if ended.is_finished() => {
                self.withdraw_secrets(&ended, |_| true).await?;
                tickets.holds = self.keep_after_failure(&ended, tickets.holds).await?;
                (if ended.spec.node_name.is_empty() { Use::Never } else { Use::Maybe }, "the pod has ended")
            }
            Some(live) if live.is_served() => {
                // Until the cache shows the pod, nothing else would notice its end.
                if self.store.read(|state| state.pods.get(&pod.uid).is_none()) {
                    next = Next::After(Duration::from_secs(1));
                }
                let asker = Asker::new(&live, Arc::new(Shape::of(&live)));
                tickets.claims.clear();
                if tickets.holds.iter().any(|(_, hold)| asker.has_given_back(&hold.spec)) {
                    tickets.holds.retain(|(_, hold)| asker.has_given_back(&hold.spec));
                    self.withdraw_secrets(&live, |pool| asker.shape.given_back.iter().any(|each| each == pool)).await?;
                    (Use::Maybe, "the container that they were for has ended")
                } else {
                    tickets.keep_surplus(&live, &asker);
                    (Use::Never, "the pod was bound without them")
                }
            }
            Some(unbound) => {
                if let Some(left) = patience.left(tickets.since) {
                    return Ok(Next::After(left));
                }
                self.nudge(pod, unbound.metadata.resource_version, None).await?;
                (Use::Never, "the bind did not finish")
            }
        };

        if used != Use::Never {
            self.check_rules_are_known(&tickets.holds)?;
        }
        let leaves: Vec<_> = tickets.holds.iter().map(|(name, seen)| self.leave_hold(name, seen, pod, used)).collect();
        let left: Vec<_> = futures::stream::iter(leaves).buffer_unordered(PARALLEL_WRITES).collect().await;
        left.into_iter().collect::<Result<(), _>>()?;
        for claim in &tickets.claims {
            self.leave_claim(claim, pod, used).await?;
        }
        if !tickets.holds.is_empty() {
            let units: Vec<&str> = tickets.holds.iter().map(|(name, _)| name.as_str()).collect();
            info!(%pod, holds = units.join(","), "released: {cause}");
            self.context.events.routine(PODS, pod, "Released", format!("Let go of {}: {cause}", units.join(", ")));
        }
        Ok(next)
    }

    /// Moves the pod's version, if it is still `seen`. That fails every Binding prepared so far,
    /// and makes the scheduler try the pod again, on the `nominee` first.
    pub async fn nudge(&self, pod: &ObjectRef, seen: Version, nominee: Option<&Name>) -> Result<(), ApiError> {
        let mut patch = json!({"metadata": {"resourceVersion": seen, "annotations": {NUDGE: fresh_value()}}});
        if let Some(node) = nominee {
            patch["status"] = json!({"nominatedNodeName": node});
        }
        self.context
            .client
            .merge::<IgnoredAny>(PODS.one(&pod.namespace, &pod.name).join("status"), &patch)
            .await
            .map(drop)
    }
}

impl Tickets {
    fn locks(&self) -> Vec<Lock> {
        let shared = self.holds.iter().map(|(_, hold)| &hold.spec).filter(|hold| hold.holder_kind == HolderKind::Node);
        let hosts = shared.map(|hold| Lock::Host { pool: hold.pool.clone(), node: hold.node_name.clone() });
        hosts.chain(self.claims.iter().map(|claim| Lock::Claim(claim.key()))).collect()
    }

    /// Leaves only what a rival bind took for this bound pod. The annotation is not proof, so it
    /// only says which to keep, and only if those are as many as the pod's spec asks for.
    fn keep_surplus(&mut self, pod: &Pod, asker: &Asker) {
        let (shape, node) = (&asker.shape, asker.node_of_holds());
        let named = |hold: &HoldEntry| {
            let devices = pod.annotation(&format!("{DEVICES_PREFIX}{}", hold.spec.pool)).unwrap_or_default();
            hold.spec.node_name == *node && devices.split(',').any(|device| device == hold.spec.device)
        };
        let mut kept: BTreeMap<Name, i64> = BTreeMap::new();
        for (_, hold) in self.holds.iter().filter(|(_, hold)| named(hold)) {
            *kept.entry(hold.spec.pool.clone()).or_default() += hold.spec.units();
        }
        let complete = |pool: &Name| kept.get(pool).copied().unwrap_or(0) >= shape.units_of(pool).into();
        self.holds.retain(|(_, hold)| hold.spec.node_name != *node || (!named(hold) && complete(&hold.spec.pool)));
    }
}
