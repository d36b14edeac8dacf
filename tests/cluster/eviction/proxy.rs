//! A proxy for what the real API server will not do. It loses the reply to every deletion, and it serves a
//! custom resource as the DeviceTaintRules of Kubernetes 1.36, which have a status and the effect `None`.

use std::path::PathBuf;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio_util::task::AbortOnDropHandle;

use super::*;

const REAL: &str = "resource.k8s.io/v1beta2";
pub const STAND_IN: &str = "stand-in.example.com/v1beta2";

pub fn newer_rules() -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": "v1beta2", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "devicetaintrules.stand-in.example.com"},
        "spec": {
            "group": "stand-in.example.com",
            "scope": "Cluster",
            "names": {"kind": "DeviceTaintRule", "plural": "devicetaintrules"},
            "versions": [version],
        },
    })
}

/// The proxy, and a kubeconfig that leads through it.
pub async fn start(lab: &Lab) -> (AbortOnDropHandle<std::io::Result<()>>, PathBuf) {
    let plane = lab.sandbox.plane();
    let tls = berth::sandbox::client_tls(&plane.api_cert_dir(), false).unwrap();
    let connector = HttpsConnectorBuilder::new().with_tls_config((*tls).clone()).https_only().enable_http1().build();
    let (client, api_port) = (Client::builder(TokioExecutor::new()).build::<_, Body>(connector), plane.api_port);
    let forward = move |request: Request| async move {
        let (mut head, body) = request.into_parts();
        let body = String::from_utf8_lossy(&to_bytes(body, 1 << 20).await.unwrap()).replace(REAL, STAND_IN);
        head.uri = format!("https://127.0.0.1:{api_port}{}", head.uri).replace(REAL, STAND_IN).parse().unwrap();
        head.headers.remove("content-length");
        let keeps_reply = head.method != Method::DELETE;
        let reply = client.request(Request::from_parts(head, body.into())).await;
        reply.ok().filter(|_| keeps_reply).ok_or(StatusCode::BAD_GATEWAY)
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let kubeconfig = plane.write_kubeconfig("through-proxy", port, plane.admin_token()).unwrap();
    std::fs::write(&kubeconfig, std::fs::read_to_string(&kubeconfig).unwrap().replace("https:", "http:")).unwrap();
    let proxy = axum::serve(listener, axum::Router::new().fallback(forward)).into_future();
    (AbortOnDropHandle::new(tokio::spawn(proxy)), kubeconfig)
}
