//! Units with no names.

use serde_json::json;

use crate::dispatch::testing::{World, pod, with};

#[test]
fn a_billion_take_one_hold_and_a_large_ask_collects_them() {
    let mut world = World::new(&["a"]);
    world.pool("p", json!({"tokens": 1_000_000_000}));
    world.run(pod("most", &[("p", 999_999_000)]), "a");
    world.run(pod("some", &[("p", 1_000)]), "a");
    let all = world.wait(pod("all", &[("p", 1_000_000_000)]));
    world.wait(pod("one", &[("p", 1)]));
    world.end("some");
    assert!(world.woken().is_empty());
    world.end("most");
    assert_eq!(world.woken(), ["all"]);
    assert_eq!(world.bind(&all, "a").unwrap().len(), 1);
    assert_eq!((world.state.holds.all().count(), world.state.pools["p"].usage.used), (1, 1_000_000_000));
}

#[test]
fn the_fewest_holders_go_that_free_enough() {
    let mut world = World::new(&["a"]);
    world.pool("p", json!({"tokens": 900_000_000, "preemption": "LowerPriority"}));
    for (name, count) in [("small", 100_000_000), ("large", 600_000_000), ("medium", 200_000_000)] {
        world.run(pod(name, &[("p", count)]), "a");
    }
    world.wait(with(pod("urgent", &[("p", 250_000_000)]), "spec", "priority", 1.into()));
    let victims = world.state.choose_victims(&Default::default()).preemptors.remove(0).victims;
    assert_eq!(victims.iter().map(|victim| victim.object().name.as_str()).collect::<Vec<_>>(), ["large"]);
}

#[test]
fn holders_from_before_the_pool_had_tokens_and_pods_bound_by_hand_count() {
    let mut world = World::new(&["a"]);
    world.state.edit().synced = true;
    world.pool("p", json!({"capacity": 5}));
    world.run(pod("old", &[("p", 3)]), "a");
    world.pool("p", json!({"tokens": 1_000}));
    world.apply(with(pod("by-hand", &[("p", 900)]), "spec", "nodeName", "a".into()));
    world.wait(pod("too-many", &[("p", 98)]));
    world.end("too-many");
    world.run(pod("enough", &[("p", 97)]), "a");
    assert_eq!(world.state.pools["p"].usage.used, 1_000);
}

#[test]
fn each_try_gives_the_hold_the_same_name() {
    let names = [1, 2].map(|_| {
        let mut world = World::new(&["a"]);
        world.pool("p", json!({"tokens": 9}));
        let pod = world.apply(pod("same", &[("p", 5)]));
        world.bind(&pod, "a").unwrap()
    });
    assert_eq!(names[0], names[1]);
}

#[test]
fn a_change_that_was_undone_unseen_calls_for_an_audit() {
    let mut world = World::new(&["a"]);
    for (generation, unaudited) in [(1, false), (3, true)] {
        let pool = json!({"metadata": {"name": "p", "uid": "p", "generation": generation}, "spec": {"capacity": 2}});
        world.state.edit().apply_pool(serde_json::from_value(pool).unwrap());
        assert_eq!(world.state.pools["p"].unaudited, unaudited);
    }
}
