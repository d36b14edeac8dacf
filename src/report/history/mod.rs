//! The reports that are made from history.

pub mod timeline;
pub mod usage;
pub mod what_if;
