//! Admission is idempotent: whatever runs between its passes, a pod ends up as it would after one.

use std::sync::Arc;

use axum::Router;
use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use futures::FutureExt;
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};

use super::route::Routing;
use crate::api::keys::{ANNOTATIONS_POLICY, COUNTED_POLICY, GATE_POLICY, LINE_GATE};
use crate::model::pod::Pod;
use crate::model::resources::requests;
use crate::model::shape::{Shape, by_limit};
use crate::runtime::Store;
use crate::simulation::replica::{Network, Replica};

const SEEDS: u64 = 1_000;
/// Those that limits name. Only the last is `AtBind`, and it is drawn least.
const POOLS: [&str; 5] = ["seats", "seats", "tokens", "tokens", "late"];

/// What LimitRanger and other webhooks do.
#[derive(Clone, Debug)]
enum Mutation {
    WhereMissing(&'static str, u32),
    Overwrite(&'static str, u32),
    Inject(&'static str, Value),
    ClaimADevice,
}

async fn webhook() -> (Router, Store) {
    let network = Arc::new(Network::default());
    let create = |plural, name: &str, spec| {
        network.api.lock().create(plural, "", json!({"metadata": {"name": name}, "spec": spec})).unwrap();
    };
    for (pool, size) in
        [("seats", "capacity"), ("noted", "capacity"), ("tokens", "tokens"), ("x", "capacity"), ("y", "tokens")]
    {
        create("pools", pool, json!({size: 1_000, "assign": "BeforeScheduling"}));
    }
    create("pools", "late", json!({"capacity": 1_000}));
    create("pools", "full", json!({"capacity": 0}));
    for policy in [COUNTED_POLICY, ANNOTATIONS_POLICY, GATE_POLICY] {
        create("validatingadmissionpolicies", policy, json!({}));
        create("validatingadmissionpolicybindings", policy, json!({"validationActions": ["Deny"]}));
    }
    let replica = Replica::start(&network, "berth-system", 0);
    replica.allocator.store.synced().await;
    let routing = Routing { scheduler_name: "berth".into(), no_extender: false, refuse_dra_pods: false };
    (super::pods::routes(&replica.allocator, routing), replica.allocator.store.clone())
}

/// The pod after one pass, or why it is refused.
async fn pass(webhook: &Router, mut pod: Value) -> Result<Value, String> {
    let review = json!({"request": {"uid": "1", "operation": "CREATE", "namespace": "a", "object": pod}});
    let request = http::Request::post(super::ROUTE).body(axum::body::Body::from(review.to_string())).unwrap();
    let body = TowerToHyperService::new(webhook.clone()).call(request).await.unwrap().collect().await.unwrap();
    let response = serde_json::from_slice::<Value>(&body.to_bytes()).unwrap()["response"].take();
    if response["allowed"] != true {
        return Err(response["status"]["message"].to_string());
    }
    let patch = BASE64_STANDARD.decode(response["patch"].as_str().unwrap_or("W10=")).unwrap();
    for step in serde_json::from_slice::<Vec<Value>>(&patch).unwrap() {
        let (parent, key) = step["path"].as_str().unwrap().rsplit_once('/').unwrap();
        match (pod.pointer_mut(parent).unwrap(), key.replace("~1", "/")) {
            (Value::Array(list), at) => list.insert(at.parse().unwrap(), step["value"].clone()),
            (Value::Object(fields), key) if step["op"] == "remove" => drop(fields.remove(&key).unwrap()),
            (fields, key) => drop(fields.as_object_mut().unwrap().insert(key, step["value"].clone())),
        }
    }
    Ok(defaulted(pod))
}

fn containers(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let lists = pod["spec"].as_object_mut().unwrap().iter_mut().filter(|(field, _)| field.ends_with("ontainers"));
    lists.flat_map(|(_, list)| list.as_array_mut().unwrap())
}

/// As the API server leaves it after each webhook.
fn defaulted(mut pod: Value) -> Value {
    for container in containers(&mut pod) {
        let limits = container.pointer("/resources/limits").and_then(Value::as_object).cloned();
        for (name, amount) in limits.unwrap_or_default() {
            let request = &mut container["resources"]["requests"][name];
            if request.is_null() {
                *request = amount;
            }
        }
    }
    pod
}

fn mutated(mut pod: Value, mutation: &Mutation) -> Value {
    match mutation {
        Mutation::WhereMissing(pool, count) => {
            for container in containers(&mut pod) {
                let limit = &mut container["resources"]["limits"][format!("berth.dev/{pool}")];
                if limit.is_null() {
                    *limit = count.to_string().into();
                }
            }
        }
        Mutation::Overwrite(pool, count) => {
            for part in ["limits", "requests"] {
                pod["spec"]["containers"][0]["resources"][part][format!("berth.dev/{pool}")] = count.to_string().into();
            }
        }
        Mutation::Inject(list, container) => {
            let list = pod["spec"][list].as_array_mut().unwrap();
            if list.iter().all(|each| each["name"] != container["name"]) {
                list.insert(0, container.clone());
            }
        }
        Mutation::ClaimADevice => pod["spec"]["resourceClaims"] = json!([{"name": "gpu"}]),
    }
    defaulted(pod)
}

fn random_container(random: &mut Rng, list: &str) -> Value {
    let mut container = json!({"name": format!("c{}", random.u64(..))});
    for _ in 0..random.u8(..3) {
        container["resources"]["limits"][format!("berth.dev/{}", POOLS[random.usize(..5)])] =
            random.u8(..4).to_string().into();
    }
    if list == "initContainers" && random.bool() {
        container["restartPolicy"] = "Always".into();
    }
    container
}

fn random_pod(random: &mut Rng) -> Value {
    let mut pod = json!({"metadata": {"name": "p"}, "spec": {"schedulerName": "default-scheduler"}});
    for (list, least) in [("initContainers", 0), ("containers", 1)] {
        pod["spec"][list] = (0..random.u8(least..3)).map(|_| random_container(random, list)).collect();
    }
    if random.bool() {
        pod["metadata"]["annotations"] =
            json!({"berth.dev/units": format!("noted={}{}", random.u8(..3), ["", ",x=1|y=2"][random.usize(..2)])});
    }
    if random.bool() {
        let name = pod["spec"]["containers"][0]["name"].clone();
        pod["spec"]["containers"][0]["resources"]["limits"]["berth.dev/seats"] = "1".into();
        (pod["metadata"]["annotations"]["until.berth.dev/seats"], pod["spec"]["restartPolicy"]) =
            (name, "Never".into());
    }
    defaulted(pod)
}

fn random_mutation(random: &mut Rng) -> Mutation {
    let (pool, count, list) =
        (POOLS[random.usize(..5)], random.u32(1..4), ["initContainers", "containers"][random.usize(..2)]);
    match random.u8(..8) {
        0..3 => Mutation::WhereMissing(pool, count),
        3..5 => Mutation::Overwrite(pool, count),
        5..7 => Mutation::Inject(list, random_container(random, list)),
        _ => Mutation::ClaimADevice,
    }
}

fn typed(pod: &Value) -> Pod {
    serde_json::from_value(pod.clone()).unwrap()
}

/// What Berth and a scheduler make of an admitted pod.
fn meaning(pod: &Value) -> impl PartialEq + std::fmt::Debug + use<> {
    let (pod, mut variables) = (typed(pod), pod.clone());
    let mut seen_by_nodes = by_limit(&requests(&pod));
    seen_by_nodes.retain(|_, count| *count > 0);
    let names = |container: &mut Value| {
        let names = container["env"].as_array().into_iter().flatten().map(|each| each["name"].to_string());
        std::collections::BTreeSet::from_iter(names)
    };
    let variables = Vec::from_iter(containers(&mut variables).map(names));
    let gates = Vec::from_iter(pod.spec.scheduling_gates.iter().map(|gate| gate.name.clone()));
    (
        Vec::from_iter(Shape::of(&pod).all_units().cloned()),
        seen_by_nodes,
        pod.is_marked(),
        gates,
        pod.spec.scheduler_name,
        variables,
    )
}

#[tokio::test]
async fn any_order_and_number_of_passes_ask_for_what_one_would() {
    let ((webhook, _), mut ways) = (webhook().await, [0, 0]);
    for seed in 0..SEEDS {
        let mut random = Rng::with_seed(seed);
        let others = Vec::from_iter((0..3).map(|_| random_mutation(&mut random)));
        let written = random_pod(&mut random);
        let (mut unseen, mut pod, mut story) = (written.clone(), written.clone(), format!("seed {seed}: {written}"));
        for _ in 0..random.u8(2..9) {
            let other = others.get(random.usize(..5));
            story += &format!("\n{other:?}");
            match other {
                Some(other) => (unseen, pod) = (mutated(unseen, other), mutated(pod, other)),
                None => pod = pass(&webhook, pod).await.expect(&story),
            }
        }
        let (once, often) = (pass(&webhook, unseen.clone()).await.unwrap(), pass(&webhook, pod).await.expect(&story));
        assert_eq!(Shape::of(&typed(&often)).units, Shape::of(&typed(&unseen)).units, "{story}");
        assert_eq!(meaning(&often), meaning(&once), "{story}");
        assert_eq!(pass(&webhook, often.clone()).await.unwrap(), often, "{story}");
        let tokens = Shape::of(&typed(&often)).units_of("tokens");
        for container in containers(&mut often.clone()).filter(|_| tokens > 0) {
            let told = container["env"].as_array().unwrap().iter().rfind(|each| each["name"] == "BERTH_TOKENS_COUNT");
            assert_eq!(told.unwrap()["value"], tokens.to_string(), "{story}");
        }
        ways[usize::from(typed(&often).is_marked())] += 1;
    }
    assert!(ways.iter().all(|pods| *pods > SEEDS / 5), "{ways:?}");
}

#[tokio::test]
async fn an_annotation_and_a_limit_that_comes_later_count_once_or_are_refused() {
    let (webhook, _) = webhook().await;
    for pool in ["seats", "late"] {
        let metadata = json!({"annotations": {"berth.dev/units": format!("{pool}=2")}});
        let pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "main"}]}});
        let admitted = pass(&webhook, pod).await.unwrap();
        let sidecar = |count: &str| {
            let container = json!({"name": "side", "resources": {"limits": {format!("berth.dev/{pool}"): count}}});
            mutated(admitted.clone(), &Mutation::Inject("containers", container))
        };
        assert_eq!(Shape::of(&typed(&pass(&webhook, sidecar("2")).await.unwrap())).units_of(pool), 2);
        assert!(pass(&webhook, sidecar("1")).await.unwrap_err().contains("make them agree"));
    }
}

#[tokio::test]
async fn a_saved_pod_can_be_given_another_count_in_its_annotation() {
    let (webhook, _) = webhook().await;
    let container = json!({"name": "main", "resources": {"limits": {"berth.dev/seats": "1"}}});
    let mut saved = pass(&webhook, json!({"metadata": {}, "spec": {"containers": [container]}})).await.unwrap();
    saved["metadata"]["annotations"]["berth.dev/units"] = "seats=3".into();
    assert_eq!(Shape::of(&typed(&pass(&webhook, saved).await.unwrap())).units_of("seats"), 3);
}

#[tokio::test]
async fn a_mistake_in_a_step_or_an_alternative_is_refused_with_its_fix() {
    let (webhook, _) = webhook().await;
    let (sidecar, rules) =
        (json!({"name": "step", "restartPolicy": "Always"}), json!({"name": "step", "restartPolicyRules": [{}]}));
    for (units, (pool, container), policy, init, fix) in [
        ("late=1", ("late", "stpe"), "Never", json!({"name": "step"}), "name one of its containers"),
        ("late=1", ("late", "step"), "OnFailure", json!({"name": "step"}), "restartPolicy: Never"),
        ("late=1", ("late", "step"), "Never", sidecar, "name another container"),
        ("late=1", ("late", "main"), "Never", rules, "remove them"),
        ("late=1", ("seats", "step"), "Never", json!({"name": "step"}), "correct the name"),
        ("late=1|none=1", ("late", "step"), "Never", json!({"name": "step"}), "does not exist; create it"),
        (
            "late=1|x=2",
            ("late", "step"),
            "Never",
            json!({"name": "step", "resources": {"limits": {"berth.dev/x": "1"}}}),
            "make them agree",
        ),
    ] {
        let annotations = json!({"berth.dev/units": units, format!("until.berth.dev/{pool}"): container});
        let spec = json!({"restartPolicy": policy, "initContainers": [init], "containers": [{"name": "main"}]});
        let refusal =
            pass(&webhook, json!({"metadata": {"annotations": annotations}, "spec": spec})).await.unwrap_err();
        assert!(refusal.contains(fix), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn pods_are_admitted_and_gated_while_a_plan_has_the_state_locked() {
    let (webhook, store) = webhook().await;
    let annotations = json!({"berth.dev/units": "full=1", "berth.dev/hold-seconds": "60"});
    let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [{"name": "main"}]}});
    let is_gated = |pod: Value| pod["spec"]["schedulingGates"][0]["name"] == LINE_GATE;
    // The first few are let through, and all of them until Berth has learnt that it may lift gates.
    for _ in 0..1_000 {
        if is_gated(pass(&webhook, pod.clone()).await.unwrap()) {
            break;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    let ((locked, is_locked), (admitted, is_admitted)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    let planner = std::thread::spawn(move || {
        store.update(|_| {
            locked.send(()).unwrap();
            is_admitted.recv_timeout(std::time::Duration::from_secs(60))
        })
    });
    is_locked.recv().unwrap();
    let prepared = pass(&webhook, pod).now_or_never().unwrap().unwrap();
    assert!(typed(&prepared).is_marked());
    assert!(is_gated(prepared));
    admitted.send(()).ok();
    assert_eq!(planner.join().unwrap(), Ok(()), "admission waited for the lock");
}
