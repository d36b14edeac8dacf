//! Lends the units that a large ask or a gang has collected, to holders whose time is up before it could start.
//!
//! Its start is reckoned as early as could be: as if every unit that comes back were of use to it.

use std::rc::Rc;

use jiff::Timestamp;

use super::State;
use super::assess::{Ask, Assessment, Source};
use super::planner::Planner;
use super::promises::{Loan, Promise, Promises};
use crate::Name;
use crate::api::Claim;
use crate::facts::Facts;
use crate::facts::bookings::most_at_once;
use crate::facts::pool::PoolEntry;
use crate::facts::time_limits::later;
use crate::model::shape::Shape;

/// Seconds, for a holder to be bound, and to be evicted once its time is up.
const MARGIN: u32 = 2;

/// When units come back by their holders' limits, and how many, the soonest first.
pub(super) type Returns = Rc<[(Timestamp, i64)]>;

fn returns(state: &State, pool: &PoolEntry, domain: &str) -> Returns {
    let (name, now) = (&pool.meta.name, crate::clock::now());
    let holds = state
        .holds
        .of_pool(name)
        .map(|(_, hold)| &hold.spec)
        .filter(|hold| pool.usage.domain(&hold.node_name) == domain);
    // Of pods on their way to a bind, the limits are not at hand.
    let underway = state.line.set_aside().filter_map(|promise| match promise {
        Promise::Units { pool, domain: of, count } if pool == name && of == domain => Some((now, *count)),
        _ => None,
    });
    let mut all =
        Vec::from_iter(holds.filter_map(|hold| Some((state.free_by(pool, hold, now)?, hold.units()))).chain(underway));
    all.sort_unstable();
    all.into()
}

fn when_back(returns: &Returns, mut missing: i64) -> Option<Timestamp> {
    returns
        .iter()
        .find(|(_, units)| {
            missing -= units;
            missing <= 0
        })
        .map(|(time, _)| *time)
}

impl Ask<'_> {
    /// Notes when it would give its units back, and so which bookings are in its way.
    pub(super) fn heed_time(&mut self, facts: &Facts, shape: &Shape) {
        let Some(pool) = self.pool.filter(|_| matches!(self.source, Source::Own | Source::NewClaim)) else { return };
        let limit = pool.spec.hold_limit(self.claim.map_or(shape.hold_seconds, Claim::firm_seconds));
        let after = shape.grace_seconds.saturating_add(pool.spec.turnaround() + MARGIN);
        self.back_by = limit.map(|limit| later(crate::clock::now(), limit.saturating_add(after)));
        let own = self.claim.filter(|claim| claim.is_certain());
        let mut near =
            Vec::from_iter(facts.bookings(pool).filter(|booking| self.back_by.is_none_or(|back| booking.start < back)));
        self.booked.extend(near.iter().flat_map(|booking| &booking.claim.status.booked_devices).cloned());
        near.retain(|booking| {
            self.limit.is_some() && own.is_none() && booking.claim.metadata.namespace == shape.namespace
        });
        self.quota -= most_at_once(near.iter());
        self.booked.retain(|device| own.is_none_or(|own| !own.status.booked_devices.contains(device)));
        self.booked.sort();
    }
}

impl Planner<'_> {
    /// Adds to what is `kept` for an ask of these units, which cannot start yet, the promises that lend it out.
    pub(super) fn lend(&mut self, kept: &[&Promise], wanted: &[(Name, i64)]) -> Vec<Promise> {
        let (mut loans, mut start) = (Vec::new(), Timestamp::MIN);
        if !kept.iter().any(|promise| matches!(promise, Promise::Units { .. })) {
            return Vec::new();
        }
        for (name, wanted) in wanted {
            let mut loan =
                Loan { pool: name.clone(), domain: Name::default(), count: 0, devices: Vec::new(), needed_at: start };
            for promise in kept {
                match promise {
                    Promise::Units { pool, domain, .. } if pool == name && loan.count > 0 && *domain != loan.domain => {
                        return Vec::new();
                    }
                    Promise::Units { pool, domain, count } if pool == name => {
                        (loan.domain, loan.count) = (domain.clone(), loan.count + count)
                    }
                    Promise::Device { pool, number, .. } if pool == name => loan.devices.push(*number),
                    _ => {}
                }
            }
            let state = self.state;
            let Some(pool) = state.pools.get(name).filter(|pool| loan.count > 0 || !pool.ties_claims_to_a_node())
            else {
                return Vec::new();
            };
            let spare = pool.usage.free(&loan.domain, &[]) - self.promised.seen_by(&[]).units(name, &loan.domain);
            // Free devices that its selector does not match are no help to it.
            let missing = wanted - loan.count - if loan.devices.is_empty() { spare.max(0) } else { 0 };
            if missing > 0 {
                let known = self
                    .returns
                    .entry((name.clone(), loan.domain.clone()))
                    .or_insert_with(|| returns(state, pool, &loan.domain));
                let Some(back) = when_back(known, missing) else { return Vec::new() };
                start = start.max(back);
            }
            loans.extend((loan.count > 0).then_some(loan));
        }
        let promises = Vec::from_iter(
            loans.into_iter().map(|loan| Promise::Lendable(Box::new(Loan { needed_at: start, ..loan }))),
        );
        promises.iter().for_each(|promise| self.promised.make(promise));
        promises
    }
}

impl State {
    /// When the Claim ends: as it asks, unless that would delay a certain booking, or a large ask or gang that counts on its end.
    pub fn expiry_of(&self, claim: &Claim) -> Option<Timestamp> {
        let (asked, present) = (self.asked_limit(claim).map(|limit| limit.end()), claim.status.expires_at);
        // While its Pool is missing, the time that was set stands.
        let Some(pool) = self.pools.get(&claim.spec.pool) else { return asked.into_iter().chain(present).min() };
        if asked.is_some() && asked <= present {
            return asked;
        }
        let is_next = |devices: &[Name]| devices.iter().any(|device| claim.status.devices.contains(device));
        let bookings = self.bookings(pool).filter(|booking| is_next(&booking.claim.status.booked_devices));
        let mut needed = Vec::from_iter(bookings.map(|booking| booking.start).filter(|_| asked.or(present).is_some()));
        let grace = claim.status.pods.iter().filter_map(|pod| Some(self.pods.get(&pod.uid)?.shape.grace_seconds)).max();
        let after = grace.unwrap_or(0).saturating_add(pool.spec.turnaround());
        if let Some(present) = present.filter(|_| !claim.spec.renewed) {
            needed.extend(
                self.counted_on(pool, pool.usage.domain(&claim.status.node_name))
                    .filter(|start| *start >= later(present, after)),
            );
        }
        let latest = needed
            .into_iter()
            .min()
            .and_then(|start| start.checked_sub(jiff::SignedDuration::from_secs(after.into())).ok());
        asked.into_iter().chain(latest.map(|latest| latest.max(present.unwrap_or(latest)))).min()
    }

    /// When each large ask and gang in line could start, by the present limits.
    fn counted_on<'a>(&'a self, pool: &'a PoolEntry, domain: &'a str) -> impl Iterator<Item = Timestamp> {
        let (name, known) = (&pool.meta.name, returns(self, pool, domain));
        let waiters = self
            .line
            .distinct()
            .filter(|(_, waiter)| waiter.turn().is_none() && !waiter.is_paused() && waiter.pools.contains(name));
        waiters.filter_map(move |(rank, waiter)| {
            let pods = waiter.shape.gang.as_ref().map_or(1, |gang| self.gangs.waiting_and_needed(gang).1);
            let wanted = i64::from(self.wanted_by(&waiter.shape, name)) * pods as i64;
            let nothing = Promises::default();
            let assessment = Assessment::new(self, &waiter.shape, waiter.who, &rank.object.uid, nothing.seen_by(&[]));
            // One that lacks more than units counts on nothing.
            let takes = assessment.asks.iter().zip(assessment.outcomes(None).collect::<Result<Vec<_>, _>>().ok()?);
            let usable = takes
                .filter(|(ask, take)| {
                    ask.pool_name == *name && take.new > 0 && ask.selection.is_some() && take.is_short()
                })
                .map(|(_, take)| take.room)
                .min();
            let missing = wanted - usable.unwrap_or_else(|| pool.usage.free(domain, &[]));
            when_back(&known, missing).filter(|_| wanted > 1 && missing > 0)
        })
    }
}
