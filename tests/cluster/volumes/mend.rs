//! `berth mend-volumes`, on volumes as version 0.1.0 left them.

use super::*;

const ZONE_A: &str = "eu-west-1a";

/// Creates the volume and a claim, and waits for the real controller to bind them.
async fn claimed(lab: &Lab, volume: Value) -> Value {
    let volume = lab.create(volume).await;
    let claim = lab.create(merged(bound_claim(lab, &volume), json!({"metadata": {"annotations": null}}))).await;
    lab.until(&claim, "the claim to be bound", |claim| claim["status"]["phase"] == "Bound").await;
    lab.reread(&volume).await
}

async fn stranded_pod(lab: &Lab, node: &Value, volume: &Value) -> Value {
    let pod = lab.create(pod_on(lab, name(node), name(volume))).await;
    lab.until(&pod, "the pod to be stranded", is_kept_away).await
}

/// A new pod, because a scheduler may take minutes to look at a stranded one again.
async fn assert_placed_anew(lab: &Lab, pod: &Value) {
    lab.api.delete_with(pod, json!({"gracePeriodSeconds": 0})).await.unwrap();
    let metadata = json!({"name": format!("{}-again", name(pod)), "namespace": lab.id});
    let spec = merged(pod["spec"].clone(), json!({"nodeName": null}));
    lab.until_bound(&lab.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await)
        .await;
}

/// Runs the lines of `text` that are kubectl commands, in the sandbox's folder.
async fn follow(lab: &Lab, text: &str) {
    let commands: Vec<&str> = text
        .lines()
        .map(|line| line.trim_start_matches(['#', ' ']))
        .filter(|line| line.starts_with("kubectl "))
        .collect();
    assert!(!commands.is_empty(), "{text}");
    let sandbox = &lab.sandbox;
    let mut shell = tokio::process::Command::new("/bin/sh");
    shell.env_clear().env("PATH", sandbox.options().binaries.path("kubectl").parent().unwrap());
    shell.env("HOME", sandbox.dir()).env("KUBECONFIG", sandbox.kubeconfig()).current_dir(sandbox.dir());
    outcome(shell.args(["-ec", &commands.join("\n")]).output().await).unwrap();
}

#[tokio::test]
async fn stranded_volumes_are_listed_and_each_cure_works() {
    // The controller binds a Lost claim again only at its next round.
    let flags = strings(&["--pvclaimbinder-sync-period=1s"]);
    let site = Site::private(|options| options.controller_manager_flags = Some(flags)).await;
    let lab = &site.lab;
    // The EBS driver's labels, with no cloud controller.
    let on = |zone| json!({"metadata": {"labels": {ZONE: zone, EBS_ZONE: zone}}});
    let (node, _other) = (lab.node("a", on(ZONE_A)).await, lab.node("b", on("eu-west-1b")).await);
    let tied = placed("eu-west-1", &[ZONE_A]);
    let ebs = |name, affinity: &Value| {
        let more = json!({"nodeAffinity": affinity, "persistentVolumeReclaimPolicy": "Delete"});
        labelled(site.volume(name, merged(csi(EBS, name), more)), tied["labels"].clone())
    };
    let by = |key| affinity(json!([{"matchExpressions": [within(key, &[ZONE_A])]}]));
    let backfilled = claimed(lab, provisioned(ebs("backfilled", &by(ZONE)), json!({}))).await;
    let beta = claimed(lab, ebs("beta", &by(BETA_ZONE))).await;
    let (remade, relabelled) = (ebs("remade", &tied["affinity"]), ebs("relabelled", &tied["affinity"]));
    let (remade, relabelled) = (claimed(lab, remade).await, claimed(lab, relabelled).await);
    let healthy = claimed(lab, site.volume("healthy", pinned(csi(EBS, "healthy"), ZONE, "eu-west-1c"))).await;
    let mut pods = Vec::new();
    for volume in [&backfilled, &beta, &remade, &relabelled] {
        pods.push(stranded_pod(lab, &node, volume).await);
    }
    let findings = async || {
        let listing = lab.berth(&["mend-volumes", "-o=json"]).await.unwrap();
        let listing: Value = serde_json::from_str(&listing).unwrap();
        let brief = |each: &Value| (text(&each["name"]).replace(&lab.unique(""), ""), each["stillBlocked"] == true);
        listing["volumes"].as_array().unwrap().iter().map(brief).collect::<Vec<_>>()
    };
    let found = [("backfilled", false), ("beta", false), ("relabelled", true), ("remade", true)];
    let found = found.map(|(name, blocks)| (name.to_owned(), blocks));
    assert_eq!(findings().await, found);
    assert_contains(lab.berth(&["mend-volumes"]).await.unwrap(), "--yes");
    assert_eq!(lab.reread(&backfilled).await, backfilled);

    lab.berth(&["mend-volumes", "--yes"]).await.unwrap();
    let mended = lab.reread(&backfilled).await;
    assert_eq!((&mended["metadata"]["labels"], &mended["spec"]), (&json!({ZONE: ZONE_A}), &backfilled["spec"]));
    assert_contains(&mended["metadata"]["annotations"]["berth.dev/mended-labels"], "eu-west-1");
    assert_eq!(lab.reread(&healthy).await, healthy);
    assert_eq!(findings().await, found[2..]);
    assert_placed_anew(lab, &pods[0]).await;
    assert_placed_anew(lab, &pods[1]).await;

    let claim = lab.reread(&bound_claim(lab, &remade)).await;
    let replacement = lab.berth(&["mend-volumes", "--replacement", name(&remade)]).await.unwrap();
    std::fs::write(lab.sandbox.dir().join(format!("{}.yaml", name(&remade))), &replacement).unwrap();
    follow(lab, &replacement).await;
    lab.until(&claim, "the claim to be bound again", |claim| claim["status"]["phase"] == "Bound").await;
    let new = lab.until(&remade, "the volume to be bound", |volume| volume["status"]["phase"] == "Bound").await;
    assert_ne!(new["metadata"]["uid"], remade["metadata"]["uid"]);
    assert_eq!(new["spec"], merged(remade["spec"].clone(), json!({"nodeAffinity": by(ZONE)})));
    assert_placed_anew(lab, &pods[2]).await;

    follow(lab, &lab.berth(&["mend-volumes", name(&relabelled)]).await.unwrap()).await;
    assert_placed_anew(lab, &pods[3]).await;
    assert_contains(lab.berth(&["mend-volumes"]).await.unwrap(), "No volume");
    assert_contains(lab.berth(&["mend-volumes", "lost"]).await.unwrap_err(), "no volume lost");
    assert_contains(lab.berth(&["mend-volumes", "--replacement", name(&healthy)]).await.unwrap_err(), "needs no");

    // Only the cloud can tell that a label names a namesake's zone. No node names a region of Google's, so
    // the metadata server does.
    let home = lab.node("home", json!({"metadata": {"labels": {ZONE: "us-east1-b", REGION: "us-east1"}}})).await;
    site.cloud.add_gce_disk("d", &["us-east1-b"]);
    site.cloud.add_gce_disk("d", &["us-west1-a"]);
    let astray = site.volume("astray", csi(GCE_PD, "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d"));
    let astray = claimed(lab, provisioned(astray, json!({ZONE: "us-west1-a", REGION: "us-west1"}))).await;
    let pod = stranded_pod(lab, &home, &astray).await;
    let mut mend = tokio::process::Command::new(BERTH);
    mend.env_clear().env("KUBECONFIG", lab.sandbox.kubeconfig()).envs(site.cloud.variables());
    outcome(mend.args(["mend-volumes", "--volume-providers=gce", "--yes"]).output().await).unwrap();
    assert_eq!(lab.reread(&astray).await["metadata"]["labels"], json!({ZONE: "us-east1-b"}));
    assert_placed_anew(lab, &pod).await;
}
