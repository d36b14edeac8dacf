//! Feeds the facts as the watches do, and keeps only the deadlines of the pods that the tracker names.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};
use tokio::time::Instant;

use super::verdict::pending_evictions;
use super::*;
use crate::Name;
use crate::api::meta::{ObjectRef, Version};

#[derive(Default)]
struct World {
    facts: Facts,
    tracker: Tracker,
    version: u64,
    /// By pod, in seconds since the epoch.
    deadlines: BTreeMap<Name, i64>,
}

fn reference(name: &str) -> ObjectRef {
    ObjectRef { namespace: "ns".into(), name: name.into(), uid: name.into() }
}

impl World {
    fn with_pool() -> Self {
        let mut world = Self::default();
        world.pool(json!([]), json!([]));
        world
    }

    fn object<T: DeserializeOwned>(&mut self, name: &str, mut object: Value) -> T {
        self.version += 1;
        let identity = json!({"namespace": "ns", "name": name, "uid": name, "resourceVersion": Version(self.version)});
        for (key, value) in identity.as_object().unwrap() {
            object["metadata"][key] = value.clone();
        }
        from_value(object).unwrap()
    }

    fn pool(&mut self, taints: Value, seen: Value) {
        let pool =
            self.object("rigs", json!({"spec": {"capacity": 9_999, "taints": taints}, "status": {"taints": seen}}));
        self.facts.apply_pool(pool);
    }

    fn taint(&mut self, name: &str, node: &str, device: &str, second: i64) {
        let taint = json!({"key": "broken", "effect": "NoExecute", "nodeName": node, "device": device});
        let metadata = json!({"creationTimestamp": Timestamp::from_second(second).unwrap()});
        let taint = self.object(name, json!({"metadata": metadata, "spec": {"pool": "rigs", "taint": taint}}));
        self.facts.apply_pool_taint(taint);
    }

    fn pod(&mut self, name: &str, node: &str, tolerations: Value) {
        let containers =
            json!([{"resources": {"limits": {"berth.dev/rigs": "1"}, "requests": {"berth.dev/rigs": "1"}}}]);
        let pod = self
            .object(name, json!({"spec": {"nodeName": node, "containers": containers, "tolerations": tolerations}}));
        self.facts.apply_pod(&pod);
    }

    fn hold(&mut self, device: &str, node: &str, kind: &str, holder: &str, pods: &[&str]) {
        let pods: Vec<ObjectRef> = pods.iter().copied().map(reference).collect();
        let spec = json!({
            "pool": "rigs", "scope": "Cluster", "device": device, "nodeName": node,
            "holderKind": kind, "holder": reference(holder), "pods": pods,
        });
        // A Hold never moves: one for another node is made anew.
        if self.facts.holds.get(device).is_some_and(|old| old.spec.node_name != node) {
            self.facts.remove_hold(&device.into(), Version(self.version), Instant::now());
        }
        let hold = self.object(device, json!({"spec": spec}));
        self.facts.apply_hold(hold, Instant::now());
    }

    fn claim(&mut self, device: &str, pod: &str, tolerations: Value) {
        let status = json!({"devices": [device], "pods": [reference(pod)]});
        let claim =
            self.object("bench", json!({"spec": {"pool": "rigs", "tolerations": tolerations}, "status": status}));
        self.facts.apply_claim(claim, Instant::now());
    }

    /// Returns the number of pods looked at.
    fn settle(&mut self) -> usize {
        let changes = self.facts.take_changes();
        let touched: Vec<_> = changes.iter().flat_map(|change| self.tracker.touched_by(change, &self.facts)).collect();
        for pod in &touched {
            match self.facts.pods.get(&pod.uid).and_then(|pod| eviction_of(&self.facts, pod)) {
                Some(eviction) => self.deadlines.insert(pod.name.clone(), eviction.due.as_second()),
                None => self.deadlines.remove(&pod.name),
            };
        }
        touched.len()
    }

    fn due(&mut self, pod: &str) -> Option<i64> {
        self.settle();
        self.deadlines.get(pod).copied()
    }
}

#[test]
fn tolerations_come_from_whichever_asked_for_the_unit() {
    let blanket = json!([{"operator": "Exists", "tolerationSeconds": 5}]);
    let keyed = json!([{"key": "broken", "operator": "Exists", "tolerationSeconds": 7}]);
    let mut world = World::with_pool();
    world.taint("t", "", "", 100);
    for (pod, tolerations) in [("blanket", &blanket), ("keyed", &keyed), ("claimant", &keyed)] {
        world.pod(pod, "n", tolerations.clone());
    }
    world.hold("0", "n", "Node", "n", &["blanket", "keyed"]);
    world.hold("1", "", "Claim", "bench", &[]);
    world.claim("1", "claimant", blanket);
    assert_eq!(["blanket", "keyed", "claimant"].map(|pod| world.due(pod)), [Some(100), Some(107), Some(105)]);
}

#[test]
fn only_a_bound_pods_real_units_count() {
    let mut world = World::with_pool();
    world.taint("t", "", "", 100);
    world.pod("unbound", "", json!([]));
    world.hold("0", "n", "Pod", "unbound", &[]);
    world.pod("moved", "m", json!([]));
    world.hold("1", "n", "Pod", "moved", &[]);
    world.pod("claimant", "n", json!([]));
    world.hold("2", "", "Claim", "bench", &[]);
    world.claim("3", "claimant", json!([]));
    assert_eq!(["unbound", "moved", "claimant"].map(|pod| world.due(pod)), [None; 3]);
    world.pod("unbound", "n", json!([]));
    assert_eq!(world.due("unbound"), Some(100));
}

#[test]
fn a_taint_in_the_spec_waits_until_its_time_is_stored() {
    let mut world = World::with_pool();
    world.pod("a", "n", json!([]));
    world.hold("0", "n", "Pod", "a", &[]);
    let taints = json!([{"key": "k", "effect": "NoExecute"}]);
    world.pool(taints.clone(), json!([]));
    assert_eq!(world.due("a"), None);
    world.pool(taints, json!([{"key": "k", "effect": "NoExecute", "firstSeen": "1970-01-01T00:01:00Z"}]));
    assert_eq!(world.due("a"), Some(60));
}

#[test]
fn a_taint_costs_what_it_covers() {
    let mut world = World::with_pool();
    for number in 0..1_000 {
        let (pod, node) = (format!("pod-{number}"), format!("node-{}", number / 4));
        world.pod(&pod, &node, json!([]));
        world.hold(&number.to_string(), &node, "Pod", &pod, &[]);
    }
    world.settle();
    for (node, device, touched) in [("", "", 1_000), ("", "7", 1), ("node-3", "", 4), ("node-3", "7", 0)] {
        world.taint(&format!("{node}.{device}"), node, device, 1);
        assert_eq!(world.settle(), touched, "{node} {device}");
    }
}

#[test]
fn any_run_of_changes_gives_the_deadlines_of_a_full_recount() {
    let mut steps_with_deadlines = 0;
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::with_pool();
        for step in 0..200 {
            let mut pick = |options: &[&'static str]| options[random.usize(..options.len())];
            let (pod, other, taint) = (pick(&["a", "b", "c"]), pick(&["a", "b", "c"]), pick(&["s", "t"]));
            let (node, device, narrow) = (pick(&["", "m", "n", "n"]), pick(&["0", "1", "2"]), pick(&["", "0", "1"]));
            match random.u8(..12) {
                0 | 1 => world.pod(pod, node, json!([])),
                2 => world.facts.remove_pod(&pod.into(), Version(world.version)),
                3 => world.hold(device, node, "Pod", pod, &[]),
                4 => world.hold(device, node, "Node", node, &[pod, other][..1 + usize::from(pod != other)]),
                5 => world.hold(device, "", "Claim", "bench", &[]),
                6 => world.claim(device, pod, json!([])),
                7 | 8 => world.taint(taint, node, narrow, random.i64(0..100)),
                9 => world.facts.remove_pool_taint(taint),
                10 if random.u8(..4) == 0 => world.facts.remove_pool(&"rigs".into()),
                _ => world.pool(json!([]), json!([])),
            }
            world.settle();
            let recount = pending_evictions(&world.facts).into_iter();
            let recount: BTreeMap<_, _> = recount.map(|each| (each.pod.name.clone(), each.due.as_second())).collect();
            assert_eq!(world.deadlines, recount, "seed {seed}, step {step}");
            steps_with_deadlines += usize::from(!recount.is_empty());
        }
        ["a", "b", "c"].into_iter().for_each(|pod| world.facts.remove_pod(&pod.into(), Version(world.version)));
        world.facts.remove_pool(&"rigs".into());
        world.settle();
        assert!(world.tracker.is_empty(), "seed {seed} leaks");
    }
    assert!(steps_with_deadlines > 500, "{steps_with_deadlines}");
}

#[test]
fn no_schedule_takes_the_device_from_a_holder_that_has_no_node_yet() {
    let mut world = World::with_pool();
    let assigned = |world: &mut World, name: &str, node: &str, tolerations: Value| {
        let annotations = json!({"berth.dev/units": "rigs=1", "berth.dev/assigned-at": "1970-01-01T00:00:50Z"});
        let spec = json!({"nodeName": node, "tolerations": tolerations});
        let pod = world.object(name, json!({"metadata": {"annotations": annotations}, "spec": spec}));
        world.facts.apply_pod(&pod);
    };
    let pods = [("early", "", json!([])), ("tolerant", "", json!([{"key": "worn"}])), ("running", "n", json!([]))];
    for (device, (pod, node, tolerations)) in pods.into_iter().enumerate() {
        assigned(&mut world, pod, node, tolerations);
        world.hold(&device.to_string(), "", "Pod", pod, &[]);
    }
    world.settle();
    let seen = json!({"key": "worn", "effect": "NoSchedule", "firstSeen": "1970-01-01T00:01:40Z"});
    world.pool(json!([{"key": "worn", "effect": "NoSchedule"}]), json!([seen]));
    assert_eq!(["early", "tolerant", "running"].map(|pod| world.due(pod)), [Some(100), None, None]);
    assigned(&mut world, "early", "n", json!([]));
    assert_eq!(world.due("early"), None);
}
