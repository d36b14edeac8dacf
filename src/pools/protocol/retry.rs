//! Repeats a try at taking units while that is likely to help.

use std::time::Duration;

use tokio::time::Instant;
use tracing::debug;

use super::Setback;
use crate::cluster::backoff::Backoff;
use crate::cluster::meta::ObjectRef;
use crate::pools::Allocator;

/// No new try starts after this long. The line then decides when to start afresh.
const WINDOW: Duration = Duration::from_secs(4);
const PAUSE: Backoff = Backoff { first: Duration::from_millis(1), longest: Duration::from_millis(500) };
/// Each try writes every ticket again, so an asker that has used up a window before gets no second one.
const TRIES_AFTER_A_FAILURE: u32 = 3;
/// Between those few, so that a watch has time to catch up.
const LONGER_PAUSE: Backoff = Backoff { first: Duration::from_millis(250), ..PAUSE };

impl Allocator {
    /// `attempt` is told whether it is the first.
    pub(super) async fn keep_trying<F: Future<Output = Result<(), Setback>>>(
        &self,
        asker: &ObjectRef,
        attempt: impl Fn(bool) -> F,
    ) -> Result<(), Setback> {
        let started = Instant::now();
        let failed_before = self.store.read(|state| {
            state.line.get(&asker.uid).and_then(|own| own.failure.as_ref()).is_some_and(|last| last.is_recent(started))
        });
        let (most, backoff) = if failed_before { (TRIES_AFTER_A_FAILURE, LONGER_PAUSE) } else { (u32::MAX, PAUSE) };
        let mut tries = 0;
        loop {
            match attempt(tries == 0).await {
                Err(setback) if setback.is_worth_retrying() && started.elapsed() < WINDOW && tries + 1 < most => {
                    debug!(%asker, "trying again: {setback}");
                    // Random, so that two replicas that want the same unit fall out of step.
                    let longest = backoff.after(tries).as_millis() as u64;
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(0..longest))).await;
                    tries += 1;
                }
                outcome => return outcome,
            }
        }
    }
}
