//! Pods that run without Holds, however they came to.

use berth::sandbox::MANUAL;

use crate::support::*;

impl Lab {
    /// Binds the pod as an administrator's script might. The scheduler leaves it alone, since it selects no node.
    async fn bound_by_hand(&self, pod: Value) -> Value {
        let nowhere = json!({"metadata": {"annotations": {MANUAL: ""}}, "spec": {"nodeSelector": {"no": "node"}}});
        let pod = self.create(merged(pod, nowhere)).await;
        let target = json!({"kind": "Node", "name": self.unique("n1")});
        let binding =
            json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name(&pod)}, "target": target});
        self.api.post(&pod, "binding", &binding).await.unwrap();
        pod
    }

    /// Strips the finalizer and deletes the Hold, with Berth's own rights.
    async fn force_away(&self, hold: &Value) {
        let as_berth = "--as=system:serviceaccount:berth-system:berth";
        let unprotect = r#"--patch={"metadata":{"finalizers":null}}"#;
        self.kubectl(&["patch", "hold", name(hold), "--type=merge", unprotect, as_berth]).await.unwrap();
        self.kubectl(&["delete", "hold", name(hold), "--wait=false", as_berth]).await.unwrap();
    }

    async fn until_gauge(&self, series: &str, value: f64) {
        until(series, || async { (metric(self.sandbox.berth(), series).await == value).then_some(()) }).await;
    }

    async fn status_of(&self, pool: &Value) -> Value {
        let printed = self.berth(&["status", name(pool), "-o", "json"]).await.unwrap();
        serde_json::from_str::<Value>(&printed).unwrap()["pools"][0].take()
    }
}

#[tokio::test]
async fn a_pod_bound_by_hand_is_named_everywhere_and_its_units_count_as_used() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let holder = lab.holder("holder", &pool, 1).await;
    lab.claim("bench", &pool, json!({})).await;
    let strays = [
        lab.bound_by_hand(lab.pod_asking("by-limit", &[(&pool, 1)], json!({}))).await,
        lab.bound_by_hand(lab.pod_claiming("by-claim", "bench", json!({}))).await,
    ];
    for pod in &strays {
        lab.until_event(pod, "Uncounted", &format!("1 unit of pool {}", name(&pool))).await;
        lab.until_gauge(&format!("berth_uncounted_units{{name=\"{}\",namespace=\"{}\"", name(pod), lab.id), 1.0).await;
    }
    lab.until_gauge(&format!("berth_pool_used_units{{pool=\"{}\"", name(&pool)), 3.0).await;
    lab.until(&pool, "its status to count them", |pool| pool["status"]["used"] == 3).await;
    let status = lab.status_of(&pool).await;
    assert_eq!((&status["units"]["used"], &status["units"]["uncounted"]), (&json!(3), &json!(2)));
    assert_eq!([&status["uncounted"][0]["name"], &status["uncounted"][1]["name"]], ["by-claim", "by-limit"]);
    assert_contains(lab.berth(&["status", name(&pool)]).await.unwrap(), "UNCOUNTED");
    assert_contains(lab.berth(&["explain", "by-limit", "-n", &lab.id]).await.unwrap(), "no Hold");

    let waiter = lab.waiter("waiter", &pool, 1).await;
    lab.finish(&holder).await;
    lab.until_holds(&pool, 0).await;
    lab.finish(&strays[0]).await;
    lab.until_gauge(&format!("berth_pool_used_units{{pool=\"{}\"", name(&pool)), 1.0).await;
    assert_contains(lab.berth(&["explain", "waiter", "-n", &lab.id]).await.unwrap(), "by-claim");
    assert_eq!(node_of(&lab.reread(&waiter).await), "");
    lab.finish(&strays[1]).await;
    lab.until_bound(&waiter).await;
    assert_eq!(lab.status_of(&pool).await["uncounted"], json!([]));
}

#[tokio::test]
async fn a_hold_that_is_forced_away_is_made_again_before_a_waiter_can_have_its_unit() {
    let lab = Lab::with_nodes(2).await;
    let on = |node| json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": lab.unique(node)}}});
    for (kind, spec) in [("Pod", json!({})), ("Node", json!({"countPer": "Node"})), ("Claim", json!({}))] {
        let title = kind.to_lowercase();
        let pool = lab.pool(&title, merged(spec, json!({"devices": [{"name": "rig"}]}))).await;
        let pod = match kind {
            "Claim" => lab.pod_claiming(&title, name(&lab.claim("c", &pool, json!({})).await), on("n1")),
            _ => lab.pod_asking(&title, &[(&pool, 1)], on("n1")),
        };
        let pod = lab.until_bound(&lab.create(pod).await).await;
        let waiter = lab.create(lab.pod_asking(&format!("after-{title}"), &[(&pool, 1)], on("n2"))).await;
        lab.until_refused(&waiter, "no free unit").await;

        let lost = lab.holds(&pool).await.remove(0);
        lab.force_away(&lost).await;
        lab.until_event(&pod, "HoldRestored", name(&lost)).await;
        let restored = lab.holds(&pool).await.remove(0);
        assert_ne!(restored["metadata"]["uid"], lost["metadata"]["uid"]);
        for field in ["holderKind", "holder", "pods", "nodeName", "device"] {
            assert_eq!(restored["spec"][field], lost["spec"][field], "{kind}");
        }
        assert_eq!(node_of(&lab.reread(&waiter).await), "");
        lab.finish(&pod).await;
        lab.until_bound(&waiter).await;
    }
}
