//! The time of day for what the allocator stores. The simulation ties it to its paused clock.

use jiff::Timestamp;

#[cfg(test)]
pub use self::simulated::follow_tokio;

pub fn now() -> Timestamp {
    #[cfg(test)]
    if let Some(origin) = simulated::ORIGIN.get() {
        return Timestamp::UNIX_EPOCH + origin.elapsed();
    }
    Timestamp::now()
}

#[cfg(test)]
mod simulated {
    use std::cell::Cell;

    use tokio::time::Instant;

    thread_local! {
        pub static ORIGIN: Cell<Option<Instant>> = const { Cell::new(None) };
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
