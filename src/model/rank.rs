//! The order of service.

use std::cmp::Reverse;
use std::ops::Deref;
use std::sync::Arc;

use jiff::Timestamp;

use crate::api::meta::ObjectRef;

/// A place in line; the smallest is served first. The line's indexes share one copy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(Arc<Place>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    preempting: Reverse<bool>,
    priority: Reverse<i32>,
    pub created: Timestamp,
    admitted: Timestamp,
    pub object: ObjectRef,
}

impl Deref for Rank {
    type Target = Place;

    fn deref(&self) -> &Place {
        &self.0
    }
}

impl Rank {
    pub fn new(preempting: bool, priority: i32, created: Timestamp, admitted: Timestamp, object: &ObjectRef) -> Self {
        let (preempting, priority) = (Reverse(preempting), Reverse(priority));
        Self(Arc::new(Place { preempting, priority, created, admitted, object: object.clone() }))
    }

    /// Its own object, with the age of one rank and the priority of another.
    pub fn within_gang(&self, age: &Self, priority: i32) -> Self {
        Self::new(false, priority, age.created, age.admitted, &self.object)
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
