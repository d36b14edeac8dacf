//! The sandbox's nodes start and end pods as a kubelet does.

use berth::sandbox::{RUN_SECONDS, STOP_SECONDS};

use super::*;

fn exit_code(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]
}

#[tokio::test]
async fn a_deleted_pod_fails_and_frees_its_seat_though_a_finalizer_keeps_it() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let mut last: Option<(Value, i32)> = None;
    for (title, stop_seconds, code) in [("prompt", "0", 143), ("deaf", "3600", 137), ("next", "0", 143)] {
        let metadata = json!({"finalizers": ["example.com/keep"], "annotations": {STOP_SECONDS: stop_seconds}});
        let more = json!({"metadata": metadata, "spec": {"terminationGracePeriodSeconds": 1}});
        let pod = lab.create(lab.pod_asking(title, &[(&pool, 1)], more)).await;
        if let Some((holder, code)) = last {
            lab.api.delete(&holder).await.unwrap();
            let ended = lab.until(&holder, "the pod to fail", |pod| pod["status"]["phase"] == "Failed").await;
            assert_eq!(
                (exit_code(&ended), text(&Lab::condition(&ended, "Ready")["reason"])),
                (&json!(code), "PodFailed")
            );
            lab.until_bound(&pod).await;
            lab.api.patch(&holder, json!({"metadata": {"finalizers": null}})).await.unwrap();
            lab.until_gone(&holder).await;
        }
        last = Some((lab.until_bound(&pod).await, code));
    }
}

#[tokio::test]
async fn a_jobs_preempted_pod_gives_up_its_seat() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1, "preemption": "LowerPriority"})).await;
    let spec = lab.pod_asking("", &[(&pool, 1)], json!({"spec": {"restartPolicy": "Never"}}))["spec"].take();
    // With this policy the Job keeps its finalizer on a pod until that pod has failed.
    let spec = json!({"podReplacementPolicy": "Failed", "template": {"spec": spec}});
    let metadata = json!({"namespace": lab.id, "name": "low"});
    let job = lab.create(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})).await;
    lab.until(&job, "the Job's pod to be ready", |job| job["status"]["ready"] == 1).await;
    lab.until_bound(&urgent_pod(&lab, &pool).await).await;
    lab.until(&job, "the Job to count a failure", |job| job["status"]["failed"] == 1).await;
}

#[tokio::test]
async fn containers_and_conditions_are_reported_and_readiness_gates_count() {
    let lab = Lab::with_nodes(1).await;
    let init =
        json!([{"name": "setup", "image": "app"}, {"name": "sidecar", "image": "app", "restartPolicy": "Always"}]);
    let spec = json!({"initContainers": init, "readinessGates": [{"conditionType": "example.com/warm"}]});
    let pod = lab.create(lab.plain_pod("gated", json!({"spec": spec}))).await;
    let running = lab.until(&pod, "the pod to run", |pod| pod["status"]["phase"] == "Running").await;
    assert_eq!(Lab::condition(&running, "Ready")["reason"], "ReadinessGatesNotReady");
    assert_contains(lab.kubectl(&["get", "pod", "gated", "-n", &lab.id]).await.unwrap(), "2/2     Running");

    let warm = json!({"status": {"conditions": [{"type": "example.com/warm", "status": "True"}]}}).to_string();
    lab.kubectl(&["patch", "pod", "gated", "-n", &lab.id, "--subresource=status", "-p", &warm]).await.unwrap();
    let ready = lab.until(&pod, "the pod to be ready", |pod| Lab::condition(pod, "Ready")["status"] == "True").await;
    // Without this time, a Deployment with minReadySeconds never counts the pod.
    assert!(Lab::condition(&ready, "Ready")["lastTransitionTime"].is_string());

    lab.api.patch(&pod, json!({"metadata": {"annotations": {RUN_SECONDS: "0"}}})).await.unwrap();
    let done = lab.until(&pod, "the pod to succeed", |pod| pod["status"]["phase"] == "Succeeded").await;
    assert_eq!((exit_code(&done), text(&Lab::condition(&done, "Ready")["reason"])), (&json!(0), "PodCompleted"));
}
