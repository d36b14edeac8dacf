//! Calls Berth's HTTPS listeners directly, as the API server and kube-scheduler do.

use std::path::Path;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;

#[derive(Clone)]
pub struct Caller {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    base: String,
}

impl Caller {
    pub fn new(base: String, cert_dir: &Path, with_certificate: bool) -> Self {
        let tls = berth::sandbox::client_tls(cert_dir, with_certificate).unwrap();
        let connector =
            HttpsConnectorBuilder::new().with_tls_config((*tls).clone()).https_only().enable_http1().build();
        Self { client: Client::builder(TokioExecutor::new()).build(connector), base }
    }

    /// The status, and the body as JSON (null if it is none).
    pub async fn send(&self, route: &str, body: impl Into<Bytes>) -> anyhow::Result<(u16, Value)> {
        let request = http::Request::post(format!("{}{route}", self.base)).header("content-type", "application/json");
        let reply = self.client.request(request.body(Full::new(body.into()))?);
        let (head, body) = tokio::time::timeout(std::time::Duration::from_secs(60), reply).await??.into_parts();
        Ok((head.status.as_u16(), serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default()))
    }

    /// A call that must be answered with 200.
    pub async fn post(&self, route: &str, body: &Value) -> Value {
        let (status, reply) = self.send(route, body.to_string()).await.unwrap();
        assert_eq!(status, 200, "{reply}");
        reply
    }
}
