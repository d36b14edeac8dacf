//! Stands in for the kubelets: a bound pod goes Running, ends when told to, and goes when deleted.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::Name;
use crate::cluster::meta::{Meta, ObjectRef};
use crate::cluster::pod::Pod;
use crate::cluster::queue::{Next, Queue};
use crate::cluster::rest::{PODS, Rest};
use crate::cluster::watch::{Listed, Sink, watch};
use crate::server::health::Check;

/// On a pod: it succeeds after running for this many seconds.
pub const RUN_SECONDS: &str = "sandbox.berth.dev/run-seconds";
/// On a pod: once deleted, it takes this many seconds to stop.
pub const STOP_SECONDS: &str = "sandbox.berth.dev/stop-seconds";
/// On a pod: no kubelet touches it, as if its node were dead.
pub const MANUAL: &str = "sandbox.berth.dev/manual";

/// A ready node with no machine behind it.
pub fn pretend_node(name: &str) -> Value {
    let resources = json!({"cpu": "16", "memory": "64Gi", "ephemeral-storage": "100Gi", "pods": "110"});
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
        "status": {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Start,
    Succeed,
    Remove,
}

/// Each pod's next step, and when it is due.
#[derive(Clone)]
struct Agenda {
    steps: Arc<DashMap<Name, (Step, Instant)>>,
    queue: Queue<ObjectRef>,
}

pub async fn run(rest: Rest) {
    let agenda = Agenda { steps: Arc::default(), queue: Queue::new("kubelets") };
    let bound = PODS.all("").query("fieldSelector", "spec.nodeName!=");
    tokio::join!(
        watch(rest.clone(), bound, agenda.clone(), Check::new("kubelets")),
        agenda.queue.run(16, |pod| agenda.carry_out(&rest, pod)),
    );
}

impl Agenda {
    async fn carry_out(&self, rest: &Rest, pod: ObjectRef) -> anyhow::Result<Next> {
        let Some((step, due)) = self.steps.get(&pod.uid).map(|entry| *entry) else { return Ok(Next::Done) };
        if due > Instant::now() {
            return Ok(Next::After(due - Instant::now()));
        }
        let path = PODS.one(&pod.namespace, &pod.name);
        let outcome = if step == Step::Remove {
            rest.delete_with(path, &json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}})).await
        } else {
            let (phase, ready) = if step == Step::Start { ("Running", "True") } else { ("Succeeded", "False") };
            let status = json!({"phase": phase, "conditions": [{"type": "Ready", "status": ready}]});
            let patch = json!({"metadata": {"uid": pod.uid}, "status": status});
            rest.merge_lists(path.join("status"), &patch).await
        };
        match outcome {
            Err(error) if error.is_transient() => Err(error.into()),
            _ => Ok(Next::Done),
        }
    }
}

impl Sink for Agenda {
    type Object = Pod;

    fn apply(&mut self, pod: Pod) {
        let seconds = |key| Duration::try_from_secs_f32(pod.annotation(key)?.parse::<f32>().ok()?.min(1e6)).ok();
        let next = match pod.status.phase.as_str() {
            _ if pod.annotation(MANUAL).is_some() => None,
            _ if pod.metadata.deletion_timestamp.is_some() => {
                Some((Step::Remove, seconds(STOP_SECONDS).unwrap_or_default()))
            }
            "Pending" => Some((Step::Start, Duration::ZERO)),
            "Running" => seconds(RUN_SECONDS).map(|delay| (Step::Succeed, delay)),
            _ => None,
        };
        let uid = &pod.metadata.uid;
        match next {
            Some((step, _)) if self.steps.get(uid).is_some_and(|planned| planned.0 == step) => {}
            Some((step, delay)) => {
                self.steps.insert(uid.clone(), (step, Instant::now() + delay));
                self.queue.add(pod.to_ref());
            }
            None => drop(self.steps.remove(uid)),
        }
    }

    fn delete(&mut self, meta: &Meta) {
        self.steps.remove(&meta.uid);
    }

    fn retain(&mut self, listed: &Listed) {
        self.steps.retain(|uid, _| listed.contains(uid));
    }
}
