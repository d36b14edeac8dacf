//! Borrowers, the pods of a Claim, and pods that share a node: each takes the seats that the server gives it.

use super::LicenceServer;
use crate::support::*;

#[tokio::test]
async fn a_borrowers_seat_counts_once() {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(4, &[&host]).await);
    let pool = lab.licensed("solver", 4, json!({})).await;
    lab.meter_once(&server).await.unwrap();
    lab.until_outside(&pool, 1).await;
    lab.berth(&["borrow", name(&pool), "-n", &lab.id, "--name=mine"]).await.unwrap();
    let claim = lab.api.get("berth.dev/v1", "Claim", &lab.id, "mine").await.unwrap().unwrap();
    assert_eq!(claim["status"]["outside"]["seatsBefore"], 1);

    server.seats().hosts.clear();
    lab.meter_once(&server).await.unwrap();
    lab.until(&claim, "the earlier seat to go", |claim| claim["status"]["outside"]["seatsBefore"].is_null()).await;
    assert!([&*host, "other-1", "other-2"].iter().all(|host| server.seats().check_out(host)));
    lab.meter_once(&server).await.unwrap();
    lab.until_outside(&pool, 2).await;
    lab.holder("last", &pool, 1).await;
}

#[tokio::test]
async fn the_next_pod_of_a_claim_waits_until_the_last_ones_seat_is_back() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(1, &[]).await);
    let pool = lab.licensed("solver", 1, json!({})).await;
    lab.meter_once(&server).await.unwrap();
    lab.claim("kept", &pool, json!({"allocationMode": "Immediate"})).await;
    let first = lab.until_bound(&lab.create(lab.pod_claiming("first", "kept", json!({}))).await).await;
    let next = lab.until_refused(&lab.create(lab.pod_claiming("next", "kept", json!({}))).await, "in use").await;
    assert!(server.seats().check_out("first"));
    lab.finish(&first).await;
    lab.until(&pool, "a reading to be wanted", |pool| pool["status"]["outside"]["wantedAfter"].is_string()).await;
    lab.meter_once(&server).await.unwrap();
    lab.until_outside(&pool, 1).await;
    assert_contains(lab.berth(&["explain", "-n", &lab.id, "next"]).await.unwrap(), "waits for a reading");
    assert_eq!(node_of(&lab.reread(&next).await), "");

    server.seats().hosts.clear();
    lab.meter_once(&server).await.unwrap();
    lab.until_bound(&next).await;
}

#[tokio::test]
async fn pods_with_names_of_their_own_take_a_per_host_seat_each() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(3, &[]).await);
    let outside = json!({"server": lab.id, "feature": "solver"});
    let pool = lab.pool("solver", json!({"capacity": 3, "countPer": "Node", "outside": outside})).await;
    lab.meter_once(&server).await.unwrap();
    for (pod, host_network) in [("a", false), ("b", false), ("c", true), ("d", true)] {
        let pod = lab.pod_asking(pod, &[(&pool, 1)], json!({"spec": {"hostNetwork": host_network}}));
        lab.until_bound(&lab.create(pod).await).await;
    }
    assert_eq!(lab.holds(&pool).await.len(), 3);
    lab.waiter("e", &pool, 1).await;
}

#[tokio::test]
async fn a_pod_that_gets_its_nodes_name_after_its_units_counts_once() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(3, &[]).await);
    let outside = json!({"server": lab.id, "feature": "solver"});
    let pool = lab.pool("solver", json!({"capacity": 3, "assign": "BeforeScheduling", "outside": outside})).await;
    lab.meter_once(&server).await.unwrap();
    let pod = lab.create(lab.pod_asking("pod", &[(&pool, 1)], json!({"spec": {"hostNetwork": true}}))).await;
    let key = format!("seats-before.berth.dev/{}", name(&pool));
    let pod = lab.until(&pod, "its node's seats to be noted", |pod| pod["metadata"]["annotations"][&key] == "0").await;
    assert!([node_of(&pod), "desk"].iter().all(|host| server.seats().check_out(host)));
    lab.meter_once(&server).await.unwrap();
    lab.until_outside(&pool, 1).await;
}

#[tokio::test]
async fn a_preemptor_whose_victims_seat_lingers_says_that_it_has_had_its_victims() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(2, &[]).await);
    let outside = json!({"server": lab.id, "feature": "solver"});
    let pool = lab.pool("solver", json!({"capacity": 2, "preemption": "LowerPriority", "outside": outside})).await;
    lab.meter_once(&server).await.unwrap();
    let (older, victim) = (lab.holder("older", &pool, 1).await, lab.holder("victim", &pool, 1).await);
    assert!(["older", "victim"].iter().all(|host| server.seats().check_out(host)));
    let urgent = lab.create(lab.pod_asking("urgent", &[(&pool, 1)], lab.ranked(9).await)).await;
    lab.until_gone(&victim).await;
    lab.meter_once(&server).await.unwrap();
    lab.until(&urgent, "the note", |pod| Lab::condition(pod, "berth.dev/HasEvicted")["status"] == "True").await;
    assert!(lab.reread(&older).await["metadata"]["deletionTimestamp"].is_null());
}

#[tokio::test]
async fn a_booked_seat_is_kept_from_pods_and_its_owner_is_told_of_the_desks() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(3, &["desk"]).await);
    let outside = json!({"server": lab.id, "feature": "solver"});
    let pool = lab.pool("solver", json!({"capacity": 3, "maxBookingDays": 1, "outside": outside})).await;
    lab.meter_once(&server).await.unwrap();
    lab.until_outside(&pool, 1).await;
    let (booking, start) = crate::teams::book_soon(&lab, &pool, 1).await;
    assert_contains(Lab::condition(&booking, "Booked"), "desks are beyond Berth's reach");
    lab.holder("first", &pool, 1).await;
    let second = lab.waiter("second", &pool, 1).await;
    lab.until(&booking, "its seat", |claim| claim["status"]["devices"].is_array()).await;
    assert!(jiff::Timestamp::now() >= start && node_of(&lab.reread(&second).await).is_empty());
}
