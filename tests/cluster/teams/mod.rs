//! Sharing a pool: fair share, Teams, gangs, backfill, bookings and expected starts.

mod departments;
mod fair_share;
mod gangs;
mod makers;
mod time;

use jiff::{SignedDuration, Timestamp};

use crate::support::*;

async fn status(lab: &Lab, pool: &Value) -> Value {
    let mut all: Value =
        serde_json::from_str(&lab.berth(&["status", name(pool), "-o", "json"]).await.unwrap()).unwrap();
    all["pools"][0].take()
}

async fn until_waiting(lab: &Lab, pool: &Value, count: usize) {
    lab.until(pool, "the line to form", |pool| pool["status"]["waiting"] == count).await;
}

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}, "spec": {"terminationGracePeriodSeconds": 0}})
}

/// A booking that is certain, and its start, which is a few seconds away.
pub async fn book_soon(lab: &Lab, pool: &Value, count: u32) -> (Value, Timestamp) {
    lab.until_observed(pool).await;
    let start = Timestamp::now() + SignedDuration::from_secs(20);
    let spec = json!({"allocationMode": "Immediate", "count": count, "holdSeconds": 600, "notBefore": start});
    let is_certain = |claim: &Value| Lab::condition(claim, "Booked")["status"] == "True";
    (lab.until(&lab.claim("booking", pool, spec).await, "it to be certain", is_certain).await, start)
}
