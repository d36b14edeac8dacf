//! The waiting line, quotas and preemption, through the real scheduler.

mod gate;
mod samples;
mod set_aside;

use berth::sandbox::{MANUAL, RUN_SECONDS};
use futures::future::join_all;

use crate::support::*;

/// The names of the pods that are neither gone nor going.
async fn staying(lab: &Lab) -> Vec<String> {
    let pods = lab.api.list("v1", "Pod", &lab.id, "").await.unwrap();
    pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).map(|pod| name(pod).to_owned()).collect()
}

#[tokio::test]
async fn a_hundred_waiters_are_served_by_priority_then_age_with_few_wakes() {
    let lab = Lab::private(|options| options.kubelets = false).await;
    lab.node("n", json!({})).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let mut holder = lab.holder("holder", &pool, 1).await;
    let classes = [lab.ranked(30).await, lab.ranked(20).await, lab.ranked(10).await];
    let (mut random, mut line) = (fastrand::Rng::with_seed(7), Vec::new());
    for age in 0..100 {
        // Names run against age, so that sorting by name cannot pass.
        let class = random.usize(..3);
        line.push((
            class,
            lab.create(lab.pod_asking(&format!("w{}", 999 - age), &[(&pool, 1)], classes[class].clone())).await,
        ));
    }
    for (_, pod) in &line {
        lab.until_refused(pod, name(&pool)).await;
    }
    line.sort_by_key(|(class, _)| *class);
    for (index, (_, next)) in line.iter().enumerate() {
        // Each end also sends every waiter through filter again, in the scheduler's own order.
        lab.finish(&holder).await;
        let uid = &holder["metadata"]["uid"];
        let hold = until("the seat to pass on", || async {
            lab.holds(&pool).await.pop().filter(|hold| hold["spec"]["holder"]["uid"] != *uid)
        })
        .await;
        assert_eq!(hold["spec"]["holder"]["name"], name(next), "at place {index}");
        holder = lab.until_bound(next).await;
    }
    let wakes = metric(lab.sandbox.berth(), "berth_wakes_total").await;
    assert!(wakes <= 200.0, "{wakes} wakes");
}

#[tokio::test]
async fn a_pod_asking_for_every_seat_gets_its_turn_in_a_stream_of_small_ones() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 4})).await;
    let mut running = Vec::new();
    for index in 0..4 {
        running.push(lab.holder(&format!("early-{index}"), &pool, 1).await);
    }
    let big = lab.waiter("big", &pool, 4).await;
    let brief = json!({"metadata": {"annotations": {RUN_SECONDS: "0.1"}}});
    let mut stream = Vec::new();
    for (index, holder) in running.iter().enumerate() {
        let small = lab.create(lab.pod_asking(&format!("small-{index}"), &[(&pool, 1)], brief.clone())).await;
        stream.push(lab.until_refused(&small, name(&pool)).await);
        lab.finish(holder).await;
        lab.until_holds(&pool, [3, 2, 1, 4][index]).await;
    }
    assert_eq!(devices(&lab.until_bound(&big).await, &pool), "0,1,2,3");
    lab.finish(&big).await;
    join_all(stream.iter().map(|small| lab.until_bound(small))).await;
}

#[tokio::test]
async fn pods_that_cannot_run_anyway_do_not_hold_up_the_line() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let holder = lab.holder("holder", &pool, 1).await;
    let ask = |pod: &str, spec: Value| lab.create(lab.pod_asking(pod, &[(&pool, 1)], json!({"spec": spec})));
    let gated = ask("gated", json!({"schedulingGates": [{"name": "example.com/wait"}]})).await;
    lab.until_refused(&ask("huge", json!({"nodeSelector": {"size": "huge"}})).await, "didn't match").await;
    // This one is in line until a pod that it shuns arrives on the only node.
    let shunned =
        json!([{"labelSelector": {"matchLabels": {"noisy": "yes"}}, "topologyKey": "kubernetes.io/hostname"}]);
    let shy = ask(
        "shy",
        json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": shunned}}}),
    )
    .await;
    lab.until_refused(&shy, name(&pool)).await;
    let last = lab.waiter("last", &pool, 1).await;
    lab.until_bound(&lab.create(lab.plain_pod("noisy", json!({"metadata": {"labels": {"noisy": "yes"}}}))).await).await;
    lab.finish(&holder).await;
    lab.until_bound(&last).await;

    lab.api.patch(&gated, json!({"spec": {"schedulingGates": null}})).await.unwrap();
    lab.finish(&last).await;
    lab.until_bound(&gated).await;
}

#[tokio::test]
async fn one_namespace_cannot_take_the_whole_pool_by_pods_or_claims() {
    let (lab, other) = (Lab::with_nodes(1).await, Lab::with_nodes(1).await);
    let pool = lab.pool("seats", json!({"capacity": 4, "maxPerNamespace": 2})).await;
    let claim = lab.claim("kept", &pool, json!({"allocationMode": "Immediate"})).await;
    lab.until_holds(&pool, 1).await;
    let first = lab.holder("first", &pool, 1).await;
    let second = lab.ask("second", &pool, 1).await;
    lab.until_refused(&second, "gives one namespace at most 2 units").await;
    let more = lab.claim("more", &pool, json!({"allocationMode": "Immediate"})).await;
    lab.until(&more, "the reason", |claim| {
        text(&Lab::condition(claim, "Allocated")["message"]).contains("at most 2 units")
    })
    .await;
    other.holder("theirs", &pool, 2).await;

    lab.api.delete(&claim).await.unwrap();
    lab.until_bound(&second).await;
    lab.finish(&first).await;
    lab.until(&more, "its unit", |claim| claim["status"]["devices"].is_array()).await;
}

#[tokio::test]
async fn preemption_evicts_exactly_the_needed_holders_and_keeps_their_units() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 4, "preemption": "LowerPriority"})).await;
    let slow = json!({"metadata": {"annotations": {MANUAL: ""}}});
    let (low, mut holders) = (lab.ranked(1).await, Vec::new());
    for (pod, class) in
        [("low-old", low.clone()), ("low-1", low.clone()), ("low-2", low.clone()), ("mid", lab.ranked(5).await)]
    {
        holders.push(
            lab.until_bound(&lab.create(lab.pod_asking(pod, &[(&pool, 1)], merged(class, slow.clone()))).await).await,
        );
    }
    let polite = lab.create(lab.pod_asking("polite", &[(&pool, 1)], lab.priority(20, "Never").await)).await;
    lab.until_refused(&polite, name(&pool)).await;
    let urgent = lab.create(lab.pod_asking("urgent", &[(&pool, 2)], lab.ranked(10).await)).await;

    for victim in &holders[1..3] {
        let victim = lab.until(victim, "its eviction", |pod| pod["metadata"]["deletionTimestamp"].is_string()).await;
        assert_eq!(Lab::condition(&victim, "DisruptionTarget")["status"], "True");
    }
    // The victims go one at a time, and a replacement is waiting for the first free unit.
    lab.api.delete_with(&holders[1], json!({"gracePeriodSeconds": 0})).await.unwrap();
    lab.until_holds(&pool, 3).await;
    lab.until_refused(&lab.create(lab.pod_asking("replacement", &[(&pool, 1)], low)).await, name(&pool)).await;
    lab.api.delete_with(&holders[2], json!({"gracePeriodSeconds": 0})).await.unwrap();
    assert_eq!(devices(&lab.until_bound(&urgent).await, &pool), "1,2");
    lab.until(&urgent, "the mark to go", |pod| Lab::condition(pod, "berth.dev/Preempting").is_null()).await;
    assert_eq!(staying(&lab).await, ["low-old", "mid", "polite", "replacement", "urgent"]);
}

#[tokio::test]
async fn preemption_goes_round_a_disruption_budget() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 3, "preemption": "LowerPriority"})).await;
    let guarded = merged(lab.ranked(1).await, json!({"metadata": {"labels": {"app": "guarded"}}}));
    for (pod, class) in [("guarded-old", guarded.clone()), ("guarded-young", guarded), ("mid", lab.ranked(5).await)] {
        lab.until_bound(&lab.create(lab.pod_asking(pod, &[(&pool, 1)], class)).await).await;
    }
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}});
    let budget = lab.create(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"namespace": lab.id, "name": "b"}, "spec": spec})).await;
    lab.until(&budget, "one disruption to be allowed", |budget| budget["status"]["disruptionsAllowed"] == 1).await;

    lab.until_bound(&lab.create(lab.pod_asking("urgent", &[(&pool, 2)], lab.ranked(10).await)).await).await;
    let left = staying(&lab).await;
    assert!(left.len() == 2 && left[0].starts_with("guarded") && left[1] == "urgent", "{left:?}");
}

#[tokio::test]
async fn a_preemptor_is_told_of_a_budget_and_goes_ahead_once_it_is_lifted() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1, "preemption": "LowerPriority"})).await;
    lab.claim("shared", &pool, json!({})).await;
    lab.until_bound(&lab.create(lab.pod_claiming("guarded", "shared", json!({}))).await).await;
    let budget = lab.create(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"namespace": lab.id, "name": "b"}, "spec": {"minAvailable": 1, "selector": {}}})).await;
    let urgent = lab.create(lab.pod_asking("urgent", &[(&pool, 1)], lab.ranked(10).await)).await;
    lab.until_event(&urgent, "PreemptionBlocked", "PodDisruptionBudget").await;
    assert_eq!(staying(&lab).await, ["guarded", "urgent"]);
    lab.api.delete(&budget).await.unwrap();
    lab.until_bound(&urgent).await;
}

#[tokio::test]
async fn a_dry_run_of_preemption_changes_nobodys_place() {
    let lab = Lab::private(|options| options.serve_flags = strings(&["--eviction-dry-run"])).await;
    lab.node("n", json!({})).await;
    let pool = lab.pool("seat", json!({"capacity": 1, "preemption": "LowerPriority"})).await;
    let holder = lab.holder("holder", &pool, 1).await;
    let polite = lab.create(lab.pod_asking("polite", &[(&pool, 1)], lab.priority(20, "Never").await)).await;
    lab.until_refused(&polite, name(&pool)).await;
    lab.create(lab.pod_asking("urgent", &[(&pool, 1)], lab.ranked(10).await)).await;
    lab.until_event(&holder, "EvictionDryRun", "higher priority").await;
    lab.finish(&holder).await;
    lab.until_bound(&polite).await;
}

#[tokio::test]
async fn the_scheduler_evicts_for_cpu_only_where_the_pod_can_have_its_units() {
    let lab = Lab::with_nodes(2).await;
    let (n1, n2) = (lab.unique("n1"), lab.unique("n2"));
    let pool = lab.pool("slot", json!({"scope": "Node", "capacity": 1})).await;
    let on = |node: &str| json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}});
    let high = lab.ranked(10).await;
    lab.until_bound(&lab.create(lab.pod_asking("slot-holder", &[(&pool, 1)], merged(high.clone(), on(&n1)))).await)
        .await;
    let hungry = |mut pod: Value| {
        pod["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": "10"});
        pod
    };
    // Left to itself, the scheduler would evict the less important pod, which is on the full node.
    for (pod, node, value) in [("cheap", &n1, 1), ("dear", &n2, 5)] {
        lab.until_bound(&lab.create(hungry(lab.plain_pod(pod, merged(lab.ranked(value).await, on(node))))).await).await;
    }
    let urgent = lab.until_bound(&lab.create(hungry(lab.pod_asking("urgent", &[(&pool, 1)], high))).await).await;
    assert_eq!((node_of(&urgent), staying(&lab).await), (n2.as_str(), strings(&["cheap", "slot-holder", "urgent"])));

    let whole =
        json!({&n1: {"Pods": [lab.reread(&lab.plain_pod("slot-holder", json!({}))).await]}, &n2: {"Pods": null}});
    let request = json!({"Pod": lab.pod_asking("next", &[(&pool, 1)], json!({})), "NodeNameToVictims": whole});
    let kept = json!({&n1: {"Pods": [{"UID": whole[&n1]["Pods"][0]["metadata"]["uid"]}], "NumPDBViolations": 0}});
    assert_eq!(
        lab.extender(lab.sandbox.berth()).post("/preempt", &request).await,
        json!({"NodeNameToMetaVictims": kept})
    );
}
