//! What Berth is measured against.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::routing::post;
use berth::sandbox::{Objects, Sandbox};
use bytes::Bytes;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::create_all;
use crate::throughput::{SLOTS_PER_NODE, Work};

pub const DRA: &str = "resource.k8s.io/v1";
pub const DRIVER: &str = "units.example.com";
const DEVICES_PER_SLICE: usize = 128;
/// How many nodes the bare extender passes on.
const PASSED_ON: usize = 32;

pub fn dra_claim(name: &str) -> Value {
    let devices = json!({"requests": [{"name": "unit", "exactly": {"deviceClassName": "units"}}]});
    json!({"apiVersion": DRA, "kind": "ResourceClaim", "metadata": {"namespace": "default", "name": name}, "spec": {"devices": devices}})
}

/// Gives the pod a claim of its own name.
pub fn with_dra_claim(mut pod: Value) -> Value {
    pod["spec"]["resourceClaims"] = json!([{"name": "unit", "resourceClaimName": pod["metadata"]["name"]}]);
    pod
}

/// The same units as devices, with a claim made beforehand for each pod. The class has no
/// selector, which spares DRA all CEL.
pub async fn queue_dra(api: &Objects, work: &Work) -> Result<()> {
    api.create(&json!({"apiVersion": DRA, "kind": "DeviceClass", "metadata": {"name": "units"}, "spec": {}})).await?;
    let per_slice = if work.node_local { SLOTS_PER_NODE } else { DEVICES_PER_SLICE };
    let devices: Vec<Value> = (0..work.pods).map(|index| json!({"name": format!("unit-{index}")})).collect();
    let slices = devices.chunks(per_slice).zip(1..).map(|(devices, number)| {
        let node = format!("node-{number}");
        let mut spec = if work.node_local {
            json!({"nodeName": node, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}})
        } else {
            json!({"allNodes": true, "pool": {"name": "all", "generation": 1, "resourceSliceCount": work.pods.div_ceil(per_slice)}})
        };
        (spec["driver"], spec["devices"]) = (DRIVER.into(), devices.into());
        json!({"apiVersion": DRA, "kind": "ResourceSlice", "metadata": {"name": format!("slice-{number}")}, "spec": spec})
    });
    create_all(api, slices).await?;
    create_all(api, (0..work.pods).map(|index| dra_claim(&format!("pod-{index}")))).await?;
    create_all(api, work.pods(json!({})).map(with_dra_claim)).await.map(drop)
}

/// An extender that counts nothing and watches nothing. It passes on a few nodes, is not asked to
/// prioritize, and makes Berth's two writes. Returns the scheduler's configuration for it.
pub async fn bare_extender(sandbox: &Sandbox) -> Result<(Value, AbortOnDropHandle<()>)> {
    let api = sandbox.plane().objects().await?;
    let routes = Router::new().route("/filter", post(filter)).route("/bind", post(move |body| bind(api, body)));
    let dir = sandbox.plane().cert_dir();
    let mut tls =
        rustls::ServerConfig::builder_with_provider(berth::sandbox::client_tls(&dir, false)?.crypto_provider().clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_file(dir.join("tls.crt"))?],
                PrivateKeyDer::from_pem_file(dir.join("tls.key"))?,
            )?;
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;

    let mut config = sandbox.scheduler_config(sandbox.berth());
    config["extenders"][0]["urlPrefix"] = format!("https://{}", listener.local_addr()?).into();
    config["extenders"][0]["prioritizeVerb"] = "".into();
    let server = tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let _ = stream.set_nodelay(true);
            let Ok(stream) = acceptor.accept(stream).await else { continue };
            let service = TowerToHyperService::new(routes.clone());
            tokio::spawn(async move {
                auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
            });
        }
    });
    Ok((config, AbortOnDropHandle::new(server)))
}

async fn filter(body: Bytes) -> String {
    #[derive(Deserialize)]
    struct Args<'a> {
        #[serde(rename = "NodeNames", borrow)]
        names: Vec<&'a str>,
    }
    let names = serde_json::from_slice::<Args>(&body).map(|args| args.names).unwrap_or_default();
    json!({"NodeNames": fastrand::choose_multiple(names, PASSED_ON)}).to_string()
}

async fn bind(api: Objects, body: Bytes) -> String {
    let args: Value = serde_json::from_slice(&body).unwrap_or_default();
    let holder = json!({"namespace": args["PodNamespace"], "name": args["PodName"], "uid": args["PodUID"]});
    let hold = json!({
        "apiVersion": "berth.dev/v1",
        "kind": "Hold",
        "metadata": {"name": args["PodName"], "labels": {"berth.dev/pool": "units"}, "finalizers": ["berth.dev/in-use"]},
        "spec": {"pool": "units", "scope": "Node", "device": "0", "nodeName": args["Node"], "holderKind": "Pod", "holder": holder},
    });
    let metadata =
        json!({"name": args["PodName"], "uid": args["PodUID"], "annotations": {"devices.berth.dev/units": "0"}});
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"kind": "Node", "name": args["Node"]}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": holder});
    let written = async { api.create(&hold).await.and(api.post(&pod, "binding", &binding).await) };
    json!({"Error": written.await.err().map(|error| error.to_string()).unwrap_or_default()}).to_string()
}
