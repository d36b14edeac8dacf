//! Two teams on one pool.

use super::*;

async fn two_teams(spec: impl FnOnce(&str, &str) -> Value) -> (Lab, Lab, Value) {
    let (large, small) = tokio::join!(Lab::with_nodes(1), Lab::with_nodes(1));
    let pool = large.pool("seats", merged(json!({"order": "FairShare"}), spec(&large.id, &small.id))).await;
    (large, small, pool)
}

async fn flood(lab: &Lab, pool: &Value, pods: usize) -> Vec<Value> {
    let mut all = Vec::new();
    for number in 0..pods {
        all.push(lab.ask(&format!("p{number}"), pool, 1).await);
    }
    all
}

/// Waits until the pool is full of pods other than `ended`, and returns them, the oldest first.
async fn holders(lab: &Lab, pool: &Value, count: usize, ended: &Value) -> Vec<Value> {
    let mut holds = until("the seats to be taken", || async {
        let holds = lab.holds(pool).await;
        (holds.len() == count && holds.iter().all(|hold| hold["spec"]["holder"]["uid"] != ended["metadata"]["uid"]))
            .then_some(holds)
    })
    .await;
    holds.sort_by_key(|hold| text(&hold["metadata"]["resourceVersion"]).parse::<u64>().unwrap());
    holds.iter().map(|hold| json!({"apiVersion": "v1", "kind": "Pod", "metadata": hold["spec"]["holder"]})).collect()
}

#[tokio::test]
async fn behind_a_flood_the_small_team_gets_the_next_two_seats() {
    let (large, small, pool) = two_teams(|_, _| json!({"capacity": 40})).await;
    flood(&large, &pool, 200).await;
    until_waiting(&large, &pool, 160).await;
    let few = flood(&small, &pool, 2).await;
    until_waiting(&large, &pool, 162).await;
    let report = status(&large, &pool).await;
    let own = report["shares"].as_array().unwrap().iter().find(|share| share["namespace"] == small.id).unwrap();
    assert_eq!([&own["share"], &own["used"], &own["waiting"]], [20, 0, 2]);
    assert_eq!(report["waiting"][1]["namespace"], small.id);
    assert_contains(large.berth(&["status", name(&pool)]).await.unwrap(), "SHARE");

    let mut ended = Value::Null;
    for next in &few {
        ended = holders(&large, &pool, 40, &ended).await.remove(0);
        large.finish(&ended).await;
        small.until_bound(next).await;
    }
    until_waiting(&large, &pool, 160).await;
    large.kubectl(&["delete", "--raw", &format!("/api/v1/namespaces/{}/pods", large.id)]).await.unwrap();
}

#[tokio::test]
async fn under_steady_demand_use_follows_the_weights() {
    let (large, small, pool) =
        two_teams(|large, _| json!({"capacity": 0, "shares": [{"namespace": large, "weight": 3}]})).await;
    tokio::join!(flood(&small, &pool, 20), flood(&large, &pool, 40));
    until_waiting(&large, &pool, 60).await;
    large.api.patch(&pool, json!({"spec": {"capacity": 8}})).await.unwrap();
    let (mut ended, mut of_large) = (Value::Null, 0);
    for _ in 0..24 {
        let mut all = holders(&large, &pool, 8, &ended).await;
        of_large += all.iter().filter(|pod| pod["metadata"]["namespace"] == large.id).count();
        ended = all.remove(0);
        large.finish(&ended).await;
    }
    let ratio = of_large as f64 / (24 * 8 - of_large) as f64;
    println!("use was {ratio:.2} to 1");
    assert!((2.7..=3.3).contains(&ratio), "{ratio}");
}

#[tokio::test]
async fn an_idle_guarantee_is_lent_and_taken_back_and_a_max_holds() {
    let shares =
        |large: &str, small: &str| json!([{"namespace": small, "guaranteed": 2}, {"namespace": large, "max": 4}]);
    let (large, small, pool) =
        two_teams(|large, small| json!({"capacity": 5, "preemption": "LowerPriority", "shares": shares(large, small)}))
            .await;
    large.holder("first", &pool, 2).await;
    let lent = [large.holder("second", &pool, 1).await, large.holder("third", &pool, 1).await];
    large.until_refused(&large.ask("over", &pool, 1).await, "gives this namespace at most 4").await;
    for pod in ["a", "b"] {
        small.holder(pod, &pool, 1).await;
    }
    large.until_gone(&lent[1]).await;
    small.waiter("c", &pool, 1).await;

    let urgent = large.pod_asking("urgent", &[(&pool, 1)], large.ranked(9).await);
    large.api.patch(&pool, json!({"spec": {"shares": [{"namespace": large.id, "max": 3}]}})).await.unwrap();
    large.until_observed(&pool).await;
    large.until_bound(&large.create(urgent).await).await;
    large.until_gone(&lent[0]).await;
    assert_eq!(small.api.list("v1", "Pod", &small.id, "").await.unwrap().len(), 3);
}
