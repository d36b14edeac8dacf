//! `berth what-if`

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::looking::{LookArgs, pool_name, show, view};
use crate::actions::borrow::seconds;
use crate::actions::history::Historian;
use crate::files::{read_text, read_text_from};
use crate::history::trace;
use crate::report::history::what_if::{Capacities, WhatIf};
use crate::report::view::View;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("demand").required(true), after_help = "Examples:
  berth what-if matlab --capacity 40,45,50
  berth what-if --trace jobs.csv --capacity 8,12,16")]
pub struct Args {
    /// Replay this pool's history
    #[arg(group = "demand", value_parser = pool_name)]
    pool: Option<String>,
    /// Replay a CSV file with the columns arrival, duration, count, and optionally namespace and priority; - is
    /// standard input. This needs no cluster
    #[arg(long, group = "demand", value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The capacities to try, as in 40,45,50 [default: some around today's, or up to the trace's peak]
    #[arg(long, value_name = "N,N,...")]
    capacity: Option<Capacities>,
    /// How much of the pool's history, as in 12h or 7d
    #[arg(long, default_value = "30d", value_name = "DURATION", value_parser = seconds, conflicts_with = "trace")]
    since: u32,
    #[command(flatten)]
    look: LookArgs,
}

pub async fn run(Args { pool, trace, capacity, since, look }: Args) -> Result<()> {
    let capacities = capacity.unwrap_or_default();
    let report = match trace {
        Some(path) => {
            let is_piped = path.as_os_str() == "-";
            let name = if is_piped { "standard input".into() } else { path.to_string_lossy() };
            let text = if is_piped { read_text_from(std::io::stdin(), &name) } else { read_text(&path) }?;
            WhatIf::of_trace(&trace::parse(&text).with_context(|| format!("cannot use {name}"))?, capacities)
        }
        None => {
            let historian = Historian::new(&look.cluster.connect().await?);
            historian.what_if(&pool.unwrap_or_default(), since, capacities).await?
        }
    };
    show(look.output, view(usize::MAX), &report, View::what_if)
}
