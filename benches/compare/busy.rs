//! How well a long line keeps its seats in use, what that costs, and what it does to other pods.

use std::time::{Duration, Instant};

use anyhow::Result;
use berth::sandbox::{ControlPlane, Objects, wait_for};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout_at};

use crate::harness::{BoundPods, askers, create_all, finish, kube_client, pod, pool, scheduled_sandbox, until_in_line};
use crate::results::{BERTH, Results, quantile};

const SEATS: usize = 10;
const WARM_UP: Duration = Duration::from_secs(5);
const MEASURED: Duration = Duration::from_secs(40);
const PLAIN_PODS: usize = 18;

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    let waiters = 3_000 / shrink;
    let work = format!("{waiters} pods wait for {SEATS} seats");
    let sandbox = scheduled_sandbox(10).await?;
    let (plane, api) = (sandbox.plane(), sandbox.plane().objects().await?);
    let classes = [("low", -10), ("same", 0), ("high", 10)].map(|(name, value)| {
        json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": value})
    });
    create_all(&api, classes.into_iter()).await?;
    let pool = api.create(&pool(json!({"capacity": 0}))).await?;
    // Enough that the line is never shorter than stated.
    let line = create_all(&api, askers(0..waiters + 330, 1)).await?;
    until_in_line(&api, &line[line.len() - 1]).await?;
    let mut bound = BoundPods::watch(plane).await?;
    api.patch(&pool, json!({"spec": {"capacity": SEATS}})).await?;

    let mut holders = JoinSet::new();
    let mut serve = async |length: Duration| {
        let (end, mut spans) = (Instant::now() + length, Vec::new());
        while let Ok(next) = timeout_at(end.into(), bound.next_bound()).await {
            let ((since, holder), api) = (next?, api.clone());
            let until = since + Duration::from_millis(fastrand::u64(1_000..3_000));
            spans.push(since..until);
            holders.spawn(async move {
                tokio::time::sleep_until(until.into()).await;
                finish(&api, &holder).await
            });
        }
        anyhow::Ok(spans)
    };
    let earlier = serve(WARM_UP).await?;
    let (writes, start) = (count_writes(plane).await?, Instant::now());
    let (spans, end) = (serve(MEASURED).await?, start + MEASURED);
    // The benchmark's own write that ends each holder stands in for the reason that each pod got when it was gated.
    let writes = (count_writes(plane).await? - writes) / spans.len() as f64;
    let held =
        earlier.iter().chain(&spans).map(|span| span.end.min(end).saturating_duration_since(span.start.max(start)));
    let in_use = held.sum::<Duration>().as_secs_f64() / MEASURED.as_secs_f64() / SEATS as f64;
    results.record(&work, "% of seats in use", BERTH, 100.0 * in_use);
    results.record(&work, "writes for each hand-off", BERTH, writes);

    let (served, up) = tokio::join!(serve(Duration::from_secs(10)), plain_pods(&api, "up"));
    served?;
    results.record(&work, "slowest ms to bind a plain pod", BERTH, quantile(&up?, 1.0));
    sandbox.berth().process.kill();
    let stopped = plain_pods(&api, "stopped").await?;
    results.record(&work, "slowest ms to bind a plain pod, Berth stopped", BERTH, quantile(&stopped, 1.0));
    Ok(())
}

/// Milliseconds from creation to bind. Each pod is then deleted, which makes the scheduler try every waiter again.
async fn plain_pods(api: &Objects, prefix: &str) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    for (number, class) in ["low", "same", "high"].into_iter().cycle().take(PLAIN_PODS).enumerate() {
        let mut plain = pod(&format!("{prefix}-{number}"), json!({}));
        (plain["metadata"]["namespace"], plain["spec"]["priorityClassName"]) = ("kube-public".into(), class.into());
        let created = Instant::now();
        api.create(&plain).await?;
        wait_for("a plain pod's bind", || async {
            Ok(api.reread(&plain).await?.filter(|pod| pod["spec"]["nodeName"].is_string()))
        })
        .await?;
        times.push(created.elapsed().as_secs_f64() * 1e3);
        api.delete_with(&plain, json!({"gracePeriodSeconds": 0})).await?;
        sleep(Duration::from_millis(fastrand::u64(..800))).await;
    }
    Ok(times)
}

/// By everyone, as the API server counts them. Leases are renewed whatever happens, and are left out.
async fn count_writes(plane: &ControlPlane) -> Result<f64> {
    let page = kube_client(plane).await?.request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
    let is_write = |line: &&str| {
        let verbs = ["POST", "PUT", "PATCH", "APPLY", "DELETE"];
        verbs.iter().any(|verb| line.contains(&format!("verb=\"{verb}\""))) && !line.contains("resource=\"leases\"")
    };
    let series = page.lines().filter(|line| line.starts_with("apiserver_request_total{")).filter(is_write);
    Ok(series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
}
