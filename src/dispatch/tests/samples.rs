//! A scheduler that offers only a sample of its nodes.

use serde_json::{Value, json};

use crate::dispatch::testing::{World, pod, with};

/// The nodes `n0` to `n199`.
fn large(spec: Value) -> (World, Vec<String>) {
    let names: Vec<String> = (0..200).map(|at| format!("n{at}")).collect();
    let mut world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    world.pool("p", spec);
    (world, names)
}

fn first_half(names: &[String]) -> Vec<&str> {
    names[..100].iter().map(String::as_str).collect()
}

fn nominee(world: &World, uid: &str) -> Option<String> {
    world.state.dispatch.get(uid)?.nominee().map(ToString::to_string)
}

fn on(nodes: &[&str]) -> Value {
    nodes.iter().map(|node| json!({"name": "d", "nodeName": node})).collect()
}

#[test]
fn a_pod_is_pointed_to_one_node_after_another_that_the_sample_missed() {
    let (mut world, names) = large(json!({"scope": "Node", "devices": on(&["n150", "n151"])}));
    let waiter = world.apply(pod("w", &[("p", 1)]));
    world.filter_on(&waiter, &first_half(&names)).unwrap_err();
    assert_eq!((world.woken(), nominee(&world, "w")), (vec!["w".into()], Some("n150".into())));
    // The scheduler's own rules refuse that node, so Berth hears only of another sample.
    let waiter = world.apply(with(waiter, "status", "nominatedNodeName", "n150".into()));
    world.filter_on(&waiter, &first_half(&names)).unwrap_err();
    assert_eq!((world.woken(), nominee(&world, "w")), (vec!["w".into()], Some("n151".into())));
    assert_eq!(world.filter_on(&waiter, &["n151"]).unwrap(), ["n151"]);
}

#[test]
fn a_sample_does_not_cost_a_second_per_host_unit_or_a_looser_packing() {
    for spec in
        [json!({"capacity": 9, "countPer": "Node"}), json!({"capacity": 9, "scope": "Node", "placement": "Pack"})]
    {
        let (mut world, names) = large(spec);
        world.run(pod("first", &[("p", 1)]), "n150");
        let second = world.apply(pod("second", &[("p", 1)]));
        assert!(world.filter_on(&second, &first_half(&names)).unwrap_err().contains("sample"));
        world.woken();
        // Something else has the scheduler try it before the wake lands.
        (0..2).for_each(|_| drop(world.filter_on(&second, &first_half(&names)).unwrap_err()));
        world.woken();
        assert_eq!(nominee(&world, "second").unwrap(), "n150");
        let second = world.apply(with(second, "status", "nominatedNodeName", "n150".into()));
        assert!(world.filter_on(&second, &first_half(&names)).is_ok(), "that node would not do");
    }
}

#[test]
fn nobody_is_evicted_outside_the_sample_until_the_scheduler_has_passed_that_node() {
    let (mut world, names) = large(json!({"scope": "Node", "devices": on(&["n150"]), "preemption": "LowerPriority"}));
    world.run(pod("holder", &[("p", 1)]), "n150");
    let urgent = world.apply(with(pod("urgent", &[("p", 1)]), "spec", "priority", 9.into()));
    let reason = world.filter_on(&urgent, &first_half(&names)).unwrap_err();
    assert_eq!(reason, "berth: pool p has no free unit on any node", "whichever nodes were sampled");
    assert_eq!(world.state.choose_victims(&Default::default()).preemptors[0].node, "n150");
    assert!(!world.state.is_vouched_for("urgent", Some("n150"), world.now));
    let urgent = world.apply(with(urgent, "status", "nominatedNodeName", "n150".into()));
    world.filter_on(&urgent, &["n150"]).unwrap_err();
    world.filter_on(&urgent, &first_half(&names)).unwrap_err();
    // The scheduler clears the nomination, and that makes it try again.
    let urgent = world.apply(with(urgent, "status", "nominatedNodeName", Value::Null));
    world.filter_on(&urgent, &first_half(&names)).unwrap_err();
    assert!(world.state.is_vouched_for("urgent", Some("n150"), world.now));
}
