//! `berth meter`

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::logging::LogArgs;
use super::looking::{object_name, print_json};
use super::meter_source::{SourceArgs, duration};
use crate::cluster::connect::ClusterArgs;
use crate::licences::Meter;

#[derive(clap::Args)]
#[command(
    override_usage = "berth meter --server <NAME> --format <FORMAT> [OPTIONS] <-- COMMAND...|--url <URL>|--file <FILE>>"
)]
pub struct Args {
    /// Write a Reading for each Pool that has this outside.server
    #[arg(long, value_name = "NAME", value_parser = object_name, required_unless_present = "print")]
    server: Option<String>,
    /// How often to read
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = duration)]
    interval: Duration,
    /// After a release it reads sooner, but never twice within this time
    #[arg(long, default_value = "3s", value_name = "DURATION", value_parser = duration)]
    min_interval: Duration,
    /// Read once, as from cron
    #[arg(long, conflicts_with_all = ["interval", "print"])]
    once: bool,
    /// Print what the report says as JSON; this needs no cluster
    #[arg(long, conflicts_with = "interval")]
    print: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    source: SourceArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let (stop, repeats) = (super::stop_requested()?, !args.once && !args.print);
    // The site's command has a process group of its own, and is ended when this future is dropped.
    tokio::select! {
        () = stop => repeats.then_some(()).context("interrupted"),
        outcome = meter(args) => outcome,
    }
}

async fn meter(args: Args) -> Result<()> {
    let reader = args.source.reader()?;
    let Some(server) = args.server.filter(|_| !args.print) else {
        return print_json(&reader.take().await?.1.overview()?);
    };
    ensure!(args.once || reader.can_repeat(), "standard input holds one report; add --once");
    args.log.init();
    let meter = Meter { client: args.cluster.connect().await?.patient(), server: server.into(), reader };
    if args.once {
        return meter.once().await.map(|pools| tracing::debug!(?pools, "wrote their Readings"));
    }
    meter.run(args.interval, args.min_interval.min(args.interval)).await
}
