//! Who gets to see a pool's ConfigMap.

use super::*;
use crate::operator::{account, run};

#[tokio::test]
async fn whoever_may_use_a_pool_sees_its_parameters_and_only_a_reader_may_publish_them() {
    let lab = Lab::with_nodes(1).await;
    lab.create(config_map(&lab.id, "site", json!({"server": "a.lab"}))).await;
    let spec = json!({"capacity": 1, "parametersRef": {"namespace": lab.id, "name": "site"}, "namespaceSelector": {"matchLabels": {"lab": lab.id}}});
    let pool = lab.pool("rigs", spec).await;
    let rules = json!([{"apiGroups": ["berth.dev"], "resources": ["pools", "claims"], "verbs": ["*"]}]);
    let user = account(&lab, "user", rules).await;
    let borrow = ["borrow", name(&pool), "-n", &lab.id];
    assert_contains(
        until("the role", || async { run(&user, &borrow).await.ok() }).await,
        "export admin_server='a.lab'",
    );

    // Anyone may call the webhook, so its answer has no value from a ConfigMap.
    lab.create(config_map(&lab.id, "mine", json!({"mode": "private"}))).await;
    lab.claim("bench", &pool, json!({"parametersRef": {"name": "mine"}})).await;
    let answer = patch_for(&lab, &lab.pod_claiming("pod", "bench", json!({}))).await.to_string();
    assert!(answer.contains("admin_server") && answer.contains("user_mode"), "{answer}");
    assert!(!answer.contains("a.lab") && !answer.contains("private"), "{answer}");

    let who = format!("--as=system:serviceaccount:{}:user", lab.id);
    let edit = async |spec: Value| {
        lab.kubectl(&["patch", "pool", name(&pool), &who, "--type=merge", "-p", &json!({"spec": spec}).to_string()])
            .await
    };
    edit(json!({"capacity": 2})).await.unwrap();
    let refusal = edit(json!({"parametersRef": {"namespace": "kube-system", "name": "other"}})).await.unwrap_err();
    assert_contains(refusal, "needs the right to get that ConfigMap");
}

#[tokio::test]
async fn a_pod_gets_its_pools_parameters_before_scheduling_too_if_they_fit() {
    let lab = Lab::with_nodes(1).await;
    let site = lab.create(config_map(&lab.id, "site", json!({"server": "$(A) $$"}))).await;
    let spec =
        json!({"tokens": 2, "assign": "BeforeScheduling", "parametersRef": {"namespace": lab.id, "name": "site"}});
    let pool = lab.pool("seats", spec).await;
    let pod = lab.holder("pod", &pool, 1).await;
    assert_eq!(environment(&pod, &pod["spec"]["containers"][0])["admin_server"], "$(A) $$");
    lab.api.patch(&site, json!({"data": {"a": "x".repeat(125_000), "b": "x".repeat(125_000)}})).await.unwrap();
    let large = lab.pod_asking("large", &[(&pool, 1)], json!({}));
    assert_contains(lab.api.dry_run(&large).await.unwrap_err(), "limit of 256 KiB");
}
