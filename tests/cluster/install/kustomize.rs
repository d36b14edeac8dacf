//! The life of `kubectl apply -k manifests/`, on a cluster whose own scheduler knows nothing of Berth.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::certificates::aged;
use super::pod::Pod;
use super::service::Service;
use super::*;

const NAMESPACE: &str = "berth-system";
const SECRET: &str = "berth-certificates";
const ACCOUNT: &str = "system:serviceaccount:berth-system:berth";

#[tokio::test]
async fn from_the_first_apply_to_the_last_delete() {
    let (cluster, service) = (Cluster::start().await, Service::start().await);
    let stock = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": cluster.plane.kubeconfig()},
    });
    let _default_scheduler = cluster.plane.start_scheduler(&stock).unwrap();
    let port = json!([{"op": "replace", "path": "/webhooks/0/clientConfig/service/port", "value": service.port}]);
    let patches = json!({"patches": [
        {"target": {"kind": "MutatingWebhookConfiguration"}, "patch": port.to_string()},
        {"patch": Service::external_name(NAMESPACE).to_string()},
    ]});
    let overlay = overlay(cluster.plane.dir(), &[], patches);
    cluster.kubectl(&["apply", "--warnings-as-errors", "-k", &overlay]).await.unwrap();
    cluster.create_soon(seats(2)).await;
    only_pods_that_ask_need_berth(&cluster, "first").await;

    let (one, two) = tokio::join!(Pod::of_deployment(&cluster, NAMESPACE), Pod::of_deployment(&cluster, NAMESPACE));
    tokio::join!(one.ready(), two.ready());
    service.route_to(&[&one.berth, &two.berth]);
    let holder = cluster.until_bound(&cluster.create_soon(asking_pod("holder")).await).await;
    assert_eq!(holder["spec"]["schedulerName"], "berth");
    cluster.create_soon(namespace("team")).await;
    let claim = cluster.create_soon(immediate_claim("team")).await;
    cluster.until(&claim, "the Claim's unit", |claim| claim["status"]["devices"].is_array()).await;
    permissions_are_narrow(&cluster).await;

    let holder = the_lease_leaves_a_dead_berth(&cluster, &service, [&one, &two], &holder).await;
    let three = without_a_failed_admission(&cluster, async |traffic| {
        renew_everything(&cluster, [&one, &two], traffic).await;
        roll(&cluster, &service, [&one, &two], traffic).await
    })
    .await;
    let holder = hand_over(&cluster, &holder, "after-the-update").await;
    [&one, &two, &three].into_iter().for_each(Pod::assert_permitted);

    let waiter = cluster.create_soon(asking_pod("waiter")).await;
    three.berth.process.kill();
    let lease = cluster.get("coordination.k8s.io/v1", "Lease", NAMESPACE, "berth-scheduler").await;
    cluster.until(&lease, "the Lease to be given up", |lease| text(&lease["spec"]["holderIdentity"]).is_empty()).await;
    only_pods_that_ask_need_berth(&cluster, "second").await;
    cluster.api.patch(&holder, json!({"metadata": {"labels": {"still": "editable"}}})).await.unwrap();
    cluster.remove(&holder).await;
    let with_cert_manager = start_on_cert_managers_secrets(&cluster).await;
    cluster.until_bound(&waiter).await;
    drop(with_cert_manager);

    // From here the webhook points at a real Service address, so no pod may ask for a unit.
    let bundle = ca_bundle(&cluster).await;
    cluster.kubectl(&["apply", "--warnings-as-errors", "-k", MANIFESTS]).await.unwrap();
    assert_eq!(ca_bundle(&cluster).await, bundle);
    assert_eq!(cluster.secret_file(NAMESPACE, SECRET, "ca.crt").await, bundle);
    uninstall(&cluster, &waiter).await;
}

async fn only_pods_that_ask_need_berth(cluster: &Cluster, round: &str) {
    let own_pods = || async { cluster.api.list("v1", "Pod", NAMESPACE, "").await.unwrap() };
    for old in own_pods().await {
        cluster.remove(&old).await;
    }
    let mut pods = until("Berth's own pods", || async { Some(own_pods().await).filter(|pods| pods.len() == 2) }).await;
    for namespace in ["kube-system", "default"] {
        pods.push(cluster.api.create(&plain_pod(namespace, round)).await.unwrap());
    }
    let bound = futures::future::join_all(pods.iter().map(|pod| cluster.until_bound(pod))).await;
    assert_ne!(node_of(&bound[0]), node_of(&bound[1]), "Berth's replicas share a node");
    assert_contains(cluster.api.create(&asking_pod(round)).await.unwrap_err(), "failed calling webhook");
}

async fn permissions_are_narrow(cluster: &Cluster) {
    for (user, role) in [("editor", "edit"), ("owner", "admin")] {
        let (role, user_flag) = (format!("--clusterrole={role}"), format!("--user={user}"));
        cluster.kubectl(&["create", "rolebinding", user, "--namespace=team", &role, &user_flag]).await.unwrap();
    }
    let may = async |user: &str, namespace: &str, request: &str| {
        let [verb, group, resource, subresource, name] = *request.split(',').collect::<Vec<_>>() else { panic!() };
        let attributes = json!({"namespace": namespace, "verb": verb, "group": group, "resource": resource, "subresource": subresource, "name": name});
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": {"user": user, "resourceAttributes": attributes}});
        cluster.api.create(&review).await.unwrap()["status"]["allowed"] == true
    };
    for user in ["editor", "owner"] {
        for request in ["create,berth.dev,claims,,", "list,berth.dev,claims,,"] {
            until("the roles to aggregate", || async { may(user, "team", request).await.then_some(()) }).await;
        }
        for request in ["patch,berth.dev,claims,status,", "create,berth.dev,holds,,", "patch,berth.dev,pools,,"] {
            assert!(!may(user, "team", request).await, "{user} may {request}");
        }
    }
    for request in [
        "update,,pods,,",
        "create,,pods,,",
        "create,,secrets,,",
        "get,,secrets,,other",
        "patch,,nodes,,",
        "patch,berth.dev,pools,,",
        "patch,resource.k8s.io,devicetaintrules,status,",
        "patch,admissionregistration.k8s.io,mutatingwebhookconfigurations,,other",
    ] {
        assert!(!may(ACCOUNT, NAMESPACE, request).await, "Berth may {request}");
    }

    let hold = cluster.api.list("berth.dev/v1", "Hold", "", "").await.unwrap().remove(0);
    let forged =
        json!({"apiVersion": "berth.dev/v1", "kind": "Hold", "metadata": {"name": "seats.9"}, "spec": hold["spec"]});
    let unmarked = json!({"metadata": {"finalizers": null}});
    assert_contains(cluster.api.create(&forged).await.unwrap_err(), "only Berth writes Holds");
    assert_contains(cluster.api.delete(&hold).await.unwrap_err(), "only Berth writes Holds");
    assert_contains(cluster.api.patch(&hold, unmarked.clone()).await.unwrap_err(), "only Berth writes Holds");
    cluster.api.patch(&hold, json!({})).await.unwrap();
    let edit = async |patch: Value| {
        let patch = format!("--patch={patch}");
        cluster
            .kubectl(&["--as=editor", "patch", "claims.berth.dev/bench", "--namespace=team", "--type=merge", &patch])
            .await
    };
    edit(json!({"metadata": {"labels": {"owner": "lab"}}})).await.unwrap();
    assert_contains(edit(unmarked).await.unwrap_err(), "keep the finalizer");
}

/// Ends the holder of the last seat, and waits until a new pod has that seat.
async fn hand_over(cluster: &Cluster, holder: &Value, to: &str) -> Value {
    let next = cluster.create_soon(asking_pod(to)).await;
    cluster.remove(holder).await;
    let next = cluster.until_bound(&next).await;
    assert_eq!(devices(&next, &seats(2)), devices(holder, &seats(2)));
    next
}

async fn the_lease_leaves_a_dead_berth(
    cluster: &Cluster,
    service: &Service,
    mut pods: [&Pod; 2],
    holder: &Value,
) -> Value {
    pods.sort_by_key(|pod| !pod.scheduler_log().to_lowercase().contains("successfully acquired lease"));
    let [leader, standby] = pods;
    assert_contains(leader.scheduler_log(), "berth-system/berth-scheduler");
    leader.berth.process.kill();
    service.route_to(&[&standby.berth]);
    let next = hand_over(cluster, holder, "after-the-crash").await;
    assert_contains(leader.scheduler_log(), "Berth is not ready");

    leader.berth.process.restart().unwrap();
    until("the scheduler to start again", || async {
        (metric(leader.scheduler.as_ref().unwrap(), "berth_scheduler_running").await == 1.0).then_some(())
    })
    .await;
    service.route_to(&[&leader.berth, &standby.berth]);
    next
}

/// Counts admissions.
struct Traffic(AtomicU32);

impl Traffic {
    async fn some_more(&self) {
        let enough = self.0.load(Ordering::Relaxed) + 20;
        until("more admissions", || async { (self.0.load(Ordering::Relaxed) >= enough).then_some(()) }).await;
    }
}

async fn without_a_failed_admission<T>(cluster: &Cluster, change: impl AsyncFnOnce(&Traffic) -> T) -> T {
    let traffic = Traffic(AtomicU32::new(0));
    let ask = async || {
        loop {
            // Several at once, so that the API server opens new connections as well as using old ones.
            let pod = asking_pod("load");
            for admitted in futures::future::join_all((0..4).map(|_| cluster.api.dry_run(&pod))).await {
                assert_eq!(admitted.unwrap()["spec"]["schedulerName"], "berth");
                traffic.0.fetch_add(1, Ordering::Relaxed);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let outcome = tokio::select! { outcome = change(&traffic) => outcome, () = ask() => unreachable!() };
    println!("{} admissions, none failed", traffic.0.into_inner());
    outcome
}

async fn ca_bundle(cluster: &Cluster) -> String {
    let configuration = cluster.get(ADMISSION, "MutatingWebhookConfiguration", "", "berth").await;
    decoded(&configuration["webhooks"][0]["clientConfig"]["caBundle"])
}

/// Moves the certificates' dates so that first a successor is due, and then its turn to sign.
async fn renew_everything(cluster: &Cluster, pods: [&Pod; 2], traffic: &Traffic) {
    let file = async |name| cluster.secret_file(NAMESPACE, SECRET, name).await;
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": NAMESPACE, "name": SECRET}});
    let store =
        async |bundle: String| cluster.api.patch(&secret, json!({"stringData": {"ca.crt": bundle}})).await.unwrap();
    let everyone_has_it = async || {
        let (bundle, leaf) = (file("ca.crt").await, file("tls.crt").await);
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("ca.crt"), &bundle).unwrap();
        for pod in pods {
            until("the replica to serve the Secret's certificate", || async {
                certificates::served(&pod.berth, dir.path()).await.filter(|served| *served == certificates::der(&leaf))
            })
            .await;
            until("the replica to trust the Secret's authorities", || async {
                (std::fs::read_to_string(pod.cert_dir.join("ca.crt")).ok()? == bundle).then_some(())
            })
            .await;
        }
        until("the caBundle", || async { (ca_bundle(cluster).await == bundle).then_some(()) }).await;
        traffic.some_more().await;
    };
    let (old_key, old_leaf) = (file("ca.key").await, file("tls.crt").await);
    let old = aged(&file("ca.crt").await, &old_key, -3_500, 150);
    store(old.clone()).await;
    cluster.until(&secret, "a successor", |secret| secret["data"]["next-ca.key"].is_string()).await;
    everyone_has_it().await;
    assert_eq!(file("tls.crt").await, old_leaf);

    let (successor, next_key) = (file("ca.crt").await.replace(&old, ""), file("next-ca.key").await);
    store(old + &aged(&successor, &next_key, -200, 3_450)).await;
    cluster.until(&secret, "the successor to sign", |secret| decoded(&secret["data"]["ca.key"]) == next_key).await;
    everyone_has_it().await;
    assert_ne!(file("tls.crt").await, old_leaf);
    for pod in pods {
        let restarted = || async { pod.scheduler_log().contains("to read the new authority").then_some(()) };
        until("kube-scheduler to be restarted", restarted).await;
    }
}

/// Replaces the pods. The Service goes on sending them connections for a while after SIGTERM.
async fn roll(cluster: &Cluster, service: &Service, old: [&Pod; 2], traffic: &Traffic) -> Pod {
    let new = Pod::of_deployment(cluster, NAMESPACE).await;
    new.ready().await;
    service.route_to(&[&old[0].berth, &old[1].berth, &new.berth]);
    old.into_iter().for_each(Pod::terminate);
    // The lag is bounded, so that on a slow machine it still ends within the shipped delay.
    let _ = tokio::time::timeout(Duration::from_secs(3), traffic.some_more()).await;
    service.route_to(&[&new.berth]);
    futures::future::join_all(old.map(Pod::until_ended_well)).await;
    traffic.some_more().await;
    new
}

/// cert-manager does not run here. These are the two Secrets that it would make.
async fn start_on_cert_managers_secrets(cluster: &Cluster) -> Pod {
    let read = |file: String| std::fs::read_to_string(cluster.plane.cert_dir().join(file)).unwrap();
    for (secret, stem) in [("berth-server", "tls"), ("berth-client", "client")] {
        let files = json!({"ca.crt": read("ca.crt".into()), "tls.crt": read(format!("{stem}.crt")), "tls.key": read(format!("{stem}.key"))});
        let metadata = json!({"namespace": NAMESPACE, "name": secret});
        cluster
            .create_soon(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": files}))
            .await;
    }
    let objects = rendered(json!({"certificates": {"source": "cert-manager"}})).await;
    Pod::start(cluster, NAMESPACE, &find(&objects, "Deployment", "berth").unwrap()["spec"]["template"]["spec"]).await
}

async fn uninstall(cluster: &Cluster, running: &Value) {
    let berth = async |arguments| cluster.run(BERTH.as_ref(), arguments).await;
    assert_contains(berth(&["uninstall"]).await.unwrap_err(), "would delete 1 pools, 1 claims, 2 holds");
    assert_contains(berth(&["uninstall", "--yes"]).await.unwrap(), "Deleted 1 pools, 1 claims, 2 holds");
    assert_contains(berth(&["uninstall", "--yes"]).await.unwrap(), "Deleted 0 pools");
    let left = cluster.leftovers().await;
    assert!(left.contains("clusterrole") && !left.contains("admission") && !left.contains("apiextensions"), "{left}");
    cluster.kubectl(&["delete", "-k", MANIFESTS, "--ignore-not-found", "--wait=false"]).await.unwrap();
    assert_eq!(cluster.leftovers().await, "");
    cluster.api.delete(&namespace("team")).await.unwrap();
    cluster.until(&namespace("team"), "the Claim's namespace to go", Value::is_null).await;
    assert!(cluster.api.reread(running).await.unwrap().unwrap()["metadata"]["deletionTimestamp"].is_null());
}
