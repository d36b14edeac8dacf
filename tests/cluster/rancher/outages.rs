//! Rancher is away, refuses the token or forbids a write, and Berth's own files are wrong.

use tonic::Code;

use super::grpc::{assert_fails, empty, node_ref};
use super::*;

#[tokio::test]
async fn a_refused_token_stops_only_scaling_and_a_new_one_needs_no_restart() {
    let lab = lab().await;
    let token_file = lab.sandbox.plane().unused_file("token", "txt");
    std::fs::write(&token_file, "token-old:expired").unwrap();
    let config =
        json!({"token": null, "tokenFile": token_file, "clusterName": "overridden", "clusterAPIVersion": "v1beta1"});
    let cluster = lab.id.clone();
    let served =
        Served::start_with(lab, &[machine_pool("w", 0, 0, 1)], config, &[("RANCHER_CLUSTER_NAME", &cluster)]).await;

    let autoscaler = served.autoscaler();
    for method in ["Refresh", "NodeGroups", "NodeGroupForNode"] {
        assert_fails(autoscaler.call(method, empty()).await, Code::FailedPrecondition, "refuses the token");
    }
    assert_eq!(served.berth.probe("/readyz").await.unwrap().0, 200);
    assert_eq!(metric(&served.berth, "berth_rancher_up").await, 0.0);

    std::fs::write(&token_file, format!("{}\n", served.lab.sandbox.plane().admin_token())).unwrap();
    autoscaler.resize("w", 1).await.unwrap();
    assert_eq!(metric(&served.berth, "berth_rancher_up").await, 1.0);
    let log = served.berth.process.log();
    assert!(!log.contains("token-old") && !log.contains(served.lab.sandbox.plane().admin_token()));
}

#[tokio::test]
async fn a_deletion_that_cannot_lower_the_quantity_leaves_no_mark() {
    let served = Served::start(&[machine_pool("w", 2, 0, 3)]).await;
    let machines = served.until_machines("w", 2, "Running").await;
    let role = served.lab.api.get("rbac.authorization.k8s.io/v1", "Role", rancher::NAMESPACE, &served.lab.id).await;
    let mut role = role.unwrap().unwrap();
    role["rules"][0]["verbs"] = json!(["get", "update"]);
    served.lab.api.patch(&role, json!({"rules": role["rules"]})).await.unwrap();
    let account = format!("--as=system:serviceaccount:{}:{}", rancher::NAMESPACE, served.lab.id);
    let cluster = format!("clusters.provisioning.cattle.io/{}", served.lab.id);
    let may_update = ["auth", "can-i", "update", &cluster, "-n", rancher::NAMESPACE, &account];
    until("the Role to take effect", || async { served.lab.kubectl(&may_update).await.ok() }).await;

    let outcome = served.autoscaler().delete("w", &[node_ref(&machines[1])]).await;
    assert_fails(outcome, Code::FailedPrecondition, "forbids `patch clusters`");
    assert_eq!(served.machines("w").await[1]["metadata"]["annotations"].as_object().map_or(0, |all| all.len()), 0);
    assert_eq!(served.quantity("w").await, 2);
}

#[tokio::test]
async fn an_authority_that_did_not_sign_ranchers_certificate_is_not_trusted() {
    let lab = lab().await;
    let config = json!({"caFile": lab.sandbox.plane().cert_dir().join("ca.crt")});
    let served = Served::start_with(lab, &[], config, &[]).await;
    assert_fails(served.autoscaler().call("Refresh", empty()).await, Code::Unavailable, "set caFile");
}

#[tokio::test]
async fn the_listener_needs_a_config() {
    let error = berth(&["serve", "--cert-dir=absent", "--autoscaler-addr=127.0.0.1:0"]).await.unwrap_err();
    assert_contains(error, "--rancher-config");
}

#[tokio::test]
async fn pods_are_admitted_and_bound_while_rancher_says_nothing() {
    // Takes connections and never answers.
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    std::fs::write(&file, json!({"url": url, "token": "t", "clusterName": "c"}).to_string()).unwrap();
    let lab =
        Lab::private(|options| options.serve_flags = vec![format!("--rancher-config={}", file.path().display())]).await;

    lab.node("n", json!({})).await;
    let slots = lab.pool("slots", json!({"scope": "Node", "capacity": 1})).await;
    let first = lab.holder("first", &slots, 1).await;
    let second = lab.waiter("second", &slots, 1).await;
    lab.finish(&first).await;
    lab.until_bound(&second).await;
    let berth = lab.sandbox.berth();
    until("the outage to be logged", || async { berth.process.log().contains("no answer from Rancher").then_some(()) })
        .await;
    assert_eq!(berth.probe("/readyz").await.unwrap().0, 200);
}
