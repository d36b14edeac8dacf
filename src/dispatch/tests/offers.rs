//! What Berth leaves to the scheduler's word: rules that it does not copy, and resources that no node advertises.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::site::noted;
use crate::Name;
use crate::dispatch::testing::{World, pod, with};
use crate::facts::asker::Asker;
use crate::model::shape::Shape;
use crate::plan::{VictimHints, worth_preempting};

const NODES: [&str; 3] = ["a", "b", "c"];

fn ranked(name: &str, priority: i32) -> Value {
    with(pod(name, &[("slots", 1)]), "spec", "priority", priority.into())
}

/// Each node's slots are held, by pods named after it. Those on the earlier nodes matter less.
fn full(slots: u32) -> World {
    let mut world = World::new(&NODES);
    world.pool("slots", json!({"capacity": slots, "scope": "Node", "preemption": "LowerPriority"}));
    for (priority, node) in (1..).zip(NODES) {
        (0..slots).for_each(|slot| drop(world.run(ranked(&format!("{node}{slot}"), priority), node)));
    }
    world
}

fn victims_given(world: &World, hints: &VictimHints) -> Vec<Name> {
    world
        .state
        .choose_victims(hints)
        .preemptors
        .into_iter()
        .flat_map(|each| each.victims)
        .map(|victim| victim.object().name.clone())
        .collect()
}

fn victims(world: &World) -> Vec<Name> {
    victims_given(world, &VictimHints::default())
}

fn refused(by: &str) -> Value {
    json!({"type": "PodScheduled", "reason": "Unschedulable", "message": by})
}

fn marked(pod: &Value, node: &str, by: &str) -> Value {
    let mark = json!({"type": "berth.dev/Preempting"});
    with(noted(pod.clone(), "preempting-on", node), "status", "conditions", json!([refused(by), mark]))
}

fn outcomes(world: &World) -> Vec<bool> {
    world.state.refused_preemptors().iter().map(|refused| refused.evicted).collect()
}

#[test]
fn even_a_plain_pod_preempts_only_on_a_fresh_offer() {
    let mut world = full(1);
    let urgent = world.apply(with(ranked("urgent", 9), "status", "conditions", json!([refused("berth: full")])));
    assert!(victims(&world).is_empty() && !world.state.is_vouched_for("urgent", None, world.now));
    assert_eq!(
        world.state.choose_victims(&VictimHints::default()).preemptors.len(),
        1,
        "it is worth asking the scheduler"
    );
    assert_eq!(victims_given(&world, &VictimHints { dry_run: true, ..VictimHints::default() }), ["a0"]);

    world.filter_on(&urgent, &["b", "c"]).unwrap_err();
    assert_eq!(victims(&world), ["b0"]);
    assert!(world.state.is_vouched_for("urgent", None, world.now));
    assert!(!world.state.is_vouched_for("urgent", None, world.now + Duration::from_secs(6)));
}

#[test]
fn a_refusal_of_the_cleared_node_costs_no_second_victim() {
    let mut world = full(1);
    let urgent = world.wait(ranked("urgent", 9));
    let urgent = world.apply(marked(&urgent, "a", "berth: full"));
    world.filter_on(&urgent, &["b", "c"]).unwrap_err();
    assert_eq!((victims(&world), outcomes(&world)), (vec![], vec![false]), "nobody has gone, so it may choose again");

    world.end("a0");
    let replacement = world.apply(ranked("replacement", 1));
    world.filter(&replacement).unwrap_err();
    assert_eq!((victims(&world), outcomes(&world)), (vec![], vec![true]));

    let failed = json!([refused("berth: full"), {"type": "berth.dev/PreemptionFailed"}]);
    let urgent = world.apply(with(urgent, "status", "conditions", failed));
    world.filter_on(&urgent, &["b", "c"]).unwrap_err();
    assert_eq!(world.filter(&replacement).unwrap(), ["a"]);
    assert!(victims(&world).is_empty());
}

#[test]
fn a_preemptor_moves_on_only_from_a_node_that_berth_sees_to_be_unfit() {
    let mut world = full(1);
    let urgent = world.wait(ranked("urgent", 9));
    world.apply(marked(&urgent, "a", "berth: full"));
    world.end("a0");
    world.apply(marked(&urgent, "a", "didn't match pod affinity rules"));
    assert_eq!(outcomes(&world), [true]);

    world.state.edit().apply_node(
        serde_json::from_value(json!({"metadata": {"name": "a"}, "spec": {"unschedulable": true}})).unwrap(),
    );
    let urgent = world.apply(marked(&urgent, "a", "berth: full"));
    world.filter_on(&urgent, &["b", "c"]).unwrap_err();
    assert_eq!((victims(&world), outcomes(&world)), (vec!["b0".into()], vec![]));
}

#[test]
fn a_leader_without_the_offer_clears_the_marked_node_though_another_looks_free() {
    let mut world = full(1);
    world.end("a0");
    let urgent = world.apply(with(ranked("urgent", 9), "status", "conditions", json!([refused("berth: full")])));
    world.woken();
    world.woken_after(11);
    world.apply(marked(&urgent, "c", "berth: full"));
    assert_eq!(victims(&world), ["c0"]);
}

#[test]
fn preemptors_that_could_rule_each_other_out_do_not_clear_one_place() {
    let apart = |key: &str| json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": key}]}});
    for (affinity, expected) in [
        (json!({}), vec!["a1", "a0"]),
        (apart("kubernetes.io/hostname"), vec!["a1", "b1"]),
        (apart("topology.kubernetes.io/zone"), vec!["a1"]),
    ] {
        let mut world = full(2);
        let [first, _] =
            ["first", "second"].map(|name| world.wait(with(ranked(name, 9), "spec", "affinity", affinity.clone())));
        assert_eq!(victims(&world), expected, "{affinity}");

        let first = world.apply(marked(&first, "a", "berth: full"));
        world.end("a1");
        world.bind(&first, "a").unwrap();
        assert!(!world.state.is_vouched_for("second", None, world.now), "its offer is from before the first was bound");
    }
}

#[test]
fn a_resource_that_only_the_scheduler_knows_of_is_refused_neither_in_filter_nor_in_the_plan() {
    for resource in ["a.io/gpu", "deviceclass.resource.kubernetes.io/gpu"] {
        let asking = |name: &str| {
            let mut pod = ranked(name, 0);
            pod["spec"]["containers"][0]["resources"]["limits"][resource] = 1.into();
            pod
        };
        let mut world = full(1);
        world.apply(with(asking("elsewhere"), "status", "conditions", json!([refused("berth: full")])));
        world.end("a0");
        assert_eq!(world.woken(), ["elsewhere"], "{resource}");
        world.end("elsewhere");

        let plugin = json!({"metadata": {"name": "plugin"}, "status": {"allocatable": {resource: 1}}});
        world.state.edit().apply_node(serde_json::from_value(plugin).unwrap());
        let here = world.apply(asking("here"));
        world.filter_on(&here, &["b"]).unwrap_err();
        world.end("b0");
        assert_eq!(world.woken(), ["here"], "{resource}");
        assert_eq!(world.filter_on(&here, &["b"]).unwrap(), ["b"]);
    }
}

#[test]
fn a_holder_may_make_room_to_grow_in_a_pool_that_is_closed_to_newcomers() {
    let mut world = full(1);
    let taints = json!([{"key": "drain", "effect": "NoSchedule"}]);
    world.pool("slots", json!({"capacity": 1, "scope": "Node", "taints": taints}));
    let node = Name::from("c");
    for (pod, kept) in [(with(ranked("c0", 3), "spec", "nodeName", "c".into()), 1), (ranked("new", 3), 0)] {
        let pod = serde_json::from_value(pod).unwrap();
        let asker = Asker::new(&pod, Arc::new(Shape::of(&pod)));
        assert_eq!(
            worth_preempting(&world.state, &asker, [(&node, vec!["other"])].into_iter(), crate::clock::now()).len(),
            kept
        );
    }
}

#[test]
fn nobody_is_evicted_for_a_unit_that_an_uncounted_pod_is_about_to_give_up() {
    let mut world = World::new(&["a"]);
    world.pool("slots", json!({"capacity": 2, "preemption": "LowerPriority"}));
    world.run(ranked("holder", 1), "a");
    let by_hand = world.apply(with(ranked("by-hand", 1), "spec", "nodeName", "a".into()));
    world.state.edit().recount_all(world.now);
    world.wait(ranked("urgent", 9));
    assert!(victims(&world).is_empty(), "its Hold may be on its way");
    world.state.edit().settle_suspicion(&"by-hand".into(), true, world.now);
    assert_eq!(victims(&world), ["holder"]);
    world.apply(with(by_hand, "metadata", "deletionTimestamp", "2030-01-01T00:00:00Z".into()));
    assert!(victims(&world).is_empty());
}

#[test]
fn a_preemptor_whose_binds_keep_failing_is_given_up() {
    let mut world = full(1);
    let urgent = world.wait(ranked("urgent", 9));
    world.apply(marked(&urgent, "a", "berth: full"));
    world.end("a0");
    for expected in [vec![], vec![true]] {
        world.state.end_bind("urgent", crate::dispatch::Outcome::Failed("403".into()), world.now);
        assert_eq!(outcomes(&world), expected);
    }
}
