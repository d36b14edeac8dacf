//! Pools whose licence server has other users too.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::dispatch::testing::{World, pod, with};
use crate::facts::outside::audit::Finding;
use crate::plan::VictimHints;

pub(super) fn world(outside: Value) -> World {
    let mut world = World::new(&["n"]);
    let outside = with(with(json!({"o": outside}), "o", "server", "eda".into()), "o", "feature", "solver".into());
    world.pool("seats", json!({"capacity": 10, "preemption": "LowerPriority", "outside": outside["o"]}));
    world.state.edit().retain_readings(|_| true);
    world
}

pub(super) fn ago(seconds: i64) -> Timestamp {
    Timestamp::now() - SignedDuration::from_secs(seconds)
}

impl World {
    pub(super) fn read_at(&mut self, taken_at: Timestamp, in_use: u32, hosts: Value) {
        let spec = json!({"issued": 10, "inUse": in_use, "takenAt": taken_at, "hosts": hosts});
        self.state
            .edit()
            .apply_reading(serde_json::from_value(json!({"metadata": {"name": "seats"}, "spec": spec})).unwrap());
    }

    pub(super) fn read(&mut self, in_use: u32, hosts: Value) {
        self.read_at(ago(0), in_use, hosts);
    }

    pub(super) fn free(&self) -> i64 {
        self.state.pools["seats"].usage.free("", &[])
    }

    /// A holder whose container has run for this long.
    pub(super) fn start(&mut self, pod: Value, seconds: i64) {
        let pod = self.run(pod, "n");
        let running = json!([{"state": {"running": {"startedAt": ago(seconds)}}}]);
        self.apply(with(pod, "status", "containerStatuses", running));
    }

    pub(super) fn audit(&self) -> Vec<(Finding, String, i64)> {
        let found = self.state.audit_seats(self.state.pools.values()).into_values().flatten();
        found.map(|each| (each.finding, each.name.to_string(), each.seats)).collect()
    }
}

pub(super) fn seat(name: &str) -> Value {
    pod(name, &[("seats", 1)])
}

#[test]
fn four_desks_and_four_pods_leave_two_of_ten_whatever_the_pods_have_done() {
    let mut world = world(json!({}));
    world.read(4, json!({"desk": 4}));
    ["a", "b", "c", "d"].into_iter().for_each(|name| world.start(seat(name), 90));
    assert_eq!(world.free(), 2);
    world.read(4, json!({"desk": 4}));
    assert_eq!((world.free(), world.audit().len()), (2, 4));
    world.read(8, json!({"desk": 4, "A.corp.test": 1, "b": 1, "c": 1, "d": 1}));
    assert_eq!((world.free(), world.audit().len()), (2, 0));
    ["a", "b", "c", "d"].into_iter().for_each(|name| world.end(name));
    assert_eq!(world.free(), 2);
    world.read(5, json!({"desk": 4, "b": 1}));
    assert_eq!((world.free(), world.audit()), (5, vec![(Finding::Lingering, "b".into(), 1)]));
}

#[test]
fn seats_beyond_an_ask_are_outside_and_are_found() {
    let mut world = world(json!({"keepFree": 2}));
    world.read(0, json!({}));
    world.start(with(seat("greedy"), "spec", "hostname", "Other".into()), 5);
    world.apply(with(pod("sneak", &[]), "spec", "nodeName", "n".into()));
    world.read(5, json!({"other": 3, "sneak": 1, "greedy": 1}));
    assert_eq!(world.free(), 10 - 2 - 4 - 1);
    assert_eq!(world.audit(), [(Finding::Unasked, "other".into(), 2), (Finding::Unasked, "sneak".into(), 1)]);
    assert!(world.filter(&pod("large", &[("seats", 9)])).unwrap_err().contains("fewer than 9"));
}

#[test]
fn a_pod_with_a_desktops_name_does_not_hide_its_seats() {
    let mut world = world(json!({}));
    world.read(2, json!({"ws-12": 2}));
    world.start(pod("ws-12", &[("seats", 2)]), 5);
    for (seats, free) in [(2, 6), (3, 6), (4, 6), (5, 5)] {
        world.read(seats, json!({"ws-12": seats}));
        assert_eq!(world.free(), free, "{seats}");
    }
}

#[test]
fn a_seat_that_a_namesake_took_after_the_last_reading_is_not_its_successors() {
    let mut world = world(json!({}));
    world.read(0, json!({}));
    world.start(with(seat("web-0"), "metadata", "uid", "first".into()), 5);
    world.state.edit().remove_pod(&"first".into(), crate::api::meta::Version(1_000));
    world.start(seat("web-0"), 0);
    world.end("first");
    world.read(1, json!({"web-0": 1}));
    assert_eq!(world.free(), 10 - 1 - 1);
}

#[test]
fn pods_of_one_host_do_not_hide_a_seat_that_came_between_them() {
    let mut world = world(json!({}));
    let on_the_node = |name| with(seat(name), "spec", "hostNetwork", true.into());
    world.read(0, json!({}));
    world.start(on_the_node("a"), 5);
    world.read(2, json!({"n": 2}));
    world.start(on_the_node("b"), 5);
    world.read(2, json!({"n": 2}));
    assert_eq!(world.free(), 10 - 1 - 2);
}

#[test]
fn a_reading_of_another_feature_is_no_reading() {
    for (source, free) in [("eda/solver", 10), ("eda/viewer", 0)] {
        let mut world = world(json!({}));
        let spec = json!({"source": source, "issued": 10, "inUse": 0, "takenAt": ago(0)});
        world
            .state
            .edit()
            .apply_reading(serde_json::from_value(json!({"metadata": {"name": "seats"}, "spec": spec})).unwrap());
        assert_eq!(world.free(), free);
    }
}

#[test]
fn with_totals_only_a_holder_counts_twice_until_its_checkout_time() {
    for (outside, free) in [(json!({}), 6), (json!({"checkoutSeconds": 60}), 7)] {
        let mut world = world(outside);
        world.read(0, Value::Null);
        world.start(seat("old"), 90);
        world.start(seat("young"), 30);
        world.read(2, Value::Null);
        assert_eq!((world.free(), world.audit()), (free, Vec::new()));
    }
}

#[test]
fn a_stale_or_missing_reading_is_kept_blocks_or_is_ignored() {
    for (policy, missing, stale) in [("", 0, 0), ("Keep", 0, 7), ("Block", 0, 0), ("Ignore", 10, 10)] {
        let mut world = world(if policy.is_empty() { json!({}) } else { json!({"whenStale": policy}) });
        assert_eq!(world.free(), missing, "{policy}");
        world.read_at(ago(301), 3, Value::Null);
        assert_eq!(world.free(), stale, "{policy}");
        assert_eq!(world.filter(&seat("a")).is_err_and(|why| why.contains("no fresh reading")), stale == 0);
        world.read(3, Value::Null);
        assert_eq!(world.free(), 7);
    }
}

#[test]
fn a_second_pool_for_one_feature_gives_nothing_until_the_first_has_gone() {
    let mut world = World::new(&["n"]);
    world.state.edit().retain_readings(|_| true);
    for (name, feature) in [("first", "Solver"), ("seats", "solver")] {
        world.pool(name, json!({"capacity": 10, "outside": {"server": "eda", "feature": feature}}));
    }
    world.read(0, json!({}));
    assert!(world.filter(&seat("a")).unwrap_err().contains("an older Pool"));
    world.state.edit().remove_pool(&"first".into());
    assert_eq!(world.free(), 10);
}

#[test]
fn nobody_is_evicted_because_outside_use_rose() {
    let mut world = world(json!({}));
    world.read(7, json!({"desk": 7}));
    ["a", "b", "c"].into_iter().for_each(|name| world.start(seat(name), 5));
    let urgent = world.wait(with(seat("urgent"), "spec", "priority", 9.into()));
    let victims = |world: &World, hints| {
        world.state.choose_victims(&hints).preemptors.iter().map(|each| each.victims.len()).sum::<usize>()
    };
    assert_eq!(victims(&world, VictimHints::default()), 1);
    let has_evicted = ["urgent".into()].into_iter().collect();
    assert_eq!(victims(&world, VictimHints { has_evicted, ..Default::default() }), 0);
    // A new leader has only the pod to go by.
    for (conditions, expected) in [(json!([{"type": "berth.dev/HasEvicted", "status": "True"}]), 0), (json!([]), 1)] {
        world.apply(with(urgent.clone(), "status", "conditions", conditions));
        assert_eq!(victims(&world, VictimHints::default()), expected);
    }
    world.read(8, json!({"desk": 8}));
    assert_eq!(victims(&world, VictimHints::default()), 0);
}

/// Whatever hosts the seats are on, those in use and those still owed to holders fit the server.
#[test]
fn what_is_free_is_never_more_than_the_server_has_left() {
    for seed in 0..200 {
        let (mut random, mut world) = (fastrand::Rng::with_seed(seed), world(json!({})));
        let (mut hosts, mut owed) = (json!({}), std::collections::BTreeSet::new());
        let in_use =
            |hosts: &Value| hosts.as_object().unwrap().values().map(|seats| seats.as_i64().unwrap()).sum::<i64>();
        world.read(0, hosts.clone());
        for _ in 0..40 {
            let name = format!("h{}", random.u8(..6));
            let (seats, holds) = (hosts[&name].as_i64().unwrap_or(0), world.state.pods.get(&name).is_some());
            match random.u8(..5) {
                0 if !holds && world.free() > 0 => {
                    world.start(seat(&name), 1);
                    owed.insert(name);
                }
                1 if owed.remove(&name) => hosts[&name] = (seats + 1).into(),
                2 if holds => {
                    world.end(&name);
                    owed.remove(&name);
                }
                3 if !holds => hosts[&name] = (seats + 1).into(),
                4 if !holds => hosts[&name] = 0.into(),
                _ => {}
            }
            world.read(in_use(&hosts) as u32, hosts.clone());
            assert_eq!(world.free(), 10 - in_use(&hosts) - owed.len() as i64, "seed {seed}: {hosts} {owed:?}");
        }
    }
}
