//! `berth demo`

use anyhow::{Result, bail};

use super::sandbox::BinaryArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    binaries: BinaryArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let stop = super::stop_requested()?;
    tokio::select! {
        () = stop => bail!("interrupted"),
        told = async { crate::sandbox::demo::tell(args.binaries.options().await?).await } => told,
    }
}
