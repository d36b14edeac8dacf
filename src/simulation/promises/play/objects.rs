//! A workload's steps as API objects.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::super::kueue;
use super::super::record::FIRST_PODS;
use super::super::workload::{Claim, Pod, Step, Workload, as_written};

pub(super) const BERTH: &str = "berth.dev/v1";

pub(super) struct Job {
    pub(super) object: Value,
    /// Locked while it is written, since the API server lets it only rise.
    pub(super) succeeded: tokio::sync::Mutex<u32>,
}

/// What must exist before the first step.
pub(super) fn scenery(workload: &Workload) -> Vec<Value> {
    let (mut namespaces, mut priorities) = (BTreeSet::from(["lab"]), BTreeSet::new());
    for (_, step) in &workload.steps {
        if let Step::Pod(Pod { namespace, .. }) | Step::Claim(Claim { namespace, .. }) = step {
            namespaces.insert(namespace);
        }
        if let Step::Pod(pod) = step {
            priorities.insert(pod.priority);
        }
    }
    let class =
        |value| object("scheduling.k8s.io/v1", "PriorityClass", "", &format!("p{value}"), "value", json!(value));
    let template = json!({"spec": {"containers": [{"name": "main", "image": "app"}]}});
    let check =
        object(kueue::API, "AdmissionCheck", "", kueue::CHECK, "spec", json!({"controllerName": "berth.dev/units"}));
    let keyed = workload.pools.values().filter(|spec| spec["secrets"].is_object());
    let key = |device: &Value| {
        let name = device["attributes"]["key"].as_str().unwrap_or_default();
        object("v1", "Secret", "lab", name, "data", json!({name: "a2V5"}))
    };
    let keys = Vec::from_iter(keyed.filter_map(|spec| spec["devices"].as_array()).flatten().map(key));
    let grant = |namespace: &&str| {
        let role = if *namespace == "lab" { "berth-read-device-secrets" } else { "berth-copy-device-secrets" };
        let role = json!({"kind": "ClusterRole", "name": role});
        let mut binding = object("rbac.authorization.k8s.io/v1", "RoleBinding", namespace, "keys", "roleRef", role);
        binding["subjects"] = json!([{"kind": "ServiceAccount", "namespace": "berth-system", "name": "berth"}]);
        binding
    };
    (namespaces.iter().map(|name| object("v1", "Namespace", "", name, "spec", json!({}))))
        .chain(namespaces.iter().map(grant))
        .chain(keys)
        .chain(priorities.into_iter().map(class))
        .chain([object("v1", "PodTemplate", "lab", "reset", "template", template), check])
        .chain(workload.teams.iter().map(|(name, spec)| object(BERTH, "Team", "", name, "spec", spec.clone())))
        .chain(workload.pools.iter().map(|(name, spec)| object(BERTH, "Pool", "", name, "spec", as_written(spec))))
        .collect()
}

pub(super) fn object(version: &str, kind: &str, namespace: &str, name: &str, field: &str, value: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": namespace, "name": name}, field: value})
}

/// Sets the fields whose values are not empty or zero.
pub(super) fn set<const N: usize>(object: &mut Value, fields: [(&str, Value); N]) {
    let is_set = |value: &Value| ![json!(0), json!("0"), json!(""), Value::Null].contains(value);
    fields.into_iter().filter(|(_, value)| is_set(value)).for_each(|(name, value)| object[name] = value);
}

impl Pod {
    pub(super) fn to_object(&self, name: &str, job: Option<&Job>) -> Value {
        let (priority, class) = (self.priority, format!("p{}", self.priority));
        let containers = json!([{"name": "main", "image": "app"}]);
        let mut spec = json!({"containers": containers, "priority": priority, "priorityClassName": class});
        let pin = (!self.node.is_empty()).then(|| json!({"kubernetes.io/hostname": self.node}));
        set(&mut spec, [("nodeSelector", json!(pin)), ("terminationGracePeriodSeconds", json!(self.grace))]);
        let instead = |pool| self.or.get(pool).map(|(other, count)| format!("|{other}={count}")).unwrap_or_default();
        let units = Vec::from_iter(self.units.iter().map(|(pool, count)| format!("{pool}={count}{}", instead(pool))));
        let mut annotations = json!({"sandbox.berth.dev/run-seconds": self.runs.to_string()});
        let asks = [
            ("berth.dev/units", json!(units.join(","))),
            ("berth.dev/claims", json!(self.claim)),
            ("berth.dev/hold-seconds", json!(self.limit.to_string())),
            ("berth.dev/gang-size", json!(self.gang.to_string())),
            ("berth.dev/same", json!(self.same.then_some("bench"))),
            ("berth.dev/keep-on-failure", json!(self.keeps.to_string())),
            ("sandbox.berth.dev/fails", json!(self.keeps.to_string())),
            ("sandbox.berth.dev/stop-seconds", json!(self.stops.to_string())),
        ];
        set(&mut annotations, asks);
        if !self.until.is_empty() {
            spec["containers"] = json!([{"name": "main", "image": "app"}, {"name": "step", "image": "app"}]);
            spec["restartPolicy"] = json!("Never");
            annotations[format!("until.berth.dev/{}", self.until)] = json!("step");
            annotations["sandbox.berth.dev/step-seconds"] = json!(format!("step={}", self.step));
        }
        for (pool, model) in &self.models {
            annotations[format!("select.berth.dev/{pool}")] = json!(format!("model={model}"));
        }
        let mut pod = object("v1", "Pod", &self.namespace, name, "spec", spec);
        let owner = |job: &Job| {
            let uid = &job.object["metadata"]["uid"];
            json!([{"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": uid, "controller": true}])
        };
        set(&mut pod["metadata"], [("annotations", annotations), ("ownerReferences", json!(job.map(owner)))]);
        pod
    }

    pub(super) fn to_workload(&self, job: &Job) -> Value {
        let template = self.to_object(&self.name, Some(job));
        let pods = json!({"name": "main", "count": self.gang.max(1), "template": template});
        let spec = json!({"priority": self.priority, "podSets": [pods]});
        let mut workload = object(kueue::API, "Workload", &self.namespace, &self.name, "spec", spec);
        let members = Vec::from_iter((0..self.gang).map(|index| self.member_name(index, 0)));
        let first_pods = if self.gang > 0 { members.join(",") } else { self.name.clone() };
        workload["metadata"]["annotations"] = json!({FIRST_PODS: first_pods});
        workload["metadata"]["ownerReferences"] = template["metadata"]["ownerReferences"].clone();
        workload
    }

    pub(super) fn member_name(&self, index: u32, attempt: u32) -> String {
        format!("{}-{index}-{attempt}", self.name)
    }
}
