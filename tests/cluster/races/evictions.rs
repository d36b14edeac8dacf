//! Evictions whose causes change while they are under way, and watches that they do not use.

use super::*;

const BROKEN: &str = "broken";

impl Scene {
    async fn set_broken(&self, broken: bool) {
        let taints = broken.then(|| json!([{"key": BROKEN, "effect": "NoExecute"}]));
        self.lab.api.patch(&self.pool, json!({"spec": {"taints": taints}})).await.unwrap();
    }

    /// A holder and its preemptor. The leader keeps trying the Eviction API, which never answers.
    async fn stalled_preemption(&self, leader: &Proxied) -> (Value, Value) {
        leader.proxy.always("POST /eviction", Fault::Refuse(500));
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "job"});
        let of_a_job = json!({"metadata": {"ownerReferences": [owner]}});
        let victim = self.create(self.lab.pod_asking("victim", &[(&self.pool, 1)], of_a_job)).await;
        self.insist(leader, &victim, "n1").await;
        let tolerant = json!({"spec": {"tolerations": [{"key": BROKEN, "operator": "Exists"}]}});
        let more = merged(self.lab.ranked(10).await, tolerant);
        let urgent = self.create(self.lab.pod_asking("urgent", &[(&self.pool, 1)], more)).await;
        until("a refusal", || async { (!self.passes(leader, &urgent, "n1").await).then_some(()) }).await;
        self.lab.until_event(&victim, "EvictionBlocked", "500").await;
        (victim, urgent)
    }

    async fn assert_stays(&self, pod: &Value) {
        assert!(self.lab.reread(pod).await["metadata"]["deletionTimestamp"].is_null());
    }
}

async fn until_orders(of: &Proxied, source: &str, count: f64) {
    let series = format!("berth_eviction_pending_pods{{source=\"{source}\"");
    until(&series, || async { (metric(&of.replica, &series).await == count).then_some(()) }).await;
}

fn preempting() -> Value {
    json!({"capacity": 1, "preemption": "LowerPriority"})
}

#[tokio::test]
async fn a_victim_is_spared_once_its_preemptor_is_gone_whatever_budgets_say() {
    for fault in [Fault::Refuse(503), Fault::Stall(Stall::default())] {
        let scene = Scene::new(preempting()).await;
        let leader = scene.leader().await;
        let (victim, urgent) = scene.stalled_preemption(&leader).await;
        let told = scene.lab.until_event(&victim, "Preempted", "pod urgent").await;
        assert_contains(text(&told["message"]), "podFailurePolicy");

        let lists = leader.proxy.count("GET /poddisruptionbudgets");
        leader.proxy.always("GET /poddisruptionbudgets", fault);
        // Another waiter, so that there is still a choice to be made afterwards.
        let other = scene.lab.pod_asking("other", &[(&scene.pool, 1)], json!({}));
        scene.passes(&leader, &scene.create(other).await, "n1").await;
        until("budgets to be listed", || async { (lists.get() > 0).then_some(()) }).await;
        scene.remove(&urgent).await;
        scene.lab.until_event(&victim, "Preempted", "Cancelling deletion").await;
        until_orders(&leader, "preemption", 0.0).await;
        scene.assert_stays(&victim).await;
        scene.remove(&victim).await;
        scene.assert_sound(0).await;
    }
}

#[tokio::test]
async fn the_order_that_remains_decides_how_a_pod_goes() {
    let scene = Scene::new(preempting()).await;
    let leader = scene.leader().await;
    let (victim, urgent) = scene.stalled_preemption(&leader).await;
    let mark = leader.proxy.stall("PATCH DeletionByDeviceTaintManager");
    scene.set_broken(true).await;
    mark.arrived().await;
    scene.set_broken(false).await;
    until_orders(&leader, "pool", 0.0).await;
    until_orders(&leader, "preemption", 1.0).await;
    assert_eq!(mark.release().await, 200);
    let settled = |pod: &Value| {
        Lab::condition(pod, "DisruptionTarget")["status"] == "False" || pod["metadata"]["deletionTimestamp"].is_string()
    };
    scene.lab.until(&victim, "the taint's mark to be taken back", settled).await;
    scene.assert_stays(&victim).await;
    tokio::join!(scene.remove(&victim), scene.remove(&urgent));
    scene.assert_sound(0).await;
}

#[tokio::test]
async fn eviction_does_not_wait_for_the_watch_of_volumes() {
    let scene = Scene::new(json!({"capacity": 2})).await;
    let (lab, folder) = (&scene.lab, tempfile::tempdir().unwrap());
    let inventory = folder.path().join("inventory.yaml");
    std::fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/volume-inventory.yaml"), &inventory).unwrap();
    let flags = [format!("--volume-inventory={}", inventory.display())];
    let berth = Proxied::launch(lab, &flags, |proxy| proxy.always("GET /persistentvolumes", Fault::Refuse(403))).await;
    until("the replica to lead", || async { berth.leads().await.then_some(()) }).await;
    let claim = lab.claim("idle", &scene.pool, json!({"allocationMode": "Immediate"})).await;
    lab.until(&claim, "its unit", |claim| claim["status"]["devices"].is_array()).await;
    let pod = scene.pod("pod").await;
    scene.insist(&berth, &pod, "n1").await;

    scene.set_broken(true).await;
    lab.until(&pod, "its eviction", |pod| pod["metadata"]["deletionTimestamp"].is_string()).await;
    lab.until_event(&claim, "DeviceTainted", "device 0 of pool").await;
    scene.remove(&pod).await;
    lab.api.delete(&claim).await.unwrap();
    scene.assert_sound(0).await;
}
