//! Deadlines, cancellation, retries and the safeguards, driven through DRA taints.

use futures::future::join_all;

use super::dra_lab::*;
use super::*;
use crate::support::proxy::{Fault, Proxy};

#[tokio::test]
async fn removing_the_taint_the_claim_or_the_pod_cancels() {
    let (lab, _turn) = dra_lab().await;
    let berth = evictor(&lab, &[]).await;
    let mut pods = Vec::new();
    let mut slices = Vec::new();
    let added = seconds_from_now(0);
    for title in ["taint", "slice", "generation", "claim", "pod", "finish"] {
        pods.push(holder(&lab, title, &lab.unique(title), &[tolerate(Some(3_600))]).await);
        slices.push(lab.create(slice(&lab.unique(title), 1, "d0", &[taint_since(added)])).await);
    }
    let announcement = format!("Will be deleted at {}: device {DRIVER}/", added + SignedDuration::from_hours(1));
    join_all(pods.iter().map(|pod| lab.until_event(pod, "EvictionScheduled", &announcement))).await;
    until_metric(&berth, PENDING, 6.0).await;

    lab.api.patch(&slices[0], json!({"spec": {"devices": [{"name": "d0"}]}})).await.unwrap();
    lab.api.delete(&slices[1]).await.unwrap();
    let newer = lab.create(slice(&lab.unique("generation"), 2, "d0", &[])).await;
    lab.api.delete(&claim(&lab, "claim", &[])).await.unwrap();
    lab.api.delete(&pods[4]).await.unwrap();
    lab.api.patch_status(&pods[5], json!({"phase": "Failed"})).await.unwrap();
    join_all(pods.iter().map(|pod| lab.until_event(pod, EVENT, "Cancelling deletion"))).await;
    until_metric(&berth, PENDING, 0.0).await;

    // The older generation counts again once the newer one is gone.
    lab.api.delete(&newer).await.unwrap();
    until_metric(&berth, PENDING, 1.0).await;
    assert_eq!(metric(&berth, DELETIONS).await, 0.0);
}

#[tokio::test]
async fn a_pod_replaced_or_finished_while_berth_is_paused_is_spared() {
    let (lab, _turn) = dra_lab().await;
    let berth = evictor(&lab, &["--eviction-rate=0"]).await;
    let mut pods = Vec::new();
    for title in ["replaced", "finished", "changed"] {
        pods.push(holder(&lab, title, &lab.id, &[tolerate(Some(3_600))]).await);
    }
    let rule = taint_pool(&lab, &lab.id, taint("NoExecute")).await;
    until_metric(&berth, PENDING, 3.0).await;

    // On waking, the news that the pods are due races the news of what became of them.
    berth.process.pause();
    lab.api.patch(&rule, json!({"spec": {"taint": {"timeAdded": seconds_from_now(-7_200)}}})).await.unwrap();
    lab.api.delete_with(&pods[0], json!({"gracePeriodSeconds": 0})).await.unwrap();
    lab.create(pod(&lab, "replaced", &["replaced"])).await;
    lab.api.patch_status(&pods[1], json!({"phase": "Succeeded"})).await.unwrap();
    lab.api.patch_status(&pods[2], json!({"phase": "Running"})).await.unwrap();
    berth.process.resume();

    until_evicted(&lab, &pods[2]).await;
    until_metric(&berth, PENDING, 0.0).await;
    assert_untouched(&lab, &pods[0]).await;
    assert_untouched(&lab, &pods[1]).await;
    until_metric(&berth, DELETIONS, 1.0).await;
}

#[tokio::test]
async fn a_deletion_whose_reply_is_lost_counts_once_and_is_not_called_off() {
    let (lab, _turn) = dra_lab().await;
    let (_proxy, kubeconfig) = proxy::start(&lab).await;
    let berth = start_as(&lab, &kubeconfig, &[]).await;
    let pod = see_a_witness_go(&lab, "first", 0).await;
    until_metric(&berth, DELETIONS, 1.0).await;
    // Events are written in order.
    lab.until_event(&see_a_witness_go(&lab, "second", 0).await, EVENT, "Marking for deletion").await;
    until_metric(&berth, DELETIONS, 2.0).await;
    assert_eq!(Lab::condition(&lab.reread(&pod).await, "DisruptionTarget")["status"], "True");
    let events = lab.api.list("v1", "Event", &lab.id, "").await.unwrap();
    assert!(events.iter().all(|event| event["message"] != "Cancelling deletion"), "{events:#?}");
}

#[tokio::test]
async fn a_pod_whose_deletion_fails_keeps_its_mark_until_the_taint_goes() {
    let (lab, _turn) = dra_lab().await;
    let faulty = Proxy::start_for(lab.sandbox.plane(), &strings(&["--evict-dra"])).await;
    faulty.always("DELETE pods/reprieved", Fault::Refuse(500));
    let _berth = start_as(&lab, &faulty.kubeconfig, &[]).await;
    let pod = holder(&lab, "reprieved", &lab.id, &[]).await;
    let mistake = taint_pool(&lab, &lab.id, taint("NoExecute")).await;
    lab.until_event(&pod, "EvictionBlocked", "Will keep trying").await;
    assert_eq!(Lab::condition(&lab.reread(&pod).await, "DisruptionTarget")["status"], "True");
    lab.api.delete(&mistake).await.unwrap();
    lab.until_event(&pod, EVENT, "Cancelling deletion").await;
    assert_eq!(Lab::condition(&lab.reread(&pod).await, "DisruptionTarget")["status"], "False");
}

#[tokio::test]
async fn a_follower_evicts_only_once_it_has_taken_over() {
    let (lab, _turn) = dra_lab().await;
    let leader = evictor(&lab, &["--eviction-dry-run"]).await;
    let pod = holder(&lab, "due", &lab.id, &[]).await;
    taint_pool(&lab, &lab.id, taint("NoExecute")).await;
    lab.until_event(&pod, "EvictionDryRun", "now").await;
    let flags = strings(&["--evict-dra"]);
    let follower = Replica::start(lab.sandbox.plane(), BERTH.as_ref(), &lab.sandbox.kubeconfig(), &flags).unwrap();
    follower.ready().await.unwrap();
    until_metric(&follower, PENDING, 1.0).await;
    let later = holder(&lab, "later", &lab.id, &[tolerate(Some(1))]).await;
    lab.until_event(&later, "EvictionDryRun", "now").await;
    assert_untouched(&lab, &pod).await;
    leader.process.terminate();
    until_evicted(&lab, &pod).await;
}

async fn grant(lab: &Lab, title: &str, groups: &[&str], resources: &[&str], verbs: &[&str]) {
    let (version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": lab.unique(title)}));
    let rules = json!([{"apiGroups": groups, "resources": resources, "verbs": verbs}]);
    lab.create(json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": rules})).await;
    lab.create(json!({
        "apiVersion": version,
        "kind": "ClusterRoleBinding",
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": metadata["name"]},
        "subjects": [{"kind": "ServiceAccount", "namespace": lab.id, "name": "berth"}],
    }))
    .await;
}

#[tokio::test]
async fn waits_for_every_watch_then_retries_until_it_may_delete() {
    let (lab, _turn) = dra_lab().await;
    let metadata = json!({"namespace": lab.id, "name": "berth"});
    let account = lab.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await;
    let token = lab.api.post(&account, "token", &json!({"spec": {}})).await.unwrap();
    let plane = lab.sandbox.plane();
    let kubeconfig = plane.write_kubeconfig(&lab.id, plane.api_port, text(&token["status"]["token"])).unwrap();
    grant(&lab, "own", &["berth.dev", "coordination.k8s.io"], &["*"], &["*"]).await;
    grant(&lab, "read", &[""], &["*"], &["get", "list", "watch"]).await;
    grant(&lab, "report", &[""], &["events"], &["create"]).await;
    grant(&lab, "mark", &[""], &["pods/status"], &["patch"]).await;
    grant(&lab, "dra", &["resource.k8s.io"], &["resourceclaims", "devicetaintrules"], &["list", "watch"]).await;

    let (doomed, reprieved) = (holder(&lab, "doomed", "a", &[]).await, holder(&lab, "reprieved", "b", &[]).await);
    taint_pool(&lab, "a", taint("NoExecute")).await;
    let mistake = taint_pool(&lab, "b", taint("NoExecute")).await;
    let berth = start_as(&lab, &kubeconfig, &["--eviction-rate=0"]).await;
    until("Berth to lead, with all but one watch listed", || async {
        let (log, (_, problems)) = (berth.process.log(), berth.probe("/readyz").await.ok()?);
        let refusals = log.lines().filter(|line| line.contains("resourceslices") && line.contains("403")).count();
        (refusals >= 4 && log.contains("background work") && problems.lines().count() == 1).then_some(())
    })
    .await;
    assert_untouched(&lab, &doomed).await;

    grant(&lab, "slices", &["resource.k8s.io"], &["resourceslices"], &["list", "watch"]).await;
    lab.until_event(&reprieved, "EvictionBlocked", "cannot delete resource").await;
    lab.api.delete(&mistake).await.unwrap();
    lab.until_event(&reprieved, EVENT, "Cancelling deletion").await;

    // Past the five tries after which Kubernetes 1.34 gives up.
    let retries =
        || berth.process.log().lines().filter(|line| line.contains("retrying") && line.contains("doomed")).count();
    until("many retries", || async { (retries() > 5).then_some(()) }).await;
    assert!(metric(&berth, r#"berth_eviction_failures_total{cause="error""#).await > 5.0);
    grant(&lab, "delete", &[""], &["pods"], &["delete"]).await;
    until_evicted(&lab, &doomed).await;
    assert!(!is_terminating(&lab.reread(&reprieved).await));
}

#[tokio::test]
async fn the_eviction_api_respects_a_budget_without_holding_up_other_pods() {
    let (lab, _turn) = dra_lab().await;
    let guarded = holder(&lab, "guarded", &lab.id, &[]).await;
    lab.api.patch(&guarded, json!({"metadata": {"labels": {"app": "guarded"}}})).await.unwrap();
    let running = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    lab.api.patch_status(&guarded, running).await.unwrap();
    let budget = json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"namespace": lab.id, "name": "keep-one"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}},
    });
    let budget = lab.create(budget).await;
    let allow = |count: u32| json!({"observedGeneration": 1, "disruptionsAllowed": count, "currentHealthy": 1 + count, "desiredHealthy": 1});
    lab.api.patch_status(&budget, allow(0)).await.unwrap();

    let berth = evictor(&lab, &["--eviction-api"]).await;
    taint_pool(&lab, &lab.id, taint("NoExecute")).await;
    lab.until_event(&guarded, "EvictionBlocked", "disruption budget").await;
    see_a_witness_go(&lab, "free", 0).await;
    assert_untouched(&lab, &guarded).await;
    assert!(metric(&berth, r#"berth_eviction_failures_total{cause="budget""#).await >= 1.0);

    lab.api.patch_status(&budget, allow(1)).await.unwrap();
    until_evicted(&lab, &guarded).await;
    assert_eq!(lab.reread(&budget).await["status"]["disruptionsAllowed"], 0);
}

#[tokio::test]
async fn a_dry_run_reports_and_evicts_nothing() {
    let (lab, _turn) = dra_lab().await;
    let now = holder(&lab, "now", &lab.id, &[]).await;
    let soon = holder(&lab, "soon", &lab.id, &[tolerate(Some(2))]).await;
    let later = holder(&lab, "later", &lab.id, &[tolerate(Some(3_600))]).await;
    let berth = evictor(&lab, &["--eviction-dry-run", "--eviction-rate=0"]).await;
    taint_pool(&lab, &lab.id, taint("NoExecute")).await;
    lab.until_event(&later, "EvictionDryRun", "Would be deleted at").await;
    for pod in [&soon, &now] {
        lab.until_event(pod, "EvictionDryRun", "Would be deleted now").await;
        assert_untouched(&lab, pod).await;
    }
    until_metric(&berth, "berth_eviction_dry_runs_total", 2.0).await;
    assert_eq!(metric(&berth, DELETIONS).await, 0.0);
}

#[tokio::test]
async fn a_bad_rate_is_refused_with_the_fix() {
    let error = berth(&["serve", "--cert-dir=unused", "--eviction-rate", "-1"]).await.unwrap_err();
    assert_contains(error, "write pods a second");
}
