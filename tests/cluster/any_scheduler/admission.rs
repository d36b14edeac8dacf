//! What the webhook makes of such pods, and what nobody else can do to them.

use super::{OTHER, Site, early, shared, until_assigned};
use crate::support::*;

fn units(asks: &str) -> Value {
    json!({"metadata": {"annotations": {"berth.dev/units": asks}}})
}

#[tokio::test]
async fn an_ask_moves_to_where_its_way_needs_it() {
    let lab = shared().await;
    let (seats, more) =
        (lab.pool("seats", early(json!({"capacity": 9}))).await, lab.pool("more", early(json!({"tokens": 9}))).await);
    let at_bind = lab.pool("at-bind", json!({"capacity": 9})).await;
    let admit = async |asks: &[(&Value, u32)], more| lab.api.dry_run(&lab.pod_asking("pod", asks, more)).await;
    let (seats_name, more_name, at_bind_name) = (name(&seats), name(&more), name(&at_bind));

    let copied = json!({"metadata": {"annotations": {"berth.dev/assigned-at": "2030-01-01T00:00:00Z"}},
        "spec": {"schedulerName": OTHER, "schedulingGates": [{"name": "berth.dev/line"}, {"name": "a.io/b"}]}});
    let pod = admit(&[(&seats, 2), (&more, 3)], merged(units(&format!("{seats_name} = 2")), copied)).await.unwrap();
    assert_eq!(pod["metadata"]["annotations"]["berth.dev/units"], format!("{more_name}=3,{seats_name}=2"));
    assert_eq!(pod["metadata"]["annotations"]["berth.dev/assigned-at"], Value::Null);
    let zeros = json!({format!("berth.dev/{seats_name}"): "0", format!("berth.dev/{more_name}"): "0"});
    assert_eq!(pod["spec"]["containers"][0]["resources"], json!({"limits": zeros, "requests": zeros}));
    assert_eq!(pod["spec"]["schedulingGates"], json!([{"name": "a.io/b"}, {"name": "berth.dev/assign"}]));
    assert_eq!(pod["spec"]["schedulerName"], OTHER);

    let gated = json!({"spec": {"schedulingGates": [{"name": "berth.dev/assign"}]}});
    let pod = admit(&[(&seats, 1)], merged(units(&format!("{at_bind_name}=2")), gated)).await.unwrap();
    let requests = json!({format!("berth.dev/{seats_name}"): "1", format!("berth.dev/{at_bind_name}"): "2", "berth.dev/managed": "0"});
    assert_eq!(pod["spec"]["containers"][0]["resources"]["requests"], requests);
    assert_eq!((&pod["spec"]["schedulerName"], &pod["spec"]["schedulingGates"]), (&json!("berth"), &Value::Null));

    assert_eq!(admit(&[], units("none=0, other=00")).await.unwrap()["spec"]["schedulingGates"], Value::Null);
    for (asks, more, part) in [
        (vec![(&seats, 1)], units(&format!("{seats_name}=2")), "make them agree"),
        (vec![], units(seats_name), "with no count"),
        (vec![], units("missing=1"), "does not exist"),
        (vec![(&seats, 1)], json!({"spec": {"nodeName": "n"}}), "nodeName"),
        (vec![(&at_bind, 1)], json!({"spec": {"schedulerName": OTHER}}), "with assign: BeforeScheduling in pool"),
    ] {
        assert_contains(admit(&asks, more).await.unwrap_err(), part);
    }
    assert_contains(lab.api.patch(&seats, json!({"spec": {"assign": "Early"}})).await.unwrap_err(), "BeforeScheduling");
    let slots = merged(
        seats.clone(),
        json!({"metadata": {"name": "slots", "resourceVersion": null}, "spec": {"scope": "Node"}}),
    );
    assert_contains(lab.api.dry_run(&slots).await.unwrap_err(), "units need a node");
}

#[tokio::test]
async fn an_unchanged_file_applies_again_while_it_waits_and_once_it_runs() {
    let lab = shared().await;
    let selector = json!({"matchLabels": {"kubernetes.io/os": "linux"}});
    let (seats, more) = (
        lab.pool("seats", early(json!({"capacity": 0, "nodeSelector": selector}))).await,
        lab.pool("more", early(json!({"capacity": 9}))).await,
    );
    let at_bind = lab.pool("at-bind", json!({"capacity": 9})).await;
    let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "lab", "operator": "Exists"}]}]});
    let affinity =
        json!({"spec": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}});
    let (client, server) = (&["--server-side=false"][..], &["--server-side"][..]);
    let both = units(&format!("{}=1", name(&more)));
    let files = [
        (lab.pod_asking("client", &[(&seats, 1)], both.clone()), client),
        (lab.pod_asking("server", &[(&seats, 1)], both), server),
        (lab.pod_asking("choosy", &[(&seats, 1)], affinity.clone()), client),
        (lab.pod_asking("forced", &[(&seats, 1)], affinity), &["--server-side", "--force-conflicts"]),
        (lab.pod_asking("limited", &[], units(&format!("{}=1", name(&at_bind)))), server),
        (lab.pod_asking("limited-too", &[], units(&format!("{}=1", name(&at_bind)))), client),
    ];
    let apply = async |pod: &Value, flags: &[&str]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, pod.to_string()).unwrap();
        lab.kubectl(&[&["apply", "-f", file.path().to_str().unwrap()], flags].concat()).await
    };
    for (pod, flags) in files.iter().chain(&files) {
        apply(pod, flags).await.unwrap();
    }
    lab.api.patch(&seats, json!({"spec": {"capacity": 9}})).await.unwrap();
    for (pod, flags) in &files[..4] {
        let before = lab.until_bound(pod).await;
        apply(pod, flags).await.unwrap();
        assert_eq!(lab.reread(pod).await["spec"], before["spec"]);
    }
    assert_contains(
        apply(&lab.pod_asking("choosy", &[(&seats, 2)], json!({})), client).await.unwrap_err(),
        "Forbidden",
    );
}

#[tokio::test]
async fn an_editor_cannot_lift_the_gate_forge_devices_or_change_the_ask_with_berth_up_or_down() {
    let site = Site::start(|_| {}).await;
    let lab = site.lab().await;
    let pool = lab.pool("seat", early(json!({"capacity": 1}))).await;
    let (holder, waiter) = (lab.holder("holder", &pool, 1).await, lab.waiter("waiter", &pool, 1).await);
    let in_lab = format!("--namespace={}", lab.id);
    lab.kubectl(&[&in_lab, "create", "role", "edit", "--verb=*", "--resource=pods,pods/status"]).await.unwrap();
    lab.kubectl(&[&in_lab, "create", "rolebinding", "edit", "--role=edit", "--user=editor"]).await.unwrap();
    let patch_as = async |user: &str, pod: &Value, patch: &Value, flags: &[&str]| {
        lab.kubectl(&[&[&in_lab, "--as", user, "patch", "pod", name(pod), "-p", &patch.to_string()], flags].concat())
            .await
    };
    until("the role", || async { patch_as("editor", &waiter, &label_of("b"), &[]).await.ok() }).await;

    let note = |key: &str, value: Value| json!({"metadata": {"annotations": {key: value}}});
    let devices = note(&format!("devices.berth.dev/{}", name(&pool)), "1".into());
    let (lift, stamp) =
        (json!({"spec": {"schedulingGates": null}}), note("berth.dev/assigned-at", "2090-01-01T00:00:00Z".into()));
    let whole = merged(merged(lift.clone(), stamp.clone()), devices.clone());
    let edits = [devices, stamp, units(&format!("{}=2", name(&pool))), note("berth.dev/units", Value::Null)];
    for is_up in [true, false] {
        if !is_up {
            lab.sandbox.berth().process.kill();
        }
        for patch in [&lift, &whole] {
            assert_contains(patch_as("editor", &waiter, patch, &[]).await.unwrap_err(), "ValidatingAdmissionPolicy");
        }
        for (pod, flags) in [(&holder, &[][..]), (&waiter, &[]), (&waiter, &["--subresource=status"])] {
            for patch in &edits {
                assert_contains(
                    patch_as("editor", pod, patch, flags).await.unwrap_err(),
                    "cannot change once the pod exists",
                );
            }
        }
    }
    assert_contains(lab.api.patch(&waiter, lift).await.unwrap_err(), "as it gives the pod its units");
    let forged = lab.plain_pod("forged", merged(whole.clone(), units(&format!("{}=1", name(&pool)))));
    assert_contains(lab.api.create(&forged).await.unwrap_err(), "failed calling webhook");

    let berth = "system:serviceaccount:berth-system:berth";
    for more in [label_of("c"), note("other", "x".into()), json!({"spec": {"nodeSelector": {"a": "b"}}})] {
        assert_contains(
            patch_as(berth, &waiter, &merged(whole.clone(), more), &[]).await.unwrap_err(),
            "may only lift",
        );
    }

    lab.sandbox.berth().process.restart().unwrap();
    lab.finish(&holder).await;
    until_assigned(&lab, &waiter).await;

    lab.kubectl(&["delete", "validatingadmissionpolicybinding", "berth-gate"]).await.unwrap();
    let unguarded = lab.pod_asking("unguarded", &[(&pool, 1)], json!({}));
    let refusal = until("Berth to notice", || async { lab.api.dry_run(&unguarded).await.err() }).await;
    assert_contains(refusal, "the admission policy berth-gate is not in force");

    lab.kubectl(&["delete", "mutatingwebhookconfiguration", "berth", "zz-berth"]).await.unwrap();
    let is_policys = |error: &anyhow::Error| error.to_string().contains("was not prepared by its webhook");
    until("the policy to refuse it", || async { Some(lab.api.dry_run(&forged).await.unwrap_err()).filter(is_policys) })
        .await;
}

#[tokio::test]
async fn uninstalling_names_every_pod_that_it_leaves_pending() {
    let lab = Lab::private(|options| options.scheduler = false).await;
    let (first, late) =
        (lab.pool("first", early(json!({"capacity": 1}))).await, lab.pool("late", json!({"capacity": 0})).await);
    until_assigned(&lab, &lab.ask("served", &first, 1).await).await;
    lab.ask("gated", &first, 1).await;
    lab.ask("unscheduled", &late, 1).await;
    let behind = json!({"spec": {"schedulingGates": [{"name": "a.io/b"}, {"name": "berth.dev/line"}]}});
    let tail = lab.create(lab.pod_asking("tail", &[(&late, 1)], behind)).await;
    lab.create(lab.plain_pod("plain", json!({}))).await;
    let printed = lab.berth(&["uninstall", "--yes"]).await.unwrap();
    let named = Vec::from_iter(printed.lines().filter_map(|line| line.strip_prefix(&format!("  {}/", lab.id))));
    assert_eq!(named, ["gated", "tail", "unscheduled"], "{printed}");
    assert_eq!(lab.reread(&tail).await["spec"]["schedulingGates"], json!([{"name": "a.io/b"}]));
}

fn label_of(value: &str) -> Value {
    json!({"metadata": {"labels": {"a": value}}})
}

#[tokio::test]
async fn a_copy_of_a_holder_is_told_the_same_device() {
    let lab = shared().await;
    let pool = lab.pool("rig", early(json!({"devices": [{"name": "a"}]}))).await;
    let original = lab.holder("original", &pool, 1).await;
    let saved = json!({"metadata": {"annotations": original["metadata"]["annotations"]}});
    let copy = lab.create(lab.plain_pod("copy", saved)).await;
    lab.finish(&original).await;
    assert_eq!(devices(&lab.until_bound(&copy).await, &pool), "a");
}
