//! Shares in a tree of Teams, and past use.

use serde_json::{Value, json};

use super::site::{Site, ask, namespaces, ranked};

/// The namespaces `a` and `b` make the Team `digital`.
fn with_a_department(capacity: u32, shares: Value) -> Site {
    let mut site = Site::new(
        json!({"capacity": capacity, "order": "FairShare", "shares": shares, "preemption": "LowerPriority", "maxBookingDays": 1}),
    );
    site.team("digital", "ab", "");
    site
}

fn sorted(names: &[String]) -> String {
    let mut names = names.to_vec();
    names.sort();
    namespaces(&names)
}

#[test]
fn weights_apply_at_each_level() {
    let mut site = with_a_department(12, json!([{"team": "digital", "weight": 2}, {"namespace": "a", "weight": 3}]));
    assert_eq!(sorted(&site.flood("a", 12).flood("b", 12).flood("c", 12).serve()), "aaaaaabbcccc");
}

#[test]
fn what_a_namespace_leaves_idle_goes_first_to_its_siblings() {
    let mut site = with_a_department(8, json!([]));
    assert_eq!(sorted(&site.flood("c", 8).flood("a", 8).flood("b", 1).serve()), "aaabcccc");
}

#[test]
fn a_max_holds_for_all_below_it_and_for_bookings() {
    let mut site = with_a_department(9, json!([{"team": "digital", "max": 3}, {"team": "chips", "max": 5}]));
    site.team("digital", "ab", "chips").team("chips", "c", "");
    assert_eq!(site.flood("a", 4).flood("b", 4).serve().len(), 3);
    assert_eq!(sorted(&site.flood("c", 4).flood("d", 1).serve()), "ccd");
    assert_eq!(site.book("b-booking", 1, 600, 60).unwrap_err().reason, "TeamLimit");
    assert_eq!(site.end_one_of("c").serve().len(), 1);
}

#[test]
fn a_teams_guarantee_serves_any_of_its_namespaces_and_is_not_taken_by_priority() {
    let mut site = with_a_department(6, json!([{"team": "digital", "guaranteed": 4}]));
    site.flood("c", 6).serve();
    assert_eq!(namespaces(&site.flood("b", 5).victims()), "cccc");

    let mut site = with_a_department(5, json!([{"team": "digital", "guaranteed": 4}]));
    site.flood("a", 3).flood("b", 2).serve();
    assert_eq!(site.add((0..3).map(|number| ranked(ask(&format!("u{number}"), 1), 10))).victims().len(), 1);
}

#[test]
fn a_namespaces_guarantee_comes_back_from_its_sibling_once_their_team_has_its_own() {
    let mut site =
        with_a_department(6, json!([{"team": "digital", "guaranteed": 4}, {"namespace": "b", "guaranteed": 2}]));
    site.flood("a", 4).flood("c", 2).serve();
    assert_eq!(namespaces(&site.flood("b", 2).victims()), "aa");
}

#[test]
fn changing_a_team_evicts_nobody() {
    let mut site = with_a_department(4, json!([{"team": "digital", "max": 1}, {"team": "analog", "guaranteed": 4}]));
    site.team("analog", "cd", "").flood("c", 2).flood("d", 2).serve();
    assert!(site.team("analog", "", "").team("digital", "abcd", "").flood("a", 1).victims().is_empty());
    assert!(site.end_one_of("c").serve().is_empty(), "the team is over its max");
}

#[test]
fn a_mistake_in_the_tree_is_named_and_all_are_still_served() {
    let mut site =
        with_a_department(9, json!([{"team": "digital", "guaranteed": 1}, {"namespace": "a", "guaranteed": 2}]));
    site.team("twin", "b", "").team("x", "c", "y").team("y", "", "x").team("orphan", "d", "nobody");
    let fault = |team| site.world.state.teams.get(team).unwrap().1.fault.as_ref().map(|(reason, _)| *reason);
    let expected = ["SharedNamespace", "SharedNamespace", "Circle", "Circle", "NoParent"].map(Some);
    assert_eq!(["digital", "twin", "x", "y", "orphan"].map(fault), expected);
    assert_eq!(site.world.state.fault_of_shares(&site.world.state.pools["seats"]).unwrap().0, "AboveParent");
    assert_eq!(sorted(&site.flood("a", 1).flood("b", 1).flood("c", 1).flood("d", 1).serve()), "abcd");
}

fn with_past_use(capacity: u32) -> Site {
    let mut site = Site::new(json!({"capacity": capacity, "order": "FairShare", "halfLifeSeconds": 7_200}));
    site.world.state.edit().synced = true;
    site
}

#[test]
fn teams_whose_jobs_take_the_whole_pool_alternate() {
    let mut site = with_past_use(4);
    site.add(["a", "b"].iter().flat_map(|team| (0..4).map(move |number| ask(&format!("{team}{number}"), 4))));
    let mut served = site.serve();
    for _ in 0..7 {
        site.after(600);
        served.extend(site.end(&served[served.len() - 1].clone()).serve());
    }
    assert_eq!(namespaces(&served), "abababab");
}

#[test]
fn a_team_that_had_the_pool_all_night_waits_in_the_morning_and_after_a_restart() {
    let mut site = with_past_use(4);
    site.flood("a", 4).serve();
    site.after(8 * 3_600);
    (0..4).for_each(|_| _ = site.end_one_of("a"));
    let (pool, now) = (&site.world.state.pools["seats"], crate::clock::now());
    let stored =
        json!({"metadata": {"name": "seats"}, "spec": *pool.spec, "status": {"pastUse": pool.past_use_to_store()}});
    assert_eq!(namespaces(&site.flood("a", 4).flood("b", 4).serve()), "bbbb");

    let mut restarted = with_past_use(4);
    crate::clock::stop_at(now);
    restarted.world.state.edit().remove_pool(&"seats".into());
    restarted.world.state.edit().apply_pool(serde_json::from_value(stored).unwrap());
    assert_eq!(namespaces(&restarted.flood("a", 4).flood("b", 4).serve()), "bbbb");
}
