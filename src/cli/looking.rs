//! What the commands that only look have in common.

use anyhow::{Result, anyhow};
use serde::Serialize;

use crate::api::keys::is_object_name;
use crate::cluster::client::ApiError;
use crate::cluster::connect::ClusterArgs;
use crate::report::view::View;
use crate::terminal::{Screen, harmless, harmless_json};

#[derive(clap::Args)]
pub struct LookArgs {
    #[command(flatten)]
    pub cluster: ClusterArgs,
    #[arg(short, long, default_value = "text", value_name = "FORMAT", help = "How to print the answer")]
    pub output: Output,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Output {
    Text,
    Json,
}

/// The screen as it is now. Each table shows at most `rows`.
pub fn view(rows: usize) -> View {
    View { screen: Screen::detect(), now: jiff::Timestamp::now(), program: super::plugin::program(), rows }
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    super::print(&(harmless_json(&serde_json::to_string_pretty(report)?) + "\n"))
}

/// The error with its fix.
pub fn unreadable(error: ApiError) -> anyhow::Error {
    let fix = match error.code() {
        Some(401) => "log in again, or check the kubeconfig's user",
        Some(403) => {
            "this command needs get, list and watch on pods, nodes, namespaces and the berth.dev resources, in all namespaces"
        }
        Some(404) => "Berth is not installed in this cluster, so check --context",
        _ => "check --context, and that `kubectl version` reaches the cluster",
    };
    anyhow!("{}; {fix}", harmless(&error.to_string()))
}

/// Refuses at once what cannot be an object's name, and so can neither be found nor safely shown.
pub fn object_name(text: &str) -> Result<String, String> {
    if is_object_name(text) {
        Ok(text.into())
    } else {
        Err("a name has only lower-case letters, digits, '-' and '.'".into())
    }
}
