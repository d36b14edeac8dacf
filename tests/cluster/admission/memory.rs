//! The costliest requests that we know of, against a Berth that cannot have more than 512 MiB.

use std::sync::Arc;

use bytes::Bytes;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::sync::OnceCell;

use super::*;
use crate::support::http::Caller;

const MIB: usize = 1 << 20;
const WEBHOOK: &str = "/mutate/pods";
/// Stands for text that is too large to build as a `Value`.
const HOLE: &str = "@";

struct Capped {
    lab: Lab,
    replica: Replica,
    pool: Value,
}

impl Capped {
    async fn start() -> Self {
        static PLANE: OnceCell<Arc<Sandbox>> = OnceCell::const_new();
        let start = || Lab::start(|options| (options.scheduler, options.kubelets) = (false, false));
        let lab = Lab::on(PLANE.get_or_init(start).await.clone()).await;
        let pool = lab.pool("seats", json!({"capacity": 1})).await;
        // As many threads as it takes on the largest node.
        let (plane, threads) = (lab.sandbox.plane(), [("TOKIO_WORKER_THREADS", "4")]);
        let replica = Replica::start_with_variables(plane, BERTH.as_ref(), &plane.kubeconfig(), &[], &threads).unwrap();
        // Stricter than a container's limit, since it counts memory that is reserved and never touched.
        let (pid, cap) = (Pid::from_raw(replica.process.id().unwrap() as i32), Some(512 * MIB as u64));
        prlimit(pid, Resource::Data, Rlimit { current: cap, maximum: cap }).unwrap();
        prlimit(pid, Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        replica.ready().await.unwrap();
        Self { lab, replica, pool }
    }

    fn caller(&self, route: &str) -> Caller {
        if route.starts_with("/mutate") { self.lab.webhook(&self.replica) } else { self.lab.extender(&self.replica) }
    }

    fn pod(&self, more: Value) -> Value {
        self.lab.pod_asking("pod", &[(&self.pool, 1)], more)
    }

    fn review(&self, object: Value) -> Value {
        json!({"request": {"uid": "u", "namespace": self.lab.id, "object": object}})
    }

    /// The reply to a request that has Berth to itself. A busy machine can take too long to deliver it.
    async fn alone(&self, route: &str, body: &Bytes) -> String {
        until("a reply", || async {
            let reply = self.caller(route).send(route, body.clone()).await;
            self.replica.process.ensure_running().unwrap();
            let reply = reply.ok()?.1.to_string();
            (!reply.contains("did not arrive") && !reply.contains("in progress")).then_some(reply)
        })
        .await
    }

    /// Sends them all at once. Any may be refused or cut off, but Berth must go on serving.
    async fn flood(&self, requests: impl Iterator<Item = (&str, Bytes)>) {
        let send = async |(route, body)| drop(self.caller(route).send(route, body).await);
        futures::future::join_all(requests.map(send)).await;
        let ordinary = self.review(self.pod(json!({}))).to_string().into();
        assert_contains(self.alone(WEBHOOK, &ordinary).await, r#""allowed":true"#);
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.replica.process.id().unwrap())).unwrap();
        status
            .lines()
            .filter(|line| line.starts_with("VmHWM") || line.starts_with("VmData"))
            .for_each(|line| println!("{line}"));
    }
}

fn filled(request: &Value, filling: &str) -> Bytes {
    request.to_string().replace(&json!(HOLE).to_string(), filling).into()
}

/// A list of about `size` bytes.
fn list_of(item: &str, size: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat(size / (item.len() + 1)))
}

fn containers(count: usize) -> Value {
    let containers = (0..count).map(|number| json!({"name": format!("c{number}"), "image": "app"}));
    json!({"spec": {"containers": Vec::from_iter(containers)}})
}

#[tokio::test]
async fn what_a_patch_adds_is_limited() {
    let berth = Capped::start().await;
    let (lab, pool) = (&berth.lab, &berth.pool);
    let parts = |count: usize, size| Value::from_iter((0..count).map(|key| (format!("{key:0200}"), "x".repeat(size))));
    for (claim, data) in [("huge", parts(9, 100_000)), ("fair", parts(1, 100_000)), ("many", parts(2_000, 0))] {
        lab.create(config_map(&lab.id, claim, data)).await;
        lab.claim(claim, pool, json!({"parametersRef": {"name": claim}})).await;
    }
    let attributes = |device: usize| Value::from_iter((0..64).map(|key| (format!("{device}-{key:0400}"), "")));
    let devices = (0..24).map(|device| json!({"name": device.to_string(), "attributes": attributes(device)}));
    let described = lab.pool("described", json!({"devices": Vec::from_iter(devices)})).await;
    let sharers = Vec::from_iter((0..64).map(|number| format!("sharer-{number}")));
    for claim in &sharers {
        lab.claim(claim, &described, json!({})).await;
    }

    let mut requests = Vec::new();
    for (claims, count) in [("huge", 1_000), ("huge", 1), ("many", 3), ("many", 1), (&sharers.join(","), 1)] {
        let request = berth.review(lab.pod_claiming("pod", claims, containers(count))).to_string().into();
        assert_contains(berth.alone(WEBHOOK, &request).await, "limit of 512 KiB");
        requests.push((WEBHOOK, request));
    }
    let refusal = lab.api.dry_run(&lab.pod_claiming("pod", "huge", containers(50))).await.unwrap_err();
    assert_contains(refusal, "limit of 512 KiB");
    lab.api.dry_run(&lab.pod_claiming("pod", "fair", containers(2))).await.unwrap();
    lab.claim("plain", pool, json!({})).await;
    lab.api.dry_run(&lab.pod_claiming("pod", "plain", containers(1_000))).await.unwrap();
    berth.flood(requests.into_iter().cycle().take(40)).await;
}

#[tokio::test]
async fn no_request_on_any_route_takes_more_than_its_share() {
    let berth = Capped::start().await;
    let pod = |spec| berth.pod(json!({"spec": spec}));
    let offer = |pod| json!({"Pod": pod, "NodeNames": ["n"]});
    let whole = |items| json!({"Pod": pod(json!({})), "Nodes": {"items": items}});
    let (few, many) = (list_of("{}", 29 * MIB / 10), list_of("{}", 16 * MIB));
    let asking = merged(pod(json!({}))["spec"]["containers"][0].take(), json!({"env": HOLE}));
    let terms = json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": HOLE}}}});
    let costly = [
        (WEBHOOK, filled(&berth.review(pod(json!({"initContainers": HOLE}))), &few)),
        (WEBHOOK, filled(&berth.review(pod(json!({"tolerations": HOLE}))), &few)),
        (WEBHOOK, filled(&berth.review(pod(json!({"containers": [asking]}))), &list_of(r#"{"name":""}"#, 3 * MIB))),
        (WEBHOOK, filled(&berth.review(pod(json!({"priority": HOLE}))), &format!("\"{}\"", "\x7f".repeat(7 * MIB)))),
        ("/mutate/persistentvolumes", filled(&berth.review(terms), &few)),
        ("/filter", filled(&offer(pod(json!({"containers": HOLE}))), &many)),
        ("/prioritize", filled(&whole(json!(HOLE)), &many)),
        ("/unsuitable-nodes", filled(&json!({"Pod": {}, "NodeNames": HOLE}), &list_of("\"\"", 4 * MIB))),
        ("/preempt", filled(&json!({"Pod": {}, "NodeNameToMetaVictims": {"n": {"Pods": HOLE}}}), &few)),
        ("/bind", filled(&json!({"PodName": HOLE}), &format!("\"{}\"", "x".repeat(20 * MIB)))),
    ];
    for (route, body) in &costly {
        let reply = berth.alone(route, body).await;
        assert!(reply.contains("MiB of memory"), "{route}: {reply:.500}");
    }

    // A node's list of images makes it about 12 KiB.
    let images = json!({"status": {"images": [{"names": ["x".repeat(12 << 10)]}]}});
    let node = merged(berth::sandbox::pretend_node("n"), images).to_string();
    let cluster = filled(&whole(json!(HOLE)), &format!("[{}]", vec![node; 5_000].join(",")));
    assert_eq!(berth.alone("/prioritize", &cluster).await.matches("Score").count(), 5_000);

    let largest = |route, size: usize| (route, Bytes::from(vec![b'x'; size]));
    let heavy = [largest("/filter", 128 * MIB), largest(WEBHOOK, 8 * MIB), largest(costly[4].0, 8 * MIB)];
    let crowd = heavy.iter().chain(&heavy[1..]).chain(&costly).cycle().take(60).cloned();
    berth.flood(crowd).await;
}
