//! Stands in for kube-scheduler 1.34, on nodes that always have room.
//!
//! It tries one pod at a time, and binds in the background. A pod that was refused is tried again when it is edited,
//! when a bound pod goes, and every five minutes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use super::api::{Key, stamp};
use super::cluster::{InMemory, key_of};
use crate::backoff::Backoff;

const CYCLE: Duration = Duration::from_millis(2);
const LEFT_ALONE: Duration = Duration::from_secs(300);
const AFTER_AN_ERROR: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(10) };

struct Queued {
    pod: Arc<Value>,
    /// `None` while it is being tried or bound.
    due: Option<Instant>,
    /// Something has happened since its try began.
    has_news: bool,
    /// Until when it backs off, after an error.
    not_before: Instant,
    errors: u32,
}

struct Scheduler {
    cluster: Arc<InMemory>,
    queue: Mutex<BTreeMap<Key, Queued>>,
}

enum Miss {
    Unschedulable(String),
    Error(String),
}

pub async fn run(cluster: Arc<InMemory>) {
    let (written, mut seen) = (cluster.network.api.lock().written.clone(), 0);
    let scheduler = Arc::new(Scheduler { cluster, queue: Mutex::default() });
    loop {
        let news = written.notified();
        seen = scheduler.catch_up(seen);
        match scheduler.pop() {
            Ok((key, pod)) => scheduler.try_pod(key, pod).await,
            Err(next) => drop(timeout_at(next, news).await),
        }
    }
}

impl Queued {
    fn wake(&mut self) {
        self.has_news = true;
        self.due = self.due.map(|due| due.min(Instant::now()).max(self.not_before));
    }
}

impl Scheduler {
    fn catch_up(&self, seen: usize) -> usize {
        let (api, mut queue) = (self.cluster.network.api.lock(), self.queue.lock());
        for (_, write) in api.log[seen..].iter().filter(|(plural, _)| plural == "pods") {
            let (pod, key, now) = (write.object.clone(), key_of("Pod", &write.object), Instant::now());
            let is_bound = pod["spec"]["nodeName"].is_string();
            if write.is_gone || is_bound || pod["spec"]["schedulingGates"].is_array() {
                queue.remove(&key);
                if is_bound
                    && !write.is_gone
                    && ["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
                {
                    queue.values_mut().for_each(Queued::wake);
                }
            } else if let Some(queued) = queue.get_mut(&key) {
                let old = std::mem::replace(&mut queued.pod, pod.clone());
                if old["spec"] != pod["spec"] || old["metadata"]["annotations"] != pod["metadata"]["annotations"] {
                    queued.wake();
                }
            } else {
                queue.insert(key, Queued { pod, due: Some(now), has_news: false, not_before: now, errors: 0 });
            }
        }
        api.log.len()
    }

    /// The next pod to try, or else when to look again.
    fn pop(&self) -> Result<(Key, Arc<Value>), Instant> {
        let (mut queue, now) = (self.queue.lock(), Instant::now());
        let next = queue.values().filter_map(|queued| queued.due).min().unwrap_or(now + LEFT_ALONE);
        let ready = queue.iter_mut().filter(|(_, queued)| queued.due.is_some_and(|due| due <= now));
        let first = ready.min_by_key(|(_, queued)| (Reverse(queued.pod["spec"]["priority"].as_i64()), queued.due));
        let (key, queued) = first.ok_or(next)?;
        (queued.due, queued.has_news) = (None, false);
        Ok((key.clone(), queued.pod.clone()))
    }

    async fn try_pod(self: &Arc<Self>, key: Key, pod: Arc<Value>) {
        sleep(CYCLE).await;
        let (this, chosen) = (self.clone(), self.choose_node(&pod).await);
        tokio::spawn(async move {
            if let Err(miss) = async { this.bind(&key, &pod, chosen?).await }.await {
                this.put_back(&key, miss);
            }
        });
    }

    async fn choose_node(&self, pod: &Value) -> Result<Value, Miss> {
        let pin = &pod["spec"]["nodeSelector"]["kubernetes.io/hostname"];
        let mut nodes =
            Vec::from_iter(self.cluster.network.api.lock().all("nodes").map(|node| node["metadata"]["name"].clone()));
        nodes.retain(|node| pin.is_null() || pin == node);
        let mut reason = json!("node(s) didn't match Pod's node affinity/selector");
        if is_managed(pod) && !nodes.is_empty() {
            let mut reply = self.ask("/filter", format!(r#"{{"Pod":{pod},"NodeNames":{}}}"#, json!(nodes))).await?;
            let failed = ["FailedNodes", "FailedAndUnresolvableNodes"].map(|field| reply[field].take());
            reason = failed
                .iter()
                .filter_map(Value::as_object)
                .flat_map(|by_node| by_node.values())
                .next()
                .cloned()
                .unwrap_or(reason);
            nodes = serde_json::from_value(reply["NodeNames"].take()).unwrap();
        }
        let nominee = nodes.iter().find(|node| **node == pod["status"]["nominatedNodeName"]).cloned();
        let message = || format!("0 nodes are available: {}.", reason.as_str().unwrap_or_default());
        nominee.or(fastrand::choice(nodes)).ok_or_else(|| Miss::Unschedulable(message()))
    }

    async fn bind(&self, key: &Key, pod: &Value, node: Value) -> Result<(), Miss> {
        let uid = &pod["metadata"]["uid"];
        if is_managed(pod) {
            let call = json!({"PodName": key.name, "PodNamespace": key.namespace, "PodUID": uid, "Node": node});
            return self.ask("/bind", call.to_string()).await.map(drop);
        }
        let bound = self.cluster.network.api.lock().bind(key, &json!({"uid": uid}), &node);
        bound.map(drop).map_err(|code| Miss::Error(code.to_string()))
    }

    async fn ask(&self, route: &str, body: String) -> Result<Value, Miss> {
        let reply = self.cluster.call(route, body).await.ok_or(Miss::Error("connection refused".into()))?;
        match reply["Error"].as_str().filter(|error| !error.is_empty()) {
            Some(error) => Err(Miss::Error(error.into())),
            None => Ok(reply),
        }
    }

    fn put_back(&self, key: &Key, miss: Miss) {
        let (mut api, mut queue, now) = (self.cluster.network.api.lock(), self.queue.lock(), Instant::now());
        let Some(queued) = queue.get_mut(key) else { return };
        let (reason, message, pause) = match miss {
            Miss::Unschedulable(message) => {
                ("Unschedulable", message, if queued.has_news { Duration::ZERO } else { LEFT_ALONE })
            }
            Miss::Error(message) => {
                (queued.not_before, queued.errors) = (now + AFTER_AN_ERROR.after(queued.errors), queued.errors + 1);
                ("SchedulerError", message, queued.not_before - now)
            }
        };
        queued.due = Some(now + pause);
        let mut refused = json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": message});
        if queued.pod["status"]["conditions"].is_null() {
            refused["lastTransitionTime"] = stamp();
        }
        if api.get(key).is_some_and(|pod| pod["spec"]["nodeName"].is_null()) {
            api.merge_lists(key, json!({"status": {"conditions": [refused], "nominatedNodeName": null}})).unwrap();
        }
        api.written.notify_waiters();
    }
}

fn is_managed(pod: &Value) -> bool {
    !pod["spec"]["containers"][0]["resources"]["limits"][crate::api::keys::MANAGED].is_null()
}
