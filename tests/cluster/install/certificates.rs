//! Certificates that change under a running Berth.

use std::os::unix::fs::symlink;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use time::{Duration, OffsetDateTime};

use super::*;
use crate::support::http::Caller;

const EXPIRY: &str = "berth_certificate_expiry_timestamp_seconds";
const VALID: &str = "berth_certificate_files_valid";

pub fn der(pem: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
}

/// The certificate that a new connection gets, if the `ca.crt` in `trusted` vouches for it.
pub async fn served(replica: &Replica, trusted: &Path) -> Option<CertificateDer<'static>> {
    let stream = tokio::net::TcpStream::connect(("127.0.0.1", replica.webhook_port)).await.ok()?;
    let connector = tokio_rustls::TlsConnector::from(berth::sandbox::client_tls(trusted, false).unwrap());
    let stream = connector.connect("localhost".try_into().unwrap(), stream).await.ok()?;
    Some(stream.get_ref().1.peer_certificates()?[0].clone().into_owned())
}

fn valid_between(hosts: &[&str], first_day: i64, last_day: i64) -> rcgen::CertificateParams {
    let mut params = rcgen::CertificateParams::new(strings(hosts)).unwrap();
    params.not_before = OffsetDateTime::now_utc() + Duration::days(first_day);
    params.not_after = OffsetDateTime::now_utc() + Duration::days(last_day);
    params
}

/// The same authority, valid between other days from now.
pub fn aged(authority: &str, key: &str, first_day: i64, last_day: i64) -> String {
    let der = der(authority);
    let (_, parsed) = x509_parser::parse_x509_certificate(&der).unwrap();
    let common_name = parsed.subject().iter_common_name().next().unwrap().as_str().unwrap();
    let mut params = valid_between(&[], first_day, last_day);
    params.distinguished_name.push(rcgen::DnType::CommonName, common_name);
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
    params.self_signed(&rcgen::KeyPair::from_pem(key).unwrap()).unwrap().pem()
}

fn serve(lab: &Lab, cert_dir: &Path, more_flags: &[&str]) -> Replica {
    let [webhook_port, extender_port, probe_port] = [(); 3].map(|()| free_port().unwrap());
    let mut flags = vec!["serve".into(), format!("--cert-dir={}", cert_dir.display())];
    for (listener, port) in [("webhook", webhook_port), ("extender", extender_port), ("probe", probe_port)] {
        flags.push(format!("--{listener}-addr=127.0.0.1:{port}"));
    }
    flags.extend(strings(more_flags));
    let (kubeconfig, log) = (lab.sandbox.kubeconfig(), lab.sandbox.plane().unused_file("berth", "log"));
    let process = Process::start(BERTH.as_ref(), flags, &[("KUBECONFIG", kubeconfig.to_str().unwrap())], log).unwrap();
    Replica { process, webhook_port, extender_port, probe_port }
}

#[tokio::test]
async fn a_mounted_secret_is_swapped_under_load_and_a_bad_one_is_not_used() {
    let (lab, dir) = (Lab::shared().await, tempfile::tempdir().unwrap());
    let dir = dir.path();
    let mut authority = valid_between(&[], -1, 100);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "site");
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let issue = |last_day| {
        let (params, key) =
            (valid_between(&["localhost", "127.0.0.1"], -9, last_day), rcgen::KeyPair::generate().unwrap());
        (
            params.signed_by(&key, &authority).unwrap().pem(),
            key.serialize_pem(),
            params.not_after.unix_timestamp() as f64,
        )
    };
    // As the kubelet does it, with the three files that cert-manager writes.
    let mount = |certificate: &str, key: &str| {
        let version = tempfile::tempdir_in(dir).unwrap().keep();
        for (file, content) in [("ca.crt", authority.pem().as_str()), ("tls.crt", certificate), ("tls.key", key)] {
            std::fs::write(version.join(file), content).unwrap();
            if !dir.join(file).is_symlink() {
                symlink(Path::new("..data").join(file), dir.join(file)).unwrap();
            }
        }
        symlink(version, dir.join("..new")).unwrap();
        std::fs::rename(dir.join("..new"), dir.join("..data")).unwrap();
    };
    let (first, second, expired) = (issue(10), issue(20), issue(-1));
    mount(&first.0, &first.1);
    let replica = serve(&lab, dir, &[]);
    replica.ready().await.unwrap();
    assert_eq!(metric(&replica, EXPIRY).await, first.2);

    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1", "operation": "CREATE", "namespace": lab.id, "object": lab.plain_pod("plain", json!({})),
        "kind": {"group": "", "version": "v1", "kind": "Pod"}, "resource": {"group": "", "version": "v1", "resource": "pods"},
    }});
    let kept_open = Caller::new(replica.webhook_url(), dir, false);
    let load = async {
        loop {
            for caller in [&kept_open, &Caller::new(replica.webhook_url(), dir, false)] {
                assert_eq!(caller.post("/mutate/pods", &review).await["response"]["allowed"], true);
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    let changes = async {
        for (certificate, key, complaint) in [
            (&second.0, &first.1, "tls.key is not the key of tls.crt"),
            (&expired.0, &expired.1, "tls.crt expired at"),
            (&String::new(), &first.1, "holds no PEM certificate"),
        ] {
            mount(certificate, key);
            until(complaint, || async { replica.process.log().contains(complaint).then_some(()) }).await;
            assert_eq!(served(&replica, dir).await, Some(der(&first.0)));
            assert_eq!((metric(&replica, VALID).await, metric(&replica, EXPIRY).await), (0.0, first.2));
        }
        mount(&second.0, &second.1);
        until("the new expiry", || async { (metric(&replica, EXPIRY).await == second.2).then_some(()) }).await;
        assert_eq!(served(&replica, dir).await, Some(der(&second.0)));
        assert_eq!(metric(&replica, VALID).await, 1.0);
    };
    tokio::select! { () = changes => {}, () = load => {} }
}

#[tokio::test]
async fn replicas_that_start_at_once_share_one_authority() {
    let lab = Lab::shared().await;
    let (secret, dirs) = (lab.unique("certificates"), [(); 6].map(|()| tempfile::tempdir().unwrap()));
    let replicas = dirs.each_ref().map(|dir| serve(&lab, dir.path(), &["--cert-secret", &secret]));
    let mut certificates = Vec::new();
    for replica in &replicas {
        replica.ready().await.unwrap();
        certificates.push(served(replica, dirs[0].path()).await.unwrap());
    }
    let stored = lab.api.get("v1", "Secret", berth::sandbox::NAMESPACE, &secret).await.unwrap().unwrap();
    assert_eq!(certificates, vec![der(&decoded(&stored["data"]["tls.crt"])); 6]);
    let writers = replicas.iter().filter(|replica| replica.process.log().contains("renewed certificates"));
    assert_eq!(writers.count(), 1);
    assert!(replicas.iter().all(|replica| !replica.process.log().contains("PRIVATE KEY")));
}

#[tokio::test]
async fn certificates_of_the_users_own_are_never_overwritten() {
    let (lab, empty) = (Lab::shared().await, tempfile::tempdir().unwrap());
    let metadata = json!({"namespace": lab.id, "name": "theirs"});
    let theirs =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"tls.crt": "theirs"}});
    let theirs = lab.create(theirs).await;
    for (dir, refusal) in [(empty.path(), "did not make"), (&lab.sandbox.plane().cert_dir(), "ca.crt exists")] {
        let Replica { process, .. } = serve(&lab, dir, &["--cert-secret=theirs", "--namespace", &lab.id]);
        assert!(!until("Berth to exit", || async { process.exit_status() }).await.success());
        assert_contains(process.log(), refusal);
    }
    assert_eq!(lab.reread(&theirs).await, theirs);
}
