//! Resource fit, held against the real kube-scheduler's, and a cluster of 500 nodes.

use std::collections::BTreeSet;

use fastrand::Rng;
use futures::{StreamExt, stream};

use crate::support::*;

const CASES: u64 = 500;
const IGNORED: [&str; 2] = ["--ignored-resources=example.com/skipped", "--ignored-resource-groups=skipped.example.com"];
/// Each resource with amounts in several spellings, close enough together to meet at the edges.
const RESOURCES: [(&str, &[&str], &[&str]); 7] = [
    ("cpu", &["0", "100m", "0.5", "1", "1500m", "25e-2", "999m", "1001u"], &["2", "4000m", "5.5", "8"]),
    ("memory", &["0", "1Gi", "0.5Gi", "1G", "1073741825", "1e8", "1500m"], &["2Gi", "4294967296", "6G", "8Gi"]),
    ("ephemeral-storage", &["1Gi", "500M", "1e9"], &["2Gi", "10G"]),
    ("hugepages-2Mi", &["2Mi", "4Mi"], &["4Mi", "16Mi"]),
    ("example.com/gpu", &["0", "1", "2"], &["2", "8"]),
    ("example.com/skipped", &["9"], &["1"]),
    ("skipped.example.com/card", &["9"], &["1"]),
];

fn pick(random: &mut Rng, amounts: &[&str]) -> Value {
    amounts[random.usize(..amounts.len())].into()
}

fn container(random: &mut Rng, name: String) -> Value {
    let mut resources = json!({"requests": {"cpu": "0"}});
    for (index, (resource, amounts, _)) in RESOURCES.into_iter().enumerate() {
        if random.u8(..10) < if index < 2 { 6 } else { 1 } {
            let amount = pick(random, amounts);
            resources["requests"][resource] = amount.clone();
            if index > 2 {
                resources["limits"][resource] = amount;
            }
        }
    }
    json!({"name": name, "image": "app", "resources": resources})
}

fn random_pod(lab: &Lab, random: &mut Rng, name: &str) -> Value {
    let containers: Vec<Value> = (0..random.usize(1..3)).map(|index| container(random, format!("c{index}"))).collect();
    let mut spec = json!({"containers": containers, "initContainers": []});
    for index in 0..random.usize(..4) {
        let policy = json!({"restartPolicy": (random.u8(..3) == 0).then_some("Always")});
        spec["initContainers"].as_array_mut().unwrap().push(merged(container(random, format!("i{index}")), policy));
    }
    match random.u8(..8) {
        0 => spec["runtimeClassName"] = "heavy".into(),
        1 => spec["resources"] = json!({"requests": {"cpu": pick(random, &["4", "5"])}}),
        _ => {}
    }
    lab.plain_pod(name, json!({"spec": spec}))
}

/// Some pod-level requests are below their containers' sum, which the API server rejects.
async fn valid_pod(lab: &Lab, random: &mut Rng, name: &str, more: Value) -> Value {
    for _ in 0..20 {
        match lab.api.create(&merged(random_pod(lab, random, name), more.clone())).await {
            Ok(pod) => return pod,
            Err(error) => assert_eq!(Objects::status_of(&error), Some(422), "{error}"),
        }
    }
    panic!("made no valid pod");
}

/// A node with residents, and a pod that can go only there.
/// Without `resizes`, residents report none, as kubelets before 1.33 do not.
async fn case(lab: &Lab, seed: u64, resizes: bool) -> (String, Value) {
    let random = &mut Rng::with_seed(seed);
    let mut room = json!({"pods": pick(random, &["2", "3", "110", "110", "110"])});
    for (index, (resource, _, amounts)) in RESOURCES.into_iter().enumerate() {
        // Only the scheduler can tell whether something else serves an extended resource that a node lacks.
        let always = index < 3 || resource == "example.com/gpu";
        room[resource] = if always || random.u8(..4) > 0 { pick(random, amounts) } else { Value::Null };
    }
    let node = name(&lab.node(&format!("n{seed}"), json!({"status": {"capacity": room, "allocatable": room}})).await)
        .to_owned();
    for index in 0..random.usize(..3) {
        let resident = valid_pod(lab, random, &format!("r{seed}-{index}"), json!({"spec": {"nodeName": node}})).await;
        let mut cpu = || json!({"cpu": pick(random, &["100m", "1", "3"])});
        let mut status = |name| json!({"name": name, "resources": {"requests": cpu()}, "allocatedResources": cpu()});
        let containers = resident["spec"]["containers"].as_array().unwrap();
        let resized: Vec<Value> = containers.iter().map(|container| status(&container["name"])).collect();
        let pending = |reason| json!([{"type": "PodResizePending", "status": "True", "reason": reason}]);
        let status = match random.u8(..8) {
            0 => json!({"phase": "Succeeded"}),
            _ if !resizes => continue,
            1 => json!({"containerStatuses": resized}),
            2 => json!({"containerStatuses": resized, "conditions": pending("Infeasible")}),
            3 => json!({"containerStatuses": resized, "conditions": pending("Deferred")}),
            _ => continue,
        };
        lab.api.patch_status(&resident, status).await.unwrap();
    }
    let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
    let pinned =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let pod = valid_pod(lab, random, &format!("p{seed}"), json!({"spec": {"affinity": pinned}})).await;
    (node, pod)
}

#[derive(Debug, PartialEq)]
struct Verdict {
    reasons: BTreeSet<String>,
    unresolvable: bool,
}

async fn berths_verdict(extender: &http::Caller, pod: &Value, node: &str) -> Verdict {
    let reply = extender.post("/filter", &json!({"Pod": pod, "NodeNames": [node]})).await;
    let hopeless = reply["FailedAndUnresolvableNodes"][node].as_str();
    let reasons =
        hopeless.or(reply["FailedNodes"][node].as_str()).map(|reasons| reasons.split(", ").map(String::from).collect());
    assert_eq!(reply["NodeNames"] == json!([node]), reasons.is_none(), "{reply}");
    Verdict { reasons: reasons.unwrap_or_default(), unresolvable: hopeless.is_some() }
}

async fn schedulers_verdict(lab: &Lab, pod: &Value) -> Verdict {
    let pod = lab.until(pod, "a verdict", |pod| !Lab::condition(pod, "PodScheduled").is_null()).await;
    let (fit, preemption) =
        text(&Lab::condition(&pod, "PodScheduled")["message"]).split_once("preemption:").unwrap_or_default();
    let entries = fit.split(": ").last().unwrap().split(", ").flat_map(|entry| entry.split(". "));
    let reasons = entries
        .filter_map(|entry| entry.strip_prefix("1 "))
        .map(|reason| reason.trim_end_matches(['.', ' ']).to_owned());
    // The scheduler looks for victims only where the refusal is resolvable.
    Verdict {
        reasons: reasons.collect(),
        unresolvable: !fit.is_empty() && !preemption.contains("No preemption victims"),
    }
}

#[tokio::test]
async fn verdicts_equal_the_schedulers_and_one_slot_in_500_nodes_is_found() {
    let lab = Lab::private(|options| {
        (options.scheduler, options.kubelets, options.serve_flags) = (false, false, strings(&IGNORED))
    })
    .await;
    let (berth, plane) = (lab.sandbox.berth(), lab.sandbox.plane());
    let overhead = json!({"podFixed": {"cpu": "250m", "memory": "120Mi"}});
    lab.create(json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "heavy"}, "handler": "h", "overhead": overhead})).await;
    let version: Value = serde_json::from_str(&lab.kubectl(&["get", "--raw", "/version"]).await.unwrap()).unwrap();
    let minor: u32 = text(&version["gitVersion"]).split('.').nth(1).unwrap().parse().unwrap();
    let cases: Vec<(String, Value)> =
        stream::iter(0..CASES).map(|seed| case(&lab, seed, minor >= 33)).buffered(8).collect().await;

    // Watches keep their order, so once Berth has seen this last node and resident it has seen all.
    let last = lab.node("last", json!({"status": {"allocatable": {"pods": "1"}}})).await;
    let resident = lab.create(lab.plain_pod("last", json!({"spec": {"nodeName": name(&last)}}))).await;
    let extender = lab.extender(berth);
    until("Berth to catch up", || async {
        berths_verdict(&extender, &json!({}), name(&last)).await.reasons.contains("Too many pods").then_some(())
    })
    .await;
    let ours: Vec<Verdict> =
        stream::iter(&cases).then(|(node, pod)| berths_verdict(&extender, pod, node)).collect().await;
    let unchecked = Replica::start(plane, BERTH.as_ref(), &plane.kubeconfig(), &strings(&["--no-fit"])).unwrap();
    unchecked.ready().await.unwrap();
    assert!(berths_verdict(&lab.extender(&unchecked), &resident, name(&last)).await.reasons.is_empty());
    drop(unchecked);

    let (url, dir, kubeconfig) = (berth.extender_url(), plane.cert_dir(), plane.kubeconfig());
    let flags = [
        "--url",
        &url,
        "--cert-dir",
        dir.to_str().unwrap(),
        "--kubeconfig",
        kubeconfig.to_str().unwrap(),
        IGNORED[0],
        IGNORED[1],
    ];
    let printed = lab.berth(&[&["manifests", "scheduler", "-o", "json"], &flags[..]].concat()).await.unwrap();
    let mut config: Value = serde_json::from_str(&printed).unwrap();
    config["profiles"] = json!([
        config["profiles"][0],
        merged(config["profiles"][0].clone(), json!({"schedulerName": "default-scheduler"}))
    ]);
    let _scheduler = plane.start_scheduler(&config).unwrap();

    // Older schedulers call every shortage resolvable.
    let splits = minor >= 34;
    for ((node, pod), ours) in cases.iter().zip(&ours) {
        let mut theirs = schedulers_verdict(&lab, pod).await;
        theirs.unresolvable |= !splits && ours.unresolvable;
        assert_eq!(*ours, theirs, "on {node}");
    }
    let count = |test: fn(&Verdict) -> bool| ours.iter().filter(|verdict| test(verdict)).count();
    let spread = [
        count(|each| each.reasons.is_empty()),
        count(|each| each.unresolvable),
        count(|each| !each.reasons.is_empty() && !each.unresolvable),
    ];
    println!("fit, unresolvable, resolvable: {spread:?}");
    assert!(spread.iter().all(|count| *count >= 40), "{spread:?}");
    assert_eq!(
        ours.iter().flat_map(|verdict| &verdict.reasons).collect::<BTreeSet<_>>().len(),
        6,
        "every kind of reason occurs"
    );

    let (roomy, _) = &cases[377];
    lab.api
        .patch_status(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": roomy}}),
            json!({"allocatable": {"pods": "110"}}),
        )
        .await
        .unwrap();
    let pool = lab
        .until_observed(
            &lab.pool("needle", json!({"scope": "Node", "devices": [{"name": "x", "nodeName": roomy}]})).await,
        )
        .await;
    assert_eq!(node_of(&lab.holder("seeker", &pool, 1).await), roomy);
}
