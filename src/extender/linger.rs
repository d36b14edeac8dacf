//! Keeps the next pod in line from just missing a unit that is on its way back.
//!
//! When a holder ends, the scheduler at once tries every waiter again, while releasing the unit
//! takes a few writes longer. If the next pod were refused in that gap, schedulers before 1.33
//! would leave it for a second of backoff. So its answer waits a moment.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Name;
use crate::dispatch::{Signal, Urgency};
use crate::facts::Change;
use crate::hash::HashMap;
use crate::runtime::Store;

/// Berth's watch may be this far behind the scheduler's.
const FOR_NEWS: Duration = Duration::from_millis(15);
/// From a holder's end until its unit is free.
const FOR_RELEASE: Duration = Duration::from_millis(250);
/// After waiting in vain, nobody waits for this many times as long: the scheduler is held up meanwhile.
const IDLE_FACTOR: u32 = 10;

#[derive(Default)]
pub struct Linger {
    /// When a holder of each pool last ended.
    ended: Mutex<HashMap<Name, Instant>>,
    idle_until: Mutex<Option<Instant>>,
    news: Notify,
}

impl Linger {
    pub fn start(store: &Store) -> Arc<Self> {
        let linger = Arc::new(Self::default());
        let this = linger.clone();
        store.subscribe(move |change, state| {
            if let Change::Pod(pod) = change
                && state.pods.get(&pod.uid).is_none()
            {
                let held = state.holds.of_user(&pod.uid).map(|(_, hold)| &hold.spec.pool);
                for pool in held.chain(state.claims.of_pod(&pod.uid).map(|claim| &claim.spec.pool)) {
                    if state.pools.get(pool).is_some_and(|pool| pool.spec.rest_seconds().is_none()) {
                        this.ended.lock().insert(pool.clone(), Instant::now());
                    }
                }
            }
        });
        let this = linger.clone();
        store.subscribe_to_line(move |signal, _| {
            if matches!(signal, Signal::Outdated | Signal::Planned(_)) {
                this.news.notify_waiters();
            }
        });
        linger
    }

    /// If this refused pod is next in line, waits briefly for its turn. True if it should be judged again.
    pub async fn for_turn(&self, store: &Store, uid: &str, pools: &[Name]) -> bool {
        let started = Instant::now();
        if self.idle_until.lock().is_some_and(|until| started < until)
            || !store.update(|state| state.dispatch.linger(uid, started + FOR_NEWS + FOR_RELEASE))
        {
            return false;
        }
        loop {
            let news = self.news.notified();
            store.update(|state| state.plan_if(Urgency::BeforeNextAnswer, Instant::now()));
            if store.read(|state| state.dispatch.has_turn(uid)) {
                return true;
            }
            let ended = pools.iter().filter_map(|pool| self.ended.lock().get(pool).copied()).max();
            let deadline =
                ended.map_or(started, |ended| ended.min(started + FOR_NEWS) + FOR_RELEASE).max(started + FOR_NEWS);
            if deadline <= Instant::now() {
                *self.idle_until.lock() = Some(Instant::now() + started.elapsed() * IDLE_FACTOR);
                return true;
            }
            let _ = tokio::time::timeout_at(deadline, news).await;
        }
    }
}
