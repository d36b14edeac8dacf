//! The API server rejects bad specs before Berth sees them.

mod decoding;
mod stored;

use crate::support::*;

async fn definitions(lab: &Lab) -> Vec<Value> {
    lab.api.list("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", "").await.unwrap()
}

fn pool(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": {"name": name}, "spec": spec})
}

#[tokio::test]
async fn bad_pools_are_rejected_with_the_fix() {
    let lab = Lab::shared().await;
    for (name, spec, cause) in [
        ("p", json!({}), "exactly one of"),
        ("p", json!({"unlimited": false}), "exactly one of"),
        ("p", json!({"capacity": 1, "unlimited": true}), "exactly one of"),
        ("p", json!({"capacity": -1}), "greater than or equal to 0"),
        ("p", json!({"capacity": 1, "scope": "Zone"}), "supported values"),
        ("p", json!({"scope": "Node", "devices": [{"name": "a"}]}), "needs a nodeName"),
        ("p", json!({"devices": [{"name": "a", "nodeName": "n"}]}), "none may have one"),
        ("p", json!({"devices": [{"name": "a"}, {"name": "a"}]}), "Duplicate value"),
        ("p", json!({"devices": [{"name": "a,b"}]}), "should match"),
        ("p", json!({"devices": [{"name": "a\u{202e}b"}]}), "should match"),
        ("p", json!({"devices": [{"name": "a\u{9b}b"}]}), "should match"),
        ("p", json!({"devices": [{"name": "a", "attributes": {"k": "\0"}}]}), "should match"),
        ("p", json!({"capacity": 1, "env": {"A": "a\n\0"}}), "should match"),
        ("p", json!({"capacity": 1, "maxPerNamespace": 9_999_999_999_u64}), "spec.maxPerNamespace"),
        ("p", json!({"capacity": 1, "env": {"A=B": ""}}), "variable's name"),
        (
            "p",
            json!({"capacity": 1, "nodeSelector": {"matchExpressions": [{"key": "k", "operator": "In"}]}}),
            "need values",
        ),
        ("managed", json!({"capacity": 1}), "reserved"),
        ("a.b", json!({"capacity": 1}), "DNS label"),
    ] {
        assert_contains(lab.api.dry_run(&pool(name, spec)).await.unwrap_err(), cause);
    }
}

#[tokio::test]
async fn scope_and_count_per_cannot_change() {
    let lab = Lab::shared().await;
    let pool = lab.create(pool(&lab.unique("fixed"), json!({"capacity": 1}))).await;
    for field in ["scope", "countPer"] {
        let error = lab.api.patch(&pool, json!({"spec": {field: "Node"}})).await.unwrap_err();
        assert_contains(error, &format!("{field} cannot change"));
    }
}

#[tokio::test]
async fn bad_claims_are_rejected() {
    let lab = Lab::shared().await;
    for (spec, cause) in [
        (json!({}), "spec.pool: Required"),
        (json!({"pool": "berth.dev/p"}), "should match"),
        (json!({"pool": "p", "count": 0}), "greater than or equal to 1"),
        (json!({"pool": "p", "count": 1_000_000_001}), "less than or equal to 1000000000"),
        (json!({"pool": "p", "allocationMode": "Now"}), "supported values"),
    ] {
        let claim = json!({"apiVersion": "berth.dev/v1", "kind": "Claim", "metadata": {"namespace": lab.id, "name": "c"}, "spec": spec});
        assert_contains(lab.api.dry_run(&claim).await.unwrap_err(), cause);
    }
}
