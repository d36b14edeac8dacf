//! Volumes that exist before Berth can label them.

use super::fake_cloud::Fault;
use super::*;
use crate::support::proxy::{self, Proxy};

#[tokio::test]
async fn existing_volumes_get_labels_and_only_on_request_affinity() {
    let site = Site::new().await;
    let lab = &site.lab;
    let driver = lab.unique("nas");
    let rule = |handle| json!({"driver": driver, "handle": handle, "zones": ["east-1"], "region": "east"});
    let inventory = site.write_inventory(json!([rule("a*")]));
    let bare = lab.create(site.volume("bare", csi(&driver, "a1"))).await;
    let unlisted = lab.create(site.volume("unlisted", csi(&driver, "b1"))).await;
    let racked = lab.create(site.volume("racked", pinned(csi(&driver, "a2"), RACK, "7"))).await;
    let misplaced = lab.create(site.volume("misplaced", pinned(csi(&driver, "a3"), ZONE, "east-2"))).await;
    let mislabelled =
        lab.create(labelled(site.volume("mislabelled", csi(&driver, "a4")), json!({ZONE: "east-2"}))).await;
    let east = placed("east", &["east-1"]);
    let now = async |volume| placement(&lab.reread(volume).await);

    let replica = site.serve(&[&inventory, "--volume-backfill=affinity", "--volume-backfill-dry-run"], &[]).await;
    lab.until_event(&bare, "ZoneDryRun", "would add labels and node affinity for zone east-1").await;
    lab.until_event(&misplaced, "ZoneMismatch", "the node affinity contradicts the disk").await;
    assert_eq!(now(&bare).await, unplaced());
    site.stop(replica).await;

    let replica = site.serve(&[&inventory], &[]).await;
    lab.until_event(&bare, "ZoneLabelled", "added labels for zone east-1").await;
    assert_eq!(now(&bare).await, json!({"labels": east["labels"], "affinity": null}));
    site.assert_pod_follows(&bare, "east", "east-1", "east-2").await;
    assert_eq!(now(&unlisted).await, unplaced());
    site.write_inventory(json!([rule("*")]));
    lab.until_event(&unlisted, "ZoneLabelled", "added labels").await;
    site.stop(replica).await;

    let replica = site.serve(&[&inventory, "--volume-backfill=affinity"], &[]).await;
    lab.until_event(&bare, "ZoneLabelled", "added node affinity").await;
    assert_eq!(now(&bare).await, east);

    until("both contradictions to be seen", || async {
        (metric(&replica, "berth_volume_backfills_total{outcome=\"contradicted\"}").await >= 2.0).then_some(())
    })
    .await;
    for untouched in [&misplaced, &mislabelled] {
        assert_eq!(now(untouched).await, placement(untouched));
    }
    lab.until_event(&racked, "ZoneLabelled", "added labels for").await;
    assert_eq!(now(&racked).await, json!({"labels": east["labels"], "affinity": racked["spec"]["nodeAffinity"]}));
}

#[tokio::test]
async fn a_volume_admitted_during_a_cloud_outage_is_labelled_afterwards() {
    let site = Site::new().await;
    let replica = site.serve(&["--volume-providers=azure", "--volume-lookup-failure=admit"], &[]).await;
    site.register(&replica, &[]).await;
    let handle = site.cloud.add_azure_disk("d", json!({"location": "eastus", "zones": ["2"]}));
    site.cloud.state().faults = [Fault::Throttle { retry_after: 60 }; 100].into();

    let written = site.volume("late", csi(AZURE_DISK, &handle));
    assert_contains(
        site.try_as_user(&written).await.1,
        "admitted without checking the disk's zone: Azure answered 429",
    );
    let volume = site.lab.create(written).await;
    assert_eq!(placement(&volume), unplaced());
    site.lab.until_event(&volume, "ZoneLookupFailed", "slow down").await;

    site.cloud.state().faults.clear();
    site.lab.until_event(&volume, "ZoneLabelled", "zone eastus-2").await;
    assert_eq!(site.lab.reread(&volume).await["metadata"]["labels"], placed("eastus", &["eastus-2"])["labels"]);
}

#[tokio::test]
async fn a_volume_waits_for_a_node_in_its_place_and_then_gets_the_rules_labels() {
    let site = Site::new().await;
    let lab = &site.lab;
    let (driver, filer) = (lab.unique("nas"), "example.com/filer");
    let inventory = site.write_inventory(json!([{"driver": driver, "labels": {filer: lab.id}}]));
    let zoned = json!({ZONE: "east-1", REGION: "east"});
    let volume = lab.create(labelled(site.volume("early", csi(&driver, "1")), zoned.clone())).await;
    let _replica = site.serve(&[&inventory, "--volume-backfill=affinity"], &[]).await;
    lab.until_event(&volume, "ZoneUnmatched", "no node").await;
    assert_eq!(placement(&lab.reread(&volume).await), placement(&volume));

    let labels = merged(zoned, json!({filer: lab.id}));
    lab.node("wired", json!({"metadata": {"labels": labels}})).await;
    lab.until_event(&volume, "ZoneLabelled", "added labels and node affinity").await;
    let terms = json!([{"matchExpressions": [within(filer, &[&lab.id])]}]);
    assert_eq!(placement(&lab.reread(&volume).await), json!({"labels": labels, "affinity": affinity(terms)}));
}

#[tokio::test]
async fn a_replica_that_may_not_watch_volumes_is_ready_and_says_so() {
    let site = Site::new().await;
    let (plane, inventory) = (site.lab.sandbox.plane(), site.write_inventory("[]"));
    let proxy = Proxy::start_for(plane, std::slice::from_ref(&inventory)).await;
    proxy.always("GET /persistentvolumes", proxy::Fault::Refuse(403));
    let flags = [inventory, format!("--namespace={}", site.lab.id)];
    let replica = Replica::start(plane, BERTH.as_ref(), &proxy.kubeconfig, &flags).unwrap();
    let is_the_cause = |line: &str| ["the watch failed", "volumes", "403"].iter().all(|part| line.contains(part));
    until("the cause in the log", || async { replica.process.log().lines().any(is_the_cause).then_some(()) }).await;
    replica.ready().await.unwrap();
}
