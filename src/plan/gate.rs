//! Whether a new pod should start behind Berth's gate.

use super::State;
use super::line::Waiter;
use super::planner::Planner;
use crate::Name;
use crate::model::shape::Shape;

impl State {
    /// True if the front is full of pods that would be served first, and it cannot have its units now.
    pub fn belongs_in_tail(&self, shape: &Shape, priority: i32) -> bool {
        let front = self.line.front_length as i64;
        let has_no_room = || {
            let mut planner = Planner::new(self, self.line.promised.clone());
            planner.place(&Waiter::newcomer(shape.clone()), "").is_none()
        };
        let is_crowded = |name: &Name| {
            let ahead = self.line.demand.from(name, priority);
            let Some(pool) = self.pools.get(name).filter(|_| ahead.waiters + ahead.untried_pods >= front) else {
                return false;
            };
            // In a burst, pods are made faster than the scheduler has them refused.
            let room = self.unused(pool).saturating_sub(self.line.promised.total(name)).max(0);
            let lacking = (ahead.untried_units - room).max(0) as f64 / ahead.untried_units.max(1) as f64;
            let will_wait = (ahead.untried_pods as f64 * lacking).round() as i64;
            ahead.waiters + will_wait >= front && (will_wait > 0 || has_no_room())
        };
        front > 0 && self.pools_of(shape).iter().any(is_crowded)
    }
}
