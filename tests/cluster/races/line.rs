//! The waiting line, where the order of the scheduler's calls matters.

use futures::future::join_all;

use super::*;

#[tokio::test]
async fn after_a_hand_off_in_a_long_line_the_new_holder_is_changed_once() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let (lab, leader, holder) = (&scene.lab, scene.leader().await, scene.pod("holder").await);
    scene.insist(&leader, &holder, "n1").await;
    let mut line = Vec::new();
    for index in 100..260 {
        line.push(scene.pod(&format!("w{index}")).await);
    }
    let go_round = async |waiters: &[Value]| {
        for waiter in waiters {
            assert!(!scene.passes(&leader, waiter, "n1").await);
        }
    };
    go_round(&line).await;
    scene.remove(&holder).await;
    until("the head's turn", || async { scene.passes(&leader, &line[0], "n1").await.then_some(()) }).await;
    scene.insist(&leader, &line[0], "n1").await;
    let bound = lab.reread(&line[0]).await;
    until("the holder to be changed", || async {
        go_round(&line[1..]).await;
        (lab.reread(&bound).await != bound).then_some(())
    })
    .await;
    let changed = lab.reread(&bound).await;
    go_round(&line[1..]).await;
    assert_eq!(lab.reread(&bound).await, changed);
    join_all(line.iter().map(|waiter| scene.remove(waiter))).await;
}

#[tokio::test]
async fn a_follower_tells_the_leader_where_a_preemptor_can_run() {
    let scene = Scene::new(json!({"scope": "Node", "capacity": 1, "preemption": "LowerPriority"})).await;
    let (lab, (leader, follower)) = (&scene.lab, tokio::join!(scene.leader(), scene.follower()));
    let holders = [scene.pod("on-n1").await, scene.pod("on-n2").await];
    scene.insist(&leader, &holders[0], "n1").await;
    scene.insist(&leader, &holders[1], "n2").await;
    scene.until_metric(&follower, "used", 2).await;
    let volume = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    let spec = json!({"spec": {"priorityClassName": "system-cluster-critical", "volumes": volume}});
    let urgent = scene.create(lab.pod_asking("urgent", &[(&scene.pool, 1)], spec)).await;
    let refused =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "1 berth: full"});
    let urgent = lab.api.patch_status(&urgent, json!({"conditions": [refused]})).await.unwrap();
    assert!(!scene.passes(&follower, &urgent, "n2").await);
    lab.until(&holders[1], "its eviction", |pod| pod["metadata"]["deletionTimestamp"].is_string()).await;
    assert!(lab.reread(&holders[0]).await["metadata"]["deletionTimestamp"].is_null());
    scene.remove(&urgent).await;
}
