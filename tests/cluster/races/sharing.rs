//! Pods that share a Claim or a per-host unit, through two replicas.

use futures::future::join_all;

use super::*;

const CLAIM_STATUS: &str = "PATCH /claims/c/status";

impl Scene {
    async fn with_claim(spec: Value) -> Self {
        let scene = Self::new(spec).await;
        scene.lab.claim("c", &scene.pool, json!({})).await;
        scene
    }

    /// Two pods that would share one unit.
    async fn sharers(&self) -> (Value, Value) {
        let sharer = async |pod| match text(&self.pool["spec"]["countPer"]) {
            "Node" => self.pod(pod).await,
            _ => self.create(self.lab.pod_claiming(pod, "c", json!({}))).await,
        };
        tokio::join!(sharer("x"), sharer("y"))
    }

    /// The last sharer ends. The leader's `passed + 1`th write that matches waits while another pod joins.
    async fn join_before(&self, write: &str, passed: usize) {
        let (leader, b, (leaver, joiner)) = tokio::join!(self.leader(), self.follower(), self.sharers());
        self.insist(&leader, &leaver, "n1").await;
        let stalls: Vec<_> = (0..=passed).map(|_| leader.proxy.stall(write)).collect();
        self.remove(&leaver).await;
        for stall in &stalls[..passed] {
            stall.release().await;
        }
        stalls[passed].arrived().await;
        assert_eq!(self.insist(&b, &joiner, "n1").await, "0");
        assert_eq!(stalls[passed].release().await, 409);
        self.assert_sound(1).await;
        self.remove(&joiner).await;
        self.assert_sound(0).await;
    }

    /// A pod's write that would join waits while the last sharer ends. Returns that write's status.
    async fn join_after(&self, write: &str) -> u16 {
        let (leader, b, (leaver, joiner)) = tokio::join!(self.leader(), self.follower(), self.sharers());
        self.insist(&b, &leaver, "n1").await;
        let join = b.proxy.stall(write);
        let meanwhile = async {
            join.arrived().await;
            self.remove(&leaver).await;
            self.lab.until_holds(&self.pool, 0).await;
            drop(leader);
            join.release().await
        };
        let (_, status) = tokio::join!(self.insist(&b, &joiner, "n1"), meanwhile);
        self.assert_sound(1).await;
        status
    }

    /// `x` goes first through one replica, but `write` waits until `y` is bound through another.
    /// Returns the devices that each has after a further try.
    async fn overtake(&self, write: &str, y_node: &str) -> [String; 2] {
        let ((a, b), (x, y)) = tokio::join!(self.followers(), self.sharers());
        [&a, &b].iter().for_each(|each| each.proxy.freeze(&["holds", "claims"]));
        // A host's first unit is kept only once the watch has shown it.
        if self.pool["spec"]["countPer"] == "Node" {
            b.proxy.freeze(&[]);
        }
        let write = a.proxy.stall(write);
        let meanwhile = async {
            write.arrived().await;
            self.insist(&b, &y, y_node).await;
            assert_eq!(write.release().await, 409);
        };
        if tokio::join!(self.bind(&a, &x, "n1"), meanwhile).0.is_err() {
            a.proxy.freeze(&[]);
            self.until_metric(&a, "used", 1).await;
            self.bind(&a, &x, "n1").await.ok();
        }
        self.assert_sound(1).await;
        [self.devices(&x).await, self.devices(&y).await]
    }
}

#[tokio::test]
async fn a_pod_joins_a_claim_at_each_step_of_its_release() {
    let shareable = json!({"capacity": 2, "shareable": true});
    // Before the last pod is struck off, before the status is emptied, and before the Hold goes.
    Scene::with_claim(shareable.clone()).await.join_before(CLAIM_STATUS, 0).await;
    Scene::with_claim(shareable.clone()).await.join_before(CLAIM_STATUS, 1).await;
    let scene = Scene::with_claim(shareable).await;
    scene.join_before(&scene.hold_patch(), 0).await;
}

#[tokio::test]
async fn a_pod_that_joins_a_claim_too_late_takes_a_unit_afresh() {
    let scene = Scene::with_claim(json!({"capacity": 2, "shareable": true})).await;
    assert_eq!(scene.join_after(CLAIM_STATUS).await, 409);
}

#[tokio::test]
async fn a_pod_joins_a_hosts_unit_as_the_last_one_leaves() {
    let scene = Scene::new(json!({"capacity": 2, "countPer": "Node"})).await;
    scene.join_before(&scene.hold_patch(), 0).await;
}

#[tokio::test]
async fn a_pod_that_joins_a_hosts_unit_too_late_takes_it_afresh() {
    let scene = Scene::new(json!({"capacity": 2, "countPer": "Node"})).await;
    assert_eq!(scene.join_after(&scene.hold_patch()).await, 404);
}

#[tokio::test]
async fn two_first_sharers_of_a_claim_end_up_on_one_unit() {
    let scene = Scene::with_claim(json!({"capacity": 2, "shareable": true})).await;
    assert_eq!(scene.overtake(CLAIM_STATUS, "n2").await, ["0", "0"]);
}

#[tokio::test]
async fn an_exclusive_claim_goes_to_one_of_two_racing_pods() {
    let scene = Scene::with_claim(json!({"capacity": 2})).await;
    assert_eq!(scene.overtake(CLAIM_STATUS, "n2").await, ["", "0"]);
}

#[tokio::test]
async fn a_node_local_claim_settles_on_one_of_two_nodes() {
    let scene = Scene::with_claim(json!({"capacity": 2, "shareable": true, "scope": "Node"})).await;
    assert_eq!(scene.overtake(CLAIM_STATUS, "n2").await, ["", "0"]);
}

#[tokio::test]
async fn two_first_pods_on_a_host_end_up_on_one_unit() {
    let scene = Scene::new(json!({"capacity": 2, "countPer": "Node"})).await;
    assert_eq!(scene.overtake("POST /holds", "n1").await, ["0", "0"]);
}

#[tokio::test]
async fn a_host_does_not_get_a_second_unit_from_a_replica_that_missed_its_first() {
    let scene = Scene::new(json!({"capacity": 2, "countPer": "Node"})).await;
    let (leader, b, elsewhere, (x, y)) =
        tokio::join!(scene.leader(), scene.follower(), scene.pod("e"), scene.sharers());
    scene.insist(&b, &elsewhere, "n2").await;
    b.proxy.freeze(&["holds", "pods"]);
    scene.remove(&elsewhere).await;
    scene.lab.until_holds(&scene.pool, 0).await;
    assert_eq!(scene.insist(&leader, &x, "n1").await, "0");
    // It believes that unit 0 is still the other node's, so it takes unit 1 before it finds out.
    let catch_up = async {
        scene.lab.until_holds(&scene.pool, 2).await;
        b.proxy.freeze(&[]);
    };
    assert_eq!(tokio::join!(scene.insist(&b, &y, "n1"), catch_up).0, "0");
    scene.assert_sound(1).await;
}

#[tokio::test]
async fn pods_that_wait_to_join_a_claim_are_listed_in_one_write() {
    let scene = Scene::new(json!({"capacity": 1, "shareable": true})).await;
    let claim = scene.lab.claim("team", &scene.pool, json!({})).await;
    let names: Vec<String> = (0..12).map(|at| format!("p{at}")).collect();
    let pods = join_all(names.iter().map(|pod| scene.create(scene.lab.pod_claiming(pod, "team", json!({}))))).await;
    let a = scene.follower().await;
    scene.insist(&a, &pods[0], "n1").await;
    let (writes, first) = (a.proxy.count("PATCH /claims/team/status"), a.proxy.stall("PATCH /claims/team/status"));
    let binds = join_all(pods[1..].iter().map(|pod| scene.insist(&a, pod, "n1")));
    let meanwhile = async {
        first.arrived().await;
        // Each of these is a round trip that was sent after the binds.
        for pod in &pods {
            scene.passes(&a, pod, "n1").await;
        }
        first.release().await
    };
    tokio::join!(binds, meanwhile);
    assert!(writes.get() < 6, "{} writes", writes.get());
    assert_eq!(scene.lab.reread(&claim).await["status"]["pods"].as_array().unwrap().len(), 12);
    scene.assert_sound(1).await;
}
