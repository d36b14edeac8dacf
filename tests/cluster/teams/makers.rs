//! Gangs whose Job, Deployment or StatefulSet makes too few pods at once.

use berth::sandbox::RUN_SECONDS;

use super::*;

fn workload(lab: &Lab, (kind, title): (&str, &str), pool: &Value, annotations: Value, spec: Value) -> Value {
    let pod = lab.pod_asking("", &[(pool, 1)], annotated(annotations));
    let metadata = json!({"labels": {"app": title}, "annotations": pod["metadata"]["annotations"]});
    let (version, usual) = match kind {
        "Job" => ("batch/v1", json!({"template": {"spec": {"restartPolicy": "Never"}}})),
        _ => ("apps/v1", json!({"selector": {"matchLabels": {"app": title}}})),
    };
    let spec = merged(merged(json!({"template": {"metadata": metadata, "spec": pod["spec"]}}), usual), spec);
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": lab.id, "name": title}, "spec": spec})
}

async fn until_pods(lab: &Lab, app: &str, phase: &str, count: usize) -> Vec<Value> {
    until("the pods", || async {
        let all = lab.api.list("v1", "Pod", &lab.id, &format!("app={app}")).await.unwrap();
        Some(Vec::from_iter(all.into_iter().filter(|pod| pod["status"]["phase"] == phase)))
            .filter(|all| all.len() == count)
    })
    .await
}

async fn with_controllers() -> Lab {
    let lab =
        Lab::private(|options| (options.controller_manager_flags, options.guard_holds) = (Some(Vec::new()), true))
            .await;
    lab.node("n", json!({})).await;
    lab
}

/// What kubectl prints, if the object is warned of.
async fn warnings(lab: &Lab, object: &Value) -> String {
    let file = lab.sandbox.plane().unused_file("object", "json");
    std::fs::write(&file, object.to_string()).unwrap();
    let flags = ["create", "--dry-run=server", "--warnings-as-errors", "-f", file.to_str().unwrap()];
    lab.kubectl(&flags).await.err().unwrap_or_default()
}

#[tokio::test]
async fn the_last_pods_of_a_job_run_though_they_are_fewer_than_its_gang() {
    let lab = with_controllers().await;
    for (way, assign) in ["AtBind", "BeforeScheduling"].into_iter().enumerate() {
        let pool = lab.pool(&format!("seats-{way}"), json!({"capacity": 4, "assign": assign})).await;
        let (six, three) = (format!("six-{way}"), format!("three-{way}"));
        let brief = json!({"berth.dev/gang-size": "4", RUN_SECONDS: "0.2"});
        let job =
            lab.create(workload(&lab, ("Job", &six), &pool, brief, json!({"parallelism": 4, "completions": 6}))).await;
        lab.until(&job, "all six to succeed", |job| job["status"]["succeeded"] == 6).await;

        let spec = json!({"parallelism": 3, "completions": 3, "completionMode": "Indexed"});
        let job = lab.create(workload(&lab, ("Job", &three), &pool, json!({"berth.dev/gang-size": "3"}), spec)).await;
        let pods = until_pods(&lab, &three, "Running", 3).await;
        let asks = Vec::from_iter(lab.until_holds(&pool, 3).await.iter().map(|hold| {
            serde_json::from_str::<Value>(text(&hold["metadata"]["annotations"]["berth.dev/ask"])).unwrap()
        }));
        let gang = &asks[0]["terms"]["gang"];
        assert!(
            gang.is_string() && asks.iter().all(|ask| ask["terms"] == json!({"gang": gang, "grace": 0})),
            "{asks:?}"
        );
        for (done, pod) in (1..).zip(&pods[1..]) {
            lab.finish(pod).await;
            lab.until(&job, "the success to count", |job| job["status"]["succeeded"] == done).await;
            lab.api.delete(pod).await.unwrap();
        }
        lab.api.patch_status(&pods[0], json!({"phase": "Failed"})).await.unwrap();
        lab.finish(&until_pods(&lab, &three, "Running", 1).await[0]).await;
        lab.until(&job, "the retry to succeed", |job| job["status"]["succeeded"] == 3).await;
    }
}

#[tokio::test]
async fn a_gang_that_would_hang_is_warned_of_and_explained() {
    let lab = with_controllers().await;
    let pool = lab.pool("seats", json!({"capacity": 20})).await;
    let of = |kind: &str, spec| {
        workload(&lab, (kind, &kind.to_lowercase()), &pool, json!({"berth.dev/gang-size": "4"}), spec)
    };
    let (job, set) =
        (of("Job", json!({"parallelism": 2})), of("StatefulSet", json!({"replicas": 4, "serviceName": "s"})));
    let deployment = of("Deployment", json!({"replicas": 4}));
    until("a warning", || async { warnings(&lab, &job).await.contains("parallelism: 2").then_some(()) }).await;
    assert_contains(warnings(&lab, &set).await, "podManagementPolicy: Parallel");
    assert_contains(warnings(&lab, &deployment).await, "makes only 2 of them");
    assert_eq!(warnings(&lab, &of("Job", json!({"parallelism": 4, "completions": 6}))).await, "");
    let launcher = annotated(json!({"berth.dev/gang": "mpi", "berth.dev/gang-size": "4"}));
    assert_eq!(warnings(&lab, &lab.plain_pod("launcher", launcher)).await, "");

    for object in [&job, &set, &deployment] {
        lab.create(object.clone()).await;
    }
    until_pods(&lab, "deployment", "Running", 4).await;
    lab.api.patch(&deployment, json!({"spec": {"template": {"metadata": {"labels": {"new": "yes"}}}}})).await.unwrap();
    for (app, waiting, cause) in
        [("job", 2, "parallelism"), ("statefulset", 1, "OrderedReady"), ("deployment", 2, "Recreate")]
    {
        let pod = until_pods(&lab, app, "Pending", waiting).await.remove(0);
        let told = lab.berth(&["explain", "-n", &lab.id, name(&pod)]).await.unwrap();
        assert!(told.contains(cause) && told.contains("parallelism") == (app == "job"), "{told}");
    }
    lab.api.patch(&deployment, json!({"spec": {"strategy": {"rollingUpdate": {"maxUnavailable": 4}}}})).await.unwrap();
    lab.until(&deployment, "the advice to work", |it| it["status"]["updatedReplicas"] == 4).await;
    until_pods(&lab, "deployment", "Pending", 0).await;
}

#[tokio::test]
async fn a_pool_with_unsound_shares_is_warned_of() {
    let lab = Lab::shared().await;
    let pool = |namespace: &str, guaranteed: u32| {
        let spec = json!({"capacity": 8, "shares": [{"namespace": namespace, "guaranteed": guaranteed}]});
        json!({"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": {"name": lab.unique("seats")}, "spec": spec})
    };
    assert_contains(warnings(&lab, &pool("default", 16)).await, "guarantees 16 units and has 8");
    assert_contains(warnings(&lab, &pool("defualt", 2)).await, "namespace defualt, which does not exist");
    assert_eq!(warnings(&lab, &pool("default", 2)).await, "");
}
