//! Writes that keep being refused must use up no units, and must not be repeated at full speed.

use super::*;

const AN_HOUR: u32 = 3_600;

impl Scene {
    /// The pod's Binding is refused, and everything that it took is free again.
    async fn assert_refusal_costs_nothing(&self, through: &Proxied, pod: &Value) {
        assert_contains(self.bind(through, pod, "n1").await.unwrap_err(), "403");
        // The leader may be halfway through removing the last Hold.
        self.lab.until_holds(&self.pool, 0).await;
    }

    async fn until_resting(&self) {
        let rests = |hold: &Value| hold["spec"]["freeAt"].is_string() && hold["metadata"]["finalizers"].is_array();
        until("one unit to rest", || async {
            matches!(&self.lab.holds(&self.pool).await[..], [hold] if rests(hold)).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_shared_unit_rests_only_if_one_of_its_pods_was_bound() {
    for spec in [json!({"countPer": "Node"}), json!({"shareable": true})] {
        let by_claim = spec["shareable"] == true;
        let scene = Scene::new(merged(spec, json!({"capacity": 2, "releaseDelaySeconds": AN_HOUR}))).await;
        let (lab, (leader, b)) = (&scene.lab, tokio::join!(scene.leader(), scene.follower()));
        lab.claim("c", &scene.pool, json!({})).await;
        let pod = async |title| match by_claim {
            true => scene.create(lab.pod_claiming(title, "c", json!({}))).await,
            false => scene.pod(title).await,
        };
        let (user, refused) = (pod("user").await, pod("refused").await);
        until("the pod to pass", || async { scene.passes(&b, &refused, "n1").await.then_some(()) }).await;
        let late = Stall::default();
        b.proxy.always("POST /binding", Fault::Refuse(403));
        for _ in 0..3 {
            scene.assert_refusal_costs_nothing(&b, &refused).await;
        }

        // The one that was bound leaves first, so the last to leave never used the unit.
        scene.insist(&leader, &user, "n1").await;
        scene.until_metric(&b, "used", 1).await;
        b.proxy.heal();
        b.proxy.once("POST /binding", Fault::Stall(late.clone()));
        let meanwhile = async {
            late.arrived().await;
            scene.remove(&user).await;
            scene.until_resting().await;
            b.proxy.always("POST /binding", Fault::Refuse(403));
            assert_eq!(late.release().await, 409);
        };
        assert!(tokio::join!(scene.bind(&b, &refused, "n1"), meanwhile).0.is_err());
        scene.assert_sound(1).await;
    }
}

#[tokio::test]
async fn the_units_of_a_pod_that_is_deleted_before_its_binding_do_not_rest() {
    let scene = Scene::new(json!({"capacity": 1, "releaseDelaySeconds": AN_HOUR})).await;
    let (leader, pod) = tokio::join!(scene.leader(), scene.pod("pod"));
    until("the pod to pass", || async { scene.passes(&leader, &pod, "n1").await.then_some(()) }).await;
    let binding = leader.proxy.stall("POST /binding");
    let meanwhile = async {
        binding.arrived().await;
        scene.remove(&pod).await;
        binding.release().await;
    };
    assert!(tokio::join!(scene.bind(&leader, &pod, "n1"), meanwhile).0.is_err());
    scene.assert_sound(0).await;
}

#[tokio::test]
async fn a_pod_whose_binding_is_refused_pauses_with_the_cause_and_is_bound_later() {
    let scene = Scene::new(json!({"capacity": 200})).await;
    let (lab, leader) = (&scene.lab, scene.leader().await);
    leader.proxy.always("POST /binding", Fault::Refuse(403));
    let _scheduler = lab.sandbox.plane().start_scheduler(&lab.sandbox.scheduler_config(&leader.replica)).unwrap();
    let pod = lab.create(admitted(lab.pod_asking("large", &[(&scene.pool, 200)], json!({})), "berth")).await;
    lab.until_refused(&pod, "berth: pausing after a failed bind: the API server answered 403").await;
    leader.proxy.heal();
    lab.until_bound(&pod).await;
    scene.remove(&pod).await;
    scene.assert_sound(0).await;
}

#[tokio::test]
async fn an_immediate_claim_says_why_it_cannot_be_allocated_and_rests_nothing() {
    let scene = Scene::new(json!({"capacity": 1, "releaseDelaySeconds": AN_HOUR})).await;
    let (lab, leader) = (&scene.lab, scene.leader().await);
    leader.proxy.always(&format!("GET /pools/{}", name(&scene.pool)), Fault::Refuse(503));
    let claim = lab.claim("c", &scene.pool, json!({"allocationMode": "Immediate"})).await;
    let failed = lab.until(&claim, "a cause", |claim| Lab::condition(claim, "Allocated")["reason"] == "Failed").await;
    assert_contains(text(&Lab::condition(&failed, "Allocated")["message"]), "cannot read pool");
    assert_contains(leader.replica.process.log(), "cannot read pool");
    leader.proxy.heal();
    lab.until(&claim, "its unit", |claim| claim["status"]["devices"].is_array()).await;

    // With no pod on it, its owner may still have used the device.
    lab.api.delete(&claim).await.unwrap();
    scene.until_resting().await;
}
