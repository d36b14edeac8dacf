//! Pods that get their units before scheduling.

use serde_json::{Value, json};

use crate::dispatch::testing::{World, nodeless, pod, with};
use crate::model::pod::Pod;
use crate::model::shape::Shape;
use crate::plan::VictimHints;

fn waiter(world: &mut World, name: &str, count: u32) -> Value {
    world.apply(nodeless(pod(name, &[("seats", count)])))
}

#[test]
fn they_are_served_in_order_with_no_node_and_never_let_through_early() {
    let mut world = World::new(&[]);
    world.pool("seats", json!({"capacity": 2, "nodeSelector": {"matchLabels": {"none": "yet"}}}));
    let line: Vec<Value> =
        [1, 2, 1].iter().zip(["a", "large", "c"]).map(|(count, name)| waiter(&mut world, name, *count)).collect();
    assert_eq!(world.woken(), ["a"]);
    assert_eq!(world.bind(&line[0], "").unwrap(), ["0"]);
    assert!(world.woken().is_empty() && world.bind(&line[2], "").is_err());
    world.end("a");
    assert_eq!(world.woken(), ["large"]);
    assert_eq!(world.bind(&line[1], "").unwrap(), ["0", "1"]);
    assert_eq!(world.state.stock(&world.state.pools["seats"]).nodeless, 2);
}

#[test]
fn both_ways_share_one_line() {
    let mut world = World::new(&["n"]);
    world.pool("seats", json!({"capacity": 1}));
    world.run(pod("holder", &[("seats", 1)]), "n");
    let first = waiter(&mut world, "first", 1);
    let second = world.wait(pod("second", &[("seats", 1)]));
    waiter(&mut world, "third", 1);
    world.end("holder");
    assert_eq!(world.woken(), ["first"]);
    assert!(world.filter(&second).is_err());
    world.bind(&first, "").unwrap();
    world.end("first");
    assert_eq!(world.woken(), ["second"]);
}

#[test]
fn a_long_line_stays_in_the_tail_and_a_burst_is_called_a_part_at_a_time() {
    let mut world = World::new(&[]);
    world.pool("seats", json!({"capacity": 100}));
    let line: Vec<Value> = (0..1_000).map(|at| waiter(&mut world, &format!("p{at}"), 1)).collect();
    assert_eq!(world.woken().len(), 64);
    world.bind(&line[0], "").unwrap();
    assert_eq!(world.woken(), ["p64"]);
}

#[test]
fn the_pod_is_confined_to_the_pools_nodes_and_kept_off_those_tainted_for_its_device() {
    let mut world = World::new(&[]);
    let taint = |node, device| json!({"key": "k", "effect": "NoSchedule", "nodeName": node, "device": device});
    let taints = [taint("all", ""), taint("its", "0"), taint("other", "1")];
    world.pool("seats", json!({"capacity": 2, "nodeSelector": {"matchLabels": {"lab": "east"}}, "taints": taints}));
    let pod: Pod = serde_json::from_value(waiter(&mut world, "a", 1)).unwrap();
    let nodes = world.state.reserve_for_pod(&pod.to_ref(), &Shape::of(&pod), None, world.now).unwrap().nodes;
    let not = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    let lab = json!({"key": "lab", "operator": "In", "values": ["east"]});
    assert_eq!(json!(nodes), json!({"matchExpressions": [lab], "matchFields": [not("all"), not("its")]}));
}

#[test]
fn a_pool_that_has_come_to_need_a_node_gives_them_nothing() {
    let mut world = World::new(&["n"]);
    world.pool("seats", json!({"capacity": 1, "scope": "Node"}));
    let pod = waiter(&mut world, "a", 1);
    assert!(world.woken().is_empty());
    assert!(world.bind(&pod, "").unwrap_err().contains("now need a node"));
}

#[test]
fn they_preempt_and_are_preempted_before_they_have_a_node() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 1, "preemption": "LowerPriority"}));
    let low = waiter(&mut world, "low", 1);
    world.bind(&low, "").unwrap();
    world.apply(with(nodeless(pod("high", &[("seats", 1)])), "spec", "priority", 5.into()));
    let chosen = world.state.choose_victims(&VictimHints::default()).preemptors;
    let [preemptor] = &chosen[..] else { panic!("{chosen:?}") };
    assert_eq!([&preemptor.object.name, &preemptor.node, &preemptor.victims[0].object().name], ["high", "", "low"]);
}

#[test]
fn a_device_that_is_tainted_on_every_node_of_the_pool_is_left_alone() {
    let mut world = World::new(&["lab", "other"]);
    let spec = |device| {
        let taint = json!({"key": "k", "effect": "NoSchedule", "nodeName": "lab", "device": device});
        json!({"capacity": 2, "nodeSelector": {"matchLabels": {"host": "lab"}}, "taints": [taint]})
    };
    world.pool("seats", spec(""));
    let pod = waiter(&mut world, "a", 1);
    assert!(world.woken().is_empty());
    world.pool("seats", spec("0"));
    assert_eq!(world.bind(&pod, "").unwrap(), ["1"]);
}

fn taint_since(world: &mut World, effect: &str, since: jiff::Timestamp) {
    let spec = json!({"pool": "seats", "taint": {"key": "broken", "effect": effect}});
    let taint = json!({"metadata": {"name": "t", "creationTimestamp": since}, "spec": spec});
    world.state.edit().apply_pool_taint(serde_json::from_value(taint).unwrap());
}

#[test]
fn a_toleration_that_has_run_out_lets_nobody_on() {
    let mut world = World::new(&["n"]);
    world.pool("seats", json!({"capacity": 2}));
    taint_since(&mut world, "NoExecute", crate::clock::now());
    let for_a_minute = json!([{"key": "broken", "operator": "Exists", "tolerationSeconds": 60}]);
    let tolerating = |name| with(pod(name, &[("seats", 1)]), "spec", "tolerations", for_a_minute.clone());
    world.run(tolerating("early"), "n");
    world.woken_after(60);
    let late = world.apply(tolerating("late"));
    assert!(world.filter(&late).unwrap_err().contains("taint (broken)") && world.bind(&late, "n").is_err());
}
