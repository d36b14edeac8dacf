//! How soon a pod finds the only free slot, though the scheduler offers a sample of the nodes.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use crate::harness::{BoundPods, askers, finish, pool, scheduled_sandbox};
use crate::results::{BERTH, Results, quantile};

const PODS: usize = 21;

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    let nodes = 5_000 / shrink;
    let sandbox = scheduled_sandbox(nodes).await?;
    let api = sandbox.plane().objects().await?;
    api.create(&pool(json!({"scope": "Node", "devices": [{"name": "slot", "nodeName": "node-1"}]}))).await?;
    let (mut bound, mut times) = (BoundPods::watch(sandbox.plane()).await?, Vec::new());
    // The first waits for the scheduler to start.
    for pod in askers(0..1 + PODS, 1) {
        let created = Instant::now();
        api.create(&pod).await?;
        let (at, holder) = bound.next_bound().await?;
        times.push((at - created).as_secs_f64() * 1e3);
        finish(&api, &holder).await?;
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    let work = format!("One free slot among {nodes} nodes");
    results.record(&work, "median ms to bind", BERTH, quantile(&times[1..], 0.5));
    results.record(&work, "slowest ms to bind", BERTH, quantile(&times[1..], 1.0));
    Ok(())
}
