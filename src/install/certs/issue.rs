//! Signs certificates, and reads back the few facts that renewal goes by.

use std::net::IpAddr;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData,
};
use time::{Duration, OffsetDateTime};
use x509_parser::extensions::GeneralName;

use super::{CLIENT_CERT, CLIENT_KEY, Files, SERVER_CERT, SERVER_KEY};

/// Covers clocks that run behind ours.
const BACKDATE: Duration = Duration::hours(1);

#[derive(Clone, Copy)]
pub enum Role {
    Server,
    Client,
}

impl Role {
    /// The names of its certificate and its key.
    pub fn files(self) -> (&'static str, &'static str) {
        match self {
            Self::Server => (SERVER_CERT, SERVER_KEY),
            Self::Client => (CLIENT_CERT, CLIENT_KEY),
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Certificate {
    pub pem: String,
    pub issued: OffsetDateTime,
    pub expires: OffsetDateTime,
    pub hosts: Vec<String>,
    subject: Vec<u8>,
    issuer: Vec<u8>,
    public_key: Vec<u8>,
}

impl Certificate {
    pub fn parse(pem: &str) -> Option<Self> {
        let (_, block) = x509_parser::pem::parse_x509_pem(pem.trim().as_bytes()).ok()?;
        let parsed = block.parse_x509().ok()?;
        let names = parsed.subject_alternative_name().ok()?;
        let host = |name: &GeneralName| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                Some(v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
            }
            _ => None,
        };
        Some(Self {
            pem: format!("{}\n", pem.trim()),
            issued: parsed.validity().not_before.to_datetime().saturating_add(BACKDATE),
            expires: parsed.validity().not_after.to_datetime(),
            hosts: names.iter().flat_map(|names| &names.value.general_names).filter_map(host).collect(),
            subject: parsed.subject().as_raw().into(),
            issuer: parsed.issuer().as_raw().into(),
            public_key: parsed.public_key().subject_public_key.data.to_vec(),
        })
    }

    pub fn parse_bundle(pem: &str) -> Vec<Self> {
        pem.split_inclusive("-----END CERTIFICATE-----").filter_map(Self::parse).collect()
    }

    pub fn has_key(&self, key_pem: &str) -> bool {
        KeyPair::from_pem(key_pem).is_ok_and(|key| key.der_bytes() == self.public_key)
    }
}

pub struct Authority {
    pub certificate: Certificate,
    pub key_pem: String,
}

impl Authority {
    pub fn new(now: OffsetDateTime, lifetime: Duration) -> Result<Self> {
        let key = KeyPair::generate()?;
        // A name of its own, because an authority and its successor share a bundle.
        let name = format!("berth-ca-{}", crate::api::keys::digest(key.der_bytes(), 8));
        let mut params = params(&name, &[], now, lifetime)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate =
            Certificate::parse(&params.self_signed(&key)?.pem()).context("made an unreadable authority")?;
        Ok(Self { certificate, key_pem: key.serialize_pem() })
    }

    /// The one in `bundle` whose key this is.
    pub fn find(bundle: &[Certificate], key_pem: &str) -> Option<Self> {
        let certificate = bundle.iter().find(|each| each.has_key(key_pem))?;
        Some(Self { certificate: certificate.clone(), key_pem: key_pem.into() })
    }

    pub fn is_issuer_of(&self, leaf: &Certificate) -> bool {
        leaf.issuer == self.certificate.subject
    }

    /// A certificate and its new key.
    pub fn issue(&self, role: Role, hosts: &[String], now: OffsetDateTime, lifetime: Duration) -> Result<Files> {
        let (name, usage) = match role {
            Role::Server => ("berth", ExtendedKeyUsagePurpose::ServerAuth),
            Role::Client => ("berth-client", ExtendedKeyUsagePurpose::ClientAuth),
        };
        let mut leaf = params(name, hosts, now, lifetime)?;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![usage];
        leaf.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_pem(&self.certificate.pem, KeyPair::from_pem(&self.key_pem)?)?;
        let (key, (cert_file, key_file)) = (KeyPair::generate()?, role.files());
        Ok([(cert_file.into(), leaf.signed_by(&key, &issuer)?.pem()), (key_file.into(), key.serialize_pem())].into())
    }
}

fn params(name: &str, hosts: &[String], now: OffsetDateTime, lifetime: Duration) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = now - BACKDATE;
    params.not_after = now + lifetime;
    Ok(params)
}
