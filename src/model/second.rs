//! A time to the second, in a quarter of the room, for what is kept of each of very many pods.

use std::num::NonZeroU32;

use jiff::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Second(NonZeroU32);

impl From<Timestamp> for Second {
    fn from(time: Timestamp) -> Self {
        Self(NonZeroU32::MIN.saturating_add((time.as_second() - 1).clamp(0, u32::MAX.into()) as u32))
    }
}

impl Second {
    pub fn time(self) -> Timestamp {
        self.plus(0)
    }

    pub fn plus(self, seconds: u32) -> Timestamp {
        Timestamp::from_second(i64::from(self.0.get()) + i64::from(seconds)).unwrap_or(Timestamp::MAX)
    }
}
