//! Holders whose time is up.

use jiff::Timestamp;

use super::*;

fn time(value: &Value) -> Timestamp {
    text(value).parse().unwrap()
}

fn for_seconds(seconds: &str) -> Value {
    json!({"metadata": {"labels": {"app": "hung"}, "annotations": {"berth.dev/hold-seconds": seconds}}})
}

#[tokio::test]
async fn a_hung_pod_is_warned_and_evicted_whatever_its_budget() {
    let lab = Lab::private(|options| options.serve_flags.push("--eviction-api".into())).await;
    lab.node("n", json!({})).await;
    let pool = lab.pool("rig", json!({"capacity": 1, "maxHoldSeconds": 3_600})).await;
    let asking = |pod, seconds| lab.pod_asking(pod, &[(&pool, 1)], for_seconds(seconds));
    assert_contains(lab.api.create(&asking("p", "10m")).await.unwrap_err(), "write a number of seconds");
    let (metadata, spec) = (json!({"namespace": lab.id, "name": "b"}), json!({"maxUnavailable": 0, "selector": {}}));
    lab.create(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}))
        .await;

    let hung = lab.until_bound(&lab.create(asking("hung", "2")).await).await;
    let next = lab.create(asking("next", "600")).await;
    lab.until_event(&hung, "TimeAlmostUp", "evicted then").await;
    lab.until_event(&hung, "TimeIsUp", "berth.dev/hold-seconds").await;
    let next = lab.until_bound(&next).await;

    // Its time counts from its bind, and a restart does not start it again.
    lab.sandbox.berth().process.terminate();
    until("Berth to end", || async { lab.sandbox.berth().process.exit_status() }).await;
    lab.sandbox.berth().process.restart().unwrap();
    let status: Value =
        serde_json::from_str(&lab.berth(&["status", name(&pool), "-o", "json"]).await.unwrap()).unwrap();
    let bound = time(&Lab::condition(&next, "PodScheduled")["lastTransitionTime"]);
    assert_eq!(time(&status["pools"][0]["holders"][0]["expiresAt"]).duration_since(bound).as_secs(), 600);
    for shown in [&["status", name(&pool)][..], &["explain", "-n", &lab.id, "next"]] {
        assert_contains(lab.berth(shown).await.unwrap(), " left");
    }
}

#[tokio::test]
async fn a_lowered_limit_gives_present_holders_warning_and_notice() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.until_observed(&lab.pool("rig", json!({"capacity": 2, "maxHoldSeconds": 50})).await).await;
    let (pod, claim) = (lab.holder("old", &pool, 1).await, immediate(&lab, "loan", &pool, json!({})).await);
    until_allocated(&lab, &claim).await;
    let lowered = Timestamp::now();
    lab.api.patch(&pool, json!({"spec": {"maxHoldSeconds": 1}})).await.unwrap();
    lab.until_event(&pod, "TimeIsUp", "its notice past the maxHoldSeconds").await;
    assert!((5..30).contains(&Timestamp::now().duration_since(lowered).as_secs()));
    let claim = until_condition(&lab, &claim, "Allocated", "Expired").await;
    assert!((5..30).contains(&time(&claim["status"]["expiresAt"]).duration_since(lowered).as_secs()));
    lab.until_event(&pod, "TimeAlmostUp", "").await;
    lab.until_event(&claim, "TimeAlmostUp", "").await;
}

#[tokio::test]
async fn an_expired_claim_loses_its_pods_and_takes_nothing_again() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("rig", json!({"capacity": 1, "maxHoldSeconds": 3_600})).await;
    let claim = immediate(&lab, "loan", &pool, json!({"holdSeconds": 9_999})).await;
    let pod = lab.until_bound(&lab.create(lab.pod_claiming("user", "loan", json!({}))).await).await;
    let claim = lab.until(&claim, "its end", |claim| claim["status"]["expiresAt"].is_string()).await;
    let allocated = time(&Lab::condition(&claim, "Allocated")["lastTransitionTime"]);
    assert_eq!(time(&claim["status"]["expiresAt"]).duration_since(allocated).as_secs(), 3_600);
    assert_contains(lab.api.patch(&claim, json!({"spec": {"selector": "name=0"}})).await.unwrap_err(), "cannot change");

    let next = lab.waiter("next", &pool, 1).await;
    lab.api.patch(&claim, json!({"spec": {"holdSeconds": 1}})).await.unwrap();
    lab.until_event(&pod, "TimeIsUp", "claim loan has expired").await;
    lab.finish(&lab.until_bound(&next).await).await;
    lab.until_holds(&pool, 0).await;

    lab.api.patch(&claim, json!({"spec": {"holdSeconds": 3_600}})).await.unwrap();
    lab.until_refused(&lab.create(lab.pod_claiming("late", "loan", json!({}))).await, "claim loan has expired").await;
    lab.holder("another", &pool, 1).await;
    let claim = until_condition(&lab, &claim, "Allocated", "Expired").await;
    assert!(claim["status"]["devices"].is_null());
}

#[tokio::test]
async fn no_grace_period_outlasts_a_limit_for_long() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("rig", json!({"capacity": 1, "maxHoldSeconds": 1})).await;
    let annotations = json!({berth::sandbox::STOP_SECONDS: "999999"});
    let deaf = json!({"metadata": {"annotations": annotations}, "spec": {"terminationGracePeriodSeconds": 999_999}});
    let deaf = lab.create(lab.pod_asking("deaf", &[(&pool, 1)], deaf)).await;
    lab.until(&deaf, "its eviction", |pod| pod["metadata"]["deletionGracePeriodSeconds"] == 999_999).await;
    lab.until_gone(&deaf).await;
    lab.until_holds(&pool, 0).await;
}
