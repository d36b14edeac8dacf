//! Pools that go by their namespaces' shares, and requests that stand in several lines.

use serde_json::{Value, json};

use super::site::{Site, ask, gang, in_seconds, namespaces, ranked};
use crate::dispatch::testing::{pod, with};

fn fair(capacity: usize, shares: Value) -> Site {
    Site::new(json!({"capacity": capacity, "order": "FairShare", "shares": shares}))
}

#[test]
fn behind_a_flood_a_small_team_gets_the_next_seats() {
    let mut site = fair(40, json!([]));
    assert_eq!(site.flood("l", 200).serve().len(), 40);
    assert!(site.flood("s", 2).line()[..2].iter().all(|name| name.starts_with('s')));
    let next = (0..3).flat_map(|_| site.end_one_of("l").serve());
    assert_eq!(namespaces(&Vec::from_iter(next)), "ssl");
}

#[test]
fn the_front_stays_short_among_a_hundred_namespaces() {
    let mut site = fair(3, json!([]));
    for number in 0..2_000 {
        let namespace = format!("n{}", number / 20);
        site.add([with(ask(&format!("n{number}"), 1), "metadata", "namespace", namespace.into())]);
    }
    for _ in 0..200 {
        site.serve();
        site.end_one_of("n");
    }
    assert!(site.world.state.dispatch.waiters().filter(|waiter| !waiter.is_in_the_tail()).count() <= 40);
}

#[test]
fn a_large_ask_keeps_its_place_while_the_other_teams_use_dips() {
    for large in [vec![ask("a-large", 4)], gang("a", 4)] {
        let mut site = fair(5, json!([]));
        site.flood("a", 1).flood("b", 20).serve();
        site.add(large);
        let after_each_end = Vec::from_iter((0..4).map(|_| namespaces(&site.end_one_of("b").serve())));
        assert!(after_each_end[..3] == ["", "", ""] && after_each_end[3].starts_with('a'), "{after_each_end:?}");
    }
}

#[test]
fn a_kept_place_outlives_a_restart() {
    let mut site = fair(5, json!([]));
    site.flood("a", 1).flood("b", 20).serve();
    site.add([ask("a-large", 4)]);
    (0..3).for_each(|_| assert!(site.end_one_of("b").serve().is_empty()));
    let mut pool = crate::api::Pool { metadata: site.world.state.pools["seats"].meta.clone(), ..Default::default() };
    pool.spec = (*site.world.state.pools["seats"].spec).clone();
    pool.status.kept_places = site.world.state.dispatch.line.kept_places("seats").into();
    site.world.state.dispatch.line.keep_places("seats", Vec::new());
    site.world.state.edit().apply_pool(pool);
    assert_eq!(site.end_one_of("b").serve(), ["a-large"]);
}

#[test]
fn teams_with_equal_shares_take_turns_as_the_line_shows() {
    let mut site = fair(2, json!([]));
    site.flood("a", 10).flood("b", 10).serve();
    assert!(site.flood("c", 1).line()[0].starts_with('c'));
    let next = (0..5).flat_map(|_| site.end_one_of("").serve());
    assert_eq!(namespaces(&Vec::from_iter(next)), "cabab");
}

#[test]
fn nobody_passes_in_one_line_by_also_asking_another_pool() {
    let mut site = Site::new(json!({"capacity": 1}));
    site.world.pool("fair", json!({"capacity": 3, "order": "FairShare"}));
    let both = |name: &str| with(pod(name, &[("seats", 1), ("fair", 1)]), "metadata", "namespace", "y".into());
    site.flood("h", 1).serve();
    site.add([with(pod("oldest", &[("fair", 4)]), "metadata", "namespace", "y".into()), ask("old", 1)]);
    site.add(["y1", "y2", "y3"].map(both));
    assert_eq!(site.line()[0], "old");
    assert_eq!(site.end_one_of("h").serve(), ["old"]);
}

#[test]
fn an_old_claim_that_is_edited_joins_at_the_back() {
    let old = |generation: i64| json!({"creationTimestamp": in_seconds(-3_600), "generation": generation});
    for (before, after, is_first) in [
        (json!({"allocationMode": "WaitForFirstConsumer"}), json!({}), false),
        (json!({"count": 9}), json!({"count": 1}), false),
        (json!({"holdSeconds": 60}), json!({"holdSeconds": 90}), true),
    ] {
        let mut site = Site::new(json!({"capacity": 0}));
        site.claim("claim", old(1), before, json!({}));
        site.add([with(ask("waiter", 1), "metadata", "creationTimestamp", json!(in_seconds(-60)))]);
        site.claim("claim", old(2), after, json!({}));
        assert_eq!(site.line()[0] == "claim", is_first);
    }
}

/// The naive rule looks at every waiter for each free seat.
#[test]
fn the_order_is_that_of_the_naive_rule_and_no_seat_idles() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let rules =
            ["x", "y", "z"].map(|namespace| (namespace, random.usize(1..4), random.usize(..3), random.usize(1..9)));
        let shares = rules.map(|(namespace, weight, guaranteed, max)| json!({"namespace": namespace, "weight": weight, "guaranteed": guaranteed, "max": max}));
        let (capacity, mut waiting) = (random.usize(1..8), Vec::<(String, i32)>::new());
        let (mut site, mut last_served) = (fair(capacity, json!(shares)), [0; 3]);
        let team = |name: &str| usize::from(name.as_bytes()[0] - b'x');
        for _ in 0..25 {
            for _ in 0..random.usize(..4) {
                let name = format!("{}{:04}", rules[random.usize(..3)].0, site.pods.len());
                waiting.push((name.clone(), i32::from(random.u8(..6) == 0)));
                site.add([ranked(ask(&name, 1), waiting[waiting.len() - 1].1)]);
            }
            for _ in 0..random.usize(..=site.holders.len().min(3)) {
                site.end(&site.holders[random.usize(..site.holders.len())].clone());
            }
            let mut held =
                rules.map(|(namespace, ..)| site.holders.iter().filter(|name| name.starts_with(namespace)).count());
            let mut served = site.serve();
            while held.iter().sum::<usize>() < capacity {
                let allowed =
                    waiting.iter().enumerate().filter(|(_, (name, _))| held[team(name)] < rules[team(name)].3);
                let key = |(at, (name, priority)): &(usize, &(String, i32))| {
                    let ((_, weight, guaranteed, _), held) = (rules[team(name)], held[team(name)]);
                    (held >= guaranteed, -priority, held * 6 / weight, last_served[team(name)], *at)
                };
                let Some((at, _)) = allowed.min_by_key(key) else { break };
                let (name, _) = waiting.remove(at);
                held[team(&name)] += 1;
                last_served[team(&name)] = last_served.iter().max().unwrap() + 1;
                served.remove(
                    served.iter().position(|each| *each == name).unwrap_or_else(|| panic!("seed {seed}: {name}")),
                );
            }
            assert_eq!(served, [""; 0], "seed {seed}");
            // Those that start in one plan are bound in the order of their ranks.
            let mut by_bind = [0, 1, 2];
            let known = site.world.state.last_served(&site.world.state.pools["seats"]);
            by_bind.sort_by_key(|team| known.and_then(|known| known.get(rules[*team].0)));
            for (turn, team) in (1..).zip(by_bind) {
                last_served[team] = if last_served[team] == 0 { 0 } else { turn };
            }
        }
    }
}
