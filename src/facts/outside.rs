//! The seats of a licence server that are used outside the cluster, and what they leave for a pool.
//!
//! At each Reading, every Hold is credited with the seats that it explains. The rest are outside. A
//! Hold that goes takes its credit with it, so its seats count as outside until a Reading shows them gone.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::pods::Asker;
use super::pool::PoolEntry;
use super::usage::Ceiling;
use super::{Change, Facts};
use crate::Name;
use crate::api::hold::{HoldSpec, HolderKind};
use crate::api::outside::{OutsideSpec, OutsideStatus, WhenStale};
use crate::api::reading::{Reading, short_host};
use crate::hash::{HashMap, HashSet};

/// A Reading, with its hosts' names as they are compared.
#[derive(Debug)]
pub struct Snapshot {
    pub uid: Name,
    pub generation: i64,
    pub issued: i64,
    pub in_use: i64,
    pub taken_at: Timestamp,
    pub hosts: Option<HashMap<Name, i64>>,
    source: Name,
    /// Its Pool has since been given another server or feature.
    is_for_another: bool,
}

#[derive(Default)]
pub struct Readings {
    /// By the name of their Pool.
    by_pool: HashMap<Name, Snapshot>,
    /// Until then, that a pool has none says nothing.
    listed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
pub enum Freshness {
    Fresh,
    Stale,
    #[default]
    Missing,
    /// An older Pool has the same server and feature.
    Duplicate,
}

/// What the last Reading means for one pool.
#[derive(Debug, Default)]
pub struct Outside {
    pub freshness: Freshness,
    /// It hands out nothing for want of a reading.
    pub blocks: bool,
    /// The seats in use that are not its holders'.
    pub used: i64,
    /// By the name of a Hold: the hosts of its pods, each with the seats that it explains there.
    pub(super) credits: HashMap<Name, Vec<(Name, i64)>>,
    ours: i64,
    /// The hosts of pods that have gone, while they may have seats.
    pub(super) departed: HashSet<Name>,
}

impl Readings {
    pub fn get(&self, pool: &str) -> Option<&Snapshot> {
        self.stored(pool).filter(|reading| !reading.is_for_another)
    }

    /// Even one that does not count.
    pub fn stored(&self, pool: &str) -> Option<&Snapshot> {
        self.by_pool.get(pool)
    }
}

impl Snapshot {
    pub fn seats_on(&self, host: &str) -> i64 {
        self.hosts.as_ref().and_then(|hosts| hosts.get(host)).copied().unwrap_or(0)
    }

    /// Whether the pod could have checked a seat out by then.
    pub fn could_show(&self, pod: &Asker) -> bool {
        pod.bound_at.is_some_and(|bound| bound.time() <= self.taken_at)
    }
}

impl Facts {
    pub fn apply_reading(&mut self, reading: Reading) {
        let taken_at = reading.taken_at();
        let Reading { metadata, spec } = reading;
        let hosts = spec.hosts.map(|hosts| {
            let mut short: HashMap<Name, i64> = HashMap::default();
            hosts
                .into_iter()
                .for_each(|(host, seats)| *short.entry(short_host(&host)).or_default() += i64::from(seats));
            short
        });
        let (issued, in_use) = (spec.issued.into(), spec.in_use.into());
        let snapshot = Snapshot {
            uid: metadata.uid,
            generation: metadata.generation,
            issued,
            in_use,
            taken_at,
            hosts,
            source: spec.source,
            is_for_another: false,
        };
        self.readings.by_pool.insert(metadata.name.clone(), snapshot);
        self.credit_holds(&metadata.name);
    }

    pub fn remove_reading(&mut self, pool: &Name) {
        self.readings.by_pool.remove(pool);
        self.credit_holds(pool);
    }

    /// Drops the Readings that a list did not contain.
    pub fn retain_readings(&mut self, listed: impl Fn(&str) -> bool) {
        self.readings.by_pool.retain(|_, reading| listed(&reading.uid));
        self.readings.listed = true;
        self.credit_all_holds();
    }

    pub fn pools_with_outside(&self) -> impl Iterator<Item = (&PoolEntry, &OutsideSpec)> {
        self.pools.values().filter_map(|pool| Some((pool, pool.spec.outside.as_ref()?)))
    }

    fn names_with_outside(&self) -> Vec<Name> {
        self.pools_with_outside().map(|(pool, _)| pool.meta.name.clone()).collect()
    }

    pub fn credit_all_holds(&mut self) {
        self.names_with_outside().iter().for_each(|pool| self.credit_holds(pool));
    }

    /// Lets time pass: a reading may have gone stale.
    pub fn age_readings(&mut self) {
        self.names_with_outside().iter().for_each(|pool| self.set_ceiling(pool));
    }

    /// After a Pool's spec has changed, which may also have made it another's duplicate, or ended that.
    pub(super) fn follow_outside_specs(&mut self, changed: &Name) {
        let mut pools: Vec<_> = self.pools_with_outside().collect();
        pools.sort_by_key(|(pool, _)| (pool.meta.creation_timestamp, &pool.meta.name));
        let mut seen = HashSet::default();
        let is_repeated =
            |(_, outside): &(_, &OutsideSpec)| !seen.insert((outside.server.clone(), outside.feature.to_lowercase()));
        self.duplicate_pools = pools.into_iter().filter(is_repeated).map(|(pool, _)| pool.meta.name.clone()).collect();
        self.credit_holds(changed);
        self.age_readings();
    }

    /// Works out anew which seats of the Reading are those of the pool's holders.
    fn credit_holds(&mut self, name: &Name) {
        let Some((pool, spec)) = self.pools.get(name).and_then(|pool| Some((pool, pool.spec.outside.as_ref()?))) else {
            return;
        };
        if let Some(stored) = self.readings.by_pool.get_mut(name) {
            stored.is_for_another = !stored.source.is_empty() && stored.source != spec.source();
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
        let departed = pool.outside.departed.iter().chain(remembered).chain(&left).filter(has_seats).cloned().collect();
        let ours = credits.values().flatten().map(|(_, seats)| seats).sum();
        if let Some(Outside { credits: old, ours: total, departed: gone, .. }) =
            self.pools.get_mut(name).map(|pool| &mut pool.outside)
        {
            (*old, *total, *gone) = (credits, ours, departed);
        }
        self.set_ceiling(name);
        self.note(Change::Reading(name.clone()));
        self.note(Change::Pool(name.clone()));
    }

    fn credits_in(&self, pool: &PoolEntry, spec: &OutsideSpec, reading: &Snapshot) -> HashMap<Name, Vec<(Name, i64)>> {
        let name = &pool.meta.name;
        let pods_of = |hold| self.users_of(hold).iter().filter_map(|pod| self.pods.get(&pod.uid));
        let mut holds: Vec<(&Name, &HoldSpec)> =
            self.holds.of_pool(name).map(|(name, hold)| (name, &hold.spec)).collect();
        // Seats go first to the pods that have gone, which had them first.
        holds.sort_by_key(|(name, hold)| (pods_of(hold).next().is_some(), *name));
        // By host: how many of its seats are spoken for.
        let mut levels: HashMap<Name, i64> = HashMap::default();
        let shown = |hold| pods_of(hold).filter(|pod| reading.could_show(pod) && pod.had_its_host_in_time());
        // Of pods that share a host, the one that came last knows best how many of its seats are others'.
        let mut foreign: HashMap<Name, i64> = HashMap::default();
        for pod in holds.iter().flat_map(|(_, hold)| shown(hold)) {
            let most = foreign.entry(pod.host(&pod.node)).or_default();
            *most = i64::from(pod.seats_before(name)).max(*most);
        }
        let mut credit = |hold_name: &Name, hold| -> Vec<(Name, i64)> {
            let mut budget = HoldSpec::units(hold);
            if reading.hosts.is_none() {
                let has_checked_out =
                    |pod: &Asker| Some(pod.running_since?.plus(spec.checkout_seconds?) <= reading.taken_at);
                return Vec::from_iter(
                    pods_of(hold).any(|pod| has_checked_out(pod) == Some(true)).then(|| (Name::default(), budget)),
                );
            }
            let mut hosts =
                Vec::from_iter(shown(hold).map(|pod| pod.host(&pod.node)).map(|host| (host.clone(), foreign[&host])));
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

    /// The Hold is gone, so whatever seats it explained are outside.
    pub(super) fn drop_credit(&mut self, name: &Name, hold: &HoldSpec) {
        let Some(outside) = self.pools.get_mut(&hold.pool).map(|pool| &mut pool.outside) else { return };
        let Some(credit) = outside.credits.remove(name) else { return };
        for (host, seats) in credit.into_iter().filter(|(_, seats)| *seats > 0) {
            outside.ours -= seats;
            outside.departed.insert(host);
        }
        self.set_ceiling(&hold.pool);
    }

    pub(super) fn set_ceiling(&mut self, name: &Name) {
        let Some(pool) = self.pools.get_mut(name) else { return };
        let (Some(spec), reading) = (&pool.spec.outside, self.readings.get(name)) else { return };
        let stale_after = SignedDuration::from_secs(spec.stale_after_seconds.into());
        let freshness = match reading {
            _ if self.duplicate_pools.contains(name) => Freshness::Duplicate,
            None => Freshness::Missing,
            Some(reading) if crate::clock::now().duration_since(reading.taken_at) > stale_after => Freshness::Stale,
            Some(_) => Freshness::Fresh,
        };
        let mut used = reading.map_or(0, |reading| (reading.in_use - pool.outside.ours).max(0));
        // The last figure stays as it was, though the pods that it was worked out with have ended.
        let of_this_reading = |status: &&OutsideStatus| status.taken_at == reading.map(|reading| reading.taken_at);
        if freshness == Freshness::Stale {
            used = pool
                .status
                .outside
                .as_ref()
                .filter(of_this_reading)
                .and_then(|status| status.used)
                .map_or(used, |last| last.min(used));
        }
        let at_best = reading.map_or(i64::MAX, |reading| reading.issued - i64::from(spec.keep_free));
        let (ceiling, blocks) = match (freshness, spec.when_stale) {
            (Freshness::Fresh, _) | (Freshness::Stale, WhenStale::Keep) => {
                (Some(Ceiling { now: at_best - used, at_best }), false)
            }
            (Freshness::Stale | Freshness::Missing, WhenStale::Ignore) if self.readings.listed => (None, false),
            _ => (Some(Ceiling { now: 0, at_best }), true),
        };
        let Outside { freshness: was, blocks: blocked, used: was_used, .. } = pool.outside;
        if (was, blocked, was_used, pool.usage.ceiling) != (freshness, blocks, used, ceiling) {
            (pool.outside.freshness, pool.outside.blocks, pool.outside.used, pool.usage.ceiling) =
                (freshness, blocks, used, ceiling);
            if was != freshness {
                self.note(Change::Reading(name.clone()));
            }
            self.note(Change::Pool(name.clone()));
            self.note(Change::Room { freed: true });
        }
    }

    /// The seats on this host that no running holder explains: a desktop's, or a former pod's.
    pub fn foreign_seats(&self, pool: &PoolEntry, host: &str) -> i64 {
        let seats = self
            .readings
            .get(&pool.meta.name)
            .filter(|_| pool.spec.outside.is_some())
            .map_or(0, |reading| reading.seats_on(host));
        let is_running = |hold: &Name| {
            self.holds
                .get(hold)
                .is_some_and(|hold| self.users_of(&hold.spec).iter().any(|pod| self.pods.get(&pod.uid).is_some()))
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
        let namesakes = holds
            .map(|(_, hold)| &hold.spec)
            .filter(|hold| hold.holder_kind == HolderKind::Pod && hold.holder.name == host && is_unread(hold));
        (seats - explained).max(namesakes.map(HoldSpec::units).sum())
    }

    /// When a resting unit was let go, if it must rest until a later reading. Its pod may have checked a
    /// seat out since the last one, and that seat may linger.
    pub fn awaits_reading(&self, hold: &HoldSpec) -> Option<Timestamp> {
        let pool = self.pools.get(&hold.pool).filter(|pool| pool.spec.outside.is_some())?;
        let released =
            hold.free_at?.checked_sub(SignedDuration::from_secs(pool.spec.release_delay_seconds.into())).ok()?;
        let is_awaited = match self.readings.get(&hold.pool) {
            Some(reading) => pool.outside.freshness == Freshness::Fresh && reading.taken_at < released,
            None => !self.readings.listed,
        };
        is_awaited.then_some(released)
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
        Some(credit) => credit.iter().map(|(host, _)| host.clone()).collect(),
        // One that is yet to be bound has none.
        None => Vec::from_iter(
            (hold.holder_kind == HolderKind::Pod && hold.is_resting()).then(|| short_host(&hold.holder.name)),
        ),
    }
}
