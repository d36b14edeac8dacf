//! Turns a change in the pools' facts into the few pods whose deadline it may have moved.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::verdict::units_of;
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::api::taint::Taint;
use crate::facts::Change;
use crate::facts::Facts;
use crate::hash::{HashMap, HashSet, hash_of};

/// What a taint can cover: a pool, perhaps narrowed to a node or a device. It is kept as a hash
/// to save memory; a collision only has a pod looked at once too often.
type Place = u64;

fn place(pool: &str, node: &str, device: &str) -> Place {
    hash_of((pool, node, device))
}

#[derive(Default)]
pub struct Tracker {
    /// Each pool's taints that can evict, as last seen.
    taints: HashMap<Name, HashSet<(Taint, Option<Timestamp>)>>,
    /// Each place with the UID of each pod in it.
    occupants: BTreeSet<(Place, Name)>,
    places: HashMap<Name, Box<[Place]>>,
}

impl Tracker {
    pub fn touched_by(&mut self, change: &Change, facts: &Facts) -> Vec<ObjectRef> {
        let pods = match change {
            Change::Pod(pod) => vec![pod.clone()],
            Change::Claim(claim) => facts.claims.find(claim).map(|claim| claim.status.pods.clone()).unwrap_or_default(),
            Change::Taints(pool) => return self.under_changed_taints(pool, facts),
            _ => Vec::new(),
        };
        pods.iter().for_each(|pod| self.locate(&pod.uid, facts));
        pods
    }

    fn locate(&mut self, uid: &Name, facts: &Facts) {
        for old in self.places.remove(uid).into_iter().flatten() {
            self.occupants.remove(&(old, uid.clone()));
        }
        let Some(pod) = facts.pods.get(uid) else { return };
        let places = units_of(facts, pod).flat_map(|(hold, _)| {
            let (node, device) = (pod.node.as_str(), hold.device.as_str());
            [("", ""), (node, ""), ("", device), (node, device)].map(|(node, device)| place(&hold.pool, node, device))
        });
        let places: Box<[Place]> = places.filter(|place| self.occupants.insert((*place, uid.clone()))).collect();
        if !places.is_empty() {
            self.places.insert(uid.clone(), places);
        }
    }

    fn under_changed_taints(&mut self, pool: &Name, facts: &Facts) -> Vec<ObjectRef> {
        let active = facts.pools.get(pool).into_iter().flat_map(|pool| &pool.taints);
        let evicting = active.filter(|active| active.taint.keeps_off());
        let new: HashSet<_> = evicting.map(|active| (active.taint.clone(), active.since)).collect();
        let old = self.taints.remove(pool).unwrap_or_default();
        let mut uids = HashSet::default();
        for (taint, _) in old.symmetric_difference(&new) {
            let covered = place(pool, &taint.node_name, &taint.device);
            let from_there = self.occupants.range((covered, Name::default())..);
            uids.extend(from_there.take_while(|(place, _)| *place == covered).map(|(_, uid)| uid));
        }
        if !new.is_empty() {
            self.taints.insert(pool.clone(), new);
        }
        uids.into_iter().filter_map(|uid| Some(facts.pods.get(uid)?.object.clone())).collect()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.taints.is_empty() && self.occupants.is_empty() && self.places.is_empty()
    }
}
