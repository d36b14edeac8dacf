//! Accepts connections, within limits, until the process drains.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context as _, Result};
use axum::Router;
use axum::body::{Body, HttpBody};
use axum::response::Response;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::memory::Budget;
use super::tls::Tls;
use crate::runtime::context::Tasks;

const MAX_CONNECTIONS: usize = 1_024;
const MAX_STREAMS: u32 = 250;
/// For the replies that callers have not read yet, on any route.
const MAX_UNREAD: usize = 32 << 20;
/// A reply counts as at least its stream's state. The routes whose replies can be larger have limits of their own.
const REPLY_COST: RangeInclusive<usize> = 4 << 10..=2 << 20;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// For the TLS handshake, and then for the first request's headers.
const GREETING_DEADLINE: Duration = Duration::from_secs(10);
/// Longer than the 90 s for which Go clients reuse an idle connection, so that they close first.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
const CLOSE_DEADLINE: Duration = Duration::from_secs(15);

pub struct Listener {
    name: &'static str,
    socket: TcpListener,
}

#[derive(Clone)]
struct Routes {
    router: Router,
    unread: Arc<Budget>,
}

impl Listener {
    /// `name` is that of the flag, `--<name>-addr`.
    pub async fn bind(name: &'static str, address: SocketAddr) -> Result<Self> {
        // As in Go programs, 0.0.0.0 takes IPv6 too: some clusters give pods no other address.
        let both =
            (address.ip() == Ipv4Addr::UNSPECIFIED).then(|| SocketAddr::from((Ipv6Addr::UNSPECIFIED, address.port())));
        let choices: Vec<SocketAddr> = both.filter(|_| ipv6_takes_ipv4()).into_iter().chain([address]).collect();
        let socket = TcpListener::bind(&choices[..])
            .await
            .with_context(|| format!("cannot listen on {address}; free it or change --{name}-addr"))?;
        info!(listener = name, address = %socket.local_addr()?, "listening");
        Ok(Self { name, socket })
    }

    pub fn on(name: &'static str, socket: TcpListener) -> Self {
        Self { name, socket }
    }

    pub fn port(&self) -> Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    /// Serves HTTP/1.1 and HTTP/2 in the background. On a drain, requests in progress finish.
    pub fn serve(self, tasks: &Tasks, tls: Option<Tls>, routes: Router) {
        let name = self.name;
        let accept = self.accept(tasks.clone(), tls, routes, MAX_CONNECTIONS);
        let draining = tasks.draining.clone();
        tasks.spawn(name, async move {
            draining.run_until_cancelled(accept).await;
            std::future::pending().await
        });
    }

    async fn accept(self, tasks: Tasks, tls: Option<Tls>, routes: Router, most: usize) {
        let places = Arc::new(Semaphore::new(most));
        let routes = Routes { router: routes, unread: Budget::new(MAX_UNREAD) };
        loop {
            let stream = match self.socket.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    warn!(listener = self.name, "cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let Ok(place) = places.clone().try_acquire_owned() else {
                debug!(listener = self.name, "refused a connection: {most} are open");
                continue;
            };
            let connection = greet(self.name, stream, tls.clone(), routes.clone(), tasks.draining.clone());
            tasks.in_flight.spawn(async move {
                connection.await;
                drop(place);
            });
        }
    }
}

fn ipv6_takes_ipv4() -> bool {
    std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|setting| setting.starts_with(b"0"))
}

async fn greet(
    listener: &'static str,
    stream: TcpStream,
    tls: Option<Tls>,
    routes: Routes,
    draining: CancellationToken,
) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return converse(stream, routes, draining).await };
    match draining.run_until_cancelled(timeout(GREETING_DEADLINE, tls.acceptor().accept(stream))).await {
        Some(Ok(Ok(stream))) => converse(stream, routes, draining).await,
        // Port probes hang up without a word; anything else is a certificate that needs fixing.
        Some(Ok(Err(error))) if error.kind() == std::io::ErrorKind::InvalidData => {
            warn!(listener, "a TLS handshake failed: {error}");
        }
        _ => debug!(listener, "a connection closed before its handshake"),
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Routes { router, unread }: Routes,
    draining: CancellationToken,
) {
    let requests = Arc::new(AtomicU64::new(0));
    let (counted, routes) = (requests.clone(), TowerToHyperService::new(router));
    let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
        counted.fetch_add(1, Ordering::Relaxed);
        let (reply, unread) = (routes.call(request), unread.clone());
        async move { count_until_read(reply.await?, &unread).await }
    });
    let idle = async {
        let (mut seen, mut patience) = (0, GREETING_DEADLINE);
        loop {
            tokio::time::sleep(patience).await;
            let count = requests.load(Ordering::Relaxed);
            if count == seen {
                return;
            }
            (seen, patience) = (count, IDLE_LIMIT);
        }
    };
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEADER_BYTES);
    builder.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = connection.as_mut() => return,
        () = draining.cancelled() => {}
        () = idle => {}
    }
    if requests.load(Ordering::Relaxed) > 0 {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(CLOSE_DEADLINE, connection).await;
    }
}

/// An error resets the stream or closes the connection, which keeps nothing in memory.
async fn count_until_read(reply: Response, unread: &Arc<Budget>) -> Result<Response> {
    if reply.body().size_hint().exact().is_none_or(|size| size == 0) {
        return Ok(reply);
    }
    let (head, body) = reply.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await?;
    let share = unread.share();
    share.take(bytes.len().clamp(*REPLY_COST.start(), *REPLY_COST.end()))?;
    Ok(Response::from_parts(head, Body::from(share.lasting_as_long_as(bytes))))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::time::Instant;

    use super::*;

    const REQUEST: &str = "GET / HTTP/1.1\r\nhost: berth\r\n\r\n";

    /// Sends `text` and then nothing. Returns the replies, and the seconds until the server hung up.
    async fn fall_silent_after(text: &str) -> (String, u64) {
        let ((mut client, server), started) = (duplex(1 << 20), Instant::now());
        client.write_all(text.as_bytes()).await.unwrap();
        converse(server, Routes { router: Router::new(), unread: Budget::new(MAX_UNREAD) }, CancellationToken::new())
            .await;
        let mut replies = String::new();
        client.read_to_string(&mut replies).await.unwrap();
        (replies, started.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn slow_clients_and_huge_headers_are_cut_off() {
        assert_eq!(fall_silent_after("").await, (String::new(), 10));
        assert_eq!(fall_silent_after("GET / HTTP/1.1\r\nhost:").await, (String::new(), 10));
        let (replies, seconds) = fall_silent_after(&format!("{REQUEST}GET / HT")).await;
        assert!(replies.starts_with("HTTP/1.1 404") && (130..=145).contains(&seconds), "{seconds} {replies}");
        let (replies, seconds) = fall_silent_after(&format!("GET / HTTP/1.1\r\na: {}", "b".repeat(200_000))).await;
        assert!(replies.starts_with("HTTP/1.1 431") && seconds == 0, "{seconds} {replies}");
    }

    #[tokio::test]
    async fn replies_that_nobody_reads_are_limited() {
        let router = Router::new().fallback(async || "x".repeat(1 << 20));
        let routes = Routes { router, unread: Budget::new(2 << 20) };
        let answered = async || {
            let (mut client, server) = duplex(1 << 10);
            tokio::spawn(converse(server, routes.clone(), CancellationToken::new()));
            client.write_all(REQUEST.as_bytes()).await.unwrap();
            client.read_u8().await.ok().map(|_| client)
        };
        let stalled = answered().await.unwrap();
        assert!(answered().await.is_none());
        drop(stalled);
        crate::sandbox::wait_for("room", || async { Ok(answered().await) }).await.unwrap();
    }

    #[tokio::test]
    async fn every_address_means_ipv6_too_where_there_is_any() {
        let listener = Listener::bind("test", (Ipv4Addr::UNSPECIFIED, 0).into()).await.unwrap();
        let port = listener.port().unwrap();
        TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        let has_ipv6 = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).await.is_ok();
        assert_eq!(TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.is_ok(), has_ipv6);
    }

    #[tokio::test]
    async fn connections_past_the_limit_are_closed_until_there_is_room() {
        let listener = Listener::bind("test", ([127, 0, 0, 1], 0).into()).await.unwrap();
        let port = listener.port().unwrap();
        let unused = kube::Client::new(Router::new(), "default");
        let (context, _) = crate::runtime::Context::new(crate::cluster::client::ApiClient::new(unused));
        tokio::spawn(listener.accept(context.tasks, None, Router::new(), 2));
        let served = async || {
            let mut stream = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
            stream.write_all(REQUEST.as_bytes()).await.ok()?;
            stream.read_u8().await.ok().map(|_| stream)
        };
        let (first, _second) = (served().await.unwrap(), served().await.unwrap());
        assert!(served().await.is_none());
        drop(first);
        crate::sandbox::wait_for("room", || async { Ok(served().await) }).await.unwrap();
    }
}
