//! Keeps the scheduler from running far ahead of the binds.
//!
//! It chooses nodes faster than the API server takes writes. Unchecked, a burst ends with hundreds
//! of binds in progress, each on a connection of its own and all nearing the scheduler's timeout.

use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

const MOST_BINDS: usize = 48;
/// Other pods may be queued behind this one, so stuck binds must not stop the scheduler.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

pub struct Backlog(Semaphore);

impl Default for Backlog {
    fn default() -> Self {
        Self(Semaphore::new(MOST_BINDS))
    }
}

impl Backlog {
    /// Counts a bind until the result is dropped. A bind itself never waits.
    pub fn count_bind(&self) -> Option<SemaphorePermit<'_>> {
        self.0.try_acquire().ok()
    }

    /// Waits briefly if too many binds are in progress.
    pub async fn make_room(&self) {
        let _ = tokio::time::timeout(LONGEST_WAIT, self.0.acquire()).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_backlog_holds_filter_until_a_bind_ends_but_not_for_long() {
        let (backlog, started) = (Backlog::default(), Instant::now());
        let mut binds: Vec<_> = (1..MOST_BINDS).map(|_| backlog.count_bind()).collect();
        backlog.make_room().await;
        binds.push(backlog.count_bind());
        backlog.make_room().await;
        assert_eq!(started.elapsed(), LONGEST_WAIT);
        let end_one = async {
            sleep(LONGEST_WAIT / 2).await;
            binds.pop();
        };
        tokio::join!(backlog.make_room(), end_one);
        assert_eq!(started.elapsed(), LONGEST_WAIT + LONGEST_WAIT / 2);
    }
}
