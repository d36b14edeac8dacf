//! `berth usage`

use anyhow::Result;

use super::looking::{pool_name, print_json, view};
use crate::actions::borrow::seconds;
use crate::actions::history::Historian;
use crate::cluster::connect::ClusterArgs;
use crate::report::history::usage::{By, FEW_STEPS};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth usage
  berth usage rigs --since 7d --by device
  berth usage --since 90d -o csv > usage.csv")]
pub struct Args {
    /// Only this pool
    #[arg(value_parser = pool_name)]
    pool: Option<String>,
    /// How far back, as in 12h or 7d
    #[arg(long, default_value = "30d", value_name = "DURATION", value_parser = seconds)]
    since: u32,
    /// What each row is. Days are those of UTC
    #[arg(long, default_value = "namespace", value_name = "WHAT")]
    by: By,
    /// How to print the answer
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Output,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
    Csv,
}

pub async fn run(Args { pool, since, by, output, cluster }: Args) -> Result<()> {
    let usage = Historian::new(&cluster.connect().await?).usage(pool, since, by, FEW_STEPS).await?;
    match output {
        Output::Json => print_json(&usage),
        Output::Csv => {
            usage.notes.iter().for_each(|note| eprintln!("note: {note}"));
            super::print(&usage.to_csv()?)
        }
        Output::Text => {
            let view = view(usize::MAX);
            super::print(&view.screen.paint(&view.usage(&usage)))
        }
    }
}
