//! Watches that lag, expire and break.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::*;

#[tokio::test]
async fn a_hold_seen_before_its_pod_is_kept_until_the_pod_has_ended() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (leader, b) = tokio::join!(scene.leader(), scene.follower());
    leader.proxy.freeze(&["pods"]);
    let pod = scene.pod("pod").await;
    scene.insist(&b, &pod, "n1").await;
    until_asked_twice(&leader, "GET /pods/pod").await;
    scene.assert_sound(1).await;
    scene.remove(&pod).await;
    scene.assert_sound(0).await;
}

/// After that, whatever the replica made of the first answer has been done.
async fn until_asked_twice(replica: &Proxied, pattern: &'static str) {
    let calls = replica.proxy.count(pattern);
    until(&format!("{pattern} to be asked twice"), || async { (calls.get() >= 2).then_some(()) }).await;
}

#[tokio::test]
async fn a_claim_that_is_forced_away_keeps_its_units_even_for_a_pod_not_yet_seen() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (lab, (leader, b)) = (&scene.lab, tokio::join!(scene.leader(), scene.follower()));
    let claim = lab.claim("forced", &scene.pool, json!({})).await;
    leader.proxy.freeze(&["pods"]);
    let pod = scene.create(lab.pod_claiming("pod", "forced", json!({}))).await;
    scene.insist(&b, &pod, "n1").await;
    lab.api.delete(&claim).await.unwrap();
    lab.api.patch(&claim, json!({"metadata": {"finalizers": null}})).await.unwrap();
    lab.until_gone(&claim).await;
    until_asked_twice(&leader, "GET /pods?limit").await;
    leader.proxy.freeze(&[]);
    until_asked_twice(&leader, "GET /claims/forced").await;
    assert_eq!(lab.holds(&scene.pool).await.len(), 1);
    scene.remove(&pod).await;
    lab.until_holds(&scene.pool, 0).await;
}

#[tokio::test]
async fn admission_knows_a_pool_that_its_watch_has_yet_to_show() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (lab, replica) = (&scene.lab, scene.follower().await);
    replica.proxy.freeze(&["pools"]);
    let pod = lab.pod_asking("pod", &[(&lab.pool("new", json!({"capacity": 1})).await, 1)], json!({}));
    let request = json!({"request": {"uid": "u", "operation": "CREATE", "namespace": lab.id, "object": pod}});
    let response = &lab.webhook(&replica.replica).post("/mutate/pods", &request).await["response"];
    assert!(response["allowed"] == true && response["patch"].is_string(), "{response}");
}

#[tokio::test]
async fn a_waiter_is_bound_once_a_deletion_is_seen_however_late() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (lab, leader) = (&scene.lab, scene.leader().await);
    let _scheduler = lab.sandbox.plane().start_scheduler(&lab.sandbox.scheduler_config(&leader.replica)).unwrap();
    let ask = |pod| lab.create(admitted(lab.pod_asking(pod, &[(&scene.pool, 1)], json!({})), "berth"));
    let first = lab.until_bound(&ask("first").await).await;
    lab.api.delete_with(&first, json!({"gracePeriodSeconds": 30})).await.unwrap();
    let second = lab.until_refused(&ask("second").await, "no free unit").await;

    // The scheduler sees the deletion and tries again, too early. After that only Berth can bring the pod back.
    leader.proxy.freeze(&["pods"]);
    let tries = async || metric(&leader.replica, "berth_request_duration_seconds_count{route=\"/filter\"").await;
    let before = tries().await;
    scene.remove(&first).await;
    lab.api.patch(&second, json!({"metadata": {"labels": {"try": "again"}}})).await.unwrap();
    until("another try", || async { (tries().await > before).then_some(()) }).await;
    assert_eq!(scene.devices(&second).await, "");
    leader.proxy.freeze(&[]);
    lab.until_bound(&second).await;
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn state_is_rebuilt_after_a_lost_watch() {
    let scene = Scene::new(json!({"capacity": 2})).await;
    let (lab, (leader, b)) = (&scene.lab, tokio::join!(scene.leader(), scene.follower()));
    let (ended, stays, new) = tokio::join!(scene.pod("ended"), scene.pod("stays"), scene.pod("new"));
    scene.insist(&leader, &ended, "n1").await;
    scene.insist(&leader, &stays, "n1").await;
    scene.until_metric(&b, "used", 2).await;

    leader.proxy.freeze(&["pods", "holds", "pools", "claims", "nodes"]);
    lab.api.patch(&scene.pool, json!({"spec": {"capacity": 4}})).await.unwrap();
    assert_eq!(scene.insist(&b, &new, "n2").await, "2");
    scene.remove(&ended).await;
    // A namesake must not pass for the pod that ended.
    let namesake = scene.pod("ended").await;
    lab.node("n3", json!({})).await;
    b.proxy.freeze(&["holds"]);
    leader.proxy.expire_watches();
    lab.until_holds(&scene.pool, 2).await;
    scene.until_metric(&leader, "capacity", 4).await;
    scene.until_metric(&leader, "used", 2).await;

    // The follower never gets the event for that release.
    scene.until_metric(&b, "used", 3).await;
    b.proxy.expire_watches();
    scene.until_metric(&b, "used", 2).await;
    assert_eq!(scene.insist(&leader, &namesake, "n3").await, "0");
    scene.assert_sound(3).await;
}

#[tokio::test]
async fn a_replica_gives_out_nothing_until_it_has_listed_the_holds() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (a, pod) = tokio::join!(scene.follower(), scene.pod("pod"));
    let list = a.proxy.stall("GET /holds?limit");
    a.replica.process.restart().unwrap();
    list.arrived().await;
    let (status, page) = until("the probe listener", || async { a.replica.probe("/readyz").await.ok() }).await;
    assert_eq!(status, 503);
    assert_contains(page, "holds: not listed yet");
    assert_contains(scene.bind(&a, &pod, "n1").await.unwrap_err(), "still reading the cluster");
    list.release().await;
    assert_eq!(scene.insist(&a, &pod, "n1").await, "0");
}

/// A replica that takes no part in any scene, and so needs no turn.
async fn bystander() -> Proxied {
    Proxied::start(&Lab::on(sandbox().await).await, |proxy| proxy.always("GET /leases/", Fault::Refuse(503))).await
}

#[tokio::test]
async fn a_watch_that_stays_broken_shows_in_readyz() {
    let a = bystander().await;
    let broken = Arc::new(AtomicU32::new(1));
    let switch = broken.clone();
    a.proxy
        .rule(move |call| (call.is("GET /holds") && switch.load(Ordering::Relaxed) == 1).then_some(Fault::Refuse(403)));
    a.proxy.expire_watches();
    let unready = || async { a.replica.probe("/readyz").await.ok().filter(|(status, _)| *status == 503) };
    assert_contains(until("the replica to turn unready", unready).await.1, "holds: the watch is broken");
    assert_eq!(a.replica.probe("/healthz").await.unwrap().0, 200);
    broken.store(0, Ordering::Relaxed);
    a.replica.ready().await.unwrap();
}

#[tokio::test]
async fn a_watch_that_finds_etcd_restored_ends_and_takes_the_process_down() {
    let a = bystander().await;
    a.proxy.once("GET /holds?limit", Fault::Answer(json!({"metadata": {"resourceVersion": "1"}, "items": []})));
    // Again and again, because a replica is ready a moment before its watches are open.
    let exited = || async {
        a.proxy.expire_watches();
        a.replica.process.exit_status()
    };
    assert!(!until("the process to exit", exited).await.success());
    assert_contains(a.replica.process.log(), "gone back");
    assert_contains(a.replica.process.log(), "the background task \"holds\" stopped");
}
