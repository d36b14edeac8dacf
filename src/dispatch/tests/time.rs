//! Backfill, bookings, extensions and expected starts.

use serde_json::{Value, json};

use super::site::{Site, ask, gang, in_seconds, noted};
use crate::api::hold::StartCause;
use crate::dispatch::testing::with;
use crate::model::shape::Shape;
use crate::plan::bookings::book;
use crate::plan::{Outlook, expiry_of};

const HOUR: i64 = 3_600;

fn bookable(capacity: u32) -> Site {
    Site::new(json!({"capacity": capacity, "maxBookingDays": 7}))
}

/// With no limit if `hours` is 0.
fn limited(name: &str, count: u32, hours: i64) -> Value {
    if hours > 0 { noted(ask(name, count), "hold-seconds", hours * HOUR) } else { ask(name, count) }
}

/// The naive rule: the large ask can start when the last of the holders that it needs has ended.
#[test]
fn kept_units_go_to_exactly_those_who_end_in_time_or_are_not_needed_then() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut site = Site::new(if seed % 2 == 0 { json!({"capacity": 6}) } else { json!({"tokens": 6}) });
        let mut ends = Vec::from_iter((0..random.usize(2..6)).map(|_| random.i64(..=8).rem_euclid(8)));
        site.add(ends.iter().enumerate().map(|(at, hours)| limited(&format!("h{at}"), 1, *hours))).serve();
        let (mut free, wanted) = (6 - ends.len(), random.usize(7 - ends.len()..=6));
        let endless = ends.iter().filter(|hours| **hours == 0).count();
        ends.retain(|hours| *hours > 0);
        ends.sort_unstable();
        let start = ends.get(wanted - free - 1);
        let mut spare = start.map_or(0, |start| free + ends.iter().filter(|end| *end <= start).count() - wanted);
        // If it needs a holder with no limit to end, that may happen at any moment.
        let start = start.or_else(|| ends.get((wanted - free).checked_sub(endless + 1)?));
        site.add([limited("large", wanted as u32, 0)]);
        let mut expected = Vec::new();
        for name in (0..5).map(|number| format!("w{number}")) {
            let hours = random.i64(0..8);
            site.add([limited(&name, 1, hours)]);
            let ends_in_time = hours > 0 && start.is_some_and(|start| hours < *start);
            if free > 0 && (ends_in_time || spare > 0) {
                (free, spare) = (free - 1, spare - usize::from(!ends_in_time));
                expected.push(name);
            }
        }
        assert_eq!(site.serve(), expected, "seed {seed}");
    }
}

#[test]
fn a_long_grace_period_counts() {
    let mut site = bookable(2);
    site.add([limited("holder", 1, 3)]).serve();
    site.add([
        limited("large", 2, 0),
        with(limited("slow", 1, 1), "spec", "terminationGracePeriodSeconds", 10_800.into()),
    ]);
    assert_eq!(site.add([limited("quick", 1, 1)]).serve(), ["quick"]);
}

#[test]
fn each_start_says_why_it_came_when_it_did() {
    let cause_of = |site: &mut Site, pod: Value| {
        let pod = serde_json::from_value::<crate::model::pod::Pod>(pod).unwrap();
        site.world.woken();
        site.world.state.reserve_for_pod(&pod.to_ref(), &Shape::of(&pod), Some("a"), site.world.now).unwrap().cause
    };
    let mut site = bookable(1);
    assert_eq!(cause_of(&mut site, ask("newcomer", 1)), StartCause::AtOnce);

    let mut site = bookable(3);
    site.add([limited("holder", 2, 3)]).serve();
    site.add([limited("large", 3, 0), limited("quick", 1, 1)]);
    assert_eq!(cause_of(&mut site, limited("quick", 1, 1)), StartCause::Backfill);

    let mut site = bookable(1);
    site.flood("h", 1).serve();
    site.add([ask("next", 1)]).end_one_of("h");
    assert_eq!(cause_of(&mut site, ask("next", 1)), StartCause::InTurn);
}

#[test]
fn a_clash_names_the_first_free_time() {
    for spec in [json!({"capacity": 2, "maxBookingDays": 7}), json!({"tokens": 2, "maxBookingDays": 7})] {
        let mut site = Site::new(spec.clone());
        site.add([limited("holder", 1, 5)]).serve();
        let unit = if spec["tokens"].is_null() { "1" } else { "tokens" };
        assert_eq!(site.book("t-one", 1, 2 * HOUR, 2 * HOUR).unwrap(), [unit]);
        assert_eq!(site.book("t-next", 1, 4 * HOUR, 2 * HOUR).unwrap(), [unit]);
        assert_eq!(site.book("t-clash", 1, 3 * HOUR, HOUR).unwrap_err().first_free_at, Some(in_seconds(5 * HOUR)));
        assert_eq!(site.book("t-pair", 2, HOUR, HOUR).unwrap_err().first_free_at, Some(in_seconds(6 * HOUR)));
        assert_eq!(site.book("t-far", 1, 8 * 24 * HOUR, HOUR).unwrap_err().reason, "TooFarAhead");
        assert!(site.world.filter(&limited("endless", 1, 0)).is_err());
        assert!(site.world.filter(&limited("brief", 1, 1)).is_ok());
        site.world.pool("seats", with(json!({"s": spec}), "s", "maxPerNamespace", 1.into())["s"].take());
        assert_eq!(site.book("t-greedy", 1, 5 * HOUR, HOUR).unwrap_err().reason, "NamespaceLimit");
    }
}

#[test]
fn a_booking_of_a_licence_is_kept_from_the_clusters_pods_whatever_the_desks_use_now() {
    let mut site = Site::new(json!({"capacity": 2, "maxBookingDays": 7, "outside": {"server": "s", "feature": "f"}}));
    let read = |site: &mut Site, in_use: u32| {
        let spec = json!({"issued": 2, "inUse": in_use, "takenAt": in_seconds(0)});
        let reading = json!({"metadata": {"name": "seats", "uid": "r", "generation": in_use}, "spec": spec});
        site.world.state.edit().apply_reading(serde_json::from_value(reading).unwrap());
    };
    read(&mut site, 2);
    site.book("t-both", 2, 2 * HOUR, HOUR).unwrap();
    read(&mut site, 0);
    assert_eq!(site.add([limited("long", 1, 3), limited("brief", 1, 1)]).serve(), ["brief"]);
}

#[test]
fn a_booking_gets_the_units_that_it_named_though_a_lower_one_has_come_free() {
    let mut site = bookable(2);
    site.add([limited("holder", 1, 5)]).serve();
    assert_eq!(site.book("t-booking", 1, HOUR, HOUR).unwrap(), ["1"]);
    site.end("holder").world.woken_after(HOUR as u64);
    let claim = site.world.state.claims.all().next().unwrap().metadata.to_ref();
    site.world.state.edit().begin_booking(&claim);
    let reservation = site.world.state.reserve_for_claim(&claim, site.world.now).unwrap();
    assert_eq!((&reservation.devices["seats"][..], reservation.cause), (&["1".into()][..], StartCause::Booking));
}

/// The naive calendar has an entry for each unit and hour.
#[test]
fn no_holder_or_other_booking_has_a_unit_while_it_is_booked() {
    for seed in 0..100 {
        let (mut random, mut site, mut calendar) =
            (fastrand::Rng::with_seed(seed), bookable(3), std::collections::BTreeSet::new());
        site.world.served_at = Some(in_seconds(0));
        for name in (0..12).map(|number| format!("r{number}")) {
            let (count, from, hours) = (random.u32(1..3), random.i64(0..8), random.i64(1..4));
            // A holder starts a moment late, and so reaches into a further hour as far as a booking can tell.
            let clear = from..from + hours + i64::from(from == 0);
            let is_clear = |unit: &&&str| clear.clone().all(|hour| !calendar.contains(&(unit.to_string(), hour)));
            let fits = ["0", "1", "2"].iter().filter(is_clear).count();
            let units = match from {
                0 => {
                    let pod = site.world.apply(limited(&name, count, hours));
                    site.world.bind(&pod, "a").ok()
                }
                _ => site.book(&name, count, from * HOUR, hours * HOUR).ok(),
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
fn scattered_bookings_cannot_idle_a_pool_and_ordinary_ones_are_taken() {
    let certain = |count, every: i64, seconds| {
        let mut site = Site::new(json!({"capacity": 4, "maxBookingDays": 99, "maxHoldSeconds": 8 * HOUR}));
        let starts = (1..=90).map(|number| number * every);
        Vec::from_iter(starts.filter(|start| site.book(&format!("t{start}"), count, *start, seconds).is_ok()))
    };
    let scattered = certain(4, 8 * HOUR - 60, 1);
    let with_room = scattered.windows(2).filter(|pair| pair[1] - pair[0] > 15 * HOUR).count();
    assert!(scattered.len() < 50 && with_room > 40, "{} are certain, {with_room} with room before", scattered.len());
    for (count, every, seconds) in [(4, 24 * HOUR, HOUR), (1, 6 * HOUR, HOUR), (4, HOUR, HOUR)] {
        assert_eq!(certain(count, every, seconds).len(), 90, "{count} units every {every} s");
    }
}

#[test]
fn a_booking_that_keeps_others_off_counts_as_its_teams_use() {
    let mut site =
        Site::new(json!({"capacity": 2, "order": "FairShare", "maxBookingDays": 7, "maxHoldSeconds": 8 * HOUR}));
    site.book("a-booking", 2, HOUR, 1).unwrap();
    assert_eq!(site.add([ask("a-older", 1), ask("b-younger", 1)]).line(), ["b-younger", "a-older"]);
}

#[test]
fn a_booking_stays_certain_when_the_holder_before_it_lets_go_a_moment_late() {
    let mut site = bookable(1);
    site.book("t-booking", 1, HOUR, HOUR).unwrap();
    let free_at = Some(in_seconds(HOUR + 60));
    let spec = crate::api::hold::HoldSpec { pool: "seats".into(), device: "0".into(), free_at, ..Default::default() };
    let hold = json!({"metadata": {"name": "seats.0", "uid": "h", "resourceVersion": "9"}, "spec": spec});
    site.world.state.edit().apply_hold(serde_json::from_value(hold).unwrap(), site.world.now);
    let (state, now) = (&site.world.state, in_seconds(0));
    assert_eq!(
        book(&Outlook::unplanned(state, now), state.claims.all().next().unwrap(), in_seconds(HOUR)).unwrap(),
        ["0"]
    );
}

#[test]
fn bookings_that_never_overlap_count_once_against_a_namespaces_limit() {
    let mut site = Site::new(json!({"capacity": 3, "maxBookingDays": 7, "maxPerNamespace": 2}));
    site.book("t-monday", 1, 24 * HOUR, HOUR).unwrap();
    site.book("t-tuesday", 1, 48 * HOUR, HOUR).unwrap();
    assert_eq!(site.flood("t", 2).serve().len(), 1);
}

#[test]
fn an_extension_ends_where_a_booking_or_a_large_asks_span_begins() {
    let extended = |site: &mut Site, hours: i64| {
        let loan = site.world.state.claims.get(&"t".into(), &"t-loan".into()).unwrap().clone();
        let loan = site.claim("t-loan", json!({}), json!({"holdSeconds": hours * HOUR}), json!(loan.status));
        let state = &site.world.state;
        (expiry_of(state, &state.dispatch.line, &loan, in_seconds(0)).unwrap().as_second() - in_seconds(0).as_second())
            / HOUR
    };
    let mut site = bookable(1);
    site.lend("t-loan", &["0"], HOUR);
    site.book("t-booking", 1, 3 * HOUR, HOUR).unwrap();
    site.add([limited("impossible", 2, 0), limited("single", 1, 1)]);
    assert_eq!([extended(&mut site, 2), extended(&mut site, 9)], [2, 3]);

    let mut site = bookable(2);
    site.lend("t-loan", &["0"], HOUR);
    site.add([limited("holder", 1, 4)]).serve();
    assert_eq!(extended(site.add(gang("g", 2)), 9), 4);
}

fn latest_starts(site: &Site, names: &[&str]) -> Vec<Option<i64>> {
    let (state, now) = (&site.world.state, in_seconds(0));
    let starts = state.forecast(&"seats".into(), 99, now).starts;
    let latest = |name: &&str| {
        starts.get(&state.dispatch.get(name)?.request).map(|start| start.latest.as_second() - now.as_second())
    };
    names.iter().map(latest).collect()
}

#[test]
fn with_limits_alone_a_start_has_only_a_latest_time_and_with_neither_none() {
    let mut site = bookable(2);
    site.add([limited("limited", 1, 2), limited("endless", 1, 0)]).serve();
    site.add([limited("w1", 1, 1), limited("w2", 1, 0), limited("w3", 1, 0)]);
    assert_eq!(latest_starts(&site, &["w1", "w2", "w3"]), [Some(2 * HOUR), Some(3 * HOUR + 2), None]);
}

#[test]
fn an_expected_start_allows_for_bookings_gangs_and_backfill() {
    let mut site = bookable(2);
    site.add([limited("holder", 1, 1)]).serve();
    site.book("t-booking", 2, 2 * HOUR, HOUR).unwrap();
    site.add(gang("g", 2)).add([noted(ask("quick", 1), "hold-seconds", 60)]);
    assert_eq!(latest_starts(&site, &["g-0", "g-1", "quick"]), [Some(3 * HOUR), Some(3 * HOUR), Some(0)]);
}

#[test]
fn a_unit_that_is_long_overdue_gives_no_expected_start() {
    let mut site = bookable(1);
    site.add([limited("holder", 1, 1)]).serve();
    site.add([ask("next", 1)]).after(HOUR as u64 + 30);
    assert_eq!(latest_starts(&site, &["next"]), [Some(1)]);
    site.after(60);
    assert_eq!(latest_starts(&site, &["next"]), [None]);
}

#[test]
fn far_down_the_line_the_range_still_allows_for_an_error_in_the_recent_lengths() {
    let mut site = Site::new(json!({"capacity": 10}));
    let status = json!({"recentHoldSeconds": [225, 275, 325, 375, 425, 475, 525, 575]});
    let pool = json!({"metadata": {"name": "seats", "uid": "seats"}, "spec": {"capacity": 10}, "status": status});
    site.world.state.edit().apply_pool(serde_json::from_value(pool).unwrap());
    site.add((0..410).map(|number| ask(&format!("p{number:03}"), 1))).serve();
    let now = in_seconds(0);
    let start = site.world.state.forecast(&"seats".into(), 500, now).starts["p409"];
    let [earliest, likely, latest] =
        [start.earliest, start.likely, start.latest].map(|time| (time.as_second() - now.as_second()) as f64);
    assert!((likely / (40.0 * 400.0) - 1.0).abs() < 0.04, "{start:?}");
    assert!((0.9..0.96).contains(&(earliest / likely)) && (1.04..1.1).contains(&(latest / likely)), "{start:?}");
}
