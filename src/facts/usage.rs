//! Running totals of one pool's Holds, so that no answer has to visit them.

use std::sync::Arc;

use rangemap::RangeSet;

use super::inventory::Inventory;
use crate::Name;
use crate::api::hold::{HoldSpec, HolderKind};
use crate::api::pool::{PoolSpec, Scope};
use crate::api::team::{self, Tree};
use crate::hash::HashMap;

#[derive(Debug)]
pub struct Usage {
    scope: Scope,
    pub inventory: Inventory,
    /// Set while a licence server limits the pool too.
    pub ceiling: Option<Ceiling>,
    domains: HashMap<Name, Domain>,
    /// Units held or resting.
    pub used: i64,
    pub resting: i64,
    by_node: HashMap<Name, i64>,
    tree: Arc<Tree>,
    by_team: HashMap<Name, i64>,
    /// The Holds that each node has for its pods to share.
    shared_by_node: HashMap<Name, Vec<Name>>,
    /// Devices that Claims took while the pool was cluster-wide, before it was made again with
    /// scope Node. They could be on any domain.
    pub unplaced: Vec<Name>,
    /// Those of their units that have no name to avoid them by.
    unplaced_tokens: i64,
}

/// The most units that may be held, by a licence server's count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ceiling {
    pub now: i64,
    /// If nobody outside the cluster had a seat.
    pub at_best: i64,
}

#[derive(Debug, Default)]
struct Domain {
    taken: RangeSet<u32>,
    taken_count: i64,
    /// In units. Every Hold counts against the capacity, even one on a unit that was removed.
    holds: i64,
    /// Further Holds on a taken unit, from a time when the pool had another scope.
    repeats: Vec<u32>,
}

impl Usage {
    pub fn new<'a>(spec: &PoolSpec, holds: impl IntoIterator<Item = (&'a Name, &'a HoldSpec)>) -> Self {
        let mut usage = Self {
            scope: spec.scope,
            inventory: Inventory::of(spec),
            ceiling: None,
            domains: HashMap::default(),
            used: 0,
            resting: 0,
            by_node: HashMap::default(),
            tree: spec.division.tree.clone(),
            by_team: HashMap::default(),
            shared_by_node: HashMap::default(),
            unplaced: Vec::new(),
            unplaced_tokens: 0,
        };
        holds.into_iter().for_each(|(name, hold)| usage.add(name, hold));
        usage
    }

    /// The domain from which a pod on `node` is served.
    pub fn domain<'a>(&self, node: &'a str) -> &'a str {
        if self.scope == Scope::Node { node } else { "" }
    }

    /// Whether the pool still offers the unit that this Hold is on.
    pub fn offers(&self, hold: &HoldSpec) -> bool {
        let is_offered = match self.inventory {
            Inventory::Tokens(_) => hold.count.is_some(),
            _ => self.inventory.number(self.domain(&hold.node_name), &hold.device).is_some(),
        };
        hold.scope == self.scope && is_offered
    }

    /// The units that may still be taken, leaving out the numbers in `avoid`. Negative if more
    /// are held than the pool now offers.
    pub fn free(&self, domain: &str, avoid: &[u32]) -> i64 {
        self.ceiling.map_or(i64::MAX, |ceiling| ceiling.now - self.used).min(self.free_of_its_own(domain, avoid))
    }

    /// The most that one holder could ever have there.
    pub fn most(&self, domain: &str) -> i64 {
        self.ceiling.map_or(i64::MAX, |ceiling| ceiling.at_best.max(0)).min(self.inventory.capacity(domain).into())
    }

    fn free_of_its_own(&self, domain: &str, avoid: &[u32]) -> i64 {
        let capacity = i64::from(self.inventory.capacity(domain)) - self.unplaced_tokens;
        let Some(domain) = self.domains.get(domain) else { return capacity - avoid.len() as i64 };
        let avoided = avoid.iter().filter(|number| !domain.taken.contains(number)).count() as i64;
        capacity - domain.holds.max(domain.taken_count + avoided)
    }

    /// The numbers of the units that have no Hold, lowest first.
    pub fn untaken(&self, domain: &str) -> impl Iterator<Item = u32> + use<> {
        let all = 0..if let Inventory::Tokens(_) = self.inventory { 0 } else { self.inventory.capacity(domain) };
        let gaps =
            self.domains.get(domain).map_or_else(|| vec![all.clone()], |domain| domain.taken.gaps(&all).collect());
        gaps.into_iter().flatten()
    }

    pub fn is_taken(&self, domain: &str, number: u32) -> bool {
        self.domains.get(domain).is_some_and(|domain| domain.taken.contains(&number))
    }

    /// Whether some Hold on the domain is on no unit that the pool offers. Unique names alone
    /// then no longer keep the count within the capacity.
    pub fn has_leftovers(&self, domain: &str) -> bool {
        !self.unplaced.is_empty() || self.domains.get(domain).is_some_and(|domain| domain.holds > domain.taken_count)
    }

    pub fn used_from(&self, node: &str) -> i64 {
        self.by_node.get(node).copied().unwrap_or(0)
    }

    pub fn used_by(&self, team: &str) -> i64 {
        self.by_team.get(team).copied().unwrap_or(0)
    }

    /// Those that hold any, at every level.
    pub fn teams(&self) -> impl Iterator<Item = (&Name, i64)> {
        self.by_team.iter().map(|(team, units)| (team, *units))
    }

    pub fn namespaces(&self) -> impl Iterator<Item = (&Name, i64)> {
        self.teams().filter(|(team, _)| team::name_in(team).is_none())
    }

    /// Those for which the Hold counts.
    pub fn teams_of<'a>(&'a self, hold: &'a HoldSpec) -> Vec<&'a Name> {
        teams_of(hold, &self.tree)
    }

    /// The names of the Holds that pods on this node share.
    pub fn shared_on(&self, node: &str) -> &[Name] {
        self.shared_by_node.get(node).map_or(&[], Vec::as_slice)
    }

    pub fn add(&mut self, name: &Name, hold: &HoldSpec) {
        self.count(hold, hold.units());
        if is_shared(hold) {
            let names = self.shared_by_node.entry(hold.node_name.clone()).or_default();
            names.insert(names.partition_point(|each| each < name), name.clone());
        }
        let key = self.domain(&hold.node_name);
        if self.scope == Scope::Node && key.is_empty() {
            return self.unplaced.push(hold.device.clone());
        }
        let domain =
            self.domains.entry(if key.is_empty() { Name::default() } else { hold.node_name.clone() }).or_default();
        domain.holds += hold.units();
        match self.inventory.number(key, &hold.device) {
            Some(number) if domain.taken.contains(&number) => domain.repeats.push(number),
            Some(number) => {
                domain.taken.insert(number..number + 1);
                domain.taken_count += 1;
            }
            None => {}
        }
    }

    pub fn remove(&mut self, name: &Name, hold: &HoldSpec) {
        self.count(hold, -hold.units());
        if let Some(names) = self.shared_by_node.get_mut(&hold.node_name) {
            names.retain(|each| each != name);
            if names.is_empty() {
                self.shared_by_node.remove(&hold.node_name);
            }
        }
        let key = self.domain(&hold.node_name);
        let Some(domain) = self.domains.get_mut(key) else {
            return self.unplaced.retain(|device| *device != hold.device);
        };
        domain.holds -= hold.units();
        if domain.holds <= 0 {
            self.domains.remove(key);
        } else if let Some(number) = self.inventory.number(key, &hold.device) {
            if let Some(repeat) = domain.repeats.iter().position(|each| *each == number) {
                domain.repeats.swap_remove(repeat);
            } else {
                domain.taken.remove(number..number + 1);
                domain.taken_count -= 1;
            }
        }
    }

    fn count(&mut self, hold: &HoldSpec, step: i64) {
        let tally = |totals: &mut HashMap<Name, i64>, key: &Name| {
            let total = totals.entry(key.clone()).or_default();
            *total += step;
            if *total == 0 {
                totals.remove(key);
            }
        };
        let is_nameless = hold.count.is_some() || matches!(self.inventory, Inventory::Tokens(_));
        if is_nameless && self.scope == Scope::Node && hold.node_name.is_empty() {
            self.unplaced_tokens += step;
        }
        self.used += step;
        if hold.is_resting() {
            self.resting += step;
        }
        tally(&mut self.by_node, &hold.node_name);
        for team in teams_of(hold, &self.tree) {
            tally(&mut self.by_team, team);
        }
    }
}

fn is_shared(hold: &HoldSpec) -> bool {
    hold.holder_kind == HolderKind::Node && !hold.is_resting()
}

/// A shared unit counts once for each team that uses it.
fn teams_of<'a>(hold: &'a HoldSpec, tree: &'a Tree) -> Vec<&'a Name> {
    let users = hold.users().iter().chain(hold.claim());
    let mut teams = Vec::from_iter(users.flat_map(|user| tree.lineage(&user.namespace)));
    teams.sort();
    teams.dedup();
    teams
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn tokens_that_a_claim_took_from_any_node_count_on_every_node() {
        let hold = HoldSpec { device: "tokens-a".into(), count: Some(70), ..HoldSpec::default() };
        let spec = PoolSpec { scope: Scope::Node, tokens: Some(100), ..PoolSpec::default() };
        let mut usage = Usage::new(&spec, [(&hold.name(), &hold)]);
        assert_eq!(usage.free("n", &[]), 30);
        usage.remove(&hold.name(), &hold);
        assert_eq!(usage.free("n", &[]), 100);
    }

    #[test]
    fn agrees_with_counting_the_holds() {
        let mut random = fastrand::Rng::with_seed(2);
        let spec = PoolSpec { capacity: Some(6), ..PoolSpec::default() };
        let mut usage = Usage::new(&spec, []);
        // Holds from a larger pool, and from one whose scope was Node, are among them.
        let mut held = BTreeSet::new();
        for _ in 0..3_000 {
            let (number, node) = (random.u32(0..8), ["", "", "old"][random.usize(..3)]);
            let scope = if node.is_empty() { Scope::Cluster } else { Scope::Node };
            let hold =
                HoldSpec { scope, device: number.to_string().into(), node_name: node.into(), ..HoldSpec::default() };
            if held.remove(&(number, node)) {
                usage.remove(&hold.name(), &hold);
            } else if random.u8(..3) == 0 {
                held.insert((number, node));
                usage.add(&hold.name(), &hold);
            }
            let untaken: Vec<u32> = (0..6).filter(|number| !held.iter().any(|(each, _)| each == number)).collect();
            let usable = untaken.iter().filter(|number| **number != 3).count() as i64;
            assert_eq!(Vec::from_iter(usage.untaken("").take(99)), untaken);
            assert_eq!(usage.free("", &[3]), usable.min(6 - held.len() as i64));
            assert_eq!(usage.used as usize, held.len());
        }
    }
}
