//! The webhook listener: the protocol, and what it does to pods.

mod lookup;
mod patch;
pub mod pods;
pub mod review;
mod variables;
