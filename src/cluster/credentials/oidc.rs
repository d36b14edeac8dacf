//! The auth-provider `oidc`: an ID token, which a refresh token renews.
//!
//! A refresh token may work only once, so the new one goes back into the kubeconfig for kubectl to find.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use jiff::Timestamp;
use kube::client::ConfigExt;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::{basic, bearer, decode};
use crate::proxy::{Dialer, Proxies};

const ID_TOKEN: &str = "id-token";
const REFRESH_TOKEN: &str = "refresh-token";
/// A token counts as expired this many seconds early, as in client-go.
const MARGIN: i64 = 10;
const DEADLINE: Duration = Duration::from_secs(20);
const MAX_REPLY: usize = 1 << 20;
const LOCK_POLL: Duration = Duration::from_millis(100);

type Settings = HashMap<String, String>;

/// The latest tokens, for as long as the kubeconfig still has those that they replace.
pub struct Unsaved {
    stored: Settings,
    renewed: Settings,
}

/// Keeps other `berth` commands from spending the same refresh token, until it is dropped.
pub async fn take_turn(kubeconfig: &Path) -> Option<File> {
    let file = File::open(kubeconfig).ok()?;
    let locked = async {
        while let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
            tokio::time::sleep(LOCK_POLL).await;
        }
    };
    tokio::time::timeout(DEADLINE, locked).await.ok().map(|()| file)
}

pub fn renewal_time(token: &str) -> Option<Timestamp> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let expiry = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    Timestamp::from_second((expiry as i64).saturating_sub(MARGIN)).ok()
}

pub async fn id_token(
    stored: &Settings,
    unsaved: &mut Option<Unsaved>,
    kubeconfig: Option<&Path>,
    refused: Option<&HeaderValue>,
) -> Result<String> {
    let settings = unsaved.as_ref().filter(|it| it.stored == *stored).map_or(stored, |it| &it.renewed);
    let is_good = |token: &&str| {
        renewal_time(token).is_none_or(|time| time > Timestamp::now()) && bearer(token).ok().as_ref() != refused
    };
    if let Some(token) = setting(settings, ID_TOKEN).filter(is_good) {
        return Ok(token.into());
    }
    let refreshed = tokio::time::timeout(DEADLINE, refresh(settings)).await;
    let renewed = refreshed.unwrap_or_else(|_| Err(anyhow!("the issuer does not answer")));
    let renewed = renewed.context("cannot renew the OIDC id-token")?;
    if let Some(path) = kubeconfig
        && let Err(error) = save(path, stored, &renewed).await
    {
        let warning = format!("cannot save the new OIDC tokens in {}, so kubectl may need a login", path.display());
        match tracing::dispatcher::has_been_set() {
            true => tracing::warn!("{warning}: {error}"),
            false => eprintln!("warning: {warning}: {error}"),
        }
    }
    Ok(unsaved.insert(Unsaved { stored: stored.clone(), renewed }).renewed[ID_TOKEN].clone())
}

fn setting<'a>(settings: &'a Settings, key: &str) -> Option<&'a str> {
    settings.get(key).map(String::as_str).filter(|value| !value.is_empty())
}

/// The settings with the new tokens.
async fn refresh(settings: &Settings) -> Result<Settings> {
    let needed = |key| setting(settings, key).with_context(|| format!("the kubeconfig has no {key}; log in again"));
    let (refresh_token, issuer_url, client) = (needed(REFRESH_TOKEN)?, needed("idp-issuer-url")?, needed("client-id")?);
    let (issuer, secret) = (Issuer::new(issuer_url, settings)?, setting(settings, "client-secret"));
    let discovery = format!("{}/.well-known/openid-configuration", issuer_url.trim_end_matches('/'));
    let (status, metadata) = issuer.ask(Request::get(discovery).body(Full::default())?).await?;
    let endpoint = metadata["token_endpoint"].as_str();
    let endpoint =
        endpoint.with_context(|| format!("the issuer ({status}) names no token_endpoint; check idp-issuer-url"))?;

    let mut form = vec![("grant_type", "refresh_token"), ("refresh_token", refresh_token)];
    let post = |form: &[(&str, &str)]| {
        let request = Request::post(endpoint).header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        anyhow::Ok(request.body(Full::from(serde_urlencoded::to_string(form)?))?)
    };
    // Issuers want the client's name in the header or in the form, and nothing says which. Go's oauth2 tries both too.
    let escaped = |text: &str| String::from_iter(url::form_urlencoded::byte_serialize(text.as_bytes()));
    let mut request = post(&form)?;
    request.headers_mut().insert(header::AUTHORIZATION, basic(&escaped(client), &escaped(secret.unwrap_or_default()))?);
    let (mut status, mut answer) = issuer.ask(request).await?;
    if !status.is_success() {
        form.extend([("client_id", client)].into_iter().chain(secret.map(|secret| ("client_secret", secret))));
        (status, answer) = issuer.ask(post(&form)?).await?;
    }
    let code = answer["error"].as_str().filter(|code| crate::api::keys::is_word(code, 40));
    ensure!(status.is_success(), "the issuer answered {status} ({}); log in again", code.unwrap_or("no cause given"));
    let given = |key: &str| answer[key].as_str().filter(|token| !token.is_empty()).map(str::to_owned);
    let token = given("id_token").context("the issuer sent no id_token; log in again, with the scope openid")?;
    let mut renewed = settings.clone();
    renewed.insert(ID_TOKEN.into(), token);
    renewed.extend(given("refresh_token").map(|token| (REFRESH_TOKEN.into(), token)));
    Ok(renewed)
}

struct Issuer(Client<HttpsConnector<Dialer>, Full<Bytes>>);

impl Issuer {
    fn new(url: &str, settings: &Settings) -> Result<Self> {
        let file = setting(settings, "idp-certificate-authority");
        let authority = match setting(settings, "idp-certificate-authority-data") {
            Some(data) => Some(decode(data).context("idp-certificate-authority-data is not base64")?),
            None => file.map(|file| crate::files::read_text(file.as_ref())).transpose()?.map(String::into_bytes),
        };
        let mut config = kube::Config::new(url.parse().context("idp-issuer-url is not a URL")?);
        let ders =
            |pem: Vec<u8>| CertificateDer::pem_slice_iter(&pem).map(|der| Ok(der?.to_vec())).collect::<Result<_>>();
        config.root_cert = authority.map(ders).transpose().context("the issuer's authority is not PEM")?;
        let tls = config.rustls_client_config()?;
        let dialer = Dialer::new(Proxies::from_environment(), &tls);
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        Ok(Self(Client::builder(TokioExecutor::new()).build(connector.wrap_connector(dialer))))
    }

    async fn ask(&self, request: Request<Full<Bytes>>) -> Result<(StatusCode, Value)> {
        let (head, body) = self.0.request(request).await.context("the issuer does not answer")?.into_parts();
        let body = Limited::new(body, MAX_REPLY).collect().await.ok().context("the issuer's answer is cut off")?;
        Ok((head.status, serde_json::from_slice(&body.to_bytes()).unwrap_or_default()))
    }
}

/// In place and under kubectl's lock, as kubectl does it. Only the tokens change.
async fn save(path: &Path, stored: &Settings, renewed: &Settings) -> Result<()> {
    let mut lock = path.as_os_str().to_owned();
    lock.push(".lock");
    let lock = PathBuf::from(lock);
    for _ in 0..20 {
        match File::create_new(&lock) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => tokio::time::sleep(LOCK_POLL).await,
            made => {
                made?;
                let text = std::fs::read_to_string(path).or_else(|_| crate::files::read_text(path));
                let saved = text.and_then(|text| Ok(std::fs::write(path, with_tokens(text, stored, renewed)?)?));
                std::fs::remove_file(&lock)?;
                return saved;
            }
        }
    }
    Err(anyhow!("{} stays; remove it unless kubectl is running", lock.display()))
}

fn with_tokens(mut text: String, stored: &Settings, renewed: &Settings) -> Result<String> {
    for key in [REFRESH_TOKEN, ID_TOKEN] {
        let Some((old, new)) = setting(stored, key).zip(setting(renewed, key)) else { continue };
        let entry = format!(r#"({key}["']?\s*:\s*)(?:[>|]-\s+)?["']?{}["']?([\s,}}]|$)"#, regex::escape(old));
        // The error would quote the pattern.
        let entry = regex::Regex::new(&entry).ok().filter(|entry| entry.is_match(&text));
        let entry = entry.with_context(|| format!("its {key} has changed, or is not on one line"))?;
        text = entry
            .replace_all(&text, |found: &regex::Captures| format!("{}{}{}", &found[1], json!(new), &found[2]))
            .into();
    }
    Ok(text)
}
