//! Zone labels and node affinity for PersistentVolumes.

mod admission;
mod backfill;
mod ebs;
mod fake_cloud;
mod gce_and_azure;
mod mend;
mod placement;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::OnceCell;

use self::fake_cloud::FakeCloud;
use crate::support::*;

const ZONE: &str = "topology.kubernetes.io/zone";
const REGION: &str = "topology.kubernetes.io/region";
const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
const BETA_REGION: &str = "failure-domain.beta.kubernetes.io/region";
const EBS_ZONE: &str = "topology.ebs.csi.aws.com/zone";
const OUTPOST: &str = "topology.ebs.csi.aws.com/outpost-id";
const GCE_ZONE: &str = "topology.gke.io/zone";
const AZURE_ZONE: &str = "topology.disk.csi.azure.com/zone";
const RACK: &str = "example.com/rack";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const EBS: &str = "ebs.csi.aws.com";
const EBS_AUTO: &str = "ebs.csi.eks.amazonaws.com";
const GCE_PD: &str = "pd.csi.storage.gke.io";
const AZURE_DISK: &str = "disk.csi.azure.com";

const AWS_KEY: [(&str, &str); 3] =
    [("AWS_REGION", "eu-west-1"), ("AWS_ACCESS_KEY_ID", "key"), ("AWS_SECRET_ACCESS_KEY", "secret")];

/// A test's own Berth and pretend cloud, on a control plane where no other webhook touches volumes.
struct Site {
    lab: Lab,
    cloud: FakeCloud,
    inventory: PathBuf,
}

impl Site {
    /// On the control plane that most of these tests share. Berth goes by every node there, so each has both labels.
    async fn new() -> Self {
        static SANDBOX: OnceCell<Arc<Sandbox>> = OnceCell::const_new();
        let start = || async {
            let lab = Self::private(|options| options.controller_manager_flags = Some(Vec::new())).await.lab;
            add_standing_nodes(&lab).await;
            lab.sandbox.clone()
        };
        Self::on(Lab::on(SANDBOX.get_or_init(start).await.clone()).await).await
    }

    /// On a control plane of its own, with no nodes.
    async fn private(adjust: impl FnOnce(&mut Options)) -> Self {
        let lab = Lab::private(adjust).await;
        until("the default volume webhook to start", || async { is_reviewed(&lab).await.then_some(()) }).await;
        lab.kubectl(&["delete", "mutatingwebhookconfiguration", "berth-volumes"]).await.unwrap();
        until("the default volume webhook to stop", || async { (!is_reviewed(&lab).await).then_some(()) }).await;
        Self::on(lab).await
    }

    async fn on(lab: Lab) -> Self {
        let inventory = lab.sandbox.plane().unused_file("inventory", "yaml");
        Self { lab, cloud: FakeCloud::start().await, inventory }
    }

    /// Writes the inventory, and returns the flag that names it.
    fn write_inventory(&self, rules: impl ToString) -> String {
        std::fs::write(&self.inventory, rules.to_string()).unwrap();
        format!("--volume-inventory={}", self.inventory.display())
    }

    fn launch(&self, flags: &[&str], variables: &[(&str, &str)]) -> Replica {
        let plane = self.lab.sandbox.plane();
        // A Lease in this test's namespace, so that it leads.
        let flags = strings(&[&[&*format!("--namespace={}", self.lab.id)], flags].concat());
        let endpoints = self.cloud.variables();
        let endpoints = endpoints.iter().map(|(name, value)| (*name, value.as_str()));
        let variables: Vec<_> = endpoints.chain(variables.iter().copied()).collect();
        Replica::start_with_variables(plane, BERTH.as_ref(), &plane.kubeconfig(), &flags, &variables).unwrap()
    }

    async fn serve(&self, flags: &[&str], variables: &[(&str, &str)]) -> Replica {
        let replica = self.launch(flags, variables);
        replica.ready().await.unwrap();
        replica
    }

    /// Sends this test's volumes to `replica`, as `berth manifests webhooks` with these flags would.
    async fn register(&self, replica: &Replica, flags: &[&str]) {
        let (url, certs) = (replica.webhook_url(), self.lab.sandbox.plane().cert_dir());
        let command = ["manifests", "webhooks", "-o=json", "--url", &url, "--cert-dir", certs.to_str().unwrap()];
        let list: Value = serde_json::from_str(&berth(&[&command, flags].concat()).await.unwrap()).unwrap();
        let mut ours =
            list["items"].as_array().unwrap().iter().find(|each| name(each) == "berth-volumes").unwrap().clone();
        ours["metadata"]["name"] = self.lab.unique("volumes").into();
        for webhook in ours["webhooks"].as_array_mut().unwrap() {
            let expression = format!("object.metadata.name.startsWith('{}')", self.lab.unique(""));
            webhook["matchConditions"].as_array_mut().unwrap().push(json!({"name": "test", "expression": expression}));
        }
        self.lab.api.apply(&ours).await.unwrap();
        until("the webhook to be called", || async {
            let _ = self.lab.api.dry_run(&probe(&self.lab, "a")).await;
            (metric(replica, "berth_volume_admissions_total").await > 0.0).then_some(())
        })
        .await;
    }

    /// Stops a Berth so that the next one leads at once.
    async fn stop(&self, replica: Replica) {
        drop(replica);
        for lease in self.lab.api.list("coordination.k8s.io/v1", "Lease", &self.lab.id, "").await.unwrap() {
            self.lab.api.delete(&lease).await.unwrap();
        }
    }

    /// A Berth that asks this provider, for new volumes only.
    async fn admit_with(&self, provider: &str, variables: &[(&str, &str)]) -> Replica {
        let replica = self.serve(&["--volume-providers", provider, "--volume-backfill=off"], variables).await;
        self.register(&replica, &[]).await;
        replica
    }

    fn volume(&self, name: &str, spec: Value) -> Value {
        volume(&self.lab, name, spec)
    }

    /// What the API server would store for a volume with this spec.
    async fn placement_of(&self, spec: Value) -> Value {
        placement(&self.lab.api.dry_run(&self.volume("tried", spec)).await.unwrap())
    }

    async fn refusal_of(&self, spec: Value) -> String {
        self.lab.api.dry_run(&self.volume("tried", spec)).await.unwrap_err().to_string()
    }

    /// A dry run through kubectl: the volume as it would be stored, and the warnings that its user sees.
    async fn try_as_user(&self, volume: &Value) -> (Value, String) {
        let sandbox = &self.lab.sandbox;
        let file = sandbox.plane().unused_file("volume", "json");
        std::fs::write(&file, volume.to_string()).unwrap();
        let mut kubectl = tokio::process::Command::new(sandbox.options().binaries.path("kubectl"));
        kubectl.env_clear().env("HOME", sandbox.dir()).env("KUBECONFIG", sandbox.kubeconfig());
        kubectl.args(["create", "--dry-run=server", "--validate=false", "-o=json", "-f"]).arg(file);
        let output = kubectl.output().await.unwrap();
        let warnings = String::from_utf8(output.stderr).unwrap();
        (serde_json::from_slice(&output.stdout).expect(&warnings), warnings)
    }

    /// Shows that a pod using `volume` waits while only `elsewhere` has a node, and then lands in `zone`.
    async fn assert_pod_follows(&self, volume: &Value, region: &str, zone: &str, elsewhere: &str) {
        let lab = &self.lab;
        let node = |zone| json!({"metadata": {"labels": {ZONE: zone, REGION: region}}});
        lab.node("elsewhere", node(elsewhere)).await;
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name(volume)});
        let metadata = json!({"namespace": lab.id, "name": "data"});
        let claim = lab
            .create(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}))
            .await;
        lab.until(&claim, "the claim to be bound", |claim| claim["status"]["phase"] == "Bound").await;
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
        let pod = lab.create(lab.plain_pod("app", json!({"spec": {"volumes": volumes}}))).await;
        let waits = |pod: &Value| {
            assert_eq!(pod["spec"]["nodeName"], Value::Null);
            is_kept_away(pod)
        };
        lab.until(&pod, "the pod to be kept from the wrong zone", waits).await;
        let home = lab.node("home", node(zone)).await;
        assert_eq!(lab.until_bound(&pod).await["spec"]["nodeName"], name(&home));
    }
}

/// A volume that every Berth is sent.
fn probe(lab: &Lab, zone: &str) -> Value {
    provisioned(volume(lab, "probe", csi("probe.example.com", "1")), json!({ZONE: zone, REGION: "r"}))
}

async fn is_reviewed(lab: &Lab) -> bool {
    lab.api.dry_run(&probe(lab, "a____b")).await.is_err_and(|error| error.to_string().contains("correct the labels"))
}

/// A node in each place that the tests name, labelled as a cloud controller would. No test's pod selects them.
async fn add_standing_nodes(lab: &Lab) {
    for (region, zone, more) in [
        ("r", "a", json!({})),
        ("east", "east-1", json!({RACK: "7"})),
        ("east", "east-2", json!({RACK: "8"})),
        ("west", "west-2", json!({})),
        ("eu-west-1", "eu-west-1a", json!({OUTPOST: "op-1"})),
        ("eu-west-1", "eu-west-1b", json!({})),
        ("us-east1", "us-east1-b", json!({GCE_ZONE: "us-east1-b"})),
        ("eastus", "eastus-2", json!({})),
        ("westeurope", "westeurope-2", json!({})),
        ("northeurope", "northeurope-1", json!({AZURE_ZONE: "northeurope-1"})),
        // Outside the zones, Azure's cloud controller gives the fault domain as the zone.
        ("northeurope", "0", json!({AZURE_ZONE: ""})),
    ] {
        let labels = merged(json!({ZONE: zone, REGION: region}), more);
        lab.create(merged(berth::sandbox::pretend_node(zone), json!({"metadata": {"labels": labels}}))).await;
    }
}

/// A claim on `volume`, named after it, that needs no controller to bind it.
fn bound_claim(lab: &Lab, volume: &Value) -> Value {
    let annotations = json!({"pv.kubernetes.io/bind-completed": "yes"});
    let resources = json!({"requests": {"storage": "1Gi"}});
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"namespace": lab.id, "name": name(volume), "annotations": annotations},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": resources, "volumeName": name(volume)},
    })
}

/// A pod that uses the claim named `claim`, and can run on `node` alone.
fn pod_on(lab: &Lab, node: &str, claim: &str) -> Value {
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]);
    let spec = json!({"volumes": volumes, "nodeSelector": {"kubernetes.io/hostname": node}});
    lab.plain_pod(&format!("{claim}-on-{node}"), json!({"spec": spec}))
}

/// Whether kube-scheduler has turned the pod down for its volume's affinity, in new or old words, or for its labels.
fn is_kept_away(pod: &Value) -> bool {
    let reason = text(&Lab::condition(pod, "PodScheduled")["message"]);
    ["PersistentVolume's node affinity", "volume node affinity conflict", "no available volume zone"]
        .iter()
        .any(|words| reason.contains(words))
}

fn volume(lab: &Lab, name: &str, spec: Value) -> Value {
    let spec = merged(json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"]}), spec);
    json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": lab.unique(name)}, "spec": spec})
}

fn csi(driver: &str, handle: &str) -> Value {
    json!({"csi": {"driver": driver, "volumeHandle": handle}})
}

fn labelled(volume: Value, labels: Value) -> Value {
    merged(volume, json!({"metadata": {"labels": labels}}))
}

fn provisioned(volume: Value, labels: Value) -> Value {
    merged(labelled(volume, labels), json!({"metadata": {"annotations": {PROVISIONED_BY: "example.com"}}}))
}

fn within(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

fn affinity(terms: Value) -> Value {
    json!({"required": {"nodeSelectorTerms": terms}})
}

fn pinned(spec: Value, key: &str, zone: &str) -> Value {
    merged(spec, json!({"nodeAffinity": affinity(json!([{"matchExpressions": [within(key, &[zone])]}]))}))
}

/// All that Berth may change in a volume.
fn placement(volume: &Value) -> Value {
    json!({"labels": volume["metadata"]["labels"], "affinity": volume["spec"]["nodeAffinity"]})
}

fn placed(region: &str, zones: &[&str]) -> Value {
    let terms = json!([{"matchExpressions": [within(REGION, &[region]), within(ZONE, zones)]}]);
    json!({"labels": {REGION: region, ZONE: zones.join("__")}, "affinity": affinity(terms)})
}

fn unplaced() -> Value {
    json!({"labels": null, "affinity": null})
}
