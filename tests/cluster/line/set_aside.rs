//! Pods whose binds come late, never, or in vain. The tests provision the volumes themselves.

use std::time::Duration;

use futures::future::join_all;

use super::staying;
use crate::support::*;

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

impl Lab {
    /// Creates a pod that asks for one unit, and the claim for a volume that is made once it has a node.
    async fn ask_with_volume(&self, pod: &str, pool: &Value, more: Value) -> (Value, Value) {
        let class = json!({"metadata": {"name": self.id}, "provisioner": "test.example.com", "volumeBindingMode": "WaitForFirstConsumer"});
        self.api
            .apply(&merged(json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}), class))
            .await
            .unwrap();
        let spec = json!({"storageClassName": self.id, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let metadata = json!({"namespace": self.id, "name": pod});
        let claim = self
            .create(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}))
            .await;
        let volumes = json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": pod}}]}});
        (self.create(self.pod_asking(pod, &[(pool, 1)], merged(more, volumes))).await, claim)
    }

    async fn selected_node(&self, claim: &Value) -> String {
        let node = |claim: &Value| text(&claim["metadata"]["annotations"][SELECTED_NODE]).to_owned();
        node(&self.until(claim, "the scheduler to choose a node", |claim| !node(claim).is_empty()).await)
    }

    async fn provision(&self, claim: &Value) {
        let (volume, node) = (self.unique(name(claim)), self.selected_node(claim).await);
        let on_node =
            json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
        let spec = json!({
            "storageClassName": self.id, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
            "local": {"path": "/data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [on_node]}},
            "claimRef": {"namespace": self.id, "name": name(claim), "uid": claim["metadata"]["uid"]},
        });
        self.create(
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}),
        )
        .await;
        let bound = json!({"annotations": {"pv.kubernetes.io/bind-completed": "yes"}});
        self.api.patch(claim, json!({"metadata": bound, "spec": {"volumeName": volume}})).await.unwrap();
    }

    /// Frees the one seat, with `able` behind 40 who cannot bind. `until_bound` gives up long before
    /// they could each have had a whole turn.
    async fn assert_served_behind(&self, unable: &[Value], holder: &Value, pool: &Value) {
        for pod in unable {
            self.until_refused(pod, name(pool)).await;
        }
        let able = self.waiter("able", pool, 1).await;
        self.finish(holder).await;
        self.until_bound(&able).await;
        self.until(pool, "the others to keep their places", |pool| pool["status"]["waiting"] == unable.len()).await;
    }
}

#[tokio::test]
async fn two_pods_whose_volumes_come_later_get_a_node_each() {
    let lab = Lab::with_nodes(2).await;
    let pool = lab.pool("slots", json!({"capacity": 1, "scope": "Node"})).await;
    // The scheduler would put both on this node.
    let first = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [lab.unique("n2")]}]});
    let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": first}]});
    let mut pods = Vec::new();
    for (pod, node) in [("a", "n2"), ("b", "n1")] {
        let (pod, claim) =
            lab.ask_with_volume(pod, &pool, json!({"spec": {"affinity": {"nodeAffinity": preferred}}})).await;
        assert_eq!(lab.selected_node(&claim).await, lab.unique(node));
        pods.push((pod, claim));
    }
    for (pod, claim) in &pods {
        lab.provision(claim).await;
        lab.until_bound(pod).await;
    }
}

#[tokio::test]
async fn a_preemptor_whose_volume_takes_thirty_seconds_evicts_once() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1, "preemption": "LowerPriority"})).await;
    let victim = lab.holder("victim", &pool, 1).await;
    let replacement = lab.waiter("replacement", &pool, 1).await;
    let (urgent, claim) = lab.ask_with_volume("urgent", &pool, lab.ranked(9).await).await;
    lab.until_gone(&victim).await;
    lab.selected_node(&claim).await;
    // The provisioner's slowness.
    tokio::time::sleep(Duration::from_secs(30)).await;
    lab.provision(&claim).await;
    lab.until_bound(&urgent).await;
    lab.until_refused(&replacement, name(&pool)).await;
    assert_eq!(staying(&lab).await, ["replacement", "urgent"]);
}

#[tokio::test]
async fn forty_whose_volumes_never_come_do_not_keep_the_seat_idle() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let (holder, mut unable) = (lab.holder("holder", &pool, 1).await, Vec::new());
    for at in 0..40 {
        unable.push(lab.ask_with_volume(&format!("unable{at}"), &pool, json!({})).await.0);
    }
    lab.assert_served_behind(&unable, &holder, &pool).await;
    join_all(unable.iter().map(|pod| lab.api.delete(pod))).await;
}

#[tokio::test]
async fn forty_whose_bindings_are_refused_do_not_keep_the_seat_idle() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seat", json!({"capacity": 1})).await;
    let policy = lab.forbid("CREATE", "pods/binding", "unable").await;
    let probe = lab.plain_pod("unable", json!({}));
    let binding =
        json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "unable"}, "target": {"name": "none"}});
    until("the policy", || async {
        lab.api.post(&probe, "binding", &binding).await.err().filter(|error| Objects::status_of(error) == Some(403))
    })
    .await;
    let (holder, mut unable) = (lab.holder("holder", &pool, 1).await, Vec::new());
    for at in 0..40 {
        unable.push(lab.ask(&format!("unable{at}"), &pool, 1).await);
    }
    lab.assert_served_behind(&unable, &holder, &pool).await;
    join_all(unable.iter().chain([&policy]).map(|object| lab.api.delete(object))).await;
}
