//! A pod, a gang or a loan that either of two pools would do for.

use crate::admission::environment;
use crate::support::*;

/// Each names its own licence server.
async fn two_features(lab: &Lab, more: Value) -> [Value; 2] {
    let first =
        lab.pool("first", merged(json!({"capacity": 1, "env": {"SERVER": "one", "ONLY_FIRST": "x"}}), more.clone()));
    let second = lab.pool("second", merged(json!({"tokens": 4, "env": {"SERVER": "two"}}), more));
    futures::future::join(first, second).await.into()
}

fn either(lab: &Lab, pod: &str, [first, second]: &[Value; 2], more: Value) -> Value {
    let units = format!("{}=1|{}=2", name(first), name(second));
    lab.plain_pod(pod, json!({"metadata": {"annotations": merged(json!({"berth.dev/units": units}), more)}}))
}

fn chosen(pod: &Value) -> &str {
    text(&pod["metadata"]["annotations"]["berth.dev/chosen"])
}

#[tokio::test]
async fn each_pod_gets_one_and_sees_only_its_variables_either_way() {
    for assign in ["AtBind", "BeforeScheduling"] {
        let lab = Lab::with_nodes(1).await;
        let pools = two_features(&lab, json!({"assign": assign})).await;
        let mut pods = Vec::new();
        for pod in ["a", "b", "c"] {
            pods.push(lab.until_bound(&lab.create(either(&lab, pod, &pools, json!({}))).await).await);
        }
        let seen = |pod: &Value| {
            let mut all = environment(pod, &pod["spec"]["containers"][0]);
            all.retain(|variable, value| !value.is_empty() && !variable.ends_with("_NODE"));
            Vec::from_iter(
                all.into_iter().map(|(variable, value)| format!("{}={value}", variable.rsplit('_').next().unwrap())),
            )
        };
        let [first, second] = pools.each_ref().map(|pool| format!("CHOSEN={}", name(pool)));
        let has = |pod: &Value, all: &[&str]| {
            seen(pod).len() == all.len() && all.iter().all(|each| seen(pod).contains(&each.to_string()))
        };
        assert!(has(&pods[0], &[&first, "DEVICES=0", "FIRST=x", "SERVER=one"]), "{:?}", seen(&pods[0]));
        assert!(has(&pods[1], &[&second, "COUNT=2", "SERVER=two"]), "{:?}", seen(&pods[1]));

        let waiter = lab.until_refused(&lab.create(either(&lab, "d", &pools, json!({}))).await, name(&pools[1])).await;
        for pool in &pools {
            lab.until(pool, "its waiter", |pool| pool["status"]["waiting"] == 1).await;
        }
        let explained: String = lab.berth(&["explain", "d", "-n", &lab.id]).await.unwrap().split_whitespace().collect();
        assert_contains(explained, &format!("1unitof{}or2unitsof{}", name(&pools[0]), name(&pools[1])));
        let forged = json!({"metadata": {"annotations": {"berth.dev/chosen": name(&pools[0])}}});
        assert_contains(lab.api.patch(&pods[1], forged).await.unwrap_err(), "cannot change");
        lab.finish(&pods[1]).await;
        assert_eq!(chosen(&lab.until_bound(&waiter).await), name(&pools[1]));
    }
}

#[tokio::test]
async fn a_quota_counts_the_one_that_was_got() {
    let lab = Lab::with_nodes(1).await;
    let pools = two_features(&lab, json!({})).await;
    let hard = json!({format!("requests.berth.dev/{}", name(&pools[0])): 0, format!("requests.berth.dev/{}", name(&pools[1])): 2});
    let metadata = json!({"namespace": lab.id, "name": "licences"});
    let quota = lab
        .create(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}}))
        .await;
    lab.api.patch_status(&quota, json!({"hard": hard, "used": {}})).await.unwrap();
    let probe = either(
        &lab,
        "probe",
        &pools,
        json!({"berth.dev/units": format!("{}=1|{}=3", name(&pools[0]), name(&pools[1]))}),
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, probe.to_string()).unwrap();
    let dry_run = ["create", "--dry-run=server", "--warnings-as-errors", "-f", file.path().to_str().unwrap()];
    until("Berth to know the quota", || async {
        lab.kubectl(&dry_run).await.err().filter(|said| said.contains("at most 0"))
    })
    .await;
    assert_eq!(
        chosen(&lab.until_bound(&lab.create(either(&lab, "a", &pools, json!({}))).await).await),
        name(&pools[1])
    );
    lab.until_refused(&lab.create(either(&lab, "b", &pools, json!({}))).await, "at most 2 units").await;
}

#[tokio::test]
async fn a_gang_takes_the_one_that_has_room_for_all_and_evicts_for_it() {
    let lab = Lab::with_nodes(1).await;
    let pools = two_features(&lab, json!({"preemption": "LowerPriority"})).await;
    let (urgent, low) = tokio::join!(lab.ranked(10), lab.holder("low", &pools[1], 1));
    let gang = json!({"berth.dev/gang": "pair", "berth.dev/gang-size": "2"});
    let members = ["a", "b"].map(|pod| lab.create(merged(either(&lab, pod, &pools, gang.clone()), urgent.clone())));
    for member in futures::future::join_all(members).await {
        assert_eq!(chosen(&lab.until_bound(&member).await), name(&pools[1]));
    }
    lab.until_gone(&low).await;
    assert!(lab.holds(&pools[0]).await.is_empty());
}

#[tokio::test]
async fn a_loan_of_several_pools_comes_whole_and_goes_by_one_name() {
    let lab = Lab::with_nodes(1).await;
    let ([first, second], viewer) =
        tokio::join!(two_features(&lab, json!({})), lab.pool("viewer", json!({"capacity": 1})));
    let (_, blocker) = tokio::join!(lab.holder("first", &first, 1), lab.holder("viewer", &viewer, 1));
    let ask = format!("{}=1|{}=2,{}=1", name(&first), name(&second), name(&viewer));
    let run = async |words: &[&str]| lab.berth(&[&[words[0], "-n", &lab.id], &words[1..]].concat()).await;
    assert_contains(run(&["borrow", "a=1|b"]).await.unwrap_err(), "\"b\" in entry 1, with no count");
    assert_contains(run(&["borrow", &ask, "--count=2"]).await.unwrap_err(), "leave out --count");
    let free_the_viewer = async {
        lab.until(&viewer, "the loan to wait", |pool| pool["status"]["waiting"] == 1).await;
        assert!(lab.holds(&second).await.is_empty(), "nothing is lent in part");
        lab.finish(&blocker).await;
    };
    let borrow = ["borrow", &ask, "--name=mine"];
    let (printed, ()) = tokio::join!(run(&borrow), free_the_viewer);
    let printed = printed.unwrap();
    for part in
        [&format!("BERTH_CHOSEN='{}'", name(&second)), "SERVER='two'", "_VIEWER_DEVICES='0'", "BERTH_CLAIM='mine'"]
    {
        assert_contains(printed.replace(&lab.id.to_uppercase().replace('-', "_"), "").replace("__", "_"), part);
    }
    assert!(!printed.contains("ONLY_FIRST"));
    assert_eq!(run(&["extend", "mine", "--for=10m"]).await.unwrap().matches("now ends").count(), 2);
    assert_eq!(run(&["return", "mine"]).await.unwrap().matches("Returned").count(), 2);

    assert_eq!(run(&["borrow", &ask, "--", "/bin/sh", "-c", "printf $SERVER"]).await.unwrap(), "two");
    let claims = async || lab.api.list("berth.dev/v1", "Claim", &lab.id, "").await.unwrap();
    until("its Claims to go", || async { claims().await.is_empty().then_some(()) }).await;
}

#[tokio::test]
async fn a_booking_takes_the_first_alternative_that_is_certain() {
    let lab = Lab::with_nodes(1).await;
    let [first, second] = two_features(&lab, json!({"maxBookingDays": 3})).await;
    lab.holder("endless", &first, 1).await;
    let ask = format!("{}=1|{}=4", name(&first), name(&second));
    let book = async |loan| lab.berth(&["borrow", &ask, "-n", &lab.id, loan, "--at=2999-01-01T00:00:00Z"]).await;
    assert_contains(book("--name=far").await.unwrap_err(), "3 days ahead");
    let at = format!("--at={:.0}", jiff::Timestamp::now() + jiff::SignedDuration::from_hours(24));
    lab.berth(&["borrow", &ask, "-n", &lab.id, "--name=mine", &at]).await.unwrap();
    let claims = lab.api.list("berth.dev/v1", "Claim", &lab.id, "").await.unwrap();
    assert_eq!(Vec::from_iter(claims.iter().map(|claim| text(&claim["spec"]["pool"]))), [name(&second)]);
}
