//! The time of day for what the allocator stores. The simulation ties it to its paused clock.

use std::time::Duration;

use jiff::Timestamp;

#[cfg(test)]
pub use self::simulated::{follow_tokio, stop_at};

pub fn now() -> Timestamp {
    #[cfg(test)]
    if let Some(origin) = simulated::ORIGIN.get() {
        return Timestamp::UNIX_EPOCH + origin.elapsed();
    }
    #[cfg(test)]
    if let Some(stopped) = simulated::STOPPED.get() {
        return stopped;
    }
    Timestamp::now()
}

/// `None` once it has passed.
pub fn until(time: Timestamp) -> Option<Duration> {
    time.duration_since(now()).try_into().ok()
}

/// `None` if it is yet to come.
pub fn since(time: Timestamp) -> Option<Duration> {
    now().duration_since(time).try_into().ok()
}

#[cfg(test)]
mod simulated {
    use std::cell::Cell;

    use tokio::time::Instant;

    thread_local! {
        pub static ORIGIN: Cell<Option<Instant>> = const { Cell::new(None) };
        pub static STOPPED: Cell<Option<jiff::Timestamp>> = const { Cell::new(None) };
    }

    /// For the rest of this thread's test.
    pub fn stop_at(time: jiff::Timestamp) {
        STOPPED.set(Some(time));
    }

    pub struct Following;

    /// On this thread, until the result is dropped.
    pub fn follow_tokio() -> Following {
        ORIGIN.set(Some(Instant::now()));
        Following
    }

    impl Drop for Following {
        fn drop(&mut self) {
            ORIGIN.set(None);
        }
    }
}
