//! Closes the gap between one pod's filter call and its bind.
//!
//! The scheduler binds in the background and goes straight on to the next pod, so that pod's
//! filter call can arrive first and be shown a unit that is as good as taken. Its bind would then
//! fail and cost it a second. Where that could happen, filter waits for the bind to arrive.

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
