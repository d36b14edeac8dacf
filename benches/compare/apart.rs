//! The slowest admission for one pool, while another has the heaviest input that is known.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth::sandbox::Sandbox;
use bytes::Bytes;
use serde_json::{Value, json};

use crate::harness::{
    BoundPods, Caller, askers, cpu_ms, create_all, finish, pod, pool, scheduled_sandbox, until_in_line,
};
use crate::results::{BERTH, Results};
use crate::scale::{booking, namespaces, until_below, until_idle};

const SLOWEST: &str = "slowest admission for another pool, ms";
/// The part of a core that the benchmark's own calls may cost Berth.
const IDLE_BUT_PROBED: f64 = 0.12;

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    selectors(3_000 / shrink, 400 / shrink, results).await?;
    holds(10_000 / shrink, results).await?;
    bookings(1_000 / shrink, results).await
}

fn rigs(count: usize, revision: usize) -> Value {
    let rig = |number: usize| json!({"name": format!("r{number}"), "attributes": {"serial": (number + revision).to_string()}});
    (0..count).map(rig).collect()
}

/// The Pool is tainted, so that all wait. Then it is edited.
async fn selectors(devices: usize, waiters: usize, results: &mut Results) -> Result<()> {
    let sandbox = scheduled_sandbox(10).await?;
    let api = sandbox.plane().objects().await?;
    let taints = json!([{"key": "closed", "effect": "NoSchedule"}]);
    let rigs_pool = api.create(&pool(json!({"devices": rigs(devices, 0), "taints": taints}))).await?;
    let choose = |(number, mut pod): (usize, Value)| {
        let selector = Vec::from_iter((0..32).map(|part| format!("serial>={number}.{part}"))).join(",");
        pod["metadata"]["annotations"] = json!({"select.berth.dev/units": selector});
        pod
    };
    let line = create_all(&api, askers(0..waiters, 1).enumerate().map(choose)).await?;
    until_in_line(&api, &line[waiters - 1]).await?;
    until_idle(&sandbox).await?;
    let edit = async {
        api.patch(&rigs_pool, json!({"spec": {"devices": rigs(devices, 1)}})).await?;
        until_below(&sandbox, IDLE_BUT_PROBED).await
    };
    let work = format!("An edit of {devices} devices, with {waiters} long selectors waiting");
    results.record(&work, SLOWEST, BERTH, slowest_admission(&sandbox, edit).await?);
    Ok(())
}

/// Every device is held, and pods pass some on for long enough that expected starts are worked out twice.
/// Then the Pool is edited, and a gang joins its line.
async fn holds(devices: usize, results: &mut Results) -> Result<()> {
    const HOLDERS: usize = 100;
    let sandbox = scheduled_sandbox(10).await?;
    let api = sandbox.plane().objects().await?;
    let rigs_pool = api.create(&pool(json!({"devices": rigs(devices, 0)}))).await?;
    let mut bound = BoundPods::watch(sandbox.plane()).await?;
    create_all(&api, askers(0..3 * HOLDERS, (devices / HOLDERS) as u32)).await?;
    let mut holders = Vec::new();
    while holders.len() < HOLDERS {
        holders.push(bound.next_bound().await?.1);
    }
    let hand_on = async {
        for holder in &holders[..15] {
            finish(&api, holder).await?;
            bound.next_bound().await?;
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        Ok(())
    };
    let work = format!("Hand-offs among {devices} held devices");
    results.record(&work, SLOWEST, BERTH, slowest_admission(&sandbox, hand_on).await?);
    let edit = async {
        api.patch(&rigs_pool, json!({"spec": {"devices": rigs(devices, 1), "maxHoldSeconds": 3_600}})).await?;
        until_below(&sandbox, IDLE_BUT_PROBED).await
    };
    let work = format!("An edit of {devices} held devices");
    results.record(&work, SLOWEST, BERTH, slowest_admission(&sandbox, edit).await?);
    let size = devices / 10;
    let member = |mut pod: Value| {
        pod["metadata"]["annotations"] = json!({"berth.dev/gang": "all", "berth.dev/gang-size": size.to_string()});
        pod
    };
    let gather = async {
        let gang = create_all(&api, askers(3 * HOLDERS..3 * HOLDERS + size, 1).map(member)).await?;
        until_in_line(&api, &gang[size - 1]).await?;
        until_below(&sandbox, IDLE_BUT_PROBED).await
    };
    let work = format!("A gang of {size} that waits for those");
    results.record(&work, SLOWEST, BERTH, slowest_admission(&sandbox, gather).await?);
    Ok(())
}

/// Pods pass one of 200 rigs on, beside 120 bookings of another, and then beside many more that clash with those.
async fn bookings(clashing: usize, results: &mut Results) -> Result<()> {
    const HANDOFFS: usize = 20;
    let sandbox = scheduled_sandbox(10).await?;
    let api = sandbox.plane().objects().await?;
    create_all(&api, namespaces(10)).await?;
    api.create(&pool(json!({"devices": rigs(200, 0), "maxHoldSeconds": 3_600, "maxBookingDays": 30}))).await?;
    let mut bound = BoundPods::watch(sandbox.plane()).await?;
    let choose = |mut pod: Value| {
        pod["metadata"]["annotations"] = json!({"select.berth.dev/units": "name=r0"});
        pod
    };
    create_all(&api, askers(0..2 * HANDOFFS + 2, 1).map(choose)).await?;
    for numbers in [0..120, 120..120 + clashing] {
        let (work, mut cpu) = (format!("200 rigs and {} bookings", numbers.end), 0.0);
        let load = async {
            create_all(&api, numbers.map(|number| booking(number, (number % 120 * 5) as i64, "name=r1"))).await?;
            until_below(&sandbox, IDLE_BUT_PROBED).await
        };
        let mut slowest = slowest_admission(&sandbox, load).await?;
        for is_probed in [false, true] {
            let before = cpu_ms(&sandbox.berth().process)?;
            let hand_on = async {
                for _ in 0..HANDOFFS / 2 {
                    finish(&api, &bound.next_bound().await?.1).await?;
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                Ok(())
            };
            if is_probed {
                slowest = slowest.max(slowest_admission(&sandbox, hand_on).await?);
            } else {
                hand_on.await?;
                cpu = (cpu_ms(&sandbox.berth().process)? - before) / (HANDOFFS / 2) as f64;
            }
        }
        results.record(&work, "Berth's CPU ms for a hand-off", BERTH, cpu);
        results.record(&work, SLOWEST, BERTH, slowest);
    }
    Ok(())
}

/// Calls the webhook every 10 ms until `meanwhile` is done.
async fn slowest_admission(sandbox: &Sandbox, meanwhile: impl Future<Output = Result<()>>) -> Result<f64> {
    let (api, mut quiet) = (sandbox.plane().objects().await?, pool(json!({"capacity": 1})));
    quiet["metadata"]["name"] = "quiet".into();
    if api.reread(&quiet).await?.is_none() {
        api.create(&quiet).await?;
    }
    let review =
        json!({"request": {"uid": "u", "namespace": "default", "object": pod("probe", json!({"berth.dev/quiet": 1}))}});
    let (caller, body) = (Caller::new(&sandbox.plane().cert_dir())?, Bytes::from(review.to_string()));
    let (url, mut slowest) = (format!("{}/mutate/pods", sandbox.berth().webhook_url()), 0.0_f64);
    let reply: Value = serde_json::from_slice(&caller.post(&url, body.clone()).await?)?;
    ensure!(reply["response"]["patch"].is_string(), "the webhook answered {reply}");
    let probe = async {
        loop {
            let started = Instant::now();
            caller.post(&url, body.clone()).await?;
            slowest = slowest.max(started.elapsed().as_secs_f64() * 1e3);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let outcome: Result<()> = tokio::select! { outcome = meanwhile => outcome, failure = probe => failure };
    outcome.map(|()| slowest)
}
