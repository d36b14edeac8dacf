//! Makes a private authority and the two certificates that Berth needs, renews them, and tells the
//! API server whom to trust. See `certs/README.md`.

mod folder;
mod inject;
mod issue;
mod renewal;
mod secret;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use time::{Duration, OffsetDateTime};

use self::issue::{Authority, Role};
use self::secret::Keeper;
use crate::runtime::Context;
use crate::server::tls::Certificates;
pub use crate::server::tls::{CA_CERT, SERVER_CERT, SERVER_KEY};

pub const CLIENT_CERT: &str = "client.crt";
pub const CLIENT_KEY: &str = "client.key";
/// What a certificate folder holds. An authority's key is never written to one.
pub const FILES: [&str; 5] = [CA_CERT, SERVER_CERT, SERVER_KEY, CLIENT_CERT, CLIENT_KEY];

/// PEM texts by file name.
type Files = BTreeMap<String, String>;

#[derive(clap::Args)]
#[group(id = "certificates")]
pub struct Args {
    /// The folder with ca.crt, tls.crt and tls.key; changes are picked up live
    #[arg(long, value_name = "DIR")]
    cert_dir: PathBuf,
    /// Make and renew the certificates, keep them in this Secret, and write them to --cert-dir
    #[arg(long, value_name = "NAME")]
    cert_secret: Option<String>,
    /// More names and IP addresses for those certificates, besides berth.NAMESPACE.svc and loopback
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', value_parser = host, requires = "cert_secret")]
    cert_hosts: Vec<String>,
    /// Keep the caBundle of these MutatingWebhookConfigurations equal to ca.crt
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    inject_ca: Vec<String>,
}

/// Returns once there are certificates to serve with, and keeps them current from then on.
pub async fn start(context: &Context, args: Args, namespace: &str) -> Result<Certificates> {
    if let Some(name) = args.cert_secret {
        let mut hosts = vec![format!("berth.{namespace}.svc"), "localhost".into(), "127.0.0.1".into()];
        hosts.extend(args.cert_hosts);
        let keeper = Keeper {
            client: context.client.clone(),
            namespace: namespace.into(),
            name,
            hosts,
            dir: args.cert_dir.clone(),
        };
        keeper.start(context).await?;
    }
    let certificates = Certificates::follow(context, args.cert_dir)?;
    if !args.inject_ca.is_empty() {
        inject::start(context, args.inject_ca, certificates.authorities.clone());
    }
    Ok(certificates)
}

/// Parses a flag's name or address into the form in which a certificate gives it back.
pub fn host(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    if let Ok(address) = text.parse::<std::net::IpAddr>() {
        return Ok(address.to_string());
    }
    match rustls::pki_types::DnsName::try_from(text.strip_prefix("*.").unwrap_or(text)) {
        Ok(_) => Ok(text.into()),
        Err(_) => Err("write a DNS name or an IP address, with no scheme or port"),
    }
}

/// Writes [`FILES`]. The authority's key is not kept, so nobody can issue another client certificate.
pub fn generate(dir: &Path, hosts: &[String], days: u16) -> Result<()> {
    let (now, lifetime) = (OffsetDateTime::now_utc(), Duration::days(days.into()));
    let authority = Authority::new(now, lifetime)?;
    folder::write(dir, CA_CERT, &authority.certificate.pem)?;
    for (role, hosts) in [(Role::Server, hosts), (Role::Client, &[])] {
        for (name, text) in authority.issue(role, hosts, now, lifetime)? {
            folder::write(dir, &name, &text)?;
        }
    }
    Ok(())
}
