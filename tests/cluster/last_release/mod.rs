//! Beside the first release, and after it. The script `run` builds that release for the tests that need it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use berth::sandbox::RUN_SECONDS;
use futures::StreamExt;

use crate::faults::witness::Witness;
use crate::support::*;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/last_release/stored.json");
const PODS: usize = 120;

fn old_program() -> PathBuf {
    std::env::var_os("BERTH_LAST_RELEASE").expect("run tests/cluster/last_release/run").into()
}

fn anywhere(more: Value) -> Value {
    merged(json!({"spec": {"nodeSelector": null}}), more)
}

/// It offers every node, as the configuration that the first release printed has it.
fn old_scheduler(lab: &Lab, extender: &Replica) -> Process {
    let mut config = lab.sandbox.scheduler_config(extender);
    config["profiles"][0]["percentageOfNodesToScore"] = 100.into();
    config["profiles"] = json!([config["profiles"][0]]);
    lab.sandbox.plane().start_scheduler(&config).unwrap()
}

async fn until_leading(replica: &Replica) {
    replica.ready().await.unwrap();
    until("the replica to lead", || async { (metric(replica, "berth_leader").await == 1.0).then_some(()) }).await;
}

async fn serve_side_by_side(old_leads: bool) {
    let lab = Lab::private(|options| {
        (options.nodes, options.scheduler, options.guard_holds) = (3, false, false);
        options.serve_flags.push("--line-front=4".into());
    })
    .await;
    let (plane, new) = (lab.sandbox.plane(), lab.sandbox.berth());
    until_leading(new).await;
    let old = Replica::start(plane, &old_program(), &plane.kubeconfig(), &[]).unwrap();
    if old_leads {
        new.process.kill();
        until_leading(&old).await;
        new.process.restart().unwrap();
    }
    tokio::try_join!(old.ready(), new.ready()).unwrap();

    let (witness, mut pools) = (Witness::start(&lab).await, Vec::new());
    for (pool, spec) in [
        ("seats", json!({"capacity": 3})),
        ("quota", json!({"capacity": 2, "scope": "Node", "maxPerNamespace": 3})),
        ("hosts", json!({"capacity": 1, "countPer": "Node"})),
        ("shared", json!({"capacity": 2, "shareable": true})),
    ] {
        pools.push(lab.pool(pool, spec).await);
        witness.judge(&pools[pools.len() - 1]);
    }
    lab.claim("team", &pools[3], json!({"count": 2})).await;
    // Both schedulers go for every pod, one through each release.
    let _schedulers = [old_scheduler(&lab, &old), old_scheduler(&lab, new)];
    let create = |at: usize| {
        let more = anywhere(json!({"metadata": {"annotations": {RUN_SECONDS: format!("0.{}", at % 5)}}}));
        lab.create(match at % 6 {
            3 => lab.pod_claiming(&format!("p{at}"), "team", more),
            kind => lab.pod_asking(&format!("p{at}"), &[(&pools[kind % 4], 1 + u32::from(kind == 4))], more),
        })
    };
    let pods: Vec<Value> = futures::stream::iter(0..PODS).map(create).buffered(4).collect().await;
    for pod in &pods {
        assert!(witness.sees_bound(name(pod), Duration::from_secs(300)).await, "{}", lab.reread(pod).await);
    }
    for pool in &pools {
        lab.until_holds(pool, 0).await;
    }
    let tally = witness.verdict(&lab).await.unwrap();
    let gated = pods.iter().filter(|pod| is_gated(pod)).count();
    let bound = "berth_binds_total{result=\"bound\"";
    let by_each = [metric(&old, bound).await, metric(new, bound).await];
    println!("the old release leads: {old_leads}; {tally:?}; {gated} gated; binds by old and new: {by_each:?}");
    assert!(tally.pods == PODS && gated > 0 && by_each.iter().all(|binds| *binds > 0.0));
    assert_eq!(metric(&old, "berth_leader").await == 1.0, old_leads);
}

#[tokio::test]
#[ignore = "needs the first release, which tests/cluster/last_release/run builds"]
async fn replicas_of_both_releases_serve_exactly_whichever_leads() {
    serve_side_by_side(true).await;
    serve_side_by_side(false).await;
    if std::env::var_os("BERTH_REGENERATE").is_some() {
        std::fs::write(STORED, format!("{:#}\n", json!(store_objects().await))).unwrap();
    }
}

/// Has the first release fill one pool of each sort, and returns the objects as they are then.
async fn store_objects() -> Vec<Value> {
    let lab =
        Lab::private(|options| (options.berth, options.nodes, options.kubelets) = (old_program(), 1, false)).await;
    let object =
        |kind, metadata, spec| json!({"apiVersion": "berth.dev/v1", "kind": kind, "metadata": metadata, "spec": spec});
    let rig = json!({"name": "Rig_A", "attributes": {"model": "x"}});
    let mut pools = Vec::new();
    for (pool, spec) in [
        ("slots", json!({"capacity": 1, "scope": "Node", "maxPerNamespace": 1})),
        ("hosts", json!({"capacity": 1, "countPer": "Node"})),
        ("rigs", json!({"devices": [rig], "shareable": true})),
    ] {
        pools.push(lab.create(object("Pool", json!({"name": pool}), spec)).await);
    }
    lab.create(object("Claim", json!({"namespace": "default", "name": "bench"}), json!({"pool": "rigs"}))).await;
    let more = anywhere(json!({"metadata": {"namespace": "default", "annotations": {"berth.dev/claims": "bench"}}}));
    let ask = |pod| lab.create(lab.pod_asking(pod, &[(&pools[0], 1), (&pools[1], 1)], more.clone()));
    lab.until_bound(&ask("holder").await).await;
    lab.until_refused(&ask("waiter").await, "slots").await;
    lab.until(&pools[0], "its status", |pool| pool["status"]["waiting"] == 1).await;
    let mut objects = lab.api.list("v1", "Pod", "default", "").await.unwrap();
    objects.iter_mut().for_each(|pod| (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into()));
    for kind in ["Pool", "Claim", "Hold"] {
        objects.extend(lab.api.list("berth.dev/v1", kind, "", "").await.unwrap());
    }
    objects.iter_mut().for_each(|object| drop(object["metadata"].as_object_mut().unwrap().remove("managedFields")));
    objects
}

#[tokio::test]
async fn objects_that_the_first_release_stored_open_whole_and_are_served() {
    let lab = Lab::on(crate::faults::bare_sandbox().await).await;
    lab.create(berth::sandbox::pretend_node("node-1")).await;
    let (mut uids, mut made) = (HashMap::<String, String>::new(), HashMap::new());
    for stored in serde_json::from_str::<Vec<Value>>(&std::fs::read_to_string(STORED).unwrap()).unwrap() {
        // The API server gives new UIDs, and objects refer only to those before them.
        let renamed = uids.iter().fold(stored.to_string(), |json, (old, new)| json.replace(old, new));
        let stored: Value = serde_json::from_str(&renamed).unwrap();
        let mut object = merged(stored.clone(), json!({"metadata": {"resourceVersion": null, "uid": null}}));
        // Policy admits no pod that is bound already.
        let node = object["spec"].as_object_mut().unwrap().remove("nodeName").filter(|_| stored["kind"] == "Pod");
        if stored["kind"] == "Hold" {
            object["spec"] = stored["spec"].clone();
        }
        let mut object = lab.create(object).await;
        if let Some(node) = node {
            let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name(&object)}, "target": {"name": node}});
            lab.api.post(&object, "binding", &binding).await.unwrap();
        }
        if stored["status"].is_object() {
            object = lab.api.patch_status(&object, stored["status"].clone()).await.unwrap();
        }
        assert_eq!(object["spec"], stored["spec"]);
        // The fields of a pod's status depend on the release of Kubernetes.
        assert!(stored["kind"] == "Pod" || object["status"] == stored["status"], "{object}");
        uids.insert(text(&stored["metadata"]["uid"]).into(), text(&object["metadata"]["uid"]).into());
        made.insert(name(&object).to_owned(), object);
    }

    let berth = lab.sandbox.berth();
    berth.process.restart().unwrap();
    until_leading(berth).await;
    let totals =
        ["berth_pool_used_units", "berth_uncounted_units", "berth_waiting_pods{namespace=\"default\",pool=\"slots\""];
    assert_eq!(futures::future::join_all(totals.map(|series| metric(berth, series))).await, [3.0, 0.0, 1.0]);
    let _scheduler = old_scheduler(&lab, berth);
    lab.finish(&made["holder"]).await;
    assert_eq!(devices(&lab.until_bound(&made["waiter"]).await, &made["rigs"]), "Rig_A");
}

#[tokio::test]
async fn what_an_earlier_release_would_misread_is_refused_until_its_pods_are_gone() {
    let lab = Lab::private(|options| (options.guard_holds, options.scheduler) = (true, false)).await;
    let pool = |spec| json!({"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": {"name": "new"}, "spec": spec});
    let replica = |pod, labels| {
        let labels = merged(json!({"app.kubernetes.io/name": "berth"}), labels);
        lab.create(lab.plain_pod(pod, json!({"metadata": {"namespace": "berth-system", "labels": labels}})))
    };
    let shipped: Value = serde_saphyr::from_str(include_str!("../../../manifests/base/deployment.yaml")).unwrap();
    replica("todays", shipped["spec"]["template"]["metadata"]["labels"].clone()).await;
    let earlier = lab.pool("earlier", json!({"tokens": 5})).await;

    let (evicted, running) = (replica("evicted", json!({})).await, replica("running", json!({})).await);
    lab.api.patch_status(&evicted, json!({"phase": "Failed"})).await.unwrap();
    let gated = lab.plain_pod("gated", json!({"spec": {"schedulingGates": [{"name": "berth.dev/assign"}]}}));
    let annotated = lab.plain_pod("annotated", json!({"metadata": {"annotations": {"berth.dev/units": "none=0"}}}));
    let claim = json!({"apiVersion": "berth.dev/v1", "kind": "Claim", "metadata": {"namespace": lab.id, "name": "c"}, "spec": {"pool": "p", "holdSeconds": 1}});
    let novelties = [
        claim,
        annotated,
        pool(json!({"tokens": 5})),
        pool(json!({"capacity": 5, "assign": "BeforeScheduling"})),
        pool(json!({"capacity": 5, "outside": {"server": "a", "feature": "b"}})),
        gated,
    ];
    for object in &novelties {
        let names_it =
            |error: &anyhow::Error| error.to_string().contains("pod running runs an earlier release of Berth");
        until("the policy", || async { lab.api.dry_run(object).await.err().filter(names_it) }).await;
    }
    let plain = lab.pool("plain", json!({"capacity": 5})).await;
    let converted = lab.api.patch(&plain, json!({"spec": {"capacity": null, "tokens": 5}})).await;
    assert_contains(converted.unwrap_err(), "does not know tokens");
    lab.api.patch(&earlier, json!({"spec": {"tokens": 6}})).await.unwrap();

    lab.api.delete(&running).await.unwrap();
    for object in &novelties {
        until("the rollout to end", || async { lab.api.dry_run(object).await.ok() }).await;
    }
}
