//! Client certificates that stop working while a command runs.

use std::process::Stdio;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use time::{Duration, OffsetDateTime};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;

#[tokio::test]
async fn a_borrowed_command_outlives_the_certificates_of_a_plugin_and_of_files() {
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str| dir.path().join(name);
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    std::fs::write(file("ca.crt"), authority.pem()).unwrap();
    let flag = format!("--client-ca-file={}", file("ca.crt").display());
    let lab = Lab::private(|options| options.api_server_flags.push(flag)).await;
    lab.node("n", json!({})).await;
    let pool = lab.until_observed(&lab.pool("rigs", json!({"capacity": 2})).await).await;

    let issue = |end: OffsetDateTime| {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, "ada");
        params.distinguished_name.push(DnType::OrganizationName, "system:masters");
        params.not_after = end;
        let (certificate, key) = (params.signed_by(&key, &authority).unwrap().pem(), key.serialize_pem());
        let status = json!({"clientCertificateData": certificate, "clientKeyData": key});
        for (name, text) in [("answer", json!({"status": status}).to_string()), ("crt", certificate), ("key", key)] {
            std::fs::write(file(name), text).unwrap();
        }
    };
    let end = OffsetDateTime::now_utc() + Duration::seconds(8);
    issue(end);
    let users = [
        ("plugin", json!({"exec": {"command": "/bin/cat", "args": [file("answer")]}})),
        ("files", json!({"client-certificate": "crt", "client-key": "key"})),
    ];
    let mut borrowers = users.map(|(claim, user)| {
        let mut config: Value = serde_json::from_slice(&std::fs::read(lab.sandbox.kubeconfig()).unwrap()).unwrap();
        config["users"][0]["user"] = user;
        std::fs::write(file(claim), config.to_string()).unwrap();
        let mut command = tokio::process::Command::new(BERTH);
        command.args(["borrow", name(&pool), "-n", &lab.id, "--grace=20s", "--name", claim]);
        command.args(["--", "/bin/sh", "-c", "echo started; read word"]).env_clear().env("KUBECONFIG", file(claim));
        let metadata = json!({"namespace": lab.id, "name": claim});
        let claim = json!({"apiVersion": "berth.dev/v1", "kind": "Claim", "metadata": metadata});
        (command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap(), claim)
    });
    for (borrower, _) in &mut borrowers {
        let line = BufReader::new(borrower.stdout.take().unwrap()).lines().next_line().await;
        assert_eq!(line.unwrap().unwrap(), "started");
    }
    issue(end + Duration::hours(1));

    for (mut borrower, claim) in borrowers {
        // A renewal puts the Claim's end about 21 s ahead.
        let renewed = lab.until(&claim, "a renewal with the second certificate", |claim| {
            let expiry = text(&claim["status"]["expiresAt"]).parse::<jiff::Timestamp>();
            expiry.is_ok_and(|expiry| expiry.as_second() > end.unix_timestamp() + 22)
        });
        assert_eq!(renewed.await["spec"]["borrower"], "ada");
        borrower.stdin.take().unwrap().write_all(b"done\n").await.unwrap();
        assert!(borrower.wait().await.unwrap().success());
    }
    lab.until_holds(&pool, 0).await;
}
