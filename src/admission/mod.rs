//! The webhook listener: the protocol, and what it does to pods.

mod advice;
mod env_from;
mod lookup;
mod patch;
pub mod pods;
mod reapply;
pub mod review;
mod variables;
