//! Works out, again and again, how the second scheduler must be run to match the API server.

use std::time::Duration;

use prometheus::Gauge;
use tokio::time::Instant;
use tracing::warn;

use super::gates::{self, Gates};
use super::scheduler::Scheduler;
use super::skew::Skew;
use crate::cluster::client::ApiClient;
use crate::cluster::release::ServerRelease;

const VERSION_INTERVAL: Duration = Duration::from_secs(60);
/// The gates are on the API server's metrics page, which is costly to make.
const GATES_INTERVAL: Duration = Duration::from_secs(300);
const SET_BY_HAND: &str =
    "if the cluster's scheduler has any, give this one the same --feature-gates (in Helm, scheduler.extraArgs)";

pub struct Following {
    client: ApiClient,
    gauge: Gauge,
    pub skew: Option<Skew>,
    gates: Gates,
    gates_due: Instant,
    /// The emulation and the gates from which `flags` were made.
    basis: (Option<u16>, Gates),
    /// To be added to the scheduler's command.
    pub flags: Vec<String>,
}

impl Following {
    pub fn new(client: ApiClient, gauge: Gauge) -> Self {
        Self {
            client,
            gauge,
            skew: None,
            gates: Gates::new(),
            gates_due: Instant::now(),
            basis: Default::default(),
            flags: Vec::new(),
        }
    }

    /// Waits until the scheduler should be started again with other flags.
    pub async fn changed(&mut self, scheduler: &Scheduler) {
        let running = self.flags.clone();
        // A scheduler that has become too new would not be started again, and still binds while it runs.
        while self.flags == running || self.skew.is_some_and(|skew| skew.minor_releases_ahead() > 0) {
            tokio::time::sleep(VERSION_INTERVAL).await;
            self.update(scheduler).await;
        }
    }

    /// What cannot be read stays as it was.
    pub async fn update(&mut self, scheduler: &Scheduler) {
        let Some(release) = scheduler.release else { return };
        let cluster = ServerRelease::read(&self.client).await;
        let Ok(Some(cluster)) = cluster.inspect_err(|error| warn!("cannot read the cluster's version: {error}")) else {
            return;
        };
        let skew = Skew { scheduler: release, cluster };
        self.gauge.set(skew.minor_releases_ahead().into());
        let old = self.skew.replace(skew);
        if old.is_none_or(|old| old.cluster.serves != cluster.serves) {
            (self.gates, self.gates_due) = (Gates::new(), Instant::now());
        }
        if let Some(complaint) = skew.complaint().filter(|_| old != Some(skew)) {
            warn!("the API server's feature gates are followed only on its own release; {SET_BY_HAND}");
            warn!("{complaint}");
        }
        if skew.minor_releases_ahead() == 0 && self.gates_due <= Instant::now() {
            match gates::read(&self.client, release.minor).await {
                Ok(gates) => (self.gates, self.gates_due) = (gates, Instant::now() + GATES_INTERVAL),
                Err(error) => warn!("cannot read the API server's feature gates ({error:#}); {SET_BY_HAND}"),
            }
        }
        let basis = (skew.emulation(), self.gates.clone());
        if basis != self.basis {
            self.flags = scheduler.flags_for(basis.0, &basis.1).await;
            self.basis = basis;
        }
    }
}
