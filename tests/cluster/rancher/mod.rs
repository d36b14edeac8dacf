//! Scaling Rancher machine pools. The real API server plays Rancher's, with the sandbox's pretend controller.

mod autoscaler;
#[path = "../../../src/rancher/simulation/cluster_autoscaler.rs"]
mod cluster_autoscaler;
mod failures;
mod grpc;
mod outages;
mod scale_up;

use std::sync::Arc;

use berth::sandbox::rancher::{self, machine_pool};
use tokio::sync::OnceCell;

use self::grpc::Autoscaler;
use crate::support::*;

async fn lab() -> Lab {
    static SHARED: OnceCell<Arc<Sandbox>> = OnceCell::const_new();
    Lab::on(SHARED.get_or_init(|| Lab::start(|options| options.rancher = true)).await.clone()).await
}

/// A Rancher cluster named after the lab, and a Berth that serves it to cluster-autoscaler.
struct Served {
    lab: Lab,
    cluster: Value,
    berth: Replica,
    port: u16,
}

#[derive(Default)]
struct Setup<'a> {
    /// Merged into the file, which otherwise has a token with the example Role's permissions and no more.
    config: Option<Value>,
    variables: &'a [(&'a str, &'a str)],
    flags: &'a [&'a str],
}

impl Served {
    async fn start(pools: &[Value]) -> Self {
        Self::start_with(lab().await, pools, Setup::default()).await
    }

    async fn start_with(lab: Lab, pools: &[Value], setup: Setup<'_>) -> Self {
        let (config, variables) = (setup.config.unwrap_or(json!({})), setup.variables);
        let cluster = lab.create(rancher::cluster(&lab.id, pools)).await;
        let plane = lab.sandbox.plane();
        let base = merged(rancher::config(plane, &lab.id), json!({"token": least_token(&lab).await}));
        let file = plane.unused_file("rancher", "yaml");
        std::fs::write(&file, serde_saphyr::to_string(&merged(base, config)).unwrap()).unwrap();
        let port = free_port().unwrap();
        let mut flags = vec![
            format!("--rancher-config={}", file.display()),
            format!("--autoscaler-addr=127.0.0.1:{port}"),
            "--no-scale-up".into(),
            // A Lease of its own, so that the sandbox's Berth keeps doing the background work.
            format!("--namespace={}", lab.id),
        ];
        flags.extend(setup.flags.iter().map(|flag| flag.to_string()));
        let berth = Replica::start_with_variables(plane, BERTH.as_ref(), &plane.kubeconfig(), &flags, variables);
        let berth = berth.unwrap();
        berth.ready().await.unwrap();
        Self { lab, cluster, berth, port }
    }

    fn autoscaler(&self) -> Autoscaler {
        Autoscaler::new(self.port, &self.lab.sandbox.plane().cert_dir(), true)
    }

    async fn quantity(&self, pool: &str) -> Value {
        rancher::read_pool(&self.lab.api, &self.lab.id, pool).await.unwrap()["quantity"].take()
    }

    async fn machines(&self, pool: &str) -> Vec<Value> {
        rancher::machines(&self.lab.api, &self.lab.id, pool).await.unwrap()
    }

    /// Waits until the pool has exactly `count` machines, all in this phase.
    async fn until_machines(&self, pool: &str, count: usize, phase: &str) -> Vec<Value> {
        until(&format!("{count} {phase} machines in {pool}"), || async {
            let all = self.machines(pool).await;
            (all.len() == count && all.iter().all(|machine| machine["status"]["phase"] == phase)).then_some(all)
        })
        .await
    }

    async fn annotate(&self, pool: &str, key: &str, value: &str) {
        let edit = |pools: &mut Vec<Value>| {
            let pool = pools.iter_mut().find(|each| each["name"] == pool).unwrap();
            pool["machineDeploymentAnnotations"][key] = value.into();
        };
        rancher::edit_pools(&self.lab.api, &self.lab.id, edit).await.unwrap();
    }

    async fn stall(&self, stalled: bool) {
        let annotations = json!({rancher::STALLED: stalled.then_some("true")});
        self.lab.api.patch(&self.cluster, json!({"metadata": {"annotations": annotations}})).await.unwrap();
    }
}

async fn least_token(lab: &Lab) -> String {
    let metadata = json!({"name": lab.id, "namespace": rancher::NAMESPACE});
    let example = include_str!("../../../examples/rancher/role.yaml");
    let [mut role, mut binding] =
        <[Value; 2]>::try_from(serde_saphyr::from_multiple::<Value>(example).unwrap()).unwrap();
    assert_eq!(binding["roleRef"]["name"], role["metadata"]["name"]);
    role["rules"][0]["resourceNames"] = json!([lab.id]);
    binding["roleRef"]["name"] = json!(lab.id);
    binding["subjects"][0]["name"] = format!("system:serviceaccount:{}:{}", rancher::NAMESPACE, lab.id).into();
    for object in [role, binding] {
        lab.create(merged(object, json!({"metadata": {"name": lab.id}}))).await;
    }
    let account = lab.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await;
    text(&lab.api.post(&account, "token", &json!({})).await.unwrap()["status"]["token"]).into()
}

fn annotated(pool: Value, key: &str, value: impl Into<Value>) -> Value {
    merged(pool, json!({"machineDeploymentAnnotations": {key: value.into()}}))
}
