//! What the Helm chart takes from the code: the files in `manifests/chart/generated`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::scheduler::SchedulerConfig;
use super::volume_admission::{self, Scope, can_be_located};
use super::{Format, WebhookTarget, pod_admission, render};
use crate::volumes::Providers;
use crate::volumes::volume::IN_TREE;

/// Each file's name and text.
pub fn files() -> Result<Vec<(&'static str, String)>> {
    // With no address, each webhook's `url` is its route. The chart points that at its Service.
    let target = WebhookTarget { url: String::new(), ca_bundle: String::new() };
    let scheduler = SchedulerConfig {
        url: "https://127.0.0.1:8444",
        cert_dir: Path::new("/var/run/berth/certs"),
        scheduler_name: "berth",
        namespace: "berth-system",
        kubeconfig: None,
        ignored: &Default::default(),
    };
    let files = [
        ("crds.yaml", crate::api::definitions()),
        ("pod-admission.yaml", pod_admission::objects(&target)),
        ("volume-admission.yaml", vec![volume_admission::configuration(&target, &Scope([].into()))]),
        ("volume-clauses.yaml", vec![volume_clauses()?]),
        ("scheduler.yaml", vec![scheduler.to_json()]),
    ];
    files.into_iter().map(|(name, objects)| Ok((name, render(&objects, Format::Yaml)?))).collect()
}

/// The CEL that each provider or driver adds to the volume webhooks' first match condition.
fn volume_clauses() -> Result<Value> {
    let always = can_be_located(&Scope([].into()));
    let clause = |driver: &str| can_be_located(&Scope([driver.into()].into())).replacen(&always, "", 1);
    let mut providers = BTreeMap::new();
    for name in ["aws", "gce", "azure"] {
        let provider: Providers = name.parse().map_err(anyhow::Error::msg)?;
        providers.insert(name, provider.drivers().map(clause).collect::<String>());
    }
    let in_tree = IN_TREE.iter().flat_map(|source| [source.field].into_iter().chain(source.driver));
    let drivers: BTreeMap<&str, String> = in_tree.map(|name| (name, clause(name))).collect();
    Ok(json!({"providers": providers, "drivers": drivers, "otherDriver": clause("DRIVER")}))
}
