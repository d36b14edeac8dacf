//! A Claim keeps its units while its users come and go, but each user checks out a seat of its own.

use jiff::Timestamp;

use crate::Name;
use crate::api::Claim;
use crate::api::hold::HoldSpec;
use crate::api::outside::ClaimOutside;
use crate::api::reading::short_host;
use crate::facts::pool::PoolEntry;
use crate::facts::{Change, Facts};

impl Claim {
    /// Its borrower's machine, with the seats that this had before the Claim got its units.
    pub fn desk(&self) -> Option<(&Name, i64)> {
        let outside = self.status.outside.as_ref().filter(|outside| !outside.host.is_empty())?;
        Some((&outside.host, outside.seats_before.unwrap_or(0).into()))
    }

    fn left_at(&self) -> Option<Timestamp> {
        self.status.outside.as_ref()?.left_at
    }
}

impl Facts {
    pub fn has_licence_server(&self, pool: &str) -> bool {
        self.pools.get(pool).is_some_and(|pool| pool.spec.outside.is_some())
    }

    pub fn claim_on(&self, hold: &HoldSpec) -> Option<&Claim> {
        self.claims.find(hold.claim()?).map(AsRef::as_ref)
    }

    /// That part of the Claim's status, as it gets its units or another pod.
    pub fn outside_on_commit(&self, claim: &Claim) -> Option<ClaimOutside> {
        if claim.is_allocated() {
            return claim.status.outside.clone();
        }
        let pool = self.pools.get(&claim.spec.pool).filter(|pool| pool.spec.outside.is_some())?;
        let host = Some(short_host(&claim.spec.host)).filter(|host| !host.is_empty())?;
        let seats_before = self.foreign_seats(pool, &host).min(i32::MAX.into()) as u32;
        Some(ClaimOutside { host, seats_before: (seats_before > 0).then_some(seats_before), left_at: None })
    }

    /// When its last pod left, if no reading has yet shown whether that pod's seat went back.
    pub fn claim_awaits_reading(&self, claim: &Claim) -> Option<Timestamp> {
        self.unread_since(self.pools.get(&claim.spec.pool)?, claim.left_at()?)
    }

    /// Whether the server might refuse a pod that joins this Claim, which has its units.
    pub fn claim_lacks_a_seat(&self, claim: &Claim) -> bool {
        let Some(pool) = self.pools.get(&claim.spec.pool).filter(|pool| pool.spec.outside.is_some()) else {
            return false;
        };
        pool.outside.blocks
            || self.claim_awaits_reading(claim).is_some()
            || (claim.status.pods.is_empty() && self.is_overdrawn_for(pool, claim))
    }

    /// Other Claims that nobody uses are left out, or two of them would keep each other from the last seat.
    fn is_overdrawn_for(&self, pool: &PoolEntry, claim: &Claim) -> bool {
        let short = pool.usage.ceiling.map_or(0, |ceiling| pool.usage.used - ceiling.now);
        let is_unused = |other: &Claim| {
            other.metadata.uid != claim.metadata.uid && other.status.pods.is_empty() && other.desk().is_none()
        };
        let holds = self.holds.of_pool(&pool.meta.name).map(|(_, hold)| &hold.spec);
        let unused = holds.filter(|hold| self.claim_on(hold).is_some_and(is_unused));
        short > 0 && short > unused.map(HoldSpec::units).sum()
    }

    /// The Pool's status asks the meter for a reading.
    pub(in crate::facts) fn follow_departure(&mut self, old: Option<&Claim>, new: Option<&Claim>) {
        if let Some(claim) = new.filter(|new| new.left_at() > old.and_then(Claim::left_at)) {
            self.note(Change::Pool(claim.spec.pool.clone()));
        }
    }
}
