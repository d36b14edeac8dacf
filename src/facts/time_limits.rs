//! When each holder's time is up.

use jiff::Timestamp;

use super::Facts;
use super::asker::Asker;
use super::pool::PoolEntry;
use crate::Name;
use crate::api::Claim;
use crate::api::claim::{ALLOCATED, EXPIRED};
use crate::api::hold::HoldSpec;
use crate::api::pool::MaxHold;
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
        self.since.plus(self.seconds - notice(self.seconds))
    }
}

fn notice(limit: u32) -> u32 {
    limit.div_ceil(10).min(LONGEST_NOTICE)
}

impl PoolEntry {
    /// Whether the spec has a lower limit than the status has recorded. A new Pool has had no other.
    fn is_lowering_its_limit(&self) -> bool {
        let is_edited = self.status.observed_generation.is_some_and(|seen| seen != self.meta.generation);
        self.spec.max_hold_seconds.is_some_and(|new| self.status.max_hold.map_or(is_edited, |old| new < old.seconds))
    }

    pub fn max_hold_to_store(&self, now: Timestamp) -> Option<MaxHold> {
        let (seconds, old) = (self.spec.max_hold_seconds?, self.status.max_hold);
        Some(match old {
            _ if self.is_lowering_its_limit() => {
                MaxHold { seconds, lowered_at: Some(now), lowered_from: old.map(|old| old.seconds) }
            }
            Some(old) => MaxHold { seconds, ..old },
            None => MaxHold { seconds, lowered_at: None, lowered_from: None },
        })
    }

    /// The pool's limit for a holder that got its units at `since`. A lower one counts once its time is stored, and
    /// leaves present holders the notice that the old one would have given them.
    fn max_hold(&self, since: Second) -> Option<u32> {
        let stored = self.status.max_hold;
        let seconds = if self.is_lowering_its_limit() { stored?.seconds } else { self.spec.max_hold_seconds? };
        let Some(MaxHold { lowered_at: Some(lowered), lowered_from, .. }) = stored else { return Some(seconds) };
        let Ok(age) = u32::try_from(lowered.as_second() - since.time().as_second()) else { return Some(seconds) };
        let with_notice = age.saturating_add(1 + lowered_from.map_or(LONGEST_NOTICE, notice));
        // One that was past the old limit is on notice from an earlier lowering.
        let old = lowered_from.filter(|old| *old > age).unwrap_or(u32::MAX);
        Some(seconds.max(with_notice.min(old)))
    }

    fn limit_since(&self, since: Second, own: Option<u32>) -> Option<u32> {
        own.into_iter().chain(self.max_hold(since)).min()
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

    pub fn is_being_returned(&self) -> bool {
        self.is_allocated() && (self.is_deleted() || self.is_expired())
    }
}

impl Facts {
    /// By its spec and its pool's. Its status follows, as far as that delays nobody.
    pub fn asked_limit(&self, claim: &Claim) -> Option<TimeLimit> {
        let (own, since) = (claim.spec.hold_seconds, claim.allocated_at()?);
        let seconds = self.pools.get(&claim.spec.pool).map_or(own, |pool| pool.limit_since(since, own))?;
        Some(TimeLimit { since, seconds })
    }

    /// The least of a pod's own limit and those of the pools in which it has units of its own. With one of those, its name.
    pub fn pod_limit<'a>(&'a self, pod: &'a Asker) -> Option<(TimeLimit, Option<&'a Name>)> {
        self.limit_by(pod, |_| true)
    }

    fn limit_by<'a>(&'a self, pod: &'a Asker, counts: impl Fn(&Name) -> bool) -> Option<(TimeLimit, Option<&'a Name>)> {
        let (since, shape) = (pod.assigned_at.or(pod.bound_at)?, &pod.shape);
        let pools = shape.units.iter().map(|(pool, _)| pool).filter(|pool| counts(pool));
        let of_pools = pools.filter_map(|pool| Some((self.pools.get(pool)?.max_hold(since)?, Some(pool))));
        let own = shape.hold_seconds.filter(|_| !shape.units.is_empty() || !shape.claims.is_empty());
        let (seconds, pool) = of_pools.chain(own.map(|own| (own, None))).min()?;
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
            (_, Some(since)) => pool.limit_since(since, claim.firm_seconds()).map(|limit| since.plus(limit)),
            _ => from_now(claim.firm_seconds()),
        });
        let gone_by = |pod: &Asker| match pod.gone_by {
            _ if pod.has_given_back(hold) => Some(now),
            // Nobody is left to say that it has ended.
            _ if self.is_lost(&pod.node) => None,
            Some(end) => {
                self.pod_limit(pod).map(|(limit, _)| limit.last_moment()).into_iter().chain([end.time()]).min()
            }
            None => {
                // Another pool's limit ends with the step for which the pod has its units.
                let lasts = |pool: &Name| *pool == hold.pool || !pod.shape.for_one_step.contains(pool);
                // One that is yet to be bound was given its units by the least of its pools' limits too.
                let others = pod.shape.units.iter().filter(|(pool, _)| lasts(pool));
                let limits = others.filter_map(|(pool, _)| self.pools.get(pool)?.spec.max_hold_seconds);
                let once_bound = || from_now(limits.chain(pod.shape.hold_seconds).min());
                let passed_on = self.passed_on_until(pod).unwrap_or(Timestamp::MIN);
                let time_is_up =
                    claims_end.unwrap_or_else(|| Some(self.end_by(pod, lasts).or_else(once_bound)?.max(passed_on)));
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
        self.end_by(pod, |_| true)
    }

    fn end_by(&self, pod: &Asker, counts: impl Fn(&Name) -> bool) -> Option<Timestamp> {
        let of_claims = self.claims.of_pod(&pod.object.uid).filter_map(|claim| claim.status.expires_at);
        of_claims.chain(self.limit_by(pod, counts).map(|(limit, _)| limit.end())).min()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_lowered_limit_leaves_present_holders_their_notice() {
        let (mut facts, at) = (Facts::default(), |second| Timestamp::from_second(second).unwrap());
        let (mut generation, mut status) = (0, json!({}));
        // The ends of those who got their units at 1,000, 9,990 and 20,000: before the status is stored, and after.
        let mut set = |limit: Option<u32>, now| {
            generation += 1;
            [(); 2].map(|()| {
                let (metadata, spec) =
                    (json!({"name": "p", "generation": generation}), json!({"maxHoldSeconds": limit}));
                facts.apply_pool(from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap());
                let pool = &facts.pools["p"];
                status = json!({"observedGeneration": generation, "maxHold": pool.max_hold_to_store(at(now))});
                [1_000, 9_990, 20_000]
                    .map(|since| pool.max_hold(at(since).into()).map_or(0, |all| since + i64::from(all)))
            })
        };
        let first = [10_500, 19_490, 29_500];
        assert_eq!(set(Some(9_500), 500), [first, first]);
        assert_eq!(set(Some(600), 10_000), [first, [10_500, 10_901, 20_600]]);
        assert_eq!(set(Some(300), 10_100)[1], [10_161, 10_290, 20_300]);
        assert_eq!(set(Some(400), 10_120)[1], [10_161, 10_390, 20_400]);
        assert_eq!(set(None, 10_130)[1], [0; 3]);
        assert_eq!(set(Some(60), 10_140), [[0; 3], [11_041, 11_041, 20_060]]);
    }
}
