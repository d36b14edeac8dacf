//! The Prometheus registry. Each part declares its own metrics here when it starts.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, Registry, TextEncoder};

const LATENCY_BUCKETS: &[f64] = &[0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10.0];

type Refresh = Box<dyn Fn() + Send>;

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    refreshers: Arc<Mutex<Vec<Refresh>>>,
    /// Time spent on each request, by route.
    pub request_duration: HistogramVec,
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let options = HistogramOpts::new("berth_request_duration_seconds", "Time spent answering a request.");
        let request_duration =
            register(&registry, HistogramVec::new(options.buckets(LATENCY_BUCKETS.into()), &["route"]));
        Self { registry, refreshers: Arc::default(), request_duration }
    }
}

impl Metrics {
    pub fn counter(&self, name: &'static str, help: &'static str, labels: &[&'static str]) -> CounterVec {
        register(&self.registry, CounterVec::new(Opts::new(name, help), labels))
    }

    pub fn gauge(&self, name: &'static str, help: &'static str, labels: &[&'static str]) -> GaugeVec {
        register(&self.registry, GaugeVec::new(Opts::new(name, help), labels))
    }

    pub fn histogram(
        &self,
        name: &'static str,
        help: &'static str,
        labels: &[&'static str],
        buckets: &[f64],
    ) -> HistogramVec {
        register(&self.registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), labels))
    }

    /// Runs `refresh` before each scrape, for gauges that are cheaper to read than to keep current.
    pub fn before_scrape(&self, refresh: impl Fn() + Send + 'static) {
        self.refreshers.lock().push(Box::new(refresh));
    }

    pub fn render(&self) -> String {
        // Held throughout, so that one scrape never sees another's half-refreshed gauges.
        let refreshers = self.refreshers.lock();
        refreshers.iter().for_each(|refresh| refresh());
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("metric names and buckets are constants");
    registry.register(Box::new(metric.clone())).expect("each metric is declared once");
    metric
}
