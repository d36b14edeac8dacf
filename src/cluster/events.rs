//! Kubernetes Events, written in the background so that no decision waits for one.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::warn;

use super::client::ApiClient;
use crate::api::meta::ObjectRef;
use crate::api::path::{EVENTS, Kind};
use crate::terminal::harmless;

const BACKLOG: usize = 10_000;
const MAX_MESSAGE_CHARS: usize = 1_000;
/// Routine Events: this many at once, then one for each interval.
const ROUTINE_BURST: u32 = 50;
const ROUTINE_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Recorder {
    sender: mpsc::Sender<Event>,
    /// When the routine Events sent so far will have been paid for.
    routine_debt: Arc<Mutex<Instant>>,
}

pub struct Event {
    kind: Kind,
    object: ObjectRef,
    severity: &'static str,
    reason: &'static str,
    message: String,
    at: Timestamp,
}

impl Recorder {
    /// The recorder, and the task that writes what it is given.
    pub fn start(client: ApiClient) -> (Self, impl Future<Output = ()>) {
        let (sender, mut receiver) = mpsc::channel(BACKLOG);
        let writer = async move {
            while let Some(event) = receiver.recv().await {
                write(&client, event).await;
            }
        };
        (Self { sender, routine_debt: Arc::new(Mutex::new(Instant::now())) }, writer)
    }

    pub fn normal(&self, kind: Kind, object: &ObjectRef, reason: &'static str, message: impl Into<String>) {
        self.send(kind, object, "Normal", reason, message.into());
    }

    pub fn warning(&self, kind: Kind, object: &ObjectRef, reason: &'static str, message: impl Into<String>) {
        self.send(kind, object, "Warning", reason, message.into());
    }

    /// An Event that every pod gets. In a flood these are skipped, to leave the API server to the binds.
    pub fn routine(&self, kind: Kind, object: &ObjectRef, reason: &'static str, message: impl Into<String>) {
        let now = Instant::now();
        let mut debt = self.routine_debt.lock();
        if *debt < now + ROUTINE_INTERVAL * ROUTINE_BURST {
            *debt = (*debt).max(now) + ROUTINE_INTERVAL;
            self.normal(kind, object, reason, message);
        }
    }

    fn send(&self, kind: Kind, object: &ObjectRef, severity: &'static str, reason: &'static str, message: String) {
        let event = Event { kind, object: object.clone(), severity, reason, message, at: crate::clock::now() };
        if self.sender.try_send(event).is_err() {
            warn!(%object, reason, "dropped an Event: the API server is not keeping up");
        }
    }
}

async fn write(client: &ApiClient, event: Event) {
    let Event { kind, object, severity, reason, message, at } = event;
    let namespace = if object.namespace.is_empty() { "default" } else { &object.namespace };
    let stem: String = object.name.chars().take(200).collect();
    let body = json!({
        "metadata": {"name": format!("{}.{:x}", stem.trim_end_matches(['.', '-']), at.as_nanosecond())},
        "involvedObject": {
            "apiVersion": kind.api_version,
            "kind": kind.kind,
            "namespace": object.namespace,
            "name": object.name,
            "uid": object.uid,
        },
        "type": severity,
        "reason": reason,
        "message": harmless(&message).chars().take(MAX_MESSAGE_CHARS).collect::<String>(),
        "source": {"component": "berth"},
        "count": 1,
        "firstTimestamp": Time(at),
        "lastTimestamp": Time(at),
    });
    if let Err(error) = client.create::<IgnoredAny>(EVENTS.all(namespace), &body).await {
        warn!(%object, reason, "cannot write an Event: {error}");
    }
}
