//! Readiness, and the probe listener's routes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use http::{StatusCode, header};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Context;

/// Longer than a restart of the API server, which should not take every replica out of service.
const BROKEN_AFTER: Duration = Duration::from_secs(30);

/// The state of one watch.
#[derive(Clone)]
pub struct Check(Arc<CheckState>);

struct CheckState {
    name: &'static str,
    synced: watch::Sender<bool>,
    failure: Mutex<Option<(Instant, String)>>,
    /// Changes were missed, and a new list is under way. That is no reason to leave the Service.
    behind: AtomicBool,
}

impl Check {
    /// A check that `/readyz` does not wait for.
    pub fn new(name: &'static str) -> Self {
        Self(Arc::new(CheckState {
            name,
            synced: watch::Sender::new(false),
            failure: Mutex::new(None),
            behind: false.into(),
        }))
    }

    pub fn name(&self) -> &'static str {
        self.0.name
    }

    pub fn is_synced(&self) -> bool {
        *self.0.synced.borrow()
    }

    /// Waits for the first full list.
    pub async fn synced(&self) {
        let _ = self.0.synced.subscribe().wait_for(|synced| *synced).await;
    }

    pub fn mark_synced(&self) {
        self.0.behind.store(false, Ordering::SeqCst);
        self.0.synced.send_replace(true);
    }

    /// Until the next [`Self::mark_synced`].
    pub fn mark_behind(&self) {
        self.0.behind.store(true, Ordering::SeqCst);
    }

    /// What was listed can no longer be trusted, so the replica is unready at once.
    pub fn mark_lost(&self, cause: String) {
        self.mark_failing(cause);
        self.0.synced.send_replace(false);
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

    /// Whether every watch has listed and none is failing or listing again right now.
    pub fn is_current(&self) -> bool {
        self.0.lock().iter().all(|check| {
            check.is_synced() && !check.0.behind.load(Ordering::SeqCst) && check.0.failure.lock().is_none()
        })
    }

    /// Why some watch is failing at this moment, however briefly.
    pub fn first_failure(&self) -> Option<String> {
        self.0.lock().iter().find_map(|check| Some(check.0.failure.lock().as_ref()?.1.clone()))
    }

    fn problems(&self) -> Vec<String> {
        self.0.lock().iter().filter_map(Check::problem).collect()
    }
}

/// `/healthz`, `/readyz` and `/metrics`.
pub fn routes(context: &Context) -> Router {
    let Context { health, metrics, tasks, .. } = context.clone();
    let ready = async move || match health.problems().as_slice() {
        _ if tasks.draining.is_cancelled() => (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n".to_owned()),
        [] => (StatusCode::OK, "ok\n".to_owned()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    };
    let page = async move || ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics.render());
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready)).route("/metrics", get(page))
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
        pods.mark_working();
        assert!(health.problems().is_empty() && health.is_current());
        pods.mark_behind();
        assert!(health.problems().is_empty() && !health.is_current());
        pods.mark_synced();
        assert!(health.is_current());
    }
}
