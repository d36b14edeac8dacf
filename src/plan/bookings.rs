//! Whether a booking is certain: enough units are free for all its time, by time limits and other bookings.

use jiff::{SignedDuration, Timestamp};

use super::State;
use super::assess::Assessment;
use super::line::Who;
use super::promises::Promises;
use crate::Name;
use crate::api::Claim;
use crate::facts::bookings::{Booking, most_at_once};
use crate::facts::pool::PoolEntry;
use crate::facts::time_limits::later;
use crate::hash::HashMap;
use crate::model::shape::Shape;

/// Every ask of the pool goes through its certain bookings.
const MOST_IN_A_POOL: usize = 1_024;
const MOST_IN_A_NAMESPACE: usize = 128;
/// A booking keeps its units though their holders let go this many seconds late.
const SLACK: i64 = 300;
/// Times that are tried in the search for a free one.
const MOST_TRIES: usize = 64;

/// Why a booking is not certain.
#[derive(Debug, PartialEq)]
pub struct Doubt {
    pub reason: &'static str,
    pub message: String,
    pub first_free_at: Option<Timestamp>,
}

fn doubt<T>(reason: &'static str, message: String) -> Result<T, Doubt> {
    Err(Doubt { reason, message, first_free_at: None })
}

/// By unit: the times in which it is taken, in order.
struct Calendar<'a>(HashMap<&'a Name, Vec<(Timestamp, Timestamp)>>);

impl Calendar<'_> {
    /// The first time from then on at which the unit is free for that long; `Timestamp::MAX` for never.
    fn first_free(&self, unit: &Name, from: Timestamp, seconds: u32) -> Timestamp {
        let taken = self.0.get(unit).into_iter().flatten();
        taken.fold(from, |start, (begins, ends)| if *begins < later(start, seconds) { start.max(*ends) } else { start })
    }
}

impl State {
    /// The units to keep for a booking that begins at `start`. It stays with those that it has while they will do.
    pub fn book_units(&self, claim: &Claim, start: Timestamp, now: Timestamp) -> Result<Vec<Name>, Doubt> {
        let (name, namespace, count) = (&claim.spec.pool, &claim.metadata.namespace, claim.spec.count as usize);
        let found = self.pools.get(name).and_then(|pool| Some((pool, pool.spec.max_booking_days?)));
        let Some((pool, days)) = found else {
            return doubt("NoBookings", format!("pool {name} takes no bookings; give it maxBookingDays"));
        };
        if start > later(now, days.saturating_mul(86_400)) {
            return doubt("TooFarAhead", format!("pool {name} takes bookings at most {days} days ahead"));
        }
        let (shape, nothing) = (Shape::of_claim(namespace, &claim.metadata.name), Promises::default());
        let assessment = Assessment::new(self, &shape, Who::Claim, &claim.metadata.uid, nothing.seen_by(&[]));
        let Some(ask) = assessment.asks.first() else { return Ok(Vec::new()) };
        if let Some(why) = ask.barred {
            return doubt("Refused", ask.explain(why));
        }
        // Two leaders may have given one unit twice. The older booking keeps it.
        let age = |claim: &Claim| (claim.metadata.creation_timestamp, claim.metadata.uid.clone());
        let others =
            Vec::from_iter(self.bookings(pool).filter(|other| !claim.is_certain() || age(other.claim) < age(claim)));
        let own = Vec::from_iter(others.iter().filter(|other| other.claim.metadata.namespace == *namespace));
        if others.len() >= MOST_IN_A_POOL || own.len() >= MOST_IN_A_NAMESPACE {
            return doubt(
                "TooMany",
                format!("a pool takes {MOST_IN_A_POOL} bookings, and {MOST_IN_A_NAMESPACE} from one namespace"),
            );
        }
        let (seconds, calendar) =
            (pool.booked_for(claim), self.calendar(pool, &others, &claim.status.booked_devices, now));
        if let Some(limit) = ask.limit.filter(|limit| {
            self.held_during(pool, namespace, &own, (start, seconds), now) + count as i64 > (*limit).into()
        }) {
            return doubt(
                "NamespaceLimit",
                format!("its namespace may hold {limit} of pool {name}, with its other bookings and holders"),
            );
        }
        let all = || (0..).map_while(|number| pool.usage.inventory.device("", number));
        let is_usable = |unit: &Name| pool.offers_device(unit, "") && !ask.shuns("", unit) && ask.selects("", unit);
        let is_free = |unit: &Name| is_usable(unit) && calendar.first_free(unit, start, seconds) == start;
        let mut units =
            Vec::from_iter(claim.status.booked_devices.iter().filter(|unit| is_free(unit)).take(count).cloned());
        let more =
            Vec::from_iter(all().filter(|unit| !units.contains(unit) && is_free(unit)).take(count - units.len()));
        units.extend(more);
        if units.len() == count {
            return Ok(units);
        }
        // Few are taken, or enough would have been free.
        let (usable, mut time) = (Vec::from_iter(all().filter(is_usable)), start);
        if usable.len() < count {
            return doubt("Refused", format!("pool {name} has too few units that it can use"));
        }
        for _ in 0..MOST_TRIES {
            let mut times = Vec::from_iter(usable.iter().map(|unit| calendar.first_free(unit, time, seconds)));
            match *times.select_nth_unstable(count - 1).1 {
                first if first == Timestamp::MAX => {
                    return doubt(
                        "NoTimeLimit",
                        format!("holders of pool {name} have no time limit, so nothing says when they end"),
                    );
                }
                first if first > time => time = first,
                _ => {
                    let message =
                        format!("the units of pool {name} are taken then; the first time that is free is {time:.0}");
                    return Err(Doubt { reason: "Clash", message, first_free_at: Some(time) });
                }
            }
        }
        doubt("Clash", format!("the units of pool {name} are taken then"))
    }

    fn calendar<'a>(
        &'a self,
        pool: &PoolEntry,
        bookings: &[Booking<'a>],
        own: &[Name],
        now: Timestamp,
    ) -> Calendar<'a> {
        let mut units: HashMap<&Name, Vec<_>> = HashMap::default();
        for (_, hold) in self.holds.of_pool(&pool.meta.name) {
            let end = self.free_by(pool, &hold.spec, now).unwrap_or(Timestamp::MAX);
            let slack = SignedDuration::from_secs(if end < Timestamp::MAX && own.contains(&hold.spec.device) {
                SLACK
            } else {
                0
            });
            let end = end.checked_sub(slack).unwrap_or(end);
            units.entry(&hold.spec.device).or_default().push((Timestamp::MIN, end));
        }
        for Booking { claim, start, end } in bookings {
            claim.status.booked_devices.iter().for_each(|unit| units.entry(unit).or_default().push((*start, *end)));
        }
        units.values_mut().for_each(|times| times.sort_unstable());
        Calendar(units)
    }

    /// What the namespace may hold or have booked at some point in that time.
    fn held_during(
        &self,
        pool: &PoolEntry,
        namespace: &Name,
        own: &[&Booking],
        (start, seconds): (Timestamp, u32),
        now: Timestamp,
    ) -> i64 {
        let holds = self.holds.of_pool(&pool.meta.name).map(|(_, hold)| &hold.spec);
        let held = holds.filter(|hold| {
            !hold.is_resting()
                && hold.holder.namespace == *namespace
                && self.free_by(pool, hold, now).is_none_or(|end| end > start)
        });
        let booked = own.iter().filter(|other| other.start < later(start, seconds) && other.end > start);
        held.count() as i64 + most_at_once(booked.map(|other| &**other))
    }
}
