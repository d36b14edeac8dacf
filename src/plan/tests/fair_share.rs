//! Pools that go by their namespaces' shares.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::plan::preempt::VictimHints;
use crate::plan::testing::{World, gated, pod, with};

/// Each pod's name starts with its namespace, which is one letter.
struct Teams {
    world: World,
    pods: BTreeMap<String, Value>,
    holders: Vec<String>,
}

impl Teams {
    fn new(capacity: u32, shares: Value) -> Self {
        let mut world = World::new(&["a"]);
        world.pool(
            "seats",
            json!({"capacity": capacity, "order": "FairShare", "shares": shares, "preemption": "LowerPriority"}),
        );
        Self { world, pods: BTreeMap::new(), holders: Vec::new() }
    }

    fn add(&mut self, namespace: &str, priority: i32) -> Value {
        let name = format!("{namespace}{:04}", self.pods.len());
        let pod = with(
            with(pod(&name, &[("seats", 1)]), "metadata", "namespace", namespace.into()),
            "spec",
            "priority",
            priority.into(),
        );
        let pod = self.world.apply(gated(pod));
        self.pods.insert(name, pod.clone());
        pod
    }

    fn flood(&mut self, namespace: &str, pods: usize) {
        (0..pods).for_each(|_| drop(self.add(namespace, 0)));
    }

    fn serve(&mut self) -> Vec<String> {
        let served = self.world.serve_called(&self.pods);
        self.holders.extend(served.clone());
        served
    }

    fn end(&mut self, at: usize) {
        self.world.end(&self.holders.remove(at));
    }

    fn held_by(&self, namespace: &str) -> usize {
        self.holders.iter().filter(|name| name.starts_with(namespace)).count()
    }

    /// The namespaces of the victims, once the scheduler has tried every waiter that it may.
    fn victims(&mut self) -> Vec<String> {
        self.world.woken();
        for name in Vec::from_iter(self.world.state.line.iter().map(|(rank, _)| rank.object.name.to_string())) {
            let open = self.world.apply(with(self.pods[&name].clone(), "spec", "schedulingGates", Value::Null));
            assert!(self.world.filter(&open).is_err());
        }
        let preemptors = self.world.state.choose_victims(&VictimHints::default());
        let mut victims =
            Vec::from_iter(preemptors.iter().flat_map(|each| &each.victims).map(|pod| pod.name.to_string()));
        victims.sort();
        victims
    }
}

fn namespaces(names: &[String]) -> String {
    names.iter().map(|name| &name[..1]).collect()
}

#[test]
fn behind_a_flood_a_small_team_gets_the_next_seats() {
    let mut teams = Teams::new(40, json!([]));
    teams.flood("l", 200);
    assert_eq!(teams.serve().len(), 40);
    teams.flood("s", 2);
    assert!(teams.world.state.waiting_for("seats").take(2).all(|(rank, _)| rank.object.namespace == "s"));
    let next = (0..3).flat_map(|_| {
        teams.end(0);
        teams.serve()
    });
    assert_eq!(namespaces(&Vec::from_iter(next)), "ssl");
}

#[test]
fn the_front_stays_short_among_a_hundred_namespaces() {
    let mut teams = Teams::new(3, json!([]));
    (0..100).for_each(|number| teams.flood(&format!("n{number}-"), 20));
    for _ in 0..200 {
        teams.serve();
        teams.end(0);
    }
    assert!(teams.world.state.line.distinct().count() <= 100 + 40);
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
        let mut teams = Teams::new(capacity as u32, json!(shares));
        for _ in 0..25 {
            for _ in 0..random.usize(..4) {
                let priority = i32::from(random.u8(..6) == 0);
                waiting.push((
                    teams.add(rules[random.usize(..3)].0, priority)["metadata"]["name"].as_str().unwrap().into(),
                    priority,
                ));
            }
            for _ in 0..random.usize(..=teams.holders.len().min(3)) {
                teams.end(random.usize(..teams.holders.len()));
            }
            let (mut held, mut expected) = (rules.map(|(namespace, ..)| teams.held_by(namespace)), Vec::new());
            while held.iter().sum::<usize>() < capacity {
                let team = |name: &str| usize::from(name.as_bytes()[0] - b'x');
                let allowed =
                    waiting.iter().enumerate().filter(|(_, (name, _))| held[team(name)] < rules[team(name)].3);
                let key = |(at, (name, priority)): &(usize, &(String, i32))| {
                    let ((_, weight, guaranteed, _), held) = (rules[team(name)], held[team(name)]);
                    (-priority, held >= guaranteed, held * 6 / weight, *at)
                };
                let Some((at, _)) = allowed.min_by_key(key) else { break };
                let (name, _) = waiting.remove(at);
                held[team(&name)] += 1;
                expected.push(name);
            }
            let mut served = teams.serve();
            served.sort();
            expected.sort();
            assert_eq!(served, expected, "seed {seed}");
        }
    }
}

#[test]
fn a_guarantee_is_taken_back_from_whoever_is_furthest_above_its_share() {
    let mut teams = Teams::new(8, json!([{"namespace": "g", "guaranteed": 3}, {"namespace": "l", "guaranteed": 4}]));
    [("l", 6), ("m", 2)].into_iter().for_each(|(namespace, pods)| teams.flood(namespace, pods));
    teams.serve();
    teams.flood("g", 5);
    assert_eq!(namespaces(&teams.victims()), "llm");
}

#[test]
fn a_higher_priority_spares_the_small_team_and_at_its_max_evicts_its_own() {
    let mut teams = Teams::new(8, json!([{"namespace": "s", "max": 2}]));
    [("l", 6), ("s", 2)].into_iter().for_each(|(namespace, pods)| teams.flood(namespace, pods));
    teams.serve();
    [9, 9].into_iter().for_each(|priority| drop(teams.add("u", priority)));
    assert_eq!(namespaces(&teams.victims()), "ll");
    teams.add("s", 5);
    assert_eq!(namespaces(&teams.victims()), "lls");
}

#[test]
fn no_two_namespaces_preempt_each_other_in_turn() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let shares = ["x", "y", "z"]
            .map(|namespace| json!({"namespace": namespace, "guaranteed": random.u8(..6), "weight": random.u8(1..4)}));
        let (mut teams, mut evicted) = (Teams::new(6, json!(shares)), Vec::new());
        teams.flood("x", 6);
        teams.serve();
        ["y", "z", "x"].into_iter().for_each(|namespace| teams.flood(namespace, random.usize(..5)));
        // Each victim is replaced at once. Whoever got a victim's seat must keep it.
        for _ in 0..8 {
            for victim in teams.victims() {
                teams.end(teams.holders.iter().position(|name| *name == victim).unwrap());
                teams.add(&victim[..1], 0);
                evicted.push(victim);
            }
            teams.serve();
        }
        assert!(
            evicted.len() <= 6 && evicted.iter().all(|name| name.as_str() < "x0006") && teams.victims().is_empty(),
            "seed {seed}: {evicted:?}"
        );
    }
}
