//! Once a pod has kept units while it had no node, requests like it let the sound ones of that moment go first.
//! Otherwise each of a hundred such pods would keep the units in its turn.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Alarm, Dispatcher, State, Urgency};
use crate::Name;
use crate::facts::Facts;
use crate::facts::asker::Asker;
use crate::hash::{HashMap, HashSet};
use crate::model::shape::Shape;
use crate::plan::{DEPTH, Line, Member, Request};

/// A sound request may wait far longer for other causes, and the suspects may need only an autoscaler.
const LASTS: Duration = Duration::from_secs(600);

/// By pool.
#[derive(Default)]
pub(super) struct Doubts(HashMap<Name, Doubt>);

struct Doubt {
    until: Instant,
    failures: Failures,
    /// The IDs of the requests that go first, and of those that wait for them.
    owed: Vec<Name>,
    suspects: HashSet<Name>,
}

/// By team: what its pods that found no node looked like. After a second kind, all of its requests are suspect.
#[derive(Clone, Default)]
struct Failures(HashMap<Name, Vec<Looks>>);

/// What Berth knows of a pod's chances with the scheduler.
#[derive(Clone)]
struct Looks {
    on_a_node: Arc<Shape>,
    has_claimed_volumes: bool,
}

/// Tells sound requests from suspects. It looks through the nodes once for each shape.
struct Judge<'a> {
    facts: &'a Facts,
    failures: &'a Failures,
    has_room: HashMap<*const Shape, bool>,
}

impl Looks {
    fn of(pod: &Asker) -> Self {
        let on_a_node = pod.wants_of_a_node.as_ref().unwrap_or(&pod.shape).clone();
        Self { on_a_node, has_claimed_volumes: pod.shape.has_claimed_volumes }
    }

    fn is_like(&self, other: &Self) -> bool {
        self.has_claimed_volumes == other.has_claimed_volumes
            && self.on_a_node.requests == other.on_a_node.requests
            && self.on_a_node.constraints == other.on_a_node.constraints
    }
}

impl Failures {
    fn add(&mut self, pod: &Asker) {
        let (kinds, looks) = (self.0.entry(pod.object.namespace.clone()).or_default(), Looks::of(pod));
        if kinds.len() < 2 && !kinds.iter().any(|kind| kind.is_like(&looks)) {
            kinds.push(looks);
        }
    }
}

impl<'a> Judge<'a> {
    fn new(facts: &'a Facts, failures: &'a Failures) -> Self {
        Self { facts, failures, has_room: HashMap::default() }
    }

    fn is_sound(&mut self, request: &Request) -> bool {
        let (facts, failed) = (self.facts, self.failures.0.get(request.namespace()).map_or(&[][..], Vec::as_slice));
        let mut pods = request.members.iter().filter_map(|member| facts.pods.get(&member.uid));
        pods.all(|pod| {
            let looks = Looks::of(pod);
            let has_room = || facts.has_room_for_pod(&looks.on_a_node);
            failed.len() < 2
                && !failed.iter().any(|kind| kind.is_like(&looks))
                && *self.has_room.entry(Arc::as_ptr(&looks.on_a_node)).or_insert_with(has_room)
        })
    }
}

/// A single pod that waits for the scheduler shows its failure within seconds.
fn could_keep_units_idle(request: &Request) -> bool {
    request.members.iter().any(|Member { shape, .. }| shape.is_nodeless() || shape.gang.is_some())
}

impl Doubts {
    pub fn hold_back(&self, request: &Request, line: &Line) -> bool {
        let mut doubts = request.pools.iter().filter_map(|pool| self.0.get(pool));
        doubts.any(|doubt| doubt.suspects.contains(request.id()) && doubt.owed.iter().any(|id| line.get(id).is_some()))
    }

    pub fn judge_newcomer(&mut self, request: &Request, facts: &Facts) {
        for pool in request.pools.iter().filter(|_| could_keep_units_idle(request)) {
            let Some(doubt) = self.0.get_mut(pool).filter(|doubt| !doubt.owed.contains(request.id())) else { continue };
            if !Judge::new(facts, &doubt.failures).is_sound(request) {
                doubt.suspects.insert(request.id().clone());
            }
        }
    }

    fn failures_with<'p>(&self, pool: &Name, pods: impl IntoIterator<Item = &'p Asker>) -> Failures {
        let mut failures = self.0.get(pool).map(|doubt| doubt.failures.clone()).unwrap_or_default();
        pods.into_iter().for_each(|pod| failures.add(pod));
        failures
    }
}

impl State {
    /// The first requests in the pool's line that have room on a node, and are unlike these pods, which have found none.
    pub fn sound_requests(&self, pool: &Name, failed: &[&Asker]) -> Vec<&Request> {
        let failures = self.dispatch.doubts.failures_with(pool, failed.iter().copied());
        let mut judge = Judge::new(self, &failures);
        let is_ready = |member: &Member| self.dispatch.get(&member.uid).is_some_and(|waiter| !waiter.is_paused());
        let ready = self.requests_for(pool).filter(|request| request.members.iter().all(is_ready));
        ready.filter(|request| judge.is_sound(request)).take(DEPTH).collect()
    }

    /// The pod with this UID is being evicted for having found no node.
    pub fn doubt_those_like(&mut self, uid: &str, now: Instant) {
        let Some(pod) = self.facts.pods.get(uid) else { return };
        for pool in self.facts.pools_of(&pod.shape) {
            let failures = self.dispatch.doubts.failures_with(&pool, [pod]);
            let owed = Vec::from_iter(self.sound_requests(&pool, &[pod]).iter().map(|request| request.id().clone()));
            let mut judge = Judge::new(self, &failures);
            let suspects = self.requests_for(&pool).filter(|each| could_keep_units_idle(each) && !judge.is_sound(each));
            let suspects = suspects.map(|request| request.id().clone()).collect();
            self.dispatch.doubts.0.insert(pool.clone(), Doubt { until: now + LASTS, failures, owed, suspects });
            self.dispatch.disturb([&pool], Urgency::BeforeNextAnswer);
            self.dispatch.set_alarm(now + LASTS, Alarm::Doubt(pool));
        }
    }
}

impl Dispatcher {
    pub(super) fn run_doubts_clock(&mut self, pool: &Name, now: Instant) {
        if self.doubts.0.get(pool).is_some_and(|doubt| doubt.until <= now) {
            self.doubts.0.remove(pool);
            self.disturb([pool], Urgency::BeforeNextAnswer);
        }
    }
}
