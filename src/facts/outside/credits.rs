//! Which of a Reading's seats are those of the pool's holders.
//!
//! At each Reading, every Hold is credited with the seats that it explains. The rest are outside. A
//! Hold that goes takes its credit with it, so its seats count as outside until a Reading shows them gone.

use std::collections::BTreeMap;

use super::{Outside, Snapshot};
use crate::Name;
use crate::api::hold::{HoldSpec, HolderKind};
use crate::api::outside::OutsideSpec;
use crate::api::reading::short_host;
use crate::facts::asker::Asker;
use crate::facts::holds::HoldEntry;
use crate::facts::pool::PoolEntry;
use crate::facts::{Change, Facts};
use crate::hash::{HashMap, HashSet};
use crate::model::second::Second;

impl Facts {
    /// Works out anew which seats of the Reading are those of the pool's holders.
    pub(super) fn credit_holds(&mut self, name: &Name) {
        let Some((pool, spec)) = self.pools.get(name).and_then(|pool| Some((pool, pool.spec.outside.as_ref()?))) else {
            return;
        };
        if let Some(stored) = self.readings.by_pool.get_mut(name) {
            stored.is_for_another = !stored.is_for(spec);
        }
        let reading = self.readings.get(name);
        let credits = reading.map(|reading| self.credits_in(pool, spec, reading)).unwrap_or_default();
        let remembered = pool.status.outside.iter().flat_map(|status| &status.lingering);
        let has_seats = |host: &&Name| reading.is_some_and(|reading| reading.seats_on(host) > 0);
        // A Claim keeps its Hold when a pod leaves it.
        let credited = |credits: &HashMap<Name, Vec<(Name, i64)>>| {
            HashSet::from_iter(credits.values().flatten().map(|(host, _)| host.clone()))
        };
        let left = &credited(&pool.outside.credits) - &credited(&credits);
        let left = left.difference(&pool.outside.desks);
        let departed = pool.outside.departed.iter().chain(remembered).chain(left).filter(has_seats).cloned().collect();
        let claims = Vec::from_iter(self.holds.of_pool(name).filter_map(|(_, hold)| self.claim_on(&hold.spec)));
        let desks = claims.iter().filter_map(|claim| Some(claim.desk()?.0.clone())).collect();
        let may_free_a_claim = claims.iter().any(|claim| claim.status.outside.is_some());
        let ours = credits.values().flatten().map(|(_, seats)| seats).sum();
        if let Some(Outside { credits: old, ours: total, departed: gone, desks: known, .. }) =
            self.pools.get_mut(name).map(|pool| &mut pool.outside)
        {
            (*old, *total, *gone, *known) = (credits, ours, departed, desks);
        }
        let lingering = self.pools.get(name).map_or(0, |pool| self.lingering_seats(pool).map(|(_, seats)| seats).sum());
        self.pools.get_mut(name).into_iter().for_each(|pool| pool.outside.lingering = lingering);
        if may_free_a_claim {
            self.note_room(name, true);
        }
        self.set_ceiling(name);
        self.note(Change::Reading(name.clone()));
        self.note(Change::Pool(name.clone()));
    }

    fn credits_in<'a>(
        &'a self,
        pool: &PoolEntry,
        spec: &OutsideSpec,
        reading: &Snapshot,
    ) -> HashMap<Name, Vec<(Name, i64)>> {
        let name = &pool.meta.name;
        let pods_of = |hold| self.users_of(hold).iter().filter_map(|pod| self.pods.get(&pod.uid));
        let desk_of = |hold| self.claim_on(hold)?.desk();
        let mut holds: Vec<(&Name, &HoldEntry)> = self.holds.of_pool(name).collect();
        // Seats go first to the pods that have gone, which had them first.
        holds
            .sort_by_key(|(name, hold)| (pods_of(&hold.spec).next().is_some() || desk_of(&hold.spec).is_some(), *name));
        // By host: how many of its seats are spoken for.
        let mut levels: HashMap<Name, i64> = HashMap::default();
        // Of users that share a host, the one that came last knows best how many of its seats are others'.
        let mut foreign: HashMap<Name, i64> = HashMap::default();
        for (host, before) in holds.iter().flat_map(|(_, hold)| self.hosts_shown(hold, reading)) {
            let most = foreign.entry(host).or_default();
            *most = before.max(*most);
        }
        let mut credit = |hold_name: &Name, entry: &'a HoldEntry| -> Vec<(Name, i64)> {
            let (hold, mut budget) = (&entry.spec, entry.spec.units());
            if reading.hosts.is_none() {
                let lent = desk_of(hold).and(entry.created).map(Second::from);
                let mut starts = pods_of(hold).filter_map(|pod| pod.running_since).chain(lent);
                let has_checked_out =
                    spec.checkout_seconds.is_some_and(|time| starts.any(|start| start.plus(time) <= reading.taken_at));
                return Vec::from_iter(has_checked_out.then(|| (Name::default(), budget)));
            }
            let mut hosts =
                Vec::from_iter(self.hosts_shown(entry, reading).map(|(host, _)| (host.clone(), foreign[&host])));
            // An Immediate Claim's unit is owed to its next pod, so a seat that lingers is outside.
            if pods_of(hold).next().is_none() && !self.outlives_its_pods(hold) {
                hosts = former_hosts(pool, hold_name, hold).into_iter().map(|host| (host, 0)).collect();
            }
            let take = |(host, before): (Name, i64)| {
                let level = levels.entry(host.clone()).or_default();
                let seats = (reading.seats_on(&host) - before.max(*level)).clamp(0, budget);
                (*level, budget) = (before.max(*level) + seats, budget - seats);
                (host, seats)
            };
            hosts.into_iter().map(take).collect()
        };
        holds.into_iter().map(|(name, hold)| (name.clone(), credit(name, hold))).collect()
    }

    /// The hosts on which the Hold's users could have had seats by then, each with those that it had before.
    fn hosts_shown<'a>(&'a self, hold: &'a HoldEntry, reading: &'a Snapshot) -> impl Iterator<Item = (Name, i64)> + 'a {
        let pods = self.users_of(&hold.spec).iter().filter_map(|pod| self.pods.get(&pod.uid));
        let pods = pods.filter(|pod| reading.could_show(pod) && pod.knows_seats_before(&hold.spec.pool));
        let desk = self.claim_on(&hold.spec).and_then(|claim| claim.desk());
        let desk = desk.filter(|_| hold.created <= Some(reading.taken_at)).map(|(host, before)| (host.clone(), before));
        pods.map(|pod| (pod.host(&pod.node), pod.seats_before(&hold.spec.pool).into())).chain(desk)
    }

    /// A pod that came and went between two readings may have left a seat on its host, which nothing else names.
    pub(in crate::facts) fn remember_host(&mut self, pod: &Asker) {
        let is_gone = self.pods.get(&pod.object.uid).is_none();
        let left = self.holds.of_user(&pod.object.uid).filter(|(_, hold)| is_gone || pod.has_given_back(&hold.spec));
        for (name, hold) in left.filter(|_| pod.is_bound()) {
            if let Some(pool) = self.pools.get_mut(&hold.spec.pool).filter(|pool| pool.spec.outside.is_some()) {
                let credit = pool.outside.credits.entry(name.clone()).or_default();
                if credit.is_empty() {
                    credit.push((pod.host(&pod.node), 0));
                }
            }
        }
    }

    /// The Hold is gone, so whatever seats it explained are outside.
    pub(in crate::facts) fn drop_credit(&mut self, name: &Name, hold: &HoldSpec) {
        let Some(outside) = self.pools.get_mut(&hold.pool).map(|pool| &mut pool.outside) else { return };
        let Some(credit) = outside.credits.remove(name) else { return };
        for (host, seats) in credit.into_iter().filter(|(_, seats)| *seats > 0) {
            (outside.ours, outside.lingering) = (outside.ours - seats, outside.lingering + seats);
            outside.departed.extend(Some(host).filter(|host| !outside.desks.contains(host)));
        }
        self.set_ceiling(&hold.pool);
    }

    /// The seats on this host that no running holder explains: a desktop's, or a former pod's.
    pub fn foreign_seats(&self, pool: &PoolEntry, host: &str) -> i64 {
        let seats = self
            .readings
            .get(&pool.meta.name)
            .filter(|_| pool.spec.outside.is_some())
            .map_or(0, |reading| reading.seats_on(host));
        let is_running = |hold: &Name| {
            self.holds.get(hold).is_some_and(|hold| {
                self.users_of(&hold.spec).iter().any(|pod| self.pods.get(&pod.uid).is_some())
                    || self.claim_on(&hold.spec).is_some_and(|claim| claim.desk().is_some())
            })
        };
        let credits = pool.outside.credits.iter().take_while(|_| seats > 0).filter(|(hold, _)| is_running(hold));
        let explained: i64 =
            credits.flat_map(|(_, credit)| credit).filter(|(each, _)| each == host).map(|(_, seats)| seats).sum();
        // A namesake that has just ended may have checked out since the Reading.
        let holds = self.holds.of_pool(&pool.meta.name).take_while(|_| pool.spec.outside.is_some());
        let is_unread = |hold: &HoldSpec| {
            if hold.is_resting() {
                self.awaits_reading(hold).is_some()
            } else {
                self.pods.get(&hold.holder.uid).is_none()
            }
        };
        let was_there = |name: &Name, hold: &HoldSpec| match pool.outside.credits.get(name).and_then(|all| all.first())
        {
            Some((known, _)) if !known.is_empty() => known == host,
            _ => hold.holder.name == host,
        };
        let namesakes = holds
            .map(|(name, hold)| (name, &hold.spec))
            .filter(|(name, hold)| hold.holder_kind == HolderKind::Pod && was_there(name, hold) && is_unread(hold));
        (seats - explained).max(namesakes.map(|(_, hold)| hold.units()).sum())
    }

    /// By host: the seats that no Hold explains.
    pub(super) fn unexplained_seats(&self, pool: &PoolEntry) -> BTreeMap<Name, i64> {
        let hosts = self.readings.get(&pool.meta.name).and_then(|reading| reading.hosts.as_ref());
        let mut seats: BTreeMap<Name, i64> =
            hosts.into_iter().flatten().map(|(host, seats)| (host.clone(), *seats)).collect();
        for (host, explained) in pool.outside.credits.values().flatten() {
            seats.get_mut(host).into_iter().for_each(|seats| *seats -= explained);
        }
        seats.retain(|_, seats| *seats > 0);
        seats
    }
}

/// Where the pods of a Hold that has none left may still have seats.
fn former_hosts(pool: &PoolEntry, name: &Name, hold: &HoldSpec) -> Vec<Name> {
    match pool.outside.credits.get(name).filter(|credit| !credit.is_empty()) {
        Some(credit) => {
            let is_pods = |host: &&Name| hold.holder_kind != HolderKind::Claim || !pool.outside.desks.contains(*host);
            credit.iter().map(|(host, _)| host).filter(is_pods).cloned().collect()
        }
        // One that is yet to be bound has none.
        None => Vec::from_iter(
            (hold.holder_kind == HolderKind::Pod && hold.is_resting()).then(|| short_host(&hold.holder.name)),
        ),
    }
}
