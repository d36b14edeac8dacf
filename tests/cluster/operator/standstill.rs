//! What the commands say while `berth serve` hangs.

use crate::operator::{account, run};
use crate::support::*;

#[tokio::test]
async fn a_berth_that_hangs_is_the_cause_and_no_start_is_expected() {
    let lab = Lab::private(|_| {}).await;
    lab.node("n", json!({})).await;
    let pool = lab.pool("seats", json!({"capacity": 1, "maxHoldSeconds": 3_600})).await;
    lab.holder("holder", &pool, 1).await;
    lab.waiter("waiter", &pool, 1).await;
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]}]);
    let (kubeconfig, user) = (account(&lab, "engineer", rules).await, format!("--serviceaccount={}:engineer", lab.id));
    lab.kubectl(&["create", "clusterrolebinding", "user", "--clusterrole=berth-user", &user]).await.unwrap();
    let explain = ["explain", "-n", &lab.id, "waiter"];
    let until_told = async |part: &str| {
        until(part, || async { run(&kubeconfig, &explain).await.ok().filter(|told| told.contains(part)) }).await
    };
    until_told("expected to start").await;

    lab.sandbox.berth().process.pause();
    for told in [until_told("Berth is not running").await, lab.berth(&explain).await.unwrap()] {
        assert!(told.contains("kubectl get pods -n berth-system") && !told.contains("expected"), "{told}");
    }
    assert_contains(lab.berth(&["status"]).await.unwrap(), "Berth is not running");
    lab.sandbox.berth().process.resume();
    until_told("expected to start").await;
}
