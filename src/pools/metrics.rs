//! The allocator's Prometheus metrics.

use std::time::Duration;

use prometheus::{CounterVec, HistogramVec};
use tokio::time::Instant;

use super::state::State;
use super::store::Store;
use crate::server::Context;

const WAIT_BUCKETS: &[f64] = &[1.0, 5.0, 30.0, 120.0, 600.0, 1_800.0, 3_600.0, 14_400.0, 86_400.0];
const USAGE_STEP: Duration = Duration::from_secs(1);

pub struct PoolMetrics {
    pub allocations: CounterVec,
    pub releases: CounterVec,
    pub binds: CounterVec,
    pub wakes: CounterVec,
    pub wait: HistogramVec,
}

impl PoolMetrics {
    pub fn start(context: &Context, store: &Store) -> Self {
        let metrics = &context.metrics;
        let made = Self {
            allocations: metrics.counter("berth_allocations_total", "Units that this replica has taken.", &["pool"]),
            releases: metrics.counter("berth_releases_total", "Units that this replica has returned.", &["pool"]),
            binds: metrics.counter("berth_binds_total", "Bind calls, by result: bound or failed.", &["result"]),
            wakes: metrics.counter("berth_wakes_total", "Patches that told the scheduler to try a waiting pod.", &[]),
            wait: metrics.histogram(
                "berth_wait_duration_seconds",
                "Time from a pod's creation to its bind.",
                &["pool", "namespace"],
                WAIT_BUCKETS,
            ),
        };
        for result in ["bound", "failed"] {
            made.binds.with_label_values(&[result]);
        }
        report_gauges(context, store.clone(), [made.allocations.clone(), made.releases.clone()]);
        meter_usage(context, store.clone());
        made
    }
}

fn report_gauges(context: &Context, store: Store, per_pool: [CounterVec; 2]) {
    let metrics = &context.metrics;
    let capacity =
        metrics.gauge("berth_pool_capacity_units", "Units on offer. Absent for an unlimited pool.", &["pool"]);
    let used = metrics.gauge("berth_pool_used_units", "Units that are held or resting.", &["pool"]);
    let held = metrics.gauge("berth_held_units", "Units that a namespace holds.", &["pool", "namespace"]);
    let waiting =
        metrics.gauge("berth_waiting_pods", "Pods and Immediate Claims in the waiting line.", &["pool", "namespace"]);
    let longest = metrics.gauge("berth_longest_wait_seconds", "Age of the oldest waiter.", &["pool"]);
    let leader = metrics.gauge("berth_leader", "1 if this replica does the background work.", &[]);
    let leadership = context.leadership.clone();
    let refresh = move |state: &State| {
        leader.with_label_values::<&str>(&[]).set(u8::from(leadership.is_leader()).into());
        [&capacity, &used, &held, &waiting, &longest].iter().for_each(|gauge| gauge.reset());
        for (name, pool) in state.pools.iter().filter(|_| state.synced) {
            per_pool.iter().for_each(|counter| drop(counter.with_label_values(&[name])));
            if let Some(units) = state.capacity(pool) {
                capacity.with_label_values(&[name]).set(units as f64);
            }
            used.with_label_values(&[name]).set(pool.ledger.used.into());
            for (namespace, units) in pool.ledger.namespaces() {
                held.with_label_values(&[name, namespace]).set(units.into());
            }
        }
        let now = jiff::Timestamp::now();
        for (rank, waiter) in state.line.iter().filter(|_| state.synced) {
            for pool in state.pools_of(&waiter.shape) {
                waiting.with_label_values(&[&pool, &rank.object.namespace]).inc();
                let longest = longest.with_label_values(&[&pool]);
                longest.set(longest.get().max(now.duration_since(rank.created).as_secs_f64()));
            }
        }
    };
    metrics.before_scrape(move || store.read(&refresh));
}

/// Only the leader counts, so that the sum over replicas is the true use.
fn meter_usage(context: &Context, store: Store) {
    let help = "Units held, multiplied by the time for which they were held. Sum it over replicas.";
    let usage = context.metrics.counter("berth_unit_seconds_total", help, &["pool", "namespace"]);
    let leadership = context.leadership.clone();
    context.tasks.spawn("usage", async move {
        loop {
            let since = Instant::now();
            tokio::time::sleep(USAGE_STEP).await;
            store.read(|state| {
                for (name, pool) in state.pools.iter().filter(|_| leadership.is_leader()) {
                    for (namespace, units) in pool.ledger.namespaces() {
                        usage
                            .with_label_values(&[name, namespace])
                            .inc_by(f64::from(units) * since.elapsed().as_secs_f64());
                    }
                }
            });
        }
    });
}
