//! Who gets to see a pool's ConfigMap.

use super::*;
use crate::operator::{account, run};

#[tokio::test]
async fn whoever_may_use_a_pool_sees_its_parameters_and_only_a_reader_may_publish_them() {
    let lab = Lab::shared().await;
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

    let metadata = json!({"namespace": "default", "name": "nosy", "annotations": {"berth.dev/parameters": ""}});
    let elsewhere =
        json!({"apiVersion": "berth.dev/v1", "kind": "Claim", "metadata": metadata, "spec": {"pool": name(&pool)}});
    assert_contains(lab.api.dry_run(&elsewhere).await.unwrap_err(), "may not use pool");

    let who = format!("--as=system:serviceaccount:{}:user", lab.id);
    let edit = async |spec: Value| {
        lab.kubectl(&["patch", "pool", name(&pool), &who, "--type=merge", "-p", &json!({"spec": spec}).to_string()])
            .await
    };
    edit(json!({"capacity": 2})).await.unwrap();
    let refusal = edit(json!({"parametersRef": {"namespace": "kube-system", "name": "other"}})).await.unwrap_err();
    assert_contains(refusal, "needs the right to get that ConfigMap");
}
