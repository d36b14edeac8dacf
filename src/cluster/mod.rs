//! Talking to the API server: requests, watches, Events, the Lease and retry queues.

pub mod backoff;
pub mod connect;
pub mod events;
mod exchange;
mod history;
mod kubeconfig;
pub mod lease;
pub mod meta;
pub mod pod;
pub mod queue;
pub mod release;
pub mod rest;
mod transport;
pub mod undecodable;
pub mod watch;
