//! `berth supervise` with a script in place of kube-scheduler, to choose its release and its end.

use super::*;

/// The script says that it is `ahead` minor releases from the cluster, and otherwise does `body`.
async fn supervise(lab: &Lab, ahead: i32, body: &str) -> Replica {
    let version: Value = serde_json::from_str(&lab.kubectl(&["get", "--raw=/version"]).await.unwrap()).unwrap();
    let minor = text(&version["gitVersion"]).split('.').nth(1).unwrap().parse::<i32>().unwrap() + ahead;
    let plane = lab.sandbox.plane();
    let script = plane.unused_file("pretend-scheduler", "sh");
    // Written by a child: an executable that this process has open for writing cannot be run.
    let content = format!("#!/bin/sh\n[ \"$1\" = --version ] && echo Kubernetes v1.{minor}.0 && exit\n{body}\n");
    let write = Command::new("/bin/sh")
        .args(["-c", r#"rm "$1"; printf %s "$0" >"$1"; chmod +x "$1""#, &content])
        .arg(&script)
        .output();
    outcome(write.await).unwrap();
    let probe_port = free_port().unwrap();
    let flags = [
        "supervise".into(),
        format!("--kubeconfig={}", plane.kubeconfig().display()),
        format!("--berth-addr=127.0.0.1:{}", lab.sandbox.berth().probe_port),
        format!("--probe-addr=127.0.0.1:{probe_port}"),
        "--".into(),
        script.display().to_string(),
    ];
    let process = Process::start(BERTH.as_ref(), flags, &[("PATH", "/bin:/usr/bin")], script.with_extension("log"));
    Replica { process: process.unwrap(), webhook_port: 0, extender_port: 0, probe_port }
}

#[tokio::test]
async fn an_older_scheduler_runs_and_is_reported() {
    let supervisor = supervise(&Lab::shared().await, -2, "exec sleep 600").await;
    supervisor.ready().await.unwrap();
    assert_eq!(metric(&supervisor, "berth_scheduler_version_skew").await, -2.0);
    assert_contains(supervisor.process.log(), "Kubernetes does not support that");
}

#[tokio::test]
async fn a_newer_scheduler_or_one_that_ends_fails_the_container() {
    let lab = Lab::shared().await;
    for (ahead, cause) in
        [(1, "set the kube-scheduler image's tag to v1."), (0, "kube-scheduler stopped (exit status: 7)")]
    {
        let Replica { process, .. } = supervise(&lab, ahead, "exit 7").await;
        assert!(!until("the supervisor to exit", || async { process.exit_status() }).await.success());
        assert_contains(process.log_tail(1), cause);
    }
}
