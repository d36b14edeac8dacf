//! The Lease goes to a replica that can do the work.

use super::*;

async fn until_leading(replica: &Proxied, leads: bool) {
    until("the Lease to move", || async { (replica.leads().await == leads).then_some(()) }).await;
}

#[tokio::test]
async fn a_leader_that_cannot_list_pods_makes_way() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (blind, pod) = tokio::join!(scene.leader(), scene.pod("pod"));
    let sound = Proxied::start(&scene.lab, |_| {}).await;
    scene.insist(&sound, &pod, "n1").await;
    blind.proxy.always("GET /api/v1/pods?", Fault::Refuse(500));
    blind.proxy.expire_watches();
    scene.remove(&pod).await;
    scene.assert_sound(0).await;
    assert!(sound.leads().await);

    // One that starts in that state leaves even a free Lease alone.
    let (lists, leases) = (blind.proxy.count("GET /api/v1/pods?"), blind.proxy.count("GET /leases/"));
    blind.replica.process.restart().unwrap();
    let (lists_before, leases_before) = (lists.get(), leases.get());
    until("it to try a few times", || async { (lists.get() >= lists_before + 5).then_some(()) }).await;
    assert_eq!(leases.get(), leases_before);
}

#[tokio::test]
async fn a_leader_with_another_broken_watch_stays_until_a_sound_replica_comes() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (lab, impaired) = (&scene.lab, scene.leader().await);
    impaired.proxy.always("GET /pooltaints", Fault::Refuse(403));
    impaired.proxy.expire_watches();
    let lease = lab.api.get("coordination.k8s.io/v1", "Lease", &lab.id, "berth-controller").await.unwrap().unwrap();
    lab.until(&lease, "its mark", |lease| lease["metadata"]["annotations"]["berth.dev/impaired"].is_string()).await;
    let pod = scene.pod("pod").await;
    scene.insist(&impaired, &pod, "n1").await;
    scene.remove(&pod).await;
    scene.assert_sound(0).await;

    let sound = Proxied::start(lab, |_| {}).await;
    until_leading(&sound, true).await;
    until_leading(&impaired, false).await;
}
