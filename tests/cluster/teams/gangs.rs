//! Gangs, with the real Job controller.

use berth::sandbox::RUN_SECONDS;

use super::*;

fn job(lab: &Lab, job: &str, pool: &Value, annotations: Value, spec: Value) -> Value {
    let pod =
        lab.pod_asking("", &[(pool, 1)], merged(annotated(annotations), json!({"spec": {"restartPolicy": "Never"}})));
    let template = json!({"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]});
    let spec = merged(json!({"parallelism": 4, "completions": 4, "template": template}), spec);
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": lab.id, "name": job}, "spec": spec})
}

async fn pods(lab: &Lab, labels: &str) -> Vec<Value> {
    lab.api.list("v1", "Pod", &lab.id, labels).await.unwrap()
}

fn is_running(pod: &&Value) -> bool {
    pod["status"]["phase"] == "Running"
}

/// One of a gang of two, not yet created.
fn member(lab: &Lab, pod: &str, pool: &Value) -> Value {
    lab.pod_asking(pod, &[(pool, 1)], annotated(json!({"berth.dev/gang": "g", "berth.dev/gang-size": "2"})))
}

/// A gang's pods end only once all four run, as those of an MPI job do. So a gang that is left in part hangs.
#[tokio::test]
async fn ten_gangs_and_single_pods_all_finish_on_six_seats_across_kills() {
    let lab = Lab::private(|options| options.controller_manager_flags = Some(Vec::new())).await;
    lab.node("n", json!({})).await;
    let pools = [
        lab.pool("late", json!({"capacity": 6})).await,
        lab.pool("early", json!({"capacity": 6, "assign": "BeforeScheduling"})).await,
    ];
    let mut jobs = Vec::new();
    for (way, pool) in pools.iter().enumerate() {
        let singles = json!({"parallelism": 2, "completions": 12});
        jobs.push(lab.create(job(&lab, &format!("singles-{way}"), pool, json!({RUN_SECONDS: "0.2"}), singles)).await);
        for number in 0..10 {
            let mode = json!({"completionMode": if number % 2 == 0 { "Indexed" } else { "NonIndexed" }});
            jobs.push(
                lab.create(job(&lab, &format!("mpi-{way}-{number}"), pool, json!({"berth.dev/gang-size": "4"}), mode))
                    .await,
            );
        }
    }
    for done in 0..20 {
        let whole = until("a whole gang to run", || async {
            let all = pods(&lab, "berth.dev/gang").await;
            let running = || all.iter().filter(is_running);
            let of_its_job = |pod: &Value| {
                Vec::from_iter(
                    running()
                        .filter(|other| {
                            other["metadata"]["labels"]["job-name"] == pod["metadata"]["labels"]["job-name"]
                        })
                        .cloned(),
                )
            };
            running().map(of_its_job).find(|gang| gang.len() == 4)
        })
        .await;
        for pod in &whole {
            lab.finish(pod).await;
        }
        if [4, 11].contains(&done) {
            lab.sandbox.berth().process.restart().unwrap();
        }
    }
    for job in &jobs {
        let job = lab.until(job, "it to complete", |job| Lab::condition(job, "Complete")["status"] == "True").await;
        assert!(job["status"]["failed"].is_null(), "{}", name(&job));
    }
    assert_eq!(pods(&lab, "berth.dev/gang").await.len(), 80);
}

#[tokio::test]
async fn a_named_gang_waits_for_its_last_pod_and_a_failed_one_is_replaced_alone() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 3})).await;
    let gang = json!({"berth.dev/gang": "mpi", "berth.dev/gang-size": "3"});
    let launcher = lab.create(lab.pod_asking("launcher", &[(&pool, 1)], annotated(gang.clone()))).await;
    assert!(is_gated(&launcher));
    assert_contains(lab.berth(&["explain", "-n", &lab.id, "launcher"]).await.unwrap(), "lacks 2");
    lab.finish(&lab.holder("passer-by", &pool, 3).await).await;

    let workers = lab.create(job(&lab, "workers", &pool, gang, json!({"parallelism": 2, "completions": 2}))).await;
    lab.finish(&lab.until_bound(&launcher).await).await;
    let two_running = || {
        until("both workers to run", || async {
            Some(Vec::from_iter(pods(&lab, "job-name").await.iter().filter(is_running).cloned()))
                .filter(|all| all.len() == 2)
        })
    };
    lab.api.patch_status(&two_running().await[0], json!({"phase": "Failed"})).await.unwrap();
    for pod in two_running().await {
        lab.finish(&pod).await;
    }
    lab.until(&workers, "it to complete", |job| job["status"]["succeeded"] == 2).await;
}

#[tokio::test]
async fn a_gang_that_starts_in_part_gives_its_units_back() {
    for assign in ["AtBind", "BeforeScheduling"] {
        let lab = Lab::with_nodes(1).await;
        let pool = lab.pool("seats", json!({"capacity": 2, "assign": assign, "startSeconds": 3})).await;
        let member = |pod| member(&lab, pod, &pool);
        // With any other obstacle, Berth holds the whole gang back if the scheduler happens to refuse this pod first.
        let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "none"}}});
        let affinity = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        let able = lab.create(member("able")).await;
        lab.create(merged(member("stuck"), json!({"spec": {"affinity": affinity}}))).await;
        lab.until_event(&able, "GangNotStarted", "gang of 2").await;
        lab.api.patch(&pool, json!({"spec": {"startSeconds": 900}})).await.unwrap();
        lab.holder("next", &pool, 2).await;
    }
}

#[tokio::test]
async fn mistakes_are_refused_and_a_schedulers_own_gang_is_warned_of() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 2})).await;
    for (annotations, cause) in [
        (json!({"berth.dev/gang": "g"}), "needs berth.dev/gang-size"),
        (json!({"berth.dev/gang-size": "4"}), "needs a controller"),
        (json!({"berth.dev/gang": "g", "berth.dev/gang-size": "four"}), "a number of pods"),
    ] {
        assert_contains(
            lab.api.create(&lab.pod_asking("p", &[(&pool, 1)], annotated(annotations))).await.unwrap_err(),
            cause,
        );
    }
    let (file, labels) =
        (lab.sandbox.plane().unused_file("grouped", "json"), json!({"scheduling.x-k8s.io/pod-group": "g"}));
    std::fs::write(&file, lab.pod_asking("p", &[(&pool, 1)], json!({"metadata": {"labels": labels}})).to_string())
        .unwrap();
    assert_contains(
        lab.kubectl(&["create", "--warnings-as-errors", "-f", file.to_str().unwrap()]).await.unwrap_err(),
        "bound in part",
    );
}

#[tokio::test]
async fn a_gang_preempts_for_all_its_members_and_no_more() {
    for assign in ["AtBind", "BeforeScheduling"] {
        let lab = Lab::with_nodes(1).await;
        let pool = lab.pool("seats", json!({"capacity": 3, "assign": assign, "preemption": "LowerPriority"})).await;
        for pod in ["low-1", "low-2", "low-3"] {
            let low = json!({"metadata": {"labels": {"low": ""}}, "spec": {"terminationGracePeriodSeconds": 0}});
            lab.until_bound(&lab.create(lab.pod_asking(pod, &[(&pool, 1)], low)).await).await;
        }
        let urgent = lab.ranked(1_000).await;
        let members = ["a", "b"].map(|pod| lab.create(merged(member(&lab, pod, &pool), urgent.clone())));
        for pod in futures::future::join_all(members).await {
            lab.until_bound(&pod).await;
            lab.until_event(&pod, "Allocated", "by preemption").await;
        }
        assert_eq!(
            pods(&lab, "low").await.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).count(),
            1
        );
    }
}

#[tokio::test]
async fn a_lost_members_seat_is_kept_for_its_replacement() {
    for assign in ["AtBind", "BeforeScheduling"] {
        let lab = Lab::with_nodes(1).await;
        let pool = lab.pool("seats", json!({"capacity": 2, "assign": assign})).await;
        let (lost, other) =
            (lab.create(member(&lab, "lost", &pool)).await, lab.create(member(&lab, "other", &pool)).await);
        for pod in [&lost, &other] {
            lab.until(pod, "it to run", |pod| is_running(&pod)).await;
        }
        let rival = lab.ask("rival", &pool, 1).await;
        until_waiting(&lab, &pool, 1).await;
        lab.api.patch_status(&lost, json!({"phase": "Failed"})).await.unwrap();
        lab.until_holds(&pool, 1).await;
        let replacement = lab.until_bound(&lab.create(member(&lab, "replacement", &pool)).await).await;
        assert_eq!(node_of(&lab.reread(&rival).await), "");
        lab.finish(&replacement).await;
        lab.until_bound(&rival).await;
    }
}

#[tokio::test]
async fn a_gang_runs_on_a_booked_claim_from_its_time() {
    let lab = Lab::with_nodes(2).await;
    let pool = lab.pool("rigs", json!({"capacity": 2, "shareable": true, "maxBookingDays": 1})).await;
    let (booking, start) = book_soon(&lab, &pool, 2).await;
    let annotations = json!({"berth.dev/gang": "g", "berth.dev/gang-size": "2", "berth.dev/claims": name(&booking)});
    let members = ["a", "b"].map(|pod| lab.create(lab.plain_pod(pod, annotated(annotations.clone()))));
    for pod in futures::future::join_all(members).await {
        assert_eq!(devices(&lab.until_bound(&pod).await, &pool), "0,1");
        assert!(Timestamp::now() >= start);
    }
}
