//! How good the expected starts are, and what backfill gains.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result};
use berth::sandbox::{Options, RUN_SECONDS, Sandbox};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::harness::{BoundPods, bare_options, pod, pool};
use crate::results::{BERTH, Results, quantile};

async fn sandbox() -> Result<Sandbox> {
    Sandbox::start(Options { scheduler: true, kubelets: true, ..bare_options(4).await? }).await
}

fn runner(number: usize, units: u32, seconds: f64) -> Value {
    let mut pod = pod(&format!("pod-{number}"), json!({"berth.dev/units": units}));
    pod["metadata"]["annotations"] = json!({RUN_SECONDS: seconds.to_string()});
    pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
    pod
}

/// 10 seats, holds of 2 to 6 s. At every 20th bind from the 40th, each waiter's expected wait is set against its real one.
pub async fn forecast(results: &mut Results) -> Result<()> {
    let (sandbox, mut random, pods) = (sandbox().await?, fastrand::Rng::new(), 200);
    let (api, mut bound) = (sandbox.plane().objects().await?, BoundPods::watch(sandbox.plane()).await?);
    api.create(&pool(json!({"capacity": 10}))).await?;
    for number in 0..pods {
        api.create(&runner(number, 1, 2.0 + 4.0 * random.f64())).await?;
    }
    let (mut asked, mut starts) = (Vec::new(), HashMap::new());
    while starts.len() < pods {
        let (at, name) = bound.next_bound().await?;
        starts.insert(name, at);
        if starts.len() >= 40 && starts.len().is_multiple_of(20) {
            let mut status = tokio::process::Command::new(&sandbox.options().berth);
            let printed =
                status.args(["status", "-o", "json", "--kubeconfig"]).arg(sandbox.kubeconfig()).output().await?.stdout;
            asked.push((serde_json::from_slice::<Value>(&printed)?, Instant::now(), Timestamp::now()));
        }
    }
    let (mut errors, mut within) = (Vec::new(), 0.0);
    let answers = asked.iter().flat_map(|(report, then, wall)| {
        report["pools"][0]["waiting"].as_array().into_iter().flatten().map(|waiter| (waiter, *then, *wall))
    });
    for (waiter, then, wall) in answers {
        let expected = |key: &str| {
            let time: Timestamp = waiter["expectedStart"][key].as_str().context("no start is expected")?.parse()?;
            anyhow::Ok(time.duration_since(wall).as_secs_f64())
        };
        let real = starts[waiter["name"].as_str().unwrap_or_default()].saturating_duration_since(then).as_secs_f64();
        errors.push((expected("likely")? - real).abs() / real.max(0.001) * 100.0);
        within += f64::from((expected("earliest")?..=expected("latest")?).contains(&real));
    }
    results.record("A steady line", "median error of the expected wait, %", BERTH, quantile(&errors, 0.5));
    results.record("A steady line", "starts within the range, %", BERTH, within * 100.0 / errors.len() as f64);
    Ok(())
}

/// 8 seats. Three times over: 2 pods of 10 s, one that takes all 8 for 2 s, and 16 pods of 2 s.
pub async fn backfill(results: &mut Results) -> Result<()> {
    for has_limits in [false, true] {
        let sandbox = sandbox().await?;
        let (api, mut bound) = (sandbox.plane().objects().await?, BoundPods::watch(sandbox.plane()).await?);
        api.create(&pool(json!({"capacity": 8}))).await?;
        let work = [vec![(1_u32, 10_u32); 2], vec![(8, 2)], vec![(1, 2); 16]].concat().repeat(3);
        let began = Instant::now();
        for (number, (units, seconds)) in work.iter().enumerate() {
            let mut pod = runner(number, *units, f64::from(*seconds));
            if has_limits {
                pod["metadata"]["annotations"]["berth.dev/hold-seconds"] = (seconds + 2).to_string().into();
            }
            api.create(&pod).await?;
        }
        let (mut end, mut first_large) = (0.0_f64, 0.0);
        for _ in &work {
            let (at, name) = bound.next_bound().await?;
            let (number, start) = (name["pod-".len()..].parse::<usize>()?, (at - began).as_secs_f64());
            end = end.max(start + f64::from(work[number].1));
            first_large = if number == 2 { start } else { first_large };
        }
        let name =
            if has_limits { "Mixed asks, with time limits" } else { "Mixed asks, with no limits and so no backfill" };
        results.record(
            name,
            "seats in use, %",
            BERTH,
            work.iter().map(|(units, seconds)| f64::from(units * seconds)).sum::<f64>() * 100.0 / (8.0 * end),
        );
        results.record(name, "s until the first large ask starts", BERTH, first_large);
    }
    Ok(())
}
