//! Every call of cluster-autoscaler's protocol.

use tonic::Code;

use super::grpc::{assert_fails, empty, node_ref, stand_in};
use super::*;

const SETTING: &str = "cluster.provisioning.cattle.io/autoscaler-";

fn marked(machines: &[Value]) -> Vec<&str> {
    let is_marked =
        |machine: &&Value| machine["metadata"]["annotations"]["cluster.x-k8s.io/delete-machine"].is_string();
    machines.iter().filter(is_marked).map(name).collect()
}

#[tokio::test]
async fn groups_nodes_and_templates_are_described() {
    let gpu = merged(
        annotated(machine_pool("gpu", 0, 0, 2), "berth.dev/node-resources", "nvidia.com/gpu=2,cpu=3500m"),
        json!({"labels": {"berth.dev/gpu-type": "a100"}, "taints": [{"key": "gpu", "value": "y", "effect": "NoSchedule"}]}),
    );
    // Rancher shortens a deployment's name once cluster and pool are this long together.
    let long = "w".repeat(62);
    let served = Served::start(&[
        annotated(machine_pool("bad", 0, 0, 2), &format!("{SETTING}max-size"), "lots"),
        json!({"name": "plain"}),
        merged(machine_pool("theirs", 1, 1, 3), json!({"autoscalingMinSize": 1, "autoscalingMaxSize": 3})),
        annotated(machine_pool(&long, 1, 1, 3), &format!("{SETTING}resource-cpu"), Value::Null),
        gpu,
    ])
    .await;
    let worker = &served.until_machines(&long, 1, "Running").await[0];
    let theirs = &served.until_machines("theirs", 1, "Running").await[0];
    let autoscaler = served.autoscaler();
    autoscaler.refresh().await;

    let groups = autoscaler.call("NodeGroups", empty()).await.unwrap().all(1);
    let groups: Vec<_> = groups.iter().map(|group| (group.text(1), group.number(2), group.number(3))).collect();
    assert_eq!(groups, [(long.clone(), 1, 3), ("gpu".into(), 0, 2)]);
    assert_eq!(autoscaler.about("NodeGroupTargetSize", &long).await.unwrap().number(1), 1);
    assert_fails(autoscaler.about("NodeGroupTargetSize", "bad").await, Code::NotFound, "max-size is \"lots\"");
    assert_fails(autoscaler.resize("theirs", 1).await, Code::NotFound, "Rancher's own autoscaler");
    assert_eq!(metric(&served.berth, "berth_rancher_machine_pool_left_alone").await, 2.0);

    assert_eq!(autoscaler.group_for(node_ref(worker)).await, long);
    assert_eq!(autoscaler.group_for(stand_in(text(&worker["spec"]["providerID"]))).await, long);
    assert_eq!(autoscaler.group_for(node_ref(theirs)).await, "");
    assert_eq!(autoscaler.group_for(empty().with(2, "custom")).await, "");
    let instance = autoscaler.about("NodeGroupNodes", &long).await.unwrap().one(1);
    assert_eq!((instance.text(1).as_str(), instance.one(2).number(1)), (text(&worker["spec"]["providerID"]), 1));

    let template = autoscaler.about("NodeGroupTemplateNodeInfo", "gpu").await.unwrap();
    assert_eq!(template.one(1), template.one(2), "old autoscalers read field 1, and new ones field 2");
    let (metadata, taint, status) = (template.one(2).one(1), template.one(2).one(2).one(5), template.one(2).one(3));
    let labels = metadata.map(11, |entry| entry.text(2));
    assert_eq!([&labels["berth.dev/gpu-type"], &labels["kubernetes.io/os"]], ["a100", "linux"]);
    assert_eq!(labels["kubernetes.io/hostname"], metadata.text(1));
    assert_eq!([1, 2, 3].map(|field| taint.text(field)), ["gpu", "y", "NoSchedule"]);
    for field in [1, 2] {
        let expected = json!({"cpu": "3500m", "memory": "8589934592", "nvidia.com/gpu": "2", "pods": "110"});
        assert_eq!(json!(status.map(field, |entry| entry.one(2).text(1))), expected);
    }
    assert_eq!([status.one(4).text(1), status.one(4).text(2)], ["Ready", "True"]);
    assert_fails(autoscaler.about("NodeGroupTemplateNodeInfo", &long).await, Code::Unimplemented, "resource-cpu");

    assert_eq!(autoscaler.call("GPULabel", empty()).await.unwrap().text(1), "berth.dev/gpu-type");
    assert_eq!(autoscaler.call("GetAvailableGPUTypes", empty()).await.unwrap().one(1).text(1), "a100");
    assert_eq!(autoscaler.call("Cleanup", empty()).await.unwrap(), empty());
    for optional in ["PricingNodePrice", "PricingPodPrice", "NodeGroupGetOptions", "Invented"] {
        assert_eq!(autoscaler.call(optional, empty()).await.unwrap_err().code(), Code::Unimplemented);
    }

    let anonymous = Autoscaler::new(served.port, &served.lab.sandbox.plane().cert_dir(), false);
    assert!(anonymous.resize("gpu", 1).await.is_err());
    assert_eq!(served.quantity("gpu").await, 0);
}

#[tokio::test]
async fn bad_requests_get_their_status_codes() {
    let served = Served::start(&[machine_pool("w", 0, 0, 1)]).await;
    let autoscaler = served.autoscaler();
    let named = b"\0\0\0\0\x03\x0a\x01w";
    for (body, encoding, code) in [
        (&b""[..], "identity", Code::InvalidArgument),
        (b"\0\xff\xff\xff\xff", "identity", Code::InvalidArgument),
        (&named[..7], "identity", Code::InvalidArgument),
        (&named.repeat(2), "identity", Code::InvalidArgument),
        (b"\0\0\0\0\x03\x0a\x01\xff", "identity", Code::InvalidArgument),
        (&[&[0, 0, 1, 0, 0][..], &[0x7b; 1 << 16]].concat(), "identity", Code::InvalidArgument),
        (b"\x01\0\0\0\0", "gzip", Code::Unimplemented),
    ] {
        assert_eq!(
            autoscaler.raw("NodeGroupTargetSize", body, encoding).await,
            code,
            "{:?}",
            &body[..body.len().min(20)]
        );
    }
    assert_fails(autoscaler.about("NodeGroupTargetSize", "1+1 %é").await, Code::NotFound, "\"1+1 %é\"");

    let padded = |size: usize| empty().with(1, "w").with(9, vec![0; size]);
    autoscaler.call("NodeGroupTargetSize", padded((16 << 20) - 20)).await.unwrap();
    assert_fails(autoscaler.call("NodeGroupTargetSize", padded(16 << 20)).await, Code::ResourceExhausted, "16 MiB");
    let (_, metrics) = served.berth.probe("/metrics").await.unwrap();
    for count in [r#""OK"} 1"#, r#""InvalidArgument"} 6"#, r#""Unimplemented"} 1"#, r#""ResourceExhausted"} 1"#] {
        assert_contains(&metrics, &format!("berth_autoscaler_calls_total{{code={count}"));
    }
}

#[tokio::test]
async fn a_pool_grows_and_shrinks_within_its_bounds() {
    let served = Served::start(&[machine_pool("w", 1, 1, 4), machine_pool("other", 1, 0, 1)]).await;
    let autoscaler = served.autoscaler();
    let oldest = served.until_machines("w", 1, "Running").await.remove(0);
    let stranger = served.until_machines("other", 1, "Running").await.remove(0);

    assert_fails(autoscaler.resize("w", 4).await, Code::FailedPrecondition, "max-size is 4");
    assert_fails(autoscaler.resize("w", 0).await, Code::InvalidArgument, "positive");
    served.stall(true).await;
    autoscaler.resize("w", 3).await.unwrap();
    assert_eq!(autoscaler.about("NodeGroupTargetSize", "w").await.unwrap().number(1), 4);
    autoscaler.resize("w", -1).await.unwrap();
    served.stall(false).await;
    let machines = served.until_machines("w", 3, "Running").await;
    assert_fails(autoscaler.resize("w", -1).await, Code::FailedPrecondition, "delete nodes by name");

    let all: Vec<_> = machines.iter().map(node_ref).collect();
    assert_fails(autoscaler.delete("w", &all).await, Code::FailedPrecondition, "min-size is 1");
    let mixed = [node_ref(&oldest), node_ref(&stranger)];
    assert_fails(autoscaler.delete("w", &mixed).await, Code::FailedPrecondition, "does not hold");
    assert!(marked(&served.machines("w").await).is_empty());

    let newer: Vec<_> = all.into_iter().filter(|node| *node != node_ref(&oldest)).collect();
    let (first, second) = tokio::join!(autoscaler.delete("w", &newer[..1]), autoscaler.delete("w", &newer[1..]));
    first.and(second).unwrap();
    assert_eq!(name(&served.until_machines("w", 1, "Running").await[0]), name(&oldest));
    autoscaler.delete("w", &newer).await.unwrap();
    assert_eq!(served.quantity("w").await, 1);
}

#[tokio::test]
async fn deleting_a_node_again_and_again_removes_one_machine() {
    let served = Served::start(&[machine_pool("w", 5, 1, 5)]).await;
    let machines = served.until_machines("w", 5, "Running").await;
    let (victim, interrupted) = (&machines[4], &machines[3]);
    served.stall(true).await;
    for _ in 0..3 {
        served.autoscaler().delete("w", &[node_ref(victim)]).await.unwrap();
        served.berth.process.restart().unwrap();
        served.berth.ready().await.unwrap();
    }
    assert_eq!(served.quantity("w").await, 4);
    assert_eq!(marked(&served.machines("w").await), [name(victim)]);
    let instances = served.autoscaler().about("NodeGroupNodes", "w").await.unwrap().all(1);
    let deleting: Vec<_> =
        instances.iter().filter(|each| each.one(2).number(1) == 3).map(|each| each.text(1)).collect();
    assert_eq!(deleting, [text(&victim["spec"]["providerID"])]);

    // What a crash between the two writes leaves: a mark, and the old quantity.
    let mark = json!({"metadata": {"annotations": {"cluster.x-k8s.io/delete-machine": format!("berth at {}", jiff::Timestamp::now())}}});
    served.lab.api.patch(interrupted, mark).await.unwrap();
    served.autoscaler().delete("w", &[node_ref(interrupted)]).await.unwrap();
    served.stall(false).await;
    let left = served.until_machines("w", 3, "Running").await;
    assert!(left.iter().map(name).eq(machines[..3].iter().map(name)));
}

#[tokio::test]
async fn failed_machines_are_reported_and_can_be_deleted() {
    let served = Served::start(&[
        annotated(machine_pool("failing", 1, 0, 2), rancher::NEW_MACHINES, "fail-and-stay"),
        annotated(machine_pool("slow", 1, 0, 2), rancher::NEW_MACHINES, "hang"),
    ])
    .await;
    served.until_machines("failing", 1, "Failed").await;
    served.until_machines("slow", 1, "Provisioning").await;
    let autoscaler = served.autoscaler();
    autoscaler.refresh().await;
    let slow = autoscaler.about("NodeGroupNodes", "slow").await.unwrap().one(1).one(2);
    assert_eq!((slow.number(1), slow.all(2).len()), (2, 0));

    let failed = autoscaler.about("NodeGroupNodes", "failing").await.unwrap().one(1);
    let (state, error) = (failed.one(2).number(1), failed.one(2).one(2));
    assert_eq!((state, &*error.text(1), &*error.text(2), error.number(3)), (2, "CreateError", "no quota", 99));
    assert_eq!(autoscaler.group_for(stand_in(&failed.text(1))).await, "failing");
    autoscaler.delete("failing", &[stand_in(&failed.text(1))]).await.unwrap();
    served.until_machines("failing", 0, "").await;
}

#[tokio::test]
async fn resizes_and_a_concurrent_editor_lose_nothing_of_each_others() {
    const ROUNDS: u64 = 30;
    let unknown = json!({"dynamicSchemaSpec": "{\"a\":1}", "invented": {"deep": [1, 2.5, "x"]}, "edits": 0});
    let mut pools = ["a", "b", "c"].map(|name| merged(machine_pool(name, 0, 0, 100), unknown.clone()));
    let served = Served::start(&pools).await;
    served.stall(true).await;
    let autoscaler = served.autoscaler();

    for _ in 0..ROUNDS {
        let reorder = rancher::edit_pools(&served.lab.api, &served.lab.id, |pools| {
            pools.rotate_left(1);
            pools.iter_mut().for_each(|pool| pool["edits"] = (pool["edits"].as_u64().unwrap() + 1).into());
        });
        let (reordered, resized) = tokio::join!(reorder, autoscaler.resize("b", 1));
        reordered.unwrap();
        resized.unwrap();
    }
    pools.iter_mut().for_each(|pool| pool["edits"] = ROUNDS.into());
    pools[1]["quantity"] = ROUNDS.into();
    assert_eq!(served.lab.reread(&served.cluster).await["spec"], json!({"rkeConfig": {"machinePools": pools}}));
}

#[tokio::test]
async fn a_pod_whose_claim_is_tied_to_its_node_is_not_safe_to_evict() {
    const KEY: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
    let lab = Lab::with_nodes(1).await;
    for (claim, scope) in [("tied", "Node"), ("free", "Cluster")] {
        lab.claim(claim, &lab.pool(claim, json!({"capacity": 1, "scope": scope})).await, json!({})).await;
    }
    let own = json!({"metadata": {"annotations": {KEY: "true"}}});
    for (claim, more, expected) in [("tied", json!({}), "false"), ("tied", own, "true"), ("free", json!({}), "")] {
        let admitted = lab.api.dry_run(&lab.pod_claiming("pod", claim, more)).await.unwrap();
        assert_eq!(text(&admitted["metadata"]["annotations"][KEY]), expected, "{claim}");
    }
}
