//! Builds a `State` from objects as the API server would send them. Objects are named `namespace/name`.

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::api::hold::HoldSpec;
use crate::dispatch::State;
use crate::facts::Namespace;
use crate::model::pod::Pod;

const CREATED: &str = "2030-01-01T00:00:00Z";
const HELD_SINCE: &str = "2030-01-01T00:02:00Z";
/// Five minutes after everything was created, and three after every unit was taken.
pub const NOW: Timestamp = Timestamp::constant(1_893_456_300, 0);

/// Starts with the nodes `n1` and `n2`, and `dead`, which is unreachable.
pub struct Scene {
    pub state: State,
    pods: Vec<Value>,
    version: u64,
}

impl Default for Scene {
    fn default() -> Self {
        let mut state = State::new(Some(Default::default()));
        for name in ["n1", "n2", "dead"] {
            let mut node = crate::sandbox::pretend_node(name);
            if name == "dead" {
                node["status"]["conditions"][0]["status"] = json!("Unknown");
                node["spec"] = json!({"unschedulable": true});
            }
            state.edit().apply_node(parsed(node));
        }
        Self { state, pods: Vec::new(), version: 0 }
    }
}

fn parsed<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// Sets the fields of `more`, two levels deep.
pub fn with(mut object: Value, more: Value) -> Value {
    for (part, fields) in more.as_object().unwrap() {
        for (field, value) in fields.as_object().unwrap() {
            object[part][field] = value.clone();
        }
    }
    object
}

pub fn reference(id: &str) -> Value {
    let (namespace, name) = id.split_once('/').unwrap_or(("", id));
    json!({"namespace": namespace, "name": name, "uid": id})
}

impl Scene {
    fn object(&mut self, id: &str, spec: Value) -> Value {
        self.version += 1;
        if let Some((namespace, _)) = id.split_once('/') {
            self.state.edit().apply_namespace(namespace.into(), Namespace::default());
        }
        let stamps = json!({"metadata": {"resourceVersion": self.version.to_string(), "creationTimestamp": CREATED}});
        with(json!({"metadata": reference(id), "spec": spec}), stamps)
    }

    pub fn pool(&mut self, name: &str, spec: Value) -> &mut Self {
        let mut pool = self.object(name, spec.clone());
        let taints = spec["taints"].as_array().into_iter().flatten().cloned().map(|mut taint| {
            taint["firstSeen"] = json!(CREATED);
            taint
        });
        pool["status"] = json!({"taints": taints.collect::<Vec<_>>()});
        self.state.edit().apply_pool(parsed(pool));
        self
    }

    pub fn claim(&mut self, id: &str, pool: &str, spec: Value) -> &mut Self {
        let claim = with(self.object(id, spec), json!({"spec": {"pool": pool}}));
        self.state.edit().apply_claim(parsed(claim), Instant::now());
        self
    }

    /// An Immediate Claim that has one device.
    pub fn held_claim(&mut self, id: &str, pool: &str, device: &str, pods: &[&str]) -> &mut Self {
        let mut claim = self.object(id, json!({"pool": pool, "allocationMode": "Immediate"}));
        claim["status"] =
            json!({"devices": [device], "pods": pods.iter().map(|pod| reference(pod)).collect::<Vec<_>>()});
        self.state.edit().apply_claim(parsed(claim), Instant::now());
        self.hold(pool, device, json!({"holderKind": "Claim", "holder": reference(id)}))
    }

    /// One that is certain.
    pub fn booking(&mut self, id: &str, pool: &str, device: &str, start: Timestamp, seconds: u32) -> &mut Self {
        let spec = json!({"pool": pool, "allocationMode": "Immediate", "notBefore": start, "holdSeconds": seconds});
        let mut claim = self.object(id, spec);
        claim["status"] = json!({"bookedDevices": [device]});
        crate::clock::stop_at(NOW);
        self.state.edit().apply_claim(parsed(claim), Instant::now());
        self
    }

    pub fn hold(&mut self, pool: &str, device: &str, spec: Value) -> &mut Self {
        let scope = self.state.pools.get(pool).map(|pool| pool.spec.scope).unwrap_or_default();
        let base = json!({"spec": {"pool": pool, "scope": scope, "device": device, "holderKind": "Pod"}});
        let spec = with(base, json!({"spec": spec}))["spec"].take();
        let hold = self.object(&parsed::<HoldSpec>(spec.clone()).name(), spec);
        let hold = with(hold, json!({"metadata": {"creationTimestamp": HELD_SINCE}}));
        self.state.edit().apply_hold(parsed(hold), Instant::now());
        self
    }

    /// An admitted pod that no scheduler has tried.
    pub fn pod(&mut self, id: &str, pool: &str, count: usize, more: Value) -> &mut Self {
        let limits = json!({format!("berth.dev/{pool}"): count, "berth.dev/managed": 0});
        let spec =
            json!({"schedulerName": "berth", "containers": [{"resources": {"requests": limits, "limits": limits}}]});
        let pod = with(self.object(id, spec), more);
        self.state.edit().apply_pod(&parsed(pod.clone()));
        self.pods.push(pod);
        self
    }

    pub fn holder(&mut self, id: &str, pool: &str, devices: &[&str], node: &str) -> &mut Self {
        for device in devices {
            self.hold(pool, device, json!({"holder": reference(id), "nodeName": node}));
        }
        self.pod(id, pool, devices.len(), json!({"spec": {"nodeName": node}}))
    }

    /// A pod that Berth has refused. Those of one priority line up by name.
    pub fn waiter(&mut self, id: &str, pool: &str, count: usize, more: Value) -> &mut Self {
        self.pod(id, pool, count, with(refused("berth: no"), more))
    }

    pub fn planned(&mut self) -> &mut State {
        crate::clock::stop_at(NOW);
        self.state.plan(Instant::now());
        &mut self.state
    }

    pub fn find_pod(&self, id: &str) -> Pod {
        parsed(self.pods.iter().rfind(|pod| pod["metadata"]["uid"] == id).unwrap().clone())
    }
}

pub fn refused(message: &str) -> Value {
    json!({"status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}})
}
