//! Fetches a report over HTTP.

use std::fmt;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION};
use http_body_util::{BodyExt, Empty};
use hyper_rustls::{ConfigBuilderExt, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use super::source::check_size;
use crate::proxy::{Dialer, Proxies};

/// Not `Debug`, and shown as its host alone: any other part of a URL can hold a secret.
pub struct Page(Url);

impl fmt::Display for Page {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.origin().ascii_serialization())
    }
}

impl Page {
    pub fn new(url: &str) -> Result<Self> {
        // A later `@` is the sign of a password with a bare `/`, `?` or `#`, whose start would pass for the host.
        let is_plain = |url: &Url| !url[Position::BeforePath..].contains('@');
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https") && is_plain(url));
        url.map(Self).context(
            "--url is not a URL such as http://exporter:9319/metrics; percent-encode any password, and any other @",
        )
    }

    pub(super) async fn get(&self) -> Result<Vec<u8>> {
        let tls = self.tls()?;
        let dialer = Dialer::new(Proxies::from_environment(), &tls);
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        let client = Client::builder(TokioExecutor::new()).build(connector.wrap_connector(dialer));
        let response = client.request(self.request()?).await.map_err(|error| {
            anyhow!("no answer ({}); check --url and the server", anyhow::Error::from(error).root_cause())
        })?;
        let status = response.status();
        let fix = if status.is_redirection() { "give --url the address that it leads to" } else { "check --url" };
        ensure!(status == http::StatusCode::OK, "it answered {status}; {fix}");
        let (mut body, mut bytes) = (response.into_body(), Vec::new());
        while let Some(frame) = body.frame().await {
            let frame = frame.context("the answer is cut off; check the server")?;
            bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
            check_size(bytes.len())?;
        }
        Ok(bytes)
    }

    fn request(&self) -> Result<http::Request<Empty<Bytes>>> {
        let url = &self.0;
        let address = format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterQuery]);
        let mut request = http::Request::get(address).header(ACCEPT, "text/plain, */*;q=0.1");
        if !url.username().is_empty() || url.password().is_some() {
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let login = BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>());
            request = request.header(AUTHORIZATION, format!("Basic {login}"));
        }
        Ok(request.body(Empty::new())?)
    }

    fn tls(&self) -> Result<rustls::ClientConfig> {
        let tls = rustls::ClientConfig::builder_with_provider(crate::server::tls::crypto())
            .with_safe_default_protocol_versions()?;
        // Plain HTTP must work in an image that has no certificates.
        let tls = if self.0.scheme() == "https" {
            tls.with_native_roots()
                .context("HTTPS needs root certificates; install ca-certificates, or set SSL_CERT_FILE")?
        } else {
            tls.with_root_certificates(rustls::RootCertStore::empty())
        };
        Ok(tls.with_no_client_auth())
    }
}
