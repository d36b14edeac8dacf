//! All that a pool offers, by this way too.

use super::{OTHER, early, shared, until_assigned};
use crate::support::*;

fn variable<'a>(pod: &'a Value, ending: &str) -> &'a Value {
    let mut variables = pod["spec"]["containers"][0]["env"].as_array().unwrap().iter();
    variables.find(|each| text(&each["name"]).ends_with(ending)).unwrap()
}

#[tokio::test]
async fn claims_tokens_variables_and_namespace_limits() {
    let lab = shared().await;
    let rigs = lab
        .pool("rigs", early(json!({"devices": [{"name": "a", "attributes": {"port": "7"}}], "shareable": true})))
        .await;
    let tokens = lab.pool("tokens", early(json!({"tokens": 1_000, "maxPerNamespace": 500}))).await;
    let claim = lab.claim("bench", &rigs, json!({})).await;
    let more = json!({"metadata": {"annotations": {"berth.dev/claims": "bench"}}, "spec": {"schedulerName": OTHER}});
    let ask = |pod| lab.create(lab.pod_asking(pod, &[(&tokens, 200)], more.clone()));
    let (first, second) = (lab.until_bound(&ask("first").await).await, lab.until_bound(&ask("second").await).await);
    assert_eq!((devices(&first, &rigs), devices(&second, &rigs)), ("a", "a"));
    assert_eq!(variable(&first, "_COUNT")["value"], "200");
    let key = text(&variable(&first, "_PORT")["valueFrom"]["fieldRef"]["fieldPath"]).split('\'').nth(1).unwrap();
    assert_eq!(first["metadata"]["annotations"][key], "7");

    let third = lab.until_refused(&ask("third").await, "gives one namespace at most 500").await;
    assert_contains(lab.berth(&["explain", "-n", &lab.id, "third"]).await.unwrap(), "raise maxPerNamespace");
    lab.finish(&first).await;
    for pod in [lab.until_bound(&third).await, second] {
        lab.finish(&pod).await;
    }
    lab.until(&claim, "its release", |claim| claim["status"]["devices"].is_null()).await;
    tokio::join!(lab.until_holds(&rigs, 0), lab.until_holds(&tokens, 0));
}

#[tokio::test]
async fn it_runs_only_where_the_pool_is_offered_and_leaves_a_tainted_device() {
    let lab = shared().await;
    for node in ["east", "broken"] {
        lab.node(node, json!({"metadata": {"labels": {"side": "east"}}})).await;
    }
    let taint = json!({"key": "cable", "effect": "NoSchedule", "nodeName": lab.unique("broken")});
    let pool = lab
        .pool(
            "seats",
            early(json!({"capacity": 6, "nodeSelector": {"matchLabels": {"side": "east"}}, "taints": [taint]})),
        )
        .await;
    let mut holders = Vec::new();
    for pod in ["a", "b", "c", "d", "e", "f"] {
        holders.push(lab.holder(pod, &pool, 1).await);
    }
    assert!(holders.iter().all(|pod| node_of(pod) == lab.unique("east")));
    lab.berth(&["taint", name(&pool), "worn:NoExecute", "--device=2"]).await.unwrap();
    lab.until_gone(&holders[2]).await;
    lab.until_holds(&pool, 5).await;
    lab.waiter("next", &pool, 1).await;
}

#[tokio::test]
async fn it_preempts_and_waits_for_other_gates() {
    let lab = shared().await;
    let pool = lab.pool("seat", early(json!({"capacity": 1, "preemption": "LowerPriority"}))).await;
    let (low, urgent) = (lab.holder("low", &pool, 1).await, lab.ranked(5).await);
    let queued = merged(urgent.clone(), json!({"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}));
    let queued = lab.create(lab.pod_asking("queued", &[(&pool, 1)], queued)).await;
    let high = lab.until_bound(&lab.create(lab.pod_asking("high", &[(&pool, 1)], urgent)).await).await;
    lab.until_event(&low, "Preempted", "pod high").await;
    lab.until(&high, "its mark to go", |pod| Lab::condition(pod, "berth.dev/Preempting").is_null()).await;

    lab.finish(&high).await;
    lab.until_holds(&pool, 0).await;
    lab.api.patch(&queued, json!({"spec": {"schedulingGates": [{"name": "berth.dev/assign"}]}})).await.unwrap();
    lab.until_bound(&queued).await;
}

#[tokio::test]
async fn a_holder_with_no_node_stands_out_and_is_evicted_in_time() {
    let lab = shared().await;
    let pool = lab.pool("seat", early(json!({"capacity": 1, "releaseDelaySeconds": 600}))).await;
    let lost =
        lab.create(lab.pod_asking("lost", &[(&pool, 1)], json!({"spec": {"nodeSelector": {"no": "node"}}}))).await;
    lab.until_refused(&lost, "didn't match Pod's node affinity").await;
    let next = lab.waiter("next", &pool, 1).await;

    let status = lab.berth(&["status", name(&pool)]).await.unwrap();
    assert_contains(status, "HAS NO NODE");
    let explained =
        lab.berth(&["explain", "-n", &lab.id, "lost"]).await.unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    for part in ["but has no node. Without one, it is evicted in 1", "didn't match Pod's node affinity"] {
        assert_contains(&explained, part);
    }
    assert_contains(
        lab.berth(&["explain", "-n", &lab.id, "next"]).await.unwrap(),
        &format!("berth explain -n {} lost", lab.id),
    );
    let gauge = async |series: &str| metric(lab.sandbox.berth(), &format!("{series}{{pool=\"{}\"", name(&pool))).await;
    assert!(gauge("berth_pool_nodeless_units").await == 1.0 && gauge("berth_longest_nodeless_seconds").await > 0.0);

    lab.api.patch(&pool, json!({"spec": {"startSeconds": 5}})).await.unwrap();
    lab.until_event(&lost, "NotStarted", "no scheduler found it a node").await;
    // No pod has used the unit, so it does not rest.
    lab.until_bound(&next).await;
}

#[tokio::test]
async fn pods_whose_gates_cannot_be_lifted_hold_up_nobody() {
    let lab = shared().await;
    let pool = lab.pool("seat", early(json!({"capacity": 1}))).await;
    let (holder, mut stuck) = (lab.holder("holder", &pool, 1).await, Vec::new());
    for at in 0..5 {
        stuck.push(lab.waiter(&format!("stuck{at}"), &pool, 1).await);
    }
    let able = lab.waiter("able", &pool, 1).await;
    let binding = lab.forbid("UPDATE", "pods", "stuck").await;
    let label = || json!({"metadata": {"labels": {"a": fastrand::u32(..).to_string()}}});
    until("the policy", || async { lab.api.patch(&stuck[0], label()).await.err() }).await;
    lab.finish(&holder).await;
    let able = lab.until_bound(&able).await;
    lab.until_event(&stuck[0], "NotAssigned", "forbidden by the test").await;

    lab.api.delete(&binding).await.unwrap();
    lab.api.patch(&pool, json!({"spec": {"capacity": 5}})).await.unwrap();
    lab.finish(&able).await;
    futures::future::join_all(stuck.iter().map(|pod| until_assigned(&lab, pod))).await;
}

#[tokio::test]
async fn only_a_holder_whose_node_is_coming_keeps_its_seat_from_a_pod_that_could_run() {
    let lab = shared().await;
    let pool = lab.pool("seats", early(json!({"capacity": 2}))).await;
    let mut holders = Vec::new();
    for (pod, reason) in [("expecting", "TriggeredScaleUp"), ("hopeless", "NotTriggerScaleUp")] {
        let nowhere = json!({"spec": {"nodeSelector": {"no": "node"}}});
        let holder = lab.create(lab.pod_asking(pod, &[(&pool, 1)], nowhere)).await;
        lab.until_refused(&holder, "didn't match Pod's node affinity").await;
        let object = json!({"kind": "Pod", "namespace": lab.id, "name": pod, "uid": holder["metadata"]["uid"]});
        let metadata = json!({"namespace": lab.id, "name": pod});
        let event = json!({"apiVersion": "v1", "kind": "Event", "metadata": metadata, "involvedObject": object, "reason": reason});
        lab.create(event).await;
        holders.push(holder);
    }
    let (first, second) = (lab.waiter("first", &pool, 1).await, lab.waiter("second", &pool, 1).await);
    lab.until_event(&holders[1], "NotStarted", "no autoscaler is bringing one").await;
    lab.finish(&lab.until_bound(&first).await).await;
    lab.until_bound(&second).await;
    let expecting = lab.api.reread(&holders[0]).await.unwrap().unwrap();
    assert!(Lab::condition(&expecting, "DisruptionTarget").is_null());
}
