//! Machines fail, and a client that follows cluster-autoscaler's loop must go on scaling.

use berth::sandbox::rancher::{NEW_MACHINES, STUCK_DELETIONS};

use super::cluster_autoscaler::{Cluster, Group, Instance, Loop, Node, Outcome, Provider, RELEASES};
use super::grpc::{Wire, empty, node_ref};
use super::*;

impl Provider for Autoscaler {
    async fn refresh(&mut self) -> Vec<Group> {
        Autoscaler::refresh(self).await;
        let group = |each: &Wire| Group { id: each.text(1), min: each.number(2) as i64, max: each.number(3) as i64 };
        self.call("NodeGroups", empty()).await.unwrap().all(1).iter().map(group).collect()
    }

    async fn target(&mut self, group: &str) -> i64 {
        self.about("NodeGroupTargetSize", group).await.unwrap().number(1) as i64
    }

    async fn instances(&mut self, group: &str) -> Vec<Instance> {
        let instance = |each: &Wire| {
            let (state, error) = (each.one(2).number(1), each.one(2).one(2).text(1));
            Instance { id: each.text(1), creating: state == 2, deleting: state == 3, error: !error.is_empty() }
        };
        self.about("NodeGroupNodes", group).await.unwrap().all(1).iter().map(instance).collect()
    }

    async fn group_for(&mut self, node: &Node) -> Option<String> {
        Some(Autoscaler::group_for(self, encoded(node)).await).filter(|group| !group.is_empty())
    }

    async fn resize(&mut self, group: &str, delta: i64) -> Result<(), String> {
        Autoscaler::resize(self, group, delta).await.map(drop).map_err(|status| status.message().into())
    }

    async fn delete(&mut self, group: &str, nodes: &[Node]) -> Result<(), String> {
        let nodes: Vec<Wire> = nodes.iter().map(encoded).collect();
        Autoscaler::delete(self, group, &nodes).await.map(drop).map_err(|status| status.message().into())
    }
}

fn encoded(node: &Node) -> Wire {
    let annotation = |machine| empty().with(1, "cluster.x-k8s.io/machine").with(2, machine);
    node.machine.iter().fold(empty().with(1, &node.provider_id), |all, machine| all.with(4, annotation(machine)))
}

impl Served {
    /// This cluster's nodes, and pods that wait for a node of these pools.
    async fn with_pending(&self, pending: &[&[&str]]) -> Cluster {
        let nodes = self.lab.api.list("v1", "Node", "", "").await.unwrap();
        let ours = nodes.iter().filter(|node| name(node).starts_with(&format!("{}-", self.lab.id)));
        let node = |node| Node { provider_id: format!("rke2://{}", name(node)), machine: Some(name(node).into()) };
        let pending = pending.iter().map(|pools| pools.iter().map(|pool| pool.to_string()).collect()).collect();
        Cluster { nodes: ours.map(node).collect(), idle: Vec::new(), pending }
    }

    async fn until_one_is(&self, pool: &str, phase: &str) -> Value {
        until(&format!("a {phase} machine in {pool}"), || async {
            self.machines(pool).await.into_iter().find(|machine| machine["status"]["phase"] == phase)
        })
        .await
    }
}

#[tokio::test]
async fn pools_at_their_minimum_keep_it_and_stop_no_other_however_a_machine_fails() {
    let broken = ["hung", "failed", "remade", "stuck", "nodeless"];
    let mut pools = Vec::from(broken.map(|name| machine_pool(name, 2, 2, 4)));
    pools.push(annotated(machine_pool("other", 0, 0, 9), NEW_MACHINES, "hang"));
    let setup = Setup { flags: &["--machine-provision-timeout=1s"], ..Setup::default() };
    let served = Served::start_with(lab().await, &pools, setup).await;
    let api = &served.lab.api;
    for (pool, key, value) in [
        ("hung", NEW_MACHINES, "hang"),
        ("failed", NEW_MACHINES, "fail-and-stay"),
        ("remade", NEW_MACHINES, "fail"),
        ("stuck", STUCK_DELETIONS, "true"),
    ] {
        let victim = served.until_machines(pool, 2, "Running").await.remove(0);
        served.annotate(pool, key, value).await;
        api.delete(&victim).await.unwrap();
    }
    let nodeless = served.until_machines("nodeless", 2, "Running").await.remove(0);
    api.patch(&nodeless, json!({"status": {"phase": "Failed", "failureReason": "UpdateError"}})).await.unwrap();
    api.delete(&berth::sandbox::pretend_node(name(&nodeless))).await.unwrap();
    served.until_one_is("failed", "Failed").await;
    served.until_one_is("stuck", "Deleting").await;
    let hung = served.until_one_is("hung", "Provisioning").await;
    let made: jiff::Timestamp = text(&hung["metadata"]["creationTimestamp"]).parse().unwrap();
    until("the timeout", || async { (jiff::Timestamp::now().as_second() > made.as_second() + 1).then_some(()) }).await;

    let calm = served.with_pending(&[]).await;
    let (mut client, mut loops) = (served.autoscaler(), RELEASES.map(Loop::new));
    for minute in [0, 8, 16, 24, 32] {
        for autoscaler in &mut loops {
            assert_eq!(autoscaler.run_once(&mut client, &calm, minute * 60).await, Outcome::default(), "{minute}");
        }
    }
    for pool in broken {
        assert_eq!(served.quantity(pool).await, 2, "{pool}");
    }
    let outcome = loops[0].run_once(&mut client, &served.with_pending(&[&["other"]]).await, 33 * 60).await;
    assert_eq!((outcome, served.quantity("other").await), (Outcome::default(), json!(1)));
    assert_contains(served.berth.process.log(), name(&hung));

    served.annotate("remade", NEW_MACHINES, "start").await;
    served.until_machines("remade", 2, "Running").await;
    Autoscaler::refresh(&client).await;
    assert_eq!(client.target("remade").await, 2);
}

#[tokio::test]
async fn a_pod_gets_another_pool_when_rancher_remakes_a_failing_machine() {
    let failing = annotated(machine_pool("first", 0, 0, 5), NEW_MACHINES, "fail");
    let served = Served::start(&[failing, machine_pool("second", 0, 0, 5)]).await;
    let cluster = served.with_pending(&[&["first", "second"]]).await;
    let autoscaler = tokio::sync::Mutex::new((Loop::new(30), served.autoscaler()));
    until("the second pool to grow", || async {
        let (autoscaler, client) = &mut *autoscaler.lock().await;
        // Its clock stands still, so only an error can make it give up on the first pool.
        autoscaler.run_once(client, &cluster, 0).await;
        (served.quantity("second").await == 1).then_some(())
    })
    .await;
    assert_eq!(served.quantity("first").await, 0);
}

#[tokio::test]
async fn a_drained_node_is_deleted_while_rancher_is_replacing_its_sibling() {
    let served = Served::start(&[annotated(machine_pool("w", 3, 1, 5), STUCK_DELETIONS, "true")]).await;
    let machines = served.until_machines("w", 3, "Running").await;
    served.lab.api.delete(&machines[1]).await.unwrap();
    served.autoscaler().delete("w", &[node_ref(&machines[2])]).await.unwrap();
    let staying = until("the drained machine to go", || async {
        let mut all = served.machines("w").await;
        all.retain(|machine| machine["status"]["phase"] != "Deleting");
        (all.len() == 1).then(|| all.remove(0))
    });
    assert_eq!(name(&staying.await), name(&machines[0]));
    assert_eq!(served.quantity("w").await, 1);
}
