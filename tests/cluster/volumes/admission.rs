//! What the webhook writes, and which volumes depend on it.

use super::*;

fn nfs(server: &str) -> Value {
    json!({"nfs": {"server": server, "path": "/exports"}})
}

async fn site_with_inventory() -> (Site, Replica) {
    let site = Site::new().await;
    let inventory = site.write_inventory(include_str!("../../../examples/volume-inventory.yaml"));
    let replica = site.serve(&[&inventory, "--volume-backfill=off"], &[]).await;
    site.register(&replica, &[&inventory]).await;
    (site, replica)
}

#[tokio::test]
async fn the_inventory_places_volumes_and_their_pods_and_is_reloaded() {
    let (site, replica) = site_with_inventory().await;
    let east = placed("east", &["east-1"]);
    assert_eq!(site.placement_of(csi("nfs.csi.k8s.io", "filer-a#exports#")).await, east);
    assert_eq!(site.placement_of(nfs("filer-a")).await, east);
    assert_eq!(site.placement_of(nfs("filer-b")).await, unplaced());
    assert_eq!(site.placement_of(json!({"cinder": {"volumeID": "1"}})).await["labels"], json!({REGION: "west"}));
    let stretched = json!({"vsphereVolume": {"volumePath": "[metro-vsan] disks/a.vmdk"}});
    assert_eq!(site.placement_of(stretched).await, placed("east", &["east-1", "east-2"]));

    site.write_inventory("- {driver: nfs, zone: west-1}");
    until("the bad file to be noticed", || async {
        (metric(&replica, "berth_volume_inventory_valid").await == 0.0).then_some(())
    })
    .await;
    assert_eq!(site.placement_of(nfs("filer-a")).await, east);

    site.write_inventory("\u{feff}- driver: nfs\r\n  zones: [west-2, west-1]\r\n\r\n  region: west\r\n");
    until("the new rules", || async {
        (site.placement_of(nfs("filer-a")).await == placed("west", &["west-1", "west-2"])).then_some(())
    })
    .await;
    assert_eq!(metric(&replica, "berth_volume_inventory_valid").await, 1.0);
    let volume = site.lab.create(site.volume("data", nfs("filer-a"))).await;
    site.assert_pod_follows(&volume, "west", "west-2", "west-3").await;
}

#[tokio::test]
async fn what_the_author_wrote_is_extended_or_respected() {
    let (site, _replica) = site_with_inventory().await;
    let (rack, host) = (within(RACK, &["7"]), within("metadata.name", &["east-1"]));
    let (region, zone) = (within(REGION, &["east"]), within(ZONE, &["east-1"]));
    let terms = json!([{"matchExpressions": [rack]}, {"matchFields": [host]}]);
    let written = site.volume("terms", merged(nfs("filer-a"), json!({"nodeAffinity": affinity(terms)})));
    let (stored, warnings) = site.try_as_user(&labelled(written, json!({"team": "a", BETA_ZONE: "east-9"}))).await;
    let terms = json!([{"matchExpressions": [rack, region, zone]}, {"matchExpressions": [region, zone], "matchFields": [host]}]);
    let labels = json!({"team": "a", ZONE: "east-1", REGION: "east", BETA_ZONE: "east-1"});
    assert_eq!(placement(&stored), json!({"labels": labels, "affinity": affinity(terms)}));
    assert_contains(warnings, "zone=\"east-9\" contradicts the disk");

    for (zone, warns) in [("east-1", false), ("east-2", true)] {
        let written = site.volume("pinned", pinned(nfs("filer-a"), ZONE, zone));
        let (stored, warnings) = site.try_as_user(&written).await;
        assert_eq!(stored["spec"]["nodeAffinity"], written["spec"]["nodeAffinity"]);
        // The label and a contradicting affinity together would allow no node.
        assert_eq!(text(&stored["metadata"]["labels"][ZONE]), if warns { "" } else { "east-1" });
        assert_eq!(warnings.contains("affinity contradicts the disk, which is in zone east-1"), warns, "{warnings}");
    }

    let (stored, warnings) = site.try_as_user(&site.volume("off", csi(EBS, "vol-1"))).await;
    assert_eq!(placement(&stored), unplaced());
    assert_contains(warnings, "--volume-providers aws");
}

#[tokio::test]
async fn a_rule_gives_any_labels_that_some_node_carries() {
    let site = Site::new().await;
    let inventory = site.write_inventory(json!([
        {"driver": "nfs", "handle": "racked:*", "zones": ["east-1"], "labels": {RACK: "7"}},
        {"driver": "nfs", "handle": "misspelt:*", "labels": {"example.com/rak": "7"}},
        {"driver": "nfs", "handle": "nowhere:*", "zones": ["east-l"], "region": "east"},
    ]));
    let replica = site.serve(&[&inventory, "--volume-backfill=off"], &[]).await;
    site.register(&replica, &[&inventory]).await;

    let volume = site.lab.create(site.volume("racked", nfs("racked"))).await;
    let terms = json!([{"matchExpressions": [within(ZONE, &["east-1"]), within(RACK, &["7"])]}]);
    assert_eq!(placement(&volume), json!({"labels": {ZONE: "east-1", RACK: "7"}, "affinity": affinity(terms)}));
    site.lab.create(bound_claim(&site.lab, &volume)).await;
    for (rack, fits) in [("7", true), ("9", false)] {
        let labels = json!({ZONE: "east-1", REGION: "east", RACK: rack});
        let node = site.lab.node(rack, json!({"metadata": {"labels": labels}})).await;
        let pod = site.lab.create(pod_on(&site.lab, name(&node), name(&volume))).await;
        let is_bound = |pod: &Value| pod["spec"]["nodeName"].is_string();
        let decided = site.lab.until(&pod, "a decision", |pod| is_bound(pod) || is_kept_away(pod) && !fits).await;
        assert_eq!(is_bound(&decided), fits);
    }

    for (server, cause) in
        [("misspelt", "no node has the label example.com/rak"), ("nowhere", "no node is in zone east-l")]
    {
        let (stored, warnings) = site.try_as_user(&site.volume("v", nfs(server))).await;
        assert_eq!(placement(&stored), unplaced());
        assert_contains(warnings, cause);
    }
}

#[tokio::test]
async fn an_unchanged_file_applies_again() {
    let site = Site::new().await;
    let lab = &site.lab;
    let rule = |driver| json!({"driver": driver, "zones": ["east-1"], "region": "east"});
    let inventory = site.write_inventory(json!([rule("local"), rule("nfs")]));
    let local = pinned(json!({"local": {"path": "/mnt/a"}}), "kubernetes.io/hostname", "east-1");
    let apply = async |volume: &Value, side: &str| {
        let file = lab.sandbox.plane().unused_file("volume", "json");
        std::fs::write(&file, volume.to_string()).unwrap();
        let mode = format!("--server-side={}", side == "server");
        let applied = lab.kubectl(&["apply", "--validate=false", "-o=json", &mode, "-f", file.to_str().unwrap()]).await;
        applied.map(|stored| placement(&serde_json::from_str(&stored).unwrap()))
    };
    // As version 0.1.0 stored such a file.
    let mut extended = site.volume("earlier", local.clone());
    let own = &mut extended["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"];
    own.as_array_mut().unwrap().extend([within(REGION, &["east"]), within(ZONE, &["east-1"])]);
    lab.create(extended).await;
    let replica = site.serve(&[&inventory, "--volume-backfill=off"], &[]).await;
    site.register(&replica, &[&inventory]).await;

    let specs = [("local", local.clone()), ("bare", nfs("a")), ("racked", pinned(nfs("a"), RACK, "7"))];
    for side in ["client", "server"] {
        for (kind, spec) in &specs {
            let volume = site.volume(&format!("{side}-{kind}"), spec.clone());
            let first = apply(&volume, side).await.unwrap();
            assert_eq!(first["labels"][ZONE], "east-1");
            assert_eq!(apply(&volume, side).await, Ok(first), "{kind}, {side}-side");
        }
    }
    for side in ["client", "server"] {
        let volume = labelled(site.volume(&format!("{side}-stale"), nfs("a")), json!({ZONE: "east-2"}));
        for _ in 0..2 {
            assert_eq!(apply(&volume, side).await, Ok(placed("east", &["east-1"])), "{side}-side");
        }
    }
    apply(&site.volume("earlier", local.clone()), "client").await.unwrap();
    let moved = site.volume("client-racked", pinned(nfs("a"), RACK, "8"));
    assert_contains(apply(&moved, "client").await.unwrap_err(), "field is immutable");

    replica.process.kill();
    for side in ["client", "server"] {
        apply(&site.volume(&format!("{side}-local"), local.clone()), side).await.unwrap();
    }
}

#[tokio::test]
async fn a_provisioners_labels_are_trusted_without_a_lookup() {
    let site = Site::new().await;
    let _replica = site.admit_with("azure", &[]).await;
    let handle = site.cloud.add_azure_disk("d", json!({"location": "elsewhere"}));
    let stored =
        async |labels| site.lab.api.dry_run(&provisioned(site.volume("v", csi(AZURE_DISK, &handle)), labels)).await;
    assert_eq!(placement(&stored(json!({ZONE: "a__b", REGION: "r"})).await.unwrap()), placed("r", &["a", "b"]));

    let labels = json!({BETA_ZONE: "b__a", BETA_REGION: "r"});
    // No node carries the beta keys.
    assert_eq!(
        placement(&stored(labels.clone()).await.unwrap()),
        merged(placed("r", &["a", "b"]), json!({"labels": labels}))
    );

    assert_contains(stored(json!({ZONE: "a____b", REGION: "r"})).await.unwrap_err(), "correct the labels");
    assert_eq!(site.cloud.take_calls(), [""; 0]);
}

#[tokio::test]
async fn an_outage_blocks_only_volumes_that_would_be_unsafe_without_berth() {
    let site = Site::new().await;
    let inventory = site.write_inventory("[{driver: fc, region: r}, {driver: nas.example.com, region: r}]");
    let replica = site.serve(&[], &[]).await;
    site.register(&replica, &["--volume-providers=aws,gce", &inventory]).await;
    replica.process.kill();

    let labels = || json!({ZONE: "a", REGION: "r"});
    let volume = |spec| site.volume("v", spec);
    for passes in [
        volume(nfs("filer-a")),
        volume(csi("other.example.com", "1")),
        volume(csi(AZURE_DISK, "not in use here")),
        volume(csi(GCE_PD, "projects/p/zones/multi-zone/disks/d")),
        volume(json!({"gcePersistentDisk": {"pdName": "placeholder-for-provisioning"}})),
        labelled(volume(nfs("filer-a")), labels()),
        provisioned(volume(nfs("filer-a")), json!({ZONE: "a"})),
        provisioned(volume(pinned(nfs("filer-a"), REGION, "r")), labels()),
        provisioned(volume(pinned(csi(EBS, "vol-1"), "topology.ebs.csi.aws.com/zone", "a")), json!({})),
    ] {
        site.lab.api.dry_run(&passes).await.unwrap_or_else(|error| panic!("{passes}: {error}"));
    }
    for waits in [
        volume(csi(EBS, "vol-1")),
        volume(pinned(csi(EBS, "vol-1"), REGION, "r")),
        volume(json!({"awsElasticBlockStore": {"volumeID": "vol-1"}})),
        volume(json!({"fc": {"wwids": ["1"]}})),
        volume(csi("nas.example.com", "1")),
        provisioned(volume(nfs("filer-a")), labels()),
    ] {
        assert_contains(
            site.lab.api.dry_run(&waits).await.unwrap_err(),
            "failed calling webhook \"volumes.berth.dev\"",
        );
    }
}

#[tokio::test]
async fn bad_settings_stop_the_start_and_name_the_fix() {
    let site = Site::new().await;
    let inventory = site.write_inventory("[{driver: nfs}]");
    for (flags, cause) in [
        (&[inventory.as_str()][..], "rule 1: it says nothing of where"),
        (&["--volume-providers=gcp"], "list some of aws, gce and azure"),
        (&["--volume-backfill=affinity"], "add --volume-providers or --volume-inventory"),
        (&["--volume-lookup-failure=admit", "--volume-backfill=off"], "drop --volume-backfill off"),
    ] {
        let replica = site.launch(flags, &[]);
        assert!(!until("Berth to exit", || async { replica.process.exit_status() }).await.success());
        assert_contains(replica.process.log(), cause);
    }
}
