//! Asks that only some devices will do for.

use serde_json::{Value, json};

use crate::dispatch::testing::{World, pod, with};
use crate::plan::VictimHints;

/// One device for each letter, which is its model. Each is named by that and its position.
fn rigs(models: &str, mut spec: Value) -> World {
    let mut world = World::new(&["a", "b"]);
    let device = |(at, model): (usize, char)| json!({"name": format!("{model}{at}"), "attributes": {"model": model}});
    spec["devices"] = models.chars().enumerate().map(device).collect();
    world.pool("rigs", spec);
    world
}

fn choosing(name: &str, count: u32, selector: &str) -> Value {
    with(pod(name, &[("rigs", count)]), "metadata", "annotations", json!({"select.berth.dev/rigs": selector}))
}

fn claiming(name: &str, claims: &str) -> Value {
    with(pod(name, &[]), "metadata", "annotations", json!({"berth.dev/claims": claims}))
}

#[test]
fn a_waiter_for_a_rare_rig_holds_up_nobody_else() {
    let mut world = rigs("xyy", json!({}));
    world.run(choosing("holder", 1, "model=x"), "a");
    let rare = world.wait(choosing("rare", 1, "model=x"));
    let impossible = world.wait(choosing("impossible", 1, "model=z"));
    assert!(world.filter(&impossible).unwrap_err().contains("model is one of x, y"));
    let (any, common) = (world.apply(choosing("any", 1, "")), world.apply(choosing("common", 1, "model=y")));
    assert_eq!([world.bind(&common, "a").unwrap(), world.bind(&any, "a").unwrap()], [["y1"], ["y2"]]);
    world.end("any");
    assert!(world.woken().is_empty());
    world.end("holder");
    assert_eq!(world.woken(), ["rare"]);
    let late = world.apply(choosing("late", 1, ""));
    assert_eq!([world.bind(&late, "a").unwrap(), world.bind(&rare, "a").unwrap()], [["y2"], ["x0"]]);
}

#[test]
fn a_large_ask_collects_only_the_devices_that_it_can_use() {
    let mut world = rigs("xxy", json!({}));
    world.run(choosing("holder", 1, "name=x0"), "a");
    world.wait(choosing("pair", 2, "model=x"));
    world.woken();
    world.wait(choosing("behind", 1, "model=x"));
    let any = world.apply(choosing("any", 1, ""));
    assert_eq!(world.bind(&any, "a").unwrap(), ["y2"]);
}

#[test]
fn a_pod_that_any_device_suits_leaves_the_rare_one() {
    let mut world = rigs("xy", json!({}));
    world.run(choosing("holder", 2, ""), "a");
    let (any, rare) = (world.wait(choosing("any", 1, "")), world.wait(choosing("rare", 1, "model=x")));
    world.end("holder");
    assert_eq!(world.woken().len(), 2);
    assert_eq!([world.bind(&any, "a").unwrap(), world.bind(&rare, "a").unwrap()], [["y1"], ["x0"]]);
}

#[test]
fn the_claims_of_one_pod_each_get_a_device_that_they_select() {
    let mut world = rigs("xy", json!({}));
    world.claim("loose", json!({"pool": "rigs", "selector": "model in (x,y)"}));
    world.claim("strict", json!({"pool": "rigs", "selector": "model=x"}));
    world.claim("twin", json!({"pool": "rigs", "selector": "model=x"}));
    world.wait(claiming("never", "strict,twin"));
    world.end("never");
    world.run(claiming("both", "loose,strict"), "a");
    let holder = |hold: &str| world.state.holds.get(hold).unwrap().spec.holder.name.clone();
    assert_eq!([holder("rigs.x0"), holder("rigs.y1")], ["strict", "loose"]);
}

#[test]
fn only_nodes_with_a_matching_device_pass() {
    let mut world = World::new(&["a", "b"]);
    let card = |node, model| json!({"name": "card", "nodeName": node, "attributes": {"model": model}});
    world.pool("rigs", json!({"scope": "Node", "devices": [card("a", "x"), card("b", "y")]}));
    let pod = world.apply(choosing("pod", 1, "model=y"));
    assert_eq!(world.filter(&pod).unwrap(), ["b"]);
    assert!(world.bind(&pod, "a").is_err());
}

#[test]
fn a_preemptor_evicts_only_for_a_device_that_it_can_use() {
    let mut world = rigs("xyy", json!({"preemption": "LowerPriority"}));
    let ranked = |name, priority: i32, selector| with(choosing(name, 1, selector), "spec", "priority", priority.into());
    world.run(ranked("on-x", 5, "model=x"), "a");
    world.run(ranked("on-y", 1, "model=y"), "a");
    world.wait(ranked("urgent", 9, "model=x"));
    world.wait(ranked("second", 9, "model=x"));
    let preemptors = world.state.choose_victims(&VictimHints::default()).preemptors;
    assert_eq!(
        Vec::from_iter(preemptors.iter().flat_map(|each| &each.victims).map(|pod| pod.object().name.as_str())),
        ["on-x"]
    );
}

/// Against the naive rule: whoever is left waiting has no free device that it could use.
#[test]
fn every_device_matches_and_none_idles_while_it_is_wanted() {
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let models = String::from_iter((0..random.usize(1..7)).map(|_| random.char('x'..='z')));
        let mut world = rigs(&models, json!({}));
        let (mut waiting, mut held) = (Vec::<(Value, Vec<char>)>::new(), Vec::<(String, crate::Name)>::new());
        for step in 0..30 {
            if random.bool() && !held.is_empty() {
                world.end(&held.swap_remove(random.usize(..held.len())).0);
            } else {
                let wanted = Vec::from_iter((0..random.usize(1..4)).map(|_| random.char('x'..='z')));
                let selector = format!("model in ({})", Vec::from_iter(wanted.iter().map(char::to_string)).join(","));
                waiting.push((world.apply(choosing(&format!("p{step}"), 1, &selector)), wanted));
            }
            while let Some(at) = waiting.iter().position(|(pod, _)| world.filter(pod).is_ok()) {
                let (pod, wanted) = waiting.remove(at);
                let device = world.bind(&pod, "a").unwrap().remove(0);
                assert!(
                    device.starts_with(&wanted[..]) && held.iter().all(|(_, other)| *other != device),
                    "seed {seed}"
                );
                held.push((pod["metadata"]["name"].as_str().unwrap().into(), device));
            }
            for (at, model) in models.chars().enumerate() {
                let is_free = held.iter().all(|(_, device)| *device != format!("{model}{at}"));
                assert!(
                    !is_free || waiting.iter().all(|(_, wanted)| !wanted.contains(&model)),
                    "seed {seed}, step {step}"
                );
            }
        }
    }
}
