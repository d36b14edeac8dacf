//! Talking to the API server: requests, watches, Events, the Lease and retry queues.

mod access;
pub mod client;
pub mod connect;
mod credentials;
pub mod events;
mod exchange;
pub mod health;
mod history;
mod kubeconfig;
pub mod lease;
pub mod queue;
pub mod release;
mod transport;
pub mod watch;
