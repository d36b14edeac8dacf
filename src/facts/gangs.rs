//! The pods of each gang, and which of them are to start next.
//!
//! The watch of all pods leaves out finished ones. So a second one follows the pods of gangs, to tell
//! a member that has succeeded, and still counts, from one that needs a replacement.

use std::collections::BTreeSet;

use super::pods::Asker;
use super::{Change, Facts};
use crate::Name;
use crate::hash::{HashMap, HashSet};
use crate::model::gang::GangId;
use crate::model::pod::Pod;
use crate::model::rank::Rank;
use crate::model::second::Second;

/// Unless one of its pools has `startSeconds`. It allows for volumes to be made.
const TO_BE_BOUND: u32 = 120;

#[derive(Default)]
pub struct Gangs {
    by_id: HashMap<GangId, Gang>,
    /// By UID: the pods that the second watch last showed as holding units or as succeeded.
    started: HashMap<Name, GangId>,
    /// Until then, no gang knows how many pods it needs.
    listed: bool,
}

#[derive(Default)]
struct Gang {
    waiting: BTreeSet<Rank>,
    /// By UID.
    holding: HashSet<Name>,
    succeeded: HashSet<Name>,
    /// The holders that have yet to be seen with their whole gang bound.
    unproven: HashSet<Name>,
}

impl Gangs {
    pub fn ids(&self) -> impl Iterator<Item = &GangId> {
        self.by_id.keys()
    }

    /// How many of its pods wait, and how many must start together: all, or the rest of those that have.
    pub fn waiting_and_needed(&self, id: &GangId) -> (usize, usize) {
        let (waiting, started) =
            self.by_id.get(id).map_or((0, 0), |gang| (gang.waiting.len(), gang.holding.len() + gang.succeeded.len()));
        (waiting, id.size as usize - started % id.size as usize)
    }
}

impl Asker {
    fn served_at(&self) -> Option<Second> {
        self.assigned_at.or(self.bound_at)
    }
}

impl Facts {
    pub(super) fn follow_member(&mut self, pod: &Asker, old: Option<&Asker>) {
        let Some(id) = &pod.shape.gang else { return };
        if let Some((gang, old)) = self.gangs.by_id.get_mut(id).zip(old) {
            gang.waiting.remove(&old.rank());
        }
        self.sort_member(id, &pod.object.uid);
    }

    fn sort_member(&mut self, id: &GangId, uid: &Name) {
        let gang = self.gangs.by_id.entry(id.clone()).or_default();
        let was_holding = gang.holding.remove(uid);
        gang.succeeded.remove(uid);
        match self.pods.get(uid) {
            Some(pod) if pod.can_be_served() => gang.waiting.insert(pod.rank()),
            Some(pod) if pod.is_served() && !pod.terminating => gang.holding.insert(uid.clone()),
            None if self.gangs.started.contains_key(uid) => gang.succeeded.insert(uid.clone()),
            _ => false,
        };
        match gang.holding.contains(uid) {
            true => gang.unproven.extend((!was_holding).then(|| uid.clone())),
            false => drop(gang.unproven.remove(uid)),
        }
        if gang.waiting.is_empty() && gang.holding.is_empty() && gang.succeeded.is_empty() {
            self.gangs.by_id.remove(id);
        }
        self.note_gang(id.clone());
    }

    fn note_gang(&mut self, id: GangId) {
        let is_whole = self.gangs.listed && self.gangs.waiting_and_needed(&id).1 == id.size as usize;
        if let Some(gang) = self.gangs.by_id.get_mut(&id)
            && is_whole
            && gang.unproven.iter().all(|uid| self.pods.get(uid).is_some_and(Asker::is_bound))
        {
            gang.unproven.clear();
        }
        self.note(Change::Gang(id));
    }

    /// From the second watch.
    pub fn apply_gang_pod(&mut self, pod: &Pod) {
        let uid = &pod.metadata.uid;
        let holds = !pod.is_finished()
            && pod.metadata.deletion_timestamp.is_none()
            && (!pod.spec.node_name.is_empty() || pod.assigned_at().is_some());
        match GangId::of(pod).unwrap_or_default().filter(|_| holds || pod.status.phase == "Succeeded") {
            Some(id) if self.gangs.started.insert(uid.clone(), id.clone()).is_none() => self.sort_member(&id, uid),
            Some(_) => {}
            None => self.remove_gang_pod(uid),
        }
    }

    pub fn remove_gang_pod(&mut self, uid: &Name) {
        if let Some(id) = self.gangs.started.remove(uid) {
            self.sort_member(&id, uid);
        }
    }

    pub fn retain_gang_pods(&mut self, listed: impl Fn(&str) -> bool) {
        let gone = Vec::from_iter(self.gangs.started.keys().filter(|uid| !listed(uid)).cloned());
        gone.iter().for_each(|uid| self.remove_gang_pod(uid));
        self.gangs.listed = true;
        Vec::from_iter(self.gangs.ids().cloned()).into_iter().for_each(|id| self.note_gang(id));
    }

    /// The pods that are to start together next, each with the gang's place in line. None while too few exist.
    pub fn next_of_gang(&self, id: &GangId) -> Vec<Rank> {
        let (waiting, needed) = self.gangs.waiting_and_needed(id);
        let Some(gang) = self.gangs.by_id.get(id).filter(|_| self.gangs.listed && waiting >= needed) else {
            return Vec::new();
        };
        let next = || gang.waiting.iter().take(needed);
        // It is as old as its last pod. Replacements have the age of those that they join.
        let present =
            if needed < id.size as usize { self.waves(id).into_iter().next().unwrap_or_default() } else { Vec::new() };
        let completed = present.iter().map(|pod| pod.rank()).max_by_key(Rank::age_order);
        let Some(age) = completed.as_ref().or(next().max_by_key(|rank| rank.age_order())) else { return Vec::new() };
        let priority = next().map(Rank::priority).min().unwrap_or_default();
        next().map(|rank| rank.within_gang(age, priority)).collect()
    }

    /// Its pods that hold units, by those that started together, the latest first.
    pub fn waves(&self, id: &GangId) -> Vec<Vec<&Asker>> {
        let Some(gang) = self.gangs.by_id.get(id) else { return Vec::new() };
        let mut pods = Vec::from_iter(gang.holding.iter().filter_map(|uid| self.pods.get(uid)));
        pods.sort_by_key(|pod| std::cmp::Reverse((pod.served_at().map(Second::time), pod.created, &pod.object.uid)));
        let size = id.size as usize;
        let (latest, earlier) = pods.split_at((size - self.gangs.waiting_and_needed(id).1).min(pods.len()));
        [latest].into_iter().chain(earlier.chunks(size)).filter(|wave| !wave.is_empty()).map(Vec::from).collect()
    }

    /// The pods that hold units while some that were to start with them have no node, and for how many seconds that may last.
    pub fn part_of_gang(&self, id: &GangId) -> Option<(Vec<&Asker>, Option<u32>)> {
        let (gang, (_, needed)) =
            (self.gangs.by_id.get(id).filter(|gang| !gang.unproven.is_empty())?, self.gangs.waiting_and_needed(id));
        let mut waiting = gang.waiting.first().filter(|_| needed < id.size as usize).map(|rank| rank.created);
        self.waves(id).into_iter().find_map(|wave| {
            let began = wave.last()?.served_at()?;
            // A replacement came later, and the others do not wait for it.
            let mut unbound = wave.iter().filter(|pod| !pod.is_bound()).map(|pod| pod.created).chain(waiting.take());
            let shape = &wave.first()?.shape;
            let specs = || shape.units.iter().filter_map(|(pool, _)| Some(&self.pools.get(pool)?.spec));
            let limits = specs().filter_map(|spec| {
                if shape.is_nodeless() || spec.start_seconds.is_some() { spec.start_limit() } else { Some(TO_BE_BOUND) }
            });
            let limit = limits.min();
            let is_in_part = unbound.any(|created| created <= began.time())
                && wave.iter().all(|pod| gang.unproven.contains(&pod.object.uid));
            is_in_part.then(|| (wave.clone(), limit))
        })
    }
}
