//! The time from a holder's end to the next pod's bind, with a long line behind it.

use std::time::{Duration, Instant};

use anyhow::Result;
use berth::sandbox::{Objects, Replica};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{BoundPods, askers, create_all, metric, peak_mib, pod, pool, scheduled_sandbox, until_in_line};
use crate::results::{BEFORE_SCHEDULING, BERTH, Results, quantile};

const FILTER_CALLS: &str = "berth_request_duration_seconds_count{route=\"/filter\"";
const NODES: usize = 10;
const QUIET_HANDOFFS: usize = 11;
const CHURN_HANDOFFS: usize = 41;
const CHURN_EVERY: Duration = Duration::from_millis(200);
/// Longer than the scheduler's backoff of a second.
const QUIET_FOR: Duration = Duration::from_millis(1_100);

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    hand_on(BERTH, json!({}), 1, shrink, results).await?;
    hand_on(BEFORE_SCHEDULING, json!({"assign": "BeforeScheduling"}), 1, shrink, results).await
}

pub async fn among_teams(shrink: usize, results: &mut Results) -> Result<()> {
    hand_on(BERTH, json!({"order": "FairShare"}), 100, shrink, results).await
}

async fn hand_on(who: &'static str, mut spec: Value, teams: usize, shrink: usize, results: &mut Results) -> Result<()> {
    let waiters = 10_000 / shrink / shrink;
    let sandbox = scheduled_sandbox(NODES).await?;
    let (api, berth) = (sandbox.plane().objects().await?, sandbox.berth());
    results.record("An idle cluster", "peak MiB", who, peak_mib(&berth.process)?);
    spec["capacity"] = 1.into();
    api.create(&pool(spec)).await?;
    create_all(
        &api,
        (0..teams)
            .map(|team| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": format!("team-{team}")}})),
    )
    .await?;
    let mut bound = BoundPods::watch(sandbox.plane()).await?;
    // Enough that the line is never shorter than stated.
    let queued = 1 + waiters + QUIET_HANDOFFS + CHURN_HANDOFFS;
    let in_its_team = |(number, mut pod): (usize, Value)| {
        pod["metadata"]["namespace"] = format!("team-{}", number % teams).into();
        pod
    };
    let line = create_all(&api, askers(0..queued, 1).enumerate().map(in_its_team)).await?;
    let mut holder = bound.next_bound().await?.1;
    until_in_line(&api, &line[queued - 1]).await?;

    for (churn, handoffs) in [(false, QUIET_HANDOFFS), (true, CHURN_HANDOFFS)] {
        let _churn = churn.then(|| AbortOnDropHandle::new(tokio::spawn(end_other_pods(api.clone()))));
        let (mut times, wakes) = (Vec::new(), metric(berth, "berth_wakes_total").await?);
        for _ in 0..handoffs {
            if churn {
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..1_000))).await;
            } else {
                until_quiet(berth).await?;
            }
            let freed = Instant::now();
            api.patch_status(&line[holder["pod-".len()..].parse::<usize>()?], json!({"phase": "Succeeded"})).await?;
            let (at, next) = bound.next_bound().await?;
            times.push((at - freed).as_secs_f64() * 1e3);
            holder = next;
        }
        let among = if teams > 1 { format!(" in {teams} namespaces") } else { String::new() };
        let work =
            format!("A unit is freed while {waiters} pods wait{among}{}", if churn { ", under churn" } else { "" });
        results.record(&work, "median ms to the next bind", who, quantile(&times, 0.5));
        results.record(&work, "slowest ms to the next bind", who, quantile(&times, 1.0));
        results.record(
            &work,
            "wakes and lifts for each unit",
            who,
            (metric(berth, "berth_wakes_total").await? - wakes) / handoffs as f64,
        );
    }
    Ok(())
}

/// Waits until the scheduler has stopped going through the line.
async fn until_quiet(berth: &Replica) -> Result<()> {
    let (mut calls, mut since) = (0.0, Instant::now());
    for _ in 0..600 {
        let now = metric(berth, FILTER_CALLS).await?;
        if now != calls {
            (calls, since) = (now, Instant::now());
        } else if since.elapsed() >= QUIET_FOR {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    anyhow::bail!("the scheduler never came to rest")
}

/// Each end of a bound pod makes the scheduler try every waiter again.
async fn end_other_pods(api: Objects) -> Result<()> {
    let mut other = pod("other", json!({}));
    (other["metadata"]["namespace"], other["spec"]["nodeName"]) = ("kube-public".into(), "node-1".into());
    for _ in 0..10_000 {
        api.create(&other).await?;
        tokio::time::sleep(CHURN_EVERY).await;
        api.delete_with(&other, json!({"gracePeriodSeconds": 0})).await?;
    }
    Ok(())
}
