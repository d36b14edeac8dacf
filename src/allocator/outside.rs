//! What the allocator does about licence servers: a Pool's figures in its status and metrics, and the
//! lowering of a pod's or borrower's count of the seats that its host had before it.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Allocator, lead};
use crate::Name;
use crate::api::Claim;
use crate::api::claim::ClaimStatus;
use crate::api::keys::SEATS_BEFORE_PREFIX;
use crate::api::meta::ObjectRef;
use crate::api::outside::OutsideStatus;
use crate::api::path::PODS;
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::State;
use crate::facts::asker::Asker;
use crate::facts::holds::HoldEntry;
use crate::facts::outside::Freshness;
use crate::facts::outside::audit::Finding;
use crate::facts::pool::PoolEntry;
use crate::facts::{Change, Facts};
use crate::ledger::LedgerError;

/// In a Pool's status.
const MOST_LINGERING: usize = 256;

pub fn start(allocator: &Arc<Allocator>) {
    let queue = Queue::new("seats-before");
    let loans = Queue::new("borrowers-seats-before");
    let changed = (queue.clone(), loans.clone());
    allocator.store.subscribe(move |change, facts| {
        if let Change::Reading(pool) = change {
            inheritors(facts, pool).for_each(|key| changed.0.add(key));
            borrowers(facts, pool).for_each(|claim| changed.1.add(claim));
        } else if let Change::Pod(pod) = change
            && let Some(pod) = facts.pods.get(&pod.uid).filter(|pod| pod.gets_its_host_late() && pod.is_bound())
        {
            let pools = facts.pools_of(&pod.shape).into_iter().filter(|pool| facts.has_licence_server(pool));
            pools.for_each(|pool| changed.0.add((pool, pod.object.clone())));
        }
    });
    let all =
        |state: &State| state.pools_with_outside().flat_map(|(pool, _)| inheritors(state, &pool.meta.name)).collect();
    lead(allocator, "seats-before", queue, all, lower);
    let all =
        |state: &State| state.pools_with_outside().flat_map(|(pool, _)| borrowers(state, &pool.meta.name)).collect();
    lead(allocator, "borrowers-seats-before", loans, all, lower_for_borrower);
    export(allocator);
}

/// The holders whose hosts have since given back some of the seats that they had before, or have only now become known.
fn inheritors<'a>(facts: &'a Facts, pool: &'a Name) -> impl Iterator<Item = (Name, ObjectRef)> {
    let users = facts.holds.of_pool(pool).flat_map(|(_, hold)| facts.users_of(&hold.spec));
    let pods = users.filter_map(|pod| facts.pods.get(&pod.uid)).filter(|pod| seats_to_note(facts, pool, pod).is_some());
    pods.map(|pod| (pool.clone(), pod.object.clone()))
}

fn seats_to_note(facts: &Facts, pool: &str, pod: &Asker) -> Option<i64> {
    if !pod.knows_seats_before(pool) {
        return Some(facts.foreign_seats(facts.pools.get(pool).filter(|_| pod.is_bound())?, &pod.host(&pod.node)));
    }
    let before = Some(i64::from(pod.seats_before(pool))).filter(|seats| *seats > 0)?;
    let reading = facts.readings.get(pool).filter(|reading| reading.hosts.is_some() && reading.could_show(pod))?;
    Some(reading.seats_on(&pod.host(&pod.node))).filter(|seats| *seats < before)
}

async fn lower(this: Arc<Allocator>, (pool, pod): (Name, ObjectRef)) -> Result<Next, LedgerError> {
    let value = this.store.read(|state| {
        let pod = state.pods.get(&pod.uid)?;
        let seats = seats_to_note(state, &pool, pod)?;
        Some(if seats == 0 && !pod.gets_its_host_late() { Value::Null } else { seats.to_string().into() })
    });
    let Some(value) = value else { return Ok(Next::Done) };
    let patch = json!({"metadata": {"uid": pod.uid, "annotations": {format!("{SEATS_BEFORE_PREFIX}{pool}"): value}}});
    match this.context.client.merge::<IgnoredAny>(PODS.one(&pod.namespace, &pod.name).join("status"), &patch).await {
        Err(error) if !error.is_not_found() => Err(error.into()),
        _ => Ok(Next::Done),
    }
}

/// The Claims whose borrowers' machines have since given back some of the seats that they had before.
fn borrowers<'a>(facts: &'a Facts, pool: &'a Name) -> impl Iterator<Item = ObjectRef> {
    let claims = facts.holds.of_pool(pool).filter_map(|(_, hold)| facts.claim_on(&hold.spec));
    claims.filter(|claim| lowered(facts, claim).is_some()).map(|claim| claim.metadata.to_ref())
}

fn lowered(facts: &Facts, claim: &Claim) -> Option<ClaimStatus> {
    let (host, before) = claim.desk()?;
    let reading = facts.readings.get(&claim.spec.pool).filter(|reading| reading.hosts.is_some())?;
    let seats = u32::try_from(reading.seats_on(host)).ok().filter(|seats| i64::from(*seats) < before)?;
    let mut status = claim.status.clone();
    status.outside.as_mut()?.seats_before = (seats > 0).then_some(seats);
    Some(status)
}

async fn lower_for_borrower(this: Arc<Allocator>, object: ObjectRef) -> Result<Next, LedgerError> {
    let _lock = this.ledger.lock_claim(&object).await;
    let update = this.store.read(|state| {
        let claim = state.claims.find(&object)?;
        Some((claim.clone(), lowered(state, claim)?))
    });
    if let Some((claim, status)) = update {
        this.ledger.write_claim_status(&claim, status).await?;
    }
    Ok(Next::Done)
}

/// Whether the condition ReadingFresh holds, with its reason and message.
pub fn freshness(facts: &Facts, pool: &PoolEntry) -> (bool, &'static str, String) {
    let reading = facts.readings.get(&pool.meta.name);
    let (no_seats, note) = reading.map_or(("", ""), |reading| (&*reading.no_seats, &*reading.note));
    let (reason, message) = match pool.outside.freshness {
        Freshness::Fresh if note.is_empty() => ("Fresh", "the licence server was read within staleAfterSeconds"),
        Freshness::Fresh => ("Fresh", note),
        Freshness::NoSeats => ("NoSeats", no_seats),
        Freshness::Stale => ("Stale", "the last Reading is older than staleAfterSeconds; see the log of `berth meter`"),
        Freshness::Missing => ("Missing", "the pool has no Reading; run `berth meter` for its server, or see its log"),
        Freshness::Duplicate => ("Duplicate", "an older Pool has the same server and feature; keep one of them"),
    };
    (pool.outside.freshness == Freshness::Fresh, reason, message.into())
}

pub fn status(facts: &Facts, pool: &PoolEntry) -> Option<OutsideStatus> {
    let (name, _) = (&pool.meta.name, pool.spec.outside.as_ref()?);
    let reading = facts.readings.get(name);
    let awaited = |(_, hold): (&Name, &HoldEntry)| {
        facts.awaits_reading(&hold.spec).or_else(|| facts.claim_awaits_reading(facts.claim_on(&hold.spec)?))
    };
    Some(OutsideStatus {
        issued: reading.map(|reading| reading.issued),
        used: reading.map(|_| pool.outside.used),
        taken_at: reading.map(|reading| reading.taken_at),
        wanted_after: facts.holds.of_pool(name).filter_map(awaited).max(),
        lingering: facts.lingering_seats(pool).map(|(host, _)| host).take(MOST_LINGERING).collect(),
        expiry: reading.and_then(|reading| reading.expiry),
        allowance: None,
    })
}

fn export(Allocator { context, store, .. }: &Allocator) {
    let by_pool = |name, help| context.metrics.gauge(name, help, &["pool"]);
    let gauges = [
        by_pool("berth_outside_issued_seats", "Seats that the pool's licence server has."),
        by_pool("berth_outside_used_seats", "Its seats in use that are not those of the pool's holders."),
        by_pool("berth_outside_kept_free_seats", "Its seats that pods never take."),
        by_pool("berth_reading_age_seconds", "Time since the pool's last reading was taken."),
        by_pool("berth_reading_stale", "1 if the pool has a licence server, and no fresh reading that gives it seats."),
        by_pool("berth_licence_expiry_timestamp_seconds", "When the next of the pool's licences runs out."),
        by_pool("berth_allowance_seats", "This cluster's part of the seats, if a meter shares them out."),
    ];
    let help = "Seats on which the licence server and the pool's holders disagree.";
    let (mismatched, store) = (context.metrics.gauge("berth_audit_seats", help, &["pool", "finding"]), store.clone());
    context.metrics.before_scrape(move || {
        gauges.iter().chain([&mismatched]).for_each(|gauge| gauge.reset());
        store.read(|state| {
            for (pool, spec) in state.pools_with_outside() {
                let reading = state.readings.get(&pool.meta.name);
                let values = [
                    reading.map(|reading| reading.issued as f64),
                    reading.map(|_| pool.outside.used as f64),
                    Some(spec.keep_free.into()),
                    reading.map(|reading| crate::clock::now().duration_since(reading.taken_at).as_secs_f64().max(0.0)),
                    Some(u8::from(pool.outside.freshness != Freshness::Fresh).into()),
                    reading.and_then(|reading| Some(reading.expiry?.at.as_second() as f64)),
                    reading.and_then(|reading| Some(reading.allowance? as f64)),
                ];
                for (gauge, value) in gauges.iter().zip(values).filter_map(|(gauge, value)| Some((gauge, value?))) {
                    gauge.with_label_values(&[&pool.meta.name]).set(value);
                }
            }
            for (pool, found) in state.audit_seats(state.pools.values()) {
                for (finding, label) in [
                    (Finding::Unasked, "unasked"),
                    (Finding::Lingering, "lingering"),
                    (Finding::NotCheckedOut, "not_checked_out"),
                ] {
                    let seats: i64 = found.iter().filter(|each| each.finding == finding).map(|each| each.seats).sum();
                    mismatched.with_label_values(&[pool.as_str(), label]).set(seats as f64);
                }
            }
        });
    });
}
