//! Who must go.

use serde_json::{Value, json};

use super::site::noted;
use crate::dispatch::testing::{World, pod, with};
use crate::plan::VictimHints;

fn ranked(name: &str, priority: i32, count: u32) -> Value {
    with(pod(name, &[("seats", count)]), "spec", "priority", priority.into())
}

/// A full pool with holders given as (name, priority, units).
fn full(holders: &[(&str, i32, u32)]) -> World {
    let mut world = World::new(&["a"]);
    let capacity: u32 = holders.iter().map(|holder| holder.2).sum();
    world.pool("seats", json!({"capacity": capacity, "preemption": "LowerPriority"}));
    for (name, priority, count) in holders {
        world.run(ranked(name, *priority, *count), "a");
    }
    world
}

fn victims_given(world: &World, hints: &VictimHints) -> Vec<String> {
    world
        .state
        .choose_victims(hints)
        .preemptors
        .iter()
        .flat_map(|preemptor| &preemptor.victims)
        .map(|victim| victim.object().name.to_string())
        .collect()
}

fn victims(world: &World) -> Vec<String> {
    victims_given(world, &VictimHints::default())
}

#[test]
fn the_least_important_go_and_of_those_the_fewest() {
    let holders = [("old", 1, 1), ("young", 1, 1), ("pair", 1, 2), ("better", 5, 3), ("equal", 9, 1)];
    for (wanted, expected) in [
        (1, vec!["young"]),
        (2, vec!["pair"]),
        (3, vec!["pair", "young"]),
        (4, vec!["old", "pair", "young"]),
        (5, vec!["better", "pair"]),
        (8, vec![]),
    ] {
        let mut world = full(&holders);
        world.wait(ranked("urgent", 9, wanted));
        assert_eq!(victims(&world), expected, "for {wanted} units");
    }
}

#[test]
fn nobody_goes_unless_that_lets_the_pod_run() {
    let urgent = || ranked("urgent", 9, 1);
    for hopeless in [
        with(urgent(), "spec", "preemptionPolicy", "Never".into()),
        with(urgent(), "spec", "nodeSelector", json!({"host": "gone"})),
        with(urgent(), "spec", "overhead", json!({"cpu": 64})),
        with(pod("urgent", &[("seats", 1), ("firm", 1)]), "spec", "priority", 9.into()),
    ] {
        let mut world = full(&[("low", 1, 1)]);
        world.pool("firm", json!({"capacity": 1}));
        world.run(pod("firm-holder", &[("firm", 1)]), "a");
        world.wait(hopeless.clone());
        assert!(victims(&world).is_empty(), "{hopeless}");
    }
}

#[test]
fn a_leaving_holder_serves_one_waiter_and_a_protected_one_is_spared() {
    let mut world = full(&[("leaving", 1, 1), ("low", 1, 1), ("mid", 2, 1)]);
    let leaving = with(ranked("leaving", 1, 1), "spec", "nodeName", "a".into());
    world.apply(with(leaving, "metadata", "deletionTimestamp", "2030-01-01T00:00:00Z".into()));
    world.wait(ranked("first", 9, 1));
    assert!(victims(&world).is_empty());
    world.wait(ranked("second", 9, 1));
    assert_eq!(victims(&world), ["low"]);
    assert_eq!(
        victims_given(
            &world,
            &VictimHints { protected: ["low".into()].into_iter().collect(), ..VictimHints::default() }
        ),
        ["mid"]
    );
}

#[test]
fn the_cheapest_node_is_chosen_and_all_sharers_of_a_host_unit_go() {
    let mut world = World::new(&["a", "b", "c"]);
    world.pool("seats", json!({"capacity": 1, "scope": "Node", "preemption": "LowerPriority"}));
    for (node, priority) in [("a", 3), ("b", 1), ("c", 2)] {
        world.run(ranked(node, priority, 1), node);
    }
    world.wait(ranked("urgent", 9, 1));
    assert_eq!(victims(&world), ["b"]);

    let mut world = World::new(&["a", "b"]);
    world.pool("seats", json!({"capacity": 1, "countPer": "Node", "preemption": "LowerPriority"}));
    world.run(ranked("x", 1, 1), "a");
    world.run(ranked("y", 2, 1), "a");
    let urgent = world.apply(with(ranked("urgent", 9, 1), "spec", "nodeSelector", json!({"host": "b"})));
    assert!(world.filter_on(&urgent, &["b"]).is_err());
    assert_eq!(victims(&world), ["x", "y"]);

    // Once they are on their way out, a replacement cannot keep the unit alive by joining it.
    let marked = json!([{"type": "berth.dev/Preempting", "status": "True"}]);
    world.apply(with(noted(urgent, "preempting-on", "b"), "status", "conditions", marked));
    world.apply(with(
        with(ranked("x", 1, 1), "spec", "nodeName", "a".into()),
        "metadata",
        "deletionTimestamp",
        "2030-01-01T00:00:00Z".into(),
    ));
    let replacement = world.apply(ranked("x2", 1, 1));
    assert!(world.filter(&replacement).unwrap_err().contains("being freed for a pod of higher priority"));
}

#[test]
fn victims_suffice_and_none_is_needless() {
    let names = ["a", "b", "c", "d", "e", "f"];
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let holders = names.map(|name| (name, random.i32(0..5), random.u32(1..4)));
        let (mut world, wanted) = (full(&holders), random.u32(1..7));
        world.wait(ranked("urgent", 3, wanted));
        let victims = victims(&world);
        let going: Vec<_> = holders.iter().filter(|holder| victims.iter().any(|name| name == holder.0)).collect();
        let up_to = |priority| holders.iter().filter(|holder| holder.1 <= priority).map(|holder| holder.2).sum::<u32>();
        let lowest_enough = (0..3).find(|priority| up_to(*priority) >= wanted);
        assert_eq!(going.iter().map(|holder| holder.1).max(), lowest_enough, "seed {seed}");
        let freed: u32 = going.iter().map(|holder| holder.2).sum();
        assert!(going.iter().all(|holder| freed >= wanted && freed - holder.2 < wanted), "seed {seed}");
    }
}

#[test]
fn a_returning_unit_that_the_pod_cannot_use_justifies_no_eviction() {
    let mut world = full(&[("leaving", 1, 1), ("low", 1, 1), ("high", 20, 1)]);
    let taints = json!([{"key": "broken", "effect": "NoExecute", "device": "0"}]);
    world.pool("seats", json!({"capacity": 3, "preemption": "LowerPriority", "taints": taints}));
    let leaving = with(ranked("leaving", 1, 1), "spec", "nodeName", "a".into());
    world.apply(with(leaving, "metadata", "deletionTimestamp", "2030-01-01T00:00:00Z".into()));
    world.wait(ranked("urgent", 9, 2));
    assert!(victims(&world).is_empty());
}

#[test]
fn a_pod_with_a_volume_preempts_only_where_the_scheduler_would_put_it() {
    let mut world = World::new(&["a", "b"]);
    world.pool("seats", json!({"capacity": 1, "scope": "Node", "preemption": "LowerPriority"}));
    world.run(ranked("on-a", 1, 1), "a");
    world.run(ranked("on-b", 2, 1), "b");
    let urgent = with(ranked("urgent", 9, 1), "spec", "volumes", json!([{"persistentVolumeClaim": {}}]));
    let refused = json!({"type": "PodScheduled", "reason": "Unschedulable", "message": "1 berth: full"});
    let urgent = world.apply(with(urgent, "status", "conditions", json!([refused])));
    assert!(victims(&world).is_empty(), "this replica has not been told its nodes");
    let marked = json!({"type": "berth.dev/Preempting"});
    world.apply(with(noted(urgent.clone(), "preempting-on", "b"), "status", "conditions", json!([refused, marked])));
    assert_eq!(victims(&world), ["on-b"], "another replica has");

    let urgent = world.apply(urgent);
    assert!(world.filter_on(&urgent, &["b"]).is_err());
    assert_eq!(victims(&world), ["on-b"]);
}

#[test]
fn one_host_is_emptied_for_all_who_would_share_it() {
    let mut world = World::new(&["a", "b", "c"]);
    world.pool("seats", json!({"capacity": 2, "countPer": "Node", "preemption": "LowerPriority"}));
    world.run(ranked("on-a", 1, 1), "a");
    world.run(ranked("on-c", 2, 1), "c");
    for name in ["first", "second"] {
        let urgent = world.apply(with(ranked(name, 9, 1), "spec", "nodeSelector", json!({"host": "b"})));
        assert!(world.filter_on(&urgent, &["b"]).is_err());
    }
    assert_eq!(victims(&world), ["on-a"]);
}

#[test]
fn nobody_goes_for_a_pod_whose_volume_is_where_the_pool_is_not() {
    let mut world = World::new(&["east", "west"]);
    let selector = json!({"matchLabels": {"host": "east"}});
    world.pool("seats", json!({"capacity": 1, "nodeSelector": selector, "preemption": "LowerPriority"}));
    world.run(ranked("low", 1, 1), "east");
    let urgent = world.apply(with(ranked("urgent", 9, 1), "spec", "volumes", json!([{"persistentVolumeClaim": {}}])));
    assert!(world.filter_on(&urgent, &["west"]).is_err());
    assert!(victims(&world).is_empty());
    assert!(world.filter_on(&urgent, &["east"]).is_err());
    assert_eq!(victims(&world), ["low"]);
}

#[test]
fn a_holder_of_both_pools_spares_a_holder_of_one() {
    let mut world = World::new(&["a"]);
    world.pool("p", json!({"capacity": 2, "preemption": "LowerPriority"}));
    world.pool("q", json!({"capacity": 1, "preemption": "LowerPriority"}));
    world.run(pod("both", &[("p", 1), ("q", 1)]), "a");
    world.run(pod("one", &[("p", 1)]), "a");
    world.wait(with(pod("urgent", &[("p", 1), ("q", 1)]), "spec", "priority", 9.into()));
    assert_eq!(victims(&world), ["both"]);
}

#[test]
fn a_pod_that_can_join_a_host_preempts_in_another_pool_without_waiting() {
    let mut world = World::new(&["a", "b", "c"]);
    world.pool("seats", json!({"capacity": 2, "countPer": "Node", "preemption": "LowerPriority"}));
    world.pool("gpu", json!({"capacity": 1, "preemption": "LowerPriority"}));
    world.run(ranked("on-a", 1, 1), "a");
    world.run(ranked("on-c", 20, 1), "c");
    world.run(pod("gpu-holder", &[("gpu", 1)]), "c");
    let first = world.apply(with(ranked("first", 9, 1), "spec", "nodeSelector", json!({"host": "b"})));
    assert!(world.filter_on(&first, &["b"]).is_err());
    world.wait(with(pod("second", &[("seats", 1), ("gpu", 1)]), "spec", "priority", 5.into()));
    assert_eq!(victims(&world), ["on-a", "gpu-holder"]);
}
