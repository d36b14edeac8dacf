//! A cluster so large that the scheduler offers Berth only a sample of its nodes.

use berth::sandbox::MANUAL;

use crate::support::*;

#[tokio::test]
async fn units_sharers_and_victims_are_found_outside_the_sample() {
    let lab = Lab::private(|options| (options.nodes, options.kubelets) = (500, false)).await;
    let anywhere = || json!({"metadata": {"annotations": {MANUAL: "true"}}, "spec": {"nodeSelector": null}});
    let ask =
        |pod: String, pool: &Value, more| lab.create(lab.pod_asking(&pod, &[(pool, 1)], merged(anywhere(), more)));
    let devices = json!([{"name": "only", "nodeName": "node-7"}]);
    let rig = lab.pool("rig", json!({"scope": "Node", "devices": devices, "preemption": "LowerPriority"})).await;
    let hosts = lab.pool("hosts", json!({"capacity": 9, "countPer": "Node"})).await;

    // Each sample starts where the last one ended, so most of these miss.
    let mut holder = lab.until_bound(&ask("first".into(), &rig, json!({})).await).await;
    for priority in 1..=4 {
        let urgent = ask(format!("urgent{priority}"), &rig, lab.ranked(priority).await).await;
        lab.until(&holder, "its eviction", |pod| pod["metadata"]["deletionTimestamp"].is_string()).await;
        lab.api.delete_with(&holder, json!({"gracePeriodSeconds": 0})).await.unwrap();
        holder = lab.until_bound(&urgent).await;
    }
    for at in 0..6 {
        lab.until_bound(&ask(format!("sharer{at}"), &hosts, json!({})).await).await;
    }
    assert_eq!(lab.holds(&hosts).await.len(), 1);
    assert!(metric(lab.sandbox.berth(), "berth_wakes_total").await >= 4.0);
}
