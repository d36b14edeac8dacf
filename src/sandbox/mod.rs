//! A real control plane on loopback, with Berth and pretend nodes. `berth sandbox`, `berth demo`
//! and the tests all use it.

mod binaries;
pub(crate) mod busy;
mod control_plane;
pub(crate) mod demo;
mod download;
pub(crate) mod kubelet;
mod objects;
mod permissions;
mod pod_status;
mod process;
pub mod rancher;
mod replica;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub use self::binaries::{BIN_DIR_VARIABLE, Binaries, CacheSlot, DEFAULT_VERSION, VERSION_VARIABLE, conda_install};
pub use self::control_plane::ControlPlane;
pub use self::kubelet::{MANUAL, RUN_SECONDS, STOP_SECONDS, pretend_node};
pub use self::objects::Objects;
pub use self::process::{Process, free_port};
pub use self::replica::Replica;
use crate::api::keys::DEFAULT_SCHEDULER;
use crate::install::manifests::scheduler::SchedulerConfig;
use crate::install::manifests::{self, WebhookTarget};
use crate::model::verdict::Ignored;

pub const NAMESPACE: &str = "berth-system";

#[derive(Clone)]
pub struct Options {
    pub binaries: Binaries,
    /// The `berth` program.
    pub berth: PathBuf,
    /// Pretend nodes, named `node-1` and so on.
    pub nodes: usize,
    pub serve_flags: Vec<String>,
    pub api_server_flags: Vec<String>,
    pub etcd_members: usize,
    /// `None` runs no kube-controller-manager.
    pub controller_manager_flags: Option<Vec<String>>,
    /// Whether to run kube-scheduler.
    pub scheduler: bool,
    /// Whether pods on the pretend nodes go Running and end.
    pub kubelets: bool,
    /// Whether to run a pretend Rancher, and point Berth at it.
    pub rancher: bool,
    /// Whether only Berth may write Holds, as in an installation. Tests leave it off, to break the count on purpose.
    pub guard_holds: bool,
}

impl Options {
    pub fn new(binaries: Binaries, berth: PathBuf) -> Self {
        Self {
            binaries,
            berth,
            nodes: 3,
            serve_flags: Vec::new(),
            api_server_flags: Vec::new(),
            etcd_members: 1,
            controller_manager_flags: Some(Vec::new()),
            scheduler: true,
            kubelets: true,
            rancher: false,
            guard_holds: false,
        }
    }
}

/// Everything stops, and its files are removed, when this is dropped or the process dies.
pub struct Sandbox {
    options: Options,
    berth: Replica,
    components: Vec<Process>,
    _kubelets: Option<AbortOnDropHandle<()>>,
    _rancher: Option<rancher::Rancher>,
    plane: ControlPlane,
}

impl Sandbox {
    pub async fn start(options: Options) -> Result<Self> {
        let plane =
            ControlPlane::start_with_members(&options.binaries, &options.api_server_flags, options.etcd_members)
                .await?;
        let objects = plane.objects().await?;
        objects.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})).await?;
        permissions::install(&objects).await?;
        objects.install_definitions(&crate::api::definitions()).await?;
        if options.guard_holds {
            permissions::guard_holds(&objects).await?;
        }
        futures::stream::iter(1..=options.nodes)
            .map(|number| pretend_node(&format!("node-{number}")))
            .map(|node| {
                let objects = objects.clone();
                async move { objects.create(&node).await.map(drop) }
            })
            .buffer_unordered(16)
            .try_collect::<()>()
            .await?;

        let rancher = if options.rancher { Some(rancher::Rancher::start(&plane).await?) } else { None };
        let mut flags = options.serve_flags.clone();
        flags.extend(rancher.iter().map(|rancher| format!("--rancher-config={}", rancher.config.display())));
        let berth = Replica::start(&plane, &options.berth, &plane.kubeconfig(), &flags)?;
        let kubelets = options.kubelets.then(|| AbortOnDropHandle::new(tokio::spawn(kubelet::run(objects.client()))));
        let mut sandbox =
            Self { options, berth, components: Vec::new(), _kubelets: kubelets, _rancher: rancher, plane };
        if sandbox.options.scheduler {
            sandbox.components.push(sandbox.plane.start_scheduler(&sandbox.scheduler_config(&sandbox.berth))?);
        }
        if let Some(flags) = &sandbox.options.controller_manager_flags {
            sandbox.components.push(sandbox.plane.start_controller_manager(flags)?);
        }
        sandbox.register_webhooks(&sandbox.berth).await?;
        permissions::until_policies_apply(&objects).await?;
        sandbox.berth.ready().await?;
        sandbox.admission_ready(&objects).await?;
        Ok(sandbox)
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn plane(&self) -> &ControlPlane {
        &self.plane
    }

    pub fn berth(&self) -> &Replica {
        &self.berth
    }

    /// Holds each program's log.
    pub fn dir(&self) -> &Path {
        self.plane.dir()
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.plane.kubeconfig()
    }

    /// What `berth manifests scheduler` prints, with a profile added for pods that ask for nothing.
    pub fn scheduler_config(&self, berth: &Replica) -> Value {
        let mut config = SchedulerConfig {
            url: &berth.extender_url(),
            cert_dir: &self.plane.cert_dir(),
            scheduler_name: "berth",
            namespace: NAMESPACE,
            kubeconfig: Some(&self.kubeconfig()),
            ignored: &Ignored::default(),
        }
        .to_json();
        config["leaderElection"] = json!({"leaderElect": false});
        config["profiles"] = json!([config["profiles"][0], {"schedulerName": DEFAULT_SCHEDULER}]);
        config
    }

    /// Points the API server's webhooks at this replica.
    pub async fn register_webhooks(&self, berth: &Replica) -> Result<()> {
        let objects = self.plane.objects().await?;
        let target = WebhookTarget::at_url(&berth.webhook_url(), &self.plane.cert_dir())?;
        let volumes = manifests::volume_admission::LocatableDrivers::for_serve_flags(&self.options.serve_flags)?;
        for object in manifests::webhooks(&target, &volumes) {
            objects.apply(&object).await?;
        }
        Ok(())
    }

    /// Waits until some program exits, and says which and why.
    pub async fn first_failure(&self) -> anyhow::Error {
        loop {
            let mut all = self.plane.processes().chain(&self.components).chain([&self.berth.process]);
            if let Err(error) = all.try_for_each(Process::ensure_running) {
                return error;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// The API server takes a moment to notice a new webhook.
    async fn admission_ready(&self, objects: &Objects) -> Result<()> {
        let container =
            json!({"name": "main", "image": "none", "resources": {"limits": {"berth.dev/no-such-pool": 1}}});
        let metadata = json!({"namespace": NAMESPACE, "name": "probe"});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}});
        wait_for("the API server to call the webhook", || async {
            Ok(objects.dry_run(&pod).await.err().filter(|error| error.to_string().contains("does not exist")).map(drop))
        })
        .await
    }
}

/// Polls until `check` returns a value. An error ends the wait, and so do 90 s of `None`.
pub async fn wait_for<T, F>(what: &str, check: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<Option<T>>>,
{
    const PATIENCE: Duration = Duration::from_secs(90);
    let started = tokio::time::Instant::now();
    loop {
        if let Some(value) = check().await? {
            return Ok(value);
        }
        if started.elapsed() > PATIENCE {
            bail!("gave up after {} s of waiting for {what}", PATIENCE.as_secs());
        }
        tokio::time::sleep((started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
    }
}

/// Whether Berth can read one of its own resources, as the API server sent it.
pub fn decodes(kind: &str, json: &[u8]) -> Result<()> {
    use crate::api::{Claim, Hold, Pool, PoolTaint};
    match kind {
        "Pool" => drop(serde_json::from_slice::<Pool>(json)?),
        "Claim" => drop(serde_json::from_slice::<Claim>(json)?),
        "Hold" => drop(serde_json::from_slice::<Hold>(json)?),
        "PoolTaint" => drop(serde_json::from_slice::<PoolTaint>(json)?),
        "Reading" => drop(serde_json::from_slice::<crate::api::reading::Reading>(json)?),
        "Team" => drop(serde_json::from_slice::<crate::api::Team>(json)?),
        "PoolSummary" => drop(serde_json::from_slice::<crate::api::PoolSummary>(json)?),
        "HistoryPage" => drop(serde_json::from_slice::<crate::api::HistoryPage>(json)?),
        other => bail!("{other} is not one of Berth's kinds"),
    }
    Ok(())
}

/// TLS settings that trust only the authority in `cert_dir`, and present its client certificate if asked to.
pub fn client_tls(cert_dir: &Path, with_certificate: bool) -> Result<Arc<rustls::ClientConfig>> {
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, PrivateKeyDer};

    use crate::install::certs::{CA_CERT, CLIENT_CERT, CLIENT_KEY};
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(cert_dir.join(CA_CERT))?.flatten());
    let config = rustls::ClientConfig::builder_with_provider(crate::proxy::crypto())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(Arc::new(if with_certificate {
        let chain = vec![CertificateDer::from_pem_file(cert_dir.join(CLIENT_CERT))?];
        config.with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(cert_dir.join(CLIENT_KEY))?)?
    } else {
        config.with_no_client_auth()
    }))
}
