//! `berth supervise`, and `berth copy-self`, which brings it into kube-scheduler's container.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow};

use super::logging::LogArgs;
use crate::cluster::connect::ClusterArgs;
use crate::install::supervisor::{self, Supervisor};
use crate::runtime::Context;
use crate::server::listener::Listener;
use crate::server::probes;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// HTTP: /healthz, /readyz and /metrics
    #[arg(long, default_value = "0.0.0.0:8081", value_name = "ADDRESS")]
    probe_addr: SocketAddr,
    #[command(flatten)]
    supervisor: supervisor::Args,
    #[command(flatten)]
    log: LogArgs,
}

pub async fn run(args: Args) -> Result<()> {
    args.log.init();
    let stop = super::stop_requested()?;
    let (context, mut died) = Context::new(args.cluster.connect().await?);
    let mut supervisor = Supervisor::new(&context, args.supervisor).await?;
    Listener::bind("probe", args.probe_addr).await?.serve(&context.tasks, None, probes::routes(&context));
    let outcome = tokio::select! {
        () = stop => Ok(()),
        failure = supervisor.run() => failure,
        Some(task) = died.recv() => Err(anyhow!("the background task {task:?} stopped")),
    };
    supervisor.stop().await;
    outcome
}

#[derive(clap::Args)]
pub struct CopyArgs {
    /// The folder to which `berth` is copied
    dir: PathBuf,
}

/// Neither image has a shell or `cp`.
pub fn copy_self(CopyArgs { dir }: &CopyArgs) -> Result<()> {
    let copy = || -> Result<()> {
        // By renaming, since an earlier copy may be running.
        let staged = tempfile::NamedTempFile::new_in(dir)?;
        std::fs::copy(std::env::current_exe()?, staged.path())?;
        staged.persist(dir.join("berth"))?;
        Ok(())
    };
    copy().with_context(|| format!("cannot copy berth to {}", dir.display()))
}
