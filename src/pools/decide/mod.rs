//! The decisions: plain functions of the [`State`](super::state::State), with time passed in.

pub mod assess;
pub mod filter;
pub mod plan;
pub mod preempt;
pub mod promises;
pub mod reason;
pub mod reserve;
pub mod rewind;
pub mod score;
pub mod shortlist;

#[cfg(test)]
mod tests;
