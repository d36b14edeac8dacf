//! How long a seat idles while the pods at the head of the line cannot bind.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::{BoundPods, askers, create_all, finish, pod, pool, scheduled_sandbox, until_in_line};
use crate::results::{BERTH, Results};

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    let unable = (40 / shrink).max(1);
    for (cause, has_volumes) in [("a policy refuses their Bindings", false), ("their volumes never come", true)] {
        let sandbox = scheduled_sandbox(10).await?;
        let api = sandbox.plane().objects().await?;
        api.create(&pool(json!({"capacity": 1}))).await?;
        let mut pods: Vec<Value> = askers(0..unable, 1).collect();
        let obstacles = if has_volumes { give_volumes(&mut pods) } else { refuse_bindings() };
        create_all(&api, obstacles.into_iter()).await?;
        let mut bound = BoundPods::watch(sandbox.plane()).await?;
        api.create(&pod("holder", json!({"berth.dev/units": 1}))).await?;
        bound.next_bound().await?;
        for waiter in pods.iter().chain([&pod("able", json!({"berth.dev/units": 1}))]) {
            until_in_line(&api, &api.create(waiter).await?).await?;
        }
        let freed = Instant::now();
        finish(&api, "holder").await?;
        let (at, next) = bound.next_bound().await?;
        anyhow::ensure!(next == "able", "{next} was bound");
        let work = format!("{unable} waiters cannot bind: {cause}");
        results.record(&work, "seconds that the seat idles", BERTH, (at - freed).as_secs_f64());
    }
    Ok(())
}

fn object(api_version: &str, kind: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "unable"}, "spec": spec})
}

fn refuse_bindings() -> Vec<Value> {
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]});
    let validations = json!([{"expression": "!request.name.startsWith('pod-')"}]);
    [
        (
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": validations}),
        ),
        ("ValidatingAdmissionPolicyBinding", json!({"policyName": "unable", "validationActions": ["Deny"]})),
    ]
    .map(|(kind, spec)| object("admissionregistration.k8s.io/v1", kind, spec))
    .into()
}

/// Returns a class that nobody provisions, and a claim on it for each pod.
fn give_volumes(pods: &mut [Value]) -> Vec<Value> {
    let mut class = object("storage.k8s.io/v1", "StorageClass", Value::Null);
    (class["provisioner"], class["volumeBindingMode"]) = ("example.com/none".into(), "WaitForFirstConsumer".into());
    let spec = json!({"storageClassName": "unable", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claims = pods.iter_mut().map(|pod| {
        pod["spec"]["volumes"] =
            json!([{"name": "data", "persistentVolumeClaim": {"claimName": pod["metadata"]["name"]}}]);
        let mut claim = object("v1", "PersistentVolumeClaim", spec.clone());
        claim["metadata"] = pod["metadata"].clone();
        claim
    });
    [class].into_iter().chain(claims).collect()
}
