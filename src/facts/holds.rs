//! The cache of Holds, indexed by pool and by who uses them.
//!
//! Three things write to it: the watch, replies to this replica's own requests, and reservations
//! for Holds that are about to be created. Versions keep the older from overwriting the newer.

use jiff::Timestamp;
use tokio::time::Instant;

use super::{Change, Facts};
use crate::Name;
use crate::api::Hold;
use crate::api::hold::{HoldSpec, StartCause};
use crate::api::meta::{ObjectRef, Version};
use crate::hash::{HashMap, HashSet};

#[derive(Default)]
pub struct Holds {
    by_name: HashMap<Name, Box<HoldEntry>>,
    by_pool: HashMap<Name, HashSet<Name>>,
    /// By the UID of a pod or a Claim.
    by_user: HashMap<Name, Held>,
    /// By name: the last known version of a Hold that is gone, until the watch has said so too.
    /// A watch that lags would otherwise bring it back, to be cleared all over again.
    buried: HashMap<Name, Version>,
    /// The newest version that the watch has delivered.
    watched: Version,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HoldEntry {
    pub spec: HoldSpec,
    /// Empty for a reservation.
    pub uid: Name,
    pub version: Version,
    pub created: Option<Timestamp>,
    pub cause: Option<StartCause>,
}

struct Held {
    names: Vec<Name>,
    since: Instant,
}

impl HoldEntry {
    pub fn unwritten(spec: &HoldSpec) -> Self {
        Self { spec: spec.clone(), uid: Name::default(), version: Version::default(), created: None, cause: None }
    }

    /// This replica is about to create the Hold.
    pub fn is_reservation(&self) -> bool {
        self.uid.is_empty()
    }
}

impl Holds {
    pub fn get(&self, name: &str) -> Option<&HoldEntry> {
        self.by_name.get(name).map(Box::as_ref)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Name, &HoldEntry)> {
        self.by_name.iter().map(|(name, hold)| (name, hold.as_ref()))
    }

    pub fn of_pool(&self, pool: &str) -> impl Iterator<Item = (&Name, &HoldEntry)> {
        self.by_pool.get(pool).into_iter().flatten().filter_map(|name| Some((name, self.get(name)?)))
    }

    pub fn count_in(&self, pool: &str) -> usize {
        self.by_pool.get(pool).map_or(0, HashSet::len)
    }

    /// The Holds that name this pod or Claim.
    pub fn of_user(&self, uid: &str) -> impl Iterator<Item = (&Name, &HoldEntry)> {
        self.by_user.get(uid).into_iter().flat_map(|held| &held.names).filter_map(|name| Some((name, self.get(name)?)))
    }

    /// When this replica last saw the pod or Claim gain a Hold.
    pub fn gained_at(&self, uid: &str) -> Option<Instant> {
        self.by_user.get(uid).map(|held| held.since)
    }
}

impl Facts {
    /// From the watch.
    pub fn apply_hold(&mut self, hold: Hold, now: Instant) {
        self.holds.watched = self.holds.watched.max(hold.metadata.resource_version);
        self.store_hold(hold, now);
    }

    /// From a reply, which may be ahead of the watch.
    pub fn observe_hold(&mut self, hold: Hold, now: Instant) {
        // If the watch is past this version, the Hold may have been deleted since, and nothing would remove it again.
        if hold.metadata.resource_version > self.holds.watched {
            self.store_hold(hold, now);
        }
    }

    fn store_hold(&mut self, Hold { metadata, mut spec, .. }: Hold, now: Instant) {
        spec.node_name = self.node_name(&spec.node_name);
        let version = metadata.resource_version;
        let known = self.holds.get(&metadata.name).map(|known| known.version);
        if known.max(self.holds.buried.get(&metadata.name).copied()) < Some(version) {
            let (created, cause) = (metadata.creation_timestamp, metadata.annotations.cause);
            let entry = HoldEntry { spec, uid: metadata.uid, version, created, cause };
            self.set_hold(&metadata.name, Some(entry), now);
        }
    }

    /// From the watch: the Hold was deleted at `version`.
    pub fn remove_hold(&mut self, name: &Name, version: Version, now: Instant) {
        self.holds.watched = self.holds.watched.max(version);
        if self.holds.buried.get(name).is_some_and(|last| *last <= version) {
            self.holds.buried.remove(name);
        }
        if self.holds.get(name).is_some_and(|known| !known.is_reservation() && known.version <= version) {
            self.set_hold(name, None, now);
        }
    }

    /// The Hold with this UID is known to be gone. An empty UID withdraws a reservation.
    pub fn forget_hold(&mut self, name: &Name, uid: &str, now: Instant) {
        if let Some(known) = self.holds.get(name).filter(|known| known.uid == uid) {
            if !known.is_reservation() {
                self.holds.buried.insert(name.clone(), known.version);
            }
            self.set_hold(name, None, now);
        }
    }

    /// Drops the Holds that a list at `version` did not contain.
    pub fn retain_holds(&mut self, version: Version, listed: impl Fn(&str) -> bool, now: Instant) {
        let gone: Vec<Name> =
            self.holds.all().filter(|(_, hold)| !listed(&hold.uid)).map(|(name, _)| name.clone()).collect();
        gone.iter().for_each(|name| self.remove_hold(name, version, now));
        self.holds.buried.retain(|_, last| *last > version);
        self.holds.watched = version;
    }

    pub fn reserve_hold(&mut self, spec: HoldSpec, now: Instant) {
        self.set_hold(&spec.name(), Some(HoldEntry::unwritten(&spec)), now);
    }

    fn set_hold(&mut self, name: &Name, new: Option<HoldEntry>, now: Instant) {
        let old = self.holds.by_name.remove(name);
        let (before, after) = (old.as_ref().map(|old| &old.spec), new.as_ref().map(|new| &new.spec));
        if let Some(hold) = before {
            if let Some(usage) = self.usage_to_change(hold) {
                usage.remove(name, hold);
            }
            self.holds.by_pool.entry(hold.pool.clone()).or_default().remove(name);
            self.unindex_users(name, hold, after);
            self.note(Change::Pool(hold.pool.clone()));
        }
        if let Some(hold) = after {
            if let Some(usage) = self.usage_to_change(hold) {
                usage.add(name, hold);
            }
            self.holds.by_pool.entry(hold.pool.clone()).or_default().insert(name.clone());
            self.index_users(name, hold, before, now);
            self.note(Change::Pool(hold.pool.clone()));
            if hold.is_resting() {
                self.note(Change::Resting(name.clone()));
            }
        }
        if let Some(old) = old.as_ref().filter(|old| new.as_ref().is_none_or(|new| new.uid != old.uid)) {
            self.drop_credit(name, &old.spec);
        }
        let freed = after.is_none_or(HoldSpec::is_resting);
        if let Some(old) = old.as_ref().filter(|old| freed && !old.spec.is_resting()) {
            self.note_hold_length(old);
        }
        if let Some(new) = new.as_ref().filter(|new| !freed && old.as_ref().is_none_or(|old| old.uid != new.uid)) {
            self.note_served(new);
        }
        before.iter().chain(&after).for_each(|hold| self.note_room(&hold.pool, freed));
        if let Some(new) = new {
            self.holds.by_name.insert(name.clone(), Box::new(new));
        }
    }

    fn index_users(&mut self, name: &Name, hold: &HoldSpec, before: Option<&HoldSpec>, now: Instant) {
        for user in users_beyond(hold, before) {
            let held = self
                .holds
                .by_user
                .entry(user.uid.clone())
                .or_insert_with(|| Held { names: Vec::with_capacity(1), since: now });
            held.names.push(name.clone());
            held.since = now;
            self.note(change_of(hold, user));
        }
    }

    fn unindex_users(&mut self, name: &Name, hold: &HoldSpec, after: Option<&HoldSpec>) {
        for user in users_beyond(hold, after) {
            if let Some(held) = self.holds.by_user.get_mut(&user.uid) {
                held.names.retain(|each| each != name);
                if held.names.is_empty() {
                    self.holds.by_user.remove(&user.uid);
                }
            }
            self.note(change_of(hold, user));
        }
    }
}

/// The pods and Claims that `hold` names and `other` does not.
fn users_beyond<'a>(hold: &'a HoldSpec, other: Option<&'a HoldSpec>) -> impl Iterator<Item = &'a ObjectRef> {
    // After a gap in the watch, a Hold of the same name and user may be on another node.
    let other = other.filter(|other| other.node_name == hold.node_name);
    let users = |hold: &'a HoldSpec| hold.users().iter().chain(hold.claim());
    users(hold).filter(move |user| !other.is_some_and(|other| users(other).any(|each| each.uid == user.uid)))
}

fn change_of(hold: &HoldSpec, user: &ObjectRef) -> Change {
    if hold.claim().is_some() { Change::Claim(user.clone()) } else { Change::Pod(user.clone()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::meta::Meta;

    fn hold_at(version: u64) -> (Name, Hold) {
        let spec = HoldSpec { pool: "p".into(), device: "0".into(), ..HoldSpec::default() };
        let metadata =
            Meta { name: spec.name(), uid: "u".into(), resource_version: Version(version), ..Meta::default() };
        (spec.name(), Hold { metadata, spec, ..Hold::default() })
    }

    #[test]
    fn a_lagging_watch_does_not_bring_back_a_deleted_hold() {
        let (mut state, now, (name, hold)) = (Facts::new(None), Instant::now(), hold_at(5));
        state.observe_hold(hold.clone(), now);
        state.forget_hold(&name, "u", now);
        state.apply_hold(hold, now);
        assert_eq!(state.holds.get(&name), None);
        state.remove_hold(&name, Version(6), now);
        state.apply_hold(hold_at(7).1, now);
        assert!(state.holds.get(&name).is_some() && state.holds.buried.is_empty());
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_hold() {
        let (mut state, now, (name, hold)) = (Facts::new(None), Instant::now(), hold_at(5));
        state.apply_hold(hold.clone(), now);
        state.remove_hold(&name, Version(6), now);
        // Another bind wants the unit when the reply comes, and then fails.
        state.reserve_hold(hold.spec.clone(), now);
        state.observe_hold(hold, now);
        state.forget_hold(&name, "", now);
        assert_eq!(state.holds.get(&name), None);
    }
}
