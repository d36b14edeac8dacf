//! The patch for a pod that asks. It only adds, and a second pass over its result adds nothing.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::review::Patch;
use super::variables::Variables;
use crate::api::keys::{ADMITTED_AT, MANAGED, is_output};
use crate::cluster::meta::null_as_default;
use crate::cluster::pod::Pod;

/// The containers' variables, which only admission needs.
#[derive(Deserialize)]
pub struct Editable {
    metadata: Option<serde::de::IgnoredAny>,
    spec: Containers,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Containers {
    #[serde(deserialize_with = "null_as_default")]
    containers: Vec<Container>,
    #[serde(deserialize_with = "null_as_default")]
    init_containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    #[serde(default, deserialize_with = "null_as_default")]
    env: Vec<Value>,
}

pub fn prepare(pod: &Pod, editable: &Editable, scheduler_name: &str, variables: &Variables, now: Timestamp) -> Patch {
    let mut patch = Patch::default();
    if pod.spec.scheduler_name != scheduler_name {
        patch.add(&["spec", "schedulerName"], scheduler_name);
    }
    annotate(&mut patch, pod, editable, now);
    mark(&mut patch, pod);
    for (list, containers) in
        [("initContainers", &editable.spec.init_containers), ("containers", &editable.spec.containers)]
    {
        for (index, container) in containers.iter().enumerate() {
            let index = index.to_string();
            let missing = variables
                .iter()
                .map(|(name, source)| (name, source.to_env(name)))
                .filter(|(name, env)| !container.settles(name, env));
            let missing: Vec<Value> = missing.map(|(_, env)| env).collect();
            if container.env.is_empty() {
                patch.add(&["spec", list, &index, "env"], missing);
                continue;
            }
            // In front, so that the container's own variables can refer to them.
            for (position, env) in missing.into_iter().enumerate() {
                patch.add(&["spec", list, &index, "env", &position.to_string()], env);
            }
        }
    }
    patch
}

impl Container {
    /// Whether the container has this variable already, or sets its own without building on ours.
    fn settles(&self, name: &str, ours: &Value) -> bool {
        let Some(first) = self.env.iter().find(|env| env["name"] == name) else { return false };
        first == ours || !first["value"].as_str().is_some_and(|value| value.contains(&format!("$({name})")))
    }
}

fn annotate(patch: &mut Patch, pod: &Pod, editable: &Editable, now: Timestamp) {
    match &pod.metadata.annotations {
        None if editable.metadata.is_none() => patch.add(&["metadata"], json!({"annotations": {ADMITTED_AT: now}})),
        None => patch.add(&["metadata", "annotations"], json!({ADMITTED_AT: now})),
        Some(annotations) => {
            // A copy of a bound pod must not start out with that pod's devices.
            for key in annotations.keys().filter(|key| is_output(key)) {
                patch.remove(&["metadata", "annotations", key]);
            }
            if !annotations.contains_key(ADMITTED_AT) {
                patch.add(&["metadata", "annotations", ADMITTED_AT], now);
            }
        }
    }
}

/// Adds the limit that makes the scheduler consult Berth.
fn mark(patch: &mut Patch, pod: &Pod) {
    let mut limits = pod.spec.containers.iter().filter_map(|container| container.resources.as_ref()?.limits.as_ref());
    let Some(first) = pod.spec.containers.first().filter(|_| !limits.any(|limits| limits.contains_key(MANAGED))) else {
        return;
    };
    match first.resources.as_ref().map(|resources| &resources.limits) {
        None => patch.add(&["spec", "containers", "0", "resources"], json!({"limits": {MANAGED: "0"}})),
        Some(None) => patch.add(&["spec", "containers", "0", "resources", "limits"], json!({MANAGED: "0"})),
        Some(Some(_)) => patch.add(&["spec", "containers", "0", "resources", "limits", MANAGED], "0"),
    }
}
