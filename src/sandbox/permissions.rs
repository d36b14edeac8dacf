//! Gives a sandbox the roles and policies that `manifests/` ships, and its Berth no more than those.
//!
//! Replicas with different flags share one control plane, so each optional part's role is bound to
//! a group, and there is a token for Berth's ServiceAccount with each set of those groups.

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::{NAMESPACE, Objects, wait_for};
use crate::api::keys::digest;
use crate::install::manifests::pod_admission::{policy, rule};

const BASE: &str = include_str!("../../manifests/base/rbac.yaml");
const USER_ROLES: &str = include_str!("../../manifests/base/user-roles.yaml");
const ADMISSION: &str = include_str!("../../manifests/base/admission.yaml");
/// Tests serve a newer release's DeviceTaintRules from a group of their own, which gets the same rules.
const DRA_GROUP: (&str, &str) = ("[resource.k8s.io]", "[resource.k8s.io, stand-in.example.com]");

struct Part {
    /// Of its ClusterRole and its group.
    name: &'static str,
    /// Any of these turns it on.
    flags: &'static [&'static str],
    manifests: &'static str,
    /// Of the objects in `manifests` that have its rules.
    kind: &'static str,
}

const PARTS: [Part; 4] = [
    Part {
        name: "berth-dra-eviction",
        flags: &["--evict-dra"],
        manifests: include_str!("../../manifests/optional/dra-eviction/dra-eviction.yaml"),
        kind: "ClusterRole",
    },
    Part {
        name: "berth-volumes",
        flags: &["--volume-providers", "--volume-inventory"],
        manifests: include_str!("../../manifests/optional/volumes/volumes.yaml"),
        kind: "ClusterRole",
    },
    Part {
        name: "berth-resets",
        flags: &["--reset-jobs"],
        manifests: include_str!("../../manifests/optional/reset-jobs/reset-jobs.yaml"),
        kind: "ClusterRole",
    },
    // An installation in another namespace has the Role for its Lease there.
    Part { name: "berth-elsewhere", flags: &["--namespace"], manifests: BASE, kind: "Role" },
];

/// The token for a Berth with these flags.
pub fn token(admin_token: &str, flags: &[String]) -> String {
    let is_on =
        |part: &&Part| flags.iter().any(|flag| part.flags.iter().any(|ours| flag.split('=').next() == Some(ours)));
    token_for(admin_token, &PARTS.iter().filter(is_on).map(|part| part.name).collect::<Vec<_>>())
}

fn token_for(admin_token: &str, parts: &[&str]) -> String {
    digest(format!("{admin_token} {}", parts.join(" ")), 64)
}

/// For the API server's `--token-auth-file`.
pub fn token_lines(admin_token: &str) -> String {
    let line = |chosen: usize| {
        let parts = PARTS.iter().enumerate().filter(|(at, _)| chosen >> at & 1 == 1);
        let parts: Vec<&str> = parts.map(|(_, part)| part.name).collect();
        let groups = [&["system:serviceaccounts"], &parts[..]].concat().join(",");
        format!("{},system:serviceaccount:{NAMESPACE}:berth,berth,\"{groups}\"\n", token_for(admin_token, &parts))
    };
    (0..1 << PARTS.len()).map(line).collect()
}

pub async fn install(objects: &Objects) -> Result<()> {
    let mut all: Vec<Value> = serde_saphyr::from_multiple(BASE)?;
    all.extend(serde_saphyr::from_multiple::<Value>(USER_ROLES)?);
    for Part { name, manifests, kind, .. } in PARTS {
        let shipped: Vec<Value> = serde_saphyr::from_multiple(&manifests.replace(DRA_GROUP.0, DRA_GROUP.1))?;
        let roles = shipped.iter().filter(|object| object["kind"] == kind);
        let rules: Vec<&Value> = roles.filter_map(|role| role["rules"].as_array()).flatten().collect();
        let (api_version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": name}));
        all.push(json!({"apiVersion": api_version, "kind": "ClusterRole", "metadata": metadata, "rules": rules}));
        all.push(json!({
            "apiVersion": api_version,
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "Group", "name": name}],
        }));
    }
    try_join_all(all.iter().map(|object| objects.apply(object))).await.map(drop)
}

/// Installs the shipped policies, among them the one that guards Holds.
pub async fn guard_holds(objects: &Objects) -> Result<()> {
    for object in serde_saphyr::from_multiple::<Value>(ADMISSION)? {
        if object["kind"] == "ValidatingAdmissionPolicy" || object["kind"] == "ValidatingAdmissionPolicyBinding" {
            objects.apply(&object).await?;
        }
    }
    Ok(())
}

/// The API server loads policies once a second. Once one made now refuses a write, every earlier one is in force too.
pub async fn until_policies_apply(objects: &Objects) -> Result<()> {
    const NAME: &str = "sandbox-probe";
    let matches = json!({"resourceRules": [rule("CREATE", &["configmaps"])]});
    let validation = json!({"expression": format!("request.name != '{NAME}'")});
    let last = policy(NAME, json!({"matchConstraints": matches, "validations": [validation]}));
    try_join_all(last.iter().map(|object| objects.apply(object))).await?;
    let metadata = json!({"namespace": NAMESPACE, "name": NAME});
    let probe = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
    wait_for("the API server to load its policies", || async {
        Ok(objects.dry_run(&probe).await.err().filter(|error| Objects::status_of(error) == Some(422)).map(drop))
    })
    .await?;
    try_join_all(last.iter().map(|object| objects.delete(object))).await.map(drop)
}
