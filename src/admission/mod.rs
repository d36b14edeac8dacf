//! The webhook listener: the protocol, and what it does to pods.

pub mod review;
