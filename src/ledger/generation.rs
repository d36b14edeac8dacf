//! Makes sure that units were chosen by the Pool's present spec, with a read after their Holds exist.
//!
//! Either the binder sees a change to its pool, or its Holds are there for the first audit under
//! the new spec to find. The same goes for its Reading, if it has one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use serde::Deserialize;
use tokio::time::Instant;

use super::locks::Lock;
use super::{Ledger, LedgerError};
use crate::Name;
use crate::api::meta::Meta;
use crate::api::path::Kind;
use crate::api::{POOLS, READINGS};
use crate::dispatch::tickets::Reservation;
use crate::facts::Facts;
use crate::facts::pool::PoolEntry;

/// In a burst of binds a Pool is read this often, and each read serves all the binds since the last.
const READ_SPACING: Duration = Duration::from_millis(25);
/// With this many devices a Pool costs more to decode than to wait for the API server's cache. So it is read by a
/// consistent list of its columns alone, which comes from that cache if etcd is 3.4.31, 3.5.13 or later.
const LARGE_POOL: u32 = 500;
/// Reads of a large Pool take up this part of the time at most, since with an old etcd each decodes it all.
const READING_SHARE: u32 = 4;
const LONGEST_SPACING: Duration = Duration::from_secs(1);

/// One spec of one Pool or Reading.
#[derive(Clone)]
pub(super) struct PoolGeneration {
    kind: Kind,
    pool: Name,
    spec: SpecId,
}

/// Unlike an object's version, this stays the same when its status is written. The names are the Pool's columns.
#[derive(Clone, Deserialize, PartialEq)]
struct SpecId {
    #[serde(rename = "UID")]
    uid: Name,
    #[serde(rename = "Generation")]
    generation: i64,
}

/// The last read of each Pool, so that binds in progress together can share one.
#[derive(Default)]
pub struct PoolReads {
    clock: AtomicU64,
    last: DashMap<(&'static str, Name), PoolRead>,
}

#[derive(Clone)]
struct PoolRead {
    began: u64,
    /// When the next may begin, unless a bind is in a hurry.
    next_at: Instant,
    found: Result<Option<SpecId>, String>,
}

impl Facts {
    /// The specs by which the reservation was just made.
    pub(super) fn generations(&self, reservation: &Reservation) -> Vec<PoolGeneration> {
        let of_pool = |pool: &PoolEntry| {
            let (name, Meta { uid, generation, .. }) = (&pool.meta.name, &pool.meta);
            let reading = self.readings.stored(name).filter(|_| pool.spec.outside.is_some());
            let objects = [(POOLS, uid, *generation)]
                .into_iter()
                .chain(reading.map(|each| (READINGS, &each.uid, each.generation)));
            Vec::from_iter(objects.map(|(kind, uid, generation)| PoolGeneration {
                kind,
                pool: name.clone(),
                spec: SpecId { uid: uid.clone(), generation },
            }))
        };
        reservation.devices.keys().filter_map(|pool| self.pools.get(pool)).flat_map(of_pool).collect()
    }
}

impl Ledger {
    /// Fails if the Pool is no longer as this replica knew it. `unhurried` if no other bind waits for this one.
    pub(super) async fn confirm(&self, known: &PoolGeneration, unhurried: bool) -> Result<(), LedgerError> {
        let (PoolReads { clock, last }, pool) = (&self.pool_reads, &known.pool);
        let (kind, key) = (known.kind, (known.kind.plural, pool.clone()));
        let asked = clock.fetch_add(1, Ordering::SeqCst);
        let _reader = self.locks.take(vec![Lock::PoolRead(pool.clone())]).await;
        let shared = last.get(&key).map(|read| read.clone()).filter(|read| read.began > asked);
        let read = match shared {
            Some(read) => read,
            None => {
                if let Some(next_at) = last.get(&key).map(|read| read.next_at).filter(|_| unhurried) {
                    tokio::time::sleep_until(next_at).await;
                }
                let devices = self.store.read(|state| state.pools.get(pool).map_or(0, |pool| pool.listed_devices()));
                let (at, began, client) = (Instant::now(), clock.fetch_add(1, Ordering::SeqCst), &self.context.client);
                let (found, spacing) = if kind == POOLS && devices >= LARGE_POOL {
                    (client.get_columns(kind, pool).await, at.elapsed() * READING_SHARE)
                } else {
                    let meta = client.get_meta(kind.one("", pool)).await;
                    (meta.map(|meta| meta.map(|Meta { uid, generation, .. }| SpecId { uid, generation })), READ_SPACING)
                };
                let next_at = at + spacing.clamp(READ_SPACING, LONGEST_SPACING);
                let found = found.map_err(|error| error.to_string());
                last.entry(key).insert(PoolRead { began, next_at, found }).clone()
            }
        };
        match read.found {
            Ok(found) if found.as_ref() == Some(&known.spec) => Ok(()),
            Ok(_) => {
                Err(LedgerError::Outdated(format!("pool {pool} has changed, and this replica has yet to see how")))
            }
            Err(error) => Err(LedgerError::Outdated(format!("cannot read pool {pool}: {error}"))),
        }
    }
}
