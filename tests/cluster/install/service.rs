//! Stands in for kube-proxy: a loopback port that spreads connections over endpoints.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::*;

pub struct Service {
    pub port: u16,
    endpoints: Arc<Mutex<Vec<u16>>>,
    _forwarder: AbortOnDropHandle<()>,
}

impl Service {
    pub async fn start() -> Self {
        let port = free_port().unwrap();
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let endpoints = Arc::<Mutex<Vec<u16>>>::default();
        let known = endpoints.clone();
        let forwarder = tokio::spawn(async move {
            for turn in 0.. {
                let (mut caller, _) = listener.accept().await.unwrap();
                let Some(endpoint) = known.lock().iter().copied().cycle().nth(turn) else { continue };
                tokio::spawn(async move {
                    let mut endpoint = TcpStream::connect(("127.0.0.1", endpoint)).await?;
                    tokio::io::copy_bidirectional(&mut caller, &mut endpoint).await
                });
            }
        });
        Self { port, endpoints, _forwarder: AbortOnDropHandle::new(forwarder) }
    }

    /// As with kube-proxy, connections that are open stay where they are.
    pub fn route_to(&self, replicas: &[&Replica]) {
        *self.endpoints.lock() = replicas.iter().map(|replica| replica.webhook_port).collect();
    }

    /// Berth's Service, turned towards loopback. The API server still checks the Service's name
    /// against the certificate.
    pub fn external_name(namespace: &str) -> Value {
        let (metadata, spec) = (
            json!({"namespace": namespace, "name": "berth"}),
            json!({"type": "ExternalName", "externalName": "127.0.0.1"}),
        );
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    }
}
