//! Talking to the API server: requests, watches, Events, the Lease and retry queues.

pub mod connect;
pub mod events;
pub mod lease;
pub mod meta;
pub mod pod;
pub mod queue;
pub mod rest;
pub mod watch;
