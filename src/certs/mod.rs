//! Makes a private authority and the two certificates that Berth needs. See `certs/README.md`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

pub const CA_CERT: &str = "ca.crt";
pub const SERVER_CERT: &str = "tls.crt";
pub const SERVER_KEY: &str = "tls.key";
pub const CLIENT_CERT: &str = "client.crt";
pub const CLIENT_KEY: &str = "client.key";

/// Covers clocks that run behind ours.
const BACKDATE: Duration = Duration::hours(1);

/// Writes `ca.crt`, `tls.crt`, `tls.key`, `client.crt` and `client.key`. The authority's key is
/// not kept, so nobody can issue another client certificate.
pub fn generate(dir: &Path, hosts: &[String], days: u16) -> Result<()> {
    let params = |name: &str, hosts: &[String]| -> Result<CertificateParams> {
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = OffsetDateTime::now_utc() - BACKDATE;
        params.not_after = OffsetDateTime::now_utc() + Duration::days(days.into());
        Ok(params)
    };
    let mut authority = params("berth-ca", &[])?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    std::fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    write(dir, CA_CERT, &authority.pem())?;
    for (mut leaf, usage, cert_file, key_file) in [
        (params("berth", hosts)?, ExtendedKeyUsagePurpose::ServerAuth, SERVER_CERT, SERVER_KEY),
        (params("berth-client", &[])?, ExtendedKeyUsagePurpose::ClientAuth, CLIENT_CERT, CLIENT_KEY),
    ] {
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![usage];
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        write(dir, cert_file, &leaf.signed_by(&key, &authority)?.pem())?;
        write(dir, key_file, &key.serialize_pem())?;
    }
    Ok(())
}

/// Replaces the file in one step, readable by its owner alone.
fn write(dir: &Path, name: &str, text: &str) -> Result<()> {
    let replace = || -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(text.as_bytes())?;
        file.persist(dir.join(name))?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {}", dir.join(name).display()))
}
