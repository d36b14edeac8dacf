//! What an installation runs besides `berth serve`: the second scheduler's supervisor, and the
//! clean-up at the end. See `docs/install.md`.

mod following;
mod gates;
mod scheduler;
mod skew;
pub mod supervisor;
pub mod uninstall;
