//! Whether a new pod joins the tail of the line. The webhook asks, so the answer does not wait for a plan.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::State;
use super::demand::PoolDemand;
use super::front::{Front, is_simply_full};
use super::published::Reader;
use crate::Name;
use crate::facts::Facts;
use crate::model::shape::Shape;
use crate::plan::schedule::Schedule;
use crate::plan::{Outlook, Who};

/// While the watch lags behind a burst, the front looks empty, and a pod cannot be gated later. So of those that can
/// only wait, no more than this many pass in that time, unless `--line-front` is more.
const MOST_LET_THROUGH: (usize, Duration) = (32, Duration::from_secs(5));

pub struct Gatekeeper {
    /// They are locked in this order, as their owner does.
    facts: Reader<Facts>,
    schedule: Reader<Schedule>,
    demand: Reader<PoolDemand>,
    front_length: usize,
    /// When it lately left a pod ungated that can only wait, oldest first.
    let_through: Mutex<VecDeque<Instant>>,
}

impl State {
    pub fn gatekeeper(&self) -> Gatekeeper {
        Gatekeeper {
            facts: self.facts.reader(),
            schedule: self.dispatch.schedule.reader(),
            demand: self.dispatch.demand.reader(),
            front_length: self.dispatch.front_length,
            let_through: Mutex::default(),
        }
    }
}

impl Gatekeeper {
    /// True if the front is full of pods that would be served first, and this one cannot have its units now.
    pub fn gates(&self, shape: &Shape, priority: i32) -> bool {
        if self.front_length == 0 {
            return false;
        }
        let (facts, schedule, demand) = (self.facts.read(), self.schedule.read(), self.demand.read());
        let front = Front { facts: &facts, schedule: &schedule, demand: &demand, longest: self.front_length };
        let in_every_way = |holds: &dyn Fn(&Shape, &Name) -> bool| {
            shape.ways().all(|way| facts.pools_of(way).iter().any(|pool| holds(way, pool)))
        };
        in_every_way(&|way, pool| front.is_crowded(way, pool, priority))
            || (in_every_way(&|way, pool| front.can_only_wait(way, pool)) && !self.lets_through())
    }

    fn lets_through(&self) -> bool {
        let (mut lately, (most, period)) = (self.let_through.lock(), MOST_LET_THROUGH);
        lately.retain(|at| at.elapsed() < period);
        let has_room = lately.len() < most.max(self.front_length);
        lately.extend(has_room.then(Instant::now));
        has_room
    }
}

impl Front<'_> {
    fn is_crowded(&self, way: &Shape, name: &Name, priority: i32) -> bool {
        let Some(pool) = self.facts.pools.get(name) else { return false };
        // In a burst, pods are made faster than the scheduler has them refused.
        let (ahead, room) = (self.demand.from(name, priority), self.idle_units(pool));
        let lacking = (ahead.untried_units - room).max(0) as f64 / ahead.untried_units.max(1) as f64;
        let will_wait = (ahead.untried_pods as f64 * lacking).round() as i64;
        let is_spoken_for = ahead.untried_units >= room.max(1);
        let length = self.length(pool, room - ahead.untried_units) as i64;
        ahead.waiters + will_wait >= length && (is_spoken_for || !self.has_room_for(way))
    }

    fn can_only_wait(&self, way: &Shape, name: &Name) -> bool {
        let is_full = self.facts.pools.get(name).is_some_and(|pool| is_simply_full(pool, self.idle_units(pool)));
        is_full && !self.has_room_for(way)
    }

    fn has_room_for(&self, shape: &Shape) -> bool {
        let outlook = Outlook::new(self.facts, Cow::Borrowed(self.schedule), crate::clock::now());
        let assessment = outlook.assess(shape, Who::Pod, "").in_brief();
        !assessment.fails_everywhere()
            && self.facts.nodes_with_room_for(shape).any(|node| assessment.verdict(node).is_ok())
    }
}
