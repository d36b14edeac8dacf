//! Between filter and bind, and what happens when the bind does not come or fails.

use serde_json::{Value, json};

use super::site::noted;
use crate::dispatch::Outcome;
use crate::dispatch::testing::{World, gated, pod, with};

fn seat(name: &str) -> Value {
    pod(name, &[("seats", 1)])
}

fn with_volume(pod: Value) -> Value {
    with(pod, "spec", "volumes", json!([{"persistentVolumeClaim": {}}]))
}

#[test]
fn what_passes_is_kept_until_its_time_runs_out() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 1}));
    let first = world.apply(seat("first"));
    world.filter(&first).unwrap();
    world.wait(seat("second"));
    assert!(world.woken_after(9).is_empty());
    world.filter(&first).unwrap();
    assert_eq!(world.woken_after(1), ["second"], "passing again gives it no more time");
}

#[test]
fn a_pod_that_waits_for_its_volume_keeps_one_node_until_someone_needs_it() {
    let mut world = World::new(&["a", "b"]);
    world.shortlist = 1;
    world.pool("seats", json!({"capacity": 1, "scope": "Node"}));
    let term =
        json!({"weight": 1, "preference": {"matchExpressions": [{"key": "host", "operator": "In", "values": ["b"]}]}});
    let likes_b = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}});
    let [first, second] =
        ["first", "second"].map(|name| with(with_volume(seat(name)), "spec", "affinity", likes_b.clone()));
    let first = world.apply(first);
    assert_eq!(world.filter(&first).unwrap(), ["b"]);
    world.woken_after(300);
    let second = world.apply(second);
    assert_eq!(world.filter(&second).unwrap(), ["a"]);
    world.wait(seat("third"));
    assert_eq!([world.woken(), world.woken()].concat(), ["third"]);
    assert!(world.bind(&first, "b").is_err() && world.bind(&second, "a").is_ok());
}

#[test]
fn a_preemptor_keeps_its_unit_for_two_minutes_and_then_evicts_nobody() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 1, "preemption": "LowerPriority"}));
    let marked = json!([{"type": "PodScheduled", "message": "berth: full"}, {"type": "berth.dev/Preempting"}]);
    let urgent =
        world.apply(with(noted(with_volume(seat("urgent")), "preempting-on", "a"), "status", "conditions", marked));
    world.filter(&urgent).unwrap();
    world.wait(seat("replacement"));
    world.woken();
    assert!(world.woken_after(119).is_empty() && world.state.refused_preemptors().is_empty());
    assert_eq!(world.woken_after(1), ["replacement"]);
    assert_eq!(world.state.refused_preemptors().len(), 1);
}

/// The scheduler tries each pod that is woken. Returns the seconds until `able` is called.
fn idle_seconds(world: &mut World, pods: &[Value], bind_fails: bool) -> u64 {
    for second in 0..300 {
        let mut woken = world.woken_after(1);
        while let Some(name) = woken.pop() {
            let pod = pods.iter().find(|pod| pod["metadata"]["name"] == name.as_str()).unwrap();
            let pod = world.apply(with(pod.clone(), "spec", "schedulingGates", Value::Null));
            if world.filter(&pod).is_ok() {
                if name == "able" {
                    world.bind(&pod, "a").unwrap();
                    return second;
                } else if bind_fails {
                    world.state.end_bind(&name, Outcome::Failed("refused".into()), world.now);
                }
            }
            woken.extend(world.woken());
        }
    }
    u64::MAX
}

#[test]
fn however_many_ahead_cannot_bind_a_unit_idles_for_under_thirty_seconds() {
    for (unable, bind_fails) in [(1, false), (40, false), (400, false), (40, true), (400, true)] {
        for spec in [json!({"capacity": 1}), json!({"capacity": 1, "scope": "Node", "maxPerNamespace": 1})] {
            let mut world = World::new(&["a"]);
            world.pool("seats", spec);
            let names = (0..unable).map(|at| format!("unable{at}")).chain(["able".into()]);
            let mut pods: Vec<Value> = names.map(|name| gated(with_volume(seat(&name)))).collect();
            if unable > 64 {
                pods[unable] = gated(seat("able"));
            }
            let pods: Vec<Value> = pods.into_iter().map(|pod| world.apply(pod)).collect();
            let seconds = idle_seconds(&mut world, &pods, bind_fails);
            assert!(seconds < 30, "{seconds} s behind {unable}");
            assert_eq!(world.state.waiting_for("seats").next().unwrap().object().name, "unable0", "it keeps its place");
            assert_eq!(world.state.dispatch.waiter_count("seats"), unable);
        }
    }
}

#[test]
fn a_scheduler_that_is_away_does_not_empty_the_tail() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 1}));
    (0..1_000).for_each(|at| drop(world.apply(gated(seat(&format!("p{at}"))))));
    let woken: std::collections::BTreeSet<_> = (0..3_600).flat_map(|_| world.woken_after(1)).collect();
    assert!(woken.len() < 80, "{} were let through", woken.len());
}

#[test]
fn large_asks_take_their_units_a_few_at_a_time() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 9_999}));
    let [a, b, c] = ["a", "b", "c"].map(|name| world.apply(pod(name, &[("seats", 200)])));
    assert!(world.filter(&a).is_ok() && world.filter(&b).is_ok());
    assert!(world.filter(&c).unwrap_err().contains("other large asks"));
    let small = world.apply(seat("small"));
    assert!(world.filter(&small).is_ok() && world.woken().is_empty());
    world.bind(&a, "a").unwrap();
    assert_eq!(world.woken(), ["c"]);
    world.filter(&c).unwrap();
}

#[test]
fn a_slow_volume_wins_when_it_comes_and_few_others_are_made_meanwhile() {
    for slow in [20, 60] {
        let mut world = World::new(&["a"]);
        world.pool("seats", json!({"capacity": 1}));
        let pods: Vec<Value> = (0..1_000).map(|at| world.apply(gated(with_volume(seat(&format!("p{at}")))))).collect();
        let mut passed = 0;
        for _ in 0..slow {
            for name in world.woken_after(1) {
                let pod = pods[name[1..].parse::<usize>().unwrap()].clone();
                let pod = world.apply(with(pod, "spec", "schedulingGates", Value::Null));
                passed += usize::from(world.filter(&pod).is_ok());
            }
        }
        assert!(world.bind(&pods[0], "a").is_ok() && passed < 200, "{passed} passed in {slow} s");
    }
}

#[test]
fn a_waiter_that_has_had_its_try_still_ends_anothers_long_wait_for_a_volume() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 1}));
    world.run(seat("holder"), "a");
    world.wait(seat("unlucky"));
    let slow = world.wait(with_volume(seat("slow")));
    world.end("holder");
    (0..2).for_each(|_| world.state.end_bind("unlucky", Outcome::Failed("a blip".into()), world.now));
    world.filter(&slow).unwrap();
    world.woken();
    assert!((0..20).flat_map(|_| world.woken_after(1)).any(|name| name == "unlucky"));
}

#[test]
fn an_exclusive_claim_stays_with_the_pod_that_has_passed() {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": 2}));
    world.claim("rig", json!({"pool": "seats"}));
    let [first, second] = ["first", "second"]
        .map(|name| world.apply(with(pod(name, &[]), "metadata", "annotations", json!({"berth.dev/claims": "rig"}))));
    (0..2).for_each(|_| drop(world.filter(&first).unwrap()));
    assert!(world.filter(&second).is_err());
}
