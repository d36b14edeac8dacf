//! The decisions, on states built by hand.

mod line;
mod preemption;
mod uncounted;
mod units;
