//! Which nodes pass, and which units are given.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::Name;
use crate::dispatch::testing::{World, pod, with};

#[test]
fn asks_on_one_pool_are_weighed_together() {
    let mut world = World::new(&["a", "b"]);
    world.pool("slots", json!({"scope": "Node", "capacity": 3}));
    world.claim("two", json!({"pool": "slots", "count": 2}));
    world.run(pod("resident", &[("slots", 1)]), "a");
    let both = world.apply(with(
        pod("both", &[("slots", 1)]),
        "metadata",
        "annotations",
        json!({"berth.dev/claims": " two, two,"}),
    ));
    assert_eq!(world.filter(&both).unwrap(), ["b"]);
    assert_eq!(world.bind(&both, "b").unwrap(), ["0", "1", "2"]);
}

#[test]
fn only_a_toleration_that_names_the_key_opens_a_tainted_device() {
    let mut world = World::new(&["a"]);
    let taints = json!([{"key": "worn", "effect": "NoSchedule", "device": "0"}, {"key": "note", "effect": "None"}]);
    world.pool("rigs", json!({"capacity": 3, "taints": taints}));
    let tolerating =
        |name, count, toleration| with(pod(name, &[("rigs", count)]), "spec", "tolerations", json!([toleration]));
    let blanket = world.apply(tolerating("blanket", 3, json!({"operator": "Exists"})));
    assert_eq!(world.filter(&blanket).unwrap_err(), "berth: pool rigs has an untolerated taint (worn)");
    let named = world.apply(tolerating("named", 2, json!({"key": "worn", "operator": "Exists"})));
    assert_eq!(world.bind(&named, "a").unwrap(), ["1", "2"], "sound units come first");
    let last = world.apply(tolerating("last", 1, json!({"key": "worn", "operator": "Exists"})));
    assert_eq!(world.bind(&last, "a").unwrap(), ["0"]);
}

#[test]
fn a_refusal_reads_the_same_however_many_units_are_free() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 4}));
    for name in ["x", "y", "z"] {
        world.run(pod(name, &[("seats", 1)]), "a");
    }
    let big = world.apply(pod("big", &[("seats", 3)]));
    let before = world.filter(&big).unwrap_err();
    world.end("x");
    assert_eq!(world.filter(&big).unwrap_err(), before);
    assert_eq!(before, "berth: pool seats does not have 3 free units (at least 2 of 4 in use or kept for pods ahead)");
}

/// Filter and bind against a model that only counts, while pools grow and shrink.
#[test]
fn agrees_with_a_naive_allocator() {
    const NODES: [&str; 3] = ["a", "b", "c"];
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new(&NODES);
        let mut capacity = [0; 2];
        // Each pod's units, as (pool, domain, device).
        let mut held: BTreeMap<String, Vec<(usize, &str, Name)>> = BTreeMap::new();
        for step in 0..150 {
            if step % 25 == 0 {
                capacity = [random.usize(1..8), random.usize(1..4)];
                world.pool("cluster", json!({"capacity": capacity[0]}));
                world.pool("node", json!({"capacity": capacity[1], "scope": "Node"}));
            }
            if let Some(name) = random.choice(held.keys().cloned().collect::<Vec<_>>()).filter(|_| random.bool()) {
                held.remove(&name);
                world.end(&name);
            }
            let (name, wants) = (format!("p{step}"), [random.usize(..3), random.usize(1..3)]);
            let asker = world.apply(pod(&name, &[("cluster", wants[0] as u32), ("node", wants[1] as u32)]));
            let used =
                |pool, domain: &str| held.values().flatten().filter(|unit| unit.0 == pool && unit.1 == domain).count();
            let fits = |node: &&str| {
                (wants[0] == 0 || used(0, "") + wants[0] <= capacity[0]) && used(1, node) + wants[1] <= capacity[1]
            };
            let expected: Vec<&str> = NODES.into_iter().filter(fits).collect();
            assert_eq!(world.filter(&asker).unwrap_or_default(), expected, "seed {seed}, step {step}");

            let node = NODES[random.usize(..3)];
            let given = world.bind(&asker, node);
            assert_eq!(given.is_ok(), expected.contains(&node), "seed {seed}, step {step}");
            let Ok(devices) = given else {
                world.end(&name);
                continue;
            };
            assert_eq!(devices.len(), wants[0] + wants[1]);
            for (at, device) in devices.into_iter().enumerate() {
                let unit = if at < wants[0] { (0, "", device) } else { (1, node, device) };
                assert!(unit.2.parse::<usize>().unwrap() < capacity[unit.0]);
                assert!(held.values().flatten().all(|other| *other != unit), "seed {seed}: {unit:?} given twice");
                held.entry(name.clone()).or_default().push(unit);
            }
        }
    }
}

#[test]
fn a_short_list_has_the_best_nodes_and_spares_a_pod_with_preferences() {
    let names: Vec<String> = (0..150).map(|index| format!("n{index}")).collect();
    let mut world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    world.pool("slots", json!({"scope": "Node", "capacity": 4, "placement": "Pack"}));
    for node in ["n7", "n8", "n9"] {
        world.run(pod(node, &[("slots", 1)]), node);
    }
    let shunned = json!({"metadata": {"name": "n9"}, "spec": {"taints": [{"key": "old", "effect": "PreferNoSchedule"}]}, "status": {"allocatable": {"pods": 9}}});
    world.state.edit().apply_node(serde_json::from_value(shunned).unwrap());
    world.shortlist = 2;
    let mut kept = |pod| BTreeSet::from_iter(world.filter(&pod).unwrap());
    let plain = || pod("new", &[("slots", 1)]);
    assert_eq!(kept(plain()), ["n7".into(), "n8".into()].into());
    for choosy in [
        with(plain(), "spec", "topologySpreadConstraints", json!([{}])),
        with(
            plain(),
            "spec",
            "affinity",
            json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{}]}}),
        ),
        with(plain(), "spec", "affinity", json!({"podAntiAffinity": {}})),
        with(plain(), "metadata", "ownerReferences", json!([{"kind": "ReplicaSet"}])),
    ] {
        assert_eq!(kept(choosy).len(), 150);
    }
}

#[test]
fn sampling_spreads_evenly_and_finds_the_last_slot() {
    let names: Vec<String> = (0..300).map(|index| format!("n{index}")).collect();
    let mut world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    world.pool("slots", json!({"scope": "Node", "capacity": 2}));
    world.shortlist = 1;
    fastrand::seed(4);
    let mut used = BTreeSet::new();
    for index in 0..600 {
        let asker = world.apply(pod(&format!("p{index}"), &[("slots", 1)]));
        let node = world.filter(&asker).unwrap().remove(0);
        world.bind(&asker, &node).unwrap();
        assert!(used.insert(node) || index >= 200, "pod {index} went to a used node");
    }
}

#[test]
fn a_deployments_pod_gets_as_many_nodes_as_the_scheduler_would_score_by_itself() {
    for (nodes, expected) in [(80, 80), (150, 101), (500, 230), (5_000, 500)] {
        let names: Vec<String> = (0..nodes).map(|index| format!("n{index}")).collect();
        let mut world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
        world.pool("slots", json!({"scope": "Node", "capacity": 2}));
        world.shortlist = 1;
        let replica = with(pod("p", &[("slots", 1)]), "metadata", "ownerReferences", json!([{"kind": "ReplicaSet"}]));
        assert_eq!(world.filter(&replica).unwrap().len(), expected);
        let choosy = with(replica, "spec", "topologySpreadConstraints", json!([{}]));
        assert_eq!(world.filter(&choosy).unwrap().len(), nodes);
    }
}
