//! The GCE and Azure providers, against [`FakeCloud`].

use base64::prelude::{BASE64_STANDARD, Engine};

use super::fake_cloud::{Fault, PROJECT, SECRET};
use super::*;

const AZURE_APP: [(&str, &str); 2] = [("AZURE_TENANT_ID", "tenant"), ("AZURE_CLIENT_ID", "client")];

fn in_tree_pd(name: &str) -> Value {
    json!({"gcePersistentDisk": {"pdName": name}})
}

/// A disk that is in no cache yet.
fn new_azure_disk(site: &Site) -> Value {
    let disk = json!({"location": "westeurope", "zones": ["2"], "sku": {"name": "Premium_LRS"}});
    csi(AZURE_DISK, &site.cloud.add_azure_disk(&format!("d{}", fastrand::u64(..)), disk))
}

fn in_azure() -> Value {
    placed("westeurope", &["westeurope-2"])
}

#[tokio::test]
async fn gce_disks_are_found_with_the_fewest_calls() {
    let site = Site::new().await;
    let cloud = &site.cloud;
    let replica = site.admit_with("gce", &[]).await;
    let (one, two) = (placed("us-east1", &["us-east1-b"]), placed("us-east1", &["us-east1-b", "us-east1-d"]));
    let zonal = cloud.add_gce_disk("zonal", &["us-east1-b"]);
    let regional = cloud.add_gce_disk("regional", &["us-east1-d", "us-east1-b"]);
    let search = format!("projects/{PROJECT}/aggregated/disks");

    assert_eq!(site.placement_of(csi(GCE_PD, &zonal)).await, one);
    assert_eq!((cloud.take_calls().len(), cloud.state().grants.len()), (0, 0));

    let volume = site.lab.create(site.volume("regional", csi(GCE_PD, &regional))).await;
    assert_eq!(placement(&volume), two);
    assert_eq!(cloud.take_calls(), [&*regional]);

    assert_eq!(site.placement_of(in_tree_pd("regional")).await, two);
    assert_eq!(site.placement_of(csi(GCE_PD, "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/zonal")).await, one);
    assert_eq!(cloud.take_calls(), [&*search; 2]);

    let hinted = async |name, zone| {
        let volume = labelled(site.volume("hinted", in_tree_pd(name)), json!({ZONE: zone}));
        placement(&site.lab.api.dry_run(&volume).await.unwrap())
    };
    assert_eq!(hinted("zonal", "us-east1-c").await, one);
    assert_eq!(cloud.take_calls(), [zonal.replace("-b/", "-c/"), search]);

    let twin = cloud.add_gce_disk("twin", &["us-east1-b"]);
    cloud.add_gce_disk("twin", &["us-east1-c"]);
    assert_eq!(hinted("twin", "us-east1-b").await, one);
    assert_eq!(cloud.take_calls(), [twin]);
    assert_contains(site.refusal_of(in_tree_pd("twin")).await, "say which with a zone label");
    assert_contains(site.refusal_of(in_tree_pd("lost")).await, "has no disk lost");
    assert_contains(site.refusal_of(csi(GCE_PD, &format!("{regional}-2"))).await, "Compute Engine answered 404");
    assert_contains(site.refusal_of(csi(GCE_PD, "zonal")).await, "write projects/P/zones/Z/disks/NAME");

    cloud.state().faults.push_back(Fault::Throttle { retry_after: 0 });
    assert_eq!(hinted("regional", "us-east1-b__us-east1-d").await, two);
    assert_eq!(cloud.take_calls().last(), Some(&regional));
    assert_eq!(cloud.state().grants, ["metadata"]);
    assert_eq!(metric(&replica, "berth_volume_lookups_total{outcome=\"not_found\",provider=\"gce\"}").await, 2.0);

    site.assert_pod_follows(&volume, "us-east1", "us-east1-d", "us-east1-c").await;
}

#[tokio::test]
async fn an_unspecified_place_is_sought_in_the_clusters_region_as_the_handle_says() {
    let site = Site::new().await;
    let _replica = site.admit_with("gce", &[]).await;
    for zones in [&["us-east1-b"][..], &["us-east1-b", "us-east1-d"], &["us-west1-a"], &["us-west1-a", "us-west1-b"]] {
        site.cloud.add_gce_disk("namesake", zones);
    }
    site.cloud.add_gce_disk("abroad", &["us-west1-a"]);
    let unspecified = |scope, name| csi(GCE_PD, &format!("projects/UNSPECIFIED/{scope}/UNSPECIFIED/disks/{name}"));
    let zonal = placed("us-east1", &["us-east1-b"]);
    assert_eq!(site.placement_of(unspecified("zones", "namesake")).await, zonal);
    assert_eq!(site.placement_of(in_tree_pd("namesake")).await, zonal);
    assert_eq!(
        site.placement_of(unspecified("regions", "namesake")).await,
        placed("us-east1", &["us-east1-b", "us-east1-d"])
    );
    assert_contains(site.refusal_of(unspecified("zones", "abroad")).await, "has no disk abroad in us-east1");
}

#[tokio::test]
async fn an_azure_disk_with_no_zone_is_kept_off_zonal_nodes_unless_it_is_zone_redundant() {
    let site = Site::new().await;
    let _replica = site.admit_with("azure", &[]).await;
    let handle =
        site.cloud.add_azure_disk("lrs", json!({"location": "northeurope", "sku": {"name": "StandardSSD_LRS"}}));
    let terms = json!([{"matchExpressions": [within(REGION, &["northeurope"]), within(AZURE_ZONE, &[""])]}]);
    assert_eq!(
        site.placement_of(csi(AZURE_DISK, &handle)).await,
        json!({"labels": {REGION: "northeurope"}, "affinity": affinity(terms)})
    );
}

#[tokio::test]
async fn a_busy_token_service_is_asked_again_and_named_if_it_stays_busy() {
    let site = Site::new().await;
    let cloud = &site.cloud;
    let file = site.lab.sandbox.plane().unused_file("token", "jwt");
    std::fs::write(&file, "projected").unwrap();
    cloud.state().federated_token = "projected".into();
    let role = ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/berth");
    let variables = [AWS_KEY[0], role, ("AWS_WEB_IDENTITY_TOKEN_FILE", file.to_str().unwrap())];
    let _replica = site.admit_with("aws,gce,azure", &variables).await;
    cloud.add_ebs_volume("vol-0000000b", "eu-west-1b", None);
    cloud.add_gce_disk("d", &["us-east1-b"]);

    for (disk, statuses, zone) in [
        (in_tree_pd("d"), [429, 503], "us-east1-b"),
        (new_azure_disk(&site), [410, 429], "westeurope-2"),
        (csi(EBS, "vol-0000000b"), [400, 503], "eu-west-1b"),
    ] {
        cloud.state().token_faults = [503; 3].into();
        let refusal = site.refusal_of(disk.clone()).await;
        assert!(refusal.contains("answered 503") && !refusal.contains("no credentials"), "{refusal}");
        assert_contains(refusal, "try again");
        cloud.state().token_faults = statuses.into();
        assert_eq!(site.placement_of(disk).await["labels"][ZONE], zone);
    }
}

#[tokio::test]
async fn a_google_service_account_key_is_exchanged_for_a_token() {
    let keys = ebs::run_script(&["rsa-key"]).await;
    let site = Site::new().await;
    site.cloud.state().public_key = BASE64_STANDARD.decode(text(&keys["public"])).unwrap();
    let account = json!({
        "type": "service_account",
        "project_id": PROJECT,
        "client_email": "berth@example.com",
        "private_key": keys["private"],
        "token_uri": format!("{}/google/token", site.cloud.url),
    });
    let file = site.lab.sandbox.plane().unused_file("account", "json");
    std::fs::write(&file, format!("\u{feff}{account:#}").replace('\n', "\r\n")).unwrap();
    let _replica = site.admit_with("gce", &[("GOOGLE_APPLICATION_CREDENTIALS", file.to_str().unwrap())]).await;
    site.cloud.add_gce_disk("d", &["us-east1-b"]);
    assert_eq!(site.placement_of(in_tree_pd("d")).await, placed("us-east1", &["us-east1-b"]));
    assert_eq!(site.cloud.state().grants, ["key"]);
}

#[tokio::test]
async fn azure_disks_are_placed_and_failures_name_their_cause() {
    let site = Site::new().await;
    let cloud = &site.cloud;
    let replica = site.admit_with("azure", &[]).await;

    let disk = new_azure_disk(&site);
    let in_tree = json!({"azureDisk": {"kind": "Managed", "diskName": "d", "diskURI": disk["csi"]["volumeHandle"]}});
    assert_eq!(tokio::join!(site.placement_of(disk), site.placement_of(in_tree)), (in_azure(), in_azure()));
    assert_eq!(cloud.take_calls().len(), 1);

    let redundant = cloud.add_azure_disk("zrs", json!({"location": "northeurope", "sku": {"name": "Premium_ZRS"}}));
    let terms = json!([{"matchExpressions": [within(REGION, &["northeurope"])]}]);
    let regional = json!({"labels": {REGION: "northeurope"}, "affinity": affinity(terms)});
    assert_eq!(site.placement_of(csi(AZURE_DISK, &redundant)).await, regional);

    let lost = csi(AZURE_DISK, &format!("{redundant}-2"));
    assert_contains(site.refusal_of(lost.clone()).await, "Azure answered 404 Not Found");
    assert_eq!(site.placement_of(pinned(lost, ZONE, "westeurope-1")).await["labels"], Value::Null);

    let throttle = |retry_after| Fault::Throttle { retry_after };
    for (faults, cause) in [
        (&[throttle(0); 3][..], "429 Too Many Requests: rateLimitExceeded slow down"),
        (&[throttle(60)], "429 Too Many Requests"),
        (&[Fault::Forbid], "Berth needs Microsoft.Compute/disks/read"),
        (&[Fault::Garbage], "cannot read Azure's reply"),
        (&[Fault::Hang], "did not answer within 5 s"),
    ] {
        let disk = new_azure_disk(&site);
        cloud.take_calls();
        cloud.state().faults.extend(faults);
        assert_contains(site.refusal_of(disk.clone()).await, cause);
        assert_eq!(cloud.take_calls().len(), faults.len(), "{cause}");
        assert_eq!(site.placement_of(disk).await, in_azure());
    }
    assert_eq!(cloud.state().grants, ["managed identity"]);
    assert_eq!(metric(&replica, "berth_volume_admissions_total{outcome=\"refused\"}").await, 6.0);

    let volume = site.lab.create(site.volume("data", new_azure_disk(&site))).await;
    site.assert_pod_follows(&volume, "westeurope", "westeurope-2", "westeurope-1").await;
}

#[tokio::test]
async fn azure_tokens_are_renewed_and_secrets_stay_out_of_messages() {
    let site = Site::new().await;
    let cloud = &site.cloud;
    let file = site.lab.sandbox.plane().unused_file("token", "jwt");
    let rotate = |token: &str| {
        std::fs::write(&file, format!("{token}\n")).unwrap();
        cloud.state().federated_token = token.into();
    };
    let start =
        async |variable| site.admit_with("azure", &[AZURE_APP[0], AZURE_APP[1], variable, ("RUST_LOG", "trace")]).await;
    let calls_for_a_lookup = async || {
        assert_eq!(site.placement_of(new_azure_disk(&site)).await, in_azure());
        cloud.take_calls().len()
    };

    rotate("first-assertion");
    let federated = start(("AZURE_FEDERATED_TOKEN_FILE", file.to_str().unwrap())).await;
    assert_eq!(calls_for_a_lookup().await, 1);
    // A token that is revoked costs one refused call. One whose time is up costs none.
    rotate("second-assertion");
    cloud.state().token = None;
    cloud.state().token_seconds = 0;
    assert_eq!(calls_for_a_lookup().await, 2);
    cloud.state().token = None;
    assert_eq!(calls_for_a_lookup().await, 1);
    assert_eq!(std::mem::take(&mut cloud.state().grants), ["federation"; 3]);

    let with_secret = start(("AZURE_CLIENT_SECRET", SECRET)).await;
    assert_eq!(calls_for_a_lookup().await, 1);
    let with_wrong_secret = start(("AZURE_CLIENT_SECRET", "s3cr3t")).await;
    let refusal = site.refusal_of(new_azure_disk(&site)).await;
    assert_contains(&refusal, "no credentials for Azure: the token service answered 401 Unauthorized: AADSTS7000215");
    assert_eq!(cloud.state().grants, ["secret"]);

    let written = [federated, with_secret, with_wrong_secret].map(|replica| replica.process.log()).concat() + &refusal;
    for secret in ["s3cr", "-assertion", "bearer-"] {
        assert!(!written.contains(secret), "{secret} was written out");
    }
}
