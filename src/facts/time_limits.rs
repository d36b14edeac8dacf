//! When each holder's time is up.

use jiff::Timestamp;

use super::Facts;
use super::pods::Asker;
use super::pool::PoolEntry;
use crate::Name;
use crate::api::Claim;
use crate::api::claim::{ALLOCATED, EXPIRED};
use crate::api::hold::HoldSpec;
use crate::model::second::Second;

/// A warning comes a tenth of the limit ahead, but no more than this.
const LONGEST_NOTICE: u32 = 900;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeLimit {
    /// When the units were given.
    pub since: Second,
    pub seconds: u32,
}

pub fn later(time: Timestamp, seconds: u32) -> Timestamp {
    time.checked_add(jiff::SignedDuration::from_secs(seconds.into())).unwrap_or(Timestamp::MAX)
}

impl TimeLimit {
    pub fn end(self) -> Timestamp {
        self.since.plus(self.seconds)
    }

    /// When a grace period that has yet to end is cut short.
    pub fn last_moment(self) -> Timestamp {
        later(self.end(), self.seconds.clamp(30, LONGEST_NOTICE))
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

    pub fn granted_limit(&self) -> Option<TimeLimit> {
        let since = self.allocated_at()?;
        Some(TimeLimit {
            since,
            seconds: self.status.expires_at?.duration_since(since.time()).as_secs().try_into().ok()?,
        })
    }

    /// Its own limit. That of a renewed Claim says nothing of when it ends.
    pub fn firm_seconds(&self) -> Option<u32> {
        self.spec.hold_seconds.filter(|_| !self.spec.renewed)
    }

    /// From then on it takes no pod and no unit.
    pub fn is_expired(&self) -> bool {
        self.status.conditions.iter().any(|each| each.type_ == ALLOCATED && each.reason == EXPIRED)
            || self.ended_before_it_was_made().is_some()
    }
}

impl Facts {
    /// By its spec and its pool's. Its status follows, as far as that delays nobody.
    pub fn asked_limit(&self, claim: &Claim) -> Option<TimeLimit> {
        let own = claim.spec.hold_seconds;
        let seconds = self.pools.get(&claim.spec.pool).map_or(own, |pool| pool.spec.hold_limit(own))?;
        Some(TimeLimit { since: claim.allocated_at()?, seconds })
    }

    /// The least of a pod's own limit and those of the pools in which it has units of its own. With one of those, its name.
    pub fn pod_limit<'a>(&'a self, pod: &'a Asker) -> Option<(TimeLimit, Option<&'a Name>)> {
        let since = pod.assigned_at.or(pod.bound_at)?;
        let of_pools = pod
            .shape
            .units
            .iter()
            .filter_map(|(pool, _)| Some((self.pools.get(pool)?.spec.max_hold_seconds?, Some(pool))));
        let (seconds, pool) = of_pools.chain(pod.shape.hold_seconds.map(|own| (own, None))).min()?;
        Some((TimeLimit { since, seconds }, pool))
    }

    /// When the unit is free at the latest, if time limits say so.
    pub fn free_by(&self, pool: &PoolEntry, hold: &HoldSpec, now: Timestamp) -> Option<Timestamp> {
        if let Some(rested) = hold.free_at {
            return match hold.due_reset() {
                Some(reset) => (!reset.failed).then(|| later(rested, pool.spec.turnaround())),
                None => Some(rested),
            };
        }
        let pods = || self.users_of(hold).iter().filter_map(|pod| self.pods.get(&pod.uid));
        let from_now = |own| pool.spec.hold_limit(own).map(|limit| later(now, limit));
        let claim = hold.claim().and_then(|claim| self.claims.find(claim));
        let claims_end = claim.map(|claim| match (claim.status.expires_at, claim.allocated_at()) {
            _ if claim.is_deleted() && claim.status.pods.is_empty() => Some(now),
            (Some(end), _) if !claim.spec.renewed || claim.status.recalled_at.is_some() => Some(end),
            (_, Some(since)) => pool.spec.hold_limit(claim.firm_seconds()).map(|limit| since.plus(limit)),
            _ => from_now(claim.firm_seconds()),
        });
        let gone_by = |pod: &Asker| match pod.gone_by {
            // Nobody is left to say that it has ended.
            _ if self.is_lost(&pod.node) => None,
            Some(end) => {
                self.pod_limit(pod).map(|(limit, _)| limit.last_moment()).into_iter().chain([end.time()]).min()
            }
            None => {
                let time_is_up =
                    claims_end.unwrap_or_else(|| self.time_is_up_at(pod).or_else(|| from_now(pod.shape.hold_seconds)));
                Some(later(time_is_up?, pod.shape.grace_seconds))
            }
        };
        let last_pod = pods().map(gone_by).try_fold(None, |last: Option<Timestamp>, end| Some(last.max(Some(end?))))?;
        let end = match claims_end {
            Some(end) => last_pod.max(Some(end?)),
            None => last_pod,
        };
        Some(later(end.unwrap_or(now), pool.spec.turnaround()))
    }

    /// When it is evicted, by its own limit or a Claim's.
    pub fn time_is_up_at(&self, pod: &Asker) -> Option<Timestamp> {
        let of_claims = self.claims.of_pod(&pod.object.uid).filter_map(|claim| claim.status.expires_at);
        of_claims.chain(self.pod_limit(pod).map(|(limit, _)| limit.end())).min()
    }
}
