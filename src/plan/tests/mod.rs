//! The decisions, on states built by hand.

mod gate;
mod line;
mod nodeless;
mod offers;
mod outside;
mod preemption;
mod samples;
mod selectors;
mod set_aside;
mod tokens;
mod uncounted;
mod units;
