//! Berth adds machines for the pods that wait on its Pools. These tests share the sandbox's own Rancher cluster.

use berth::sandbox::rancher::{CLUSTER_NAME, NEW_MACHINES};

use super::*;

/// Adds a machine pool whose nodes only this lab's pods select, and waits for its machines.
async fn add_machines(lab: &Lab, name: &str, quantity: u32, max: u32, more: Value) -> String {
    let name = lab.unique(name);
    let pool = merged(merged(machine_pool(&name, quantity, 0, max), json!({"labels": {"lab": lab.id}})), more);
    rancher::edit_pools(&lab.api, CLUSTER_NAME, |pools| pools.push(pool.clone())).await.unwrap();
    until("the first machines", || async {
        let machines = rancher::machines(&lab.api, CLUSTER_NAME, &name).await.unwrap();
        (machines.iter().filter(|each| each["status"]["phase"] == "Running").count() == quantity as usize).then_some(())
    })
    .await;
    name
}

async fn quantity(lab: &Lab, machines: &str) -> Value {
    rancher::read_pool(&lab.api, CLUSTER_NAME, machines).await.unwrap()["quantity"].take()
}

fn new_machines(behaviour: &str) -> Value {
    annotated(json!({}), NEW_MACHINES, behaviour)
}

/// Creates a pod that asks for one unit and some CPUs.
async fn ask_with_cpu(lab: &Lab, pod: &str, pool: &Value, cpu: &str) -> Value {
    let mut pod = lab.pod_asking(pod, &[(pool, 1)], json!({}));
    pod["spec"]["containers"][0]["resources"]["limits"]["cpu"] = cpu.into();
    lab.create(pod).await
}

#[tokio::test]
async fn full_slots_grow_the_pool_by_one_until_its_maximum() {
    let lab = lab().await;
    // Another cluster that would do as well, whose Berth runs with --no-scale-up.
    let unscaled = merged(machine_pool("w", 0, 0, 5), json!({"labels": {"lab": lab.id}}));
    let passive = Served::start_with(lab, &[unscaled], Setup::default()).await;
    let lab = &passive.lab;
    let tainted = add_machines(lab, "tainted", 0, 5, json!({"taints": [{"key": "k", "effect": "NoSchedule"}]})).await;
    let machines = add_machines(lab, "w", 1, 2, json!({})).await;
    let slots = lab.pool("slots", json!({"scope": "Node", "capacity": 1})).await;
    let first = lab.holder("first", &slots, 1).await;
    assert_eq!(quantity(lab, &machines).await, 1);

    let second = lab.ask("second", &slots, 1).await;
    lab.until_event(&second, "MachineRequested", &format!("{machines} grows from 1 to 2")).await;
    assert_ne!(node_of(&lab.until_bound(&second).await), node_of(&first));

    let third = lab.waiter("third", &slots, 1).await;
    lab.until_event(&third, "NoMachineAdded", &format!("{machines}: it is at its max-size of 2")).await;
    assert_eq!([quantity(lab, &machines).await, quantity(lab, &tainted).await], [2, 0]);
    assert_eq!(passive.quantity("w").await, 0);
}

#[tokio::test]
async fn machines_on_their_way_are_counted_and_a_full_cluster_pool_adds_none() {
    let lab = lab().await;
    let machines = add_machines(&lab, "w", 0, 9, new_machines("hang")).await;
    let seats = lab.pool("seats", json!({"capacity": 2})).await;
    let mut pods = Vec::new();
    for (pod, growth) in [("a", "from 0 to 1"), ("b", "from 1 to 2")] {
        pods.push(ask_with_cpu(&lab, pod, &seats, "3").await);
        lab.until_event(&pods[pods.len() - 1], "MachineRequested", growth).await;
    }
    let seatless = ask_with_cpu(&lab, "seatless", &seats, "3").await;
    lab.until_refused(&seatless, "nodes").await;
    // Berth tells a pod this only from a plan that adds nothing, and that plan has seen the pods above.
    let open = lab.pool("open", json!({"unlimited": true})).await;
    let huge = ask_with_cpu(&lab, "huge", &open, "64").await;
    lab.until_event(&huge, "NoMachineAdded", "No machine is added").await;
    assert_eq!(quantity(&lab, &machines).await, 2);

    rancher::edit_pools(&lab.api, CLUSTER_NAME, |pools| {
        let pool = pools.iter_mut().find(|pool| pool["name"] == machines).unwrap();
        pool["machineDeploymentAnnotations"][NEW_MACHINES] = "start".into();
    })
    .await
    .unwrap();
    until("two of the three pods to be bound", || async {
        let pods = lab.api.list("v1", "Pod", &lab.id, "").await.unwrap();
        (pods.iter().filter(|pod| !node_of(pod).is_empty()).count() == 2).then_some(())
    })
    .await;
    assert_eq!(quantity(&lab, &machines).await, 2);
}

#[tokio::test]
async fn a_pool_whose_machines_fail_is_passed_over() {
    let lab = lab().await;
    let failing = add_machines(&lab, "failing", 0, 9, new_machines("fail-and-stay")).await;
    let remade = add_machines(&lab, "remade", 0, 9, new_machines("fail")).await;
    let spare = add_machines(&lab, "spare", 0, 1, json!({})).await;
    let slots = lab.pool("slots", json!({"scope": "Node", "capacity": 1})).await;
    let first = lab.ask("first", &slots, 1).await;
    assert_contains(node_of(&lab.until_bound(&first).await), &spare);

    let second = lab.waiter("second", &slots, 1).await;
    let event = lab.until_event(&second, "NoMachineAdded", &format!("{failing}: Berth backs off")).await;
    assert_contains(&event["message"], "no quota");
    assert_contains(&event["message"], &format!("{remade}: Berth backs off"));
    assert_eq!([quantity(&lab, &failing).await, quantity(&lab, &remade).await], [1, 1]);
    // Or the pretend Rancher would go on making machines beside the other tests.
    rancher::edit_pools(&lab.api, CLUSTER_NAME, |pools| pools.retain(|pool| pool["name"] != remade)).await.unwrap();
}

#[tokio::test]
async fn a_pod_that_would_not_fit_beside_the_daemons_gets_no_machine() {
    let lab = lab().await;
    let machines = add_machines(&lab, "w", 1, 9, json!({})).await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"});
    let container = json!({"name": "main", "image": "app", "resources": {"requests": {"cpu": "500m"}}});
    let daemon = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"containers": [container]}});
    lab.until_bound(&lab.create(lab.plain_pod("daemon", daemon)).await).await;

    let open = lab.pool("open", json!({"unlimited": true})).await;
    let whole_node = ask_with_cpu(&lab, "whole-node", &open, "4").await;
    lab.until_event(&whole_node, "NoMachineAdded", &format!("{machines}: Insufficient cpu")).await;
    assert_eq!(quantity(&lab, &machines).await, 1);
}
