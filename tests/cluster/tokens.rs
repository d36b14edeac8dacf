//! Pools of units with no names.

use crate::support::*;

fn variable<'a>(pod: &'a Value, pool: &Value, suffix: &str) -> &'a Value {
    let wanted = format!("BERTH_{}_{suffix}", name(pool).to_uppercase().replace('-', "_"));
    let variables = pod["spec"]["containers"][0]["env"].as_array().unwrap();
    variables.iter().find(|each| each["name"] == wanted).unwrap_or(&Value::Null)
}

#[tokio::test]
async fn a_holder_has_one_hold_however_many_it_takes_and_the_advice_ends_a_wait() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("solver", json!({"tokens": 1_000_000_000})).await;
    let all = lab.holder("all", &pool, 1_000_000_000).await;
    assert_eq!(variable(&all, &pool, "COUNT")["value"], "1000000000");
    assert!(variable(&all, &pool, "DEVICES").is_null());
    assert_eq!(lab.until_holds(&pool, 1).await[0]["spec"]["count"], 1_000_000_000);
    lab.until_event(&all, "Allocated", "1000000000 tokens").await;
    let refusal = lab.api.create(&lab.pod_asking("more", &[(&pool, 1_000_000_001)], json!({}))).await;
    assert_contains(refusal.unwrap_err(), "at most 1000000000 tokens");
    lab.finish(&all).await;

    lab.api.patch(&pool, json!({"spec": {"tokens": 2_000}})).await.unwrap();
    lab.until_observed(&pool).await;
    lab.holder("first", &pool, 1_500).await;
    let second = lab.waiter("second", &pool, 700).await;
    lab.until(&pool, "its status", |pool| pool["status"]["used"] == 1_500 && pool["status"]["capacity"] == 2_000).await;
    assert_contains(lab.berth(&["status", name(&pool)]).await.unwrap(), "1500 tokens");
    let patch = r#"{"spec":{"tokens":2200}}"#;
    assert_contains(lab.berth(&["explain", "-n", &lab.id, "second"]).await.unwrap(), patch);
    lab.api.patch(&pool, serde_json::from_str(patch).unwrap()).await.unwrap();
    lab.until_bound(&second).await;

    let back = lab.api.patch(&pool, json!({"spec": {"tokens": null, "capacity": 5}})).await;
    assert_contains(back.unwrap_err(), "stays one");
}

#[tokio::test]
async fn a_claim_shares_tokens_which_rest_and_a_lost_hold_is_made_again() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("solver", json!({"tokens": 5_000, "shareable": true, "releaseDelaySeconds": 3_600})).await;
    let claim = lab.claim("team", &pool, json!({"count": 2_000})).await;
    let pods =
        futures::future::join_all(["a", "b"].map(|pod| lab.create(lab.pod_claiming(pod, "team", json!({}))))).await;
    for pod in &pods {
        assert_eq!(variable(&lab.until_bound(pod).await, &pool, "COUNT")["value"], "2000");
    }
    assert_contains(&Lab::condition(&lab.reread(&claim).await, "Allocated")["message"], "holds 2000 units");
    let own = lab.holder("own", &pool, 600).await;
    for hold in lab.until_holds(&pool, 2).await {
        lab.api.patch(&hold, json!({"metadata": {"finalizers": null}})).await.unwrap();
        lab.api.delete(&hold).await.unwrap();
        lab.until(&hold, "it to be made again", |again| again["spec"]["count"] == hold["spec"]["count"]).await;
    }
    lab.until_event(&own, "HoldRestored", "").await;

    for pod in &pods {
        lab.finish(pod).await;
    }
    lab.until(&claim, "its release", |claim| claim["status"]["devices"].is_null()).await;
    lab.until_bound(&lab.create(lab.pod_claiming("c", "team", json!({}))).await).await;
    lab.waiter("late", &pool, 401).await;
    assert_contains(lab.berth(&["status", name(&pool)]).await.unwrap(), "RESTING");
}

#[tokio::test]
async fn a_claim_for_more_than_a_pod_may_name_waits_and_says_why() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 9_999})).await;
    let claim = lab.claim("many", &pool, json!({"count": 513, "allocationMode": "Immediate"})).await;
    lab.until(&claim, "the cause", |claim| text(&Lab::condition(claim, "Allocated")["message"]).contains("512")).await;
    assert_contains(lab.api.create(&lab.pod_claiming("p", "many", json!({}))).await.unwrap_err(), "tokens");
}
