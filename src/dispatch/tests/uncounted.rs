//! Pods that run without Holds.

use serde_json::{Value, json};

use crate::api::meta::Version;
use crate::dispatch::testing::{World, pod, with};

impl World {
    fn bound_by_hand(&mut self, pod: Value, node: &str) {
        self.state.edit().synced = true;
        self.apply(with(pod, "spec", "nodeName", node.into()));
    }

    fn used(&mut self) -> u32 {
        self.state.pools["p"].usage.used as u32
    }
}

#[test]
fn a_device_stays_taken_for_the_pod_that_was_told_of_it() {
    let mut world = World::new(&["n"]);
    world.pool("p", json!({"capacity": 2}));
    let told = with(pod("told", &[("p", 1)]), "metadata", "annotations", json!({"devices.berth.dev/p": "0"}));
    world.bound_by_hand(told, "n");
    let next = world.apply(pod("next", &[("p", 1)]));
    assert_eq!(world.bind(&next, "n").unwrap(), ["1"]);
    world.wait(pod("waiter", &[("p", 1)]));

    // A new spec makes new totals.
    world.pool("p", json!({"capacity": 2, "placement": "Pack"}));
    assert_eq!((world.used(), world.woken().len()), (2, 0));
    world.state.edit().settle_suspicion(&"told".into(), false, world.now);
    assert_eq!((world.used(), world.woken()), (1, vec!["waiter".into()]));
}

#[test]
fn the_use_is_always_the_holds_and_what_the_other_pods_ask_for() {
    for (seed, per_host) in [(1, false), (2, true)] {
        let (mut random, mut world) = (fastrand::Rng::with_seed(seed), World::new(&["a", "b"]));
        world.pool("p", json!({"capacity": 999, "countPer": if per_host { "Node" } else { "Pod" }}));
        world.state.edit().synced = true;
        let mut running: Vec<(String, &str, u32)> = Vec::new();
        for step in 0..400 {
            let (name, node, count) = (format!("p{step}"), ["a", "b"][random.usize(..2)], random.u32(1..4));
            match random.u8(..5) {
                0 if !per_host => drop(world.run(pod(&name, &[("p", count)]), node)),
                1 => world.bound_by_hand(pod(&name, &[("p", count)]), node),
                2 => {
                    let any = world.state.holds.all().next().map(|(name, _)| name.clone());
                    any.inspect(|name| world.state.edit().remove_hold(name, Version(u64::MAX), world.now));
                }
                _ if !running.is_empty() => world.end(&running.swap_remove(random.usize(..running.len())).0),
                _ => {}
            }
            running.extend(world.state.pods.get(&name).map(|_| (name, node, count)));
            let on = |node| running.iter().filter(move |each| each.1 == node).map(|each| each.2);
            let of_node = |node| if per_host { on(node).max().unwrap_or(0) } else { on(node).sum() };
            assert_eq!(world.used(), of_node("a") + of_node("b"), "seed {seed}, step {step}");
            world.state.take_news();
        }
    }
}
