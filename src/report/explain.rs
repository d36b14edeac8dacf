//! What `berth explain` knows of one pod, or of a Claim that waits in line as a pod would.

use jiff::Timestamp;
use serde::Serialize;

use super::advice::{Advice, Asking, advise};
use super::obstacles::{Obstacle, Reason, obstacles, out_of_line};
use super::rollout::Rollout;
use super::standstill::not_running;
use super::status::PoolReport;
use super::waiting::Waiting;
use crate::Name;
use crate::api::Claim;
use crate::api::meta::ObjectRef;
use crate::dispatch::State;
use crate::eviction::start_deadline;
use crate::facts::asker::{Asker, LastTry};
use crate::model::pod::Pod;
use crate::model::shape::Shape;
use crate::plan::Who;
use crate::plan::forecast::ExpectedStart;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub kind: Who,
    #[serde(flatten)]
    pub subject: ObjectRef,
    pub state: WaitState,
    pub node: Name,
    /// When it is evicted, unless it has a node by then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_by: Option<Timestamp>,
    /// That of the pool that it waits longest for. `None` if it is not in line, or Berth cannot tell.
    pub expected_start: Option<ExpectedStart>,
    pub priority: i32,
    pub created: Timestamp,
    pub asks: Vec<AskReport>,
    pub obstacles: Vec<Obstacle>,
    /// Where a share or a guarantee puts others ahead of it, a sentence that says so.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub by_share: Vec<String>,
    /// What the scheduler last said, if it has not bound the pod.
    pub scheduler_message: String,
    pub advice: Vec<Advice>,
    /// The pools that it draws on.
    pub pools: Vec<PoolReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum WaitState {
    AsksNothing,
    /// Unbound, with no place in the line.
    OutOfLine,
    InLine,
    /// In line, with nothing in its way.
    ItsTurn,
    /// It got its units before scheduling, and has no node yet.
    Assigned,
    Bound,
    Terminating,
    Finished,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AskReport {
    /// Empty if the Claim does not exist.
    pub pool: Name,
    /// Empty for a limit.
    pub claim: Name,
    pub count: u32,
    /// Of an alternative: the pool that is preferred to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instead_of: Option<Name>,
    /// In the pool's line, from 1.
    pub place: Option<usize>,
}

impl Explanation {
    /// Advice is tried out on `state`, which is then put back as it was.
    pub fn of(state: &mut State, pod: &Pod, rollout: Option<&Rollout>, now: Timestamp) -> Self {
        let (object, shape) = (pod.to_ref(), Shape::of(pod));
        let asker = Asker::new(pod, shape.clone().into());
        let stage = match state.dispatch.get(&object.uid) {
            _ if shape.asks_nothing() => WaitState::AsksNothing,
            _ if pod.is_finished() => WaitState::Finished,
            _ if asker.terminating => WaitState::Terminating,
            _ if asker.is_bound() => WaitState::Bound,
            _ if asker.is_served() => WaitState::Assigned,
            Some(waiter) if waiter.turn().is_some() => WaitState::ItsTurn,
            Some(_) => WaitState::InLine,
            None => WaitState::OutOfLine,
        };
        let tried = pod.condition("PodScheduled").filter(|_| !asker.is_bound());
        let mut found = match stage {
            WaitState::InLine | WaitState::OutOfLine => obstacles(state, &shape, Who::Pod, &object.uid),
            WaitState::Assigned => vec![out_of_line(state, &asker)],
            _ => Vec::new(),
        };
        if stage == WaitState::OutOfLine {
            let cause = if asker.last_try != LastTry::Berth && !pod.is_prepared() {
                Obstacle::general(Reason::NotAdmitted, "it did not pass through Berth's webhook")
            } else {
                out_of_line(state, &asker)
            };
            // Where Berth can tell why no node will do, that says more.
            if !found.iter().any(|obstacle| obstacle.reason == cause.reason) {
                found.insert(0, cause);
            }
        }
        if tried.is_some_and(|tried| tried.reason == "SchedulerError")
            && matches!(stage, WaitState::InLine | WaitState::ItsTurn)
        {
            found.insert(0, Obstacle::general(Reason::SchedulerError, "the scheduler's last try ended in an error"));
        }

        if state.lapse.is_some() && matches!(stage, WaitState::InLine | WaitState::ItsTurn | WaitState::OutOfLine) {
            found.insert(0, not_running());
        }

        let mut about = Self {
            state: match stage {
                WaitState::ItsTurn if !found.is_empty() => WaitState::InLine,
                WaitState::InLine if found.is_empty() && state.partial.is_some() => WaitState::ItsTurn,
                other => other,
            },
            node: asker.node.clone(),
            start_by: start_deadline(state, &asker).map(|(deadline, _)| deadline),
            priority: state.pods.get(&object.uid).unwrap_or(&asker).priority,
            obstacles: found,
            scheduler_message: tried.map(|tried| tried.message.clone()).unwrap_or_default(),
            ..Self::outline(state, Who::Pod, object, &shape, asker.created)
        };
        let (scheduler, preempting) = (&pod.spec.scheduler_name, asker.preempting_on.is_some());
        about.by_share = super::by_share::sentences(&about);
        about.advice = advise(state, &about, &Asking { shape: &shape, scheduler, preempting, rollout }, now);
        if !asker.is_served() {
            about.add_kueue(state, &asker);
        }
        about
    }

    /// `None` unless the Claim is in line.
    pub fn of_claim(state: &mut State, claim: &Claim, now: Timestamp) -> Option<Self> {
        Self::of_waiter(state, &claim.metadata.uid, claim.metadata.creation_timestamp.unwrap_or_default(), now)
    }

    /// `None` unless the Workload is in line.
    pub fn of_workload(state: &mut State, uid: &str, now: Timestamp) -> Option<Self> {
        let mut about = Self::of_waiter(state, uid, state.workloads.get(uid)?.created, now)?;
        let request = state.dispatch.line.get(uid)?;
        for ask in about.asks.iter_mut().filter(|ask| ask.claim.is_empty()) {
            ask.count = u32::try_from(request.wants(state, &ask.pool)).unwrap_or(u32::MAX);
        }
        Some(about)
    }

    fn of_waiter(state: &mut State, uid: &str, created: Timestamp, now: Timestamp) -> Option<Self> {
        let waiter = state.dispatch.get(uid)?;
        let (who, object, shape) = (waiter.who, waiter.object().clone(), waiter.shape.clone());
        let mut found = Vec::from_iter(state.lapse.as_ref().map(|_| not_running()));
        let stage = if waiter.turn().is_some() && found.is_empty() { WaitState::ItsTurn } else { WaitState::InLine };
        if waiter.turn().is_none() {
            found.extend(obstacles(state, &shape, who, uid));
        }
        let outline = Self::outline(state, who, object, &shape, created);
        let mut about = Self { state: stage, priority: waiter.rank.priority(), obstacles: found, ..outline };
        about.by_share = super::by_share::sentences(&about);
        about.advice =
            advise(state, &about, &Asking { shape: &shape, scheduler: "", preempting: false, rollout: None }, now);
        Some(about)
    }

    /// What it asks for, and its places in line.
    fn outline(state: &State, kind: Who, subject: ObjectRef, shape: &Shape, created: Timestamp) -> Self {
        let mut about = Self {
            kind,
            subject,
            state: WaitState::OutOfLine,
            node: Name::default(),
            start_by: None,
            expected_start: None,
            priority: 0,
            created,
            asks: Vec::new(),
            obstacles: Vec::new(),
            by_share: Vec::new(),
            scheduler_message: String::new(),
            advice: Vec::new(),
            pools: state.pools_of(shape).iter().map(|pool| PoolReport::of(state, pool)).collect(),
        };
        about.leave_out_other_devices(state, shape);
        let claims = shape.claims.iter().map(|name| {
            let spec = state.claims.get(&shape.namespace, name).map(|claim| claim.spec.clone()).unwrap_or_default();
            (spec.pool, name.clone(), spec.count)
        });
        let asks = shape.all_units().map(|(pool, count)| (pool.clone(), Name::default(), *count)).chain(claims);
        let asks = asks.map(|(pool, claim, count)| {
            let place = about.pool(&pool).and_then(|pool| about.entry(pool)?.place);
            let preferred =
                shape.group_of(&pool).filter(|_| !shape.ways.is_empty()).map(|group| &shape.alternatives[group][0].0);
            AskReport { instead_of: preferred.filter(|first| **first != pool).cloned(), pool, claim, count, place }
        });
        about.asks = asks.collect();
        let starts: Option<Vec<_>> = about.pools.iter().map(|pool| about.entry(pool)?.expected_start).collect();
        about.expected_start = starts.and_then(|starts| starts.into_iter().max_by_key(|start| start.likely));
        about
    }

    /// For a waiter with a selector, the holders of other devices do not matter.
    fn leave_out_other_devices(&mut self, state: &State, shape: &Shape) {
        let uid = &self.subject.uid;
        let outlook = state.outlook();
        let ways = Vec::from_iter(shape.ways().map(|way| outlook.assess(way, self.kind, uid)));
        for pool in self.pools.iter_mut().filter(|_| state.dispatch.get(uid).is_some()) {
            let asks: Vec<_> = ways.iter().flat_map(|way| &way.asks).filter(|ask| ask.pool_name == pool.name).collect();
            if asks.iter().all(|ask| ask.selection.is_some()) {
                let matters = |node: &Name, device: &Name| asks.iter().any(|ask| ask.selects(node, device));
                pool.holders.retain(|holder| holder.devices.iter().any(|device| matters(&holder.node, device)));
                pool.resting.retain(|resting| matters(&resting.node, &resting.device));
            }
        }
    }

    pub fn pool(&self, name: &str) -> Option<&PoolReport> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    /// Its own entry among those who want the pool.
    pub fn entry<'a>(&self, pool: &'a PoolReport) -> Option<&'a Waiting> {
        pool.waiting.iter().find(|waiting| self.is(waiting))
    }

    /// Those who are served before it. For a pod out of line, that is everybody.
    pub fn ahead<'a>(&self, pool: &'a PoolReport) -> Vec<&'a Waiting> {
        let gang = self.entry(pool).and_then(|own| own.gang.as_ref());
        pool.line()
            .take_while(|waiting| !self.is(waiting))
            .filter(|other| gang.is_none() || other.gang.as_ref() != gang)
            .collect()
    }

    /// Its own entry, and those of the pods that start with it.
    pub fn with_its_gang<'a>(&self, pool: &'a PoolReport) -> Vec<&'a Waiting> {
        let gang = self.entry(pool).and_then(|own| own.gang.as_ref());
        pool.waiting.iter().filter(|each| self.is(each) || (gang.is_some() && each.gang.as_ref() == gang)).collect()
    }

    /// How many who are ahead of it are out of the user's sight.
    pub fn hidden_ahead(&self, pool: &PoolReport) -> Option<usize> {
        let visible = pool.line().take_while(|waiting| !self.is(waiting)).count();
        Some(self.entry(pool)?.place?.saturating_sub(visible + 1))
    }

    fn is(&self, waiting: &Waiting) -> bool {
        waiting.kind == self.kind && waiting.namespace == self.subject.namespace && waiting.name == self.subject.name
    }
}
