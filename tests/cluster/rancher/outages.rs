//! Rancher is away, refuses the token or forbids a write, and Berth's own files are wrong.

use tonic::Code;

use super::grpc::{assert_fails, empty, node_ref};
use super::*;

#[tokio::test]
async fn a_refused_token_stops_only_scaling_and_a_new_one_needs_no_restart() {
    let lab = lab().await;
    let token_file = lab.sandbox.plane().unused_file("token", "txt");
    std::fs::write(&token_file, "token-old:scoped").unwrap();
    let config =
        json!({"token": null, "tokenFile": token_file, "clusterName": "overridden", "clusterAPIVersion": "v1beta1"});
    let cluster = lab.id.clone();
    let setup = Setup { config: Some(config), variables: &[("RANCHER_CLUSTER_NAME", &cluster)], flags: &[] };
    let served = Served::start_with(lab, &[machine_pool("w", 0, 0, 1)], setup).await;

    let autoscaler = served.autoscaler();
    for method in ["Refresh", "NodeGroups", "NodeGroupForNode"] {
        assert_fails(autoscaler.call(method, empty()).await, Code::FailedPrecondition, "No Scope");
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
async fn a_status_write_before_every_request_does_not_stop_a_resize() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let lab = lab().await;
    let relay = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = json!({"url": format!("https://{}", relay.local_addr().unwrap())});
    let (api, api_port) = (lab.api.clone(), lab.sandbox.plane().api_port);
    let cluster = rancher::cluster(&lab.id, &[]);
    tokio::spawn(async move {
        loop {
            let (mut from_berth, mut to_berth) = relay.accept().await.unwrap().0.into_split();
            let server = tokio::net::TcpStream::connect(("127.0.0.1", api_port)).await.unwrap();
            let ((mut from_server, mut to_server), api, cluster) = (server.into_split(), api.clone(), cluster.clone());
            tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_berth).await });
            tokio::spawn(async move {
                let mut bytes = vec![0; 1 << 16];
                while let Ok(length @ 1..) = from_berth.read(&mut bytes).await {
                    api.patch_status(&cluster, json!({"noise": fastrand::u32(..)})).await.unwrap();
                    to_server.write_all(&bytes[..length]).await.unwrap();
                }
            });
        }
    });
    let setup = Setup { config: Some(config), ..Setup::default() };
    let served = Served::start_with(lab, &[machine_pool("w", 0, 0, 1)], setup).await;
    served.autoscaler().resize("w", 1).await.unwrap();
    assert_eq!(served.quantity("w").await, 1);
    assert!(served.lab.reread(&served.cluster).await["status"]["noise"].is_number());
}

#[tokio::test]
async fn an_authority_that_did_not_sign_ranchers_certificate_is_not_trusted() {
    let lab = lab().await;
    let config = json!({"caFile": lab.sandbox.plane().cert_dir().join("ca.crt")});
    let served = Served::start_with(lab, &[], Setup { config: Some(config), ..Setup::default() }).await;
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
