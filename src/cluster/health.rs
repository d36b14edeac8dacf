//! How each watch is doing, for readiness and for leading.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use crate::cluster::lease::Fitness;

/// Longer than a restart of the API server, which should not take every replica out of service.
const BROKEN_AFTER: Duration = Duration::from_secs(30);
/// As long as a dead leader would keep the Lease.
const UNFIT_AFTER: Duration = Duration::from_secs(10);

/// The state of one watch.
#[derive(Clone)]
pub struct Check(Arc<CheckState>);

struct CheckState {
    name: &'static str,
    synced: SetOnce<()>,
    failure: Mutex<Option<(Instant, String)>>,
    /// Changes were missed, and a new list is under way. That is no reason to leave the Service.
    behind: AtomicBool,
    /// What was listed can no longer be trusted.
    lost: AtomicBool,
}

impl Check {
    /// A check that `/readyz` does not wait for.
    pub fn new(name: &'static str) -> Self {
        Self(Arc::new(CheckState {
            name,
            synced: SetOnce::new(),
            failure: Mutex::new(None),
            behind: false.into(),
            lost: false.into(),
        }))
    }

    pub fn name(&self) -> &'static str {
        self.0.name
    }

    pub fn is_synced(&self) -> bool {
        self.0.synced.initialized() && !self.0.lost.load(Ordering::SeqCst)
    }

    /// Waits for the first full list.
    pub async fn synced(&self) {
        self.0.synced.wait().await;
    }

    pub fn mark_synced(&self) {
        self.0.behind.store(false, Ordering::SeqCst);
        self.0.lost.store(false, Ordering::SeqCst);
        self.0.synced.set(()).ok();
    }

    /// Until the next [`Self::mark_synced`].
    pub fn mark_behind(&self) {
        self.0.behind.store(true, Ordering::SeqCst);
    }

    /// What was listed can no longer be trusted, so the replica is unready at once.
    pub fn mark_lost(&self, cause: String) {
        self.mark_failing(cause);
        self.0.lost.store(true, Ordering::SeqCst);
    }

    pub fn mark_working(&self) {
        *self.0.failure.lock() = None;
    }

    pub fn mark_failing(&self, cause: String) {
        let mut failure = self.0.failure.lock();
        *failure = Some((failure.take().map_or_else(Instant::now, |(since, _)| since), cause));
    }

    fn problem(&self) -> Option<String> {
        let name = self.name();
        match (self.is_synced(), &*self.0.failure.lock()) {
            (false, None) => Some(format!("{name}: not listed yet")),
            (false, Some((_, cause))) => Some(format!("{name}: not listed yet: {cause}")),
            (true, Some((since, cause))) if since.elapsed() >= BROKEN_AFTER => {
                Some(format!("{name}: the watch is broken: {cause}"))
            }
            (true, _) => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<Vec<Check>>>);

impl Health {
    /// Adds a check that must be synced and working for this replica to be ready.
    pub fn require(&self, name: &'static str) -> Check {
        let check = Check::new(name);
        self.0.lock().push(check.clone());
        check
    }

    /// From now on, as if it had been [required](Self::require).
    pub fn adopt(&self, check: Check) {
        self.0.lock().push(check);
    }

    /// Whether each of these watches has listed, and none is failing or listing again right now.
    pub fn are_current(&self, names: &[&str]) -> bool {
        self.0.lock().iter().filter(|check| names.contains(&check.name())).all(|check| {
            check.is_synced() && !check.0.behind.load(Ordering::SeqCst) && check.0.failure.lock().is_none()
        })
    }

    /// How much of the background work this replica could do. Nothing is released without the `vital` watches.
    pub fn fitness(&self, vital: &[&str]) -> Fitness {
        let of = |check: &Check| {
            let failing = check.0.failure.lock().as_ref().is_some_and(|(since, _)| since.elapsed() >= UNFIT_AFTER);
            match vital.contains(&check.name()) {
                true if failing || !check.is_synced() => Fitness::Unable,
                false if failing => Fitness::Impaired,
                _ => Fitness::Sound,
            }
        };
        self.0.lock().iter().map(of).min().unwrap_or(Fitness::Sound)
    }

    /// Why some watch is failing at this moment, however briefly.
    pub fn first_failure(&self) -> Option<String> {
        self.0.lock().iter().find_map(|check| Some(check.0.failure.lock().as_ref()?.1.clone()))
    }

    pub fn problems(&self) -> Vec<String> {
        self.0.lock().iter().filter_map(Check::problem).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn ready_after_the_first_list_and_until_a_watch_stays_broken() {
        let health = Health::default();
        let pods = health.require("pods");
        assert_eq!(health.problems(), ["pods: not listed yet"]);
        pods.mark_synced();
        pods.mark_failing("refused".into());
        assert!(health.problems().is_empty());
        tokio::time::advance(BROKEN_AFTER).await;
        pods.mark_failing("still refused".into());
        assert_eq!(health.problems(), ["pods: the watch is broken: still refused"]);
        assert_eq!([health.fitness(&["pods"]), health.fitness(&[])], [Fitness::Unable, Fitness::Impaired]);
        assert!(health.are_current(&["nodes"]));
        pods.mark_working();
        assert!(health.problems().is_empty() && health.are_current(&["pods"]));
        pods.mark_behind();
        assert!(health.problems().is_empty() && !health.are_current(&["pods"]));
        pods.mark_synced();
        assert!(health.are_current(&["pods"]));
    }
}
