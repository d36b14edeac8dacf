//! Answers for the operator: what `berth status` and `berth explain` say.
//!
//! Each report is worked out from the allocator's own `State`, so it needs no running Berth.
//! The types are the `-o json` format, which `docs/commands.md` describes; `view` lays them out.

mod advice;
pub mod explain;
pub mod group;
mod growth;
mod holders;
mod obstacles;
mod outside;
pub mod rollout;
#[cfg(test)]
pub mod scene;
pub mod status;
pub mod taints;
mod teams;
#[cfg(test)]
mod tests;
mod uncounted;
pub mod view;
pub mod words;
pub mod workload;
