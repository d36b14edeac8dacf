//! 200 pods through 10 seats, with no extender, while Berth is killed.

use std::time::Duration;

use berth::sandbox::RUN_SECONDS;

use super::{OTHER, Site, without_extender};
use crate::faults::witness::Witness;
use crate::support::*;

const PODS: usize = 200;
const SEATS: usize = 10;

#[tokio::test]
async fn two_hundred_pods_take_ten_seats_in_order_across_kills() {
    let site = Site::start(without_extender).await;
    let lab = site.lab().await;
    let (witness, pool) = (Witness::start(&lab).await, lab.pool("seats", json!({"capacity": SEATS})).await);
    witness.judge(&pool);
    let usher = lab.holder("usher", &pool, SEATS as u32).await;
    let mut pods = Vec::new();
    for index in 0..PODS {
        let (seconds, scheduler) = (format!("0.{}", index % 4), ["default-scheduler", OTHER][index % 2]);
        let more = json!({"metadata": {"annotations": {RUN_SECONDS: seconds}}, "spec": {"schedulerName": scheduler}});
        pods.push(lab.create(lab.pod_asking(&format!("p{index}"), &[(&pool, 1)], more)).await);
    }
    // An autoscaler adds nodes only for pods that a scheduler has called Unschedulable.
    let last = lab.until_refused(&pods[PODS - 1], "has no free unit").await;
    assert_eq!(Lab::condition(&last, "PodScheduled")["reason"], "SchedulingGated");

    lab.finish(&usher).await;
    for bound in [30, 80, 130] {
        until("pods to be bound", || async { (witness.bound() > bound).then_some(()) }).await;
        lab.sandbox.berth().process.restart().unwrap();
    }
    let mut order = Vec::new();
    for (index, pod) in pods.iter().enumerate() {
        assert!(witness.sees_bound(name(pod), Duration::from_secs(180)).await, "{} never had its turn", name(pod));
        let pod = lab.reread(pod).await;
        assert_eq!(pod["spec"]["schedulerName"], ["default-scheduler", OTHER][index % 2]);
        order.push((
            text(&pod["metadata"]["annotations"]["berth.dev/assigned-at"]).parse::<jiff::Timestamp>().unwrap(),
            index,
        ));
    }
    order.sort();
    // Only those who are called together may be served in any order.
    let early = order.iter().enumerate().find(|(served, (_, place))| *place >= served + SEATS);
    assert_eq!(early, None);
    lab.until_holds(&pool, 0).await;
    let tally = witness.verdict(&lab).await.unwrap();
    assert_eq!((tally.pods, tally.allocations, tally.peak), (PODS + 1, PODS + SEATS, SEATS));

    let stray = lab.pod_asking("stray", &[(&pool, 1)], json!({"spec": {"schedulerName": "berth"}}));
    assert_contains(lab.api.create(&stray).await.unwrap_err(), "remove spec.schedulerName");
    let slots = lab.pool("slots", json!({"capacity": 1, "scope": "Node"})).await;
    assert_contains(
        lab.api.create(&lab.pod_asking("slot", &[(&slots, 1)], json!({}))).await.unwrap_err(),
        "--no-extender",
    );
    lab.until(&slots, "its status", |pool| Lab::condition(pool, "Ready")["reason"] == "NoExtender").await;
    assert!(std::net::TcpStream::connect(("127.0.0.1", lab.sandbox.berth().extender_port)).is_err());
}
