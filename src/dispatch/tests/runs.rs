//! Gangs once they have started, and gangs with preemption, Claims and per-host units.

use serde_json::{Value, json};

use super::site::{Site, ask, gang, member, namespaces, noted, ranked};
use crate::dispatch::testing::{World, gated, nodeless, with};
use crate::model::gang::RunNote;

impl Site {
    /// As the second watch shows it, with what its bind wrote.
    fn succeed(&mut self, name: &str) -> &mut Self {
        let note = self.world.state.pods.get(name).unwrap().run_note().unwrap().clone();
        let pod = with(noted(self.pods[name].clone(), "gang-run", note), "spec", "nodeName", "a".into());
        let pod = serde_json::from_value(with(pod, "status", "phase", "Succeeded".into())).unwrap();
        self.world.state.edit().apply_gang_pod(&pod);
        self.end(name)
    }

    fn delete_finished(&mut self, name: &str) -> &mut Self {
        self.world.state.edit().remove_gang_pod(&name.into());
        self
    }
}

#[test]
fn a_gang_preempts_for_all_its_members_or_none() {
    for (priorities, victims) in [([0, 0, 0, 0], 3), ([0, 0, 2_000, 2_000], 0)] {
        let mut site = Site::new(json!({"capacity": 4, "preemption": "LowerPriority"}));
        site.add((0..4).map(|at| ranked(ask(&format!("h{at}"), 1), priorities[at]))).serve();
        site.add(gang("g", 3).into_iter().map(|pod| ranked(pod, 1_000)));
        assert_eq!(site.victims().len(), victims);
    }
}

#[test]
fn a_gang_of_high_priority_goes_before_lesser_preemptors() {
    let mut site = Site::new(json!({"capacity": 4, "preemption": "LowerPriority"}));
    site.flood("l", 4).serve();
    site.add((0..4).map(|at| ranked(ask(&format!("s{at}"), 1), 10)))
        .add(gang("g", 4).into_iter().map(|pod| ranked(pod, 1_000)));
    let victims = site.victims();
    let preemptors = site.world.state.choose_victims(&Default::default()).preemptors;
    assert_eq!(Vec::from_iter(preemptors.iter().map(|each| each.object.name.as_str())), ["g-0"]);
    victims.iter().for_each(|victim| drop(site.end(victim).serve()));
    assert_eq!(namespaces(&site.holders), "gggg");
}

#[test]
fn a_lost_members_units_are_kept_for_two_minutes() {
    for (delay, served) in [(119, ["g-4", "g-5"].as_slice()), (120, &[])] {
        let mut site = Site::new(json!({"capacity": 4}));
        site.add(gang("g", 4)).serve();
        assert!(site.add(["y1", "y2"].map(|name| ranked(ask(name, 1), 9))).end("g-0").end("g-1").serve().is_empty());
        assert_eq!(site.after(delay).len(), 2 - served.len());
        assert_eq!([site.add([member("g", 4, 4)]).serve(), site.add([member("g", 4, 5)]).serve()].concat(), served);
    }
}

#[test]
fn a_pod_that_only_one_watch_has_seen_go_is_not_yet_replaced() {
    let mut site = Site::new(json!({"capacity": 3}));
    site.add(gang("g", 2)).serve();
    let running = with(site.pods["g-0"].clone(), "spec", "nodeName", "a".into());
    site.world.state.edit().apply_gang_pod(&serde_json::from_value(running).unwrap());
    assert!(site.end("g-0").add([member("g", 2, 2)]).serve().is_empty());
    assert_eq!(site.delete_finished("g-0").serve(), ["g-2"]);
}

#[test]
fn the_rest_start_though_the_first_pod_succeeds_before_they_are_bound() {
    let mut site = Site::new(json!({"capacity": 3}));
    site.world.state.edit().synced = true;
    site.add(gang("g", 3)).world.woken();
    site.world.bind(&site.pods["g-0"], "a").unwrap();
    assert_eq!(site.succeed("g-0").serve(), ["g-1", "g-2"]);
}

#[test]
fn deleting_a_succeeded_pod_does_not_start_part_of_the_next_gang() {
    let mut site = Site::new(json!({"capacity": 2}));
    site.add(gang("g", 2)).serve();
    assert!(site.succeed("g-0").delete_finished("g-0").add([member("g", 2, 2)]).serve().is_empty());
    assert!(site.succeed("g-1").serve().is_empty());
    assert_eq!(site.add([member("g", 2, 3)]).serve(), ["g-2", "g-3"]);
}

#[test]
fn after_a_restart_a_run_is_as_large_as_its_pods_say() {
    for (size, is_replaced) in [(2, true), (1, false)] {
        let mut site = Site::new(json!({"capacity": 2}));
        let survivor = noted(member("g", 2, 0), "gang-run", RunNote { id: "run".into(), size });
        site.world.apply(with(survivor, "spec", "nodeName", "a".into()));
        assert_eq!(site.add([member("g", 2, 2)]).serve().len(), usize::from(is_replaced));
    }
}

#[test]
fn a_run_that_lost_a_pod_to_preemption_takes_no_replacement() {
    let mut site = Site::new(json!({"capacity": 2}));
    site.add(gang("g", 2)).serve();
    let note = site.world.state.pods.get("g-0").unwrap().run_note().unwrap().clone();
    let victim = with(noted(member("g", 2, 0), "gang-run", note), "spec", "nodeName", "a".into());
    let evicted = json!([{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByBerth"}]);
    site.world.apply(with(
        with(victim, "status", "conditions", evicted),
        "metadata",
        "deletionTimestamp",
        "2030-01-01T00:00:00Z".into(),
    ));
    assert_eq!(site.end("g-0").add([member("g", 2, 2), ask("other", 1)]).serve(), ["other"]);
    let state = &site.world.state;
    assert!(state.gangs.ids().flat_map(|id| state.gangs.runs(id)).all(|run| run.is_broken()));
}

#[test]
fn a_launcher_that_asks_for_nothing_is_one_of_its_gang() {
    let mut site = Site::new(json!({"capacity": 2}));
    assert!(site.add([member("g", 3, 0), member("g", 3, 1)]).serve().is_empty());
    site.world.apply(with(member("g", 3, 2), "spec", "containers", json!([{}])));
    assert_eq!(site.serve(), ["g-0", "g-1"]);
}

#[test]
fn gangs_that_the_scheduler_cannot_place_keep_no_seat() {
    let mut site = Site::new(json!({"capacity": 4}));
    site.add((0..10).flat_map(|number| gang(&format!("g{number}"), 4))).add([ask("sound", 4)]);
    let refused =
        json!([{"type": "PodScheduled", "reason": "Unschedulable", "message": "persistentvolumeclaim not found"}]);
    for _ in 0..10 {
        for name in site.world.woken().into_iter().filter(|name| name != "sound") {
            let lifted = with(site.pods[name.as_str()].clone(), "spec", "schedulingGates", Value::Null);
            site.world.apply(with(lifted, "status", "conditions", refused.clone()));
        }
    }
    assert_eq!(site.serve(), ["sound"]);
}

#[test]
fn a_pod_that_no_node_could_hold_evicts_nobody() {
    let mut site = Site::new(json!({"capacity": 1, "preemption": "LowerPriority"}));
    site.flood("l", 1).serve();
    let needing =
        |name: &str, cpu: u32| nodeless(with(ranked(ask(name, 1), 9), "spec", "overhead", json!({"cpu": cpu})));
    assert!(site.add([needing("u-huge", 1_000)]).victims().is_empty());
    assert_eq!(namespaces(&site.add([needing("u-small", 1)]).victims()), "l");
}

#[test]
fn a_gang_takes_a_claims_units_once_for_all_its_pods() {
    let mut site = Site::new(json!({"capacity": 2, "shareable": true}));
    site.flood("h", 1).serve();
    let old = json!({"creationTimestamp": jiff::Timestamp::UNIX_EPOCH});
    site.claim("g-rigs", old, json!({"count": 2, "allocationMode": "WaitForFirstConsumer"}), json!({}));
    let on_claim = |pod| with(noted(pod, "claims", "g-rigs"), "spec", "containers", json!([{}]));
    site.add(gang("g", 3).into_iter().map(on_claim)).add([ask("later", 1)]);
    assert_eq!(site.serve(), [""; 0]);
    assert_eq!(site.end_one_of("h").world.woken(), ["g-0", "g-1", "g-2"]);
    assert!(["g-2", "g-0", "g-1"].iter().all(|name| site.world.filter(&site.pods[*name]).is_ok()));
    assert_eq!(site.world.bind(&site.pods["g-2"], "a").unwrap(), ["0", "1"]);
}

#[test]
fn a_gang_needs_one_per_host_unit_for_each_node_that_it_fills() {
    for (units, is_called) in [(1, false), (2, true)] {
        let mut world = World::new(&["a", "b", "c"]);
        world.pool("seats", json!({"capacity": units, "countPer": "Node"}));
        let pods = gang("g", 4).into_iter().map(|pod| gated(with(pod, "spec", "overhead", json!({"cpu": 2}))));
        let pods = Vec::from_iter(pods.map(|pod| world.apply(pod)));
        assert_eq!(world.woken().len(), if is_called { 4 } else { 0 });
        for pod in pods.iter().rev().filter(|_| is_called) {
            let node = world.filter(pod).unwrap().remove(0);
            world.bind(pod, &node).unwrap();
        }
    }
}
