//! Those who wait for a pool, as reports list them.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::obstacles::{Obstacle, obstacles_given, on_every_node, out_of_line};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::dispatch::State;
use crate::facts::asker::Asker;
use crate::hash::HashMap;
use crate::model::shape::Shape;
use crate::plan::Who;
use crate::plan::forecast::ExpectedStart;
use crate::plan::schedule::{Account, Allotment};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiting {
    /// From 1.
    pub place: Option<usize>,
    /// Its place is an estimate, since the user may not see who else waits.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub place_is_rough: bool,
    pub kind: Who,
    pub namespace: Name,
    pub name: Name,
    #[serde(skip)]
    pub uid: Name,
    /// The same for the pods that start together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gang: Option<Name>,
    pub priority: i32,
    pub created: Timestamp,
    pub wants: u32,
    /// Which devices will do; empty for any.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub selector: String,
    /// Free units that are kept for it.
    pub set_aside: i64,
    pub preempting: bool,
    /// `None` if Berth cannot tell.
    pub expected_start: Option<ExpectedStart>,
    /// Empty if it is its turn.
    pub obstacles: Vec<Obstacle>,
}

/// In order. Only the first `most_weighed` that differ are weighed node by node.
pub(super) fn line<'a>(state: &'a State, pool: &'a str, most_weighed: usize) -> impl Iterator<Item = Waiting> {
    // A long line is mostly copies of a few pods, and each answer weighs every node.
    let (mut answers, ignored) = (HashMap::default(), state.ignored_for_waiters());
    state.waiting_for(pool).zip(1..).map(move |(waiter, place)| {
        let rank = &waiter.rank;
        let ObjectRef { namespace, name, uid } = rank.object.clone();
        let pod = state.pods.get(&uid);
        let special = !waiter.allotments.is_empty()
            || waiter.who == Who::Workload
            || state.holds.gained_at(&uid).is_some()
            || state.claims.joined_at(&uid).is_some();
        let is_of_a_gang = waiter.shape.gang.is_some();
        let apart = if is_of_a_gang { Some(waiter.request.clone()) } else { special.then(|| uid.clone()) };
        let alike = (Arc::as_ptr(&waiter.shape), waiter.who == Who::Pod, apart);
        let may_weigh = answers.len() < most_weighed;
        let weigh = || match waiter.turn() {
            Some(_) => Vec::new(),
            None if may_weigh => obstacles_given(state, &ignored, &waiter.shape, waiter.who, &uid),
            None => on_every_node(state, &waiter.shape, waiter.who, &uid),
        };
        let set_aside = waiter.allotments.iter().map(|allotment| idle_units(state, pool, allotment));
        Waiting {
            place: Some(place),
            place_is_rough: false,
            kind: waiter.who,
            gang: is_of_a_gang.then(|| waiter.request.clone()),
            priority: rank.priority(),
            created: rank.created,
            wants: match state.dispatch.line.get(&uid).filter(|_| waiter.who == Who::Workload) {
                Some(request) => u32::try_from(request.wants(state, pool)).unwrap_or(u32::MAX),
                None => state.wanted_by(&waiter.shape, pool),
            },
            selector: selectors(state, &waiter.shape, pool).join(" and "),
            set_aside: set_aside.sum(),
            expected_start: None,
            preempting: pod.is_some_and(|pod| pod.preempting_on.is_some()),
            obstacles: answers.entry(alike).or_insert_with(weigh).clone(),
            namespace,
            name,
            uid,
        }
    })
}

/// How many of its units are free now, and so are kept from all who would not give them back in time.
fn idle_units(state: &State, pool: &str, allotment: &Allotment) -> i64 {
    let (Account::Domain(domain), Some(entry)) =
        (&allotment.account, state.pools.get(pool).filter(|_| allotment.pool == pool))
    else {
        return 0;
    };
    let idle = allotment.span.units.iter().filter(|unit| !entry.usage.is_taken(domain, **unit)).count() as i64;
    let ahead =
        state.dispatch.schedule.spans(pool, &allotment.account).iter().take_while(|span| **span != allotment.span);
    let left =
        entry.usage.free(domain, &[]) - ahead.filter(|_| !entry.has_numbers()).map(|span| span.count).sum::<i64>();
    if entry.has_numbers() { idle } else { allotment.span.count }.min(left).max(0)
}

/// The pods that ask, and have no place in line.
pub(super) fn bystanders(state: &State, pool: &Name) -> Vec<Waiting> {
    let is_in_line = |pod: &Asker| {
        let workload = state.workloads.of_pod(pod).map(|workload| &workload.object);
        workload.into_iter().chain([&pod.object]).any(|object| state.dispatch.get(&object.uid).is_some())
    };
    let outside = state.pods.askers().filter(|pod| is_unbound(pod) && !is_in_line(pod));
    let mut pods: Vec<&Asker> = outside.filter(|pod| state.pools_of(&pod.shape).contains(pool)).collect();
    pods.sort_by_cached_key(|pod| pod.rank());
    let describe = |pod: &Asker| Waiting {
        place: None,
        place_is_rough: false,
        kind: Who::Pod,
        namespace: pod.object.namespace.clone(),
        name: pod.object.name.clone(),
        uid: pod.object.uid.clone(),
        gang: None,
        priority: pod.priority,
        created: pod.created,
        wants: state.wanted_by(&pod.shape, pool),
        selector: selectors(state, &pod.shape, pool).join(" and "),
        set_aside: 0,
        expected_start: None,
        preempting: pod.preempting_on.is_some(),
        obstacles: vec![out_of_line(state, pod)],
    };
    pods.into_iter().map(describe).collect()
}

/// Those of its asks of the pool that have yet to be met.
pub(super) fn selectors<'a>(state: &'a State, shape: &'a Shape, pool: &str) -> Vec<&'a str> {
    let claims = shape.claims.iter().filter_map(|name| state.claims.get(&shape.namespace, name));
    let claimed = claims
        .filter(|claim| claim.spec.pool == pool && !claim.is_allocated())
        .map(|claim| claim.spec.selector.as_str());
    claimed.chain([shape.selector_of(pool)]).filter(|selector| !selector.is_empty()).collect()
}

pub(super) fn is_unbound(pod: &Asker) -> bool {
    !pod.is_served() && !pod.terminating
}
