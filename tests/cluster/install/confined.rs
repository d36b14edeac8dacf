//! What the rest of Berth does and says where the chart withholds a right.

use super::*;

const ACCOUNT: &str = "--as=system:serviceaccount:berth-system:berth";

/// Replaces the sandbox's roles with the chart's, and waits until the right to evict has gone from `default`.
async fn confine(lab: &Lab, values: Value) -> Vec<Value> {
    let objects = rendered(values).await;
    let is_wanted = |object: &&Value| text(&object["kind"]).contains("Role") || name(object) == "berth-delete-pods";
    for object in objects.iter().filter(is_wanted) {
        lab.api.apply(object).await.unwrap();
    }
    let can_evict = ["auth", "can-i", ACCOUNT, "create", "pods", "--subresource=eviction", "--namespace=default"];
    until("the roles to narrow", || async { lab.kubectl(&can_evict).await.err() }).await;
    objects
}

fn may_not(what: &str, lab: &Lab, value: &str) -> String {
    format!("Berth may not {what} in namespace {}; allow it with the Helm value permissions.{value}", lab.id)
}

#[tokio::test]
async fn what_needs_a_withheld_right_says_so_and_goes_on_once_it_is_given() {
    let closed = Lab::private(|options| options.serve_flags = strings(&["--reset-jobs"])).await;
    let open = Lab::on(closed.sandbox.clone()).await;
    for lab in [&closed, &open] {
        lab.node("n", json!({})).await;
    }
    let only_in = |namespaces: &[&str]| json!({"deletePods": {"namespaces": namespaces}, "readConfigMaps": {"namespaces": namespaces}});
    let off = json!({"deletePods": {"enabled": false}, "readConfigMaps": {"enabled": false}});
    confine(&closed, json!({"extender": false, "permissions": off})).await;
    let (overdue, (preemptor, victim), with_parameters) = tokio::join!(
        a_time_limit_is_blocked(&closed, "overdue"),
        preemption_is_blocked(&closed),
        parameters_are_refused(&closed)
    );

    // The second scheduler's role comes with these values, and may delete any pod.
    let objects = confine(&closed, json!({"permissions": only_in(&[&open.id])})).await;
    assert_contains(&find(&objects, "ConfigMap", "berth-scheduler").unwrap()["data"], "DefaultPreemption");
    let delete = ["delete", ACCOUNT, "pod", name(&victim), "--namespace", &closed.id, "--dry-run=server"];
    let by_policy = async || closed.kubectl(&delete).await.err().filter(|error| error.contains("AdmissionPolicy"));
    assert_contains(until("the policy", by_policy).await, &may_not("delete pods", &closed, "deletePods"));
    let an_open_namespace_keeps_its_limits = async {
        let pool = open.pool("rig", json!({"capacity": 1, "maxHoldSeconds": 1})).await;
        open.until_gone(&open.ask("overdue", &pool, 1).await).await;
    };
    let (kept_by_policy, (), ()) = tokio::join!(
        a_time_limit_is_blocked(&closed, "late"),
        preemption_passes_over_a_closed_namespace(&closed, &open),
        an_open_namespace_keeps_its_limits
    );
    assert!(closed.reread(&victim).await["metadata"]["deletionTimestamp"].is_null());

    confine(&closed, json!({"permissions": only_in(&[&open.id, &closed.id])})).await;
    closed.until_bound(&preemptor).await;
    closed.until_gone(&overdue).await;
    closed.until_gone(&kept_by_policy).await;
    closed.create(with_parameters).await;
}

async fn a_time_limit_is_blocked(lab: &Lab, pod: &str) -> Value {
    let pool = lab.pool(pod, json!({"capacity": 1, "maxHoldSeconds": 1})).await;
    let (overdue, cause) = (lab.ask(pod, &pool, 1).await, may_not("delete pods", lab, "deletePods"));
    lab.until_event(&overdue, "EvictionBlocked", &cause).await;
    let waits_seconds = |line: &str| line.contains(&format!("retrying in 1.28s: {cause}")) && line.contains(pod);
    let log = || lab.sandbox.berth().process.log();
    until("the tries to slow down", || async { log().lines().any(waits_seconds).then_some(()) }).await;
    assert_eq!(Lab::condition(&lab.reread(&overdue).await, "berth.dev/TimeIsUp")["status"], "False");
    overdue
}

async fn preemption_is_blocked(lab: &Lab) -> (Value, Value) {
    let pool = lab.pool("seat", json!({"capacity": 1, "preemption": "LowerPriority"})).await;
    let victim = lab.holder("victim", &pool, 1).await;
    let preemptor = lab.create(lab.pod_asking("preemptor", &[(&pool, 1)], lab.ranked(10).await)).await;
    lab.until_event(&preemptor, "PreemptionBlocked", &may_not("delete pods", lab, "deletePods")).await;
    assert!(Lab::condition(&lab.reread(&preemptor).await, "berth.dev/Preempting").is_null());
    (preemptor, victim)
}

async fn preemption_passes_over_a_closed_namespace(closed: &Lab, open: &Lab) {
    let pool = open.pool("seats", json!({"capacity": 2, "preemption": "LowerPriority"})).await;
    let least_important = closed.holder("spared", &pool, 1).await;
    let other =
        open.until_bound(&open.create(open.pod_asking("other", &[(&pool, 1)], open.ranked(5).await)).await).await;
    open.until_bound(&open.create(open.pod_asking("urgent", &[(&pool, 1)], open.ranked(10).await)).await).await;
    open.until_gone(&other).await;
    assert!(Lab::condition(&closed.reread(&least_important).await, "DisruptionTarget").is_null());
}

/// Returns the pod that was refused.
async fn parameters_are_refused(lab: &Lab) -> Value {
    let (cause, metadata) =
        (may_not("read ConfigMaps", lab, "readConfigMaps"), json!({"namespace": lab.id, "name": "settings"}));
    lab.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"PORT": "1"}})).await;
    let template = json!({"spec": {"containers": [{"name": "main", "image": "app"}]}});
    lab.create(json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": template})).await;
    let reset = json!({"namespace": lab.id, "podTemplate": "settings"});
    let pool = lab.pool("set", json!({"capacity": 1, "parametersRef": metadata, "reset": reset})).await;
    let refused = lab.pod_asking("set", &[(&pool, 1)], json!({}));
    assert_contains(lab.api.create(&refused).await.unwrap_err(), &cause);
    let says_why = |pool: &Value| text(&Lab::condition(pool, "ResetReady")["message"]).contains(&cause);
    lab.until(&pool, "ResetReady to name the right", says_why).await;

    let pool = lab.pool("plain", json!({"capacity": 1, "env": {"PORT": "2"}})).await;
    let mut pod = lab.pod_asking("own", &[(&pool, 1)], json!({}));
    pod["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "settings"}}]);
    let file = lab.sandbox.plane().unused_file("pod", "json");
    std::fs::write(&file, pod.to_string()).unwrap();
    let warnings = lab.kubectl(&["create", "--warnings-as-errors", "-f", file.to_str().unwrap()]).await.unwrap_err();
    assert_contains(&warnings, "\"settings\" sets PORT, the pool's value wins");
    assert_contains(&warnings, &format!("Warning: {cause}"));
    lab.until_bound(&pod).await;
    refused
}
