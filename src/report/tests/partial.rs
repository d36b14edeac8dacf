use serde_json::json;

use crate::api::packed::Packed;
use crate::facts::sight::PartialSight;
use crate::report::obstacles::Reason;
use crate::report::scene::{NOW, Scene};
use crate::report::status::PoolReport;
use crate::report::summary::Summary;
use crate::report::waiting::{Waiting, line};

/// A line of this length for 2 seats, in which every seventh pod is of the namespace `own`.
fn scene(length: usize, namespaces: &[&str]) -> Scene {
    let mut scene = Scene::default();
    scene.pool("seats", json!({"capacity": 2, "maxHoldSeconds": 600}));
    if namespaces.contains(&"other") {
        scene.holder("other/secret-holder", "seats", &["0"], "n1").held_claim("other/secret-claim", "seats", "1", &[]);
    }
    for at in 0..length {
        let (namespace, name) = if at % 7 == 3 { ("own", "mine") } else { ("other", "secret") };
        if namespaces.contains(&namespace) {
            scene.waiter(&format!("{namespace}/{name}-{at}"), "seats", 1, json!({"spec": {"priority": -(at as i32)}}));
        }
    }
    scene
}

pub(super) fn sight_of(summary: &Summary) -> PartialSight {
    PartialSight {
        namespace: "own".into(),
        sees_pods: true,
        sees_claims: true,
        sees_pools: true,
        sees_summaries: true,
        summaries: [("seats".into(), ("uid".into(), Packed::of(summary).unwrap()))].into_iter().collect(),
    }
}

/// The summary as JSON, and the namespace's waiters as the leader sees them and as it does itself.
fn both_sights(length: usize) -> (String, Vec<Waiting>, PoolReport) {
    sights(scene(length, &["own", "other"]), scene(length, &["own"]))
}

fn sights(mut whole: Scene, mut own: Scene) -> (String, Vec<Waiting>, PoolReport) {
    let state = whole.planned();
    let summary = Summary::of(state, &state.pools["seats"], NOW);
    own.state.edit().partial = Some(sight_of(&summary));
    let mut truth = PoolReport::of(state, &"seats".into()).waiting;
    truth.retain(|waiting| waiting.namespace == "own");
    (json!(summary).to_string(), truth, PoolReport::of(own.planned(), &"seats".into()))
}

#[test]
fn a_namespace_learns_its_places_and_nobodys_name() {
    let (summary, truth, own) = both_sights(40);
    assert!(!summary.contains("secret") && !summary.contains("mine"), "{summary}");
    let standing = |each: &Waiting| {
        (each.name.clone(), each.place, each.place_is_rough, each.expected_start, each.obstacles[0].reason)
    };
    assert_eq!(Vec::from_iter(own.waiting.iter().map(standing)), Vec::from_iter(truth.iter().map(standing)));
    assert_eq!((own.line_length, own.units.used, own.held_by_others.len()), (40, 2, 2));
    let totals =
        json!([{"namespace": "other", "used": 2, "waiting": 34}, {"namespace": "own", "used": 0, "waiting": 6}]);
    assert_eq!(json!(own.namespaces), totals);
}

#[test]
fn a_long_line_has_a_short_summary_and_places_that_are_near() {
    let (summary, truth, own) = both_sights(5_000);
    assert!(summary.len() < 50_000, "{} bytes", summary.len());
    assert_eq!(own.waiting.len(), truth.len());
    for (own, truth) in own.waiting.iter().zip(&truth) {
        assert!(own.place.unwrap().abs_diff(truth.place.unwrap()) <= if own.place_is_rough { 7 } else { 0 }, "{own:?}");
        assert_eq!(own.obstacles[0].reason, truth.obstacles[0].reason);
    }
    assert!(
        own.waiting[..18].iter().all(|each| !each.place_is_rough) && own.waiting.iter().any(|each| each.place_is_rough)
    );
}

#[test]
fn a_namespace_with_thousands_of_shapes_costs_no_other_its_place_or_reason() {
    let (mut whole, own) = (scene(40, &["own", "other"]), scene(40, &["own"]));
    for at in 0..2_500 {
        let spec = json!({"priority": 1, "nodeSelector": {"differs": at.to_string()}});
        whole.waiter(&format!("other/varied-{at}"), "seats", 1, json!({"spec": spec}));
    }
    let (_, truth, own) = sights(whole, own);
    let standing = |each: &Waiting| (each.place, each.obstacles[0].reason);
    assert_eq!(Vec::from_iter(own.waiting.iter().map(standing)), Vec::from_iter(truth.iter().map(standing)));
}

#[test]
fn past_the_budget_for_nodes_a_full_pool_is_still_named() {
    let mut whole = scene(5, &["own", "other"]);
    let reasons = Vec::from_iter(line(whole.planned(), "seats", 0).map(|each| each.obstacles[0].reason));
    assert_eq!(reasons, [Reason::PoolFull; 5]);
}

#[test]
fn an_old_summary_gives_way_to_a_status_that_differs() {
    let report = |used: i64| {
        let (mut whole, mut own) = (scene(40, &["own", "other"]), scene(40, &["own"]));
        let pool = json!({"metadata": {"name": "seats", "resourceVersion": "999999"}, "spec": {"capacity": 2},
            "status": {"capacity": 2, "used": used, "waiting": 40}});
        own.state.edit().apply_pool(serde_json::from_value(pool).unwrap());
        let state = whole.planned();
        let old = Summary::of(state, &state.pools["seats"], jiff::Timestamp::from_second(1).unwrap());
        own.state.edit().partial = Some(sight_of(&old));
        let report = PoolReport::of(own.planned(), &"seats".into());
        (report.summary_is_late, report.units.used, report.waiting[5].place, report.waiting[5].place_is_rough)
    };
    assert_eq!([report(2), report(1)], [(false, 2, Some(39), false), (true, 1, Some(40), true)]);
}

/// As the first release with summaries stores one. Add to it; never edit it.
#[test]
fn a_stored_summary_opens_whole() {
    let time = "2026-01-01T00:00:00Z";
    let units = json!({"capacity": 9, "used": 3});
    let stored = json!({
        "writtenAt": time, "units": units, "lineLength": 1, "waitingSince": time, "setAside": 2, "evictionCount": 1,
        "namespaces": [{"namespace": "a", "used": 1, "waiting": 2}],
        "shares": [{"namespace": "a", "weight": 1, "guaranteed": 2, "max": 3, "share": 4, "used": 5, "waiting": 6}],
        "bookings": [{"start": time, "end": time, "namespace": "a", "name": "", "borrower": "", "devices": ["d"], "doubt": "x"}],
        "held": [{"device": "d", "node": "n", "namespace": "a", "since": time, "until": time}],
        "resting": [{"freeAt": time, "reset": "Failed", "awaitsReading": true, "node": "n", "device": "d", "tokens": 2}],
        "taints": [{"key": "k", "value": "v", "effect": "NoExecute", "device": "d", "node": "n", "since": time}],
        "lostNodes": {"n": true},
        "evictions": {"key": {"at": time, "device": "d", "taint": "k"}},
        "marks": {"key": {"place": 1, "setAside": 2, "expectedStart": null, "obstacles": [["PoolFull", "p"]]}},
    });
    let opened = json!(Packed::of(&stored).unwrap().open::<Summary>().unwrap());
    for (field, value) in stored.as_object().unwrap().iter().filter(|(field, _)| *field != "units") {
        assert_eq!(opened[field], *value, "{field}");
    }
    assert_eq!([&opened["units"]["capacity"], &opened["units"]["used"]], [9, 3]);
}
