//! Answers for the operator: what `berth status` and `berth explain` say.
//!
//! Each report is a plain function of the allocator's own `State`, so it needs no running Berth.
//! The types are the `-o json` format, which `docs/commands.md` describes; `view` lays them out.

mod advice;
pub mod explain;
mod holders;
mod obstacles;
#[cfg(test)]
pub mod scene;
pub mod status;
#[cfg(test)]
mod tests;
mod uncounted;
pub mod view;
mod words;
