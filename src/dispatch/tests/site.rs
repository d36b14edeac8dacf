//! A pool `seats` that several teams share. Each pod's name starts with its namespace, which is one letter.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::Name;
use crate::api::Claim;
use crate::dispatch::testing::{World, gated, pod, with};
use crate::plan::bookings::{Doubt, book};
use crate::plan::{Outlook, VictimHints};

pub struct Site {
    pub world: World,
    pub pods: BTreeMap<String, Value>,
    /// In the order in which they started.
    pub holders: Vec<String>,
    claims: u64,
}

/// It ends at once when it is told to.
pub fn ask(name: &str, count: u32) -> Value {
    let pod = with(pod(name, &[("seats", count)]), "metadata", "namespace", name[..1].into());
    with(pod, "spec", "terminationGracePeriodSeconds", 0.into())
}

pub fn ranked(pod: Value, priority: i32) -> Value {
    with(pod, "spec", "priority", priority.into())
}

pub fn noted(mut pod: Value, key: &str, value: impl ToString) -> Value {
    pod["metadata"]["annotations"][format!("berth.dev/{key}")] = value.to_string().into();
    pod
}

/// The pods `NAME-0` and so on, with one seat each.
pub fn gang(name: &str, size: usize) -> Vec<Value> {
    (0..size).map(|number| member(name, size, number)).collect()
}

pub fn member(gang: &str, size: usize, number: usize) -> Value {
    noted(noted(ask(&format!("{gang}-{number}"), 1), "gang", gang), "gang-size", size)
}

pub fn in_seconds(seconds: i64) -> Timestamp {
    Timestamp::from_second(crate::clock::now().as_second() + seconds).unwrap()
}

impl Site {
    pub fn new(spec: Value) -> Self {
        let mut world = World::new(&["a"]);
        crate::clock::stop_at(in_seconds(0));
        world.pool("seats", spec);
        Self { world, pods: BTreeMap::new(), holders: Vec::new(), claims: 0 }
    }

    /// Each of the letters is one of its namespaces.
    pub fn team(&mut self, name: &str, letters: &str, parent: &str) -> &mut Self {
        let spec = json!({"namespaces": Vec::from_iter(letters.chars()), "parent": parent});
        let team = serde_json::from_value(json!({"metadata": {"name": name, "uid": name}, "spec": spec})).unwrap();
        self.world.state.edit().apply_team(team);
        self.world.state.edit().regroup();
        self
    }

    pub fn add(&mut self, pods: impl IntoIterator<Item = Value>) -> &mut Self {
        for pod in pods {
            let pod = self.world.apply(if pod["spec"]["schedulingGates"].is_null() { gated(pod) } else { pod });
            self.pods.insert(pod["metadata"]["name"].as_str().unwrap().into(), pod);
        }
        self
    }

    /// Adds so many pods of one seat each.
    pub fn flood(&mut self, namespace: &str, pods: usize) -> &mut Self {
        let from = self.pods.len();
        self.add((from..from + pods).map(|number| ask(&format!("{namespace}{number:04}"), 1)))
    }

    pub fn serve(&mut self) -> Vec<String> {
        self.world.served_at = Some(crate::clock::now());
        let served = self.world.serve_called(&self.pods);
        self.holders.extend(served.clone());
        served
    }

    pub fn after(&mut self, seconds: u64) -> Vec<String> {
        self.world.woken_after(seconds);
        self.serve()
    }

    pub fn end(&mut self, name: &str) -> &mut Self {
        self.holders.retain(|holder| holder != name);
        self.world.end(name);
        self
    }

    /// Ends the namespace's oldest holder.
    pub fn end_one_of(&mut self, namespace: &str) -> &mut Self {
        let name = self.holders.iter().find(|name| name.starts_with(namespace)).unwrap().clone();
        self.end(&name)
    }

    pub fn line(&self) -> Vec<&str> {
        self.world.state.waiting_for("seats").map(|waiter| waiter.object().name.as_str()).collect()
    }

    /// Once the scheduler has tried every single pod that waits.
    pub fn victims(&mut self) -> Vec<String> {
        self.world.woken();
        let singles = self
            .world
            .state
            .dispatch
            .waiters()
            .filter(|waiter| waiter.needs_scheduler() && waiter.shape.gang.is_none());
        for name in Vec::from_iter(singles.map(|waiter| waiter.object().name.to_string())) {
            let open = self.world.apply(with(self.pods[&name].clone(), "spec", "schedulingGates", Value::Null));
            assert!(self.world.filter(&open).is_err());
        }
        let preemptors = self.world.state.choose_victims(&VictimHints::default()).preemptors;
        let mut victims =
            Vec::from_iter(preemptors.iter().flat_map(|each| &each.victims).map(|each| each.object().name.to_string()));
        victims.sort();
        victims
    }

    /// An Immediate Claim, with more of its metadata.
    pub fn claim(&mut self, name: &str, metadata: Value, mut spec: Value, status: Value) -> std::sync::Arc<Claim> {
        self.claims += 1;
        let mut claim = json!({"metadata": {"namespace": name[..1], "name": name, "uid": name, "creationTimestamp": in_seconds(0)}});
        claim["metadata"]["resourceVersion"] = (1_000_000 + self.claims).to_string().into();
        metadata.as_object().unwrap().iter().for_each(|(field, value)| claim["metadata"][field] = value.clone());
        spec["pool"] = "seats".into();
        spec.as_object_mut().unwrap().entry("allocationMode").or_insert("Immediate".into());
        (claim["spec"], claim["status"]) = (spec, status);
        self.world.state.edit().apply_claim(serde_json::from_value(claim).unwrap(), self.world.now);
        self.world.state.claims.get(&name[..1].into(), &name.into()).unwrap().clone()
    }

    /// A loan that has these units, for so many seconds from now.
    pub fn lend(&mut self, name: &str, units: &[&str], seconds: i64) -> std::sync::Arc<Claim> {
        let allocated = json!([{"type": "Allocated", "status": "True", "lastTransitionTime": in_seconds(0), "reason": "Allocated", "message": ""}]);
        for unit in units {
            let holder = json!({"namespace": name[..1], "name": name, "uid": name});
            let spec =
                json!({"pool": "seats", "scope": "Cluster", "device": unit, "holderKind": "Claim", "holder": holder});
            let metadata = json!({"name": format!("seats.{unit}"), "uid": unit, "resourceVersion": "1"});
            let hold = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
            self.world.state.edit().apply_hold(hold, self.world.now);
        }
        let status = json!({"devices": units, "expiresAt": in_seconds(seconds), "conditions": allocated});
        self.claim(name, json!({}), json!({"count": units.len(), "holdSeconds": seconds}), status)
    }

    /// As the allocator would. Times are seconds from now.
    pub fn book(&mut self, name: &str, count: u32, from: i64, seconds: i64) -> Result<Vec<Name>, Doubt> {
        let spec = json!({"count": count, "notBefore": in_seconds(from), "holdSeconds": seconds});
        let claim = self.claim(name, json!({}), spec.clone(), json!({}));
        let units = book(&Outlook::unplanned(&self.world.state, crate::clock::now()), &claim, in_seconds(from))?;
        self.claim(name, json!({}), spec, json!({"bookedDevices": units}));
        Ok(units)
    }
}

pub fn namespaces(names: &[String]) -> String {
    names.iter().map(|name| &name[..1]).collect()
}
