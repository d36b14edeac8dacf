//! DeviceTaintRules: their warnings, their versions and their status.

use super::dra_lab::*;
use super::*;

#[tokio::test]
async fn a_rule_for_every_device_is_warned_of_slowed_and_can_be_taken_back() {
    let (first, _turn) = dra_lab().await;
    let labs = [Lab::on(first.sandbox.clone()).await, first];
    let lab = &labs[0];
    let mut pods = Vec::new();
    for (number, lab) in labs.iter().cycle().take(4).enumerate() {
        pods.push(holder(lab, &format!("pod-{number}"), &format!("pool-{number}"), &[]).await);
    }
    let berth = evictor(lab, &["--eviction-rate=0.001"]).await;
    lab.create(rule("no-selector", Value::Null, taint("NoExecute"))).await;
    let preview = lab.create(rule("preview", json!({"pool": "pool-1"}), taint("NoSchedule"))).await;
    lab.until_event(&preview, "EvictionPreview", "1 pod in 1 namespace would go").await;
    assert_eq!(metric(&berth, PENDING).await + metric(&berth, DELETIONS).await, 0.0);

    let everything = lab.create(rule("everything", json!({}), taint("NoExecute"))).await;
    let warning = lab.until_event(&everything, "SelectsEveryDevice", "4 pods in 2 namespaces must go").await;
    assert_eq!(warning["type"], "Warning");
    until_metric(&berth, DELETIONS, 1.0).await;
    lab.api.delete(&everything).await.unwrap();
    let mut spared = 0;
    for pod in &pods {
        if !is_terminating(&lab.reread(pod).await) {
            lab.until_event(pod, EVENT, "Cancelling deletion").await;
            assert_untouched(lab, pod).await;
            spared += 1;
        }
    }
    assert_eq!(spared, 3);
}

#[tokio::test]
async fn a_rule_that_cannot_be_judged_says_why_and_follows_its_class_and_slices() {
    let (lab, _turn) = dra_lab().await;
    let (pool, class_name) = (lab.unique("pool"), lab.unique("class"));
    let pod = holder(&lab, "pod", &pool, &[]).await;
    let device = lab.create(slice(&pool, 1, "d0", &[])).await;
    let proxy = crate::support::proxy::Proxy::start_for(lab.sandbox.plane(), &["--evict-dra".into()]).await;
    proxy.always("GET /deviceclasses", crate::support::proxy::Fault::Refuse(403));
    let berth = start_as(&lab, &proxy.kubeconfig, &[]).await;
    let evicting = async |name, selector| lab.create(rule(&lab.unique(name), selector, taint("NoExecute"))).await;

    let lacking = evicting("lacking", json!({"selectors": [cel("true"), cel("[1].isSorted()")]})).await;
    lab.until_event(&lacking, "UnsupportedSelector", "selector #1: Berth does not have the function isSorted()").await;
    let by_class = evicting("by-class", json!({"deviceClassName": class_name})).await;
    lab.until_event(&by_class, "UnknownDeviceClass", "Let it list and watch deviceclasses").await;
    berth.ready().await.unwrap();
    proxy.heal();
    lab.until_event(&by_class, "UnknownDeviceClass", &format!("there is no DeviceClass {class_name}")).await;
    lab.create(class(&class_name, json!([cel(&format!("device.attributes['{DRIVER}'].worn"))]))).await;
    lab.until_event(&by_class, "CELRuntimeError", &format!("such as {DRIVER}/{pool}/d0: No such key: worn")).await;
    assert_untouched(&lab, &pod).await;

    let devices = json!([{"name": "d0", "attributes": {"worn": {"bool": true}}}]);
    lab.api.patch(&device, json!({"spec": {"devices": devices}})).await.unwrap();
    lab.until_event(&by_class, "EvictionPreview", "1 pod in 1 namespace must go").await;
    until_evicted(&lab, &pod).await;
}

#[tokio::test]
async fn a_broken_watch_of_classes_holds_up_only_the_evictions_that_rest_on_a_class() {
    let (lab, _turn) = dra_lab().await;
    let (class_name, pools) = (lab.unique("class"), ["classed", "both"].map(|pool| lab.unique(pool)));
    let (classed, both) = (holder(&lab, "classed", &pools[0], &[]).await, holder(&lab, "both", &pools[1], &[]).await);
    for pool in &pools {
        lab.create(slice(pool, 1, "d0", &[])).await;
    }
    lab.create(class(&class_name, json!([]))).await;
    let proxy = crate::support::proxy::Proxy::start_for(lab.sandbox.plane(), &["--evict-dra".into()]).await;
    let berth = start_as(&lab, &proxy.kubeconfig, &[]).await;
    let by_class = |name, effect| rule(&lab.unique(name), json!({"deviceClassName": class_name}), taint(effect));
    lab.until_event(&lab.create(by_class("trial", "NoSchedule")).await, "EvictionPreview", "2 pods").await;

    proxy.always("GET /deviceclasses", crate::support::proxy::Fault::Refuse(403));
    proxy.expire_watches();
    until("the watch to be refused", || async { (proxy.faults() > 0).then_some(()) }).await;
    lab.create(by_class("real", "NoExecute")).await;
    until_metric(&berth, PENDING, 2.0).await;
    taint_pool(&lab, &pools[1], taint("NoExecute")).await;
    until_evicted(&lab, &both).await;
    assert_untouched(&lab, &classed).await;
    proxy.heal();
    until_evicted(&lab, &classed).await;
}

#[tokio::test]
async fn a_pod_that_the_real_scheduler_placed_keeps_its_deadline_over_a_restart() {
    let (lab, _turn) = dra_lab().await;
    lab.node("node", json!({})).await;
    lab.api
        .apply(&json!({"apiVersion": V1, "kind": "DeviceClass", "metadata": {"name": "gpu"}, "spec": {}}))
        .await
        .unwrap();
    let device = lab.create(slice(&lab.id, 1, "d0", &[])).await;
    lab.create(claim(&lab, "gpu", &[tolerate(Some(3_600))])).await;
    let pod = lab.create(merged(pod(&lab, "tolerant", &["gpu"]), json!({"spec": {"nodeName": null}}))).await;
    let scheduler = start_component(&lab, "kube-scheduler", &["--leader-elect=false"]);
    lab.until_bound(&pod).await;
    drop(scheduler);

    // A clock that began again at the restart would leave the pod another hour.
    let berth = evictor(&lab, &[]).await;
    let due = seconds_from_now(5);
    let taints = [taint_since(due - SignedDuration::from_hours(1))];
    lab.api.patch(&device, json!({"spec": {"devices": [{"name": "d0", "taints": taints}]}})).await.unwrap();
    let seen = || async { (metric(&berth, PENDING).await + metric(&berth, DELETIONS).await > 0.0).then_some(()) };
    until("Berth to see the taint", seen).await;
    berth.process.restart().unwrap();
    assert!(deleted_at(&until_evicted(&lab, &pod).await) >= due);
}

#[tokio::test]
async fn follows_the_versions_that_the_server_offers() {
    const V1BETA1: &str = "resource.k8s.io/v1beta1";
    let lab = Lab::on(start_plane("resource.k8s.io/v1=false,resource.k8s.io/v1beta1=true").await).await;
    let (_proxy, kubeconfig) = proxy::start(&lab).await;
    let berth = start_as(&lab, &kubeconfig, &[]).await;
    berth.ready().await.unwrap();
    assert_contains(berth.process.log(), "serves no devicetaintrules");
    lab.api.install_definitions(&[proxy::newer_rules()]).await.unwrap();
    let mut pods = Vec::new();
    for (title, tolerations) in [("by-slice", vec![]), ("by-rule", vec![tolerate(Some(3_600))])] {
        let requests = json!([{"name": "main", "deviceClassName": "gpu", "tolerations": tolerations}]);
        let old_style = json!({"apiVersion": V1BETA1, "spec": {"devices": {"requests": requests}}});
        let claim = lab.create(merged(claim(&lab, title, &[]), old_style)).await;
        let pod = lab.create(pod(&lab, title, &[title])).await;
        lab.api.patch_status(&claim, allocation(title, &[], &[&pod])).await.unwrap();
        pods.push(pod);
    }
    let devices = json!([{"name": "d0", "basic": {"taints": [taint("NoExecute")]}}]);
    lab.create(merged(slice("by-slice", 1, "d0", &[]), json!({"apiVersion": V1BETA1, "spec": {"devices": devices}})))
        .await;
    until_evicted(&lab, &pods[0]).await;

    let rule = rule("trial", json!({"pool": "by-rule"}), taint("None"));
    let rule = lab.create(merged(rule, json!({"apiVersion": proxy::STAND_IN}))).await;
    for (change, status, reason, message) in [
        (json!({}), "False", "NoEffect", "With the effect NoExecute, 1 pod in 1 namespace would go"),
        (
            json!({"effect": "Future"}),
            "False",
            "OtherEffect",
            "With the effect NoExecute, 1 pod in 1 namespace would go",
        ),
        (json!({"effect": "NoExecute"}), "True", "PodsPendingEviction", "1 pod in 1 namespace must go"),
        (json!({"timeAdded": seconds_from_now(-3_600)}), "False", "Completed", "No pod needs to go"),
    ] {
        assert_untouched(&lab, &pods[1]).await;
        lab.api.patch(&rule, json!({"spec": {"taint": change}})).await.unwrap();
        let rule =
            lab.until(&rule, reason, |rule| Lab::condition(rule, "EvictionInProgress")["reason"] == reason).await;
        let condition = Lab::condition(&rule, "EvictionInProgress");
        assert_eq!((text(&condition["status"]), text(&condition["message"])), (status, message));
        assert_eq!(condition["observedGeneration"], rule["metadata"]["generation"]);
    }
    until_evicted(&lab, &pods[1]).await;
}
