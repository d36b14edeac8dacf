//! Taints on Berth's own pools, with the real scheduler.

use super::*;

pub async fn lab_with_nodes(lab: Lab, nodes: &[&str]) -> Lab {
    for node in nodes {
        lab.node(node, json!({})).await;
    }
    lab
}

/// For a pod that no kubelet removes, and that has these tolerations.
pub fn tolerating(tolerations: Value) -> Value {
    json!({"metadata": {"annotations": {berth::sandbox::MANUAL: "true"}}, "spec": {"tolerations": tolerations}})
}

pub fn broken_for(seconds: i64) -> Value {
    json!([{"key": "broken", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}])
}

fn on_node(lab: &Lab, node: &str) -> Value {
    merged(tolerating(json!([])), json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": lab.unique(node)}}}))
}

pub async fn holder(lab: &Lab, title: &str, pool: &Value, more: Value) -> Value {
    lab.until_bound(&lab.create(lab.pod_asking(title, &[(pool, 1)], more)).await).await
}

async fn set_taints(lab: &Lab, pool: &Value, taints: Value) -> Value {
    lab.until_observed(&lab.api.patch(pool, json!({"spec": {"taints": taints}})).await.unwrap()).await
}

#[tokio::test]
async fn no_schedule_keeps_new_holders_off_a_device_a_node_or_the_pool() {
    let lab = lab_with_nodes(Lab::shared().await, &["a", "b"]).await;
    let pool = lab.pool("slots", json!({"scope": "Node", "capacity": 3})).await;
    let resident = holder(&lab, "resident", &pool, on_node(&lab, "a")).await;
    let taints = json!([
        {"key": "fans", "effect": "NoSchedule", "nodeName": lab.unique("a")},
        {"key": "worn", "effect": "NoSchedule", "device": "0"},
        {"key": "note", "effect": "None"},
    ]);
    set_taints(&lab, &pool, taints).await;
    let placed = holder(&lab, "placed", &pool, json!({})).await;
    assert_eq!((node_of(&placed), devices(&placed, &pool)), (lab.unique("b").as_str(), "1"));

    set_taints(&lab, &pool, json!([{"key": "closed", "value": "today", "effect": "NoSchedule"}])).await;
    let blanket =
        lab.create(lab.pod_asking("blanket", &[(&pool, 1)], tolerating(json!([{"operator": "Exists"}])))).await;
    lab.until_refused(&blanket, "untolerated taint (closed)").await;
    lab.claim("wary", &pool, json!({})).await;
    let wary =
        lab.create(lab.pod_claiming("wary", "wary", tolerating(json!([{"key": "closed", "value": "today"}])))).await;
    lab.until_refused(&wary, "untolerated taint (closed)").await;
    holder(&lab, "keyed", &pool, tolerating(json!([{"key": "closed", "value": "today"}]))).await;
    lab.claim("bold", &pool, json!({"tolerations": [{"operator": "Exists"}]})).await;
    lab.until_bound(&lab.create(lab.pod_claiming("bold", "bold", json!({}))).await).await;

    set_taints(&lab, &pool, json!([])).await;
    lab.until_bound(&blanket).await;
    lab.until_bound(&wary).await;
    assert_untouched(&lab, &resident).await;
    assert_untouched(&lab, &placed).await;
}

#[tokio::test]
async fn no_execute_evicts_from_a_device_then_a_node_then_the_pool() {
    let lab = lab_with_nodes(Lab::shared().await, &["a", "b"]).await;
    let pool = lab.pool("seats", json!({"capacity": 9})).await;
    let by_device = holder(&lab, "by-device", &pool, on_node(&lab, "a")).await;
    let by_node = holder(&lab, "by-node", &pool, on_node(&lab, "b")).await;
    let blanket = merged(on_node(&lab, "a"), tolerating(json!([{"operator": "Exists"}])));
    let blanket = holder(&lab, "blanket", &pool, blanket).await;
    let keyed = holder(&lab, "keyed", &pool, tolerating(json!([{"key": "broken", "operator": "Exists"}]))).await;
    let finished = holder(&lab, "finished", &pool, on_node(&lab, "b")).await;
    lab.finish(&finished).await;
    let bystander = lab.until_bound(&lab.create(lab.plain_pod("bystander", on_node(&lab, "b"))).await).await;

    let broken = |narrow| json!([merged(json!({"key": "broken", "effect": "NoExecute"}), narrow)]);
    set_taints(&lab, &pool, broken(json!({"device": devices(&by_device, &pool)}))).await;
    until_evicted(&lab, &by_device).await;
    let message = format!("Marking for deletion: device 0 of pool {} has the taint broken:NoExecute", name(&pool));
    lab.until_event(&by_device, EVENT, &message).await;
    assert_untouched(&lab, &by_node).await;

    set_taints(&lab, &pool, broken(json!({"nodeName": lab.unique("b")}))).await;
    until_evicted(&lab, &by_node).await;
    assert_untouched(&lab, &blanket).await;

    set_taints(&lab, &pool, broken(json!({}))).await;
    until_evicted(&lab, &blanket).await;
    lab.until_refused(&lab.ask("late", &pool, 1).await, "untolerated taint (broken)").await;
    for pod in [&keyed, &finished, &bystander] {
        assert_untouched(&lab, pod).await;
    }
}

#[tokio::test]
async fn every_sharer_of_a_claim_or_a_host_goes_at_its_earliest_deadline() {
    let lab = lab_with_nodes(Lab::shared().await, &["a"]).await;
    let rigs = lab.pool("rigs", json!({"capacity": 2, "shareable": true})).await;
    let hosts = lab.pool("hosts", json!({"capacity": 1, "countPer": "Node"})).await;
    lab.claim("hasty", &rigs, json!({})).await;
    lab.claim("patient", &rigs, json!({"tolerations": broken_for(7_200)})).await;
    let mut claimants = Vec::new();
    for (title, claim) in [("one", "hasty"), ("two", "hasty"), ("patient", "patient")] {
        claimants.push(
            lab.until_bound(&lab.create(lab.pod_claiming(title, claim, tolerating(broken_for(9_999)))).await).await,
        );
    }
    let guest = holder(&lab, "guest", &hosts, tolerating(json!([]))).await;
    let both =
        merged(tolerating(broken_for(3_600)), json!({"metadata": {"annotations": {"berth.dev/claims": "patient"}}}));
    let both = holder(&lab, "both", &hosts, both).await;

    let broken = json!([{"key": "broken", "effect": "NoExecute"}]);
    let after = |pool: &Value, hours| {
        format!("at {:.0}", time(&pool["status"]["taints"][0]["firstSeen"]) + SignedDuration::from_hours(hours))
    };
    let rigs = set_taints(&lab, &rigs, broken.clone()).await;
    until_evicted(&lab, &claimants[0]).await;
    until_evicted(&lab, &claimants[1]).await;
    lab.until_event(&claimants[2], "EvictionScheduled", &after(&rigs, 2)).await;
    let hosts = set_taints(&lab, &hosts, broken).await;
    until_evicted(&lab, &guest).await;
    lab.until_event(&both, "EvictionScheduled", &after(&hosts, 1)).await;

    set_taints(&lab, &rigs, json!([])).await;
    lab.until_event(&claimants[2], EVENT, "Cancelling deletion").await;
    lab.api.delete(&hosts).await.unwrap();
    lab.until_event(&both, EVENT, "Cancelling deletion").await;
    assert_untouched(&lab, &both).await;
}

#[tokio::test]
async fn deadlines_survive_a_restart_and_a_manifest_applied_again() {
    // Also shows that `--evict-dra` does no harm where DRA, or its rules, are not served.
    let lab = Lab::private(|options| options.serve_flags = strings(&["--evict-dra", "--eviction-rate=0"])).await;
    let lab = lab_with_nodes(lab, &["a"]).await;
    let manifest =
        |spec| json!({"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": {"name": "rigs"}, "spec": spec});
    let pool = lab.api.apply(&manifest(json!({"capacity": 3}))).await.unwrap();
    let by_spec = holder(&lab, "by-spec", &pool, tolerating(broken_for(3_600))).await;
    let by_command = holder(&lab, "by-command", &pool, tolerating(broken_for(3_600))).await;
    let brief = holder(&lab, "brief", &pool, tolerating(broken_for(6))).await;
    let taints =
        [&by_spec, &brief].map(|pod| json!({"key": "broken", "effect": "NoExecute", "device": devices(pod, &pool)}));
    let pool =
        lab.until_observed(&lab.api.apply(&manifest(json!({"capacity": 3, "taints": taints}))).await.unwrap()).await;
    lab.berth(&["taint", "rigs", "broken:NoExecute", "--device", devices(&by_command, &pool)]).await.unwrap();
    for pod in [&by_spec, &by_command] {
        lab.until_event(pod, "EvictionScheduled", "").await;
    }

    // From here on, a clock that began again would show another second.
    let later = seconds_from_now(2);
    until("time to pass", || async { (Timestamp::now() >= later).then_some(()) }).await;
    lab.sandbox.berth().process.kill();
    lab.api.apply(&manifest(json!({"capacity": 4, "taints": taints}))).await.unwrap();
    lab.sandbox.berth().process.restart().unwrap();

    assert_eq!(lab.until_observed(&pool).await["status"]["taints"], pool["status"]["taints"]);
    for pod in [&by_spec, &by_command] {
        let told = until("the deadline to be announced again", || async {
            let mut events = lab.api.list("v1", "Event", &lab.id, "").await.unwrap();
            events
                .retain(|event| event["reason"] == "EvictionScheduled" && event["involvedObject"]["name"] == name(pod));
            (events.len() >= 2).then_some(events)
        })
        .await;
        assert!(told.iter().all(|event| event["message"] == told[0]["message"]), "{told:#?}");
    }
    let due = time(&pool["status"]["taints"][1]["firstSeen"]).as_second() + 6;
    assert!(deleted_at(&until_evicted(&lab, &brief).await).as_second() >= due);
}

#[tokio::test]
async fn a_misspelt_taint_is_refused() {
    let lab = lab_with_nodes(Lab::shared().await, &["a"]).await;
    let pool = lab.pool("typos", json!({"capacity": 2})).await;
    let taint = |more| merged(json!({"key": "k", "effect": "NoSchedule"}), more);
    let object = |kind: &str, name: &str, spec: Value| json!({"apiVersion": "berth.dev/v1", "kind": kind, "metadata": {"name": lab.unique(name)}, "spec": spec});
    let apart = |taint: &Value| object("PoolTaint", "t", json!({"pool": name(&pool), "taint": taint}));
    for (typo, cause) in [
        (taint(json!({"effect": "NoExcute"})), "\"NoExcute\""),
        (taint(json!({"device": "7"})), "no device \"7\""),
        (taint(json!({"nodeName": "nowhere"})), "no node \"nowhere\""),
    ] {
        assert_contains(lab.api.patch(&pool, json!({"spec": {"taints": [typo]}})).await.unwrap_err(), cause);
        assert_contains(lab.api.dry_run(&apart(&typo)).await.unwrap_err(), cause);
        let new = object("Pool", &format!("p{}", cause.len()), json!({"capacity": 2, "taints": [typo]}));
        assert_contains(lab.api.dry_run(&new).await.unwrap_err(), cause);
        let restored = lab.create(merged(new, json!({"metadata": {"labels": {"velero.io/restore-name": "r"}}}))).await;
        lab.until_event(&restored, "IdleTaint", cause).await;
        let more = json!([typo, taint(json!({"device": "1", "nodeName": lab.unique("a")}))]);
        lab.api.patch(&restored, json!({"spec": {"taints": more}})).await.unwrap();
    }
    lab.api.dry_run(&apart(&taint(json!({"device": "1"})))).await.unwrap();
}

#[tokio::test]
async fn a_mark_that_an_earlier_leader_left_is_taken_back() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("rigs", json!({"capacity": 2})).await;
    let mark = async |title, reason| {
        let pod = holder(&lab, title, &pool, tolerating(json!([]))).await;
        let condition = json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": seconds_from_now(0)});
        lab.api.patch_status(&pod, json!({"conditions": [condition]})).await.unwrap()
    };
    let (theirs, ours) =
        (mark("theirs", "PreemptionByScheduler").await, mark("ours", "DeletionByDeviceTaintManager").await);
    lab.until(&ours, "its mark to go", |pod| {
        Lab::condition(pod, "DisruptionTarget")["message"] == "The eviction was cancelled"
    })
    .await;
    assert_eq!(Lab::condition(&lab.reread(&theirs).await, "DisruptionTarget")["status"], "True");
}
