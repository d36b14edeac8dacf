//! Evicting every pod of a tainted DRA pool, beside kube-controller-manager.

use std::time::Instant;

use anyhow::Result;
use berth::sandbox::{ControlPlane, Objects, Options, Process, Sandbox};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::harness::{BoundPods, bare_options, peak_mib, plain_plane, pod};
use crate::peers::{DRA, DRIVER, dra_claim, with_dra_claim};
use crate::results::{BERTH, Results};

const GATE: &str = "--feature-gates=DRADeviceTaints=true";

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    let pods = 1_000 / shrink;
    let api_server_flags = vec![GATE.to_owned(), "--runtime-config=resource.k8s.io/v1alpha3=true".into()];
    {
        let serve_flags = vec!["--evict-dra".into(), "--eviction-rate=0".into()];
        let sandbox = Sandbox::start(Options {
            api_server_flags: api_server_flags.clone(),
            serve_flags,
            ..bare_options(0).await?
        })
        .await?;
        race(pods, BERTH, sandbox.plane(), &sandbox.berth().process, results).await?;
    }
    let plane = plain_plane(0, &api_server_flags).await?;
    let kubeconfig = format!("--kubeconfig={}", plane.kubeconfig().display());
    let flags = [
        &kubeconfig,
        GATE,
        "--controllers=device-taint-eviction-controller",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=5000",
        "--kube-api-burst=5000",
    ];
    let program = bare_options(0).await?.binaries.path("kube-controller-manager");
    let manager = Process::start(&program, flags, &[], plane.unused_file("kube-controller-manager", "log"))?;
    race(pods, "kube-controller-manager", &plane, &manager, results).await
}

async fn race(
    pods: usize,
    who: &'static str,
    plane: &ControlPlane,
    evictor: &Process,
    results: &mut Results,
) -> Result<()> {
    let api = plane.objects().await?;
    stream::iter(0..pods).map(|index| holder(&api, "many", index)).buffer_unordered(8).try_collect::<()>().await?;
    let mut changes = BoundPods::watch(plane).await?;
    let evicted = |event: &Value| event["object"]["metadata"]["deletionTimestamp"].is_string();
    // Once this last pod has gone, the evictor has seen all the others.
    holder(&api, "witness", pods).await?;
    api.create(&rule("witness")).await?;
    let mut gone = std::collections::HashSet::from([changes.next(evicted).await?.1]);

    let tainted = Instant::now();
    api.create(&rule("many")).await?;
    while gone.len() <= pods {
        gone.insert(changes.next(evicted).await?.1);
    }
    let work = format!("Evict {pods} pods");
    results.record(&work, "seconds", who, tainted.elapsed().as_secs_f64());
    results.record(&work, "peak MiB", who, peak_mib(evictor)?);
    Ok(())
}

/// A bound pod with a device of its own.
async fn holder(api: &Objects, pool: &str, index: usize) -> Result<()> {
    let name = format!("pod-{index}");
    if index.is_multiple_of(50) {
        let devices: Vec<Value> = (index..index + 50).map(|index| json!({"name": format!("pod-{index}")})).collect();
        let spec = json!({"driver": DRIVER, "allNodes": true, "pool": {"name": pool, "generation": 1, "resourceSliceCount": 1}, "devices": devices});
        api.create(&json!({"apiVersion": DRA, "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec}))
            .await?;
    }
    let mut holder = with_dra_claim(pod(&name, json!({})));
    holder["spec"]["nodeName"] = "node-1".into();
    let (holder, claim) = (api.create(&holder).await?, api.create(&dra_claim(&name)).await?);
    let status = json!({
        "allocation": {"devices": {"results": [{"request": "unit", "driver": DRIVER, "pool": pool, "device": name}]}},
        "reservedFor": [{"resource": "pods", "name": name, "uid": holder["metadata"]["uid"]}],
    });
    api.patch_status(&claim, status).await.map(drop)
}

fn rule(pool: &str) -> Value {
    let spec = json!({"deviceSelector": {"driver": DRIVER, "pool": pool}, "taint": {"key": "example.com/broken", "effect": "NoExecute"}});
    json!({"apiVersion": "resource.k8s.io/v1alpha3", "kind": "DeviceTaintRule", "metadata": {"name": pool}, "spec": spec})
}
