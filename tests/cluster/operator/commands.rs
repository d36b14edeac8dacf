//! `berth status` and `berth explain`.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use super::*;

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[tokio::test]
async fn a_reader_sees_the_shortage_and_the_advice_ends_it() {
    let Shortage { lab, pool, stuck, urgent, .. } = Shortage::on(Lab::shared().await).await;
    let (viewer, id) = (viewer(&lab).await, &lab.id);
    let json = async |arguments: &[&str]| {
        let printed = run(&viewer, &[arguments, &["-o", "json"]].concat()).await.unwrap();
        assert!(!printed.contains(|c: char| c.is_control() && c != '\n'), "{printed:?}");
        serde_json::from_str::<Value>(&printed).unwrap()
    };

    let report = json(&["status", &format!("pool.berth.dev/{}", name(&pool))]).await["pools"][0].take();
    assert_eq!(
        report["units"],
        json!({"capacity": 3, "used": 2, "resting": 0, "failed": 0, "uncounted": 0, "stuck": 1, "nodeless": 0, "tainted": 1, "free": 0})
    );
    assert_eq!(column(&report["holders"], "name"), json!(["stuck", "healthy"]));
    assert_eq!(report["holders"][0]["devices"], json!([devices(&stuck, &pool)]));
    let hold = lab.holds(&pool).await.into_iter().find(|hold| hold["spec"]["holder"]["name"] == "stuck").unwrap();
    assert_eq!(report["holders"][0]["heldSince"], hold["metadata"]["creationTimestamp"]);
    assert_eq!(column(&report["waiting"], "name"), json!(["urgent", "patient"]));
    assert_eq!(report["taints"][0]["value"], pool["spec"]["taints"][0]["value"]);
    assert_eq!(json(&["status", name(&pool), "-n", "default"]).await["pools"][0]["holders"], json!([]));

    let page = run(&viewer, &["status"]).await.unwrap();
    assert_contains(&page, &format!("STUCK: {id}-down is unreachable"));
    assert_contains(&page, r"example.com/broken=\u{1b}[2J\u{9b}");
    assert!(!page.contains(|c: char| c.is_control() && c != '\n'), "{page:?}");
    let page = run(&viewer, &["explain", &format!("{id}/patient")]).await.unwrap();
    assert_contains(page, &format!("2nd of 2 for {}, behind {id}/urgent (priority 9).", name(&pool)));

    let about = json(&["explain", "pod/urgent", "-n", id]).await;
    assert_eq!((&about["state"], &about["asks"][0]["place"]), (&json!("InLine"), &json!(1)));
    let advised: Vec<&str> = text(&about["advice"][0]["command"]).split(' ').skip(1).collect();
    lab.kubectl(&advised).await.unwrap();
    let urgent = lab.until_bound(&urgent).await;
    let holds = format!("Device {} of {}.", devices(&urgent, &pool), name(&pool));
    assert_contains(run(&viewer, &["explain", "urgent", "-n", id]).await.unwrap(), &holds);
}

#[tokio::test]
async fn a_pending_eviction_is_listed_until_its_taint_is_lifted() {
    let lab = Lab::shared().await;
    lab.node("up", json!({})).await;
    let pool = lab.pool("rigs", json!({"capacity": 1})).await;
    let grace = json!({"key": "hot", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 3_600});
    lab.until_bound(
        &lab.create(lab.pod_asking("soak", &[(&pool, 1)], json!({"spec": {"tolerations": [grace]}}))).await,
    )
    .await;
    let (metadata, taint) = (json!({"name": lab.unique("hot")}), json!({"key": "hot", "effect": "NoExecute"}));
    let spec = json!({"pool": name(&pool), "taint": taint});
    let taint = lab
        .create(json!({"apiVersion": "berth.dev/v1", "kind": "PoolTaint", "metadata": metadata, "spec": spec}))
        .await;
    let evictions = async || {
        let printed = lab.berth(&["status", name(&pool), "-o", "json"]).await.unwrap();
        serde_json::from_str::<Value>(&printed).unwrap()["pools"][0]["evictions"].take()
    };

    let since: jiff::Timestamp = text(&taint["metadata"]["creationTimestamp"]).parse().unwrap();
    let at = since + Duration::from_secs(3_600);
    assert_eq!(
        evictions().await,
        json!([{"namespace": lab.id, "name": "soak", "device": "0", "taint": "hot", "at": at}])
    );
    assert_contains(lab.berth(&["explain", "soak", "-n", &lab.id]).await.unwrap(), "device 0 has the taint hot");
    lab.api.delete(&taint).await.unwrap();
    assert_eq!(evictions().await, json!([]));
}

#[tokio::test]
async fn a_watch_reports_each_change_and_ends_with_its_reader() {
    let Shortage { lab, pool, healthy, .. } = Shortage::on(Lab::shared().await).await;
    let mut watch = command(BERTH, &viewer(&lab).await, &["status", name(&pool), "-w", "-o", "json"]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut until_line = async |expected: Value| loop {
        let line = timeout(Duration::from_secs(90), lines.next_line()).await.unwrap().unwrap().unwrap();
        if column(&serde_json::from_str::<Value>(&line).unwrap()["pools"][0]["waiting"], "name") == expected {
            return;
        }
    };
    until_line(json!(["urgent", "patient"])).await;
    lab.finish(&healthy).await;
    until_line(json!(["patient"])).await;

    drop(lines);
    lab.waiter("late", &pool, 1).await;
    assert!(timeout(Duration::from_secs(90), watch.wait()).await.unwrap().unwrap().success());
}

#[tokio::test]
async fn contexts_work_as_in_kubectl_and_errors_name_the_fix() {
    let lab = Lab::shared().await;
    let pool = lab.pool("seats", json!({"capacity": 1})).await;
    lab.create(lab.pod_asking("gated-one", &[(&pool, 1)], json!({"spec": {"schedulingGates": [{"name": "review"}]}})))
        .await;
    let viewer = viewer(&lab).await;
    let context = json!({"cluster": "sandbox", "user": "sandbox", "namespace": lab.id});
    let second = lab.sandbox.dir().join(lab.unique("contexts"));
    std::fs::write(&second, json!({"contexts": [{"name": "team", "context": context}]}).to_string()).unwrap();
    let both = PathBuf::from(std::env::join_paths([&viewer, &second]).unwrap());

    for arguments in [["explain", "gated-one", "--context", "team"], ["--context", "team", "explain", "gated-one"]] {
        assert_contains(run(&both, &arguments).await.unwrap(), "A scheduling gate holds it back.");
    }
    let nobody = account(&lab, "nobody", json!([])).await;
    let closed = lab.sandbox.plane().write_kubeconfig(&lab.unique("closed"), free_port().unwrap(), "none").unwrap();
    let elsewhere = format!("no pod gated-one in namespace default; try -n {}", lab.id);
    for (kubeconfig, arguments, fix) in [
        (&both, &["explain", "gated-one"][..], elsewhere.as_str()),
        (&both, &["explain", "service/web", "-n", "shop"], "write NAME or pod/NAME"),
        (&both, &["explain", "deploy/web", "-n", "shop"], "there is no deployment web in namespace shop"),
        (&both, &["explain", "claims.berth.dev/rig"], "there is no claim rig in namespace default"),
        (&both, &["explain", "Web"], "lower-case letters"),
        (&both, &["status", "--context", "typo"], "kubectl config get-contexts"),
        (&both, &["status", "typo"], "there is no pool typo"),
        (&both, &["status", "typo", "--watch"], "there is no pool typo"),
        (&nobody, &["status"], "--clusterrole=berth-user"),
        (&nobody, &["status", "--watch"], "--clusterrole=berth-user"),
        (&closed, &["status", "--watch"], "no answer from the API server"),
    ] {
        assert_contains(timeout(Duration::from_secs(90), run(kubeconfig, arguments)).await.unwrap().unwrap_err(), fix);
    }
}
