//! The connections to one API server.
//!
//! Each request has an HTTP/1 connection to itself, so none waits behind another. Watches share one
//! HTTP/2 connection where the server offers it, because only pings tell a quiet watch from a dead one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http::Request;
use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder};

use crate::proxy::{Dialer, Proxies};

/// A watch's connection is pinged after this much silence, and has as long again to answer.
const PING: Duration = Duration::from_secs(10);

type Connector = HttpsConnector<Dialer>;

/// Marks a request whose reply goes on for long.
#[derive(Clone, Copy)]
pub(super) struct Streaming;

pub(super) struct Transport {
    requests: Lane,
    streams: Lane,
}

struct Lane {
    connector: Connector,
    /// With the time when it was made.
    pool: Mutex<(Client<Connector, Body>, Instant)>,
}

impl Transport {
    /// The client adds the server's address and the credentials.
    pub fn open(config: &kube::Config, proxies: Proxies) -> Result<(kube::Client, Arc<Self>)> {
        let tls = config.rustls_client_config()?;
        let dialer = Dialer::new(proxies, &tls);
        let name: Arc<dyn ResolveServerName + Send + Sync> = match config.tls_server_name.clone() {
            Some(name) => {
                Arc::new(FixedServerNameResolver::new(name.try_into().context("tls-server-name is no host name")?))
            }
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        let lane = |protocols: &[&str]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
            let connector = HttpsConnector::new(dialer.clone(), tls, false, name.clone());
            Lane { pool: Mutex::new(new_pool(&connector)), connector }
        };
        let transport = Arc::new(Self { requests: lane(&[]), streams: lane(&["h2", "http/1.1"]) });
        let used = transport.clone();
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .map_err(BoxError::from)
            .service_fn(move |request: Request<Body>| {
                let lane =
                    if request.extensions().get::<Streaming>().is_some() { &used.streams } else { &used.requests };
                lane.pool.lock().0.request(request)
            });
        Ok((kube::Client::new(service, config.default_namespace.clone()), transport))
    }

    /// A request made at `sent` got no answer. The idle connections of that time went the same way,
    /// and trying them would cost a deadline each, so later requests get new ones.
    pub fn distrust(&self, sent: Instant) {
        for lane in [&self.requests, &self.streams] {
            let mut pool = lane.pool.lock();
            if pool.1 <= sent {
                *pool = new_pool(&lane.connector);
            }
        }
    }
}

fn new_pool(connector: &Connector) -> (Client<Connector, Body>, Instant) {
    let client = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(PING)
        .http2_keep_alive_timeout(PING)
        .build(connector.clone());
    (client, Instant::now())
}
