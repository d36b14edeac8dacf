//! Many pods at once, each of which asks for hundreds of units.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use crate::harness::{BoundPods, askers, create_all, metric, pool, scheduled_sandbox};
use crate::results::{BERTH, Results};

const EACH: u32 = 200;

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    let pods = (60 / shrink).max(1);
    for (field, is_busy) in [("tokens", false), ("capacity", true)] {
        let sandbox = scheduled_sandbox(10).await?;
        let (api, berth) = (sandbox.plane().objects().await?, sandbox.berth());
        api.create(&pool(json!({field: 100_000}))).await?;
        let mut bound = BoundPods::watch(sandbox.plane()).await?;
        let _load = is_busy.then(keep_every_core_busy).transpose()?;
        let started = Instant::now();
        create_all(&api, askers(0..pods, EACH)).await?;
        for _ in 0..pods {
            bound.next_bound().await?;
        }
        let machine = if is_busy { ", on a busy machine" } else { "" };
        let work = format!("{pods} pods ask {EACH} each of 100,000 as {field}{machine}");
        results.record(&work, "seconds to bind all", BERTH, started.elapsed().as_secs_f64());
        let events = api.list("v1", "Event", "default", "").await?;
        let timed_out =
            events.iter().filter(|event| event["message"].as_str().is_some_and(|text| text.contains("Timeout")));
        let failed = metric(berth, "berth_binds_total{result=\"failed\"").await? + timed_out.count() as f64;
        results.record(&work, "binds failed or timed out", BERTH, failed);
        let again = metric(berth, "berth_allocations_total").await? - pods as f64 * f64::from(EACH);
        results.record(&work, "units taken twice", BERTH, again);
    }
    Ok(())
}

/// With two spinning threads for each, until the result is dropped.
fn keep_every_core_busy() -> Result<Arc<()>> {
    let alive = Arc::new(());
    for _ in 0..2 * std::thread::available_parallelism()?.get() {
        let alive = Arc::downgrade(&alive);
        std::thread::spawn(move || while std::hint::black_box(alive.strong_count()) > 0 {});
    }
    Ok(alive)
}
