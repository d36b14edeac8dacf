//! `berth uninstall`

use anyhow::{Result, ensure};

use crate::cluster::client::ApiClient;
use crate::cluster::connect::ClusterArgs;
use crate::install::uninstall;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Go ahead; without this, only say what would be deleted
    #[arg(long)]
    yes: bool,
    /// Delete nothing; once Berth is gone, take its finalizer off Holds and Claims
    #[arg(long)]
    finalizers_only: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.cluster.connect().await?.patient();
    if args.finalizers_only {
        ensure!(args.yes, "without its finalizer, a Claim can be deleted under its pods; pass --yes if Berth is gone");
        uninstall::remove_finalizers(&client).await?;
        return super::print("No Hold or Claim has Berth's finalizer now.\n");
    }
    let doomed = format!("{}, their definitions, and Berth's webhooks and policies", uninstall::census(&client).await?);
    if !args.yes {
        super::print(&left_waiting(&client).await?)?;
        anyhow::bail!("this would delete {doomed}; pods would keep running, uncounted. Pass --yes to go ahead");
    }
    uninstall::remove_everything(&client).await?;
    let waiting = left_waiting(&client).await?;
    super::print(&format!(
        "Deleted {doomed}.\n{waiting}If Berth's pods are still there, finish with one of:\n  \
         kubectl delete -k manifests/ --ignore-not-found\n  helm uninstall berth --namespace berth-system\n"
    ))
}

async fn left_waiting(client: &ApiClient) -> Result<String> {
    let pods = uninstall::awaiting_units(client).await?;
    if pods.is_empty() {
        return Ok(String::new());
    }
    let names = String::from_iter(pods.iter().map(|pod| format!("  {pod}\n")));
    Ok(format!(
        "These pods wait for units, and without Berth stay Pending. Take the asks out of their templates, and delete them:\n{names}"
    ))
}
