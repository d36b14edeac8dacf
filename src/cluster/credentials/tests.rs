//! Against stand-ins on loopback. `tests/cluster/connection/credentials.rs` has the real API server, and certificates.

use std::collections::HashMap;
use std::path::PathBuf;

use axum::Router;
use axum::routing::{get, post};
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::{HeaderMap, StatusCode, header};
use serde_json::{Value, json};

use super::*;
use crate::api::path::PODS;
use crate::cluster::client::ApiClient;
use crate::cluster::connect::ClusterArgs;

/// An API server that accepts one token, and an issuer whose refresh tokens work once.
struct Site {
    dir: tempfile::TempDir,
    url: String,
    state: Arc<Mutex<Server>>,
}

#[derive(Default)]
struct Server {
    token: String,
    refusals: u32,
    refreshes: u32,
}

fn jwt(serial: u32, seconds: i64) -> String {
    let claims = json!({"exp": Timestamp::now().as_second() + seconds, "jti": serial});
    format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()))
}

impl Site {
    async fn new() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, state) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Server>>::default());
        let (api, issuer, metadata) =
            (state.clone(), state.clone(), json!({"token_endpoint": format!("{url}/token")}).to_string());
        let refresh = async move |form: String| {
            let (form, mut state) =
                (serde_urlencoded::from_str::<HashMap<String, String>>(&form).unwrap(), issuer.lock());
            if form.get("client_secret").is_none_or(|secret| secret != "s&s") {
                return (StatusCode::UNAUTHORIZED, json!({"error": "invalid_client"}).to_string());
            } else if form["refresh_token"] != format!("once-{}", state.refreshes) {
                return (StatusCode::BAD_REQUEST, json!({"error": "invalid_grant"}).to_string());
            }
            state.refreshes += 1;
            state.token = jwt(state.refreshes, 3_600);
            let tokens = json!({"id_token": state.token, "refresh_token": format!("once-{}", state.refreshes)});
            (StatusCode::OK, tokens.to_string())
        };
        let server = Router::new()
            .route("/.well-known/openid-configuration", get(async move || metadata))
            .route("/token", post(refresh))
            .fallback(async move |headers: HeaderMap| {
                let mut state = api.lock();
                let is_known = headers[header::AUTHORIZATION] == format!("Bearer {}", state.token);
                state.refusals += u32::from(!is_known);
                (if is_known { StatusCode::OK } else { StatusCode::UNAUTHORIZED }, "{}")
            });
        tokio::spawn(axum::serve(listener, server).into_future());
        Self { dir: tempfile::tempdir().unwrap(), url, state }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn write(&self, name: &str, text: impl ToString) {
        std::fs::write(self.file(name), text.to_string()).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.file(name)).unwrap()
    }

    fn configure(&self, server: &str, user: impl std::fmt::Display) {
        let head = "# mine\ncurrent-context: a\ncontexts: [{name: a, context: {cluster: c, user: u}}]";
        self.write(
            "config",
            format!(
                "{head}\nclusters: [{{name: c, cluster: {{server: '{server}'}}}}]\nusers:\n- name: u\n  user: {user}\n"
            ),
        );
    }

    async fn connect(&self) -> Result<ApiClient> {
        ClusterArgs { kubeconfig: Some(self.file("config")), context: None }.connect().await
    }

    /// Its plugin prints the file `answer`, and adds what it was told to the file `runs`.
    fn use_plugin(&self) {
        let args = ["-c", r#"cd "$DIR"; echo "$KUBERNETES_EXEC_INFO" >> runs; cat answer"#];
        let env = json!([{"name": "DIR", "value": self.dir.path()}]);
        let exec = json!({"apiVersion": V1, "command": "sh", "args": args, "env": env, "interactiveMode": "Never", "provideClusterInfo": true});
        self.configure(&self.url, json!({"exec": exec}));
    }

    fn rotate(&self, token: &str, expiry: Option<Timestamp>) {
        self.state.lock().token = token.into();
        self.write("answer", json!({"apiVersion": V1, "status": {"token": token, "expirationTimestamp": expiry}}));
    }

    fn runs(&self) -> usize {
        self.read("runs").lines().count()
    }
}

const V1: &str = "client.authentication.k8s.io/v1";

async fn write(client: &ApiClient) -> Result<Value, ApiError> {
    client.create(PODS.all("a"), &json!({})).await
}

#[tokio::test]
async fn a_plugin_runs_once_for_all_the_requests_that_its_token_failed() {
    // With no expiry, one that is far off, and one that this machine's clock says has passed.
    for expiry in [None, Some(Timestamp::MAX), Some(Timestamp::UNIX_EPOCH)] {
        let site = Site::new().await;
        site.use_plugin();
        site.rotate("first", expiry);
        let client = site.connect().await.unwrap();
        write(&client).await.unwrap();
        site.rotate("second", expiry);
        futures::future::try_join_all([&client; 8].map(write)).await.unwrap();
        assert_eq!(site.runs(), 2, "{expiry:?}");
        let told: Value = serde_json::from_str(site.read("runs").lines().next().unwrap()).unwrap();
        let spec = json!({"interactive": false, "cluster": {"server": site.url}});
        assert_eq!(told, json!({"apiVersion": V1, "kind": "ExecCredential", "spec": spec}));
    }
}

#[tokio::test]
async fn a_token_is_renewed_at_its_expiry_with_no_refusal() {
    let site = Site::new().await;
    site.use_plugin();
    site.rotate("first", Some(Timestamp::now() + SignedDuration::from_hours(1)));
    let (config, ..) = crate::cluster::kubeconfig::load(vec![site.file("config")], None).unwrap();
    let credentials = Credentials::new(config.auth_info, None);
    let first = credentials.current().await.unwrap();
    assert!(first.renew_at.is_some() && !first.is_due());
    site.rotate("second", None);
    *credentials.current.lock() = Some(Arc::new(Credential { renew_at: Some(Timestamp::now()), ..(*first).clone() }));
    assert_eq!(credentials.current().await.unwrap().authorization.clone().unwrap(), "Bearer second");
}

#[tokio::test]
async fn a_plugin_that_does_not_help_is_run_less_and_less_often_and_then_recovers() {
    let site = Site::new().await;
    site.use_plugin();
    site.rotate("revoked", None);
    site.state.lock().token = "other".into();
    let client = site.connect().await.unwrap();
    for _ in 0..50 {
        assert_eq!(write(&client).await.unwrap_err().code(), Some(401));
    }
    assert!(site.runs() < 10, "{}", site.runs());
    site.rotate("good", None);
    crate::sandbox::wait_for("a renewal", || async { Ok(write(&client).await.ok()) }).await.unwrap();
}

#[tokio::test]
async fn errors_name_the_cause_and_quote_no_secret() {
    let site = Site::new().await;
    site.use_plugin();
    for (answer, cause) in [
        (json!("secret"), "no ExecCredential"),
        (json!({"status": {"token": "secret", "expirationTimestamp": "secret"}}), "no ExecCredential"),
        (json!({"apiVersion": "v0", "status": {"token": "secret"}}), "apiVersion"),
        (json!({"status": {}}), "neither"),
        (json!({"status": {"clientKeyData": "secret"}}), "only one"),
        (json!({"status": {"clientKeyData": "secret", "clientCertificateData": "secret"}}), "not PEM"),
        (json!({"status": {"token": "sec\nret"}}), "line break"),
    ] {
        site.write("answer", answer);
        let error = format!("{:#}", site.connect().await.err().unwrap());
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
    for (user, cause) in [
        (json!({"exec": {"command": "./absent", "installHint": "Ask the lab"}}), "not found. Ask the lab"),
        (json!({"exec": {"command": "false"}}), "exit status: 1"),
        (json!({"auth-provider": {"name": "gcp", "config": {}}}), "gke-gcloud-auth-plugin"),
        (json!({"auth-provider": {"name": "oidc", "config": {"id-token": jwt(0, -5)}}}), "no refresh-token"),
        (json!({"tokenFile": "absent"}), "cannot read"),
    ] {
        site.configure(&site.url, user);
        let error = format!("{:#}", site.connect().await.err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_token_file_comes_first_and_is_read_again() {
    let site = Site::new().await;
    site.configure(&site.url, json!({"token": "stale", "tokenFile": "token", "exec": {"command": "false"}}));
    site.write("token", "first\n");
    let client = site.connect().await.unwrap();
    for token in ["first", "second"] {
        site.write("token", format!("\u{feff}{token}\r\n"));
        site.state.lock().token = token.into();
        write(&client).await.unwrap();
    }
    assert_eq!(site.state.lock().refusals, 1);
}

#[tokio::test]
async fn a_new_login_is_picked_up_unless_it_is_for_another_server() {
    let site = Site::new().await;
    site.configure(&site.url, json!({"token": "first"}));
    let client = site.connect().await.unwrap();
    for (server, token, works) in [(site.url.clone(), "second", true), (format!("{}/other", site.url), "third", false)]
    {
        site.configure(&server, json!({"token": token}));
        site.state.lock().token = token.into();
        assert_eq!(write(&client).await.is_ok(), works);
    }
}

#[tokio::test]
async fn oidc_commands_share_each_refresh_through_the_kubeconfig() {
    let site = Site::new().await;
    let settings = format!(
        "idp-issuer-url: {}/\nclient-id: berth\nclient-secret: s&s\nid-token: {}\nrefresh-token: once-0 # note",
        site.url,
        jwt(0, 5)
    );
    let user = format!(
        "\n    auth-provider:\n      name: oidc\n      config:\n        {}",
        settings.replace('\n', "\n        ")
    );
    site.configure(&site.url, user);
    let (one, other) = tokio::try_join!(site.connect(), site.connect()).unwrap();
    for refreshes in [1, 2] {
        tokio::try_join!(write(&one), write(&other)).unwrap();
        let (saved, mut state) = (site.read("config"), site.state.lock());
        assert_eq!(state.refreshes, refreshes);
        assert!(saved.contains(&format!("refresh-token: \"once-{refreshes}\" # note")), "{saved}");
        assert!(saved.starts_with("# mine") && saved.contains(&std::mem::take(&mut state.token)), "{saved}");
    }

    // With kubectl's lock left behind, nothing is saved, and the tokens are kept in memory.
    site.write("config.lock", "");
    for _ in 0..2 {
        write(&one).await.unwrap();
        site.state.lock().token.clear();
    }
    let error = write(&other).await.unwrap_err().to_string();
    assert!(error.contains("invalid_grant") && site.read("config").contains("once-2"), "{error}");
}
