//! Pods that start all together or not at all.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::dispatch::testing::{World, gated, nodeless, pod, with};
use crate::plan::VictimHints;

fn member(gang: &str, size: usize, number: usize) -> Value {
    let annotations = json!({"berth.dev/gang": gang, "berth.dev/gang-size": size.to_string()});
    with(pod(&format!("{gang}-{number}"), &[("seats", 1)]), "metadata", "annotations", annotations)
}

fn seats(capacity: usize) -> (World, BTreeMap<String, Value>) {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": capacity, "preemption": "LowerPriority"}));
    (world, BTreeMap::new())
}

fn add(world: &mut World, pods: &mut BTreeMap<String, Value>, pod: Value) {
    let pod = world.apply(if pod["spec"]["schedulingGates"].is_null() { gated(pod) } else { pod });
    pods.insert(pod["metadata"]["name"].as_str().unwrap().into(), pod);
}

#[test]
fn a_gang_collects_only_once_it_is_complete_and_stays_gated_until_it_has_all() {
    let (mut world, mut pods) = seats(4);
    world.run(pod("holder", &[("seats", 1)]), "a");
    (0..3).for_each(|number| add(&mut world, &mut pods, member("g", 4, number)));
    add(&mut world, &mut pods, pod("before", &[("seats", 1)]));
    assert_eq!(world.serve_called(&pods), ["before"]);
    add(&mut world, &mut pods, member("g", 4, 3));
    add(&mut world, &mut pods, pod("after", &[("seats", 1)]));
    world.end("before");
    assert!(world.woken().iter().all(|name| name == "after") && world.serve_called(&pods).is_empty());
    assert!(world.filter(&pods["g-0"]).unwrap_err().contains("whole gang"));
    world.end("holder");
    assert_eq!(world.woken(), ["g-0", "g-1", "g-2", "g-3"]);
}

#[test]
fn a_gang_that_could_never_start_keeps_nothing() {
    for (size, cpu) in [(4, 0), (3, 2)] {
        let (mut world, mut pods) = seats(3);
        (0..size).for_each(|number| {
            add(&mut world, &mut pods, with(member("g", size, number), "spec", "overhead", json!({"cpu": cpu})))
        });
        add(&mut world, &mut pods, with(pod("after", &[("seats", 3)]), "spec", "overhead", json!({"cpu": 3})));
        assert_eq!(world.serve_called(&pods), ["after"]);
    }
}

#[test]
fn a_gang_that_was_whole_is_not_in_part_when_it_loses_a_pod() {
    let (mut world, mut pods) = seats(2);
    world.served_at = Some(jiff::Timestamp::now());
    (0..4).for_each(|number| add(&mut world, &mut pods, member("g", 2, number)));
    let id = world.state.gangs.ids().next().unwrap().clone();
    let is_in_part = |world: &World| world.state.gangs.runs(&id).any(|run| world.state.is_in_part(&id, run));
    world.woken();
    world.bind(&pods["g-0"], "a").unwrap();
    assert!(is_in_part(&world));
    world.bind(&pods["g-1"], "a").unwrap();
    world.end("g-0");
    assert!(!is_in_part(&world));
}

#[test]
fn a_gang_keeps_nothing_if_the_nodes_units_cannot_be_divided_among_its_pods() {
    let (mut world, mut pods) = (World::new(&["a", "b", "c"]), BTreeMap::new());
    world.pool("seats", json!({"scope": "Node", "capacity": 3}));
    let pair = pod("", &[("seats", 2)])["spec"].take();
    (0..4).for_each(|number| {
        add(&mut world, &mut pods, with(member("g", 4, number), "spec", "containers", pair["containers"].clone()))
    });
    world.woken();
    assert_eq!(world.state.dispatch.schedule.on_units("seats").count(), 0);
}

#[test]
fn preemption_takes_a_gang_whole_or_not_at_all() {
    for (priorities, victims) in [([1, 1], 2), ([1, 9], 0)] {
        let (mut world, mut pods) = seats(2);
        (0..2).for_each(|number| {
            add(&mut world, &mut pods, with(member("g", 2, number), "spec", "priority", priorities[number].into()))
        });
        world.serve_called(&pods);
        world.wait(with(pod("urgent", &[("seats", 1)]), "spec", "priority", 5.into()));
        assert_eq!(
            world
                .state
                .choose_victims(&VictimHints::default())
                .preemptors
                .iter()
                .map(|each| each.victims.len())
                .sum::<usize>(),
            victims
        );
    }
}

/// The naive rule serves whole requests strictly by the time at which they were complete, so none starves.
#[test]
fn gangs_and_single_pods_start_whole_and_in_the_naive_order() {
    for seed in 0..80 {
        let (mut random, (mut world, mut pods)) = (fastrand::Rng::with_seed(seed), seats(6));
        let (mut forming, mut line, mut holders) =
            (Vec::<(String, usize, usize)>::new(), Vec::<Vec<String>>::new(), Vec::<Vec<String>>::new());
        for step in 0..60 {
            match random.u8(..6) {
                0 | 1 if !holders.is_empty() => {
                    holders.swap_remove(random.usize(..holders.len())).iter().for_each(|name| world.end(name))
                }
                2 => forming.push((format!("g{step}"), random.usize(1..5), 0)),
                _ if forming.is_empty() => {}
                _ => {
                    let at = random.usize(..forming.len());
                    let (gang, size, present) = &mut forming[at];
                    let pod = member(gang, *size, *present);
                    add(&mut world, &mut pods, if seed % 2 == 0 { nodeless(pod) } else { pod });
                    *present += 1;
                    if present == size {
                        line.push((0..*size).map(|number| format!("{gang}-{number}")).collect());
                        forming.remove(at);
                    }
                }
            }
            let mut expected = Vec::new();
            while line.first().is_some_and(|first| first.len() + holders.concat().len() <= 6) {
                expected.extend(line[0].clone());
                holders.push(line.remove(0));
            }
            let [served, expected] = [world.serve_called(&pods), expected].map(BTreeSet::from_iter);
            assert_eq!(served, expected, "seed {seed}, step {step}");
        }
    }
}
