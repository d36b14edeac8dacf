//! Who takes a seat of a licence server, besides a pod with units of its own.

use serde_json::{Value, json};

use super::outside::{ago, seat, world};
use crate::api::hold::{HoldSpec, HolderKind};
use crate::api::meta::{Meta, Version};
use crate::api::{Claim, Hold};
use crate::dispatch::testing::{World, pod, with};
use crate::facts::outside::audit::Finding;

impl World {
    /// An Immediate Claim of one unit, with the status that the ledger would give it.
    fn lend(&mut self, name: &str, device: &str, host: &str) -> Claim {
        let spec = json!({"pool": "seats", "allocationMode": "Immediate", "host": host});
        let metadata = json!({"namespace": "team", "name": name, "uid": name, "resourceVersion": "1"});
        let mut claim: Claim = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        claim.status.outside = self.state.outside_on_commit(&claim);
        claim.status.devices = vec![device.into()];
        let (pool, holder) = ("seats".into(), claim.metadata.to_ref());
        let spec =
            HoldSpec { pool, device: device.into(), holder_kind: HolderKind::Claim, holder, ..Default::default() };
        let metadata = Meta { name: spec.name(), uid: name.into(), resource_version: Version(1), ..Meta::default() };
        self.state.edit().apply_hold(Hold { metadata, spec, ..Hold::default() }, self.now);
        self.state.edit().apply_claim(claim.clone(), self.now);
        claim
    }
}

fn on_claim(name: &str, claim: &str) -> Value {
    with(pod(name, &[]), "metadata", "annotations", json!({"berth.dev/claims": claim}))
}

#[test]
fn a_borrowers_seats_count_once_and_hide_none_that_its_machine_had() {
    let mut world = world(json!({}));
    world.read(1, json!({"ws-12": 1}));
    world.lend("a", "0", "WS-12.corp.test");
    for (seats, free) in [(1, 8), (2, 8), (3, 7), (2, 8)] {
        world.read(seats, json!({"ws-12": seats}));
        assert_eq!(world.free(), free, "{seats}");
    }
    world.lend("b", "1", "ws-12");
    for seats in [2, 3] {
        world.read(seats, json!({"ws-12": seats}));
        assert_eq!(world.free(), 7, "{seats}");
    }
    ["a", "b"].into_iter().for_each(|name| world.end(name));
    world.read(1, json!({"ws-12": 1}));
    assert_eq!((world.free(), world.audit()), (9, Vec::new()));
}

#[test]
fn the_next_pod_of_a_claim_waits_for_a_reading_and_then_for_a_seat() {
    let mut world = world(json!({}));
    world.read_at(ago(9), 9, json!({"desk": 9}));
    let mut claim = world.lend("c", "0", "");
    assert!(world.filter(&on_claim("first", "c")).is_ok());
    claim.status.outside.get_or_insert_default().left_at = Some(ago(5));
    claim.metadata.resource_version = Version(2);
    world.state.edit().apply_claim(claim, world.now);
    let next = on_claim("next", "c");
    assert!(world.filter(&next).unwrap_err().contains("waits for a reading"));
    world.read(10, json!({"desk": 9, "first": 1}));
    assert!(world.filter(&next).is_err());
    world.read(9, json!({"desk": 8, "first": 1}));
    assert!(world.filter(&next).is_ok());
    world.read_at(ago(301), 0, json!({}));
    assert!(world.filter(&next).unwrap_err().contains("no fresh reading"));
}

#[test]
fn two_idle_claims_do_not_keep_each_other_from_the_last_seat() {
    let mut world = world(json!({}));
    world.read(0, json!({}));
    world.lend("a", "0", "");
    world.lend("b", "1", "");
    world.read(9, json!({"desk": 9}));
    assert!(world.filter(&on_claim("pod", "a")).is_ok());
}

#[test]
fn only_pods_that_have_their_nodes_name_share_its_seat() {
    for (outside, host_network, used) in [(true, false, 2), (true, true, 1), (false, false, 1)] {
        let mut world = world(json!({}));
        let outside = outside.then(|| json!({"server": "eda", "feature": "solver"}));
        world.pool("seats", json!({"capacity": 10, "countPer": "Node", "outside": outside}));
        world.read(0, json!({}));
        for name in ["a", "b"] {
            world.start(with(seat(name), "spec", "hostNetwork", host_network.into()), 5);
            assert_eq!(world.state.tickets_due(name), None);
        }
        assert_eq!(world.state.pools["seats"].usage.used, used, "{outside:?} {host_network}");
    }
}

#[test]
fn a_seat_that_an_earlier_pod_left_on_the_node_unread_is_not_the_next_ones() {
    let mut world = world(json!({}));
    let on_the_node = |name| with(seat(name), "spec", "hostNetwork", true.into());
    world.read(0, json!({}));
    world.start(on_the_node("first"), 5);
    world.state.edit().remove_pod(&"first".into(), Version(1_000));
    world.start(on_the_node("next"), 0);
    world.end("first");
    world.read(1, json!({"n": 1}));
    assert_eq!(world.free(), 10 - 1 - 1);
}

#[test]
fn a_holder_that_has_only_just_started_is_no_finding() {
    for (outside, found) in [(json!({}), &["old"][..]), (json!({"checkoutSeconds": 600}), &[])] {
        let mut world = world(outside);
        world.read(0, json!({}));
        world.start(seat("old"), 90);
        world.start(seat("young"), 2);
        world.read(0, json!({}));
        assert_eq!(
            world.audit(),
            Vec::from_iter(found.iter().map(|name| (Finding::NotCheckedOut, name.to_string(), 1)))
        );
    }
}

#[test]
fn a_reading_with_no_seats_blocks_whatever_its_age_and_the_pools_rule() {
    for (policy, age) in ["Keep", "Block", "Ignore"].into_iter().flat_map(|policy| [(policy, 0), (policy, 999)]) {
        let mut world = world(json!({"whenStale": policy}));
        let spec = json!({"issued": 10, "inUse": 0, "takenAt": ago(age), "noSeats": "it has expired"});
        let reading = serde_json::from_value(json!({"metadata": {"name": "seats"}, "spec": spec})).unwrap();
        world.state.edit().apply_reading(reading);
        assert!(world.filter(&seat("a")).unwrap_err().contains("has no seat"), "{policy} {age}");
    }
}

#[test]
fn two_pools_may_split_a_feature_by_kind() {
    let mut world = world(json!({"kind": "Floating", "issued": 10}));
    for (name, kind) in [("locked", "NodeLocked"), ("again", "Floating")] {
        world.pool(name, json!({"capacity": 1, "outside": {"server": "eda", "feature": "solver", "kind": kind}}));
        let refusal = world.filter(&pod("a", &[(name, 1)])).unwrap_err();
        assert_eq!(refusal.contains("an older Pool"), name == "again", "{refusal}");
    }
}
