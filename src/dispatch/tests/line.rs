//! Whose turn it is.

use serde_json::{Value, json};

use crate::dispatch::TURN;
use crate::dispatch::testing::{World, pod, with};

fn one_taken_seat() -> World {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 1}));
    world.run(pod("holder", &[("seats", 1)]), "a");
    world
}

fn tried(pod: &Value, message: &str) -> Value {
    with(
        pod.clone(),
        "status",
        "conditions",
        json!([{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]),
    )
}

#[test]
fn one_freed_seat_wakes_one_of_a_thousand_and_is_kept_for_it() {
    let mut world = one_taken_seat();
    let waiters: Vec<Value> = (0..1_000).map(|index| world.wait(pod(&format!("w{index}"), &[("seats", 1)]))).collect();
    assert!(world.woken().is_empty());
    world.end("holder");
    // The scheduler retries them all, the youngest first, before the planner has run.
    assert!(waiters[1..].iter().rev().all(|waiter| world.filter(waiter).is_err()));
    assert!(world.bind(&waiters[1], "a").is_err());
    assert_eq!(world.woken(), ["w0"]);
    assert!(world.filter(&waiters[0]).is_ok());
}

#[test]
fn a_newcomer_of_higher_priority_goes_first_at_once() {
    let mut world = one_taken_seat();
    let old = world.wait(pod("old", &[("seats", 1)]));
    world.end("holder");
    assert_eq!(world.woken(), ["old"]);
    let urgent = world.apply(with(pod("urgent", &[("seats", 1)]), "spec", "priority", 5.into()));
    assert!(world.filter(&urgent).is_ok());
    assert!(world.filter(&old).is_err());
}

#[test]
fn a_replica_that_never_saw_the_scheduler_derives_the_same_line() {
    let mut world = one_taken_seat();
    let refused = "0/1 nodes are available: 1 berth: pool seats has no free unit.";
    world.apply(tried(&pod("too-big", &[("seats", 1)]), "0/1 nodes are available: 1 Insufficient cpu."));
    world.apply(tried(&with(pod("gated", &[("seats", 1)]), "spec", "schedulingGates", json!([{}])), refused));
    let first = world.apply(tried(&pod("first", &[("seats", 1)]), refused));
    world.apply(tried(&pod("second", &[("seats", 1)]), refused));
    world.end("holder");
    assert_eq!(world.woken(), ["first"]);
    world.apply(tried(&first, "0/1 nodes are available: 1 node(s) had volume node affinity conflict."));
    assert_eq!(world.woken(), ["second"]);
}

#[test]
fn a_turn_that_is_not_taken_passes_on_and_comes_round_again() {
    let mut world = one_taken_seat();
    world.wait(pod("absent", &[("seats", 1)]));
    let next = world.wait(pod("next", &[("seats", 1)]));
    world.end("holder");
    assert_eq!(world.woken(), ["absent"]);
    assert_eq!(world.woken_after(TURN.as_secs() - 1), ["absent"], "a second wake");
    assert_eq!(world.woken_after(1), ["next"]);
    world.bind(&next, "a").unwrap();
    world.end("next");
    assert!(world.woken().is_empty());
    assert_eq!(world.woken_after(30), ["absent"]);
}

#[test]
fn a_node_that_the_scheduler_rules_out_is_not_kept() {
    let mut world = World::new(&["a", "b"]);
    world.pool("slots", json!({"capacity": 1, "scope": "Node"}));
    world.run(pod("on-a", &[("slots", 1)]), "a");
    world.run(pod("on-b", &[("slots", 1)]), "b");
    world.wait(with(pod("selects-b", &[("slots", 1)]), "spec", "nodeSelector", json!({"host": "b"})));
    let shy = world.wait(pod("shuns-a", &[("slots", 1)]));
    world.wait(pod("any", &[("slots", 1)]));
    world.end("on-a");
    assert_eq!(world.woken(), ["shuns-a"]);
    assert!(world.filter_on(&shy, &["b"]).is_err());
    assert_eq!(world.woken(), ["any"]);
}

#[test]
fn a_large_ask_collects_units_but_an_impossible_one_keeps_none() {
    for scope in ["Cluster", "Node"] {
        let mut world = World::new(&["a"]);
        world.pool("seats", json!({"capacity": 2, "scope": scope}));
        world.run(pod("x", &[("seats", 1)]), "a");
        world.wait(pod("impossible", &[("seats", 3)]));
        world.woken();
        world.run(pod("y", &[("seats", 1)]), "a");
        world.wait(pod("big", &[("seats", 2)]));
        let small = world.wait(pod("small", &[("seats", 1)]));
        world.end("x");
        assert!(world.filter(&small).is_err() && world.woken().is_empty());
        world.end("y");
        assert_eq!(world.woken(), ["big"]);
    }
}

#[test]
fn a_pod_that_needs_two_pools_is_overtaken_in_neither() {
    let mut world = World::new(&["a"]);
    world.pool("left", json!({"capacity": 1}));
    world.pool("right", json!({"capacity": 1}));
    world.run(pod("r1", &[("right", 1)]), "a");
    world.wait(pod("both", &[("left", 1), ("right", 1)]));
    world.woken();
    world.wait(pod("l2", &[("left", 1)]));
    world.wait(pod("r2", &[("right", 1)]));
    assert!(world.woken().is_empty());
    world.end("r1");
    assert_eq!(world.woken(), ["both"]);
}

#[test]
fn a_namespace_at_its_limit_holds_up_nobody() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 3, "maxPerNamespace": 1}));
    world.run(pod("first", &[("seats", 1)]), "a");
    world.wait(pod("second", &[("seats", 1)]));
    world.wait(pod("third", &[("seats", 1)]));
    world.run(with(pod("other", &[("seats", 1)]), "metadata", "namespace", "other".into()), "a");
    world.end("first");
    assert_eq!(world.woken(), ["second"]);
}

#[test]
fn a_refusal_from_a_lagging_cache_heals() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 1}));
    let hungry = |name| with(pod(name, &[("seats", 1)]), "spec", "overhead", json!({"cpu": 3}));
    world.apply(with(hungry("deleted"), "spec", "nodeName", "a".into()));
    let waiter = world.apply(hungry("waiter"));
    assert_eq!(world.filter(&waiter).unwrap_err(), "Insufficient cpu");
    world.apply(tried(&waiter, "0/1 nodes are available: 1 Insufficient cpu."));
    assert!(world.woken().is_empty());
    world.end("deleted");
    assert_eq!(world.woken(), ["waiter"]);
}

#[test]
fn a_tainted_unit_kept_for_a_later_waiter_does_not_block_the_head() {
    let mut world = World::new(&["a"]);
    world.pool("rigs", json!({"capacity": 2, "taints": [{"key": "worn", "effect": "NoSchedule", "device": "1"}]}));
    world.run(pod("holder", &[("rigs", 1)]), "a");
    let head = world.wait(pod("head", &[("rigs", 1)]));
    world.wait(with(
        pod("tolerant", &[("rigs", 2)]),
        "spec",
        "tolerations",
        json!([{"key": "worn", "operator": "Exists"}]),
    ));
    world.end("holder");
    assert_eq!(world.woken(), ["head"]);
    assert!(world.filter(&head).is_ok());
    assert_eq!(world.bind(&head, "a").unwrap(), ["0"]);
}

#[test]
fn asks_that_together_exceed_the_pool_keep_nothing() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 4}));
    world.claim("three", json!({"pool": "seats", "count": 3}));
    let greedy = world.apply(with(
        pod("greedy", &[("seats", 3)]),
        "metadata",
        "annotations",
        json!({"berth.dev/claims": "three"}),
    ));
    assert_eq!(world.filter(&greedy).unwrap_err(), "berth: pool seats has fewer than 6 units");
    world.woken();
    world.run(pod("all", &[("seats", 4)]), "a");
}

#[test]
fn a_large_ask_collects_its_namespaces_allowance_but_no_units() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 3, "maxPerNamespace": 2}));
    world.run(pod("first", &[("seats", 1)]), "a");
    world.wait(pod("big", &[("seats", 2)]));
    world.woken();
    world.wait(pod("small", &[("seats", 1)]));
    world.run(with(pod("other", &[("seats", 2)]), "metadata", "namespace", "other".into()), "a");
    world.end("other");
    world.end("first");
    assert_eq!(world.woken(), ["big"]);
}

#[test]
fn a_large_ask_collects_nothing_where_its_volume_cannot_follow() {
    let mut world = World::new(&["east", "west"]);
    world.pool("seats", json!({"capacity": 2, "nodeSelector": {"matchLabels": {"host": "east"}}}));
    world.run(pod("holder", &[("seats", 1)]), "east");
    let big = world.apply(with(pod("big", &[("seats", 2)]), "spec", "volumes", json!([{"persistentVolumeClaim": {}}])));
    assert!(world.filter_on(&big, &["west"]).is_err());
    world.woken();
    let small = world.apply(pod("small", &[("seats", 1)]));
    assert_eq!(world.filter(&small).unwrap(), ["east"]);
}

#[test]
fn a_namespace_over_a_lowered_limit_is_refused_before_its_bind() {
    let mut world = World::new(&["a", "b"]);
    world.pool("seats", json!({"capacity": 2, "countPer": "Node"}));
    world.run(pod("on-a", &[("seats", 1)]), "a");
    world.run(pod("on-b", &[("seats", 1)]), "b");
    let joiner = world.apply(pod("joiner", &[("seats", 1)]));
    world.pool("seats", json!({"capacity": 2, "countPer": "Node", "maxPerNamespace": 2}));
    assert!(world.filter(&joiner).is_ok());
    world.pool("seats", json!({"capacity": 2, "countPer": "Node", "maxPerNamespace": 1}));
    assert!(world.filter(&joiner).unwrap_err().contains("at most 1 unit"));
}

#[test]
fn a_new_leader_wakes_a_head_that_was_never_tried() {
    let mut world = one_taken_seat();
    world.wait(pod("first", &[("seats", 1)]));
    world.wait(pod("second", &[("seats", 1)]));
    world.end("holder");
    assert_eq!(world.woken(), ["first"]);
    assert_eq!(world.woken_after(TURN.as_secs()), ["second"]);
    world.state.dispatch.renew_untried_turns();
    assert_eq!(world.woken(), ["first"]);
}
