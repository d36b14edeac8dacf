//! Sharing a pool: fair share, gangs, backfill, bookings and expected starts.

mod fair_share;
mod gangs;
mod time;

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
