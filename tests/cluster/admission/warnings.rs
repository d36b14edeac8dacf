//! Pods that are admitted, but will not do what their author meant.

use super::*;

#[tokio::test]
async fn an_unknown_annotation_is_warned_of_and_needs_no_berth() {
    let lab = Lab::private(|options| options.scheduler = false).await;
    let pool = lab.pool("seats", json!({"capacity": 1, "env": {"A": "a"}})).await;
    lab.until_observed(&pool).await;
    let annotated = |key: &str| lab.plain_pod("pod", json!({"metadata": {"annotations": {key: "bench"}}}));
    let misspelt = annotated("berth.dev/claim");
    let template = json!({"metadata": {"labels": {"a": "b"}, "annotations": misspelt["metadata"]["annotations"]}, "spec": misspelt["spec"]});
    let job = json!({"template": merged(template.clone(), json!({"spec": {"restartPolicy": "Never"}}))});
    let workload = |api_version: &str, kind: &str, spec: Value| json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": lab.id, "name": "w"}, "spec": spec});
    let advice = "berth.dev/claim is not one of Berth's annotations, and does nothing; did you mean berth.dev/claims?";
    until("the warning", || async { warnings_for(&lab, &misspelt).await.contains(advice).then_some(()) }).await;
    for object in [
        workload("apps/v1", "Deployment", json!({"selector": {"matchLabels": {"a": "b"}}, "template": template})),
        workload("batch/v1", "Job", job.clone()),
        workload("batch/v1", "CronJob", json!({"schedule": "@daily", "jobTemplate": {"spec": job}})),
    ] {
        assert_contains(warnings_for(&lab, &object).await, advice);
    }
    let as_annotation = annotated(&format!("berth.dev/{}", name(&pool)));
    assert_contains(warnings_for(&lab, &as_annotation).await, "put it under a container's resources.limits");
    for key in ["berth.dev/admitted-at", "sandbox.berth.dev/manual", "example.com/claim"] {
        assert_eq!(warnings_for(&lab, &annotated(key)).await, "");
    }

    let mut file = lab.pod_asking("asker", &[(&pool, 1)], json!({}));
    let asker = lab.api.apply(&file).await.unwrap();
    lab.sandbox.berth().process.kill();
    assert_contains(
        lab.api.dry_run(&lab.pod_asking("pod", &[(&pool, 1)], json!({}))).await.unwrap_err(),
        "failed calling",
    );
    lab.create(misspelt).await;
    file["spec"]["containers"][0]["image"] = "newer".into();
    file["metadata"]["labels"] = json!({"a": "b"});
    lab.api.apply(&file).await.unwrap();
    lab.api.patch_status(&asker, json!({"phase": "Failed"})).await.unwrap();
    lab.api.delete(&asker).await.unwrap();
}

#[tokio::test]
async fn a_debugging_copy_of_a_holder_is_warned_of() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("rigs", json!({"capacity": 9})).await;
    lab.claim("bench", &pool, json!({})).await;
    let holder = lab.holder("holder", &pool, 1).await;
    let sharer = lab.until_bound(&lab.create(lab.pod_claiming("sharer", "bench", json!({}))).await).await;
    let own_units = format!("takes units of its own from pool {}", name(&pool));

    let debug = ["debug", "holder", "--copy-to=debug", "--image=app", "--profile=general", "--warnings-as-errors"];
    assert_contains(lab.kubectl(&[&debug[..], &["--namespace", &lab.id]].concat()).await.unwrap_err(), &own_units);

    // Whether kubectl copies the annotations depends on its release and its flags.
    let copy = |pod: &Value, annotations: &Value| {
        let spec = merged(pod["spec"].clone(), json!({"nodeName": null}));
        lab.plain_pod("copy", json!({"metadata": {"annotations": annotations}, "spec": spec}))
    };
    assert_contains(warnings_for(&lab, &copy(&holder, &holder["metadata"]["annotations"])).await, &own_units);
    assert_contains(warnings_for(&lab, &copy(&holder, &Value::Null)).await, &own_units);
    assert_contains(warnings_for(&lab, &copy(&sharer, &Value::Null)).await, "gets no units");
    assert_eq!(warnings_for(&lab, &copy(&sharer, &sharer["metadata"]["annotations"])).await, "");
}

#[tokio::test]
async fn an_ask_leaves_its_init_container_while_an_old_kubelet_could_fail_the_pod_for_it() {
    let lab = Lab::shared().await;
    let pool = lab.pool("seats", json!({"capacity": 2})).await;
    let plain = lab.pod_asking("pod", &[(&pool, 1)], json!({}));
    let init = merged(plain["spec"]["containers"][0].clone(), json!({"name": "side", "restartPolicy": "Always"}));
    let pod = merged(plain, json!({"spec": {"initContainers": [init]}}));
    let node = lab.node("n", json!({"status": {"nodeInfo": {"kubeletVersion": "v1.30.14-eks-1234"}}})).await;
    let resource = format!("berth.dev/{}", name(&pool));
    let other = merged(pod.clone(), json!({"metadata": {"name": "other"}}));
    let has = async |wanted: [&str; 2]| {
        let admitted = lab.api.dry_run(&other).await.unwrap();
        let limit = |list: &str| text(&admitted["spec"][list][0]["resources"]["requests"][&resource]);
        (["initContainers", "containers"].map(limit) == wanted).then_some(())
    };

    until("the ask to move", || has(["0", "2"])).await;
    for _ in 0..2 {
        kubectl_on(&lab, &["apply"], &pod).await.unwrap();
    }
    assert_eq!(devices(&lab.until_bound(&pod).await, &pool), "0,1");
    lab.api.patch_status(&node, json!({"nodeInfo": {"kubeletVersion": "v1.31.0"}})).await.unwrap();
    until("the ask to stay", || has(["1", "1"])).await;
}
