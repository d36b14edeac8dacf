//! A node as scheduling sees it, and the running total of what its pods request.

use serde::Deserialize;

use super::resources::Resources;
use crate::Name;
use crate::api::meta::null_as_default;
use crate::api::selector::Labels;
use crate::api::taint::Taint;
use crate::model::pod::{PodCondition, ResourceList};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub struct Node {
    pub name: Name,
    pub uid: Name,
    pub labels: Labels,
    /// A cordon is among them.
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    pub max_pods: i64,
    /// The node has stopped reporting, so its pods cannot be seen to end.
    pub unreachable: bool,
    /// 30 for a kubelet of release 1.30.
    pub kubelet_minor: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: WireMeta,
    spec: WireSpec,
    status: WireStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireMeta {
    name: Name,
    uid: Name,
    #[serde(deserialize_with = "null_as_default")]
    labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireSpec {
    unschedulable: bool,
    #[serde(deserialize_with = "null_as_default")]
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    node_info: WireInfo,
    #[serde(deserialize_with = "null_as_default")]
    allocatable: ResourceList,
    #[serde(deserialize_with = "null_as_default")]
    conditions: Vec<PodCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireInfo {
    kubelet_version: Name,
}

impl From<Wire> for Node {
    fn from(Wire { metadata, mut spec, status }: Wire) -> Self {
        if spec.unschedulable {
            spec.taints.push(Taint {
                key: "node.kubernetes.io/unschedulable".into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            });
        }
        Self {
            name: metadata.name,
            uid: metadata.uid,
            labels: metadata.labels,
            taints: spec.taints,
            allocatable: Resources::from_list(&status.allocatable),
            max_pods: status.allocatable.get("pods").map_or(0, |pods| pods.units()),
            kubelet_minor: status.node_info.kubelet_version.split('.').nth(1).and_then(|minor| minor.parse().ok()),
            unreachable: status.conditions.iter().any(|each| each.r#type == "Ready" && each.status == "Unknown"),
        }
    }
}

/// What the pods on one node request together. Wide enough that adding and removing is exact.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Load {
    pub pods: i64,
    pub milli_cpu: i128,
    pub memory: i128,
    pub ephemeral_storage: i128,
    scalars: Vec<(Name, i128)>,
}

impl Load {
    pub fn add(&mut self, pod: &Resources) {
        self.shift(pod, 1);
    }

    pub fn remove(&mut self, pod: &Resources) {
        self.shift(pod, -1);
    }

    pub fn scalar(&self, name: &str) -> i128 {
        self.scalars.iter().find(|(each, _)| each == name).map_or(0, |(_, amount)| *amount)
    }

    fn shift(&mut self, pod: &Resources, sign: i64) {
        let signed = |amount: i64| i128::from(amount) * i128::from(sign);
        self.pods += sign;
        self.milli_cpu += signed(pod.milli_cpu);
        self.memory += signed(pod.memory);
        self.ephemeral_storage += signed(pod.ephemeral_storage);
        for (name, amount) in &pod.scalars {
            match self.scalars.iter_mut().find(|(each, _)| each == name) {
                Some((_, total)) => *total += signed(*amount),
                None => self.scalars.push((name.clone(), signed(*amount))),
            }
        }
        self.scalars.retain(|(_, total)| *total != 0);
    }
}
