//! The listeners: TLS, probes, the memory of requests, and the protocol that all webhooks speak.

pub mod body;
pub mod listener;
pub mod memory;
mod metered;
pub mod probes;
pub mod review;
pub mod shutdown;
pub mod tls;
