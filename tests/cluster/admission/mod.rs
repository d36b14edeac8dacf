//! The pod webhook and the admission policies.

mod memory;
pub mod other_tools;
mod parameters;
mod restore;
mod warnings;

use std::collections::BTreeMap;

use base64::Engine;

use crate::support::*;

/// A container's variables, resolved by the rules that the kubelet documents. A ConfigMap's entry is only named.
pub fn environment(pod: &Value, container: &Value) -> BTreeMap<String, String> {
    let mut known: BTreeMap<String, String> = BTreeMap::new();
    for variable in container["env"].as_array().unwrap() {
        let entry = &variable["valueFrom"]["configMapKeyRef"];
        let value = match text(&variable["valueFrom"]["fieldRef"]["fieldPath"]) {
            "" if entry.is_object() => format!("{} of {}", text(&entry["key"]), text(&entry["name"])),
            "" => {
                let expand = |piece: &str| {
                    known
                        .iter()
                        .fold(piece.to_owned(), |piece, (name, value)| piece.replace(&format!("$({name})"), value))
                };
                text(&variable["value"]).split("$$").map(expand).collect::<Vec<_>>().join("$")
            }
            "spec.nodeName" => node_of(pod).into(),
            path => text(&pod["metadata"]["annotations"][path.split('\'').nth(1).unwrap()]).into(),
        };
        known.insert(text(&variable["name"]).into(), value);
    }
    known
}

fn config_map(namespace: &str, name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}, "data": data})
}

/// Runs `kubectl` on a file that holds the object, and gives what it printed as an error if it warns or fails.
async fn kubectl_on(lab: &Lab, arguments: &[&str], object: &Value) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, object.to_string()).unwrap();
    let rest = ["--warnings-as-errors", "--validate=false", "-f", file.path().to_str().unwrap()];
    lab.kubectl(&[arguments, &rest].concat()).await
}

/// What kubectl warns of when it creates the object, which must be admitted.
pub async fn warnings_for(lab: &Lab, object: &Value) -> String {
    let Err(printed) = kubectl_on(lab, &["create", "--dry-run=server"], object).await else { return String::new() };
    assert!(printed.starts_with("Warning: ") && printed.trim_end().ends_with("received"), "{printed}");
    printed
}

async fn patch_for(lab: &Lab, pod: &Value) -> Value {
    let request =
        json!({"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "namespace": lab.id, "object": pod});
    let response =
        &lab.webhook(lab.sandbox.berth()).post("/mutate/pods", &json!({"request": request})).await["response"];
    assert_eq!((text(&response["uid"]), &response["allowed"]), ("u", &json!(true)), "{response}");
    serde_json::from_slice(&base64::prelude::BASE64_STANDARD.decode(text(&response["patch"])).unwrap())
        .unwrap_or_default()
}

#[tokio::test]
async fn every_container_learns_what_it_was_given() {
    let lab = Lab::with_nodes(1).await;
    lab.create(config_map(&lab.id, "site", json!({"Server": "a.lab"}))).await;
    lab.create(config_map(&lab.id, "mine", json!({"MODE": "$(LICENCE) $$ fast"}))).await;
    let spec = json!({
        "devices": [{"name": "b", "attributes": {"ip-address": "b.lab", "odd key!": "x"}}, {"name": "a", "attributes": {"ip-address": "a.lab,c.lab"}}],
        "env": {"LICENCE": "27000@lab", "TYPED": "$(LICENCE)"},
        "parametersRef": {"namespace": lab.id, "name": "site"},
    });
    let pool = lab.pool("rigs", spec).await;
    lab.claim("bench", &pool, json!({"count": 2, "parametersRef": {"name": "mine"}})).await;
    let prefix = format!("BERTH_{}_RIGS", lab.id.to_uppercase());
    let own = json!([{"name": "OWN", "value": format!("use $({prefix}_DEVICES)")}]);
    let spec = json!({"initContainers": [{"name": "init", "image": "app"}], "containers": [{"name": "main", "image": "app", "env": own}]});
    let pod = lab.until_bound(&lab.create(lab.pod_claiming("pod", "bench", json!({"spec": spec}))).await).await;

    let qualified = [
        ("DEVICES", "b,a"),
        ("NODE", node_of(&pod)),
        ("IP_ADDRESS", "b.lab,a.lab%2Cc.lab"),
        ("ODD_KEY_", "x,"),
        ("ADMIN_SERVER", "a.lab"),
        ("USER_MODE", "MODE of mine"),
    ];
    let bare =
        [("LICENCE", "27000@lab"), ("TYPED", "$(LICENCE)"), ("admin_server", "a.lab"), ("user_mode", "MODE of mine")];
    let mut expected: BTreeMap<String, String> =
        qualified.map(|(name, value)| (format!("{prefix}_{name}"), value.into())).into();
    expected.extend(bare.map(|(name, value)| (name.into(), value.into())));
    assert_eq!(environment(&pod, &pod["spec"]["initContainers"][0]), expected);
    expected.insert("OWN".into(), "use b,a".into());
    assert_eq!(environment(&pod, &pod["spec"]["containers"][0]), expected);
}

#[tokio::test]
async fn asks_that_could_never_be_counted_or_met_are_refused_with_the_cause() {
    let lab = Lab::shared().await;
    let open = lab.pool("open", json!({"capacity": 1})).await;
    let closed =
        lab.pool("closed", json!({"capacity": 1, "namespaceSelector": {"matchLabels": {"team": "cad"}}})).await;
    let unset =
        lab.pool("unset", json!({"capacity": 1, "parametersRef": {"namespace": lab.id, "name": "absent"}})).await;
    // A ConfigMap of the right name in another namespace must not do.
    lab.create(config_map("default", &lab.unique("theirs"), json!({"secret": "x"}))).await;
    lab.claim("nosy", &open, json!({"parametersRef": {"name": lab.unique("theirs")}})).await;
    lab.claim(
        "sly",
        &open,
        json!({"parametersRef": {"name": format!("../../default/configmaps/{}", lab.unique("theirs"))}}),
    )
    .await;
    for (claim, value) in [("binary", "a\0b".to_owned()), ("long", "x".repeat(128 << 10))] {
        lab.create(config_map(&lab.id, claim, json!({"key": value}))).await;
        lab.claim(claim, &open, json!({"parametersRef": {"name": claim}})).await;
    }
    let asking = |pool: &Value, count, more| lab.pod_asking("pod", &[(pool, count)], more);
    let named = |name: &str| json!({"metadata": {"name": name}});
    for (pod, cause) in [
        (asking(&named("typo"), 1, json!({})), "pool \"typo\" does not exist".to_owned()),
        (asking(&named("managed"), 1, json!({})), "is reserved".into()),
        (asking(&closed, 1, json!({})), "namespaceSelector".into()),
        (asking(&unset, 1, json!({})), "ConfigMap \"absent\"".into()),
        (asking(&open, 513, json!({})), "at most 512 units".into()),
        (asking(&open, 1, json!({"spec": {"nodeName": "n"}})), "bypasses the scheduler".into()),
        (asking(&open, 1, json!({"spec": {"schedulerName": "volcano"}})), "without counting".into()),
        (lab.pod_claiming("pod", "absent", json!({})), "claim \"absent\" does not exist".into()),
        (lab.pod_claiming("pod", "binary", json!({})), "parameter key of claim binary holds a NUL".into()),
        (lab.pod_claiming("pod", "long", json!({})), "limit of 128 KiB".into()),
        (lab.pod_claiming("pod", "default/nosy", json!({})), "not a Claim's name".into()),
        (lab.pod_claiming("pod", "nosy", json!({})), format!("in namespace {:?} does not exist", lab.id)),
        (lab.pod_claiming("pod", "sly", json!({})), format!("in namespace {:?} does not exist", lab.id)),
    ] {
        assert_contains(lab.api.create(&pod).await.unwrap_err(), &cause);
    }

    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": lab.id}});
    lab.api.patch(&namespace, json!({"metadata": {"labels": {"team": "cad"}}})).await.unwrap();
    lab.api.dry_run(&asking(&closed, 1, json!({}))).await.unwrap();
    assert!(lab.holds(&closed).await.is_empty());
}

#[tokio::test]
async fn patches_touch_only_our_own_paths_and_only_once() {
    let lab = Lab::shared().await;
    let pool = lab.pool("p", json!({"capacity": 1})).await;
    let sidecar = json!({"name": "side", "image": "app", "restartPolicy": "Always"});
    let novel = json!({"spec": {"initContainers": [sidecar], "volumes": [{"name": "v", "image": {"reference": "x"}}], "invented": {"a": 1}}});
    for harmless in [lab.plain_pod("pod", novel.clone()), lab.pod_asking("pod", &[(&pool, 0)], novel.clone())] {
        assert_eq!(patch_for(&lab, &harmless).await, Value::Null);
    }
    let patch = patch_for(&lab, &lab.pod_asking("pod", &[(&pool, 1)], novel)).await;
    let steps: Vec<String> =
        patch.as_array().unwrap().iter().map(|step| format!("{} {}", text(&step["op"]), text(&step["path"]))).collect();
    let expected = [
        "add /metadata/annotations",
        "add /spec/schedulerName",
        "add /spec/containers/0/resources/limits/berth.dev~1managed",
        "add /spec/initContainers/0/env",
        "add /spec/containers/0/env",
    ];
    assert_eq!(steps, expected);
    let admitted = lab.api.dry_run(&lab.pod_asking("pod", &[(&pool, 1)], json!({}))).await.unwrap();
    assert_eq!(patch_for(&lab, &admitted).await, Value::Null);
}

#[tokio::test]
async fn annotations_cannot_be_forged_or_changed() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("p", json!({"capacity": 1})).await;
    let key = format!("devices.berth.dev/{}", name(&pool));
    let pod = lab.create(lab.pod_asking("pod", &[(&pool, 1)], json!({"metadata": {"annotations": {&key: "7"}}}))).await;
    assert_eq!(devices(&pod, &pool), "");
    lab.until_bound(&pod).await;
    for change in [json!({&key: "8"}), json!({&key: null}), json!({"berth.dev/claims": "x"})] {
        assert_contains(
            lab.api.patch(&pod, json!({"metadata": {"annotations": change}})).await.unwrap_err(),
            "cannot change",
        );
    }
    lab.api.patch(&pod, json!({"metadata": {"annotations": {"note": "fine"}}})).await.unwrap();
}

#[tokio::test]
async fn kubectl_shows_warnings_about_clashes_and_oversized_asks() {
    let lab = Lab::shared().await;
    let one_on_each_node = ["n1", "n2"].map(|node| json!({"name": "card", "nodeName": node}));
    let (a, b) = (
        lab.pool("a", json!({"scope": "Node", "devices": one_on_each_node, "env": {"PORT": "1"}})).await,
        lab.pool("b", json!({"capacity": 1, "env": {"PORT": "2"}})).await,
    );
    let warnings = warnings_for(&lab, &lab.pod_asking("pod", &[(&a, 2), (&b, 1)], json!({}))).await;
    assert_contains(&warnings, "PORT is not set");
    assert_contains(&warnings, "can give it at most 1");
}

#[tokio::test]
async fn a_sandbox_guards_pods_from_its_first_moment() {
    let lab = Lab::private(|options| options.scheduler = false).await;
    let pod = lab.create(lab.plain_pod("pod", json!({}))).await;
    let forged = json!({"metadata": {"annotations": {"devices.berth.dev/p": "0"}}});
    assert_contains(lab.api.patch(&pod, forged).await.unwrap_err(), "cannot change");
}
