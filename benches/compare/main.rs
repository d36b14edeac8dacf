//! Runs Berth beside its peers on a real control plane. `docs/performance.md` has the method.

mod chart;
mod evict;
mod handoff;
mod harness;
mod large;
mod peers;
mod results;
mod synthetic;
mod throughput;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use self::results::Results;
use self::throughput::{Contender, Work};

#[derive(Parser)]
struct Args {
    /// [default: all of them]
    scenarios: Vec<Scenario>,
    /// How often each contender runs; they take turns
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Divide every size by each of these
    #[arg(long, default_value = "1,10", value_delimiter = ',')]
    shrink: Vec<std::num::NonZeroUsize>,
    /// Run only these in slots and seats
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// Draw the pods/s figures into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// 500 nodes with 4 slots each, 2,000 pods
    Slots,
    /// One cluster-wide pool, 500 nodes, 1,000 pods
    Seats,
    /// A unit is freed while 1,000 pods wait
    Handoff,
    /// 5,000 nodes, 150,000 pods and 50,000 Holds in memory
    Large,
    /// 1,000 pods on a tainted device
    Evict,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let scenarios = if args.scenarios.is_empty() { Scenario::value_variants() } else { &args.scenarios };
    let contenders = if args.only.is_empty() { Contender::value_variants() } else { &args.only };
    let mut results = Results::default();
    for scenario in scenarios {
        for shrink in args.shrink.iter().map(|shrink| shrink.get()) {
            for _ in 0..args.rounds {
                match scenario {
                    Scenario::Slots => throughput::round(Work::slots(shrink), contenders, &mut results).await?,
                    Scenario::Seats => throughput::round(Work::seats(shrink), contenders, &mut results).await?,
                    Scenario::Handoff => handoff::round(shrink, &mut results).await?,
                    Scenario::Large => large::round(shrink, &mut results).await?,
                    Scenario::Evict => evict::round(shrink, &mut results).await?,
                }
            }
        }
    }
    println!("{}\n\n{}", harness::versions().await?, results.table());
    if let Some(path) = args.chart {
        std::fs::write(path, chart::draw(&results, &[Work::slots(1).title, Work::seats(1).title]))?;
    }
    Ok(())
}
