//! The engine's metrics. The first two mean what Kubernetes' own two do.

use prometheus::{CounterVec, GaugeVec, HistogramVec};

use crate::runtime::metrics::Metrics;

const DELAY_BUCKETS: &[f64] = &[0.005, 0.025, 0.1, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 120.0, 180.0, 240.0];

pub struct EvictionMetrics {
    pub deletions: CounterVec,
    pub delay: HistogramVec,
    pub pending: GaugeVec,
    pub failures: CounterVec,
    pub dry_runs: CounterVec,
}

impl EvictionMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        let source = &["source"];
        Self {
            deletions: metrics.counter("berth_eviction_pod_deletions_total", "Pods that Berth deleted.", source),
            delay: metrics.histogram(
                "berth_eviction_pod_deletion_duration_seconds",
                "Time from when a pod was due to go until it was deleted.",
                source,
                DELAY_BUCKETS,
            ),
            pending: metrics.gauge("berth_eviction_pending_pods", "Pods that are to be evicted, now or later.", source),
            failures: metrics.counter(
                "berth_eviction_failures_total",
                "Attempts that a disruption budget or an error stopped.",
                &["source", "cause"],
            ),
            dry_runs: metrics.counter("berth_eviction_dry_runs_total", "Pods that a dry run spared.", source),
        }
    }

    /// Shows a source's series from zero, so that `increase()` sees its first eviction.
    pub fn introduce(&self, source: &'static str) {
        self.deletions.with_label_values(&[source]);
        self.delay.with_label_values(&[source]);
        self.pending.with_label_values(&[source]);
    }
}
