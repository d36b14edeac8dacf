//! Asks that either of two pools would meet, and loans of several pools.

use serde_json::{Value, json};

use super::site::{Site, ask, gang, noted, ranked};
use crate::api::keys::CHOSEN;
use crate::dispatch::testing::with;

/// It has a second pool, `spare`.
fn site(seats: u32, spare: u32) -> Site {
    let mut site = Site::new(json!({"capacity": seats, "preemption": "LowerPriority"}));
    site.world.pool("spare", json!({"capacity": spare, "preemption": "LowerPriority"}));
    site
}

fn wanting(pod: Value, units: &str) -> Value {
    noted(with(pod, "spec", "containers", json!([{}])), "units", units)
}

fn asking(name: &str, units: &str) -> Value {
    wanting(ask(name, 1), units)
}

fn chosen<'s>(site: &'s Site, pod: &str) -> &'s str {
    &site.world.state.pods.get(pod).unwrap().shape.chosen
}

fn used(site: &Site) -> [i64; 2] {
    ["seats", "spare"].map(|pool| site.world.state.pools[pool].usage.used)
}

#[test]
fn each_takes_the_first_alternative_that_can_start() {
    let mut site = site(1, 2);
    site.add(["a1", "a2", "a3"].map(|name| asking(name, "seats=1|spare=2")));
    assert_eq!(site.serve(), ["a1", "a2"]);
    assert_eq!(([chosen(&site, "a1"), chosen(&site, "a2")], used(&site)), (["seats", "spare"], [1, 2]));
    assert_eq!(site.end("a2").serve(), ["a3"]);
    assert_eq!(chosen(&site, "a3"), "spare");
}

#[test]
fn it_keeps_its_place_in_each_line() {
    for freed in ["h-seats", "h-spare"] {
        let mut site = site(1, 1);
        site.add([asking("h-seats", "seats=1"), asking("h-spare", "spare=1")]).serve();
        site.add([asking("a-either", "seats=1|spare=1"), asking("b-seats", "seats=1"), asking("b-spare", "spare=1")]);
        assert_eq!(site.end(freed).serve(), ["a-either"]);
    }
}

#[test]
fn it_collects_in_one_pool_and_leaves_the_others_units_to_later_asks() {
    let mut site = site(3, 2);
    site.add([asking("h-seats", "seats=2"), asking("h-spare", "spare=1")]).serve();
    site.add([asking("a-large", "seats=3|spare=2"), asking("b-seats", "seats=1"), asking("b-spare", "spare=1")]);
    assert_eq!(site.serve(), ["b-seats"], "less is missing in the second pool");
    assert_eq!(site.end("h-spare").serve(), ["a-large"]);
}

#[test]
fn it_evicts_only_if_no_alternative_is_free_and_then_in_one_pool() {
    let mut site = site(1, 1);
    site.add([asking("h-seats", "seats=1")]).serve();
    assert_eq!(site.add([ranked(asking("u1", "seats=1|spare=1"), 10)]).serve(), ["u1"]);
    assert_eq!(site.add([ranked(asking("u2", "spare=1|seats=1"), 10)]).victims(), ["h-seats"]);
}

#[test]
fn a_gang_and_its_replacements_all_get_the_same() {
    let mut site = site(2, 3);
    site.add(gang("a", 3).into_iter().map(|pod| wanting(pod, "seats=1|spare=1")));
    assert_eq!((site.serve().len(), used(&site)), (3, [0, 3]));
    site.end("a-0").add([wanting(super::site::member("a", 3, 3), "seats=1|spare=1")]);
    assert_eq!((site.serve().len(), used(&site)), (1, [0, 3]));
}

#[test]
fn a_limit_counts_the_one_that_it_got() {
    let mut site = site(0, 2);
    site.world.pool("seats", json!({"capacity": 9, "maxPerNamespace": 1}));
    site.add(["a1", "a2", "a3", "a4"].map(|name| asking(name, "seats=1|spare=1")));
    assert_eq!((site.serve().len(), used(&site)), (3, [1, 2]));
}

#[test]
fn a_refusal_names_both_pools_and_a_forged_choice_counts_for_nothing() {
    let mut site = site(0, 0);
    let mut pod = asking("a", "seats=1|spare=1");
    pod["metadata"]["annotations"][CHOSEN] = "spare".into();
    let pod = site.world.apply(pod);
    let refusal = site.world.filter(&pod).unwrap_err();
    assert!(refusal.contains("pool seats") && refusal.contains("pool spare"), "{refusal}");
}

fn part(site: &mut Site, pool: &str, ask: &str) {
    let name = format!("mine-{pool}");
    site.world
        .claim(&name, json!({"pool": pool, "allocationMode": "Immediate", "partOf": {"name": "mine", "ask": ask}}));
}

fn called(site: &mut Site) -> [bool; 2] {
    site.world.woken();
    ["mine-seats", "mine-spare"].map(|part| site.world.state.dispatch.has_turn(part))
}

#[test]
fn a_loan_is_called_whole_once_all_its_claims_exist() {
    let mut site = site(1, 1);
    part(&mut site, "seats", "seats=1,spare=1");
    assert_eq!(called(&mut site), [false, false]);
    site.add([asking("h", "spare=1")]).serve();
    part(&mut site, "spare", "seats=1,spare=1");
    assert_eq!(called(&mut site), [false, false]);
    assert_eq!(called(site.end("h")), [true, true]);
}

#[test]
fn a_loan_keeps_to_the_alternative_that_it_has_begun_to_take() {
    let mut site = site(1, 1);
    site.add([asking("h", "seats=1")]).serve();
    ["seats", "spare"].into_iter().for_each(|pool| part(&mut site, pool, "seats=1|spare=1"));
    assert_eq!(called(&mut site), [false, true]);
    let [first, second] =
        ["mine-seats", "mine-spare"].map(|part| site.world.state.dispatch.get(part).unwrap().object().clone());
    site.world.state.reserve_for_claim(&second, site.world.now).unwrap();
    assert!(!called(site.end("h"))[0]);
    assert!(site.world.state.reserve_for_claim(&first, site.world.now).is_err());
}
