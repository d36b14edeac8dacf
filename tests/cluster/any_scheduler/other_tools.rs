//! Beside what acts on limits: LimitRanges, ResourceQuotas and other webhooks.

use super::{early, shared};
use crate::admission::other_tools::webhook_with;
use crate::support::*;

fn object(lab: &Lab, kind: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"namespace": lab.id, "name": "rules"}, "spec": spec})
}

fn asked(pod: &Value) -> &str {
    text(&pod["metadata"]["annotations"]["berth.dev/units"])
}

async fn until_denied(lab: &Lab, pod: &Value, cause: &str) {
    until(cause, || async { lab.api.dry_run(pod).await.err().filter(|error| error.to_string().contains(cause)) }).await;
}

#[tokio::test]
async fn a_limit_range_gives_its_default_once_and_its_bounds_hold() {
    let lab = shared().await;
    let pool = lab.pool("seat", early(json!({"capacity": 9}))).await;
    let (seat, resource) = (name(&pool), format!("berth.dev/{}", name(&pool)));
    let limits = |least: u32| json!({"limits": [{"type": "Container", "min": {&resource: least}, "default": {&resource: 1}, "max": {&resource: 3}}]});
    let range = lab.create(object(&lab, "LimitRange", limits(0))).await;
    let plain = lab.plain_pod("plain", json!({}));
    until("the default", || async { lab.api.dry_run(&plain).await.ok().filter(|pod| !asked(pod).is_empty()) }).await;

    let pod = lab.until_bound(&lab.create(plain.clone()).await).await;
    assert_eq!((asked(&pod), lab.holds(&pool).await.len()), (format!("{seat}=1").as_str(), 1));
    assert_eq!(asked(&lab.ask("own", &pool, 3).await), format!("{seat}=3"));
    until_denied(&lab, &lab.pod_asking("greedy", &[(&pool, 4)], json!({})), "ask for at most 3 of pool").await;
    lab.api.patch(&range, json!({"spec": limits(1)})).await.unwrap();
    until_denied(&lab, &lab.plain_pod("unable", json!({})), "remove that min").await;
}

#[tokio::test]
async fn a_pod_runs_though_a_reinvokedother_adds_its_limit_again() {
    let lab = shared().await;
    let pool = lab.pool("seat", early(json!({"capacity": 9}))).await;
    let resource = format!("berth.dev/{}", name(&pool));
    let other = webhook_with(&lab, "kyverno", "IfNeeded", move |pod| {
        let insists = name(pod).starts_with("insisted");
        match pod["spec"]["containers"][0]["resources"]["limits"][&resource].is_null() || insists {
            true => {
                json!([{"op": "add", "path": "/spec/containers/0/resources", "value": {"limits": {&resource: "2"}}}])
            }
            false => json!([]),
        }
    })
    .await;
    let plain = lab.plain_pod("plain", json!({}));
    until("the webhook", || async { lab.api.dry_run(&plain).await.ok().filter(|pod| !asked(pod).is_empty()) }).await;
    let asking = |pod| lab.pod_asking(pod, &[(&pool, 1)], json!({}));
    for (pod, count) in [(plain.clone(), 2), (asking("own"), 1), (asking("insisted"), 2)] {
        let pod = lab.until_bound(&lab.create(pod).await).await;
        assert_eq!(devices(&pod, &pool).split(',').count(), count, "{pod}");
    }
    lab.api.delete(&other.0).await.unwrap();
}

#[tokio::test]
async fn a_resource_quota_holds_for_pods_and_claims_until_it_is_raised() {
    let lab = shared().await;
    let pool = lab.pool("seat", early(json!({"capacity": 9}))).await;
    let hard = |most: u32| json!({"hard": {format!("requests.berth.dev/{}", name(&pool)): most}});
    let quota = lab.create(object(&lab, "ResourceQuota", hard(1))).await;
    // No controller runs here, and the API server admits no pod by a quota that has no status.
    let used = json!({"used": hard(0)["hard"]});
    lab.api.patch_status(&quota, merged(hard(1), used)).await.unwrap();
    let too_large = lab.pod_asking("large", &[(&pool, 2)], json!({}));
    let is_seen = async || crate::admission::warnings_for(&lab, &too_large).await.contains("at most 1").then_some(());
    until("Berth to see the quota", is_seen).await;

    let first = lab.holder("first", &pool, 1).await;
    let second = lab.until_refused(&lab.ask("second", &pool, 1).await, "at most 1 unit").await;
    lab.claim("around", &pool, json!({})).await;
    let third = lab.create(lab.pod_claiming("third", "around", json!({}))).await;
    lab.until_refused(&third, "at most 1 unit").await;
    lab.finish(&first).await;
    lab.until_bound(&second).await;
    assert_eq!(lab.holds(&pool).await.len(), 1);
    lab.api.patch(&quota, json!({"spec": hard(2)})).await.unwrap();
    lab.until_bound(&third).await;

    let scoped = object(&lab, "ResourceQuota", merged(hard(1), json!({"scopes": ["Terminating"]})));
    lab.create(merged(scoped, json!({"metadata": {"name": "scoped"}}))).await;
    let brief = lab.pod_asking("brief", &[(&pool, 1)], json!({"spec": {"activeDeadlineSeconds": 60}}));
    until_denied(&lab, &brief, "move that limit to a quota with no scope").await;
    lab.ask("lasting", &pool, 1).await;
}
