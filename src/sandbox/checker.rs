//! Judges a history of pods and Holds. It reads their JSON itself and shares no code with the
//! allocator, so that a mistake there cannot hide here.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;

/// Every change to pods and Holds, in any order. etcd's revisions put them back in the true one.
#[derive(Default)]
pub struct History {
    pools: HashMap<String, Rules>,
    changes: Vec<(u64, Change)>,
}

/// What a sound history contained.
#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    /// Pods that were bound with units.
    pub pods: usize,
    /// The times that a unit went from no pod to some pod. Sharers who join it do not count.
    pub allocations: usize,
    /// The most units that were in use at once.
    pub peak: usize,
}

#[derive(Default)]
struct Rules {
    per_node: bool,
    per_host: bool,
    shareable: bool,
    /// The largest that the pool has had.
    capacity: usize,
    per_namespace: Option<usize>,
}

enum Change {
    /// By UID: what the pod uses from now on.
    Pod(String, Vec<Use>),
    /// By name: the unit that the Hold keeps from now on, and the pods or Claim for whom.
    Hold(String, Option<(Unit, Vec<String>)>),
    Violation(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Unit {
    pool: String,
    /// Empty unless each node has its own units.
    node: String,
    device: String,
}

#[derive(Debug, PartialEq)]
struct Use {
    unit: Unit,
    namespace: String,
    /// Pods may share a unit only if this is the same for them.
    holder: String,
    /// Whom the unit's Hold must name.
    ticket: String,
}

impl History {
    /// Judges this Pool's units from now on. Tell it again when the pool's units change.
    pub fn add_pool(&mut self, pool: &Value) {
        let spec = &pool["spec"];
        let rules = self.pools.entry(text(&pool["metadata"]["name"]).into()).or_default();
        let number = |value: &Value| value.as_u64().map(|number| number as usize);
        let capacity = number(&spec["capacity"]).or(spec["devices"].as_array().map(Vec::len));
        *rules = Rules {
            per_node: spec["scope"] == "Node",
            per_host: spec["countPer"] == "Node",
            shareable: spec["shareable"] == true,
            capacity: capacity.unwrap_or(usize::MAX).max(rules.capacity),
            per_namespace: number(&spec["maxPerNamespace"]),
        };
    }

    /// A pod may name one Claim at most, and then asks for none of that Claim's pool by limit.
    pub fn add_pod(&mut self, revision: u64, pod: &Value, deleted: bool) {
        let ended = deleted || matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed");
        let uses = if ended || pod["spec"]["nodeName"].is_null() { Ok(Vec::new()) } else { self.uses(pod) };
        let uid = text(&pod["metadata"]["uid"]).into();
        self.changes.push((revision, uses.map_or_else(Change::Violation, |uses| Change::Pod(uid, uses))));
    }

    pub fn add_hold(&mut self, revision: u64, hold: &Value, deleted: bool) {
        let spec = &hold["spec"];
        let kept = (!deleted && spec["freeAt"].is_null()).then(|| {
            let node = if spec["scope"] == "Node" { text(&spec["nodeName"]) } else { "" };
            let unit =
                Unit { pool: text(&spec["pool"]).into(), node: node.into(), device: text(&spec["device"]).into() };
            let tickets = match text(&spec["holderKind"]) {
                "Claim" => vec![claim(text(&spec["holder"]["namespace"]), text(&spec["holder"]["name"]))],
                "Node" => items(&spec["pods"]).map(|pod| text(&pod["uid"]).into()).collect(),
                _ => vec![text(&spec["holder"]["uid"]).into()],
            };
            (unit, tickets)
        });
        self.changes.push((revision, Change::Hold(text(&hold["metadata"]["name"]).into(), kept)));
    }

    fn uses(&self, pod: &Value) -> Result<Vec<Use>, String> {
        let (meta, node) = (&pod["metadata"], text(&pod["spec"]["nodeName"]));
        let (namespace, name) = (text(&meta["namespace"]), text(&meta["name"]));
        let mut uses = Vec::new();
        for (pool, rules) in &self.pools {
            let limit = format!("berth.dev/{pool}");
            let amounts = items(&pod["spec"]["containers"]).map(|container| &container["resources"]["limits"][&limit]);
            let asked: usize = amounts.filter_map(|amount| text(amount).parse::<usize>().ok()).sum();
            let given = text(&meta["annotations"][format!("devices.berth.dev/{pool}")]);
            let devices: BTreeSet<&str> = given.split_terminator(',').collect();
            if asked > 0 && asked != devices.len() {
                return Err(format!("pod {name} asked for {asked} of {pool} and was bound with {given:?}"));
            }
            let (own, uid) = (format!("pod {namespace}/{name}"), text(&meta["uid"]).to_owned());
            let claim = claim(namespace, text(&meta["annotations"]["berth.dev/claims"]));
            let (holder, ticket) = match asked {
                0 if rules.shareable => (claim.clone(), claim),
                0 => (own, claim),
                _ if rules.per_host => (format!("node {node}"), uid),
                _ => (own, uid),
            };
            let node = if rules.per_node { node } else { "" };
            uses.extend(devices.into_iter().map(|device| Use {
                unit: Unit { pool: pool.clone(), node: node.into(), device: device.into() },
                namespace: namespace.into(),
                holder: holder.clone(),
                ticket: ticket.clone(),
            }));
        }
        Ok(uses)
    }

    /// Replays the history up to `last`. The error lists each violation with its revision.
    pub fn verdict(&mut self, last: u64) -> Result<Tally, String> {
        self.changes.sort_by_key(|(revision, _)| *revision);
        let mut replay = Replay::default();
        let mut violations = Vec::new();
        for (revision, change) in self.changes.iter().take_while(|(revision, _)| *revision <= last) {
            let found = replay.step(change, &self.pools);
            violations.extend(found.into_iter().map(|violation| format!("at revision {revision}: {violation}")));
        }
        if violations.is_empty() { Ok(replay.tally) } else { Err(violations[..violations.len().min(20)].join("\n")) }
    }
}

#[derive(Default)]
struct Replay<'a> {
    pods: HashMap<&'a str, &'a [Use]>,
    holds: HashMap<&'a str, &'a (Unit, Vec<String>)>,
    in_use: BTreeMap<&'a Unit, Vec<&'a Use>>,
    tally: Tally,
}

impl<'a> Replay<'a> {
    fn step(&mut self, change: &'a Change, pools: &HashMap<String, Rules>) -> Vec<String> {
        match change {
            Change::Violation(violation) => vec![violation.clone()],
            Change::Hold(name, kept) => {
                let before = match kept {
                    Some(kept) => self.holds.insert(name, kept),
                    None => self.holds.remove(name.as_str()),
                };
                let users = before.and_then(|(unit, _)| self.in_use.get(unit)).into_iter().flatten();
                users.filter_map(|each| self.unbacked(each)).collect()
            }
            Change::Pod(uid, uses) if self.pods.get(uid.as_str()).copied().unwrap_or_default() == uses => Vec::new(),
            Change::Pod(uid, uses) => {
                for old in self.pods.remove(uid.as_str()).unwrap_or_default() {
                    self.in_use.entry(&old.unit).or_default().retain(|each| !std::ptr::eq(*each, old));
                }
                self.in_use.retain(|_, users| !users.is_empty());
                if !uses.is_empty() {
                    self.pods.insert(uid, uses);
                    self.tally.pods += 1;
                }
                for new in uses {
                    let users = self.in_use.entry(&new.unit).or_default();
                    self.tally.allocations += usize::from(users.is_empty());
                    users.push(new);
                }
                self.tally.peak = self.tally.peak.max(self.in_use.len());
                let judge = |new: &Use| [self.overdrawn(new, &pools[&new.unit.pool]), self.unbacked(new)];
                uses.iter().flat_map(judge).flatten().collect()
            }
        }
    }

    fn overdrawn(&self, new: &Use, rules: &Rules) -> Option<String> {
        let Use { unit, holder, namespace, .. } = new;
        if let Some(other) = self.in_use[unit].iter().find(|other| other.holder != *holder) {
            return Some(format!("{unit:?} has two holders: {} and {holder}", other.holder));
        }
        let of_pool = || self.in_use.iter().filter(|(each, _)| each.pool == unit.pool);
        let used = of_pool().filter(|(each, _)| each.node == unit.node).count();
        let by_namespace = of_pool().filter(|(_, users)| users.iter().any(|user| user.namespace == *namespace)).count();
        if used > rules.capacity {
            Some(format!("pool {} has {used} units in use, above its capacity", unit.pool))
        } else if rules.per_namespace.is_some_and(|most| by_namespace > most) {
            Some(format!("namespace {namespace} uses {by_namespace} of pool {}, above its limit", unit.pool))
        } else {
            None
        }
    }

    /// A unit in use with no Hold is one that could be given twice, even if it happened not to be.
    fn unbacked(&self, each: &Use) -> Option<String> {
        let backed = self.holds.values().any(|(unit, tickets)| *unit == each.unit && tickets.contains(&each.ticket));
        (!backed).then(|| format!("{} uses {:?} without a Hold", each.holder, each.unit))
    }
}

fn claim(namespace: &str, name: &str) -> String {
    format!("claim {namespace}/{name}")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Binds one pod after another, each with a Hold of its own on the device.
    fn verdict(spec: Value, given: &[&str]) -> Result<Tally, String> {
        let mut history = History::default();
        history.add_pool(&json!({"metadata": {"name": "p"}, "spec": spec}));
        for (uid, device) in (0..).zip(given) {
            let name = uid.to_string();
            let spec = json!({"pool": "p", "device": device, "holder": {"uid": name}});
            let metadata = json!({"name": name, "uid": name, "annotations": {"devices.berth.dev/p": device}});
            let containers = json!([{"resources": {"limits": {"berth.dev/p": "1"}}}]);
            let pod = json!({"metadata": metadata, "spec": {"nodeName": "n", "containers": containers}});
            history.add_pod(2 * uid + 1, &pod, false);
            history.add_hold(2 * uid, &json!({"metadata": {"name": name}, "spec": spec}), false);
        }
        history.verdict(u64::MAX)
    }

    #[test]
    fn finds_each_kind_of_overdraft() {
        assert_eq!(verdict(json!({"capacity": 2}), &["0", "1"]), Ok(Tally { pods: 2, allocations: 2, peak: 2 }));
        for (spec, given, expected) in [
            (json!({"capacity": 2}), ["0", "0"], "two holders"),
            (json!({"capacity": 1}), ["0", "1"], "above its capacity"),
            (json!({"capacity": 2, "maxPerNamespace": 1}), ["0", "1"], "above its limit"),
            (json!({"capacity": 2}), ["0", ""], "asked for 1"),
        ] {
            assert!(verdict(spec, &given).unwrap_err().contains(expected), "{expected}");
        }
    }
}
