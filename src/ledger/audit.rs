//! Judges the limits that unique names cannot enforce, with no read.
//!
//! One watch delivers all Holds in the API server's order. So a binder waits until its own last
//! write has come back, and keeps its Holds only if they fit beside every Hold known by then. Of
//! two binders that together overstep a limit, the later always sees the earlier.

use std::sync::Arc;
use std::time::Duration;

use super::{Ledger, LedgerError};
use crate::api::hold::HoldSpec;
use crate::api::meta::Version;
use crate::api::pool::Scope;
use crate::dispatch::tickets::{Audit, HoldWrite, Reservation};
use crate::facts::Facts;
use crate::facts::pool::PoolEntry;

/// Less than the grace after which another replica would call the bind abandoned.
const WATCH_DEADLINE: Duration = Duration::from_secs(4);

impl Ledger {
    /// `written` is the version of the reservation's last write to a Hold.
    pub(super) async fn audit(&self, reservation: &Reservation, written: Version) -> Result<(), LedgerError> {
        if reservation.audits.is_empty() {
            return Ok(());
        }
        let behind = |_| LedgerError::Outdated("this replica's watch of Holds is behind, so it cannot count".into());
        tokio::time::timeout(WATCH_DEADLINE, self.store.holds_reach(written)).await.map_err(behind)?;
        self.store.edit(|facts| reservation.audits.iter().try_for_each(|audit| judge(facts, audit, &reservation.holds)))
    }
}

fn judge(facts: &mut Facts, audit: &Audit, written: &[HoldWrite]) -> Result<(), LedgerError> {
    let name = &audit.pool;
    let Some(pool) = facts.pools.get(name).filter(|pool| Arc::ptr_eq(&pool.spec, &audit.spec)) else {
        return Err(LedgerError::Outdated(format!("pool {name} has changed meanwhile")));
    };
    if let Some(object) = facts.undecodable.blocking(name) {
        return Err(LedgerError::Refused(object.to_string()));
    }
    let overstepped = is_overstepped(facts, pool, audit, written);
    if let Some(pool) = facts.pools.get_mut(name) {
        // From here on the cache knows of any Hold that an earlier spec left behind.
        pool.unaudited = false;
    }
    match overstepped {
        true => Err(LedgerError::Refused(format!("another replica gave out units of pool {name} at the same moment"))),
        false => Ok(()),
    }
}

fn is_overstepped(
    facts: &Facts,
    PoolEntry { usage, spec, .. }: &PoolEntry,
    audit: &Audit,
    written: &[HoldWrite],
) -> bool {
    let domain = usage.domain(&audit.node);
    let shared = usage.shared_on(&audit.node).iter().filter_map(|name| facts.holds.get(name));
    let on_host = shared.filter(|hold| usage.offers(&hold.spec)).count();
    let has_alias = |write: &HoldWrite| {
        let own = match write {
            HoldWrite::Create(hold) => hold,
            HoldWrite::Renew { seen, .. } => &seen.spec,
        };
        own.count.is_none() && facts.holds.of_pool(&audit.pool).any(|(_, other)| is_alias(own, &other.spec))
    };
    (audit.took && usage.free(domain, &[]) < 0)
        || spec.limits_over(&audit.namespace).any(|(team, most)| usage.used_by(team) > most.into())
        || audit.host_units.is_some_and(|most| on_host > most as usize)
        || (usage.has_leftovers(domain) && written.iter().any(has_alias))
}

/// Whether `other` is on the same unit by another name, from a time when the pool had another scope.
fn is_alias(own: &HoldSpec, other: &HoldSpec) -> bool {
    own.scope != other.scope
        && (&own.pool, &own.device) == (&other.pool, &other.device)
        && (own.scope == Scope::Cluster || other.node_name.is_empty() || other.node_name == own.node_name)
}
