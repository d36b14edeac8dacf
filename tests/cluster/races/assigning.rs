//! The patch that lifts the gate `berth.dev/assign`, in the Binding's place.

use super::Scene;
use crate::faults::{Proxied, behind_the_gate};
use crate::support::proxy::Fault;
use crate::support::*;

const LIFT: &str = "PATCH berth.dev/assigned-at";

impl Scene {
    async fn gated(&self, pod: &str) -> Value {
        self.lab.create(behind_the_gate(self.lab.pod_asking(pod, &[(&self.pool, 1)], json!({})), "none")).await
    }

    async fn until_assigned(&self, pod: &Value) -> String {
        devices(&self.lab.until(pod, "its units", |pod| pod["spec"]["schedulingGates"].is_null()).await, &self.pool)
            .into()
    }
}

/// The leader takes the unit and pauses with its patch under way. Another, which may not lift that
/// gate, clears the Hold and gives the unit to a second pod. Returns the status that the patch then gets.
async fn assign_after_a_pause(scene: &Scene, paused: &Proxied) -> u16 {
    let lift = paused.proxy.stall(LIFT);
    scene.gated("first").await;
    lift.arrived().await;
    paused.replica.process.pause();
    let _next = Proxied::start(&scene.lab, |proxy| {
        proxy.rule(|call| (call.is(LIFT) && call.is("PATCH /pods/first")).then_some(Fault::Refuse(403)));
    })
    .await;
    assert_eq!(scene.until_assigned(&scene.gated("second").await).await, "0");
    lift.release().await
}

#[tokio::test]
async fn a_paused_leader_cannot_assign_with_a_cleared_hold() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let paused = scene.leader().await;
    assert_eq!(assign_after_a_pause(&scene, &paused).await, 409);
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn the_checker_catches_an_unconditional_assignment() {
    let scene = Scene::new(json!({"capacity": 1})).await;
    let paused = scene.leader().await;
    paused.proxy.rule(|call| call.is(LIFT).then(|| call.drop_version()).and(None));
    assert_eq!(assign_after_a_pause(&scene, &paused).await, 200);
    assert_contains(scene.witness.verdict(&scene.lab).await.unwrap_err(), "has two holders");
}

#[tokio::test]
async fn a_lost_reply_keeps_the_unit_and_takes_no_second() {
    let scene = Scene::new(json!({"capacity": 2})).await;
    let leader = scene.leader().await;
    leader.proxy.once(LIFT, Fault::DropReply);
    let lifts = leader.proxy.count(LIFT);
    let pod = scene.gated("pod").await;
    assert_eq!(scene.until_assigned(&pod).await, "0");
    until("the leader to learn of it", || async {
        (metric(&leader.replica, "berth_binds_total{result=\"bound\"").await == 1.0).then_some(())
    })
    .await;
    assert_eq!(lifts.get(), 1);
    // A scheduler that sends Berth every pod.
    scene.insist(&leader, &pod, "n1").await;
    scene.assert_sound(1).await;
}
