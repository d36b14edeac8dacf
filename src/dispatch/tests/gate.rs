//! Who gets the gate, and when it is lifted.

use serde_json::{Value, json};

use crate::dispatch::Gate;
use crate::dispatch::testing::{World, gated, pod, with};
use crate::model::shape::Shape;

fn seat(name: &str) -> Value {
    pod(name, &[("seats", 1)])
}

fn with_front_of_two(spec: Value) -> World {
    let mut world = World::new(&["a"]);
    world.state.dispatch.front_length = 2;
    world.pool("seats", spec);
    world
}

impl World {
    fn would_gate(&self, pod: &Value) -> bool {
        let priority = pod["spec"]["priority"].as_i64().unwrap_or(0) as i32;
        self.state.gatekeeper().gates(&Shape::of(&serde_json::from_value(pod.clone()).unwrap()), priority)
    }

    /// Creates the pod as the webhook would.
    fn admit(&mut self, pod: Value) -> Value {
        let pod = if self.would_gate(&pod) { gated(pod) } else { pod };
        self.apply(pod)
    }

    fn lift(&mut self, pod: &Value) -> Value {
        self.apply(with(pod.clone(), "spec", "schedulingGates", Value::Null))
    }
}

#[test]
fn a_burst_is_gated_only_past_what_fits_and_the_front() {
    let mut world = with_front_of_two(json!({"capacity": 5}));
    let pods: Vec<Value> = (0..10).map(|at| world.admit(seat(&format!("p{at}")))).collect();
    assert_eq!(pods.iter().position(|pod| pod["spec"]["schedulingGates"].is_array()), Some(7));
    assert!(!world.would_gate(&with(seat("urgent"), "spec", "priority", 1.into())));
    world.state.dispatch.front_length = 0;
    assert!(!world.would_gate(&seat("any")));
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_the_watch_has_yet_to_show_is_gated_too() {
    let mut world = with_front_of_two(json!({"capacity": 1}));
    world.pool("roomy", json!({"capacity": 9}));
    world.run(seat("holder"), "a");
    let gatekeeper = world.state.gatekeeper();
    let let_through = |pool: &str| {
        let shape = Shape::of(&serde_json::from_value(pod("unseen", &[(pool, 1)])).unwrap());
        (0..100).filter(|_| !gatekeeper.gates(&shape, 0)).count()
    };
    assert_eq!(["seats", "seats", "roomy"].map(let_through), [32, 0, 100]);
    tokio::time::advance(std::time::Duration::from_secs(5)).await;
    assert_eq!(let_through("seats"), 32);
}

#[test]
fn a_line_that_one_namespace_cannot_move_gates_no_other() {
    let mut world = with_front_of_two(json!({"capacity": 5, "maxPerNamespace": 1}));
    world.run(seat("holder"), "a");
    world.wait(seat("first"));
    assert!(!world.would_gate(&seat("second")));
    world.wait(seat("second"));
    assert!(world.would_gate(&seat("third")));
    let other = with(seat("other"), "metadata", "namespace", "other".into());
    assert!(!world.would_gate(&other));
    world.apply(gated(seat("third")));
    world.apply(gated(other));
    assert_eq!(world.woken(), ["other"], "and if it was gated all the same, it is let through");
    let hungry = with(seat("hungry"), "spec", "overhead", json!({"cpu": 99}));
    world.apply(gated(with(hungry, "metadata", "namespace", "third".into())));
    assert_eq!(world.woken(), ["hungry"], "so that an autoscaler sees it");
}

#[test]
fn full_pools_share_one_front_unless_their_waiters_can_gain_by_being_seen() {
    let mut world = with_front_of_two(json!({"capacity": 1}));
    world.pool("rigs", json!({"capacity": 1}));
    world.pool("bold", json!({"capacity": 1, "preemption": "LowerPriority"}));
    world.pool("slots", json!({"capacity": 1, "scope": "Node"}));
    world.pool("roomy", json!({"capacity": 9}));
    for pool in ["seats", "rigs", "bold", "slots"] {
        world.run(pod(&format!("holder-of-{pool}"), &[(pool, 1)]), "a");
    }
    let is_gated = |world: &World, pool: &str| world.would_gate(&pod("new", &[(pool, 1)]));
    world.wait(seat("first"));
    assert!(!is_gated(&world, "rigs"));
    world.wait(seat("second"));
    assert_eq!(["rigs", "bold", "slots", "roomy"].map(|pool| is_gated(&world, pool)), [true, false, false, false]);
    let hungry = with(pod("hungry", &[("roomy", 1)]), "spec", "overhead", json!({"cpu": 99}));
    assert!(!world.would_gate(&hungry), "an autoscaler must see it");

    (0..2).for_each(|at| drop(world.admit(pod(&format!("rig{at}"), &[("rigs", 1)]))));
    assert!(world.woken().is_empty());
    world.end("holder-of-rigs");
    assert_eq!(world.woken(), ["rig0"], "it is let through at its turn");
}

#[test]
fn a_pod_with_anothers_gate_is_not_in_line_until_that_goes() {
    let mut world = with_front_of_two(json!({"capacity": 1}));
    let both = json!([{"name": "kueue.x-k8s.io/admission"}, {"name": "berth.dev/line"}]);
    let queued = world.apply(with(seat("queued"), "spec", "schedulingGates", both));
    assert!(world.woken().is_empty() && world.state.dispatch.get("queued").is_none());
    world.apply(gated(queued));
    assert_eq!(world.woken(), ["queued"]);
}

#[test]
fn in_a_full_pool_a_pod_that_has_a_node_stays_gated_until_its_turn() {
    let mut world = with_front_of_two(json!({"capacity": 1}));
    world.run(seat("holder"), "a");
    world.apply(gated(seat("modest")));
    world.apply(gated(with(seat("hungry"), "spec", "overhead", json!({"cpu": 99}))));
    assert_eq!(world.woken(), ["hungry"], "so that an autoscaler sees it");
    world.end("holder");
    assert_eq!(world.woken(), ["modest"]);
}

#[test]
fn pods_that_fit_no_node_leave_the_front_to_others() {
    let mut world = with_front_of_two(json!({"capacity": 1}));
    world.run(seat("holder"), "a");
    let hungry = |at| with(seat(&format!("p{at}")), "spec", "overhead", json!({"cpu": 99}));
    let pods: Vec<Value> = (0..4).map(|at| world.apply(gated(hungry(at)))).collect();
    assert_eq!(world.woken(), ["p0", "p1"]);
    let refused = json!([{"type": "PodScheduled", "reason": "Unschedulable", "message": "no free ports"}]);
    let lifted = world.lift(&pods[0]);
    world.apply(with(lifted, "status", "conditions", refused));
    assert_eq!(world.woken(), ["p2"]);
}

#[test]
fn a_gated_pod_preempts_once_the_scheduler_has_tried_it() {
    let mut world = with_front_of_two(json!({"capacity": 1, "preemption": "LowerPriority"}));
    world.run(seat("holder"), "a");
    let ranked = |name: &str, policy: &str| {
        gated(with(with(seat(name), "spec", "priority", 5.into()), "spec", "preemptionPolicy", policy.into()))
    };
    (0..3).for_each(|at| drop(world.apply(ranked(&format!("meek{at}"), "Never"))));
    let bold = world.apply(ranked("bold", "PreemptLowerPriority"));
    world.woken();
    assert_eq!(world.state.dispatch.get("bold").unwrap().gate, Gate::Closed);
    let victims = |world: &World| world.state.choose_victims(&Default::default()).preemptors.remove(0).victims.len();
    assert_eq!(victims(&world), 0, "the scheduler may have no node for it");
    let bold = world.lift(&bold);
    world.filter(&bold).unwrap_err();
    assert_eq!(victims(&world), 1);
}

/// The same pods are called in the same order, whether the tail is gated or every pod is at the front.
#[test]
fn the_gate_changes_nobodys_turn() {
    for seed in 0..40 {
        let served = [true, false].map(|gates| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut world = with_front_of_two(json!({"capacity": 3, "maxPerNamespace": 2}));
            world.pool("rigs", json!({"capacity": 1, "scope": "Node"}));
            let (mut waiting, mut running, mut served) = (Vec::new(), Vec::<String>::new(), Vec::new());
            for step in 0..120 {
                if step < 60 && random.u8(..4) > 0 {
                    let ask = [("seats", 1), ("seats", 1), ("seats", 2), ("rigs", 1)][random.usize(..4)];
                    let new = with(pod(&format!("p{step}"), &[ask]), "spec", "priority", random.u8(..2).into());
                    let new = with(new, "metadata", "namespace", ["a", "b"][random.usize(..2)].into());
                    let refused = json!([{"type": "PodScheduled", "message": "berth: full"}]);
                    waiting.push(world.apply(if gates {
                        gated(new)
                    } else {
                        with(new, "status", "conditions", refused)
                    }));
                } else if !running.is_empty() {
                    world.end(&running.swap_remove(random.usize(..running.len())));
                }
                world.woken();
                let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().to_owned();
                for called in
                    waiting.extract_if(.., |pod| world.state.dispatch.has_turn(&name(pod))).collect::<Vec<_>>()
                {
                    world.bind(&called, "a").unwrap();
                    running.push(name(&called));
                    served.push(name(&called));
                }
            }
            served
        });
        assert!(served[0].len() > 20 && served[0] == served[1], "seed {seed}: {served:?}");
    }
}
