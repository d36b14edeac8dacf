//! The waiting line and the decisions about it. Nothing here does I/O, and time is passed in.
//!
//! - `assess` says whether a node can meet an ask; everything else builds on it.
//! - `pass` goes down the line with a `planner` and returns a plan. It changes nothing.
//! - `line` keeps who waits, adopts each plan, and runs the clocks.
//! - `filter`, `score`, `reserve`, `gate`, `gang`, `backfill`, `bookings`, `forecast` and `preempt` answer one question each.

pub mod assess;
mod backfill;
pub mod bookings;
mod choice;
pub mod filter;
pub mod forecast;
mod gang;
mod gate;
pub mod line;
mod pass;
pub mod planner;
pub mod preempt;
pub mod promises;
pub mod reason;
pub mod reserve;
pub mod score;
mod shortlist;
mod state;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod unsuitable;

pub use self::state::State;
