//! One step of a unit's reset. Each can be repeated, and none relies on being the only leader.
//!
//! A Job is made suspended. It is let run only after a consistent read has shown that its Hold still
//! awaits it, and by a patch that is conditional on the Job's version. So a leader that was paused
//! cannot start one on a device that has gone to its next holder.

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::Resets;
use super::job::{JOBS, Unit};
use crate::Name;
use crate::api::keys::{POOL_LABEL, RESET_FAILED, RESET_UNIT_LABEL};
use crate::api::meta::{Meta, null_as_default};
use crate::api::path::{PODS, Path};
use crate::api::reset::{DueReset, ResetSpec};
use crate::api::taint::{NO_SCHEDULE, PoolTaintSpec, Taint};
use crate::api::{POOL_TAINTS, POOLS};
use crate::cluster::client::{ApiClient, ApiError};
use crate::cluster::queue::{Behind, Next};
use crate::model::pod::{Pod, PodCondition};

/// A Job is read again after a tenth of its age, within these bounds.
const SHORTEST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
struct Job {
    metadata: Meta,
    spec: JobSpec,
    #[serde(default)]
    status: JobStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JobSpec {
    suspend: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JobStatus {
    #[serde(deserialize_with = "null_as_default")]
    conditions: Vec<PodCondition>,
}

impl Job {
    fn has(&self, kind: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().find(|each| each.r#type == kind && each.status == "True")
    }

    /// From 1.31 on, a Job that has failed says `Failed` only once its pods have ended.
    fn failure(&self) -> Option<&PodCondition> {
        self.has("Failed").or_else(|| self.has("FailureTarget"))
    }

    fn next_look(&self) -> Next {
        let age = self.metadata.creation_timestamp.and_then(crate::clock::since);
        Next::After((age.unwrap_or_default() / 10).clamp(SHORTEST_WAIT, LONGEST_WAIT))
    }
}

impl Unit {
    fn taint(&self) -> PoolTaintSpec {
        let (key, effect, device) = (RESET_FAILED.into(), NO_SCHEDULE.into(), self.hold.spec.device.clone());
        PoolTaintSpec {
            pool: self.hold.spec.pool.clone(),
            taint: Taint { key, effect, device, node_name: self.node().into(), ..Taint::default() },
        }
    }

    fn own(&self, all: Path) -> Path {
        all.query("labelSelector", &format!("{RESET_UNIT_LABEL}={}", self.label()))
    }
}

impl Resets {
    fn client(&self) -> &ApiClient {
        &self.allocator.context.client
    }

    /// Each write to the Hold brings it back here.
    pub(super) async fn advance(&self, name: Name) -> Result<Next> {
        let found = self.allocator.store.read(|facts| {
            let hold = facts.holds.get(&name)?;
            // Without its Pool, the unit stays as it is.
            let (reset, pool) = (hold.spec.due_reset()?, facts.pools.get(&hold.spec.pool)?);
            // The Hold of a broken rig that has been retired would cost the pool a sound one. Its taint stays.
            let is_retired = reset.failed && !pool.usage.offers(&hold.spec);
            Some((hold.clone(), reset.clone(), pool.spec.reset.clone().filter(|_| !is_retired)))
        });
        let Some((hold, reset, spec)) = found else { return Ok(Next::Done) };
        let unit = Unit { name, hold };
        let retry = Some(DueReset { retries: reset.retries.saturating_add(1), ..DueReset::default() });
        let Some(spec) = spec else { return self.give_up(&unit, &reset, None).await };
        if reset.failed {
            return match self.client().get_meta(POOL_TAINTS.one("", &unit.taint().name())).await? {
                Some(_) => Ok(Next::Done),
                None => self.move_on(&unit, &reset, retry).await,
            };
        }
        let job = match reset.namespace.as_str() {
            "" => None,
            namespace if namespace != spec.namespace => return self.give_up(&unit, &reset, retry).await,
            namespace => self
                .client()
                .get::<Job>(JOBS.one(namespace, &unit.job_name()))
                .await
                .inspect_err(|_| self.recheck(&unit))?,
        };
        match job {
            None => self.make_job(&unit, reset, &spec).await,
            Some(job) if job.has("Complete").is_some() => self.move_on(&unit, &reset, None).await,
            Some(job) if job.failure().is_some() => self.quarantine(&unit, reset, &job).await,
            Some(job) if job.spec.suspend => self.let_run(&unit, &job).await,
            Some(job) => Ok(job.next_look()),
        }
    }

    fn recheck(&self, unit: &Unit) {
        self.pools.add_after(unit.hold.spec.pool.clone(), Duration::from_secs(1));
    }

    /// The Hold names the namespace first, so that the Job is found even if the Pool then names another.
    async fn make_job(&self, unit: &Unit, reset: DueReset, spec: &ResetSpec) -> Result<Next> {
        // The end of the pool's trouble brings it back here.
        if self.allocator.store.read(|facts| facts.reset_trouble(&unit.hold.spec.pool).is_some_and(Option::is_some)) {
            return Ok(Next::Done);
        }
        let job = self
            .try_job(spec, unit)
            .await?
            .inspect_err(|_| self.recheck(unit))
            .map_err(|(_, message)| anyhow::anyhow!(message))?;
        if reset.namespace.is_empty() {
            let reset = DueReset { namespace: spec.namespace.clone(), ..reset };
            self.allocator.ledger.note_reset(&unit.name, &unit.hold, Some(reset)).await?;
            return Ok(Next::Done);
        }
        match self.client().create::<IgnoredAny>(JOBS.all(&spec.namespace), &job).await {
            Err(error) if !error.is_conflict() => Err(error.into()),
            _ => Ok(Next::After(Duration::ZERO)),
        }
    }

    async fn let_run(&self, unit: &Unit, job: &Job) -> Result<Next> {
        let Meta { namespace, name, uid, resource_version, .. } = &job.metadata;
        if self.has_live_pods(unit, namespace).await? {
            return Ok(job.next_look());
        } else if !self.allocator.ledger.is_current(&unit.name, &unit.hold).await? {
            return Err(Behind(format!("Hold {} has changed", unit.name)).into());
        }
        let patch = json!({"metadata": {"uid": uid, "resourceVersion": resource_version}, "spec": {"suspend": false}});
        self.client().merge::<IgnoredAny>(JOBS.one(namespace, name), &patch).await?;
        Ok(job.next_look())
    }

    /// Keeps the Job in place of the unit's earlier failures, taints the device, and only then says so on the Hold.
    async fn quarantine(&self, unit: &Unit, reset: DueReset, job: &Job) -> Result<Next> {
        let (Meta { namespace, name, .. }, client) = (&job.metadata, self.client());
        let Some(pool) = self.allocator.store.read(|facts| Some(facts.pools.get(&unit.hold.spec.pool)?.meta.to_ref()))
        else {
            return Ok(Next::Done);
        };
        if !self.allocator.ledger.is_current(&unit.name, &unit.hold).await? {
            return Err(Behind(format!("Hold {} has changed", unit.name)).into());
        }
        let owner = json!({"apiVersion": POOLS.api_version, "kind": POOLS.kind, "name": pool.name, "uid": pool.uid});
        client
            .merge::<IgnoredAny>(JOBS.one(namespace, name), &json!({"metadata": {"ownerReferences": [owner]}}))
            .await?;
        for earlier in client.list::<Job>(unit.own(JOBS.all(namespace))).await? {
            if earlier.metadata.name != *name && earlier.failure().is_some() {
                self.delete_job(namespace, &earlier.metadata.name).await?;
            }
        }
        let spec = unit.taint();
        let metadata = json!({"name": spec.name(), "labels": {POOL_LABEL: spec.pool}});
        let taint = json!({"apiVersion": POOL_TAINTS.api_version, "kind": POOL_TAINTS.kind, "metadata": metadata, "spec": spec});
        client
            .create::<IgnoredAny>(POOL_TAINTS.all(""), &taint)
            .await
            .map(drop)
            .or_else(|error| if error.is_conflict() { Ok(()) } else { Err(error) })?;
        self.allocator.ledger.note_reset(&unit.name, &unit.hold, Some(DueReset { failed: true, ..reset })).await?;
        let cause = job.failure().map_or("", |failure| &failure.message);
        let message = format!(
            "The reset of device {} failed: {cause}. See `kubectl logs -n {namespace} job/{name}`",
            unit.hold.spec.device
        );
        self.allocator.context.events.warning(POOLS, &pool, "ResetFailed", message);
        Ok(Next::Done)
    }

    /// The Pool no longer wants this Job.
    async fn give_up(&self, unit: &Unit, reset: &DueReset, next: Option<DueReset>) -> Result<Next> {
        if !reset.namespace.is_empty() && !reset.failed {
            // The right may have been taken away with the namespace. Its pods can still be seen.
            self.delete_job(&reset.namespace, &unit.job_name())
                .await
                .or_else(|error| if error.is_refusal() { Ok(()) } else { Err(error) })?;
        }
        self.move_on(unit, reset, next).await
    }

    /// Once the last Job's pods have ended.
    async fn move_on(&self, unit: &Unit, reset: &DueReset, next: Option<DueReset>) -> Result<Next> {
        if !reset.namespace.is_empty() && self.has_live_pods(unit, &reset.namespace).await? {
            // As a failure, so that a pod that never ends is asked about less and less often.
            return Err(Behind(format!("a pod of the reset of {} has yet to end", unit.name)).into());
        }
        self.allocator.ledger.note_reset(&unit.name, &unit.hold, next).await?;
        Ok(Next::Done)
    }

    async fn has_live_pods(&self, unit: &Unit, namespace: &str) -> Result<bool, ApiError> {
        Ok(self.client().list::<Pod>(unit.own(PODS.all(namespace))).await?.iter().any(|pod| !pod.is_finished()))
    }

    async fn delete_job(&self, namespace: &str, name: &str) -> Result<(), ApiError> {
        let deleted =
            self.client().delete_with(JOBS.one(namespace, name), &json!({"propagationPolicy": "Background"})).await;
        deleted.or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
    }
}
