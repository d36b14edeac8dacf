//! The seats of a licence server that are used outside the cluster, and what they leave for a pool.

pub mod audit;
mod claims;
mod credits;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::asker::Asker;
use super::pool::PoolEntry;
use super::usage::Ceiling;
use super::{Change, Facts};
use crate::Name;
use crate::api::hold::HoldSpec;
use crate::api::outside::{OutsideSpec, OutsideStatus, WhenStale};
use crate::api::pool::PoolSpec;
use crate::api::reading::{Expiry, Reading, short_host};
use crate::hash::{HashMap, HashSet};
use crate::model::shape::Shape;
use crate::terminal::harmless;

/// A Reading, with its hosts' names as they are compared.
#[derive(Debug)]
pub struct Snapshot {
    pub uid: Name,
    pub generation: i64,
    pub issued: i64,
    pub in_use: i64,
    pub taken_at: Timestamp,
    pub hosts: Option<HashMap<Name, i64>>,
    /// As in the Reading. Each is empty if it has nothing to say.
    pub no_seats: String,
    pub note: String,
    pub expiry: Option<Expiry>,
    pub allowance: Option<i64>,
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
    /// The last Reading, of whatever age, says that pods can count on no seat.
    NoSeats,
}

/// What the last Reading means for one pool.
#[derive(Debug, Default)]
pub struct Outside {
    pub freshness: Freshness,
    /// It hands out nothing for want of a reading, or because of what that says.
    pub blocks: bool,
    /// The seats in use that are not its holders'.
    pub used: i64,
    /// By the name of a Hold: the hosts of its pods, each with the seats that it explains there.
    credits: HashMap<Name, Vec<(Name, i64)>>,
    pub ours: i64,
    /// The seats that are still out for pods that have gone. They are among those `used`.
    pub lingering: i64,
    /// The hosts of pods that have gone, while they may have seats.
    departed: HashSet<Name>,
    /// The machines of its borrowers. Their seats never count as those of a pod that has gone.
    desks: HashSet<Name>,
}

impl Outside {
    /// Whether a pod that needs this many more units must wait. A host's seat serves on while readings are late.
    pub fn bars(&self, new_units: i64) -> bool {
        self.blocks && (new_units > 0 || self.freshness == Freshness::NoSeats)
    }
}

impl PoolEntry {
    /// Whether pods of this shape share their node's units. A licence server tells hosts apart by their names.
    pub fn is_per_host_for(&self, shape: &Shape) -> bool {
        self.is_per_host() && (self.spec.outside.is_none() || shape.has_nodes_name)
    }

    /// Why its licence server keeps a pod waiting.
    pub fn why_no_seat(&self) -> String {
        let pool = &self.meta.name;
        match self.outside.freshness {
            Freshness::Duplicate => format!("an older Pool has the licence server and feature of pool {pool}"),
            Freshness::NoSeats => format!("the licence server of pool {pool} has no seat that pods can count on"),
            _ if self.outside.blocks => format!("pool {pool} has no fresh reading of its licence server"),
            _ => format!("its claim waits for a reading that shows a seat free on the licence server of pool {pool}"),
        }
    }
}

impl Readings {
    pub fn get(&self, pool: &str) -> Option<&Snapshot> {
        self.stored(pool).filter(|reading| !reading.is_for_another)
    }

    /// The seats that a Pool with this spec has at its server.
    pub(super) fn issued_for(&self, pool: &str, spec: &PoolSpec) -> Option<i64> {
        let (reading, outside) = (self.stored(pool)?, spec.outside.as_ref()?);
        Some(if reading.is_for(outside) { reading.issued } else { 0 })
    }

    /// Even one that does not count.
    pub fn stored(&self, pool: &str) -> Option<&Snapshot> {
        self.by_pool.get(pool)
    }
}

impl Snapshot {
    fn is_for(&self, spec: &OutsideSpec) -> bool {
        self.source.is_empty() || self.source == spec.source()
    }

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
            no_seats: harmless(&spec.no_seats).to_string(),
            note: harmless(&spec.note).to_string(),
            expiry: spec.expiry,
            allowance: spec.allowance.map(|allowance| allowance.seats.into()),
            source: spec.source,
            is_for_another: false,
        };
        let old = self.readings.by_pool.insert(metadata.name.clone(), snapshot);
        self.credit_holds(&metadata.name);
        let both = old.zip(self.readings.stored(&metadata.name));
        if both.is_none_or(|(old, new)| (old.issued, &old.source) != (new.issued, &new.source))
            && self.pools.get(&metadata.name).is_some_and(|pool| pool.spec.follows_its_server())
        {
            self.reapply_pool(&metadata.name);
        }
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
        let mut seen: HashMap<_, Vec<_>> = HashMap::default();
        // Licences of different kinds have no seat in common. Those of different versions do.
        let is_repeated = |(_, outside): &(_, &OutsideSpec)| {
            let kinds = seen.entry((outside.server.clone(), outside.feature.to_lowercase())).or_default();
            let overlaps = kinds.iter().any(|kind: &Option<_>| kind.zip(outside.kind).is_none_or(|(a, b)| a == b));
            kinds.extend((!overlaps).then_some(outside.kind));
            overlaps
        };
        self.duplicate_pools = pools.into_iter().filter(is_repeated).map(|(pool, _)| pool.meta.name.clone()).collect();
        self.credit_holds(changed);
        self.age_readings();
    }

    fn set_ceiling(&mut self, name: &Name) {
        let Some(pool) = self.pools.get_mut(name) else { return };
        let (Some(spec), reading) = (&pool.spec.outside, self.readings.get(name)) else { return };
        let allowance = reading.and_then(|reading| reading.allowance);
        let stale_after = SignedDuration::from_secs(spec.fresh_for(allowance.is_some()).into());
        let freshness = match reading {
            _ if self.duplicate_pools.contains(name) => Freshness::Duplicate,
            None => Freshness::Missing,
            Some(reading) if !reading.no_seats.is_empty() => Freshness::NoSeats,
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
        // An allowance that has run out may be another cluster's by now.
        let (ceiling, blocks) = match (freshness, allowance.map_or(spec.when_stale, |_| WhenStale::Block)) {
            (Freshness::Fresh, _) | (Freshness::Stale, WhenStale::Keep) => {
                let allowed = allowance.map_or(i64::MAX, |seats| seats - pool.outside.lingering);
                (Some(Ceiling { now: allowed.min(at_best - used), at_best }), false)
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
            self.note_room(name, true);
        }
    }

    /// When a resting unit was let go, if it must rest until a later reading. Its pod may have checked a
    /// seat out since the last one, and that seat may linger.
    pub fn awaits_reading(&self, hold: &HoldSpec) -> Option<Timestamp> {
        let pool = self.pools.get(&hold.pool).filter(|pool| pool.spec.outside.is_some())?;
        let released =
            hold.free_at?.checked_sub(SignedDuration::from_secs(pool.spec.release_delay_seconds.into())).ok()?;
        self.unread_since(pool, released)
    }

    /// `time`, if a reading that is taken after it is yet to come.
    fn unread_since(&self, pool: &PoolEntry, time: Timestamp) -> Option<Timestamp> {
        let is_awaited = match self.readings.get(&pool.meta.name) {
            Some(reading) => pool.outside.freshness == Freshness::Fresh && reading.taken_at < time,
            None => !self.readings.listed,
        };
        is_awaited.then_some(time)
    }
}
