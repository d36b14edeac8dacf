//! The webhook listener: what it does to pods.

mod advice;
mod env_from;
mod lookup;
mod patch;
pub mod pods;
mod reapply;
pub mod route;
mod safeguards;
mod variables;

pub const ROUTE: &str = "/mutate/pods";
pub const WARN_ROUTE: &str = "/warn";
