//! A backup and its restore, made as Velero makes them. Velero itself does not run.

use super::*;

/// What Velero would create for the object, unless it leaves that out.
fn restored(object: &Value) -> Option<Value> {
    let cleared = json!({"uid": null, "resourceVersion": null, "generation": null, "creationTimestamp": null,
        "managedFields": null, "ownerReferences": null, "labels": {"velero.io/restore-name": "r"}});
    let spec = if object["kind"] == "Pod" { json!({"nodeName": null, "priority": null}) } else { json!({}) };
    (object["metadata"]["labels"]["velero.io/exclude-from-backup"] != "true")
        .then(|| merged(object.clone(), json!({"metadata": cleared, "spec": spec, "status": null})))
}

#[tokio::test]
async fn a_restore_loses_no_pod_and_revives_nothing_that_had_ended() {
    let lab = Lab::with_nodes(1).await;
    lab.create(config_map(&lab.id, "site", json!({"server": "a.lab"}))).await;
    let rigs = json!({"devices": [{"name": "broken"}, {"name": "a"}, {"name": "b"}, {"name": "c"}], "parametersRef": {"namespace": lab.id, "name": "site"}});
    let (rigs, seats) =
        (lab.pool("rigs", rigs).await, lab.pool("seats", json!({"tokens": 5, "assign": "BeforeScheduling"})).await);
    let taint = json!({"pool": name(&rigs), "taint": {"key": "worn", "effect": "NoSchedule", "device": "broken"}});
    let taint = lab.create(json!({"apiVersion": "berth.dev/v1", "kind": "PoolTaint", "metadata": {"name": lab.unique("worn")}, "spec": taint})).await;
    let ended = lab.claim("ended", &rigs, json!({"allocationMode": "Immediate", "holdSeconds": 1})).await;
    let bench = lab.claim("bench", &rigs, json!({})).await;
    let pods = [
        lab.holder("rig", &rigs, 1).await,
        lab.until_bound(&lab.create(lab.pod_claiming("sharer", "bench", json!({}))).await).await,
        lab.holder("seated", &seats, 3).await,
        lab.waiter("waiting", &seats, 3).await,
    ];
    lab.until(&ended, "its end to be noted", |claim| {
        Lab::condition(claim, "Allocated")["reason"] == "Expired"
            && claim["metadata"]["annotations"]["berth.dev/ends-at"].is_string()
    })
    .await;
    assert!(lab.until_holds(&rigs, 2).await.iter().all(|hold| restored(hold).is_none()));

    let mut backup = Vec::new();
    for object in pods.iter().chain([&bench, &ended, &rigs, &seats, &taint]) {
        backup.extend(restored(&lab.reread(object).await));
    }
    for object in pods.iter().rev().chain([&bench, &ended, &rigs, &seats, &taint]) {
        lab.api.delete(object).await.unwrap();
        lab.until_gone(object).await;
    }
    let fresh =
        lab.pod_asking("fresh", &[(&seats, 1)], json!({"metadata": {"labels": {"velero.io/restore-name": "r"}}}));
    until("Berth to miss the pools", || async { lab.api.dry_run(&fresh).await.err() }).await;
    for object in &backup {
        if object["kind"] == "PoolTaint" {
            lab.until_refused(&pods[0], "was just restored").await;
        }
        lab.create(object.clone()).await;
    }

    for (pod, pool) in pods.iter().zip([&rigs, &rigs, &seats]) {
        let again = lab.until_bound(pod).await;
        assert_eq!(again["spec"]["containers"], pod["spec"]["containers"]);
        assert_ne!(devices(&again, pool), "broken");
    }
    let ended =
        lab.until(&ended, "its status", |claim| Lab::condition(claim, "Allocated")["reason"] == "Expired").await;
    assert_contains(&Lab::condition(&ended, "Allocated")["message"], "before it was restored");
    assert_eq!(lab.holds(&rigs).await.len(), 2);
    lab.finish(&pods[2]).await;
    lab.until_bound(&pods[3]).await;
}
