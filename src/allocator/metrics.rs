//! The allocator's Prometheus metrics.

use std::time::Duration;

use jiff::Timestamp;
use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, HistogramVec};
use tokio::time::Instant;

use crate::dispatch::State;
use crate::hash::HashSet;
use crate::runtime::Context;
use crate::runtime::Store;
use crate::runtime::metrics::Metrics;

const WAIT_BUCKETS: &[f64] = &[1.0, 5.0, 30.0, 120.0, 600.0, 1_800.0, 3_600.0, 14_400.0, 86_400.0];
const NAMED_UNCOUNTED: usize = 100;
const USAGE_STEP: Duration = Duration::from_secs(1);
/// The series of a deleted pool or namespace last at least this long, so that their last values are scraped.
const SWEEP_STEP: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct PoolMetrics {
    pub binds: CounterVec,
    pub wakes: CounterVec,
    pub wait: HistogramVec,
    usage: CounterVec,
}

impl PoolMetrics {
    /// The counters `by_pool` show each pool from zero.
    pub fn start(context: &Context, store: &Store, by_pool: [CounterVec; 2]) -> Self {
        let made = Self::new(&context.metrics);
        let gauges = Gauges::new(&context.metrics);
        let teams = TeamGauges::new(&context.metrics);
        let leader = context.metrics.gauge("berth_leader", "1 if this replica does the background work.", &[]);
        let (this, state, leadership) = (made.clone(), store.clone(), context.leadership.clone());
        context.metrics.before_scrape(move || {
            leader.with_label_values::<&str>(&[]).set(u8::from(leadership.is_leader()).into());
            if state.is_synced() {
                state.read(|state| {
                    gauges.refresh(state, Timestamp::now());
                    teams.refresh(state, Timestamp::now());
                    this.introduce(state, &by_pool);
                });
            }
        });

        let (this, store, leadership) = (made.clone(), store.clone(), context.leadership.clone());
        context.tasks.spawn("usage", async move {
            store.synced().await;
            let (mut counted, mut swept, mut orphans) = (Instant::now(), Instant::now(), HashSet::default());
            loop {
                tokio::time::sleep(USAGE_STEP).await;
                let now = Instant::now();
                // Only the leader counts, so that the sum over replicas is the true use.
                if leadership.is_leader() {
                    store.read(|state| this.meter(state, now - counted));
                }
                counted = now;
                if now >= swept + SWEEP_STEP {
                    (swept, orphans) = (now, store.read(|state| this.sweep(state, &orphans)));
                }
            }
        });
        made
    }

    fn new(metrics: &Metrics) -> Self {
        let made = Self {
            binds: metrics.counter("berth_binds_total", "Bind calls, by result: bound or failed.", &["result"]),
            wakes: metrics.counter("berth_wakes_total", "Patches that told the scheduler to try a waiting pod.", &[]),
            wait: metrics.histogram(
                "berth_wait_duration_seconds",
                "Time from a pod's creation to its bind.",
                &["pool", "namespace"],
                WAIT_BUCKETS,
            ),
            usage: metrics.counter(
                "berth_unit_seconds_total",
                "Units held, multiplied by the time for which they were held. Sum it over replicas.",
                &["pool", "namespace"],
            ),
        };
        for result in ["bound", "failed"] {
            made.binds.with_label_values(&[result]);
        }
        made.wakes.with_label_values::<&str>(&[]);
        made
    }

    /// Shows series from zero, because `increase()` misses whatever a series starts with.
    fn introduce(&self, state: &State, by_pool: &[CounterVec]) {
        for name in state.pools.keys() {
            by_pool.iter().for_each(|counter| drop(counter.with_label_values(&[name])));
        }
        let shapes: HashSet<_> = state.dispatch.waiters().map(|waiter| &waiter.shape).collect();
        for shape in shapes {
            for pool in state.pools_of(shape).iter().filter(|pool| state.pools.contains_key(*pool)) {
                self.wait.with_label_values(&[pool, &shape.namespace]);
                self.usage.with_label_values(&[pool, &shape.namespace]);
            }
        }
    }

    fn meter(&self, state: &State, elapsed: Duration) {
        for (name, pool) in &state.pools {
            for (namespace, units) in pool.usage.namespaces() {
                self.usage.with_label_values(&[name, namespace]).inc_by(units as f64 * elapsed.as_secs_f64());
            }
        }
    }

    /// Finds the series whose pool or namespace is gone, and drops those that the last sweep found too.
    /// Otherwise a cluster that makes a namespace for each job would grow the page without end.
    fn sweep(&self, state: &State, found_before: &HashSet<[String; 2]>) -> HashSet<[String; 2]> {
        let families = [self.usage.collect(), self.wait.collect()].concat();
        let labels = families.iter().flat_map(|family| family.get_metric()).map(|series| {
            ["pool", "namespace"].map(|name| {
                let label = series.get_label().iter().find(|label| label.name() == name);
                label.map(|label| label.value().to_owned()).unwrap_or_default()
            })
        });
        let exists = |[pool, namespace]: &[String; 2]| {
            state.pools.contains_key(pool.as_str()) && state.namespaces.contains_key(namespace.as_str())
        };
        let orphans: HashSet<[String; 2]> = labels.filter(|labels| !exists(labels)).collect();
        for labels in orphans.intersection(found_before) {
            self.usage.remove_label_values(labels).ok();
            self.wait.remove_label_values(labels).ok();
        }
        orphans
    }
}

/// Every replica reports these, from its own view of the same objects.
struct Gauges {
    capacity: GaugeVec,
    used: GaugeVec,
    tainted: GaugeVec,
    failed: GaugeVec,
    overdue: GaugeVec,
    stuck: GaugeVec,
    nodeless: GaugeVec,
    longest_nodeless: GaugeVec,
    uncounted: GaugeVec,
    held: GaugeVec,
    waiting: GaugeVec,
    wanted: GaugeVec,
    longest: GaugeVec,
}

impl Gauges {
    fn new(metrics: &Metrics) -> Self {
        let by_pool = |name, help| metrics.gauge(name, help, &["pool"]);
        let by_namespace = |name, help| metrics.gauge(name, help, &["pool", "namespace"]);
        Self {
            capacity: by_pool("berth_pool_capacity_units", "Units on offer. Absent for an unlimited pool."),
            used: by_pool("berth_pool_used_units", "Units that are held, resting or uncounted."),
            tainted: by_pool("berth_pool_tainted_units", "Unused units that a taint keeps from new holders."),
            failed: by_pool("berth_pool_failed_units", "Units whose last reset or health check has failed."),
            overdue: by_pool("berth_pool_overdue_reset_units", "Units whose reset has had its time, and no outcome."),
            stuck: by_pool("berth_pool_stuck_units", "Units held for a pod on an unreachable or deleted node."),
            nodeless: by_pool("berth_pool_nodeless_units", "Units held for a pod that has no node yet."),
            longest_nodeless: by_pool(
                "berth_longest_nodeless_seconds",
                "The longest that a pod has now held units with no node; 0 if none does.",
            ),
            uncounted: metrics.gauge(
                "berth_uncounted_units",
                "Units that a bound pod has no Hold for. Past 100 pods, the rest share series with no name.",
                &["pool", "namespace", "name"],
            ),
            held: by_namespace("berth_held_units", "Units that a namespace holds."),
            waiting: by_namespace("berth_waiting_pods", "Pods and Immediate Claims in the waiting line."),
            wanted: by_pool("berth_waiting_units", "Units that the waiting line asks for."),
            longest: by_pool("berth_longest_wait_seconds", "Age of the oldest waiter; 0 if there is none."),
        }
    }

    fn refresh(&self, state: &State, now: Timestamp) {
        let Self {
            capacity,
            used,
            tainted,
            failed,
            overdue,
            stuck,
            nodeless,
            longest_nodeless,
            uncounted,
            held,
            waiting,
            wanted,
            longest,
        } = self;
        [capacity, used, tainted, failed, overdue, stuck, nodeless, longest_nodeless]
            .into_iter()
            .chain([uncounted, held, waiting, wanted, longest])
            .for_each(GaugeVec::reset);
        for (name, pool) in &state.pools {
            let stock = state.stock(pool);
            let totals = [
                (used, stock.used),
                (tainted, stock.tainted),
                (failed, stock.failed),
                (overdue, state.overdue_resets(pool, now)),
                (stuck, stock.stuck),
                (nodeless, stock.nodeless),
                (longest_nodeless, 0),
                (wanted, 0),
                (longest, 0),
            ];
            for (gauge, value) in totals.into_iter().chain(stock.capacity.map(|units| (capacity, units))) {
                gauge.with_label_values(&[name]).set(value as f64);
            }
            uncounted.with_label_values(&[name.as_str(), "", ""]).set(0.0);
            for (namespace, units) in pool.usage.namespaces() {
                held.with_label_values(&[name, namespace]).set(units as f64);
            }
        }
        for (at, each) in state.uncounted.confirmed().enumerate() {
            let name = if at < NAMED_UNCOUNTED { each.pod.name.as_str() } else { "" };
            for (pool, units) in each.units() {
                uncounted.with_label_values(&[pool.as_str(), &each.pod.namespace, name]).add(units as f64);
            }
        }
        for (pod, since) in state.pods.askers().filter_map(|pod| Some((pod, pod.nodeless_since()?))) {
            for pool in state.pools_of(&pod.shape) {
                let longest = longest_nodeless.with_label_values(&[&pool]);
                longest.set(longest.get().max(now.duration_since(since.time()).as_secs_f64()));
            }
        }
        let mut claims_counted = HashSet::default();
        for waiter in state.dispatch.waiters() {
            let shape = &waiter.shape;
            for pool in state.pools_of(shape) {
                waiting.with_label_values(&[&pool, &shape.namespace]).inc();
                wanted.with_label_values(&[&pool]).add(shape.units_of(&pool).into());
                let longest = longest.with_label_values(&[&pool]);
                longest.set(longest.get().max(now.duration_since(waiter.rank.created).as_secs_f64()));
            }
            // However many pods wait for a Claim, it takes its units once.
            for claim in shape.claims.iter().filter_map(|name| state.claims.get(&shape.namespace, name)) {
                if !claim.is_allocated() && claims_counted.insert(&claim.metadata.uid) {
                    wanted.with_label_values(&[&claim.spec.pool]).add(claim.spec.count.into());
                }
            }
        }
    }
}

/// Use now, share, guarantee and past use, at each level of the tree.
struct TeamGauges([GaugeVec; 4]);

impl TeamGauges {
    fn new(metrics: &Metrics) -> Self {
        let gauges = [
            (
                "berth_team_used_units",
                "Units that a namespace or Team holds, in a pool that has shares or goes by them.",
            ),
            ("berth_team_share_units", "Its part of a FairShare pool, among the teams that hold or wait."),
            ("berth_team_guaranteed_units", "Units that are guaranteed to it or to its members."),
            ("berth_team_past_units", "Units that it has held on average, faded by the pool's half-life."),
        ];
        Self(gauges.map(|(name, help)| metrics.gauge(name, help, &["pool", "team", "parent"])))
    }

    fn refresh(&self, state: &State, now: Timestamp) {
        self.0.iter().for_each(GaugeVec::reset);
        for (name, pool) in &state.pools {
            for each in state.shares(pool, now) {
                let parent = each.parents.last().map(|parent| crate::api::team::key(parent)).unwrap_or_default();
                let [used, share, guaranteed] =
                    [Some(each.used), each.share, Some(each.guaranteed)].map(|units| units.map(|units| units as f64));
                for (gauge, value) in self.0.iter().zip([used, share, guaranteed, each.past_use]) {
                    value
                        .into_iter()
                        .for_each(|value| gauge.with_label_values(&[name, &each.key(), &parent]).set(value));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::report::scene::{NOW, Scene};

    #[track_caller]
    fn assert_samples(metrics: &Metrics, samples: &[&str]) {
        let page = metrics.render();
        for sample in samples {
            assert!(page.lines().any(|line| line == *sample), "no {sample} in:\n{page}");
        }
    }

    #[test]
    fn gauges_count_demand_and_units_out_of_service() {
        let mut scene = Scene::default();
        scene.pool("seats", json!({"capacity": 3, "taints": [{"key": "k", "effect": "NoSchedule", "device": "2"}]}));
        scene.pool("idle", json!({"unlimited": true}));
        scene.holder("a/one", "seats", &["0"], "dead").holder("a/two", "seats", &["1"], "n1");
        scene.waiter("b/big", "seats", 2, json!({})).claim("b/bench", "seats", json!({"count": 2}));
        for pod in ["b/first", "b/second"] {
            scene.waiter(pod, "seats", 0, json!({"metadata": {"annotations": {"berth.dev/claims": "bench"}}}));
        }
        let metrics = Metrics::default();
        Gauges::new(&metrics).refresh(scene.planned(), NOW);
        assert_samples(
            &metrics,
            &[
                r#"berth_pool_stuck_units{pool="seats"} 1"#,
                r#"berth_pool_tainted_units{pool="seats"} 1"#,
                r#"berth_waiting_pods{namespace="b",pool="seats"} 3"#,
                r#"berth_waiting_units{pool="seats"} 4"#,
                r#"berth_longest_wait_seconds{pool="seats"} 300"#,
                r#"berth_waiting_units{pool="idle"} 0"#,
            ],
        );
        assert!(!metrics.render().contains(r#"capacity_units{pool="idle"}"#));
    }

    #[test]
    fn resets_that_have_failed_or_are_late_are_counted() {
        let mut scene = Scene::default();
        scene.pool("rigs", json!({"capacity": 4, "reset": {"namespace": "lab", "podTemplate": "reflash"}}));
        let (long_ago, retried) = (NOW - Duration::from_secs(601), json!({"failed": true, "retrying": true}));
        let resets = [(long_ago, json!({"failed": true})), (NOW, retried), (long_ago, json!({})), (NOW, json!({}))];
        for (device, (since, reset)) in resets.into_iter().enumerate() {
            scene.hold(
                "rigs",
                &device.to_string(),
                json!({"holder": {"name": "gone"}, "freeAt": since, "reset": reset}),
            );
        }
        let metrics = Metrics::default();
        Gauges::new(&metrics).refresh(scene.planned(), NOW);
        assert_samples(
            &metrics,
            &[r#"berth_pool_failed_units{pool="rigs"} 2"#, r#"berth_pool_overdue_reset_units{pool="rigs"} 1"#],
        );
    }

    #[test]
    fn use_adds_up_and_outlives_its_namespace_by_one_sweep() {
        let mut scene = Scene::default();
        scene.pool("seats", json!({"capacity": 3}));
        scene.holder("a/one", "seats", &["0", "1"], "n1").holder("b/two", "seats", &["2"], "n1");
        let metrics = Metrics::default();
        let pools = PoolMetrics::new(&metrics);
        pools.wait.with_label_values(&["seats", "b"]).observe(1.0);
        pools.meter(&scene.state, Duration::from_secs(2));
        pools.meter(&scene.state, Duration::from_secs(1));
        scene.state.edit().remove_namespace("b");

        let orphans = pools.sweep(&scene.state, &HashSet::default());
        assert_samples(&metrics, &[r#"berth_unit_seconds_total{namespace="b",pool="seats"} 3"#]);
        pools.sweep(&scene.state, &orphans);
        assert_samples(&metrics, &[r#"berth_unit_seconds_total{namespace="a",pool="seats"} 6"#]);
        assert!(!metrics.render().contains(r#"namespace="b""#));
    }
}
