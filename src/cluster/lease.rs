//! Elects the replica that does background work. The Lease only saves doing that work twice:
//! the count stays exact with two leaders or none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::{info, warn};

use super::client::{ApiClient, ApiError};
use crate::api::meta::{Version, null_as_default};
use crate::api::path::{Kind, Path};
use crate::facts::sight::Lapse;

pub const LEASES: Kind = Kind::new("coordination.k8s.io/v1", "Lease", "leases");
const LEASE_NAME: &str = "berth-controller";
/// On the Lease: the holder's identity, while it would rather that a sound replica took over.
const IMPAIRED: &str = "berth.dev/impaired";
const DURATION: Duration = Duration::from_secs(10);
/// Shorter than [`DURATION`], so that a leader stops before another may start.
const TRUSTED_FOR: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_secs(2);
/// A request lost on a dead connection leaves time for another try within [`TRUSTED_FOR`].
const DEADLINE: Duration = Duration::from_secs(3);

/// Counts the times that this replica became leader.
pub type Term = u64;

/// How much of the background work a replica could do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// It does not lead.
    Unable,
    /// It leads only while no sound replica does.
    Impaired,
    Sound,
}

/// Whether this replica leads right now.
#[derive(Clone, Default)]
pub struct Leadership(Arc<Tenure>);

#[derive(Default)]
struct Tenure {
    /// The last term, and until when it can be trusted.
    term: Mutex<(Term, Option<Instant>)>,
    began: Notify,
}

impl Leadership {
    /// False once the last renewal is too old, even if this process was paused meanwhile.
    pub fn is_leader(&self) -> bool {
        self.0.term.lock().1.is_some_and(|until| Instant::now() < until)
    }

    /// Calls `took_over` each time that this replica becomes leader, for ever.
    pub async fn on_each_term(&self, took_over: impl Fn()) {
        let mut seen = None;
        loop {
            let began = self.0.began.notified();
            let (term, until) = *self.0.term.lock();
            if until.is_some() && seen.replace(term) != Some(term) {
                took_over();
            }
            began.await;
        }
    }

    pub fn lead_until(&self, until: Instant) {
        let renewal = self.is_leader();
        let mut term = self.0.term.lock();
        *term = (term.0 + Term::from(!renewal), Some(until));
        if !renewal {
            info!("this replica now does the background work");
            self.0.began.notify_waiters();
        }
    }

    fn follow(&self) {
        self.0.term.lock().1 = None;
    }
}

#[derive(Deserialize)]
struct Lease {
    metadata: LeaseMeta,
    #[serde(default)]
    spec: LeaseSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LeaseMeta {
    namespace: String,
    resource_version: Version,
    #[serde(deserialize_with = "null_as_default")]
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LeaseSpec {
    holder_identity: String,
    renew_time: Option<Timestamp>,
}

/// `None` if some replica renews the Lease, or the client may not read it.
pub async fn lapse(client: &ApiClient) -> Option<Lapse> {
    let path = LEASES.all("").query("fieldSelector", &format!("metadata.name={LEASE_NAME}"));
    let newest = async || {
        let all: Vec<Lease> = client.with_deadline(DEADLINE).list(path.clone()).await.ok()?;
        Some(all.into_iter().filter_map(|lease| Some((lease.spec.renew_time?, lease.metadata.namespace))).max())
    };
    let first = newest().await?;
    let age = first.as_ref().map(|(renewed, _)| crate::clock::now().duration_since(*renewed).unsigned_abs());
    if age.is_some_and(|age| age < DURATION + 2 * POLL) {
        return None;
    }
    // This machine's clock may be wrong, or a replica just starting.
    tokio::time::sleep(POLL + POLL / 2).await;
    (newest().await? == first).then(|| Lapse { last: first.map(|(renewed, namespace)| (namespace.into(), renewed)) })
}

pub struct Elector {
    pub client: ApiClient,
    pub namespace: String,
    /// The same after a restart, so that a crashed leader resumes without waiting for expiry.
    pub identity: String,
    pub leadership: Leadership,
}

impl Elector {
    pub async fn run(&self, fitness: impl Fn() -> Fitness) {
        // Expiry is timed on our own clock from when a version was first seen: clocks may differ.
        let mut first_seen = (Version::default(), Instant::now());
        loop {
            let started = Instant::now();
            let leads = match fitness() {
                Fitness::Unable if self.leadership.is_leader() => {
                    warn!("giving up the Lease, since a watch that releases depend on keeps failing; see /readyz");
                    self.resign().await.map(|()| false)
                }
                Fitness::Unable => Ok(false),
                fitness => self.campaign(fitness, &mut first_seen).await,
            };
            match leads {
                Ok(true) => self.leadership.lead_until(started + TRUSTED_FOR),
                Ok(false) => self.leadership.follow(),
                Err(error) if error.is_conflict() => self.leadership.follow(),
                Err(error) => warn!(
                    "cannot take the Lease {}/{LEASE_NAME}, so no unit is released from here \
                     (is --namespace right?): {error}",
                    self.namespace
                ),
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn campaign(&self, fitness: Fitness, first_seen: &mut (Version, Instant)) -> Result<bool, ApiError> {
        let spec = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": DURATION.as_secs(),
            "renewTime": MicroTime(crate::clock::now()),
        });
        let client = self.client.with_deadline(DEADLINE);
        let Some(lease) = client.get::<Lease>(self.path()).await? else {
            let lease = json!({"metadata": {"name": LEASE_NAME}, "spec": spec});
            return client.create::<IgnoredAny>(LEASES.all(&self.namespace), &lease).await.map(|_| true);
        };
        let version = lease.metadata.resource_version;
        if first_seen.0 != version {
            *first_seen = (version, Instant::now());
        }
        let holder = lease.spec.holder_identity;
        let gives_way = fitness == Fitness::Sound && lease.metadata.annotations.get(IMPAIRED) == Some(&holder);
        if !holder.is_empty() && holder != self.identity && first_seen.1.elapsed() < DURATION && !gives_way {
            return Ok(false);
        }
        let annotations = json!({IMPAIRED: (fitness == Fitness::Impaired).then_some(&self.identity)});
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": annotations}, "spec": spec});
        client.merge::<IgnoredAny>(self.path(), &patch).await.map(|_| true)
    }

    /// Lets another replica take over at once.
    pub async fn resign(&self) -> Result<(), ApiError> {
        self.leadership.follow();
        let lease = self.client.get::<Lease>(self.path()).await?;
        if let Some(lease) = lease.filter(|lease| lease.spec.holder_identity == self.identity) {
            let version = lease.metadata.resource_version;
            let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"holderIdentity": null}});
            self.client.merge::<IgnoredAny>(self.path(), &patch).await?;
        }
        Ok(())
    }

    fn path(&self) -> Path {
        LEASES.one(&self.namespace, LEASE_NAME)
    }
}
