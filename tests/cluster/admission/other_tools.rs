//! Berth beside other webhooks, `kubectl apply` and `envFrom`.

use std::sync::Arc;

use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio_util::task::AbortOnDropHandle;

use super::*;

/// Registers a webhook that applies `patch` to each new pod in the lab's namespace.
async fn other_webhook(lab: &Lab, name: &str, patch: Value) -> (Value, AbortOnDropHandle<()>) {
    webhook_with(lab, name, "Never", move |_| patch.clone()).await
}

/// The same, with a patch that depends on the pod, and a `reinvocationPolicy`.
pub async fn webhook_with(
    lab: &Lab,
    name: &str,
    reinvocation: &str,
    patch: impl Fn(&Value) -> Value + Clone + Send + Sync + 'static,
) -> (Value, AbortOnDropHandle<()>) {
    let (base64, certs) = (base64::prelude::BASE64_STANDARD, lab.sandbox.plane().cert_dir());
    let routes = axum::Router::new().fallback(async move |body: String| {
        let request = serde_json::from_str::<Value>(&body).unwrap()["request"].take();
        let (uid, patch) =
            (&request["uid"], base64::prelude::BASE64_STANDARD.encode(patch(&request["object"]).to_string()));
        let response = json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch});
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
        ([("content-type", "application/json")], review.to_string())
    });
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(proxy::server_tls(&certs)));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/", listener.local_addr().unwrap());
    let server = tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if let Ok(stream) = acceptor.accept(stream).await {
                let service = TowerToHyperService::new(routes.clone());
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service),
                );
            }
        }
    });
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": format!("{name}-{}", lab.id)},
        "webhooks": [{
            "name": "other.example.com",
            "clientConfig": {"url": url, "caBundle": base64.encode(std::fs::read(certs.join("ca.crt")).unwrap())},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"lab": lab.id}},
            "reinvocationPolicy": reinvocation,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }],
    });
    (lab.create(configuration).await, AbortOnDropHandle::new(server))
}

#[tokio::test]
async fn an_ask_that_another_webhook_adds_is_counted_or_refused_with_the_cure() {
    let lab = Lab::with_nodes(1).await;
    let pool = lab.pool("seats", json!({"capacity": 1})).await;
    let limits = json!({"limits": {format!("berth.dev/{}", name(&pool)): "1"}});
    let patch = json!([{"op": "add", "path": "/spec/containers/0/resources", "value": limits}]);
    let pod = lab.plain_pod("pod", json!({}));
    let outcome = async || lab.api.dry_run(&pod).await.map(|pod| pod["spec"]["schedulerName"] == "berth");

    let (last, _server) = other_webhook(&lab, "zzz", patch.clone()).await;
    let refusal = until("the last webhook to be called", || async { outcome().await.err() }).await;
    lab.api.delete(&last).await.unwrap();
    assert_contains(refusal, "a name that sorts before zz-berth");
    until("it to be forgotten", || async { outcome().await.ok() }).await;

    let (kyverno, _server) = other_webhook(&lab, "kyverno", patch).await;
    until("the other webhook to be called", || async { outcome().await.unwrap().then_some(()) }).await;
    let holder = lab.until_bound(&lab.create(pod).await).await;
    assert_eq!((devices(&holder, &pool), lab.holds(&pool).await.len()), ("0", 1));
    lab.until_refused(&lab.create(lab.plain_pod("second", json!({}))).await, "has no free unit").await;
    lab.api.delete(&kyverno).await.unwrap();
}

#[tokio::test]
async fn an_unchanged_file_applies_again_and_a_changed_one_does_not() {
    let lab = Lab::with_nodes(1).await;
    let pool =
        lab.pool("seats", json!({"capacity": 20, "shareable": true, "env": {"LICENCE": "1@pool", "Z": "z"}})).await;
    lab.claim("shared", &pool, json!({})).await;
    let asking = |more| lab.pod_asking("pod", &[(&pool, 1)], more);
    let with = |mut pod: Value, field: &str, value: Value| {
        pod["spec"]["containers"][0][field] = value;
        pod
    };
    let own =
        |value| json!([{"name": "A", "value": "a"}, {"name": "LICENCE", "value": value}, {"name": "B", "value": "b"}]);
    let building = with(asking(json!({})), "env", own("$(LICENCE):1@mine"));
    let mut init = asking(json!({}));
    init["spec"]["initContainers"] = json!([{"name": "init", "image": "app", "env": own("$(LICENCE):1@mine")}]);
    let exported = json!({format!("devices.berth.dev/{}", name(&pool)): "19", "gone.attributes.berth.dev/a": "b"});
    let claiming = lab.pod_claiming("pod", "shared", json!({}));
    let files = [
        ("building", building.clone()),
        ("init", init),
        ("overriding", with(asking(json!({})), "env", own("1@mine"))),
        ("scheduler", asking(json!({"spec": {"schedulerName": "default-scheduler"}}))),
        ("exported", asking(json!({"metadata": {"annotations": exported}}))),
        // As a template leaves a key that it has nothing for.
        ("null", with(with(claiming.clone(), "env", Value::Null), "resources", Value::Null)),
        ("empty", with(with(claiming, "env", json!([])), "resources", json!({"limits": {}}))),
    ];

    let mut failures = Vec::new();
    for (side, flag) in [("client", "--server-side=false"), ("server", "--server-side=true")] {
        let apply = async |file: &Value| kubectl_on(&lab, &["apply", flag], file).await;
        let named = |case: &str, file: &Value| {
            let mut file = file.clone();
            file["metadata"]["name"] = format!("{side}-{case}").into();
            file
        };
        let items = Vec::from_iter(files.iter().map(|(case, file)| named(case, file)));
        let all = json!({"apiVersion": "v1", "kind": "List", "items": items});
        // The exported file is warned of as a copy.
        assert!(apply(&all).await.err().is_none_or(|printed| printed.contains("1 warning received")));
        let mut before = Vec::new();
        for file in &items {
            before.push(lab.until_bound(file).await);
        }
        failures.extend(apply(&all).await.err());
        for (old, file) in before.iter().zip(&items) {
            let new = lab.reread(file).await;
            assert_eq!((&new["spec"], devices(&new, &pool)), (&old["spec"], devices(old, &pool)));
        }
        assert_eq!(environment(&before[0], &before[0]["spec"]["containers"][0])["LICENCE"], "1@pool:1@mine");

        for env in [own("$(LICENCE):2@mine"), Value::Null] {
            let changed = named("building", &with(building.clone(), "env", env));
            assert_contains(apply(&changed).await.unwrap_err(), "pod updates may not change");
        }
        failures.extend(apply(&named("building", &with(building.clone(), "image", "newer".into()))).await.err());
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test]
async fn a_containers_env_from_wins_or_is_warned_of() {
    let lab = Lab::shared().await;
    let pool = lab.pool("seats", json!({"capacity": 1, "env": {"LICENCE": "1@pool", "MY_PORT": "1"}})).await;
    lab.create(config_map(&lab.id, "mine", json!({"LICENCE": "1@mine", "PORT": "2"}))).await;
    let pod = |sources: Value| {
        let mut pod =
            lab.pod_asking("pod", &[(&pool, 1)], json!({"spec": {"initContainers": [{"name": "i", "image": "app"}]}}));
        pod["spec"]["containers"][0]["envFrom"] = sources;
        pod
    };
    for (prefix, left) in [("", "MY_PORT"), ("MY_", "LICENCE")] {
        let pod = pod(json!([{"prefix": prefix, "configMapRef": {"name": "mine"}}]));
        assert_eq!(warnings_for(&lab, &pod).await, "");
        let admitted = lab.api.dry_run(&pod).await.unwrap();
        let given = |list: &str| {
            let names = environment(&admitted, &admitted["spec"][list][0]).into_keys();
            Vec::from_iter(names.filter(|name| !name.starts_with("BERTH_")))
        };
        assert_eq!(
            (given("containers"), given("initContainers")),
            (strings(&[left]), strings(&["LICENCE", "MY_PORT"]))
        );
    }
    for source in ["secretRef", "configMapRef"] {
        let warnings = warnings_for(&lab, &pod(json!([{"prefix": "MY_", source: {"name": "unseen"}}]))).await;
        assert_contains(&warnings, "\"unseen\" sets MY_PORT, the pool's value wins");
        assert_eq!(warnings_for(&lab, &pod(json!([{"prefix": "X_", source: {"name": "unseen"}}]))).await, "");
    }
}
