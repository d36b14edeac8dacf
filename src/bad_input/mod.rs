//! Tests of the real routes against requests that are mangled, or at and past the stated limits.

mod fuzz;
mod limits;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};

use crate::admission::route::Routing;
use crate::simulation::replica::{Network, Replica};

const WEBHOOK: &str = "/mutate/pods";

/// The webhook's and the extender's routes, over a cluster in memory with one node, Pool and Claim.
struct Routes {
    router: Router,
    replica: Replica,
}

impl Routes {
    async fn start() -> Self {
        let network = Arc::new(Network::default());
        for (plural, namespace, object) in [
            ("nodes", "", crate::sandbox::pretend_node("n1")),
            ("namespaces", "", json!({"metadata": {"name": "a"}})),
            ("pools", "", json!({"metadata": {"name": "seats"}, "spec": {"capacity": 1_000, "env": {"AB": "c"}}})),
            ("claims", "a", json!({"metadata": {"name": "bench"}, "spec": {"pool": "seats"}})),
            ("pods", "a", pod("1")),
        ] {
            network.api.lock().create(plural, namespace, object).unwrap();
        }
        let replica = Replica::start(&network, "berth-system", 0);
        replica.allocator.store.synced().await;
        let webhook = crate::admission::pods::routes(
            &replica.allocator,
            Routing { scheduler_name: "berth".into(), no_extender: false, refuse_dra_pods: false },
        );
        Self { router: webhook.merge(crate::extender::routes(&replica.allocator, 0)), replica }
    }

    /// Fails unless the reply is JSON.
    async fn post(&self, route: &str, body: impl Into<Body>) -> (u16, Value) {
        let request = http::Request::post(route).body(body.into()).unwrap();
        let (head, body) = TowerToHyperService::new(self.router.clone()).call(request).await.unwrap().into_parts();
        (head.status.as_u16(), serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap())
    }
}

/// A pod with every kind of field that Berth reads.
fn pod(seats: &str) -> Value {
    let amounts = json!({"cpu": "500m", "memory": "1Gi", "berth.dev/seats": seats});
    let container = json!({"name": "main", "env": [{"name": "A", "value": "b"}], "envFrom": [{"prefix": "A", "secretRef": {"name": "s"}}], "resources": {"limits": amounts, "requests": amounts}});
    let sidecar = json!({"name": "side", "restartPolicy": "Always", "resources": {"requests": {"cpu": 1}}});
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]});
    json!({
        "metadata": {"namespace": "a", "name": "pod", "uid": "uid-4", "creationTimestamp": "2026-01-01T00:00:00Z", "annotations": {"note": "x"}},
        "spec": {
            "containers": [container],
            "initContainers": [sidecar],
            "overhead": {"cpu": "1e-1"},
            "priority": 5,
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
            "tolerations": [{"key": "k", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}],
        },
        "status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "berth: "}]},
    })
}

fn review(pod: Value) -> Value {
    json!({"request": {"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE", "namespace": "a", "object": pod}})
}
