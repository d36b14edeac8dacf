//! Eviction from tainted devices.

mod commands;
mod dra_lab;
mod dra_rules;
mod engine;
mod pools;
mod proxy;
mod upstream;

use jiff::{SignedDuration, Timestamp};

use crate::support::*;

const EVENT: &str = "DeviceTaintManagerEviction";
const DELETIONS: &str = "berth_eviction_pod_deletions_total";
const PENDING: &str = "berth_eviction_pending_pods";

/// A whole second, as the API server stores times.
fn seconds_from_now(seconds: i64) -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() + seconds).unwrap()
}

fn time(value: &Value) -> Timestamp {
    text(value).parse().unwrap()
}

fn is_terminating(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

/// When the API server took the deletion.
fn deleted_at(pod: &Value) -> Timestamp {
    let grace = pod["metadata"]["deletionGracePeriodSeconds"].as_i64().unwrap();
    time(&pod["metadata"]["deletionTimestamp"]) - SignedDuration::from_secs(grace)
}

/// For a pod that no kubelet removes, so that its last state can be read.
async fn until_evicted(lab: &Lab, pod: &Value) -> Value {
    lab.until(pod, &format!("{} to be evicted", name(pod)), |pod| {
        is_terminating(pod) && Lab::condition(pod, "DisruptionTarget")["reason"] == "DeletionByDeviceTaintManager"
    })
    .await
}

async fn assert_untouched(lab: &Lab, pod: &Value) {
    let pod = lab.reread(pod).await;
    assert!(!is_terminating(&pod) && Lab::condition(&pod, "DisruptionTarget").is_null(), "{pod}");
}

async fn until_metric(replica: &Replica, series: &str, value: f64) {
    until(&format!("{series} to be {value}"), || async { (metric(replica, series).await == value).then_some(()) })
        .await;
}
