//! The meter, its Readings, and what Berth shows of them.

use jiff::{SignedDuration, Timestamp};

use super::{LicenceServer, reading};
use crate::support::*;

#[tokio::test]
async fn a_waiter_starts_when_a_desk_gives_a_seat_back_and_the_audit_names_the_rest() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(5, &["desk-1", "desk-2"]).await);
    let pool = lab.licensed("solver", 9, json!({"keepFree": 1, "checkoutSeconds": 0})).await;
    let idle = lab.until_refused(&lab.ask("idle", &pool, 1).await, "no fresh reading").await;
    assert_contains(lab.berth(&["explain", "-n", &lab.id, "idle"]).await.unwrap(), "berth meter --server");

    let _meter = lab.start_meter(&server, &["--interval=300ms"]).await;
    lab.until_bound(&idle).await;
    let crasher = lab.holder("crasher", &pool, 1).await;
    assert!(server.seats().check_out("crasher"));
    let next = lab.until_refused(&lab.ask("next", &pool, 1).await, "outside the cluster").await;
    assert_contains(lab.berth(&["explain", "-n", &lab.id, "next"]).await.unwrap(), "Others have 2 seats");
    server.seats().hosts.remove("desk-2");
    lab.until_bound(&next).await;

    let sneak = lab.until_bound(&lab.create(lab.plain_pod(&lab.unique("sneak"), json!({}))).await).await;
    assert!([name(&sneak), "next"].iter().all(|host| server.seats().check_out(host)));
    lab.finish(&crasher).await;
    lab.until(&pool, "a lingering seat", |pool| pool["status"]["outside"]["lingering"] == json!(["crasher"])).await;
    let gauge = async |series: String| metric(lab.sandbox.berth(), &format!("{series}pool=\"{}\"", name(&pool))).await;
    for finding in ["unasked", "lingering", "not_checked_out"] {
        until(finding, || async {
            (gauge(format!("berth_audit_seats{{finding=\"{finding}\",")).await == 1.0).then_some(())
        })
        .await;
    }
    assert_eq!(gauge("berth_outside_used_seats{".into()).await, 3.0);
    let status: Value =
        serde_json::from_str(&lab.berth(&["status", name(&pool), "-o", "json"]).await.unwrap()).unwrap();
    let found = |finding, namespace: &str, name: &str| json!({"finding": finding, "namespace": namespace, "name": name, "seats": 1});
    let audit = [
        found("Unasked", &lab.id, name(&sneak)),
        found("Lingering", "", "crasher"),
        found("NotCheckedOut", &lab.id, "idle"),
    ];
    assert_eq!(status["pools"][0]["outside"]["audit"], json!(audit));
    let page = lab.berth(&["status", name(&pool)]).await.unwrap();
    println!("{page}");
    for part in ["5 issued, 3 used outside, 1 kept free", "checked out without asking", "held, and not checked out"] {
        assert_contains(&page, part);
    }
}

#[tokio::test]
async fn it_reads_once_for_all_pools_and_again_after_a_release() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(1, &[]).await);
    let (pool, viewer) =
        (lab.licensed("solver", 9, json!({})).await, lab.licensed("viewer", 9, json!({"feature": "VIEWER"})).await);
    let _meter = lab.start_meter(&server, &["--interval=1h", "--min-interval=100ms"]).await;
    tokio::join!(lab.until_outside(&pool, 0), lab.until_outside(&viewer, 0));
    let (first, second) = (lab.holder("first", &pool, 1).await, lab.waiter("second", &pool, 1).await);
    assert_eq!(server.seats().reports, 1);

    lab.finish(&first).await;
    let second = lab.until_bound(&second).await;
    assert_eq!(server.seats().reports, 2);

    // No reading has shown this seat, and it lingers.
    let third = lab.waiter("third", &pool, 1).await;
    assert!(server.seats().check_out("second"));
    lab.finish(&second).await;
    lab.until(&pool, "it to be outside", |pool| pool["status"]["outside"]["used"] == 1 && pool["status"]["used"] == 0)
        .await;
    assert_eq!((node_of(&lab.reread(&third).await), server.seats().reports), ("", 3));
}

#[tokio::test]
async fn a_failed_report_is_no_reading_and_the_last_figure_goes_stale() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(2, &["desk"]).await);
    let pool = lab.licensed("solver", 9, json!({"whenStale": "Keep"})).await;
    let misspelt = lab.licensed("other", 9, json!({"feature": "veiwer"})).await;
    assert_contains(lab.meter_once(&server).await.unwrap_err(), "the nearest is `viewer`");
    lab.until(&misspelt, "the cause", |pool| text(&Lab::condition(pool, "Ready")["message"]).contains("`viewer`"))
        .await;
    let first = lab.holder("first", &pool, 1).await;
    assert!(server.seats().check_out("first"));
    lab.api.delete(&misspelt).await.unwrap();
    lab.meter_once(&server).await.unwrap();
    let stored = lab.reread(&reading(&pool, json!({}))).await;
    lab.until(&pool, "that reading", |pool| pool["status"]["outside"]["takenAt"] == stored["spec"]["takenAt"]).await;

    server.seats().is_down = true;
    assert_contains(lab.meter_once(&server).await.unwrap_err(), "Cannot connect");
    assert_eq!(lab.reread(&stored).await, stored);
    let second = lab.waiter("second", &pool, 1).await;
    lab.finish(&first).await;
    lab.until(&pool, "the unit to rest", |pool| pool["status"]["outside"]["wantedAfter"].is_string()).await;
    lab.api.patch(&pool, json!({"spec": {"outside": {"staleAfterSeconds": 1}}})).await.unwrap();
    lab.until_bound(&second).await;
    lab.waiter("third", &pool, 1).await;
    assert_contains(lab.berth(&["status", name(&pool)]).await.unwrap(), "STALE reading");
    assert_eq!(metric(lab.sandbox.berth(), &format!("berth_reading_stale{{pool=\"{}\"", name(&pool))).await, 1.0);
}

#[tokio::test]
async fn any_script_writes_a_reading_and_no_clock_keeps_one_fresh() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(2, &["desk"]).await);
    let pool = lab.licensed("solver", 9, json!({"staleAfterSeconds": 2})).await;
    let write = async |hours: i64| {
        let taken_at = Timestamp::now() + SignedDuration::from_hours(hours);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, reading(&pool, json!({"issued": 2, "inUse": 0, "takenAt": taken_at})).to_string())
            .unwrap();
        lab.kubectl(&["apply", "-f", file.path().to_str().unwrap()]).await
    };
    let until_freshness = async |reason: &str| {
        lab.until(&pool, reason, |pool| Lab::condition(pool, "ReadingFresh")["reason"] == reason).await
    };
    until_freshness("Missing").await;
    write(0).await.unwrap();
    assert_contains(write(-1).await.unwrap_err(), "the stored Reading is newer");
    until_freshness("Stale").await;
    write(24).await.unwrap();
    until_freshness("Fresh").await;
    assert_eq!(Lab::condition(&until_freshness("Stale").await, "Ready")["reason"], "NoReading");

    lab.meter_once(&server).await.unwrap();
    lab.until_outside(&pool, 1).await;
    let mistaken =
        lab.berth(&["meter", "--format=flexlm", "--url", &server.url, "--once", "--server", &lab.unique("x")]).await;
    assert_contains(mistaken.unwrap_err(), "no Pool has the outside.server");
    let printed: Value =
        serde_json::from_str(&berth(&["meter", "--format=flexlm", "--url", &server.url, "--print"]).await.unwrap())
            .unwrap();
    assert_eq!(printed["features"]["solver"], json!({"issued": 2, "inUse": 1, "hosts": {"desk.corp.test": 1}}));
}

#[tokio::test]
async fn a_pod_named_after_a_desk_has_none_of_its_seats_until_the_desk_lets_go() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(4, &["ws-12", "ws-13"]).await);
    let pool = lab.licensed("solver", 9, json!({})).await;
    lab.meter_once(&server).await.unwrap();
    let key = format!("seats-before.berth.dev/{}", name(&pool));
    let mimic = lab.holder("ws-12", &pool, 1).await;
    lab.api.patch(&pool, json!({"spec": {"assign": "BeforeScheduling"}})).await.unwrap();
    lab.until_observed(&pool).await;
    let other = lab
        .until_bound(&lab.create(lab.pod_asking("other", &[(&pool, 1)], json!({"spec": {"hostname": "ws-13"}}))).await)
        .await;
    assert!([&mimic, &other].iter().all(|pod| pod["metadata"]["annotations"][&key] == "1"));

    assert!(server.seats().check_out("third"));
    lab.meter_once(&server).await.unwrap();
    lab.until_outside(&pool, 3).await;
    server.seats().hosts.clear();
    lab.meter_once(&server).await.unwrap();
    lab.until(&mimic, "the count to go", |pod| pod["metadata"]["annotations"][&key].is_null()).await;
    assert!(["ws-12", "fourth"].iter().all(|host| server.seats().check_out(host)));
    lab.meter_once(&server).await.unwrap();
    lab.until_outside(&pool, 1).await;
}

#[tokio::test]
async fn no_pod_starts_while_the_server_does_not_serve_the_feature() {
    let (lab, server) = (Lab::with_nodes(1).await, LicenceServer::start(6, &[]).await);
    let pool = lab.licensed("solver", 6, json!({"whenStale": "Keep"})).await;
    lab.meter_once(&server).await.unwrap();
    server.seats().is_unsupported = true;
    assert_contains(lab.meter_once(&server).await.unwrap_err(), "unsupported by licensed server");
    let seen = lab.until(&pool, "no seats", |pool| Lab::condition(pool, "Ready")["reason"] == "NoSeats").await;
    assert_eq!(Lab::condition(&seen, "Ready")["status"], "False");
    assert_contains(text(&Lab::condition(&seen, "Ready")["message"]), "unsupported by licensed server");
    let pod = lab.until_refused(&lab.ask("pod", &pool, 1).await, "no seat").await;
    for command in [&["explain", "-n", &lab.id, "pod"][..], &["status", name(&pool)]] {
        assert_contains(lab.berth(command).await.unwrap(), "unsupported");
    }

    server.seats().is_unsupported = false;
    lab.meter_once(&server).await.unwrap();
    lab.until_bound(&pod).await;
    let unsized_kind = lab.api.patch(&pool, json!({"spec": {"outside": {"kind": "Floating"}}})).await;
    assert_contains(unsized_kind.unwrap_err().to_string(), "set issued");
    lab.api.patch(&pool, json!({"spec": {"outside": {"kind": "Floating", "issued": 2}}})).await.unwrap();
    lab.meter_once(&server).await.unwrap();
    lab.until(&pool, "its own figure", |pool| pool["status"]["outside"]["issued"] == 2).await;
}
