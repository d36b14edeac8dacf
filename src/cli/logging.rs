//! Structured logs on standard error.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

#[derive(clap::Args)]
pub struct LogArgs {
    /// The least severe messages to log; RUST_LOG refines it by module
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
    /// [default: text on a terminal, otherwise json]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum LogFormat {
    Json,
    Text,
}

impl LogArgs {
    pub fn init(&self) {
        // The client's own reports repeat ours, and its debug output can quote credentials.
        let refinements = std::env::var("RUST_LOG").unwrap_or_default();
        let filter = EnvFilter::new(format!("warn,berth={},{refinements},kube_client=off", self.log_level));
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
        let terminal = std::io::stderr().is_terminal();
        match self.log_format.unwrap_or(if terminal { LogFormat::Text } else { LogFormat::Json }) {
            LogFormat::Json => logs.json().flatten_event(true).init(),
            LogFormat::Text => logs.with_ansi(terminal && std::env::var_os("NO_COLOR").is_none()).init(),
        }
    }
}
