//! Backfill, bookings and expected starts.

use super::*;

fn limited(lab: &Lab, pod: &str, pool: &Value, seconds: u32) -> Value {
    lab.pod_asking(pod, &[(pool, 1)], annotated(json!({"berth.dev/hold-seconds": seconds.to_string()})))
}

#[tokio::test]
async fn a_short_pod_fills_in_and_neither_a_long_one_nor_an_extension_delays_a_large_ask() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 2})).await;
    lab.berth(&["borrow", name(&pool), "-n", &lab.id, "--name=loan", "--for=1h"]).await.unwrap();
    let large = lab.waiter("large", &pool, 2).await;
    until_waiting(&lab, &pool, 1).await;
    let long = lab.until_refused(&lab.create(limited(&lab, "long", &pool, 7_200)).await, "pool").await;
    let short = lab.until_bound(&lab.create(limited(&lab, "short", &pool, 600)).await).await;
    lab.until_event(&short, "Allocated", "by backfill").await;
    assert_contains(
        lab.berth(&["extend", "loan", "-n", &lab.id, "--for=1h"]).await.unwrap_err(),
        "counts on its units",
    );
    assert_contains(lab.berth(&["explain", "-n", &lab.id, "large"]).await.unwrap(), "expected to start within");

    lab.finish(&short).await;
    lab.berth(&["return", "loan", "-n", &lab.id]).await.unwrap();
    lab.until_bound(&large).await;
    assert_eq!(node_of(&lab.reread(&long).await), "");
}

#[tokio::test]
async fn a_booking_is_kept_for_its_time_and_a_clash_names_the_next_free_one() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("rig", json!({"capacity": 1, "maxBookingDays": 3})).await;
    let borrow = async |more: &[&str]| {
        let mut command = tokio::process::Command::new(BERTH);
        command.env_clear().env("TZ", "JST-9").env("KUBECONFIG", lab.sandbox.kubeconfig());
        let output = command.args(["borrow", name(&pool), "-n", &lab.id]).args(more).output().await.unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let day = (Timestamp::now() + SignedDuration::from_hours(48)).strftime("%Y-%m-%d").to_string();
    let (is_booked, said) = borrow(&["--name=later", "--for=2h", &format!("--at={day} 09:00")]).await;
    assert!(is_booked && said.contains(&format!("{day} 09:00:00 JST to ")), "{said}");
    let claim = lab.api.get("berth.dev/v1", "Claim", &lab.id, "later").await.unwrap().unwrap();
    assert_eq!(claim["spec"]["notBefore"], format!("{day}T00:00:00Z"));
    for change in [json!({"notBefore": Timestamp::now()}), json!({"holdSeconds": 1}), json!({"count": 2})] {
        assert_contains(lab.api.patch(&claim, json!({"spec": change})).await.unwrap_err(), "cannot change");
    }
    let (is_booked, said) = borrow(&["--name=clash", &format!("--at={day} 10:00")]).await;
    assert!(!is_booked && said.contains(&format!("{day} 11:00:00 JST")), "{said}");
    assert_contains(lab.berth(&["status", name(&pool)]).await.unwrap(), "BOOKED");

    let endless = lab.until_refused(&lab.ask("endless", &pool, 1).await, "are booked").await;
    lab.finish(&lab.until_bound(&lab.create(limited(&lab, "brief", &pool, 3_600)).await).await).await;
    lab.until_holds(&pool, 0).await;

    // At its time it goes before those who have waited longer.
    let start = Timestamp::now() + SignedDuration::from_secs(15);
    let soon =
        lab.claim("soon", &pool, json!({"allocationMode": "Immediate", "holdSeconds": 600, "notBefore": start})).await;
    lab.until(&soon, "it to be certain", |claim| Lab::condition(claim, "Booked")["status"] == "True").await;
    lab.api.delete(&claim).await.unwrap();
    lab.until(&soon, "its units", |claim| claim["status"]["devices"].is_array()).await;
    assert!(Timestamp::now() >= start && node_of(&lab.reread(&endless).await).is_empty());
    lab.api.delete(&soon).await.unwrap();
    lab.until_bound(&endless).await;
}

#[tokio::test]
async fn booked_tokens_are_kept_and_the_rest_go_to_pods() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("solver", json!({"tokens": 100, "maxBookingDays": 1})).await;
    let (booking, start) = book_soon(&lab, &pool, 60).await;
    lab.holder("rest", &pool, 40).await;
    let late = lab.waiter("late", &pool, 1).await;
    lab.until(&booking, "its tokens", |claim| claim["status"]["devices"].is_array()).await;
    assert!(Timestamp::now() >= start && node_of(&lab.reread(&late).await).is_empty());
    let holds = lab.holds(&pool).await;
    assert_contains(holds.iter().find(|hold| hold["spec"]["count"] == 60).unwrap(), "Booking");
    lab.api.delete(&booking).await.unwrap();
    lab.until_bound(&late).await;
}

#[tokio::test]
async fn a_start_is_expected_once_some_holds_have_ended() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 1})).await;
    let mut holder = lab.holder("h", &pool, 1).await;
    for number in 0..8 {
        let next = lab.waiter(&format!("p{number}"), &pool, 1).await;
        assert!(number > 0 || status(&lab, &pool).await["waiting"][0]["expectedStart"].is_null());
        lab.finish(&holder).await;
        holder = lab.until_bound(&next).await;
    }
    lab.until(&pool, "its summary", |pool| pool["status"]["recentHoldSeconds"].is_array()).await;
    lab.waiter("last", &pool, 1).await;
    let about: Value =
        serde_json::from_str(&lab.berth(&["explain", "-n", &lab.id, "last", "-o", "json"]).await.unwrap()).unwrap();
    let times =
        ["earliest", "likely", "latest"].map(|key| text(&about["expectedStart"][key]).parse::<Timestamp>().unwrap());
    assert!(times.is_sorted());
}
