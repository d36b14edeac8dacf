//! The cache of Claims, indexed by the pods that use them.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::asker::Asker;
use super::{Change, Facts};
use crate::Name;
use crate::api::Claim;
use crate::api::claim::{AllocationMode, ClaimSpec, EditedAsk};
use crate::api::hold::HoldSpec;
use crate::api::meta::{Meta, ObjectRef, Version};
use crate::hash::{HashMap, HashSet};

/// A namespace and a name.
pub type ClaimKey = (Name, Name);

#[derive(Default)]
pub struct Claims {
    by_key: HashMap<ClaimKey, Arc<Claim>>,
    /// By a pod's UID: the Claims that list it, and when the last of them began to.
    by_pod: HashMap<Name, (Vec<ClaimKey>, Instant)>,
    /// By UID: what each edited Claim asks for, and since when.
    asked: HashMap<Name, EditedAsk>,
    /// By the Claim that repeats: the names of those that Berth has made for it.
    by_series: HashMap<ClaimKey, BTreeSet<Name>>,
    /// The newest version that the watch has delivered.
    watched: Version,
}

impl Claim {
    pub fn key(&self) -> ClaimKey {
        (self.metadata.namespace.clone(), self.metadata.name.clone())
    }

    pub fn is_allocated(&self) -> bool {
        !self.status.devices.is_empty()
    }

    pub fn is_immediate(&self) -> bool {
        self.spec.allocation_mode == AllocationMode::Immediate
    }

    /// A booking waits only from its time, and an edited Claim from the edit that its status tells of.
    pub fn in_line_since(&self) -> jiff::Timestamp {
        let edited = self.status.asked.as_ref().map(|asked| asked.since);
        self.metadata.creation_timestamp.max(self.spec.not_before).max(edited).unwrap_or_default()
    }

    fn ask_digest(&self) -> Name {
        let ClaimSpec { pool, count, allocation_mode, selector, not_before, same, .. } = &self.spec;
        let same = same.concat();
        crate::api::keys::digest(format!("{pool}/{count}/{allocation_mode:?}/{not_before:?}/{selector}{same}"), 12)
            .into()
    }

    pub fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether the status names this Hold, which is what makes it the Claim's for good.
    pub fn has_committed(&self, hold: &HoldSpec) -> bool {
        hold.pool == self.spec.pool
            && hold.node_name == self.status.node_name
            && self.status.devices.contains(&hold.device)
    }
}

impl Claims {
    pub fn get(&self, namespace: &Name, name: &Name) -> Option<&Arc<Claim>> {
        self.by_key.get(&(namespace.clone(), name.clone()))
    }

    /// This very Claim, not a namesake.
    pub fn find(&self, claim: &ObjectRef) -> Option<&Arc<Claim>> {
        self.get(&claim.namespace, &claim.name).filter(|found| found.metadata.uid == claim.uid)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.by_key.values()
    }

    /// The other Claims of its loan that have not ended.
    pub fn parts_beside<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Arc<Claim>> {
        let parts = claim.other_parts().filter_map(|name| self.get(&claim.metadata.namespace, &name));
        parts.filter(|part| part.spec.part_of == claim.spec.part_of && !part.is_deleted() && !part.is_expired())
    }

    /// The times of a recurring booking that have not ended, the soonest first.
    pub fn times_of(&self, series: &Claim) -> Vec<&Arc<Claim>> {
        let names = self.by_series.get(&series.key()).into_iter().flatten();
        let times = names.filter_map(|name| self.get(&series.metadata.namespace, name));
        let mut times = Vec::from_iter(times.filter(|time| !time.is_deleted() && !time.is_expired()));
        times.sort_by_key(|time| time.spec.not_before);
        times
    }

    fn follow_series(&mut self, old: Option<&Claim>, new: Option<&Claim>) {
        let entry = |claim: Option<&Claim>| {
            let Meta { namespace, name, annotations, .. } = &claim?.metadata;
            Some(((namespace.clone(), annotations.series.clone()?), name.clone()))
        };
        if let Some((series, name)) = entry(old)
            && self.by_series.get_mut(&series).is_some_and(|names| names.remove(&name) && names.is_empty())
        {
            self.by_series.remove(&series);
        }
        if let Some((series, name)) = entry(new) {
            self.by_series.entry(series).or_default().insert(name);
        }
    }

    /// For its status, once it has been edited while it had no units.
    pub fn asked(&self, claim: &Claim) -> Option<&EditedAsk> {
        self.asked.get(&claim.metadata.uid)
    }

    /// It counts an edit that the status has yet to tell of, so that no old Claim passes anyone by asking for something else.
    pub fn in_line_since(&self, claim: &Claim) -> jiff::Timestamp {
        claim.in_line_since().max(self.asked(claim).map(|asked| asked.since).unwrap_or_default())
    }

    fn follow_edit(&mut self, old: Option<&Claim>, new: Option<&Claim>) {
        let known = old.and_then(|old| self.asked.remove(&old.metadata.uid));
        let Some(new) = new.filter(|new| new.metadata.generation > 1 && !new.is_allocated()) else { return };
        let (digest, old) = (new.ask_digest(), old.filter(|old| old.metadata.uid == new.metadata.uid));
        let is_unchanged = old
            .map_or(new.status.observed_generation == Some(new.metadata.generation), |old| old.ask_digest() == digest);
        let stored = new.status.asked.clone().into_iter().chain(known).find(|asked| asked.digest == digest);
        let since =
            if is_unchanged { new.metadata.creation_timestamp.unwrap_or_default() } else { crate::clock::now() };
        self.asked.insert(new.metadata.uid.clone(), stored.unwrap_or(EditedAsk { digest, since }));
    }

    /// The Claims whose status lists this pod.
    pub fn of_pod(&self, uid: &str) -> impl Iterator<Item = &Arc<Claim>> {
        self.by_pod.get(uid).into_iter().flat_map(|(keys, _)| keys).filter_map(|key| self.by_key.get(key))
    }

    /// When this replica last saw the pod join a Claim.
    pub fn joined_at(&self, uid: &str) -> Option<Instant> {
        self.by_pod.get(uid).map(|(_, since)| *since)
    }
}

impl Facts {
    /// From the watch.
    pub fn apply_claim(&mut self, claim: Claim, now: Instant) {
        self.claims.watched = self.claims.watched.max(claim.metadata.resource_version);
        self.store_claim(claim, now);
    }

    /// From a reply, which may be ahead of the watch.
    pub fn observe_claim(&mut self, claim: Claim, now: Instant) {
        if claim.metadata.resource_version > self.claims.watched || self.claims.by_key.contains_key(&claim.key()) {
            self.store_claim(claim, now);
        }
    }

    fn store_claim(&mut self, claim: Claim, now: Instant) {
        let known = self.claims.by_key.get(&claim.key());
        if known.is_none_or(|known| known.metadata.resource_version < claim.metadata.resource_version) {
            self.set_claim(&claim.key(), Some(Arc::new(claim)), now);
        }
    }

    /// From the watch.
    pub fn remove_claim(&mut self, meta: &Meta, now: Instant) {
        self.claims.watched = self.claims.watched.max(meta.resource_version);
        self.forget_claim(&meta.to_ref(), now);
    }

    /// This very Claim is known to be gone.
    pub fn forget_claim(&mut self, claim: &ObjectRef, now: Instant) {
        if let Some(key) = self.claims.find(claim).map(|claim| claim.key()) {
            self.set_claim(&key, None, now);
        }
    }

    /// Drops the Claims that a list at `version` did not contain.
    pub fn retain_claims(&mut self, version: Version, listed: impl Fn(&str) -> bool, now: Instant) {
        let missing = |claim: &&Arc<Claim>| claim.metadata.resource_version <= version && !listed(&claim.metadata.uid);
        let gone: Vec<ClaimKey> = self.claims.all().filter(missing).map(|claim| claim.key()).collect();
        gone.iter().for_each(|key| self.set_claim(key, None, now));
        self.claims.watched = version;
    }

    /// Whether the pod runs on this Claim, which is gone, and not on a namesake.
    pub fn is_orphan(&self, pod @ Asker { object, shape, .. }: &Asker, claim: &ObjectRef) -> bool {
        let is_namesake = |each: &Arc<Claim>| each.metadata.name == claim.name && each.metadata.uid != claim.uid;
        pod.is_served()
            && shape.namespace == claim.namespace
            && shape.claims.contains(&claim.name)
            && !self.claims.of_pod(&object.uid).any(is_namesake)
    }

    fn set_claim(&mut self, key: &ClaimKey, new: Option<Arc<Claim>>, now: Instant) {
        let old = match &new {
            Some(new) => self.claims.by_key.insert(key.clone(), new.clone()),
            None => self.claims.by_key.remove(key),
        };
        let pods_of = |claim: &Option<Arc<Claim>>| claim.iter().flat_map(|claim| claim.status.pods.clone()).collect();
        let (before, after): (HashSet<ObjectRef>, HashSet<ObjectRef>) = (pods_of(&old), pods_of(&new));
        for pod in before.difference(&after) {
            if let Some((keys, _)) = self.claims.by_pod.get_mut(&pod.uid) {
                keys.retain(|each| each != key);
                if keys.is_empty() {
                    self.claims.by_pod.remove(&pod.uid);
                }
            }
            self.note(Change::Pod(pod.clone()));
        }
        for pod in after.difference(&before) {
            let (keys, since) = self.claims.by_pod.entry(pod.uid.clone()).or_insert_with(|| (Vec::new(), now));
            keys.push(key.clone());
            *since = now;
            self.note(Change::Pod(pod.clone()));
        }

        self.follow_departure(old.as_deref(), new.as_deref());
        self.note_if_claim_gave_up(old.as_deref(), new.as_deref());
        self.claims.follow_edit(old.as_deref(), new.as_deref());
        self.claims.follow_series(old.as_deref(), new.as_deref());
        self.bookings.replace(old.as_ref(), new.as_ref());
        for claim in old.iter().chain(&new) {
            self.note(Change::Claim(claim.metadata.to_ref()));
        }
        for claim in old.iter().chain(&new) {
            self.note_room(&claim.spec.pool, true);
        }
        if let Some(booking) = old.as_ref().filter(|old| {
            old.is_certain() && new.as_ref().is_none_or(|new| new.status.booked_devices != old.status.booked_devices)
        }) {
            self.note(Change::Bookings(booking.spec.pool.clone()));
        }
    }
}
