//! A real [`Allocator`], and the unreliable link between it and the API server in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc};
use tokio::time::sleep;

use super::api::{Api, Call, Write};
use crate::allocator::Allocator;
use crate::cluster::client::ApiClient;
use crate::cluster::lease::Elector;
use crate::dispatch::State;
use crate::runtime::Context;
use crate::server::body::json_reply;

/// So short that a few pods fill it.
const FRONT_LENGTH: usize = 1;

/// Takes one of the protocol's safeguards away, on the wire.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    UnconditionalBinding,
    /// The same, for the patch that gives a pod its units before scheduling.
    UnconditionalAssignment,
    UnconditionalHoldWrite,
    UnconditionalClaimWrite,
    /// The write that should move a pod's version changes nothing.
    IdleFence,
    /// The reply to a new Hold has an old version, so that its writer does not wait for the watch.
    HastyAudit,
}

pub type Refusal = fn(&Call) -> Option<StatusCode>;

/// What all links share.
#[derive(Default)]
pub struct Network {
    pub api: Mutex<Api>,
    pub stormy: AtomicBool,
    pub sabotage: Option<Sabotage>,
    /// Requests that always get this status.
    pub refusal: Mutex<Option<Refusal>>,
}

#[derive(Clone)]
pub struct Replica {
    pub allocator: Arc<Allocator>,
    link: Arc<Link>,
    died: Arc<Mutex<mpsc::UnboundedReceiver<&'static str>>>,
}

struct Link {
    network: Arc<Network>,
    cut: AtomicBool,
    mended: Notify,
}

impl Replica {
    /// Replicas elect a leader among those with the same `namespace`.
    pub fn start(network: &Arc<Network>, namespace: &str, identity: usize) -> Self {
        let replica = Self::follower(network, FRONT_LENGTH);
        let (candidate, context) = (replica.allocator.clone(), &replica.allocator.context);
        let (client, leadership) = (context.client.clone(), context.leadership.clone());
        let elector = Elector { client, namespace: namespace.into(), identity: identity.to_string(), leadership };
        context.tasks.spawn("lease", async move { candidate.campaign(&elector).await });
        replica
    }

    /// One that stands for no Lease.
    pub fn follower(network: &Arc<Network>, front_length: usize) -> Self {
        let link = Link::new(network);
        let (context, died) = Context::new(link.client());
        let mut state = State::new(Some(Default::default()));
        state.dispatch.front_length = front_length;
        Self { allocator: Allocator::start(&context, state), link, died: Arc::new(died.into()) }
    }

    /// While cut off, it sends and hears nothing: a pause, or a crash if it is for good. Requests
    /// that have left still land.
    pub fn cut_off(&self, cut: bool) {
        self.link.cut.store(cut, Ordering::Relaxed);
        self.link.mended.notify_waiters();
    }

    pub fn dead_task(&self) -> Option<&'static str> {
        self.died.lock().try_recv().ok()
    }
}

impl Network {
    pub fn client(self: &Arc<Self>) -> ApiClient {
        Link::new(self).client()
    }
}

impl Link {
    fn new(network: &Arc<Network>) -> Arc<Self> {
        Arc::new(Self { network: network.clone(), cut: false.into(), mended: Notify::new() })
    }

    fn client(self: &Arc<Self>) -> ApiClient {
        let link = self.clone();
        let service = Router::new().fallback(move |head, body: Bytes| link.carry(Call::parse(&head, &body)));
        ApiClient::new(kube::Client::new(service, "default"))
    }

    fn chance(&self, one_in: u32) -> bool {
        self.network.stormy.load(Ordering::Relaxed) && fastrand::u32(..one_in) == 0
    }

    /// The longest outlasts both a request's deadline and the grace for an abandoned bind.
    async fn lag(&self) {
        let longest = [(40, 12_000), (6, 800)].into_iter().find(|(one_in, _)| self.chance(*one_in));
        sleep(Duration::from_millis(fastrand::u64(1..longest.map_or(20, |(_, millis)| millis)))).await;
    }

    async fn connected(&self) {
        while self.cut.load(Ordering::Relaxed) {
            self.mended.notified().await;
        }
    }

    async fn carry(self: Arc<Self>, mut call: Call) -> Response {
        self.connected().await;
        if self.chance(30) {
            return StatusCode::TOO_MANY_REQUESTS.into_response();
        } else if call.query.contains_key("watch") {
            return self.watch(call);
        }
        if let Some(status) = self.network.refusal.lock().and_then(|refusal| refusal(&call)) {
            return status.into_response();
        }
        self.network.sabotage.inspect(|sabotage| sabotage.spoil(&mut call));
        let is_hasty = self.network.sabotage == Some(Sabotage::HastyAudit)
            && (&call.method, call.key.plural.as_str()) == (&Method::POST, "holds");
        let link = self.clone();
        let landing = tokio::spawn(async move {
            link.lag().await;
            link.network.api.lock().handle(call)
        });
        if self.chance(30) {
            return Body::from_stream(futures::stream::iter([Err::<Bytes, _>("connection reset")])).into_response();
        }
        let outcome = landing.await.unwrap();
        self.lag().await;
        self.connected().await;
        match outcome {
            Ok(mut object) if is_hasty => {
                object["metadata"]["resourceVersion"] = "1".into();
                json_reply(StatusCode::OK, &object)
            }
            Ok(object) => json_reply(StatusCode::OK, &object),
            Err(code) => StatusCode::from_u16(code).unwrap().into_response(),
        }
    }

    fn watch(self: Arc<Self>, call: Call) -> Response {
        let (sender, mut events) = mpsc::unbounded_channel();
        let mut seen: usize = call.query["resourceVersion"].parse().unwrap();
        let written = self.network.api.lock().written.clone();
        let deliver = async move {
            while !sender.is_closed() {
                let next = {
                    let log = &self.network.api.lock().log;
                    let is_news =
                        |(plural, write): &(String, Write)| *plural == call.key.plural && write.concerns(&call);
                    seen += log[seen..].iter().take_while(|entry| !is_news(entry)).count();
                    log.get(seen).map(|(_, write)| write.event(&call))
                };
                let Some(event) = next else {
                    written.notified().await;
                    continue;
                };
                if self.chance(4) {
                    self.lag().await;
                }
                self.connected().await;
                let expired =
                    self.chance(100).then(|| format!("{}\n", json!({"type": "ERROR", "object": {"code": 410}})));
                sender.send(anyhow::Ok(expired.map_or(event, Bytes::from))).ok()?;
                seen += 1;
            }
            Some(())
        };
        tokio::spawn(tokio::time::timeout(Duration::from_secs(60), deliver));
        Body::from_stream(futures::stream::poll_fn(move |waker| events.poll_recv(waker))).into_response()
    }
}

impl Sabotage {
    /// A pool whose count rests on this safeguard.
    pub fn shows_in(self) -> &'static str {
        match self {
            Self::UnconditionalBinding | Self::UnconditionalAssignment | Self::IdleFence => "seats",
            Self::UnconditionalHoldWrite => "hosts",
            Self::UnconditionalClaimWrite => "claim-own",
            Self::HastyAudit => "tokens",
        }
    }

    pub fn is_nodeless(self) -> bool {
        self == Self::UnconditionalAssignment
    }

    fn spoil(self, call: &mut Call) {
        let is = |method, plural| call.method == method && call.key.plural == plural;
        let unconditional = match self {
            Self::UnconditionalBinding => is(Method::POST, "pods"),
            Self::UnconditionalAssignment => is(Method::PATCH, "pods") && call.subresource.is_empty(),
            Self::UnconditionalHoldWrite => is(Method::PATCH, "holds"),
            Self::UnconditionalClaimWrite => is(Method::PATCH, "claims"),
            Self::IdleFence if is(Method::PATCH, "pods") => return call.body["metadata"]["annotations"] = json!({}),
            Self::IdleFence | Self::HastyAudit => false,
        };
        match &mut call.body {
            Value::Array(steps) if unconditional => steps.retain(|step| step["path"] != "/metadata/resourceVersion"),
            body if unconditional => drop(body["metadata"].as_object_mut().unwrap().remove("resourceVersion")),
            _ => {}
        }
    }
}
