//! Waits to learn where the last pod went, when that decides where the next can go.
//!
//! The scheduler binds in the background and goes straight on to the next pod. Where filter has
//! passed several nodes, Berth can only guess on which to set the unit aside; and a pod that shares
//! must see the first sharer's Holds. In those cases the next filter call waits for the bind to arrive.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::Name;

/// A bind follows within a millisecond or two, or else the scheduler has other plans.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

struct Passed {
    uid: Name,
    pools: Vec<Name>,
    units: i64,
    until: Instant,
}

/// The pods that have passed filter and whose bind has not arrived.
#[derive(Default)]
pub struct Handover(watch::Sender<Vec<Passed>>);

impl Handover {
    pub fn passed(&self, uid: &Name, pools: Vec<Name>, units: i64) {
        let now = Instant::now();
        self.0.send_modify(|passed| {
            passed.retain(|each| each.until > now && each.uid != *uid);
            passed.push(Passed { uid: uid.clone(), pools, units, until: now + LONGEST_WAIT });
        });
    }

    pub fn arrived(&self, uid: &Name) {
        self.0.send_modify(|passed| passed.retain(|each| each.uid != *uid));
    }

    /// Waits while other pods' binds could take more than `spare` units of these pools. True if it did.
    pub async fn settle(&self, uid: &Name, pools: &[Name], spare: i64) -> bool {
        let now = Instant::now();
        let harmless = |passed: &Vec<Passed>| {
            let rivals = passed.iter().filter(|each| each.uid != *uid && each.until > now);
            rivals.filter(|each| each.pools.iter().any(|pool| pools.contains(pool))).map(|each| each.units).sum::<i64>()
                <= spare
        };
        if harmless(&self.0.borrow()) {
            return false;
        }
        let _ = tokio::time::timeout(LONGEST_WAIT, self.0.subscribe().wait_for(harmless)).await.map(drop);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn filter_waits_only_for_a_bind_that_could_take_its_unit() {
        let (handover, started) = (Handover::default(), Instant::now());
        let (first, second, seats) = ("first".into(), "second".into(), ["seats".into()]);
        handover.passed(&first, seats.to_vec(), 1);
        assert!(!handover.settle(&second, &seats, 1).await, "there is a unit to spare");
        assert!(!handover.settle(&second, &["rigs".into()], 0).await, "it is another pool");
        assert!(!handover.settle(&first, &seats, 0).await, "it is the same pod");
        let (waited, ()) =
            tokio::join!(biased; handover.settle(&second, &seats, 0), async { handover.arrived(&first) });
        assert!(waited && started.elapsed().is_zero());

        handover.passed(&first, seats.to_vec(), 1);
        assert!(handover.settle(&second, &seats, 0).await);
        assert_eq!(started.elapsed(), LONGEST_WAIT, "the bind never came");
    }
}
