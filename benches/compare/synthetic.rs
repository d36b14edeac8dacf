//! A stand-in API server that lists a very large cluster, made up as it goes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::body::Body;
use http::{StatusCode, Uri};
use serde_json::{Value, json};
use tokio::sync::Notify;

const PAGE: usize = 500;
const VERSION: &str = "1000";

pub struct Cluster {
    pub nodes: usize,
    pub pods: usize,
    /// The first pods each hold one unit.
    pub holds: usize,
    /// The last pods wait for a full pool, behind the gate.
    pub waiting: usize,
    /// Ends every watch with "too old", so that everything is listed again.
    pub expire: Notify,
    /// Watches begun on nodes, pods and Holds. Each follows a finished list.
    pub large_watches: AtomicUsize,
}

pub fn node_name(index: usize) -> String {
    format!("worker-{index:05}.east-1.compute.internal")
}

fn uid(kind: u8, index: usize) -> String {
    format!("{kind:08x}-0000-4000-8000-{index:012x}")
}

impl Cluster {
    pub fn routes(self: Arc<Self>) -> Router {
        Router::new().fallback(move |uri: Uri| async move { self.answer(&uri) })
    }

    fn answer(self: Arc<Self>, uri: &Uri) -> Result<Body, StatusCode> {
        let query: HashMap<_, _> = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect();
        let plural = uri.path().rsplit('/').next().unwrap_or_default();
        let (count, make): (usize, fn(&Self, usize) -> Value) = match plural {
            "nodes" => (self.nodes, Self::node),
            "pods" => (self.pods, Self::pod),
            "holds" => (self.holds, Self::hold),
            "pools" => (2, Self::pool),
            "namespaces" | "claims" | "pooltaints" | "resourcequotas" | "limitranges" | "teams" => (0, Self::pool),
            _ => return Err(StatusCode::NOT_FOUND),
        };
        if query.contains_key("watch") {
            self.large_watches.fetch_add((count > 2).into(), Ordering::SeqCst);
            return Ok(Body::from_stream(futures::stream::once(async move {
                self.expire.notified().await;
                Ok::<_, std::io::Error>(format!("{}\n", json!({"type": "ERROR", "object": {"code": 410}})))
            })));
        }
        let from: usize = query.get("continue").and_then(|token| token.parse().ok()).unwrap_or(0);
        let to = count.min(from + PAGE);
        let metadata =
            json!({"resourceVersion": VERSION, "continue": if to < count { to.to_string() } else { String::new() }});
        let mut page = json!({"metadata": metadata});
        page["items"] = (from..to).map(|index| make(&self, index)).collect();
        Ok(page.to_string().into())
    }

    fn pool(&self, index: usize) -> Value {
        if index > 0 {
            return json!({"metadata": {"name": "full", "uid": uid(0, 1), "resourceVersion": VERSION}, "spec": {"capacity": 0}});
        }
        let spec = json!({"scope": "Node", "capacity": 2 * self.holds / self.nodes, "nodeSelector": {"matchLabels": {"kubernetes.io/os": "linux"}}});
        json!({"metadata": {"name": "units", "uid": uid(0, 0), "resourceVersion": VERSION}, "spec": spec})
    }

    fn node(&self, index: usize) -> Value {
        let labels = json!({
            "kubernetes.io/hostname": node_name(index),
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": "amd64",
            "node.kubernetes.io/instance-type": "large",
            "topology.kubernetes.io/region": "east-1",
            "topology.kubernetes.io/zone": format!("east-1-{}", index % 3),
        });
        let room =
            json!({"cpu": "64", "memory": "256Gi", "ephemeral-storage": "500Gi", "hugepages-2Mi": "0", "pods": "110"});
        json!({"metadata": {"name": node_name(index), "uid": uid(1, index), "resourceVersion": VERSION, "labels": labels}, "status": {"allocatable": room}})
    }

    fn holder(index: usize) -> Value {
        json!({"namespace": format!("team-{}", index % 200), "name": format!("simulation-7d9f8c6b5d-{index:06}"), "uid": uid(2, index)})
    }

    /// Pods come in 500 sizes, with the tolerations that every pod is given.
    pub fn pod(&self, index: usize) -> Value {
        let mut metadata = Self::holder(index);
        metadata["resourceVersion"] = VERSION.into();
        metadata["creationTimestamp"] = "2026-01-01T00:00:00Z".into();
        let mut resources = json!({"requests": {"cpu": "100m", "memory": format!("{}Mi", 100 + index % 500)}});
        if index < self.holds {
            resources["limits"] = json!({"berth.dev/units": "1", "berth.dev/managed": "0"});
        }
        let waits = index >= self.pods - self.waiting;
        if waits {
            resources["limits"] = json!({"berth.dev/full": "1", "berth.dev/managed": "0"});
        }
        let tolerations = ["not-ready", "unreachable"]
            .map(|key| json!({"key": format!("node.kubernetes.io/{key}"), "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}));
        let container = json!({"name": "main", "image": "app", "resources": resources});
        if waits {
            let spec = json!({"containers": [container], "tolerations": tolerations, "schedulingGates": [{"name": "berth.dev/line"}]});
            let reason = json!({"type": "PodScheduled", "reason": "SchedulingGated", "message": "berth: pool full has no units"});
            return json!({"metadata": metadata, "spec": spec, "status": {"conditions": [reason]}});
        }
        let spec =
            json!({"nodeName": node_name(index % self.nodes), "containers": [container], "tolerations": tolerations});
        json!({"metadata": metadata, "spec": spec, "status": {"phase": "Running"}})
    }

    fn hold(&self, index: usize) -> Value {
        let (node, device) = (node_name(index % self.nodes), (index / self.nodes).to_string());
        let metadata =
            json!({"name": format!("units.{device}.{node}"), "uid": uid(3, index), "resourceVersion": VERSION});
        let spec = json!({"pool": "units", "scope": "Node", "device": device, "nodeName": node, "holderKind": "Pod", "holder": Self::holder(index)});
        json!({"metadata": metadata, "spec": spec})
    }
}
