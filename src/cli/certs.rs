//! `berth certs`

use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::install::certs;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write ca.crt, tls.crt, tls.key, client.crt and client.key
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// Names and IP addresses by which callers reach Berth
    #[arg(long = "host", value_name = "HOST", num_args = 1.., value_delimiter = ',', value_parser = certs::host)]
    #[arg(default_values = ["localhost", "127.0.0.1"])]
    hosts: Vec<String>,
    /// How long the certificates last
    #[arg(long, default_value_t = 3650, value_parser = clap::value_parser!(u16).range(1..))]
    days: u16,
    /// Replace certificates that are already there
    #[arg(long)]
    force: bool,
}

pub fn run(Args { dir, hosts, days, force }: &Args) -> Result<()> {
    let files = certs::FILES;
    if let Some(existing) = files.iter().map(|file| dir.join(file)).find(|path| !force && path.exists()) {
        bail!("{} exists; choose another --dir, or pass --force and give callers the new ca.crt", existing.display());
    }
    certs::generate(dir, hosts, *days)?;
    super::print(&format!("wrote {} to {}\n", files.join(", "), dir.display()))
}
