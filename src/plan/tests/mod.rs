//! The decisions, on states built by hand.

mod line;
mod offers;
mod preemption;
mod uncounted;
mod units;
