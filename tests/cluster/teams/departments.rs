//! Teams of several namespaces, and past use.

use super::*;

async fn team(lab: &Lab, team: &str, spec: Value) -> Value {
    let metadata = json!({"name": lab.unique(team)});
    lab.create(json!({"apiVersion": "berth.dev/v1", "kind": "Team", "metadata": metadata, "spec": spec})).await
}

async fn until_state(lab: &Lab, team: &Value, reason: &str) -> Value {
    lab.until(team, reason, |team| Lab::condition(team, "Sound")["reason"] == reason).await
}

#[tokio::test]
async fn a_departments_max_holds_across_its_namespaces_and_every_view_shows_the_tree() {
    let (one, two, other) = tokio::join!(Lab::with_nodes(1), Lab::with_nodes(1), Lab::with_nodes(1));
    let digital =
        until_state(&one, &team(&one, "digital", json!({"namespaces": [one.id, two.id]})).await, "Sound").await;
    let shares = json!([{"team": name(&digital), "guaranteed": 1, "max": 3}]);
    let pool =
        one.pool("seats", json!({"capacity": 4, "order": "FairShare", "halfLifeSeconds": 60, "shares": shares})).await;
    let (first, _) = tokio::join!(one.holder("first", &pool, 2), two.holder("second", &pool, 1));
    let waiter = two.until_refused(&two.ask("third", &pool, 1).await, &format!("team {}", name(&digital))).await;
    other.holder("outsider", &pool, 1).await;

    let report = status(&one, &pool).await;
    let row =
        |field: &str, value: &str| report["shares"].as_array().unwrap().iter().find(|row| row[field] == value).unwrap();
    let (whole, part) = (row("team", name(&digital)), row("namespace", &two.id));
    assert_eq!(
        [&whole["used"], &whole["guaranteed"], &whole["max"], &whole["waiting"], &part["used"]],
        [3, 1, 3, 1, 1]
    );
    assert!(part["parents"] == json!([name(&digital)]) && whole["pastUse"].is_number());
    assert_contains(one.berth(&["status", name(&pool)]).await.unwrap(), "PAST");
    assert_contains(two.berth(&["explain", "third", "-n", &two.id]).await.unwrap(), name(&digital));
    let series = format!(r#"berth_team_used_units{{parent="",pool="{}",team="team/{}"}}"#, name(&pool), name(&digital));
    assert_eq!(metric(one.sandbox.berth(), &series).await, 3.0);

    one.finish(&first).await;
    two.until_bound(&waiter).await;
    let usage = async || one.berth(&["usage", name(&pool), "--by", "team", "-o", "json"]).await.unwrap();
    until("usage by team", || async { usage().await.contains(name(&digital)).then_some(()) }).await;
}

#[tokio::test]
async fn a_mistake_in_a_team_gets_a_condition_and_its_pods_are_served() {
    let lab = Lab::with_nodes(1).await;
    let first = team(&lab, "first", json!({"namespaces": [lab.id], "parent": lab.unique("second")})).await;
    until_state(&lab, &first, "NoParent").await;
    let second = team(&lab, "second", json!({"parent": name(&first)})).await;
    assert_contains(&Lab::condition(&until_state(&lab, &second, "Circle").await, "Sound")["message"], name(&first));
    lab.api.patch(&second, json!({"spec": {"parent": null, "namespaces": [lab.id]}})).await.unwrap();
    assert_contains(&Lab::condition(&until_state(&lab, &second, "SharedNamespace").await, "Sound")["message"], &lab.id);
    let shares = json!([{"team": name(&first), "guaranteed": 2}, {"team": name(&second), "guaranteed": 1}]);
    let pool = lab.pool("seats", json!({"capacity": 2, "shares": shares})).await;
    lab.until(&pool, "the fault", |pool| Lab::condition(pool, "SharesSound")["reason"] == "AboveParent").await;
    lab.holder("served", &pool, 2).await;
}

#[tokio::test]
async fn only_an_administrator_moves_a_namespace_into_a_team() {
    let lab = Lab::shared().await;
    let rich = team(&lab, "rich", json!({"namespaceSelector": {"matchLabels": {"department": lab.id}}})).await;
    let own =
        json!([{"apiGroups": [""], "resources": ["namespaces"], "resourceNames": [lab.id], "verbs": ["get", "patch"]}]);
    let kubeconfig = format!("--kubeconfig={}", crate::operator::account(&lab, "owner", own).await.display());
    let (harmless, joining) = ("colour=blue", format!("department={}", lab.id));
    let label =
        async |label: &str| lab.kubectl(&[&kubeconfig, "label", "namespace", &lab.id, label, "--dry-run=server"]).await;
    until("the policy", || async { label(&joining).await.err().filter(|error| error.contains(name(&rich))) }).await;
    label(harmless).await.unwrap();
    lab.kubectl(&["label", "namespace", &lab.id, &joining]).await.unwrap();
    lab.until(&rich, "its namespace", |team| team["status"]["namespaces"] == json!([lab.id])).await;
}

#[tokio::test]
async fn past_use_outlasts_a_restart_with_no_history_and_explain_names_it() {
    let sandbox = Lab::start(|options| options.serve_flags = strings(&["--history-days=0"])).await;
    let (heavy, light) = tokio::join!(Lab::on(sandbox.clone()), Lab::on(sandbox));
    tokio::join!(heavy.node("n", json!({})), light.node("n", json!({})));
    let pool = heavy.pool("seats", json!({"capacity": 100, "order": "FairShare", "halfLifeSeconds": 600})).await;
    let night = heavy.holder("night", &pool, 100).await;
    heavy.until(&pool, "its use", |pool| pool["status"]["used"] == 100).await;
    heavy.finish(&night).await;
    heavy
        .until(&pool, "the past", |pool| {
            pool["status"]["used"] == 0 && pool["status"]["pastUse"]["teams"][0]["team"] == heavy.id
        })
        .await;
    heavy.api.patch(&pool, json!({"spec": {"capacity": 1}})).await.unwrap();
    let blocker = heavy.claim("blocker", &pool, json!({"allocationMode": "Immediate"})).await;
    heavy.until_holds(&pool, 1).await;
    let berth = heavy.sandbox.berth();
    berth.process.kill();
    berth.process.restart().unwrap();
    berth.ready().await.unwrap();

    heavy.waiter("older", &pool, 1).await;
    let newer = light.waiter("newer", &pool, 1).await;
    assert_contains(heavy.berth(&["explain", "older", "-n", &heavy.id]).await.unwrap(), "has lately used");
    let shares = status(&heavy, &pool).await["shares"].take();
    assert!(shares.as_array().unwrap().iter().any(|row| row["namespace"] == heavy.id && row["pastUse"].is_number()));
    heavy.api.delete(&blocker).await.unwrap();
    light.until_bound(&newer).await;
}
