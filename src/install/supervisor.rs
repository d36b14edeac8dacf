//! Runs kube-scheduler only while the Berth beside it is ready. Left to itself, a scheduler keeps
//! its Lease when its extender is dead, and the healthy replica's never gets a turn.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use http_body_util::Empty;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use prometheus::Gauge;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::following::Following;
use super::scheduler::{Probe, Scheduler};
use crate::cluster::client::ApiClient;
use crate::cluster::health::Check;
use crate::runtime::Context;

const POLL: Duration = Duration::from_millis(500);
const PROBE_DEADLINE: Duration = Duration::from_secs(3);
/// Failed probes in a row after which Berth counts as dead.
const FAILURES: u32 = 3;
/// For kube-scheduler to give up its Lease.
const STOP_DEADLINE: Duration = Duration::from_secs(10);
const NOT_READY: &str = "it has not read the cluster; if that lasts, its log names the API that it waits for, \
                         and its --feature-gates or --emulated-version must be made to match the API server's";

#[derive(clap::Args)]
#[group(id = "supervisor")]
pub struct Args {
    /// The probe listener of the Berth that this scheduler consults
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDRESS")]
    berth_addr: SocketAddr,
    /// Restart kube-scheduler when this file changes, since it reads its extender's authority only at start
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// kube-scheduler and its flags
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub struct Supervisor {
    args: Args,
    scheduler: Arc<Scheduler>,
    probe: Option<Probe>,
    client: ApiClient,
    skew: Gauge,
    child: Option<Child>,
    works: Check,
    running: Gauge,
}

impl Supervisor {
    pub async fn new(context: &Context, args: Args) -> Result<Self> {
        let scheduler = Scheduler::new(&args.command).await?;
        let gauge = |name, help| context.metrics.gauge(name, help, &[]).with_label_values::<&str>(&[]);
        let skew = gauge("berth_scheduler_version_skew", "Minor releases by which kube-scheduler leads the cluster.");
        Ok(Self {
            args,
            probe: scheduler.probe()?,
            scheduler: Arc::new(scheduler),
            client: context.client.clone(),
            skew,
            child: None,
            works: context.health.require("kube-scheduler"),
            running: gauge("berth_scheduler_running", "1 while this replica's kube-scheduler runs."),
        })
    }

    /// Returns only with an error, such as kube-scheduler ending by itself.
    pub async fn run(&mut self) -> Result<()> {
        let (scheduler, mut following) =
            (self.scheduler.clone(), Following::new(self.client.clone(), self.skew.clone()));
        loop {
            info!("waiting for Berth at {} to be ready", self.args.berth_addr);
            while !self.berth_is_ready().await {
                sleep(POLL).await;
            }
            following.update(&scheduler).await;
            if let Some(skew) = following.skew {
                // Failing here stops a rollout while the old replicas still work.
                ensure!(skew.minor_releases_ahead() <= 0, skew.complaint().unwrap_or_default());
            }
            let authorities = self.authorities();
            self.child = Some(scheduler.start(&following.flags)?);
            info!(added = following.flags.join(" "), "started kube-scheduler");
            self.running.set(1.0);
            let cause = tokio::select! {
                cause = self.watch(authorities) => cause?,
                () = following.changed(&scheduler) => "it must start again to follow the API server's version and feature gates",
            };
            warn!("stopping kube-scheduler: {cause}");
            self.stop().await;
        }
    }

    /// Waits for a reason to stop the scheduler.
    async fn watch(&mut self, authorities: Option<Vec<u8>>) -> Result<&'static str> {
        let (mut failures, mut works) = (0, false);
        loop {
            works = works || self.scheduler_works().await;
            sleep(POLL).await;
            if let Some(status) = self.child.as_mut().map(Child::try_wait).transpose()?.flatten() {
                bail!("kube-scheduler stopped ({status}); its own messages above say why");
            }
            failures = if self.berth_is_ready().await { 0 } else { failures + 1 };
            if failures >= FAILURES {
                return Ok("Berth is not ready, so another replica's scheduler should take over");
            }
            if self.authorities().is_some_and(|now| Some(now) != authorities) {
                return Ok("it must start again to read the new authority");
            }
        }
    }

    async fn scheduler_works(&self) -> bool {
        let works = match &self.probe {
            Some(probe) => timeout(PROBE_DEADLINE, probe.passes()).await.unwrap_or(false),
            None => true,
        };
        if works {
            self.works.mark_working();
            self.works.mark_synced();
        } else {
            self.works.mark_failing(NOT_READY.into());
        }
        works
    }

    /// On SIGTERM, kube-scheduler gives up its Lease.
    pub async fn stop(&mut self) {
        let Some(child) = &mut self.child else { return };
        if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process(pid, Signal::TERM);
        }
        if timeout(STOP_DEADLINE, child.wait()).await.is_err() {
            warn!("killing kube-scheduler; another replica takes over when its Lease expires");
            let _ = child.kill().await;
        }
        self.child = None;
        self.running.set(0.0);
    }

    async fn berth_is_ready(&self) -> bool {
        let Ok(uri) = format!("http://{}/readyz", self.args.berth_addr).parse() else { return false };
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        matches!(timeout(PROBE_DEADLINE, client.get(uri)).await, Ok(Ok(reply)) if reply.status().is_success())
    }

    fn authorities(&self) -> Option<Vec<u8>> {
        std::fs::read(self.args.ca_file.as_ref()?).ok()
    }
}
