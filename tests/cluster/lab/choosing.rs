//! Selectors, and the limit on sharers.

use super::*;

#[tokio::test]
async fn pods_and_claims_get_the_rigs_that_they_select_in_either_way() {
    for assign in ["AtBind", "BeforeScheduling"] {
        let lab = Lab::with_nodes(1).await;
        let pool = rigs(&lab, json!({"assign": assign, "preemption": "LowerPriority"})).await;
        let holder = lab.until_bound(&lab.create(choosing(&lab, "holder", &pool, "model=x,firmware>2.9")).await).await;
        assert_eq!(devices(&holder, &pool), "new");
        let rare = lab.create(choosing(&lab, "rare", &pool, "name=new")).await;
        lab.until_refused(&rare, "too few free devices that match \"name=new\"").await;

        // It holds up nobody who wants another.
        let claim = immediate(&lab, "claim", &pool, json!({"selector": "model!=x"})).await;
        assert_eq!(until_allocated(&lab, &claim).await["status"]["devices"], json!(["other"]));
        let bystander = lab.holder("bystander", &pool, 1).await;
        let explanation = lab.berth(&["explain", "-n", &lab.id, "rare"]).await.unwrap();
        assert!(explanation.contains("holder") && !explanation.contains("bystander"), "{explanation}");
        assert_contains(explanation, "1 more unit like new");

        lab.finish(&holder).await;
        assert_eq!(devices(&lab.until_bound(&rare).await, &pool), "new");
        let urgent = lab.create(merged(choosing(&lab, "urgent", &pool, "firmware<2.10"), lab.ranked(9).await)).await;
        assert_eq!(devices(&lab.until_bound(&urgent).await, &pool), "old");
        lab.until_gone(&bystander).await;
        assert!(lab.reread(&rare).await["metadata"]["deletionTimestamp"].is_null());
    }
}

#[tokio::test]
async fn a_mistake_is_refused_and_a_selector_that_matches_nothing_is_warned_of() {
    let lab = Lab::with_nodes(1).await;
    let pool = rigs(&lab, json!({})).await;
    let claim = |selector| {
        let (metadata, spec) =
            (json!({"namespace": lab.id, "name": "c"}), json!({"pool": name(&pool), "selector": selector}));
        json!({"apiVersion": "berth.dev/v1", "kind": "Claim", "metadata": metadata, "spec": spec})
    };
    for mistaken in [choosing(&lab, "p", &pool, "model=x firmware>2"), claim("model=x firmware>2")] {
        assert_contains(lab.api.create(&mistaken).await.unwrap_err(), "character 9");
    }
    for hopeless in [choosing(&lab, "p", &pool, "model=z"), claim("model=z")] {
        let file = lab.sandbox.plane().unused_file("hopeless", "json");
        std::fs::write(&file, hopeless.to_string()).unwrap();
        let warned = lab.kubectl(&["create", "--warnings-as-errors", "-f", file.to_str().unwrap()]).await;
        assert_contains(warned.unwrap_err(), "model is one of x, y");
    }
    let waiter = lab.until_refused(&lab.plain_pod("p", json!({})), "matches no device").await;
    assert_contains(lab.berth(&["explain", "-n", &lab.id, "p", "-o", "json"]).await.unwrap(), "NoMatch");
    for key in [format!("select.berth.dev/{}", name(&pool)), "berth.dev/hold-seconds".into()] {
        let changed = lab.api.patch(&waiter, json!({"metadata": {"annotations": {key: "1"}}})).await;
        assert_contains(changed.unwrap_err(), "cannot change");
    }

    lab.api
        .patch(&pool, json!({"spec": {"devices": [{"name": "bought", "attributes": {"model": "z"}}]}}))
        .await
        .unwrap();
    assert_eq!(devices(&lab.until_bound(&waiter).await, &pool), "bought");
}

#[tokio::test]
async fn a_claim_takes_no_more_pods_than_max_sharers() {
    let lab = Lab::with_nodes(2).await;
    let pool = lab.pool("seat", json!({"capacity": 1, "shareable": true, "maxSharers": 2})).await;
    let claim = lab.claim("shared", &pool, json!({})).await;
    let pods = (0..5).map(|number| lab.create(lab.pod_claiming(&format!("p{number}"), "shared", json!({}))));
    futures::future::join_all(pods).await;
    let settled = |waiting: usize| {
        let lab = &lab;
        until("two to run and the others to wait", move || async move {
            let pods = lab.api.list("v1", "Pod", &lab.id, "").await.unwrap();
            let is_crowded_out =
                |pod: &&Value| text(&Lab::condition(pod, "PodScheduled")["message"]).contains("limit of 2 pods");
            let running = Vec::from_iter(
                pods.iter().filter(|pod| !node_of(pod).is_empty() && pod["status"]["phase"] != "Succeeded"),
            );
            assert!(running.len() <= 2);
            (running.len() == 2 && pods.iter().filter(is_crowded_out).count() == waiting).then(|| running[0].clone())
        })
    };
    lab.finish(&settled(3).await).await;
    settled(2).await;
    assert_eq!(lab.reread(&claim).await["status"]["pods"].as_array().unwrap().len(), 2);
}
