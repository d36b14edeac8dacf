//! 200 pods at once on 10 seats, through the webhook, the scheduler and the pretend kubelets.

use std::time::Duration;

use berth::sandbox::RUN_SECONDS;
use futures::StreamExt;

use super::witness::Witness;
use crate::support::*;

const PODS: usize = 200;
const SEATS: usize = 10;

/// Berth is killed and started again once each of `kills` pods have been bound.
async fn serve_a_crowd(kills: &[usize]) {
    let lab = Lab::private(|options| options.nodes = 5).await;
    let witness = Witness::start(&lab).await;
    let pool = lab.pool("seats", json!({"capacity": SEATS})).await;
    witness.judge(&pool);
    // The seats open once the whole crowd is there.
    let usher = json!({"spec": {"nodeSelector": null}});
    let usher = lab.until_bound(&lab.create(lab.pod_asking("usher", &[(&pool, SEATS as u32)], usher)).await).await;
    let pods = (0..PODS).map(|index| {
        let seconds = format!("0.{}", index % 4);
        let more = json!({"metadata": {"annotations": {RUN_SECONDS: seconds}}, "spec": {"nodeSelector": null}});
        lab.create(lab.pod_asking(&format!("p{index}"), &[(&pool, 1)], more))
    });
    futures::stream::iter(pods).buffer_unordered(50).count().await;
    lab.finish(&usher).await;

    for bound in kills {
        until("pods to be bound", || async { (witness.bound() > *bound).then_some(()) }).await;
        lab.sandbox.berth().process.restart().unwrap();
    }
    for pod in (0..PODS).map(|index| format!("p{index}")) {
        assert!(witness.sees_bound(&pod, Duration::from_secs(180)).await, "{pod} never had its turn");
    }
    lab.until_holds(&pool, 0).await;
    let tally = witness.verdict(&lab).await.unwrap();
    assert_eq!((tally.pods, tally.allocations, tally.peak), (PODS + 1, PODS + SEATS, SEATS));
}

#[tokio::test]
async fn two_hundred_pods_take_turns_on_ten_seats() {
    serve_a_crowd(&[]).await;
}

#[tokio::test]
async fn and_do_so_across_kills_and_restarts() {
    serve_a_crowd(&[30, 80, 130]).await;
}
