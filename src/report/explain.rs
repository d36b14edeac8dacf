//! What `berth explain` knows of one pod.

use jiff::Timestamp;
use serde::Serialize;

use super::advice::{Advice, advise};
use super::obstacles::{Obstacle, Reason, obstacles, out_of_line};
use super::status::{PoolReport, Waiting};
use crate::Name;
use crate::api::keys::MANAGED;
use crate::cluster::meta::ObjectRef;
use crate::cluster::pod::Pod;
use crate::fit::resources::requests;
use crate::pools::state::State;
use crate::pools::state::line::Who;
use crate::pools::state::pods::{Asker, LastTry};
use crate::pools::state::shape::Shape;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    #[serde(flatten)]
    pub pod: ObjectRef,
    pub state: Stage,
    pub node: Name,
    pub priority: i32,
    pub created: Timestamp,
    pub asks: Vec<Asked>,
    pub obstacles: Vec<Obstacle>,
    /// What the scheduler last said, if it has not bound the pod.
    pub scheduler_message: String,
    pub advice: Vec<Advice>,
    /// The pools that it draws on.
    pub pools: Vec<PoolReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Stage {
    AsksNothing,
    /// Unbound, with no place in the line.
    OutOfLine,
    InLine,
    /// In line, with nothing in its way.
    ItsTurn,
    Bound,
    Terminating,
    Finished,
}

#[derive(Debug, Serialize)]
pub struct Asked {
    /// Empty if the Claim does not exist.
    pub pool: Name,
    /// Empty for a limit.
    pub claim: Name,
    pub count: u32,
    /// In the pool's line, from 1.
    pub place: Option<usize>,
}

impl Explanation {
    pub fn of(state: &State, pod: &Pod, now: Timestamp) -> Self {
        let (object, shape) = (pod.to_ref(), Shape::of(pod));
        let asker = Asker::new(pod, shape.clone().into());
        let pools: Vec<PoolReport> = state.pools_of(&shape).iter().map(|pool| PoolReport::of(state, pool)).collect();
        let stage = match state.line.get(&object.uid) {
            _ if shape.asks_nothing() => Stage::AsksNothing,
            _ if pod.is_finished() => Stage::Finished,
            _ if asker.terminating => Stage::Terminating,
            _ if asker.is_bound() => Stage::Bound,
            Some(waiter) if waiter.turn.is_some() => Stage::ItsTurn,
            Some(_) => Stage::InLine,
            None => Stage::OutOfLine,
        };
        let tried = pod.condition("PodScheduled").filter(|_| !asker.is_bound());
        let mut found = match stage {
            Stage::InLine | Stage::OutOfLine => obstacles(state, &shape, Who::Pod, &object.uid),
            _ => Vec::new(),
        };
        if stage == Stage::OutOfLine {
            let cause = if asker.last_try != LastTry::Berth && !requests(pod).contains_key(MANAGED) {
                Obstacle::general(Reason::NotAdmitted, "it did not pass through Berth's webhook")
            } else {
                out_of_line(&asker)
            };
            // Where Berth can tell why no node will do, that says more.
            if !found.iter().any(|obstacle| obstacle.reason == cause.reason) {
                found.insert(0, cause);
            }
        }
        if tried.is_some_and(|tried| tried.reason == "SchedulerError")
            && matches!(stage, Stage::InLine | Stage::ItsTurn)
        {
            found.insert(0, Obstacle::general(Reason::SchedulerError, "the scheduler's last try ended in an error"));
        }

        let claims = shape.claims.iter().map(|name| {
            let spec = state.claims.get(&shape.namespace, name).map(|claim| claim.spec.clone()).unwrap_or_default();
            (spec.pool, name.clone(), spec.count)
        });
        let asks = shape.units.iter().map(|(pool, count)| (pool.clone(), Name::default(), *count)).chain(claims);
        let asks = asks.map(|(pool, claim, count)| {
            let line = pools.iter().filter(|report| report.name == pool).flat_map(PoolReport::line);
            let place = line.filter(|waiting| waiting.is_pod(&object)).find_map(|waiting| waiting.place);
            Asked { pool, claim, count, place }
        });
        let mut explanation = Self {
            state: if stage == Stage::ItsTurn && !found.is_empty() { Stage::InLine } else { stage },
            node: asker.node.clone(),
            priority: asker.priority,
            created: asker.created,
            asks: asks.collect(),
            obstacles: found,
            scheduler_message: tried.map(|tried| tried.message.clone()).unwrap_or_default(),
            advice: Vec::new(),
            pod: object,
            pools,
        };
        explanation.advice = advise(&explanation, &asker, &pod.spec.scheduler_name, now);
        explanation
    }

    pub fn pool(&self, name: &str) -> Option<&PoolReport> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    /// The pod's own entry among those who want the pool.
    pub fn entry<'a>(&self, pool: &'a PoolReport) -> Option<&'a Waiting> {
        pool.waiting.iter().find(|waiting| waiting.is_pod(&self.pod))
    }

    /// Those who are served before it. For a pod out of line, that is everybody.
    pub fn ahead<'a>(&self, pool: &'a PoolReport) -> Vec<&'a Waiting> {
        pool.line().take_while(|waiting| !waiting.is_pod(&self.pod)).collect()
    }
}
