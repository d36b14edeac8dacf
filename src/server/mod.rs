//! The process around the parts: listeners, TLS, probes, metrics and background tasks.

pub mod body;
pub mod context;
pub mod health;
pub mod listener;
pub mod memory;
mod metered;
pub mod metrics;
pub mod shutdown;
pub mod tls;

pub use context::Context;
