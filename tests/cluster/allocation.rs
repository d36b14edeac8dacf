//! Pools and pods, through the real API server and scheduler.

use std::collections::BTreeSet;

use berth::sandbox::{MANUAL, RUN_SECONDS};
use futures::future::join_all;

use crate::support::*;

#[tokio::test]
async fn two_seats_serve_three_pods() {
    let lab = Lab::with_nodes(3).await;
    let pool = lab.pool("matlab", json!({"capacity": 2})).await;
    let (first, second) = (lab.holder("first", &pool, 1).await, lab.holder("second", &pool, 1).await);
    assert_eq!([devices(&first, &pool), devices(&second, &pool)], ["0", "1"]);
    let third = lab.ask("third", &pool, 1).await;
    lab.until_refused(&third, &format!("pool {} has no free unit (2 of 2 in use", name(&pool))).await;

    let status =
        lab.until(&pool, "the status", |pool| pool["status"]["waiting"] == 1 && pool["status"]["used"] == 2).await;
    assert_eq!((&status["status"]["capacity"], text(&Lab::condition(&status, "Ready")["status"])), (&json!(2), "True"));
    let table = lab.kubectl(&["get", "berth", "-n", &lab.id]).await.unwrap();
    let row = |start: String| {
        table.lines().find(|line| line.starts_with(&start)).unwrap().split_whitespace().collect::<Vec<_>>()
    };
    assert_eq!(row(format!("pool.berth.dev/{}", name(&pool)))[1..6], ["Cluster", "2", "2", "1", "True"]);
    assert!(row(format!("hold.berth.dev/{}.1", name(&pool))).contains(&"second"));

    lab.finish(&second).await;
    assert_eq!(devices(&lab.until_bound(&third).await, &pool), "1");
    let berth = lab.sandbox.berth();
    assert_eq!(metric(berth, &format!("berth_allocations_total{{pool=\"{}\"", name(&pool))).await, 3.0);
    assert_eq!(metric(berth, &format!("berth_releases_total{{pool=\"{}\"", name(&pool))).await, 1.0);
    assert_eq!(metric(berth, &format!("berth_pool_used_units{{pool=\"{}\"", name(&pool))).await, 2.0);
    assert!(metric(berth, "berth_request_duration_seconds_count{route=\"/bind\"").await >= 3.0);
}

#[tokio::test]
async fn a_terminating_pod_keeps_its_seat_and_a_larger_pool_wakes_waiters() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let slow =
        lab.create(lab.pod_asking("slow", &[(&pool, 1)], json!({"metadata": {"annotations": {MANUAL: ""}}}))).await;
    lab.until_bound(&slow).await;
    lab.api.delete(&slow).await.unwrap();
    let (second, third) = (lab.waiter("second", &pool, 1).await, lab.waiter("third", &pool, 1).await);

    lab.api.patch(&pool, json!({"spec": {"capacity": 2}})).await.unwrap();
    assert_eq!(devices(&lab.until_bound(&second).await, &pool), "1");
    lab.api.delete_with(&slow, json!({"gracePeriodSeconds": 0})).await.unwrap();
    assert_eq!(devices(&lab.until_bound(&third).await, &pool), "0");
}

#[tokio::test]
async fn units_are_summed_over_containers_as_kubernetes_sums_them() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("units", json!({"unlimited": true})).await;
    let container = |name: &str, count: u32| json!({"name": name, "image": "app", "resources": {"limits": {format!("berth.dev/{}", crate::support::name(&pool)): count}}});
    let sidecar = merged(container("sidecar", 8), json!({"restartPolicy": "Always"}));
    let five: Vec<Value> = (0..5).map(|index| container(&format!("c{index}"), (index == 3).into())).collect();
    for (pod, spec, expected) in [
        ("five", json!({"containers": five}), 1),
        ("in-turn", json!({"initContainers": [container("a", 10), container("b", 10), container("c", 10)]}), 10),
        ("beside", json!({"initContainers": [sidecar], "containers": [container("main", 10)]}), 18),
    ] {
        let bound = lab.until_bound(&lab.create(lab.plain_pod(pod, json!({"spec": spec}))).await).await;
        assert_eq!(devices(&bound, &pool).split(',').count(), expected, "{pod}");
    }
    assert_eq!(lab.holds(&pool).await.len(), 29);
}

#[tokio::test]
async fn several_pools_are_all_or_nothing() {
    let lab = Lab::with_nodes(1).await;
    let (a, b) = (lab.pool("a", json!({"capacity": 2})).await, lab.pool("b", json!({"capacity": 1})).await);
    let blocker = lab.holder("blocker", &b, 1).await;
    let both = lab.create(lab.pod_asking("both", &[(&a, 2), (&b, 1)], json!({}))).await;
    lab.until_refused(&both, name(&b)).await;
    // The free units of `a` are saved for the first in line, though it takes none.
    let rival = lab.create(lab.pod_asking("rival", &[(&a, 2), (&b, 1)], json!({}))).await;
    lab.until_refused(&rival, &format!("pool {} does not have 2 free units", name(&a))).await;
    assert!(lab.holds(&a).await.is_empty());

    lab.finish(&blocker).await;
    let both = lab.until_bound(&both).await;
    assert_eq!((devices(&both, &a), devices(&both, &b)), ("0,1", "0"));
    lab.finish(&both).await;
    lab.until_bound(&rival).await;
}

#[tokio::test]
async fn selectors_limit_nodes_and_a_new_label_wakes_the_waiter() {
    let lab = Lab::with_nodes(2).await;
    let pool = lab.pool("east", json!({"capacity": 5, "nodeSelector": {"matchLabels": {"site": lab.id}}})).await;
    let pod = lab.ask("pod", &pool, 1).await;
    lab.until_refused(&pod, "is not offered on the node").await;
    lab.until(&pool, "the pool to say so", |pool| Lab::condition(pool, "Ready")["reason"] == "NoNodes").await;
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": lab.unique("n2")}});
    lab.api.patch(&node, json!({"metadata": {"labels": {"site": lab.id}}})).await.unwrap();
    assert_eq!(node_of(&lab.until_bound(&pod).await), name(&node));
}

#[tokio::test]
async fn named_devices_stay_on_their_nodes() {
    let lab = Lab::with_nodes(3).await;
    let (n1, n3) = (lab.unique("n1"), lab.unique("n3"));
    let listed = json!([{"name": "Card_A/0", "nodeName": n1}, {"name": "z", "nodeName": n3}, {"name": "Card_A/0", "nodeName": n3}]);
    let pool = lab.pool("cards", json!({"scope": "Node", "devices": listed})).await;
    let (two, one) = (lab.holder("two", &pool, 2).await, lab.holder("one", &pool, 1).await);
    assert_eq!((node_of(&two), devices(&two, &pool)), (n3.as_str(), "z,Card_A/0"));
    assert_eq!((node_of(&one), devices(&one, &pool)), (n1.as_str(), "Card_A/0"));
    lab.waiter("none", &pool, 1).await;
}

#[tokio::test]
async fn placement_spreads_or_packs() {
    let lab = Lab::with_nodes(3).await;
    for (placement, scope, expected) in
        [("Spread", "Node", 3), ("Pack", "Node", 1), ("Spread", "Cluster", 3), ("Pack", "Cluster", 1)]
    {
        let label = format!("{placement}-{scope}").to_lowercase();
        let pool = lab.pool(&label, json!({"scope": scope, "capacity": 4, "placement": placement})).await;
        let mut nodes = BTreeSet::new();
        for index in 0..3 {
            nodes.insert(node_of(&lab.holder(&format!("{label}-{index}"), &pool, 1).await).to_owned());
        }
        assert_eq!(nodes.len(), expected, "{label}");
    }
}

#[tokio::test]
async fn a_freed_unit_rests() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("rig", json!({"capacity": 1, "releaseDelaySeconds": 2})).await;
    let first = lab.holder("first", &pool, 1).await;
    let second = lab.waiter("second", &pool, 1).await;
    let ended = jiff::Timestamp::now();
    lab.finish(&first).await;
    lab.until_bound(&second).await;
    assert!(jiff::Timestamp::now().duration_since(ended).as_secs() >= 2);
}

#[tokio::test]
async fn sixty_four_pods_fill_one_node_though_one_is_deleted_on_the_way() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("slots", json!({"scope": "Node", "capacity": 64})).await;
    let names: Vec<String> = (0..64).map(|index| format!("p{index}")).collect();
    let doomed = async { lab.api.delete(&lab.ask("doomed", &pool, 1).await).await.unwrap() };
    let (pods, ()) = tokio::join!(join_all(names.iter().map(|pod| lab.ask(pod, &pool, 1))), doomed);
    let mut slots = BTreeSet::new();
    for pod in &pods {
        slots.insert(devices(&lab.until_bound(pod).await, &pool).parse::<u32>().unwrap());
    }
    assert_eq!(slots, (0..64).collect());
}

#[tokio::test]
async fn a_stray_delete_does_not_free_a_running_pods_unit() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let first = lab.holder("first", &pool, 1).await;
    lab.kubectl(&["delete", "holds", "--wait=false", "-l", &format!("berth.dev/pool={}", name(&pool))]).await.unwrap();
    let second = lab.waiter("second", &pool, 1).await;
    assert_eq!(lab.holds(&pool).await[0]["spec"]["holder"]["name"], "first");
    lab.finish(&first).await;
    lab.until_bound(&second).await;
}

#[tokio::test]
async fn holders_stay_and_count_when_a_pool_shrinks_or_is_made_again() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("p", json!({"capacity": 3})).await;
    let (low, high) = (lab.holder("low", &pool, 2).await, lab.holder("high", &pool, 1).await);
    lab.api.patch(&pool, json!({"spec": {"capacity": 2}})).await.unwrap();
    lab.until_observed(&pool).await;
    lab.finish(&low).await;
    // Units 0 and 1 are both free, but the Hold on the removed unit 2 counts.
    let one = lab.holder("one", &pool, 1).await;
    let two = lab.waiter("two", &pool, 1).await;

    lab.api.delete(&pool).await.unwrap();
    let pool = lab.pool("p", json!({"capacity": 2, "scope": "Node"})).await;
    lab.until(&pool, "both Holds to count", |pool| pool["status"]["used"] == 2 && pool["status"]["waiting"] == 1).await;
    assert_eq!(node_of(&lab.reread(&two).await), "");
    lab.finish(&high).await;
    assert_eq!((devices(&one, &pool), devices(&lab.until_bound(&two).await, &pool)), ("0", "1"));
}

#[tokio::test]
async fn a_job_and_a_resource_quota_work_as_they_are() {
    let lab = Lab::with_nodes(2).await;
    let pool = lab.pool("job", json!({"capacity": 2})).await;
    let more =
        json!({"metadata": {"name": null, "annotations": {RUN_SECONDS: "0"}}, "spec": {"restartPolicy": "Never"}});
    let pod = lab.pod_asking("", &[(&pool, 1)], more);
    let spec =
        json!({"completions": 5, "parallelism": 5, "template": {"metadata": pod["metadata"], "spec": pod["spec"]}});
    let job = lab.create(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": lab.id, "name": "j"}, "spec": spec})).await;
    lab.until(&job, "the Job to complete", |job| job["status"]["succeeded"] == 5).await;
    lab.until_holds(&pool, 0).await;

    let spec = json!({"hard": {format!("requests.berth.dev/{}", name(&pool)): 1}});
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"namespace": lab.id, "name": "q"}, "spec": spec});
    let greedy = lab.pod_asking("greedy", &[(&pool, 2)], json!({}));
    lab.create(quota).await;
    until("the quota to refuse", || async {
        lab.api.dry_run(&greedy).await.err().filter(|error| error.to_string().contains("exceeded quota"))
    })
    .await;
}

#[tokio::test]
async fn no_pod_is_bound_with_more_annotations_than_can_be_updated() {
    let lab = Lab::with_nodes(1).await;
    let device = |number| json!({"name": format!("d{number}"), "attributes": {"notes": "x".repeat(1 << 10)}});
    let pool = lab.pool("wordy", json!({"devices": (0..300).map(device).collect::<Vec<_>>()})).await;
    let padded = json!({"metadata": {"annotations": {"padding": "x".repeat(250 << 10)}}});
    for pod in [lab.ask("many", &pool, 300).await, lab.create(lab.pod_asking("own", &[(&pool, 9)], padded)).await] {
        lab.until_refused(&pod, "past Kubernetes' limit of 256 KiB").await;
    }
    lab.finish(&lab.holder("most", &pool, 230).await).await;
    lab.until_holds(&pool, 0).await;
}

#[tokio::test]
async fn the_policy_lets_a_pod_with_thousands_of_attributes_be_updated() {
    let lab = Lab::with_nodes(1).await;
    let attributes =
        |number| (0..64).map(|at| (format!("a{number}x{at}"), "1".into())).collect::<serde_json::Map<_, _>>();
    let devices: Vec<Value> =
        (0..32).map(|at| json!({"name": format!("d{at}"), "attributes": attributes(at)})).collect();
    let pool = lab.pool("many", json!({"devices": devices})).await;
    let pod = lab.holder("all", &pool, 32).await;
    assert!(pod["metadata"]["annotations"].as_object().unwrap().len() > 2_048);
    lab.api.patch(&pod, json!({"metadata": {"annotations": {"note": "added"}}})).await.unwrap();
    lab.finish(&pod).await;
    lab.until_holds(&pool, 0).await;
}
