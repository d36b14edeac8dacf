//! No priority, loan or booking keeps a team from its guarantee.

use serde_json::{Value, json};

use super::site::{Site, ask, gang, in_seconds, namespaces, ranked};
use crate::plan::expiry_of;

fn preempting(capacity: u32, shares: Value) -> Site {
    Site::new(
        json!({"capacity": capacity, "order": "FairShare", "shares": shares, "preemption": "LowerPriority", "maxBookingDays": 400}),
    )
}

#[test]
fn a_guarantee_goes_before_any_priority_in_either_order() {
    for order in ["Age", "FairShare"] {
        let mut site =
            Site::new(json!({"capacity": 2, "order": order, "shares": [{"namespace": "g", "guaranteed": 1}]}));
        site.flood("h", 2).serve();
        site.add([ranked(ask("urgent", 1), 1_000)]).flood("g", 2);
        assert_eq!(namespaces(&site.end_one_of("h").end_one_of("h").serve()), "ug");
    }
}

#[test]
fn another_teams_priority_takes_no_team_below_its_guarantee() {
    let mut site = preempting(5, json!([{"namespace": "g", "guaranteed": 4}]));
    site.flood("g", 5).serve();
    assert!(site.add([ranked(ask("u-all", 4), 10)]).victims().is_empty());
    site.end("u-all").add((0..4).map(|number| ranked(ask(&format!("u{number}"), 1), 10)));
    assert_eq!(namespaces(&site.victims()), "g");
}

#[test]
fn a_guarantee_is_taken_back_from_whoever_is_furthest_above_its_share() {
    let mut site = preempting(8, json!([{"namespace": "g", "guaranteed": 3}, {"namespace": "l", "guaranteed": 4}]));
    site.flood("l", 6).flood("m", 2).serve();
    assert_eq!(namespaces(&site.flood("g", 5).victims()), "llm");
}

#[test]
fn a_guarantee_is_taken_back_whatever_the_priority_or_size_of_the_holder() {
    for holder in [vec![ask("o-large", 4)], gang("o", 4)] {
        let mut site = preempting(4, json!([{"namespace": "g", "guaranteed": 2}, {"namespace": "o", "guaranteed": 2}]));
        let pods = site.add(holder.into_iter().map(|pod| ranked(pod, 1_000))).serve();
        assert_eq!(site.flood("g", 1).victims(), pods);
    }
}

#[test]
fn a_loan_is_recalled_for_a_guarantee_with_a_minutes_notice_and_for_no_priority() {
    let mut site = preempting(4, json!([{"namespace": "g", "guaranteed": 3}]));
    let loan = site.lend("o-loan", &["0", "1", "2", "3"], 7_200);
    assert!(site.add([ranked(ask("urgent", 1), 1_000)]).victims().is_empty());
    assert_eq!(site.flood("g", 1).victims(), ["o-loan"]);

    let mut status = json!(loan.status);
    status["recalledAt"] = json!(in_seconds(0));
    let recalled = site.claim("o-loan", json!({}), json!({"count": 4, "holdSeconds": 9_999}), status);
    let state = &site.world.state;
    assert_eq!(expiry_of(state, &state.dispatch.line, &recalled, in_seconds(0)), Some(in_seconds(60)));
    assert!(site.victims().is_empty());
}

#[test]
fn a_loan_within_its_guarantee_takes_it_back_too() {
    let mut site = preempting(2, json!([{"namespace": "g", "guaranteed": 1}]));
    site.flood("o", 2).serve();
    site.claim("g-loan", json!({}), json!({}), json!({}));
    assert_eq!(namespaces(&site.victims()), "o");
}

#[test]
fn no_booking_is_certain_at_the_cost_of_a_guarantee() {
    let mut site = preempting(4, json!([{"namespace": "g", "guaranteed": 3}]));
    assert_eq!(site.book("o-all", 4, 60, 365 * 86_400).unwrap_err().reason, "Guaranteed");
    site.book("o-one", 1, 60, 3_600).unwrap();
    assert_eq!(site.book("p-one", 1, 120, 3_600).unwrap_err().reason, "Guaranteed");
    site.book("g-own", 3, 60, 3_600).unwrap();
    site.book("p-later", 1, 3_660, 3_600).unwrap();
}

#[test]
fn shares_that_cannot_work_are_named() {
    for (shares, reason) in [
        (json!([{"namespace": "g", "guaranteed": 16}]), Some("Overcommitted")),
        (json!([{"namespace": "g", "guaranteed": 4, "max": 2}]), Some("AboveLimit")),
        (json!([{"namespace": "gg", "guaranteed": 4}]), Some("NoNamespace")),
        (json!([{"namespace": "g", "guaranteed": 8}]), None),
    ] {
        let mut site = preempting(8, shares);
        site.world.state.edit().apply_namespace("g".into(), Default::default());
        let state = &site.world.state;
        assert_eq!(state.fault_of_shares(&state.pools["seats"]).map(|(reason, _)| reason), reason);
    }
}

#[test]
fn a_higher_priority_spares_the_small_team_and_at_its_max_evicts_its_own() {
    let mut site = preempting(8, json!([{"namespace": "s", "max": 2}]));
    site.flood("l", 6).flood("s", 2).serve();
    assert_eq!(namespaces(&site.add(["u1", "u2"].map(|name| ranked(ask(name, 1), 9))).victims()), "ll");
    assert_eq!(namespaces(&site.add([ranked(ask("s-high", 1), 5)]).victims()), "lls");
}

#[test]
fn nobody_is_evicted_before_min_run_seconds() {
    let mut site = Site::new(json!({"capacity": 2, "preemption": "LowerPriority", "minRunSeconds": 300}));
    site.add([ask("old", 1)]).serve();
    site.after(200);
    site.add([ask("young", 1)]).serve();
    assert!(site.add([ranked(ask("urgent", 1), 9)]).victims().is_empty());
    assert_eq!(site.world.state.choose_victims(&Default::default()).valid_until, Some(in_seconds(101)));
    site.after(101);
    assert_eq!(site.victims(), ["old"]);
}

#[test]
fn no_two_namespaces_preempt_each_other_in_turn() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let shares = ["x", "y", "z"]
            .map(|namespace| json!({"namespace": namespace, "guaranteed": random.u8(..6), "weight": random.u8(1..4)}));
        let (mut site, mut evicted) = (preempting(6, json!(shares)), Vec::new());
        site.flood("x", 6).serve();
        for namespace in ["y", "z", "x"] {
            site.flood(namespace, random.usize(..5));
        }
        // Each victim is replaced at once. Whoever got a victim's seat must keep it.
        for _ in 0..8 {
            for victim in site.victims() {
                site.end(&victim).flood(&victim[..1], 1);
                evicted.push(victim);
            }
            site.serve();
        }
        assert!(
            evicted.len() <= 6 && evicted.iter().all(|name| name.as_str() < "x0006") && site.victims().is_empty(),
            "seed {seed}: {evicted:?}"
        );
    }
}
