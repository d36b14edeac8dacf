//! When each holder's time is up.

use jiff::Timestamp;

use super::Facts;
use super::pods::Asker;
use crate::Name;
use crate::api::Claim;
use crate::api::claim::{ALLOCATED, EXPIRED};
use crate::model::second::Second;

/// A warning comes a tenth of the limit ahead, but no more than this.
const LONGEST_NOTICE: u32 = 900;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeLimit {
    /// When the units were given.
    pub since: Second,
    pub seconds: u32,
}

impl TimeLimit {
    pub fn end(self) -> Timestamp {
        self.since.plus(self.seconds)
    }

    pub fn warning(self) -> Timestamp {
        self.since.plus(self.seconds - self.seconds.div_ceil(10).min(LONGEST_NOTICE))
    }
}

impl Claim {
    pub fn allocated_at(&self) -> Option<Second> {
        let condition = self.status.conditions.iter().find(|each| each.type_ == ALLOCATED && each.status == "True")?;
        Some(condition.last_transition_time.0.into())
    }

    /// From then on it takes no pod and no unit.
    pub fn is_expired(&self) -> bool {
        self.status.conditions.iter().any(|each| each.type_ == ALLOCATED && each.reason == EXPIRED)
    }
}

impl Facts {
    /// By its spec and its pool's. Its status follows.
    pub fn claim_limit(&self, claim: &Claim) -> Option<TimeLimit> {
        let own = claim.spec.hold_seconds;
        let seconds = self.pools.get(&claim.spec.pool).map_or(own, |pool| pool.spec.hold_limit(own))?;
        Some(TimeLimit { since: claim.allocated_at()?, seconds })
    }

    /// The least of a pod's own limit and those of the pools in which it has units of its own. With one of those, its name.
    pub fn pod_limit<'a>(&'a self, pod: &'a Asker) -> Option<(TimeLimit, Option<&'a Name>)> {
        let since = pod.assigned_at.or(pod.bound_at).filter(|_| !pod.terminating)?;
        let of_pools = pod
            .shape
            .units
            .iter()
            .filter_map(|(pool, _)| Some((self.pools.get(pool)?.spec.max_hold_seconds?, Some(pool))));
        let (seconds, pool) = of_pools.chain(pod.hold_seconds().map(|own| (own, None))).min()?;
        Some((TimeLimit { since, seconds }, pool))
    }

    /// When it is evicted, by its own limit or a Claim's.
    pub fn time_is_up_at(&self, pod: &Asker) -> Option<Timestamp> {
        let of_claims = self.claims.of_pod(&pod.object.uid).filter_map(|claim| claim.status.expires_at);
        of_claims.chain(self.pod_limit(pod).map(|(limit, _)| limit.end())).min()
    }
}
