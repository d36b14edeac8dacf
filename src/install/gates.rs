//! The API server's feature gates that bear on scheduling, which the second scheduler should share.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result};
use http_body_util::BodyExt;
use serde_json::Value;
use tracing::debug;

use crate::api::path::Path;
use crate::cluster::client::ApiClient;

pub type Gates = BTreeMap<String, bool>;

/// How the names of these gates start. Others are the API server's own business, and some would do
/// harm here: CoordinatedLeaderElection needs rights in kube-system.
const SCHEDULING: [&str; 18] = [
    "DRA",
    "DynamicResourceAllocation",
    "GangScheduling",
    "GenericWorkload",
    "InPlacePod",
    "MatchLabelKeysInPod",
    "MinDomainsInPodTopologySpread",
    "NodeDeclaredFeatures",
    "NodeInclusionPolicyInPodTopologySpread",
    "NominatedNodeNameForExpectation",
    "PodLevelResources",
    "SidecarContainers",
    "StorageCapacityScoring",
    "TaintTolerationComparisonOperators",
    "TopologyAwareWorkloadScheduling",
    "VolumeAttributesClass",
    "VolumeLimitScaling",
    "WorkloadAwarePreemption",
];

const READ_DEADLINE: Duration = Duration::from_secs(30);

/// The resource that a scheduler with this gate lists before it does anything, as group and name.
fn waits_for(gate: &str, minor: u16) -> Option<(&'static str, &'static str)> {
    match gate {
        "DynamicResourceAllocation" => Some(("resource.k8s.io", "resourceclaims")),
        "DRADeviceTaints" if minor < 35 => Some(("resource.k8s.io", "devicetaintrules")),
        "DRADeviceTaintRules" => Some(("resource.k8s.io", "devicetaintrules")),
        "GenericWorkload" => Some(("scheduling.k8s.io", "workloads")),
        "VolumeAttributesClass" => Some(("storage.k8s.io", "volumeattributesclasses")),
        _ => None,
    }
}

/// Leaves out a gate that is on while its API is off, since the scheduler would wait for that API for ever.
pub async fn read(client: &ApiClient, minor: u16) -> Result<Gates> {
    let mut gates = tokio::time::timeout(READ_DEADLINE, from_metrics(client)).await.context("timed out")??;
    let needs =
        gates.iter().filter(|(_, on)| **on).filter_map(|(gate, _)| Some((gate.clone(), waits_for(gate, minor)?)));
    for (gate, (group, resource)) in needs.collect::<Vec<_>>() {
        if !is_served(client, group, resource).await? {
            debug!("the feature gate {gate} is not passed on, since the cluster does not serve {resource}.{group}");
            gates.remove(&gate);
        }
    }
    Ok(gates)
}

/// Line by line, since the page of a large cluster has tens of megabytes.
async fn from_metrics(client: &ApiClient) -> Result<Gates> {
    let mut body = client.stream(Path::raw("/metrics")).await?;
    let (mut gates, mut line) = (Gates::new(), Vec::new());
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame?.into_data() else { continue };
        for part in data.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(part);
            if part.ends_with(b"\n") {
                gates.extend(str::from_utf8(&line).ok().and_then(parse));
                line.clear();
            }
        }
    }
    Ok(gates)
}

/// From a line such as `kubernetes_feature_enabled{name="DRADeviceTaints",stage="ALPHA"} 1`.
fn parse(line: &str) -> Option<(String, bool)> {
    let (labels, value) = line.strip_prefix("kubernetes_feature_enabled{")?.split_once("} ")?;
    let label =
        |key: &str| labels.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix("=\"")?.strip_suffix('"'));
    let (name, on) = (label("name")?, value.trim() == "1");
    // A stable gate is on anyway, and one from a later release cannot be set.
    let is_a_choice = match label("stage")? {
        "ALPHA" | "BETA" => true,
        "" => !on,
        _ => false,
    };
    let is_ours = SCHEDULING.iter().any(|start| name.starts_with(start)) && name.chars().all(char::is_alphanumeric);
    (is_a_choice && is_ours).then(|| (name.into(), on))
}

async fn is_served(client: &ApiClient, group: &str, resource: &str) -> Result<bool> {
    let path = Path::raw("/apis").join(group);
    let found: Value = client.get(path.clone()).await?.unwrap_or_default();
    for version in found["versions"].as_array().into_iter().flatten().filter_map(|each| each["version"].as_str()) {
        let list: Value = client.get(path.clone().join(version)).await?.unwrap_or_default();
        if list["resources"].as_array().into_iter().flatten().any(|each| each["name"] == resource) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_scheduling_gates_that_can_be_chosen_are_followed() {
        for (name, stage, value, followed) in [
            ("DRADeviceTaints", "ALPHA", 1, Some(true)),
            ("PodLevelResources", "BETA", 0, Some(false)),
            ("DynamicResourceAllocation", "", 0, Some(false)),
            ("SidecarContainers", "", 1, None),
            ("DRAExtendedResource", "PRE-ALPHA", 0, None),
            ("CoordinatedLeaderElection", "BETA", 1, None),
            ("DRA=true", "BETA", 1, None),
        ] {
            let line = format!("kubernetes_feature_enabled{{name=\"{name}\",stage=\"{stage}\"}} {value}\n");
            assert_eq!(parse(&line), followed.map(|on| (name.to_owned(), on)), "{line}");
        }
    }
}
