//! One `berth serve` in a sandbox.

use std::path::Path;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

use super::{ControlPlane, Process, free_port, wait_for};

pub struct Replica {
    pub process: Process,
    pub webhook_port: u16,
    pub extender_port: u16,
    pub probe_port: u16,
}

impl Replica {
    /// If `kubeconfig` has the administrator's token, the replica gets Berth's own instead.
    pub fn start(plane: &ControlPlane, berth: &Path, kubeconfig: &Path, more_flags: &[String]) -> Result<Self> {
        Self::start_with_variables(plane, berth, kubeconfig, more_flags, &[])
    }

    pub fn start_with_variables(
        plane: &ControlPlane,
        berth: &Path,
        kubeconfig: &Path,
        more_flags: &[String],
        variables: &[(&str, &str)],
    ) -> Result<Self> {
        let (webhook_port, extender_port, probe_port) = (free_port()?, free_port()?, free_port()?);
        let config = crate::files::read_text(kubeconfig)?.replace(plane.admin_token(), &plane.berth_token(more_flags));
        let kubeconfig = plane.unused_file("berth", "kubeconfig");
        std::fs::write(&kubeconfig, config)?;
        let mut arguments = vec![
            "serve".to_owned(),
            format!("--kubeconfig={}", kubeconfig.display()),
            format!("--cert-dir={}", plane.cert_dir().display()),
            format!("--webhook-addr=127.0.0.1:{webhook_port}"),
            format!("--extender-addr=127.0.0.1:{extender_port}"),
            format!("--probe-addr=127.0.0.1:{probe_port}"),
        ];
        arguments.extend_from_slice(more_flags);
        let process = Process::start(berth, arguments, variables, plane.unused_file("berth", "log"))?;
        Ok(Self { process, webhook_port, extender_port, probe_port })
    }

    pub fn webhook_url(&self) -> String {
        format!("https://127.0.0.1:{}", self.webhook_port)
    }

    pub fn extender_url(&self) -> String {
        format!("https://127.0.0.1:{}", self.extender_port)
    }

    pub async fn ready(&self) -> Result<()> {
        wait_for("Berth to be ready", || async {
            self.process.ensure_running()?;
            Ok(self.probe("/readyz").await.ok().filter(|(status, _)| *status == 200).map(drop))
        })
        .await
    }

    /// The status and text of a page on the probe listener.
    pub async fn probe(&self, route: &str) -> Result<(u16, String)> {
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        let request = client.get(format!("http://127.0.0.1:{}{route}", self.probe_port).parse()?);
        let (head, body) = tokio::time::timeout(std::time::Duration::from_secs(10), request).await??.into_parts();
        Ok((head.status.as_u16(), String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned()))
    }
}
