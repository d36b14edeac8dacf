//! What Rancher and its Cluster API controllers do with a cluster's machine pools, one step in each round.

use anyhow::Result;
use serde_json::{Value, json};

use super::{CLUSTER_LABEL, MACHINE_VERSION, NAMESPACE, NEW_MACHINES, POOL_LABEL, SETTING, STUCK_DELETIONS, pools_of};
use crate::sandbox::{Objects, pretend_node};

pub async fn reconcile(api: &Objects, cluster: &Value) -> Result<()> {
    let cluster_name = text(&cluster["metadata"]["name"]);
    let ours = api.list(MACHINE_VERSION, "Machine", NAMESPACE, &format!("{CLUSTER_LABEL}={cluster_name}")).await?;
    for pool in pools_of(cluster) {
        let quantity = pool["quantity"].as_u64().unwrap_or(1).min(1_000) as usize;
        // A machine counts until it is gone, so one that is being deleted is not replaced yet.
        let mut machines: Vec<&Value> =
            ours.iter().filter(|machine| machine["metadata"]["labels"][POOL_LABEL] == pool["name"]).collect();
        machines.sort_by_key(|machine| removal_order(machine));
        let surplus = machines.len().saturating_sub(quantity);
        for (rank, machine) in machines.iter().enumerate() {
            if is_deleting(machine) {
                tear_down(api, pool, machine).await?;
            } else if rank < surplus {
                api.delete(machine).await?;
            } else if machine["status"]["phase"] == "Provisioning" {
                provision(api, pool, machine).await?;
            }
        }
        for _ in machines.len()..quantity {
            api.create(&new_machine(cluster_name, text(&pool["name"]))).await?;
        }
    }
    let generation = &cluster["metadata"]["generation"];
    if cluster["status"]["observedGeneration"] != *generation {
        api.patch_status(cluster, json!({"observedGeneration": generation})).await?;
    }
    Ok(())
}

/// Those being deleted, then marked ones, then unhealthy ones, then the oldest.
fn removal_order(machine: &Value) -> (bool, bool, bool, &str) {
    let (metadata, status) = (&machine["metadata"], &machine["status"]);
    let unmarked = metadata["annotations"]["cluster.x-k8s.io/delete-machine"].is_null();
    let healthy = !status["nodeRef"].is_null() && status["failureReason"].is_null();
    (!is_deleting(machine), unmarked, healthy, text(&metadata["creationTimestamp"]))
}

fn is_deleting(machine: &Value) -> bool {
    !machine["metadata"]["deletionTimestamp"].is_null()
}

fn new_machine(cluster: &str, pool: &str) -> Value {
    let metadata = json!({
        "namespace": NAMESPACE,
        "generateName": format!("{cluster}-{pool}-"),
        "labels": {CLUSTER_LABEL: cluster, POOL_LABEL: pool},
        "finalizers": ["machine.cluster.x-k8s.io"],
    });
    json!({"apiVersion": MACHINE_VERSION, "kind": "Machine", "metadata": metadata, "status": {"phase": "Provisioning"}})
}

async fn provision(api: &Objects, pool: &Value, machine: &Value) -> Result<()> {
    let name = text(&machine["metadata"]["name"]);
    match text(&pool["machineDeploymentAnnotations"][NEW_MACHINES]) {
        "hang" => Ok(()),
        failing @ ("fail" | "fail-and-stay") => {
            // Rancher's deletion can come before the failure has been copied to the Machine.
            if failing == "fail" {
                api.delete(machine).await?;
            }
            let status = json!({"phase": "Failed", "failureReason": "CreateError", "failureMessage": "no quota"});
            api.patch(machine, json!({"status": status})).await.map(drop)
        }
        _ => {
            let node = node(name, pool);
            if api.reread(&node).await?.is_none() {
                api.create(&node).await?;
            }
            let status = json!({"phase": "Running", "nodeRef": {"name": name}});
            let joined = json!({"spec": {"providerID": node["spec"]["providerID"]}, "status": status});
            api.patch(machine, joined).await.map(drop)
        }
    }
}

async fn tear_down(api: &Objects, pool: &Value, machine: &Value) -> Result<()> {
    if machine["status"]["phase"] != "Deleting" {
        api.delete(&pretend_node(text(&machine["metadata"]["name"]))).await?;
        api.patch(machine, json!({"status": {"phase": "Deleting"}})).await?;
    } else if pool["machineDeploymentAnnotations"][STUCK_DELETIONS].is_null() {
        api.patch(machine, json!({"metadata": {"finalizers": null}})).await?;
    }
    Ok(())
}

fn node(name: &str, pool: &Value) -> Value {
    let mut node = pretend_node(name);
    node["metadata"]["annotations"] = json!({"cluster.x-k8s.io/machine": name});
    for (key, value) in pool["labels"].as_object().into_iter().flatten() {
        node["metadata"]["labels"][key] = value.clone();
    }
    node["spec"] = json!({"providerID": format!("rke2://{name}"), "taints": pool["taints"]});
    for resource in ["cpu", "memory", "ephemeral-storage"] {
        if let Some(amount) = pool["machineDeploymentAnnotations"].get(format!("{SETTING}resource-{resource}")) {
            node["status"]["capacity"][resource] = amount.clone();
            node["status"]["allocatable"][resource] = amount.clone();
        }
    }
    let pairs = |key: &str| {
        text(&pool["machineDeploymentAnnotations"][key]).split(',').filter_map(|pair| pair.trim().split_once('='))
    };
    for (key, value) in pairs("berth.dev/node-labels") {
        node["metadata"]["labels"][key] = value.into();
    }
    for (resource, amount) in pairs("berth.dev/node-resources") {
        node["status"]["capacity"][resource] = amount.into();
        node["status"]["allocatable"][resource] = amount.into();
    }
    node
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
