//! What an operator sees: the commands that only look, and the monitoring files.

mod advice;
mod commands;
mod monitoring;
mod pretend_nodes;
mod shells;
mod standstill;
mod undecodable;

use std::path::{Path, PathBuf};

use tokio::process::Command;

use crate::support::*;

/// A full pool with a holder on a dead node, a tainted device and a line of two.
struct Shortage {
    lab: Lab,
    pool: Value,
    healthy: Value,
    stuck: Value,
    urgent: Value,
}

impl Shortage {
    async fn on(lab: Lab) -> Self {
        let (_, dead) = (lab.node("up", json!({})).await, lab.node("down", json!({})).await);
        let taint =
            json!({"key": "example.com/broken", "value": "\u{1b}[2J\u{9b}", "effect": "NoSchedule", "device": "2"});
        let pool = lab.pool("seats", json!({"capacity": 3, "taints": [taint]})).await;
        let on = |node| json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": lab.unique(node)}}});
        let manual = json!({"metadata": {"annotations": {berth::sandbox::MANUAL: "true"}}});
        let healthy = lab.until_bound(&lab.create(lab.pod_asking("healthy", &[(&pool, 1)], on("up"))).await).await;
        let stuck = lab.pod_asking("stuck", &[(&pool, 1)], merged(on("down"), manual));
        let stuck = lab.until_bound(&lab.create(stuck).await).await;
        lab.api.patch(&dead, json!({"spec": {"unschedulable": true}})).await.unwrap();
        lab.api.patch_status(&dead, json!({"conditions": [{"type": "Ready", "status": "Unknown"}]})).await.unwrap();

        lab.waiter("patient", &pool, 1).await;
        let urgent = urgent_pod(&lab, &pool).await;
        lab.until_refused(&urgent, "no free unit").await;
        Self { lab, pool, healthy, stuck, urgent }
    }
}

/// Creates a pod of priority 9 that asks for one unit.
async fn urgent_pod(lab: &Lab, pool: &Value) -> Value {
    let class = json!({"name": lab.unique("high")});
    lab.create(json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": class, "value": 9}))
        .await;
    let urgent = lab.pod_asking("urgent", &[(pool, 1)], json!({"spec": {"priorityClassName": class["name"]}}));
    // Admission learns of a new class a moment after it is made.
    until("the class to be known", || async { lab.api.create(&urgent).await.ok() }).await
}

/// A kubeconfig whose user is a ServiceAccount with no rights but these.
pub async fn account(lab: &Lab, user: &str, rules: Value) -> PathBuf {
    let (rbac, named) = ("rbac.authorization.k8s.io", json!({"name": lab.unique(user)}));
    let account =
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": lab.id, "name": user}});
    let account = lab.create(account).await;
    lab.create(json!({"apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": named, "rules": rules}))
        .await;
    lab.create(json!({
        "apiVersion": format!("{rbac}/v1"),
        "kind": "ClusterRoleBinding",
        "metadata": named,
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": named["name"]},
        "subjects": [{"kind": "ServiceAccount", "namespace": lab.id, "name": user}],
    }))
    .await;
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}});
    let token = lab.api.post(&account, "token", &request).await.unwrap();
    let plane = lab.sandbox.plane();
    plane.write_kubeconfig(&lab.unique(user), plane.api_port, text(&token["status"]["token"])).unwrap()
}

/// A kubeconfig with only the role that the docs recommend.
async fn viewer(lab: &Lab) -> PathBuf {
    let roles = std::fs::read_to_string(repository_file("manifests/base/user-roles.yaml")).unwrap();
    let mut role = serde_saphyr::from_multiple::<Value>(&roles)
        .unwrap()
        .into_iter()
        .find(|role| name(role) == "berth-viewer")
        .unwrap();
    let kubeconfig = account(lab, "viewer", role["rules"].take()).await;
    until("the role to take effect", || async { run(&kubeconfig, &["status"]).await.ok() }).await;
    kubeconfig
}

pub async fn run(kubeconfig: &Path, arguments: &[&str]) -> Result<String, String> {
    outcome(command(BERTH, kubeconfig, arguments).output().await)
}

/// Runs a command that was given as advice, in a shell, as the administrator. An editor makes this `sed` edit.
async fn follow(lab: &Lab, advice: &str, edit: &str) {
    let mut shell = command("/bin/sh", &lab.sandbox.kubeconfig(), &["-c", advice]);
    shell.env("PATH", lab.sandbox.options().binaries.path("")).env("HOME", lab.sandbox.dir());
    outcome(shell.env("KUBE_EDITOR", format!("/bin/sed -i {edit}")).output().await).unwrap();
}

fn repository_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The program, with nothing in its environment but the kubeconfig.
pub fn command(program: impl AsRef<Path>, kubeconfig: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().env("KUBECONFIG", kubeconfig).args(arguments).kill_on_drop(true);
    command
}
