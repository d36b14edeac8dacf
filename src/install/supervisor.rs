//! Runs kube-scheduler only while the Berth beside it is ready. Left to itself, a scheduler keeps
//! its Lease when its extender is dead, and the healthy replica's never gets a turn.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use bytes::Bytes;
use http_body_util::Empty;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use prometheus::Gauge;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::skew::{Release, Skew};
use crate::cluster::rest::{Path, Rest};
use crate::server::Context;
use crate::server::health::Check;

const POLL: Duration = Duration::from_millis(500);
const PROBE_DEADLINE: Duration = Duration::from_secs(3);
/// Failed probes in a row after which Berth counts as dead.
const FAILURES: u32 = 3;
/// For kube-scheduler to give up its Lease.
const STOP_DEADLINE: Duration = Duration::from_secs(10);
const SKEW_INTERVAL: Duration = Duration::from_secs(60);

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
    rest: Rest,
    release: Option<Release>,
    child: Option<Child>,
    started: Check,
    running: Gauge,
    skew: Gauge,
}

impl Supervisor {
    pub async fn new(context: &Context, args: Args) -> Result<Self> {
        let program = &args.command[0];
        let output = Command::new(program).arg("--version").kill_on_drop(true).output().await;
        let output = output.with_context(|| format!("cannot run {}", program.display()))?;
        let release = Release::parse(&String::from_utf8_lossy(&output.stdout));
        if release.is_none() {
            warn!("{} --version names no release, so it is not compared with the cluster's", program.display());
        }
        let gauge = |name, help| context.metrics.gauge(name, help, &[]).with_label_values::<&str>(&[]);
        Ok(Self {
            args,
            rest: context.rest.clone(),
            release,
            child: None,
            started: context.health.require("kube-scheduler"),
            running: gauge("berth_scheduler_running", "1 while this replica's kube-scheduler runs."),
            skew: gauge("berth_scheduler_version_skew", "Minor releases by which kube-scheduler leads the cluster."),
        })
    }

    /// Returns only with an error, such as kube-scheduler ending by itself.
    pub async fn run(&mut self) -> Result<()> {
        loop {
            info!("waiting for Berth at {} to be ready", self.args.berth_addr);
            while !self.berth_is_ready().await {
                sleep(POLL).await;
            }
            let skew = self.report_skew(None).await;
            if let Some(skew) = skew {
                // Failing here stops a rollout while the old replicas still work.
                ensure!(skew.minor_releases_ahead() <= 0, skew.complaint().unwrap_or_default());
            }
            let authorities = self.authorities();
            let mut child = Command::new(&self.args.command[0]);
            let child = child.args(&self.args.command[1..]).kill_on_drop(true).spawn();
            self.child = Some(child.context("cannot start kube-scheduler")?);
            info!("started kube-scheduler");
            self.running.set(1.0);
            self.started.mark_synced();
            let cause = self.watch(authorities, skew).await?;
            warn!("stopping kube-scheduler: {cause}");
            self.stop().await;
        }
    }

    /// Waits for a reason to stop the scheduler.
    async fn watch(&mut self, authorities: Option<Vec<u8>>, mut skew: Option<Skew>) -> Result<&'static str> {
        let (mut failures, mut compared) = (0, tokio::time::Instant::now());
        loop {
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
            if compared.elapsed() > SKEW_INTERVAL {
                (skew, compared) = (self.report_skew(skew).await, tokio::time::Instant::now());
            }
        }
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

    /// The present skew, or `known` if it cannot be found. It is logged when it changes.
    async fn report_skew(&self, known: Option<Skew>) -> Option<Skew> {
        let scheduler = self.release?;
        let version = self.rest.get::<Value>(Path::raw("/version")).await;
        let version = version.inspect_err(|error| warn!("cannot read the cluster's version: {error}")).ok().flatten();
        let Some(cluster) = version.and_then(|version| Release::parse(version["gitVersion"].as_str()?)) else {
            return known;
        };
        let skew = Skew { scheduler, cluster };
        self.skew.set(skew.minor_releases_ahead().into());
        if let Some(complaint) = skew.complaint().filter(|_| known != Some(skew)) {
            warn!("{complaint}");
        }
        Some(skew)
    }
}
