//! Claims and per-host units.

use std::collections::BTreeSet;

use futures::future::join_all;

use crate::support::*;

async fn user(lab: &Lab, pod: &str, claim: &str) -> Value {
    lab.create(lab.pod_claiming(pod, claim, json!({}))).await
}

async fn until_state(lab: &Lab, claim: &Value, reason: &str) -> Value {
    lab.until(claim, reason, |claim| Lab::condition(claim, "Allocated")["reason"] == reason).await
}

#[tokio::test]
async fn a_claim_holds_from_its_first_pod_to_its_last() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("rigs", json!({"capacity": 3, "nodeSelector": {"matchLabels": {"lab": lab.id}}})).await;
    let claim = lab.claim("bench", &pool, json!({"count": 2})).await;
    until_state(&lab, &claim, "WaitingForFirstConsumer").await;
    assert!(lab.holds(&pool).await.is_empty());

    let first = lab.until_bound(&user(&lab, "first", "bench").await).await;
    assert_eq!(devices(&first, &pool), "0,1");
    let status = &until_state(&lab, &claim, "Allocated").await["status"];
    assert_eq!((&status["devices"], &status["nodeSelector"]), (&json!(["0", "1"]), &pool["spec"]["nodeSelector"]));
    assert_eq!(status["pods"][0]["uid"], first["metadata"]["uid"]);
    assert_contains(
        lab.api.patch(&claim, json!({"spec": {"count": 1}})).await.unwrap_err(),
        "allocated or booked Claim cannot change",
    );

    let again = lab.extender(lab.sandbox.berth()).post("/bind", &binding(&first, node_of(&first))).await;
    assert_eq!((text(&again["Error"]), lab.holds(&pool).await.len()), ("", 2));

    let second = user(&lab, "second", "bench").await;
    lab.until_refused(&second, "claim bench is in use by another pod").await;
    lab.finish(&first).await;
    lab.until_bound(&second).await;
    lab.finish(&second).await;
    lab.until_holds(&pool, 0).await;
    until_state(&lab, &claim, "WaitingForFirstConsumer").await;
    lab.api.patch(&claim, json!({"spec": {"count": 1}})).await.unwrap();
}

#[tokio::test]
async fn sharers_that_arrive_together_are_counted_once_and_follow_the_claim() {
    let lab = Lab::with_nodes(4).await;
    let pool = lab.pool("cards", json!({"scope": "Node", "capacity": 1, "shareable": true})).await;
    let claim = lab.claim("card", &pool, json!({})).await;
    let names: Vec<String> = (0..12).map(|index| format!("p{index}")).collect();
    let pods = join_all(names.iter().map(|pod| async { lab.until_bound(&user(&lab, pod, "card").await).await })).await;
    let status = &lab.reread(&claim).await["status"];
    assert_eq!(pods.iter().map(node_of).collect::<BTreeSet<_>>(), [text(&status["nodeName"])].into());
    assert_eq!((status["pods"].as_array().unwrap().len(), lab.holds(&pool).await.len()), (12, 1));

    // In use, it outlives its deletion, but takes no new pod.
    lab.api.delete(&claim).await.unwrap();
    let late = lab.pod_claiming("late", "card", json!({}));
    assert_contains(until("a refusal", || async { lab.api.dry_run(&late).await.err() }).await, "being deleted");
    join_all(pods[1..].iter().map(|pod| lab.finish(pod))).await;
    lab.until(&claim, "one pod to be left", |claim| claim["status"]["pods"].as_array().unwrap().len() == 1).await;
    assert_eq!(lab.holds(&pool).await.len(), 1);
    lab.finish(&pods[0]).await;
    lab.until_gone(&claim).await;
    lab.until_holds(&pool, 0).await;
}

#[tokio::test]
async fn an_immediate_claim_picks_its_node_and_holds_until_it_is_deleted() {
    let lab = Lab::with_nodes(2).await;
    let immediate = || json!({"allocationMode": "Immediate"});
    for (placement, expected) in [("Spread", 2), ("Pack", 1)] {
        let spec = json!({"scope": "Node", "capacity": 2, "placement": placement, "nodeSelector": {"matchLabels": {"lab": lab.id}}});
        let pool = lab.pool(&placement.to_lowercase(), spec).await;
        let mut nodes = BTreeSet::new();
        for index in 0..2 {
            let claim = lab.claim(&format!("{}-{index}", name(&pool)), &pool, immediate()).await;
            nodes.insert(text(&until_state(&lab, &claim, "Allocated").await["status"]["nodeName"]).to_owned());
        }
        assert_eq!(nodes.len(), expected, "{placement}");
    }

    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let first = until_state(&lab, &lab.claim("first", &pool, immediate()).await, "Allocated").await;
    let second = lab.claim("second", &pool, immediate()).await;
    lab.until(&second, "the reason", |claim| {
        text(&Lab::condition(claim, "Allocated")["message"]).contains("has no free unit")
    })
    .await;
    let patient = user(&lab, "patient", "second").await;
    lab.until_refused(&patient, "claim second has no units").await;

    lab.finish(&lab.until_bound(&user(&lab, "brief", "first").await).await).await;
    let idle = lab.until(&first, "the pod to leave", |claim| claim["status"]["pods"].is_null()).await;
    assert_eq!(idle["status"]["devices"], json!(["0"]));
    lab.api.delete(&first).await.unwrap();
    assert_eq!(devices(&lab.until_bound(&patient).await, &pool), "0");
}

#[tokio::test]
async fn a_waiting_claim_says_why_and_a_forged_status_gives_nothing() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let holder = lab.holder("holder", &pool, 1).await;
    let claim = lab.claim("forged", &pool, json!({})).await;
    lab.api.patch_status(&claim, json!({"devices": ["0"]})).await.unwrap();
    let pod = user(&lab, "pod", "forged").await;
    let waiting = until_state(&lab, &claim, "Waiting").await;
    assert_contains(&Lab::condition(&waiting, "Allocated")["message"], "has no free unit");
    assert_eq!(node_of(&lab.reread(&pod).await), "");
    lab.finish(&holder).await;
    lab.until_bound(&pod).await;
}

#[tokio::test]
async fn pods_on_one_node_share_a_per_host_unit() {
    let lab = Lab::with_nodes(3).await;
    // With two seats, only the preference for a node that has one keeps them together.
    for (label, capacity) in [("one", 1), ("two", 2)] {
        let pool = lab.pool(label, json!({"capacity": capacity, "countPer": "Node"})).await;
        let names: Vec<String> = (0..4).map(|index| format!("{label}-{index}")).collect();
        let mut pods = if capacity == 1 { Vec::new() } else { vec![lab.holder("lead", &pool, 1).await] };
        pods.extend(join_all(names.iter().map(|pod| lab.holder(pod, &pool, 1))).await);
        assert!(pods.iter().all(|pod| node_of(pod) == node_of(&pods[0]) && devices(pod, &pool) == "0"));

        join_all(pods[1..].iter().map(|pod| lab.finish(pod))).await;
        let hold = &lab.until_holds(&pool, 1).await[0];
        lab.until(hold, "one pod to be left", |hold| hold["spec"]["pods"].as_array().unwrap().len() == 1).await;
        lab.finish(&pods[0]).await;
        lab.until_holds(&pool, 0).await;
    }
}

#[tokio::test]
async fn unsuitable_nodes_weighs_all_asks_together() {
    let lab = Lab::with_nodes(2).await;
    let (n1, n2) = (lab.unique("n1"), lab.unique("n2"));
    let (slots, seats) = (
        lab.pool("slots", json!({"scope": "Node", "capacity": 2})).await,
        lab.pool("seats", json!({"capacity": 1})).await,
    );
    lab.until_observed(&lab.claim("extra", &slots, json!({})).await).await;
    lab.until_observed(&seats).await;
    let on_n1 = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": n1}}});
    lab.until_bound(&lab.create(lab.pod_asking("resident", &[(&slots, 1)], on_n1)).await).await;

    let pod = lab.pod_asking(
        "pod",
        &[(&slots, 1), (&seats, 1)],
        json!({"metadata": {"annotations": {"berth.dev/claims": "extra"}}}),
    );
    let (extender, request) = (lab.extender(lab.sandbox.berth()), json!({"Pod": pod, "NodeNames": [n1, n2]}));
    let full = json!({&n1: format!("pool {} has no free unit on the node", name(&slots))});
    let asks = json!([
        {"Pool": name(&seats), "Claim": "", "UnsuitableNodes": {}},
        {"Pool": name(&slots), "Claim": "", "UnsuitableNodes": full},
        {"Pool": name(&slots), "Claim": "extra", "UnsuitableNodes": full},
    ]);
    assert_eq!(extender.post("/unsuitable-nodes", &request).await, json!({"Asks": asks, "Error": ""}));
    assert_eq!(extender.post("/filter", &request).await["NodeNames"], json!([n2]));
}

#[tokio::test]
async fn a_claim_gets_back_the_finalizer_that_an_uninstall_took() {
    let lab = Lab::private(|_| {}).await;
    lab.node("n", json!({})).await;
    let pool = lab.pool("rig", json!({"capacity": 1})).await;
    let claim = lab.claim("bench", &pool, json!({"allocationMode": "Immediate"})).await;
    lab.until(&claim, "its units", |claim| claim["status"]["devices"].is_array()).await;
    lab.sandbox.berth().process.terminate();
    until("Berth to end", || async { lab.sandbox.berth().process.exit_status() }).await;
    lab.berth(&["uninstall", "--finalizers-only", "--yes"]).await.unwrap();
    assert!(lab.reread(&claim).await["metadata"]["finalizers"].is_null());
    lab.sandbox.berth().process.restart().unwrap();
    lab.until(&claim, "its finalizer", |claim| claim["metadata"]["finalizers"] == json!(["berth.dev/in-use"])).await;
}
