//! A pool as one namespace sees it: its own pods and Claims in full, and the rest from the leader's summary.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::SignedDuration;

use super::{Mark, Summary, key};
use crate::Name;
use crate::api::hold::HolderKind;
use crate::api::hold::is_token_name;
use crate::api::pool::PoolStatus;
use crate::dispatch::State;
use crate::facts::asker::Asker;
use crate::facts::sight::PartialSight;
use crate::facts::stock::Stock;
use crate::model::shape::Shape;
use crate::plan::calendar::DeviceTimes;
use crate::report::holders::{Holder, HolderState, User, sort_devices};
use crate::report::obstacles::{Obstacle, Reason};
use crate::report::status::{Eviction, PoolReport, taints};
use crate::report::teams::{self, BookingReport};
use crate::report::waiting::{Waiting, bystanders, line};

/// Well past the leader's slowest pace.
const MAY_LAG: SignedDuration = SignedDuration::from_secs(90);

/// `None` too if the Pool's status has left it behind, as when the leader may not write summaries.
fn summary(state: &State, sight: &PartialSight, pool: &str) -> Option<Summary> {
    let summary: Summary = sight.summaries.get(pool)?.1.open().ok()?;
    let differs = |status: &PoolStatus| {
        status.used.is_some_and(|used| used != summary.units.used)
            || status.waiting.is_some_and(|waiting| waiting != summary.line_length as i64)
    };
    let is_old = crate::clock::now().duration_since(summary.written_at) > MAY_LAG;
    (!(is_old && state.pools.get(pool).is_some_and(|pool| differs(&pool.status)))).then_some(summary)
}

/// `None` if the leader has published none.
pub fn calendar(state: &State, sight: &PartialSight, pool: &str) -> Option<Vec<DeviceTimes>> {
    summary(state, sight, pool)?.calendar
}

pub fn pool_report(state: &State, sight: &PartialSight, name: &Name) -> PoolReport {
    let (pool, published) = (state.pools.get(name), summary(state, sight, name));
    let has_summary = published.is_some();
    let mut summary = published.unwrap_or_default();
    let holders = holders(state, name, &summary);
    let mut bookings = pool.map(|pool| teams::bookings(state, pool, crate::clock::now())).unwrap_or_default();
    let is_others = |booking: &BookingReport| !sight.sees_claims || booking.namespace != sight.namespace;
    bookings.extend(std::mem::take(&mut summary.bookings).into_iter().filter(is_others));
    bookings.sort();
    if !has_summary {
        let status = pool.map(|pool| pool.status.clone()).unwrap_or_default();
        let used = status.used.unwrap_or_else(|| holders.iter().map(|holder| holder.units).sum());
        let free = status.capacity.map(|capacity| (capacity - used).max(0));
        summary.units = Stock { capacity: status.capacity, used, free, ..Stock::default() };
        summary.line_length = status.waiting.unwrap_or(0) as usize;
        summary.taints = pool.into_iter().flat_map(taints).collect();
    }
    let mut waiting = own_line(state, name, &summary);
    let line_length = waiting.iter().filter_map(|each| each.place).fold(summary.line_length, usize::max);
    // Nothing says how many others wait.
    for each in waiting.iter_mut().filter(|_| !has_summary && !sight.sees_pools) {
        (each.place, each.place_is_rough) = (None, false);
    }
    waiting.extend(bystanders(state, name));
    let mut evictions =
        Vec::from_iter(state.pods.askers().filter(|_| !summary.evictions.is_empty()).filter_map(|pod| {
            let (due, pod) = (summary.evictions.get(&key(&pod.object.uid))?, pod.object.clone());
            let (device, taint) = (due.device.clone(), due.taint.clone());
            Some(Eviction { at: due.at, namespace: pod.namespace, name: pod.name, device, taint })
        }));
    evictions.sort_by_key(|eviction| (eviction.at, eviction.name.clone()));
    summary.held.retain(|held| !sight.sees_pods || held.namespace != sight.namespace);
    let outline = PoolReport::outline(state, name);
    PoolReport {
        exists: outline.exists || !sight.sees_pools,
        summary_is_late: !has_summary && sight.sees_summaries && pool.is_some(),
        totals_hidden: !sight.sees_pools,
        narrowed_to: Some(sight.namespace.clone()),
        units: summary.units,
        outside: summary.outside,
        line_length,
        waiting_since: summary.waiting_since,
        set_aside: summary.set_aside,
        eviction_count: summary.eviction_count,
        namespaces: summary.namespaces,
        shares: summary.shares,
        held_by_others: summary.held,
        forecast: summary.forecast,
        resting: summary.resting,
        taints: summary.taints,
        maintenance: summary.maintenance,
        bookings,
        holders,
        evictions,
        waiting,
        ..outline
    }
}

/// The namespace's waiters. One with no mark stands between its neighbours that have one, and fares as its like.
fn own_line(state: &State, pool: &str, summary: &Summary) -> Vec<Waiting> {
    let waiters = Vec::from_iter(state.waiting_for(pool));
    let marks = Vec::from_iter(waiters.iter().map(|waiter| summary.marks.get(&key(&waiter.object().uid))));
    let places: BTreeMap<usize, usize> =
        marks.iter().zip(1..).filter_map(|(mark, at)| Some((at, (*mark)?.place))).collect();
    let (mut last_of_shape, own_length) = (BTreeMap::new(), waiters.len());
    let all = line(state, pool, 0).zip(waiters).zip(marks).zip(1..).map(|(((waiting, waiter), mark), at)| {
        let shape = &waiter.shape;
        last_of_shape.extend(mark.filter(|mark| !mark.obstacles.is_empty()).map(|mark| (Arc::as_ptr(shape), mark)));
        let before = places.range(..=at).next_back().map_or((0, 0), |(at, place)| (*at, *place));
        let place = match places.range(at..).next() {
            Some((after, place)) if *after == at => *place,
            Some((after, place)) => before.1 + place.saturating_sub(before.1) * (at - before.0) / (after - before.0),
            // With no marks, the most that can be said is that it is no further back than this.
            None if summary.written_at == Default::default() => {
                (summary.line_length + at).saturating_sub(own_length).max(at)
            }
            // It has come since the summary.
            None => summary.line_length.max(before.1) + at - before.0,
        };
        let like = mark.or_else(|| last_of_shape.get(&Arc::as_ptr(shape)).copied());
        Waiting {
            place: Some(place.max(1)),
            place_is_rough: mark.is_none(),
            set_aside: mark.map_or(0, |mark| mark.set_aside),
            expected_start: mark.and_then(|mark| mark.expected_start),
            obstacles: like.map_or_else(|| vec![Obstacle::unweighed()], |mark| described(state, shape, mark)),
            ..waiting
        }
    });
    all.collect()
}

/// As the leader last saw them.
pub fn obstacles(state: &State, sight: &PartialSight, uid: &str) -> Vec<Obstacle> {
    let Some(pool) = state.dispatch.get(uid).and_then(|waiter| waiter.pools.first()) else {
        return Vec::from_iter(state.dispatch.get(uid).map(|_| Obstacle::unweighed()));
    };
    let mut own = state.waiting_for(pool).zip(own_line(state, pool, &summary(state, sight, pool).unwrap_or_default()));
    own.find(|(waiter, _)| waiter.object().uid == uid).map(|(_, waiting)| waiting.obstacles).unwrap_or_default()
}

fn described(state: &State, shape: &Shape, mark: &Mark) -> Vec<Obstacle> {
    let describe = |(reason, pool): &(Reason, Name)| {
        let of_pool =
            |name: &&Name| state.claims.get(&shape.namespace, name).is_none_or(|claim| claim.spec.pool == *pool);
        let claim =
            shape.claims.iter().find(of_pool).filter(|_| shape.units_of(pool) == 0).cloned().unwrap_or_default();
        Obstacle::in_brief(*reason, pool.clone(), claim)
    };
    mark.obstacles.iter().map(describe).collect()
}

/// By their own annotations and status, since Holds cannot be read.
fn holders(state: &State, pool: &Name, summary: &Summary) -> Vec<Holder> {
    let user = |pod: &Asker| User::of(pod, summary.lost_nodes.get(&pod.node).copied());
    let has_tokens = state.pools.get(pool).is_some_and(|pool| pool.has_tokens());
    let named = |mut devices: Vec<Name>| {
        devices.retain(|device| !has_tokens && !is_token_name(device));
        sort_devices(&mut devices);
        devices
    };
    let pods = state.pods.askers().filter(|pod| pod.is_served() && pod.shape.units_of(pool) > 0).map(|pod| Holder {
        kind: HolderKind::Pod,
        namespace: pod.object.namespace.clone(),
        name: pod.object.name.clone(),
        node: pod.node.clone(),
        units: pod.shape.units_of(pool).into(),
        devices: named(pod.devices(pool).collect()),
        state: user(pod).state,
        created: Some(pod.created),
        held_since: pod.assigned_at.or(pod.bound_at).map(|since| since.time()),
        started: summary.causes.get(&key(&pod.object.uid)).copied(),
        expires_at: state.time_is_up_at(pod),
        renewed: false,
        borrower: Name::default(),
        note: Name::default(),
        is_to_be_taken: false,
        is_being_returned: false,
        pods: vec![user(pod)],
    });
    let claims = state.claims.all().filter(|claim| claim.spec.pool == *pool && claim.is_allocated()).map(|claim| {
        let pods = Vec::from_iter(claim.status.pods.iter().filter_map(|pod| state.pods.get(&pod.uid)).map(user));
        Holder {
            kind: HolderKind::Claim,
            namespace: claim.metadata.namespace.clone(),
            name: claim.metadata.name.clone(),
            node: claim.status.node_name.clone(),
            units: claim.spec.count.into(),
            devices: named(claim.status.devices.clone()),
            state: pods.iter().map(|pod| pod.state).min().unwrap_or(HolderState::of_unused(claim)),
            created: claim.metadata.creation_timestamp,
            held_since: claim.allocated_at().map(|since| since.time()),
            started: summary.causes.get(&key(&claim.metadata.uid)).copied(),
            expires_at: claim.status.expires_at,
            renewed: claim.spec.renewed,
            borrower: claim.spec.borrower.clone(),
            note: claim.spec.note.clone(),
            is_to_be_taken: claim.is_to_be_taken(),
            is_being_returned: claim.is_being_returned(),
            pods,
        }
    });
    let mut all = Vec::from_iter(pods.chain(claims));
    all.sort_by_key(|holder| (holder.state, holder.name.clone()));
    all
}
