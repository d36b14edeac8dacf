//! A binder against a clearer, and against a network that loses replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;

use super::*;

#[tokio::test]
async fn one_device_goes_to_one_of_fifty_callers_whose_watches_lag() {
    let scene = Scene::new(json!({"devices": [{"name": "only"}]})).await;
    let replicas = <[Proxied; 2]>::from(scene.followers().await);
    replicas.iter().for_each(|each| each.proxy.freeze(&["pods", "holds"]));
    let names: Vec<String> = (0..50).map(|index| format!("p{index}")).collect();
    let pods = join_all(names.iter().map(|pod| scene.pod(pod))).await;
    let schedule = async |(index, pod): (usize, &Value)| {
        let (through, node) = (&replicas[index % 2], ["n1", "n2"][index / 2 % 2]);
        let question = json!({"Pod": pod, "NodeNames": [scene.lab.unique(node)]});
        assert_eq!(scene.lab.extender(&through.replica).post("/filter", &question).await["Error"], "");
        scene.bind(through, pod, node).await
    };
    let outcomes = join_all(pods.iter().enumerate().map(schedule)).await;
    assert_eq!(outcomes.iter().flatten().count(), 1, "{outcomes:?}");
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn a_lost_binding_reply_keeps_the_unit_and_a_repeat_succeeds() {
    let scene = Scene::new(json!({"capacity": 2})).await;
    let (a, b) = scene.followers().await;
    let pod = scene.pod("pod").await;
    a.proxy.freeze(&["pods"]);
    a.proxy.once("POST /binding", Fault::DropReply);
    // From then on the pod cannot be read either, so the replica cannot learn what happened.
    let blind = Arc::new(AtomicBool::new(false));
    let blinded = blind.clone();
    a.proxy.rule(move |call| {
        blinded.fetch_or(call.is("POST /holds"), Ordering::Relaxed);
        (call.is("GET /pods/pod") && blinded.load(Ordering::Relaxed)).then_some(Fault::Refuse(503))
    });
    assert_contains(scene.bind(&a, &pod, "n1").await.unwrap_err(), "503");
    assert_eq!((scene.devices(&pod).await.as_str(), scene.lab.holds(&scene.pool).await.len()), ("0", 1));

    blind.store(false, Ordering::Relaxed);
    assert_eq!((scene.insist(&a, &pod, "n1").await.as_str(), scene.bind(&b, &pod, "n1").await), ("0", Ok(())));
    assert_contains(scene.bind(&b, &pod, "n2").await.unwrap_err(), "already bound");
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn a_lost_reply_to_a_hold_does_not_count_the_pod_twice() {
    let scene = Scene::new(json!({"capacity": 2})).await;
    let a = scene.follower().await;
    a.proxy.freeze(&["holds"]);
    a.proxy.once("POST /holds", Fault::DropReply);
    assert_eq!(scene.insist(&a, &scene.pod("pod").await, "n1").await, "0");
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn a_refused_binding_returns_the_unit_at_once() {
    let scene = Scene::new(json!({"capacity": 1, "releaseDelaySeconds": 600})).await;
    let a = scene.follower().await;
    a.proxy.once("POST /binding", Fault::Refuse(403));
    assert_contains(scene.bind(&a, &scene.pod("refused").await, "n1").await.unwrap_err(), "403");
    assert!(scene.lab.holds(&scene.pool).await.is_empty());
    assert_eq!(scene.insist(&a, &scene.pod("next").await, "n1").await, "0");
    scene.assert_sound(1).await;
}

/// Replica `a` takes the unit and pauses with its Binding under way. The leader clears the Hold and
/// gives the unit to another pod. Returns the status that the Binding then gets.
async fn bind_after_a_pause(scene: &Scene, a: &Proxied) -> u16 {
    let (first, second, leader) = tokio::join!(scene.pod("first"), scene.pod("second"), scene.leader());
    let binding = a.proxy.stall("POST /binding");
    let meanwhile = async {
        binding.arrived().await;
        a.replica.process.pause();
        scene.lab.until_holds(&scene.pool, 0).await;
        assert_eq!(scene.insist(&leader, &second, "n2").await, "0");
        a.replica.process.resume();
        binding.release().await
    };
    tokio::join!(scene.bind(a, &first, "n1"), meanwhile).1
}

#[tokio::test]
async fn a_paused_replica_cannot_bind_with_a_cleared_hold() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let a = scene.follower().await;
    a.proxy.freeze(&["pods", "holds"]);
    assert_eq!(bind_after_a_pause(&scene, &a).await, 409);
    assert_contains(scene.bind(&a, &scene.pod("third").await, "n1").await.unwrap_err(), "no free unit");
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn the_checker_catches_an_unconditional_binding() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let a = scene.follower().await;
    a.proxy.rule(|call| call.is("POST /binding").then(|| call.drop_version()).and(None));
    assert_eq!(bind_after_a_pause(&scene, &a).await, 201);
    assert_contains(scene.witness.verdict(&scene.lab).await.unwrap_err(), "has two holders");
}

#[tokio::test]
async fn a_binder_that_reads_the_pod_again_checks_its_holds_again() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (a, b) = scene.followers().await;
    let (first, second) = tokio::join!(scene.pod("first"), scene.pod("second"));
    // To the end, its cache says that the first pod has the Hold.
    a.proxy.freeze(&["holds"]);
    let binding = a.proxy.stall("POST /binding");
    b.proxy.always("POST /pods/first/binding", Fault::Refuse(403));
    let meanwhile = async {
        binding.arrived().await;
        scene.bind(&b, &first, "n1").await.unwrap_err();
        scene.insist(&b, &second, "n1").await;
        assert_eq!(binding.release().await, 409);
    };
    tokio::join!(scene.bind(&a, &first, "n1"), meanwhile).0.unwrap_err();
    assert_eq!(scene.devices(&first).await, "");
    scene.assert_sound(1).await;
}

/// Replica `a` gives up a bind and fences the pod. Before it removes the Hold, `b` adopts it.
/// Returns the status that the removal gets.
async fn adopt_before_the_removal(scene: &Scene, a: &Proxied, b: &Proxied) -> u16 {
    let pod = scene.pod("pod").await;
    a.proxy.once("POST /binding", Fault::Refuse(403));
    let fence = a.proxy.stall("PATCH /pods/pod/status");
    let meanwhile = async {
        fence.arrived().await;
        let removal = a.proxy.stall(&scene.hold_patch());
        fence.release().await;
        removal.arrived().await;
        assert_eq!(scene.insist(b, &pod, "n1").await, "0");
        removal.release().await
    };
    tokio::join!(scene.bind(a, &pod, "n1"), meanwhile).1
}

#[tokio::test]
async fn a_hold_that_a_retry_has_adopted_is_not_cleared() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (a, b) = scene.followers().await;
    assert_eq!(adopt_before_the_removal(&scene, &a, &b).await, 409);
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn the_checker_catches_an_unconditional_removal() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (a, b) = scene.followers().await;
    a.proxy.rule(|call| call.is("PATCH /holds/").then(|| call.drop_version()).and(None));
    assert_eq!(adopt_before_the_removal(&scene, &a, &b).await, 200);
    assert_contains(scene.witness.verdict(&scene.lab).await.unwrap_err(), "without a Hold");
}

#[tokio::test]
async fn a_hold_that_has_been_cleared_is_not_adopted() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (a, b) = scene.followers().await;
    let pod = scene.pod("pod").await;
    a.proxy.once("POST /binding", Fault::Refuse(403));
    let (fence, adoption) = (a.proxy.stall("PATCH /pods/pod/status"), b.proxy.stall(&scene.hold_patch()));
    let give_up = async {
        scene.bind(&a, &pod, "n1").await.unwrap_err();
        assert_eq!(adoption.release().await, 404);
    };
    let retry = async {
        fence.arrived().await;
        tokio::join!(scene.insist(&b, &pod, "n1"), async {
            adoption.arrived().await;
            fence.release().await
        })
    };
    assert_eq!(tokio::join!(give_up, retry).1, ("0".into(), 200));
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn two_pods_that_each_get_half_give_it_back_and_then_take_turns() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let other = scene.lab.pool("q", json!({"capacity": 1})).await;
    scene.witness.judge(&other);
    let (a, b) = scene.followers().await;
    let both = |pod| scene.create(scene.lab.pod_asking(pod, &[(&scene.pool, 1), (&other, 1)], json!({})));
    let (x, y) = tokio::join!(both("x"), both("y"));
    let stalls = [(&a, &other), (&b, &scene.pool)].map(|(replica, pool)| {
        replica.proxy.freeze(&["holds"]);
        replica.proxy.stall(&format!("POST \"pool\":\"{}\"", name(pool)))
    });
    let cross = async {
        tokio::join!(scene.lab.until_holds(&scene.pool, 1), scene.lab.until_holds(&other, 1));
        assert!(join_all(stalls.iter().map(|stall| stall.release())).await.contains(&409));
    };
    let (first, second, ()) = tokio::join!(scene.bind(&a, &x, "n1"), scene.bind(&b, &y, "n2"), cross);
    let bound = [first, second].iter().flatten().count();
    assert_eq!((scene.lab.holds(&scene.pool).await.len(), scene.lab.holds(&other).await.len()), (bound, bound));

    let _leader = scene.leader().await;
    let take_turn = async |replica: &Proxied, pod, node| {
        replica.proxy.freeze(&[]);
        scene.insist(replica, pod, node).await;
        scene.remove(pod).await;
    };
    tokio::join!(take_turn(&a, &x, "n1"), take_turn(&b, &y, "n2"));
    scene.lab.until_holds(&other, 0).await;
    scene.assert_sound(0).await;
}

#[tokio::test]
async fn sigterm_lets_a_bind_in_progress_finish() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (lab, leader, pod) = (&scene.lab, scene.leader().await, scene.pod("pod").await);
    let (berth, stall) = (&leader.replica, leader.proxy.stall("POST /binding"));
    let stop_midway = async {
        stall.arrived().await;
        berth.process.terminate();
        until("the drain to begin", || async {
            (!berth.probe("/readyz").await.is_ok_and(|(status, _)| status == 200)).then_some(())
        })
        .await;
        stall.release().await;
    };
    tokio::join!(scene.bind(&leader, &pod, "n1"), stop_midway).0.unwrap();
    assert_eq!(scene.devices(&pod).await, "0");
    assert!(until("Berth to exit", || async { berth.process.exit_status() }).await.success());
    let lease = lab.api.get("coordination.k8s.io/v1", "Lease", &lab.id, "berth-controller").await.unwrap().unwrap();
    assert!(lease["spec"]["holderIdentity"].is_null());
    let logs: Vec<Value> = berth.process.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(logs.iter().any(|entry| entry["message"] == "bound" && entry["pod"] == format!("{}/pod", lab.id)));
}
