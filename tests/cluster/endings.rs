//! Holders that do not end by themselves.

use berth::sandbox::STOP_SECONDS;
use jiff::{SignedDuration, Timestamp};

use crate::support::*;

#[tokio::test]
async fn the_units_of_a_running_pod_that_is_deleted_by_force_wait_out_its_grace_period() {
    const GRACE: i64 = 4;
    let lab = Lab::with_nodes(1).await;
    let (seat, rig) = (lab.pool("seat", json!({"capacity": 1})).await, lab.pool("rig", json!({"capacity": 1})).await);
    lab.claim("bench", &rig, json!({"allocationMode": "Immediate"})).await;
    let slow =
        json!({"metadata": {"annotations": {STOP_SECONDS: "60"}}, "spec": {"terminationGracePeriodSeconds": GRACE}});
    let follow = async |first: Value, second: Value| {
        let first = lab.until(&lab.create(first).await, "it to run", |pod| pod["status"]["phase"] == "Running").await;
        let second = lab.until_refused(&lab.create(second).await, "berth: ").await;
        let forced = Timestamp::now();
        lab.api.delete_with(&first, json!({"gracePeriodSeconds": 0})).await.unwrap();
        lab.until_bound(&second).await;
        assert!(Timestamp::now().duration_since(forced) >= SignedDuration::from_secs(GRACE), "{}", name(&second));
    };
    tokio::join!(
        follow(lab.pod_asking("own", &[(&seat, 1)], slow.clone()), lab.pod_asking("next", &[(&seat, 1)], json!({}))),
        follow(lab.pod_claiming("user", "bench", slow.clone()), lab.pod_claiming("next-user", "bench", json!({}))),
    );
    lab.until_event(&lab.plain_pod("own", json!({})), "Released", "deleted by force").await;

    // The kubelet also deletes with no grace period, once the pod has stopped.
    let next =
        lab.until(&lab.plain_pod("next", json!({})), "it to run", |pod| pod["status"]["phase"] == "Running").await;
    lab.api.delete(&next).await.unwrap();
    lab.until_event(&next, "Released", "the pod has ended").await;
}

#[tokio::test]
async fn a_job_that_ignores_disruptions_fails_when_its_pod_overruns() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1, "maxHoldSeconds": 1})).await;
    let pod = lab.pod_asking("", &[(&pool, 1)], json!({"spec": {"restartPolicy": "Never"}}));
    let policy = json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]});
    let spec = json!({"backoffLimit": 0, "podFailurePolicy": policy, "template": {"spec": pod["spec"]}});
    let metadata = json!({"namespace": lab.id, "name": "hung"});
    let job = lab.create(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})).await;
    let job = lab.until(&job, "the Job to fail", |job| Lab::condition(job, "Failed")["status"] == "True").await;
    assert_eq!(
        (&job["status"]["failed"], &Lab::condition(&job, "Failed")["reason"]),
        (&json!(1), &json!("BackoffLimitExceeded"))
    );
}
