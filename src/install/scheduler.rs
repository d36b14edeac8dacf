//! The kube-scheduler command that the supervisor was given, and the flags that make it match the cluster.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context as _, Result};
use tokio::process::{Child, Command};
use tracing::warn;

use super::gates::Gates;
use crate::api::path::Path;
use crate::cluster::client::ApiClient;
use crate::cluster::release::Release;

pub struct Scheduler {
    program: OsString,
    flags: Vec<OsString>,
    pub release: Option<Release>,
}

impl Scheduler {
    pub async fn new(command: &[OsString]) -> Result<Self> {
        let (program, flags) = command.split_first().context("name the kube-scheduler to run")?;
        let output = Command::new(program).arg("--version").kill_on_drop(true).output().await;
        let output = output.with_context(|| format!("cannot run {}", program.display()))?;
        let release = Release::parse(&String::from_utf8_lossy(&output.stdout));
        if release.is_none() {
            warn!("{} --version names no release, so it is not compared with the cluster's", program.display());
        }
        Ok(Self { program: program.clone(), flags: flags.to_vec(), release })
    }

    pub fn start(&self, added: &[String]) -> Result<Child> {
        let mut command = Command::new(&self.program);
        command.args(&self.flags).args(added).kill_on_drop(true).spawn().context("cannot start kube-scheduler")
    }

    /// Each value of one of its flags, written with `=` or as the next word.
    fn values<'a>(&'a self, flag: &'a str) -> impl Iterator<Item = &'a str> {
        self.flags.iter().enumerate().filter_map(move |(at, word)| match word.to_str()?.strip_prefix(flag)? {
            "" => self.flags.get(at + 1)?.to_str(),
            client => client.strip_prefix('='),
        })
    }

    /// The flags for these settings of the cluster, apart from those that the command sets itself.
    pub async fn flags_for(&self, emulation: Option<u16>, gates: &Gates) -> Vec<String> {
        let emulation = emulation.filter(|_| self.values("--emulated-version").next().is_none());
        let emulation = emulation.map(|minor| format!("--emulated-version=1.{minor}"));
        let own: Vec<&str> = self.values("--feature-gates").flat_map(|list| list.split(',')).map(str::trim).collect();
        // kube-scheduler refuses a mixture of names with and without this prefix.
        let prefix = if own.iter().any(|gate| gate.starts_with("kube:")) { "kube:" } else { "" };
        let is_set =
            |name: &str| own.iter().any(|gate| gate.trim_start_matches("kube:").split('=').next() == Some(name));
        let open = gates.iter().filter(|(name, _)| ![name.as_str(), "AllAlpha", "AllBeta"].into_iter().any(is_set));
        let mut open: Vec<String> = open.map(|(name, on)| format!("{prefix}{name}={on}")).collect();
        let flags = |gates: &[String]| -> Vec<String> {
            let gates = (!gates.is_empty()).then(|| format!("--feature-gates={}", gates.join(",")));
            emulation.iter().cloned().chain(gates).collect()
        };
        if open.is_empty() || self.accepts(&flags(&open)).await {
            return flags(&open);
        }
        // A vendor's API server has gates of its own, and one gate may need another, so this goes round until none is added.
        let mut taken = Vec::new();
        loop {
            let before = taken.len();
            for gate in std::mem::take(&mut open) {
                taken.push(gate);
                if !self.accepts(&flags(&taken)).await {
                    open.extend(taken.pop());
                }
            }
            if taken.len() == before {
                warn!("kube-scheduler does not take these feature gates of the API server: {}", open.join(","));
                return flags(&taken);
            }
        }
    }

    /// kube-scheduler checks its gates before it prints its version.
    async fn accepts(&self, added: &[String]) -> bool {
        let mut command = Command::new(&self.program);
        let output = command.arg("--version").args(&self.flags).args(added).kill_on_drop(true).output().await;
        output.is_ok_and(|output| output.status.success())
    }

    /// `None` unless the command names its port.
    pub fn probe(&self) -> Result<Option<Probe>> {
        let port = self.values("--secure-port").last().and_then(|port| port.parse().ok());
        let Some(port) = port.filter(|port| *port != 0) else { return Ok(None) };
        let host = self.values("--bind-address").last().and_then(|host| host.parse::<IpAddr>().ok());
        let host = host.filter(|host| !host.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let mut config = kube::Config::new(format!("https://{}", SocketAddr::new(host, port)).parse()?);
        // It makes its certificate itself, and is sent no credentials.
        config.accept_invalid_certs = true;
        // Otherwise the system's would be loaded, and the scheduler's image may have none.
        config.root_cert = Some(Vec::new());
        let route = if self.release.is_some_and(|release| release.minor < 31) { "/healthz" } else { "/readyz" };
        Ok(Some(Probe { client: ApiClient::new(kube::Client::try_from(config)?), route }))
    }
}

/// Asks kube-scheduler whether it has read all that it needs. Before 1.31 it tells only whether it is alive.
pub struct Probe {
    client: ApiClient,
    route: &'static str,
}

impl Probe {
    pub async fn passes(&self) -> bool {
        self.client.stream(Path::raw(self.route)).await.is_ok()
    }
}
