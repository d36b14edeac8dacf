//! Stands in for Rancher. Its API is that of Kubernetes, so the sandbox's API server holds the
//! Clusters and Machines, and a controller turns each pool's quantity into Machines and Nodes.

mod controller;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{ControlPlane, Objects};

/// On a Cluster, with any value: its machines are neither made nor removed.
pub const STALLED: &str = "sandbox.berth.dev/stalled";
/// In a pool's `machineDeploymentAnnotations`: its new machines `hang`, `fail` and are made again at once, or
/// `fail-and-stay`, as they do under Rancher's setting `delete-machine-on-failure-after`.
pub const NEW_MACHINES: &str = "sandbox.berth.dev/new-machines";
/// In the same place, with any value: its machines stay in Deleting, without their nodes.
pub const STUCK_DELETIONS: &str = "sandbox.berth.dev/stuck-deletions";
/// The cluster that the sandbox's own Berth scales.
pub const CLUSTER_NAME: &str = "sandbox";
pub const NAMESPACE: &str = "fleet-default";

const CLUSTER_VERSION: &str = "provisioning.cattle.io/v1";
const MACHINE_VERSION: &str = "cluster.x-k8s.io/v1beta1";
const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
const POOL_LABEL: &str = "rke.cattle.io/rke-machine-pool-name";
const SETTING: &str = "cluster.provisioning.cattle.io/autoscaler-";
const PERIOD: Duration = Duration::from_millis(250);

pub struct Rancher {
    /// For `--rancher-config`.
    pub config: PathBuf,
    _controller: AbortOnDropHandle<()>,
}

impl Rancher {
    /// Starts with one cluster, which has no machine pools.
    pub async fn start(plane: &ControlPlane) -> Result<Self> {
        let api = plane.objects().await?;
        let mut clusters = definition(CLUSTER_VERSION, "Cluster");
        clusters["spec"]["versions"][0]["subresources"] = json!({"status": {}});
        api.install_definitions(&[clusters, definition(MACHINE_VERSION, "Machine")]).await?;
        api.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})).await?;
        api.create(&cluster(CLUSTER_NAME, &[])).await?;
        let config = plane.unused_file("rancher", "json");
        std::fs::write(&config, format!("{:#}\n", self::config(plane, CLUSTER_NAME)))?;
        let controller = tokio::spawn(async move {
            loop {
                let clusters = api.list(CLUSTER_VERSION, "Cluster", NAMESPACE, "").await.unwrap_or_default();
                for cluster in clusters.iter().filter(|each| each["metadata"]["annotations"][STALLED].is_null()) {
                    // Whatever fails is tried again in the next round.
                    let _ = controller::reconcile(&api, cluster).await;
                }
                tokio::time::sleep(PERIOD).await;
            }
        });
        Ok(Self { config, _controller: AbortOnDropHandle::new(controller) })
    }
}

/// The content of `--rancher-config` for one of the clusters.
pub fn config(plane: &ControlPlane, cluster: &str) -> Value {
    json!({
        "url": format!("https://127.0.0.1:{}", plane.api_port),
        "token": plane.admin_token(),
        "caFile": plane.api_cert_dir().join(crate::install::certs::CA_CERT),
        "clusterName": cluster,
        "clusterNamespace": NAMESPACE,
    })
}

pub fn cluster(name: &str, pools: &[Value]) -> Value {
    json!({
        "apiVersion": CLUSTER_VERSION,
        "kind": "Cluster",
        "metadata": {"namespace": NAMESPACE, "name": name},
        "spec": {"rkeConfig": {"machinePools": pools}},
    })
}

/// A pool of workers with 4 CPUs each, annotated for scaling.
pub fn machine_pool(name: &str, quantity: u32, min: u32, max: u32) -> Value {
    let annotations = json!({
        format!("{SETTING}min-size"): min.to_string(),
        format!("{SETTING}max-size"): max.to_string(),
        format!("{SETTING}resource-cpu"): "4",
        format!("{SETTING}resource-memory"): "8Gi",
    });
    json!({"name": name, "quantity": quantity, "workerRole": true, "machineDeploymentAnnotations": annotations})
}

/// Changes a cluster's list of machine pools as a careful client does: whole, and again after a conflict.
pub async fn edit_pools(api: &Objects, cluster_name: &str, edit: impl Fn(&mut Vec<Value>)) -> Result<()> {
    super::wait_for("a turn to edit the machine pools", || async {
        let current = api.reread(&cluster(cluster_name, &[])).await?.context("no such cluster")?;
        let mut pools = pools_of(&current).to_vec();
        edit(&mut pools);
        let guard = json!({"resourceVersion": current["metadata"]["resourceVersion"]});
        match api.patch(&current, json!({"metadata": guard, "spec": {"rkeConfig": {"machinePools": pools}}})).await {
            Err(error) if Objects::status_of(&error) == Some(409) => Ok(None),
            other => other.map(|_| Some(())),
        }
    })
    .await
}

/// One machine pool as it is now.
pub async fn read_pool(api: &Objects, cluster_name: &str, pool: &str) -> Result<Value> {
    let current = api.reread(&cluster(cluster_name, &[])).await?.context("no such cluster")?;
    pools_of(&current).iter().find(|each| each["name"] == pool).cloned().context("no such machine pool")
}

/// A pool's machines, oldest first.
pub async fn machines(api: &Objects, cluster: &str, pool: &str) -> Result<Vec<Value>> {
    let selector = format!("{CLUSTER_LABEL}={cluster},{POOL_LABEL}={pool}");
    let mut machines = api.list(MACHINE_VERSION, "Machine", NAMESPACE, &selector).await?;
    machines.sort_by_key(|machine| machine["metadata"]["creationTimestamp"].to_string());
    Ok(machines)
}

fn definition(api_version: &str, kind: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap_or_default();
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    })
}

fn pools_of(cluster: &Value) -> &[Value] {
    cluster["spec"]["rkeConfig"]["machinePools"].as_array().map_or(&[], Vec::as_slice)
}
