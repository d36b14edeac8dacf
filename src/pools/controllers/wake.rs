//! Plans the waiting line as things change, and wakes the pods whose turn has come.
//!
//! In a quiet cluster kube-scheduler leaves a refused pod for five minutes; a patch brings it
//! back at once.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::WORKERS;
use crate::cluster::meta::ObjectRef;
use crate::cluster::queue::{Next, Queue};
use crate::pools::Allocator;
use crate::pools::state::line::Urgency;
use crate::pools::state::{Change, State};

/// Planning rests this many times as long as it worked, so it never hogs the lock.
const REST_FACTOR: u32 = 10;
const SHORTEST_REST: Duration = Duration::from_millis(5);
const REWIND_DEADLINE: Duration = Duration::from_millis(50);

pub fn start(allocator: &Arc<Allocator>) {
    let (wakes, outdated) = (Queue::new("wake"), Arc::new(Notify::new()));
    let (due, notify) = (wakes.clone(), outdated.clone());
    allocator.store.subscribe(move |change, _| match change {
        Change::Line | Change::Planned => notify.notify_one(),
        Change::Wake(pod) => due.add(pod.clone()),
        _ => {}
    });
    let this = allocator.clone();
    allocator.context.tasks.spawn("line", async move {
        this.store.synced().await;
        let on_taking_over = this.context.leadership.on_each_term(|| this.store.update(State::renew_untried_turns));
        tokio::join!(on_taking_over, keep_planned(&this, &outdated), wakes.run(WORKERS, |pod| wake(&this, pod)));
    });
}

async fn keep_planned(this: &Allocator, outdated: &Notify) {
    loop {
        let (deadline, worked) = this.store.update(|state| {
            let started = Instant::now();
            state.plan_if(Urgency::Soon, started);
            (state.line.next_deadline, started.elapsed())
        });
        tokio::time::sleep(SHORTEST_REST.max(worked * REST_FACTOR)).await;
        let _ = tokio::time::timeout_at(
            deadline.unwrap_or_else(|| Instant::now() + Duration::from_secs(60)),
            outdated.notified(),
        )
        .await;
    }
}

impl Allocator {
    /// Call before the scheduler is told that this pod is refused: see `decide::rewind`.
    pub async fn rewind_scheduler(&self, refused: &str) {
        if let Some((holder, version)) = self.store.update(|state| state.take_rewind(refused)) {
            // Only speed depends on it, and a conflict means that someone else has made the change.
            let _ = tokio::time::timeout(REWIND_DEADLINE, self.nudge(&holder, version)).await;
        }
    }
}

/// The replica that refused the pod wakes it, and so does the leader in case that one is gone.
/// Both patch the same version, so only one patch lands.
async fn wake(this: &Allocator, pod: ObjectRef) -> anyhow::Result<Next> {
    let version = this.store.read(|state| {
        let waiter = state.line.get(&pod.uid).filter(|waiter| !waiter.binding)?;
        let due = waiter.turn.as_ref()?.wake_pending && (waiter.refusal > 0 || this.context.leadership.is_leader());
        // A pod with Holds is being bound by another replica, and a patch would fail its Binding.
        let idle = state.tickets_due(&pod.uid).is_none();
        state.pods.get(&pod.uid).filter(|_| due && idle).map(|asker| asker.version)
    });
    let Some(version) = version else { return Ok(Next::Done) };
    match this.nudge(&pod, version).await {
        Ok(()) => this.metrics.wakes.with_label_values::<&str>(&[]).inc(),
        Err(error) if error.is_not_found() => {}
        Err(error) => return Err(error.into()),
    }
    Ok(Next::Done)
}
