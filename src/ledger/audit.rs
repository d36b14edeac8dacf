//! Checks what unique Hold names do not enforce, by consistent reads after the Holds exist.
//!
//! Of any two binders that together overstep a limit, the later reader sees the other's Holds and
//! backs out. The same goes for a binder and a change to its pool: either the binder sees the
//! change, or its Holds are there for the first audit under the new spec to find.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use tokio::time::Instant;

use super::Ledger;
use super::LedgerError;
use super::locks::Lock;
use crate::Name;
use crate::api::POOLS;
use crate::api::hold::HoldSpec;
use crate::api::pool::Scope;
use crate::facts::usage::Usage;
use crate::plan::State;
use crate::plan::reserve::{Audit, HoldWrite, Reservation};

/// In a burst of binds a Pool is read this often, and each read serves all the binds since the last.
const READ_SPACING: Duration = Duration::from_millis(40);

/// One spec of one Pool. Unlike its version, this stays the same when its status is written.
#[derive(Clone, PartialEq)]
pub(super) struct PoolGeneration {
    pool: Name,
    uid: Name,
    generation: i64,
}

/// The last read of each Pool, so that binds in progress together can share one.
#[derive(Default)]
pub struct PoolReads {
    clock: AtomicU64,
    last: DashMap<Name, PoolRead>,
}

#[derive(Clone)]
struct PoolRead {
    began: u64,
    at: Instant,
    found: Result<Option<PoolGeneration>, String>,
}

impl State {
    /// The specs by which the reservation was just made.
    pub(super) fn generations(&self, reservation: &Reservation) -> Vec<PoolGeneration> {
        let metas = reservation.devices.keys().filter_map(|pool| Some(&self.pools.get(pool)?.meta));
        metas
            .map(|meta| PoolGeneration { pool: meta.name.clone(), uid: meta.uid.clone(), generation: meta.generation })
            .collect()
    }
}

impl Ledger {
    /// Fails if the Pool is no longer as this replica knew it. `unhurried` if no other bind waits for this one.
    pub(super) async fn confirm(&self, known: &PoolGeneration, unhurried: bool) -> Result<(), LedgerError> {
        let (PoolReads { clock, last }, pool) = (&self.pool_reads, &known.pool);
        let asked = clock.fetch_add(1, Ordering::SeqCst);
        let _reader = self.locks.take(vec![Lock::PoolRead(pool.clone())]).await;
        let shared = last.get(pool).map(|read| read.clone()).filter(|read| read.began > asked);
        let read = match shared {
            Some(read) => read,
            None => {
                if let Some(previous) = last.get(pool).map(|read| read.at).filter(|_| unhurried) {
                    tokio::time::sleep_until(previous + READ_SPACING).await;
                }
                let (at, began) = (Instant::now(), clock.fetch_add(1, Ordering::SeqCst));
                let found = self.context.client.get_meta(POOLS.one("", pool)).await.map_err(|error| error.to_string());
                let found = found.map(|found| {
                    found.map(|meta| PoolGeneration { pool: meta.name, uid: meta.uid, generation: meta.generation })
                });
                last.entry(pool.clone()).insert(PoolRead { began, at, found }).clone()
            }
        };
        match read.found {
            Ok(found) if found.as_ref() == Some(known) => Ok(()),
            Ok(_) => {
                Err(LedgerError::Outdated(format!("pool {pool} has changed, and this replica has yet to see how")))
            }
            Err(error) => Err(LedgerError::Outdated(format!("cannot read pool {pool}: {error}"))),
        }
    }

    /// Counts the pool's Holds afresh. `written` are the binder's own.
    pub(super) async fn audit(&self, audit: &Audit, written: &[HoldWrite]) -> Result<(), LedgerError> {
        let holds = self.reread_pool(&audit.pool).await?;
        let mut usage = Usage::new(&audit.spec, holds.iter().map(|hold| (&hold.metadata.name, &hold.spec)));
        self.store.update(|state| {
            let mut state = state.edit();
            let same = state.pools.get_mut(&audit.pool).filter(|pool| Arc::ptr_eq(&pool.spec, &audit.spec));
            if let Some(pool) = same.filter(|_| !usage.any_leftovers()) {
                pool.unaudited = false;
            }
            state.uncounted.charges(&audit.pool).for_each(|(key, charge)| usage.add(key, charge));
        });
        let shared = usage.shared_on(&audit.node);
        let on_host =
            holds.iter().filter(|hold| shared.contains(&hold.metadata.name) && usage.offers(&hold.spec)).count();
        let mut own = written.iter().map(|write| match write {
            HoldWrite::Create(hold) => hold,
            HoldWrite::Renew { seen, .. } => &seen.spec,
        });
        let overstepped = (audit.took && usage.free(usage.domain(&audit.node), &[]) < 0)
            || own.any(|own| holds.iter().any(|other| is_alias(own, &other.spec)))
            || audit.spec.max_per_namespace.is_some_and(|most| usage.used_by(&audit.namespace) > most)
            || audit.host_units.is_some_and(|most| on_host > most as usize);
        if overstepped {
            return Err(LedgerError::Refused(format!(
                "another replica gave out units of pool {} at the same moment",
                audit.pool
            )));
        }
        Ok(())
    }
}

/// Whether `other` is on the same unit by another name, from a time when the pool had another scope.
fn is_alias(own: &HoldSpec, other: &HoldSpec) -> bool {
    own.scope != other.scope
        && (&own.pool, &own.device) == (&other.pool, &other.device)
        && (own.scope == Scope::Cluster || other.node_name.is_empty() || other.node_name == own.node_name)
}
