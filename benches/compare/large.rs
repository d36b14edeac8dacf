//! Latency and memory with the state of the largest cluster that Kubernetes supports.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Result, ensure};
use berth::sandbox::{Process, free_port, wait_for};
use bytes::Bytes;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{BERTH_PROGRAM, Caller, cpu_ms, peak_mib};
use crate::results::{BERTH, Results, quantile};
use crate::synthetic::{Cluster, node_name};

const CALLS: usize = 2_000;

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    let (nodes, pods, holds) = (5_000 / shrink, 150_000 / shrink, 50_000 / shrink);
    let waiting = 20_000 / shrink;
    let work = format!("{nodes} nodes, {pods} pods, {waiting} waiting, {holds} Holds");
    let cluster = Arc::new(Cluster {
        nodes,
        pods,
        holds,
        waiting,
        expire: Default::default(),
        large_watches: Default::default(),
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let server = format!("http://{}", listener.local_addr()?);
    let _server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, cluster.clone().routes()).into_future()));

    let dir = tempfile::tempdir()?;
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    std::fs::write(dir.path().join("kubeconfig"), kubeconfig.to_string())?;
    ensure!(
        std::process::Command::new(BERTH_PROGRAM).args(["certs", "--dir"]).arg(dir.path()).output()?.status.success()
    );
    let (webhook, extender, probe) = (free_port()?, free_port()?, free_port()?);
    let flags = [
        "serve".to_owned(),
        format!("--kubeconfig={}/kubeconfig", dir.path().display()),
        format!("--cert-dir={}", dir.path().display()),
        format!("--webhook-addr=127.0.0.1:{webhook}"),
        format!("--extender-addr=127.0.0.1:{extender}"),
        format!("--probe-addr=127.0.0.1:{probe}"),
    ];
    let (started, caller) = (Instant::now(), Caller::new(dir.path())?);
    let berth = Process::start(BERTH_PROGRAM.as_ref(), flags, &[], dir.path().join("log"))?;
    wait_for("Berth to be ready", || async {
        berth.ensure_running()?;
        Ok(caller.is_ok(&format!("http://127.0.0.1:{probe}/readyz")).await?.then_some(()))
    })
    .await?;
    results.record(&work, "seconds to be ready", BERTH, started.elapsed().as_secs_f64());
    results.record(&work, "cpu seconds to be ready", BERTH, cpu_ms(&berth)? / 1e3);

    let mut pod = cluster.pod(0);
    (pod["metadata"], pod["spec"]["nodeName"]) =
        (json!({"namespace": "team-0", "name": "new", "uid": "new"}), "".into());
    let mut request = json!({"Pod": pod, "NodeNames": (0..nodes).map(node_name).collect::<Vec<_>>()});
    let url = format!("https://127.0.0.1:{extender}/filter");
    for (section, field, value, median, p99) in [
        ("metadata", "ownerReferences", json!([{"kind": "Job"}]), "filter median ms", "filter p99 ms"),
        (
            "metadata",
            "ownerReferences",
            json!([{"kind": "ReplicaSet"}]),
            "filter median ms, a ReplicaSet's pod",
            "filter p99 ms, a ReplicaSet's pod",
        ),
        (
            "spec",
            "topologySpreadConstraints",
            json!([{}]),
            "filter median ms, the whole list",
            "filter p99 ms, the whole list",
        ),
    ] {
        request["Pod"][section][field] = value;
        let times = time(&caller, &url, &request, |reply| reply["NodeNames"][0].is_string()).await?;
        results.record(&work, median, BERTH, quantile(&times, 0.5));
        results.record(&work, p99, BERTH, quantile(&times, 0.99));
    }
    let request = json!({"request": {"uid": "u", "namespace": "team-0", "object": pod}});
    let times = time(&caller, &format!("https://127.0.0.1:{webhook}/mutate/pods"), &request, |reply| {
        reply["response"]["patch"].is_string()
    })
    .await?;
    results.record(&work, "admission p99 ms", BERTH, quantile(&times, 0.99));

    let watches = cluster.large_watches.load(Ordering::SeqCst);
    cluster.expire.notify_waiters();
    wait_for("the relist", || async {
        Ok((cluster.large_watches.load(Ordering::SeqCst) >= watches + 3).then_some(()))
    })
    .await?;
    results.record(&work, "peak MiB, with a relist", BERTH, peak_mib(&berth)?);
    Ok(())
}

/// Milliseconds for each call, as the caller sees them.
async fn time(caller: &Caller, url: &str, request: &Value, is_right: fn(&Value) -> bool) -> Result<Vec<f64>> {
    let body = Bytes::from(request.to_string());
    let reply: Value = serde_json::from_slice(&caller.post(url, body.clone()).await?)?;
    ensure!(is_right(&reply), "{url} answered {reply}");
    let mut times = Vec::new();
    for _ in 0..CALLS {
        let started = Instant::now();
        caller.post(url, body.clone()).await?;
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    Ok(times)
}
