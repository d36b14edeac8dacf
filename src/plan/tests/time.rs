//! Backfill, bookings, extensions and expected starts.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::plan::bookings::Doubt;
use crate::plan::forecast::Request;
use crate::plan::testing::{World, gated, pod, with};

fn after(minutes: i64) -> Timestamp {
    static START: std::sync::LazyLock<Timestamp> =
        std::sync::LazyLock::new(|| Timestamp::now().round(jiff::Unit::Second).unwrap());
    *START + SignedDuration::from_mins(minutes)
}

fn world(capacity: u32) -> World {
    let mut world = World::new(&["a"]);
    world.pool("seats", json!({"capacity": capacity, "maxBookingDays": 7}));
    world.served_at = Some(after(0));
    world
}

/// With no limit if `hours` is 0. Whole hours leave the time that a test takes out of account.
fn limited(name: &str, count: u32, hours: i64) -> Value {
    let annotations =
        if hours > 0 { json!({"berth.dev/hold-seconds": (hours * 3_600).to_string()}) } else { json!({}) };
    with(
        with(pod(name, &[("seats", count)]), "metadata", "annotations", annotations),
        "spec",
        "terminationGracePeriodSeconds",
        0.into(),
    )
}

impl World {
    fn claim_with(&mut self, name: &str, spec: Value, status: Value) {
        let version = 1_000_000
            + self.state.claims.all().map(|claim| claim.metadata.resource_version.0 % 1_000_000).max().unwrap_or(0)
            + 1;
        let metadata = json!({"namespace": "team", "name": name, "uid": name, "resourceVersion": version.to_string()});
        let spec =
            with(with(json!({"s": spec}), "s", "pool", "seats".into()), "s", "allocationMode", "Immediate".into())["s"]
                .take();
        let claim = serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap();
        self.state.edit().apply_claim(claim, self.now);
    }

    fn claim_named(&self, name: &str) -> &crate::api::Claim {
        self.state.claims.get(&"team".into(), &name.into()).unwrap()
    }

    /// As the allocator would, for whole hours. Returns the units.
    fn book_hours(&mut self, name: &str, count: u32, from: i64, hours: i64) -> Result<Vec<crate::Name>, Doubt> {
        let spec = json!({"count": count, "notBefore": after(from * 60), "holdSeconds": hours * 3_600});
        self.claim_with(name, spec.clone(), json!({}));
        let units = self.state.book_units(self.claim_named(name), after(from * 60), after(0))?;
        self.claim_with(name, spec, json!({"bookedDevices": units}));
        Ok(units)
    }
}

/// The naive rule: the large ask can start when the last of the holders that it needs has ended.
#[test]
fn collected_units_go_to_exactly_those_who_end_in_time() {
    for seed in 0..200 {
        let (mut random, mut world, mut pods) = (fastrand::Rng::with_seed(seed), world(6), BTreeMap::new());
        let mut ends = Vec::from_iter((0..random.usize(2..6)).map(|_| random.i64(..=8).rem_euclid(8)));
        ends.iter().enumerate().for_each(|(at, hours)| drop(world.run(limited(&format!("h{at}"), 1, *hours), "a")));
        let (mut free, wanted) = (6 - ends.len() as u32, random.u32(7 - ends.len() as u32..=6));
        ends.retain(|hours| *hours > 0);
        ends.sort_unstable();
        let start = ends.get((wanted - free - 1) as usize);
        world.apply(gated(limited("large", wanted, 0)));
        let mut expected = Vec::new();
        for name in (0..5).map(|number| format!("w{number}")) {
            let hours = random.i64(0..8);
            pods.insert(name.clone(), world.apply(gated(limited(&name, 1, hours))));
            if free > 0 && hours > 0 && start.is_some_and(|start| hours < *start) {
                expected.push(name);
                free -= 1;
            }
        }
        assert_eq!(world.serve_called(&pods), expected, "seed {seed}");
    }
}

#[test]
fn a_long_grace_period_counts() {
    let mut world = world(2);
    world.run(limited("holder", 1, 3), "a");
    world.wait(limited("large", 2, 0));
    world.woken();
    world.wait(with(limited("slow", 1, 1), "spec", "terminationGracePeriodSeconds", 10_800.into()));
    let quick = world.apply(limited("quick", 1, 1));
    assert!(world.filter(&quick).is_ok());
}

#[test]
fn a_clash_names_the_first_free_time() {
    let mut world = world(2);
    world.run(limited("holder", 1, 5), "a");
    assert_eq!(world.book_hours("one", 1, 2, 2).unwrap(), ["1"]);
    assert_eq!(world.book_hours("next", 1, 4, 2).unwrap(), ["1"]);
    assert_eq!(world.book_hours("clash", 1, 3, 1).unwrap_err().first_free_at, Some(after(5 * 60)));
    assert_eq!(world.book_hours("pair", 2, 1, 1).unwrap_err().first_free_at, Some(after(6 * 60)));
    assert_eq!(world.book_hours("far", 1, 8 * 24, 1).unwrap_err().reason, "TooFarAhead");
    assert!(world.filter(&limited("endless", 1, 0)).is_err());
    world.pool("seats", json!({"capacity": 9, "maxBookingDays": 7, "maxPerNamespace": 2}));
    assert_eq!(world.book_hours("greedy", 1, 3, 1).unwrap_err().reason, "NamespaceLimit");
}

/// The naive calendar has an entry for each unit and hour.
#[test]
fn no_holder_or_other_booking_has_a_unit_while_it_is_booked() {
    for seed in 0..100 {
        let (mut random, mut world, mut calendar) =
            (fastrand::Rng::with_seed(seed), world(3), std::collections::BTreeSet::new());
        for name in (0..12).map(|number| format!("r{number}")) {
            let (count, from, hours) = (random.u32(1..3), random.i64(0..8), random.i64(1..4));
            // A holder starts a moment late, and so reaches into a further hour as far as a booking can tell.
            let clear = from..from + hours + i64::from(from == 0);
            let fits = ["0", "1", "2"]
                .iter()
                .filter(|unit| clear.clone().all(|hour| !calendar.contains(&(unit.to_string(), hour))))
                .count();
            let units = match from {
                0 => {
                    let pod = world.apply(limited(&name, count, hours));
                    world.bind(&pod, "a").ok()
                }
                _ => world.book_hours(&name, count, from, hours).ok(),
            };
            assert_eq!(units.is_some(), fits >= count as usize, "seed {seed}, {name}");
            for unit in units.into_iter().flatten() {
                assert!(
                    (from..from + hours).all(|hour| calendar.insert((unit.to_string(), hour))),
                    "seed {seed}, {name}"
                );
            }
        }
    }
}

#[test]
fn a_booking_stays_certain_when_the_holder_before_it_lets_go_a_moment_late() {
    let mut world = world(1);
    world.book_hours("booking", 1, 1, 1).unwrap();
    let spec = json!(crate::api::hold::HoldSpec {
        pool: "seats".into(),
        device: "0".into(),
        free_at: Some(after(61)),
        ..Default::default()
    });
    let hold = json!({"metadata": {"name": "seats.0", "uid": "h", "resourceVersion": "9"}, "spec": spec});
    world.state.edit().apply_hold(serde_json::from_value(hold).unwrap(), world.now);
    assert_eq!(world.state.book_units(world.claim_named("booking"), after(60), after(0)).unwrap(), ["0"]);
}

#[test]
fn bookings_that_never_overlap_count_once_against_a_namespaces_limit() {
    let mut world = world(3);
    world.pool("seats", json!({"capacity": 3, "maxBookingDays": 7, "maxPerNamespace": 2}));
    ["monday", "tuesday"]
        .into_iter()
        .zip([24, 48])
        .for_each(|(name, from)| drop(world.book_hours(name, 1, from, 1).unwrap()));
    world.run(limited("endless", 1, 0), "a");
    world.wait(limited("second", 1, 0));
}

#[test]
fn an_extension_ends_where_a_booking_begins() {
    let mut world = world(1);
    let allocated = json!([{"type": "Allocated", "status": "True", "lastTransitionTime": after(0), "reason": "Allocated", "message": ""}]);
    world.book_hours("booking", 1, 3, 1).unwrap();
    world.apply(gated(limited("impossible", 2, 0)));
    for (hours, granted) in [(2, 2), (9, 3)] {
        let status = json!({"devices": ["0"], "expiresAt": after(60), "conditions": allocated});
        world.claim_with("loan", json!({"holdSeconds": hours * 3_600}), status);
        assert_eq!(world.state.expiry_of(world.claim_named("loan")), Some(after(granted * 60)));
    }
}

#[test]
fn with_limits_alone_a_start_has_only_a_latest_time_and_with_neither_none() {
    let mut world = world(2);
    world.run(limited("limited", 1, 2), "a");
    world.run(limited("endless", 1, 0), "a");
    let requests = [Some(3_600), None, None].map(|seconds| Request { count: 1, selection: None, seconds });
    let starts = world.state.forecast(&world.state.pools["seats"], &requests, after(0));
    let ranges = Vec::from_iter(starts.iter().map(|start| start.map(|start| (start.earliest, start.latest))));
    assert_eq!(ranges, [Some((after(0), after(120))), Some((after(0), after(180))), None]);
}
