//! Objects that were stored under a looser schema, and that Berth cannot decode.

use super::*;

const TOO_MANY: u64 = 9_999_999_999;

/// Changes the kind's versions, and returns those that it had.
async fn redefine(lab: &Lab, plural: &str, change: impl FnOnce(&mut Value)) -> Value {
    let name = format!("{plural}.berth.dev");
    let found = lab.api.get("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", &name).await.unwrap().unwrap();
    let mut versions = found["spec"]["versions"].clone();
    change(&mut versions);
    lab.api.patch(&found, json!({"spec": {"versions": versions}})).await.unwrap();
    found["spec"]["versions"].clone()
}

/// Stores the object while its kind has no schema to speak of.
async fn smuggle(lab: &Lab, kind: &str, metadata: Value, spec: Value) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let strict = redefine(lab, &plural, |versions| versions[0]["schema"]["openAPIV3Schema"] = anything).await;
    let object = json!({"apiVersion": "berth.dev/v1", "kind": kind, "metadata": metadata, "spec": spec});
    let store = async || match lab.api.reread(&object).await.unwrap() {
        Some(_) => lab.api.patch(&object, json!({"spec": spec})).await,
        None => lab.api.create(&object).await,
    };
    let stored = until("the looser schema to take effect", || async { store().await.ok() }).await;
    redefine(lab, &plural, |versions| *versions = strict).await;
    // A change of schema interrupts Berth's watch.
    let is_seen = |line: &str| line.contains("cannot read this object") && line.contains(name(&stored));
    let log = || lab.sandbox.berth().process.log_tail(200);
    until("Berth to see the object", || async { log().lines().any(is_seen).then_some(()) }).await;
    stored
}

async fn status(lab: &Lab) -> Value {
    serde_json::from_str(&lab.berth(&["status", "-o", "json"]).await.unwrap()).unwrap()
}

#[tokio::test]
async fn each_is_named_with_its_field_wherever_the_user_looks_until_it_is_mended() {
    let lab = Lab::private(|_| {}).await;
    lab.node("n1", json!({})).await;
    let pool = lab.pool("seats", json!({"capacity": 1})).await;
    let (seats, id) = (name(&pool), &lab.id);
    lab.holder("first", &pool, 1).await;

    // A Pool that Berth knew, with a pod that it admits by the last spec that it could read.
    smuggle(&lab, "Pool", json!({"name": seats}), json!({"capacity": 2, "releaseDelaySeconds": TOO_MANY})).await;
    let problem = format!("Pool {seats} cannot be decoded at spec.releaseDelaySeconds");
    let edit = format!("kubectl edit pools.berth.dev {seats}");
    let pod = lab.until_refused(&lab.ask("second", &pool, 1).await, &problem).await;
    assert_contains(&Lab::condition(&pod, "PodScheduled")["message"], &edit);
    for arguments in [&["status"][..], &["status", seats], &["explain", "second", "-n", id]] {
        let page = lab.berth(arguments).await.unwrap();
        assert!(page.contains(&problem) && page.contains(&edit), "{page}");
        assert!(!page.contains("no such Pool") && !page.contains("does not exist"), "{page}");
    }
    assert_contains(lab.berth(&["taint", seats, "worn:NoSchedule"]).await.unwrap_err(), &problem);
    assert_eq!(lab.berth(&["untaint", seats, "--all"]).await.unwrap(), "no taint to remove\n");
    follow(&lab, &edit, &format!("s/{TOO_MANY}/9/")).await;
    lab.until_bound(&pod).await;

    // A Claim that Berth has never been able to read.
    let claim =
        smuggle(&lab, "Claim", json!({"namespace": id, "name": "big"}), json!({"pool": seats, "count": TOO_MANY}))
            .await;
    let problem = format!("Claim {id}/big cannot be decoded at spec.count");
    assert_contains(lab.api.create(&lab.pod_claiming("user", "big", json!({}))).await.unwrap_err(), &problem);
    assert_contains(lab.berth(&["explain", "claim/big", "-n", id]).await.unwrap_err(), &problem);
    assert_contains(lab.berth(&["status", seats]).await.unwrap(), &problem);
    lab.api.delete(&claim).await.unwrap();

    // While a Hold cannot be read, its pool's count is unknown.
    let spec =
        json!({"pool": seats, "scope": "Cluster", "device": "2", "holderKind": "Robot", "holder": {"name": "r"}});
    let hold = smuggle(&lab, "Hold", json!({"name": format!("{seats}.2")}), spec).await;
    let found = status(&lab).await["undecodable"].take();
    assert_eq!((found.as_array().unwrap().len(), text(&found[0]["field"])), (1, "spec.holderKind"));
    let pod = lab.until_refused(&lab.ask("third", &pool, 1).await, &format!("Hold {seats}.2 cannot be decoded")).await;
    lab.api.patch(&pool, json!({"spec": {"capacity": 3}})).await.unwrap();
    lab.api.delete(&hold).await.unwrap();
    lab.until_bound(&pod).await;
    assert_eq!(status(&lab).await["undecodable"], json!([]));
}

#[tokio::test]
async fn nothing_is_handed_out_by_a_spec_with_a_field_of_a_later_release() {
    let lab = Lab::private(|_| {}).await;
    lab.node("n1", json!({})).await;
    let (seats, rigs) =
        (lab.pool("seats", json!({"capacity": 2})).await, lab.pool("rigs", json!({"capacity": 1})).await);
    let (holder, claim) = (lab.holder("holder", &seats, 1).await, lab.claim("rig", &rigs, json!({})).await);
    for (plural, object) in [("pools", &seats), ("claims", &claim)] {
        redefine(&lab, plural, |versions| {
            let spec = &mut versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
            spec["properties"]["novel"] = json!({"type": "integer"});
        })
        .await;
        let set =
            async || lab.api.patch(object, json!({"spec": {"novel": 1}})).await.unwrap()["spec"]["novel"].as_i64();
        until("the later schema", set).await;
        let is_seen = |line: &str| line.contains("spec.novel") && line.contains(name(object));
        until("Berth to see it", || async { lab.sandbox.berth().process.log().lines().any(is_seen).then_some(()) })
            .await;
    }

    lab.finish(&holder).await;
    let pods = [lab.ask("asker", &seats, 1).await, lab.create(lab.pod_claiming("user", "rig", json!({}))).await];
    for pod in &pods {
        lab.until_refused(pod, "spec.novel (this release of Berth does not know that field); finish upgrading").await;
    }
    assert_eq!(lab.holds(&seats).await[0]["spec"]["holder"]["name"], "holder", "it might have needed a reset");
    for (object, pod) in [&seats, &claim].into_iter().zip(&pods) {
        lab.api.patch(object, json!({"spec": {"novel": null}})).await.unwrap();
        lab.until_bound(pod).await;
    }
    lab.until_holds(&seats, 1).await;
}
