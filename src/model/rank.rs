//! The order of service.

use std::cmp::Reverse;

use jiff::Timestamp;

use crate::api::meta::ObjectRef;

/// A place in line; the smallest is served first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    preempting: Reverse<bool>,
    priority: Reverse<i32>,
    pub created: Timestamp,
    admitted: Timestamp,
    pub object: ObjectRef,
}

impl Rank {
    pub fn new(preempting: bool, priority: i32, created: Timestamp, admitted: Timestamp, object: &ObjectRef) -> Self {
        Self { preempting: Reverse(preempting), priority: Reverse(priority), created, admitted, object: object.clone() }
    }

    pub fn is_preempting(&self) -> bool {
        self.preempting.0
    }

    pub fn priority(&self) -> i32 {
        self.priority.0
    }

    /// Greater is younger.
    pub fn age_order(&self) -> (Timestamp, Timestamp) {
        (self.created, self.admitted)
    }
}
