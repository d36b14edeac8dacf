//! What `explain` and `taint` say of pods, Jobs, Deployments and Claims, tested by acting on it.

use super::*;

async fn explained(lab: &Lab, kubeconfig: &Path, target: &str) -> Value {
    serde_json::from_str(&run(kubeconfig, &["explain", target, "-n", &lab.id, "-o", "json"]).await.unwrap()).unwrap()
}

/// Waits until the group's first waiter is in line, and returns its explanation.
async fn first_in_line(lab: &Lab, kubeconfig: &Path, target: &str) -> Value {
    let first = async || explained(lab, kubeconfig, target).await["firstWaiting"].take();
    until("a waiter in line", || async { Some(first().await).filter(|first| first["state"] == "InLine") }).await
}

fn last_command(about: &Value) -> &str {
    text(&about["advice"].as_array().unwrap().last().unwrap()["command"])
}

#[tokio::test]
async fn a_job_that_is_short_in_two_pools_runs_once_both_have_grown() {
    let lab = Lab::with_nodes(1).await;
    let (cov, sim) = (lab.pool("cov", json!({"capacity": 1})).await, lab.pool("sim", json!({"capacity": 1})).await);
    let pod = lab.pod_asking("first", &[(&cov, 1), (&sim, 1)], json!({"spec": {"restartPolicy": "Never"}}));
    lab.until_bound(&lab.create(pod.clone()).await).await;
    let (metadata, spec) = (json!({"namespace": lab.id, "name": "run"}), json!({"template": {"spec": pod["spec"]}}));
    let job = lab.create(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})).await;

    let viewer = viewer(&lab).await;
    let about = first_in_line(&lab, &viewer, "job/run").await;
    let page = run(&viewer, &["explain", "job.batch/run", "-n", &lab.id]).await.unwrap();
    assert_contains(&page, &format!("job {}/run has 1 pod: 1 waiting.", lab.id));
    assert_contains(
        &page,
        &format!("pool {} and 1 more unit in pool {} would together be enough", name(&cov), name(&sim)),
    );
    follow(&lab, last_command(&about), "").await;
    lab.until(&job, "the Job to run", |job| job["status"]["ready"] == 1).await;
    assert_eq!(explained(&lab, &viewer, "job/run").await["pools"][1]["holders"][0]["name"], about["name"]);

    lab.api.patch(&job, json!({"spec": {"suspend": true}})).await.unwrap();
    lab.until(&job, "the Job to be suspended", |job| Lab::condition(job, "Suspended")["status"] == "True").await;
    assert_eq!(explained(&lab, &viewer, "jobs/run").await["message"], "It is suspended.");
}

#[tokio::test]
async fn a_rolling_update_on_a_full_pool_ends_once_it_does_not_surge() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 2})).await;
    let template =
        json!({"metadata": {"labels": {"app": "web"}}, "spec": lab.pod_asking("", &[(&pool, 1)], json!({}))["spec"]});
    let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    let metadata = json!({"namespace": lab.id, "name": "web"});
    let web =
        lab.create(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})).await;
    lab.until(&web, "both replicas", |web| web["status"]["availableReplicas"] == 2).await;
    lab.kubectl(&["set", "image", "deployment/web", "main=newer", "-n", &lab.id]).await.unwrap();

    let about = first_in_line(&lab, &viewer(&lab).await, "deployment/web").await;
    assert_eq!(about["advice"].as_array().unwrap().len(), 1, "{about:#}");
    assert_contains(&about["advice"][0]["text"], "maxSurge: 0");
    // The pod's own explanation says the same, also to a reader who may not see Deployments.
    let rules = json!([{"apiGroups": ["", "berth.dev"], "resources": ["*"], "verbs": ["get", "list"]}]);
    let reader = account(&lab, "reader", rules).await;
    until("the role to take effect", || async { run(&reader, &["status"]).await.ok() }).await;
    assert_eq!(explained(&lab, &reader, text(&about["name"])).await["advice"], about["advice"]);

    follow(&lab, last_command(&about), "").await;
    lab.kubectl(&["rollout", "status", "deployment/web", "-n", &lab.id, "--timeout=90s"]).await.unwrap();
}

#[tokio::test]
async fn a_claim_says_what_its_pods_wait_for() {
    let lab = Lab::with_nodes(1).await;
    let (rigs, seat) = (lab.pool("rigs", json!({"capacity": 2})).await, lab.pool("seat", json!({"capacity": 1})).await);
    lab.until_bound(&lab.create(lab.pod_asking("first", &[(&rigs, 1), (&seat, 1)], json!({}))).await).await;
    let (pair, single) =
        (lab.claim("pair", &rigs, json!({"count": 2})).await, lab.claim("single", &rigs, json!({})).await);
    let until_cause = async |claim: &Value, cause: &str| {
        lab.until(claim, cause, |claim| text(&Lab::condition(claim, "Allocated")["message"]).contains(cause)).await
    };
    let viewer = viewer(&lab).await;
    assert_contains(&explained(&lab, &viewer, "claim/pair").await["message"], "when its first pod is bound");

    // The full pool is not the Claim's own.
    let naming = json!({"metadata": {"annotations": {"berth.dev/claims": "single"}}});
    let other = lab.create(lab.pod_asking("other", &[(&seat, 1)], naming)).await;
    until_cause(&single, &format!("pool {} has no free unit", name(&seat))).await;
    lab.api.delete(&other).await.unwrap();
    until_cause(&single, "when its first pod is bound").await;

    // The one free unit is kept for this pod.
    let user = lab.create(lab.pod_claiming("user", "pair", json!({}))).await;
    until_cause(&pair, &format!("pool {} does not have 2 free units", name(&rigs))).await;
    follow(&lab, last_command(&first_in_line(&lab, &viewer, "claim/pair").await), "").await;
    lab.until_bound(&user).await;
}

#[tokio::test]
async fn an_immediate_claim_is_explained_and_a_taint_on_its_device_names_it() {
    let lab = Lab::with_nodes(1).await;
    let (pool, viewer) = (lab.pool("rigs", json!({"capacity": 1})).await, viewer(&lab).await);
    lab.holder("first", &pool, 1).await;
    let immediate = json!({"allocationMode": "Immediate"});
    let bench = lab.claim("bench", &pool, immediate.clone()).await;
    let about = first_in_line(&lab, &viewer, "claim/bench").await;
    assert_eq!((text(&about["kind"]), text(&about["obstacles"][0]["reason"])), ("Claim", "PoolFull"));
    follow(&lab, last_command(&about), "").await;
    lab.until(&bench, "the Claim to get device 1", |claim| claim["status"]["devices"] == json!(["1"])).await;

    let said = lab.berth(&["taint", name(&pool), "broken:NoExecute", "--device", "1"]).await.unwrap();
    assert_contains(said, &format!("1 Claim will keep tainted devices until deleted:\n  {}/bench  device 1;", lab.id));
    let about = explained(&lab, &viewer, "claim/bench").await;
    assert_contains(&about["message"], "has an untolerated taint (broken)");
    assert_contains(&about["advice"][0]["text"], "delete the Claim and make it again");
    lab.api.patch(&pool, json!({"spec": {"capacity": 3}})).await.unwrap();
    lab.api.delete(&bench).await.unwrap();
    lab.until_gone(&bench).await;
    lab.claim("bench", &pool, immediate).await;
    lab.until_bound(&lab.create(lab.pod_claiming("user", "bench", json!({}))).await).await;
}

#[tokio::test]
async fn a_pod_in_a_namespace_that_is_named_like_a_kind_is_still_found() {
    let lab = Lab::shared().await;
    lab.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "jobs"}})).await;
    lab.create(lab.plain_pod("plain", json!({"metadata": {"namespace": "jobs"}}))).await;
    assert_contains(lab.berth(&["explain", "jobs/plain"]).await.unwrap(), "jobs/plain asks for nothing");
}
