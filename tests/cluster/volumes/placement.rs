//! Berth never takes a node that can attach a disk away from its volume. kube-scheduler is the judge, over
//! random clusters whose nodes have the labels that real drivers and cloud controllers give them.

use std::collections::BTreeSet;

use fastrand::Rng;
use futures::future::join_all;

use super::*;

const CINDER: &str = "cinder.csi.openstack.org";
const VSPHERE: &str = "csi.vsphere.vmware.com";
const CINDER_ZONE: &str = "topology.cinder.csi.openstack.org/zone";
const AUTO_ZONE: &str = "topology.ebs.csi.eks.amazonaws.com/zone";
const VSPHERE_ZONE: &str = "topology.csi.vmware.com/k8s-zone";
const VSPHERE_REGION: &str = "topology.csi.vmware.com/k8s-region";
/// Stands for an Azure machine or disk that is in no zone.
const NO_ZONE: &str = "";
const RACKS: [&str; 2] = ["7", "8"];

struct Cloud {
    driver: &'static str,
    region: &'static str,
    zones: &'static [&'static str],
    /// The driver's own key, which the kubelet puts on every node where the driver runs.
    key: &'static str,
    /// The other keys of each kind of node.
    kinds: &'static [&'static [&'static str]],
}

const CONTROLLER: &[&str] = &[ZONE, REGION];
const OLD_CONTROLLER: &[&str] = &[BETA_ZONE, BETA_REGION];
const BOTH: &[&str] = &[ZONE, REGION, BETA_ZONE, BETA_REGION];
const AWS_ZONES: &[&str] = &["eu-west-1a", "eu-west-1b", "eu-west-1c"];

/// With no cloud controller, the EBS and Azure drivers add the standard zone key, though their older releases do not.
const CLOUDS: [Cloud; 6] = [
    Cloud { driver: EBS, region: "eu-west-1", zones: AWS_ZONES, key: EBS_ZONE, kinds: &[&[ZONE], &[], BOTH] },
    Cloud { driver: EBS_AUTO, region: "eu-west-1", zones: AWS_ZONES, key: AUTO_ZONE, kinds: &[CONTROLLER] },
    Cloud {
        driver: GCE_PD,
        region: "us-east1",
        zones: &["us-east1-b", "us-east1-c", "us-east1-d"],
        key: GCE_ZONE,
        kinds: &[&[], CONTROLLER, OLD_CONTROLLER],
    },
    Cloud {
        driver: AZURE_DISK,
        region: "eastus",
        zones: &["eastus-1", "eastus-2", NO_ZONE],
        key: AZURE_ZONE,
        kinds: &[&[ZONE], CONTROLLER, &[]],
    },
    Cloud { driver: CINDER, region: "one", zones: &["nova", "az-2", "az-3"], key: CINDER_ZONE, kinds: &[&[], BOTH] },
    Cloud {
        driver: VSPHERE,
        region: "dc",
        zones: &["hall-a", "hall-b", "hall-c"],
        key: VSPHERE_ZONE,
        kinds: &[&[VSPHERE_REGION], &[VSPHERE_REGION, BETA_ZONE, BETA_REGION]],
    },
];

struct Machine {
    node: Value,
    zone: &'static str,
    rack: &'static str,
    has_driver: bool,
}

struct Disk {
    /// Where it attaches.
    zones: Vec<&'static str>,
    /// From its rule.
    rack: Option<&'static str>,
    /// Its cloud refuses to say where it is.
    is_hidden: bool,
    spec: Value,
}

impl Cloud {
    fn labels(&self, keys: &[&str], zone: &str) -> Value {
        let has_controller = keys.iter().any(|key| key.ends_with("region"));
        let value = |key: &str| match zone {
            _ if key.ends_with("region") => Some(self.region),
            // Azure's controller gives the fault domain. Its driver gives its own key alone, and that empty.
            NO_ZONE if key != self.key => has_controller.then_some("0"),
            zone => Some(zone),
        };
        keys.iter().filter_map(|key| Some((*key, value(key)?))).collect()
    }

    async fn add_machine(
        &self,
        lab: &Lab,
        name: &str,
        keys: &[&str],
        zone: &'static str,
        rack: &'static str,
    ) -> Machine {
        let labels = merged(json!({RACK: rack}), self.labels(keys, zone));
        let node = lab.node(name, json!({"metadata": {"labels": labels}})).await;
        // With this, kube-scheduler reads an in-tree volume's zone under its CSI driver's key.
        let migrated = "kubernetes.io/aws-ebs,kubernetes.io/azure-disk,kubernetes.io/cinder,kubernetes.io/gce-pd";
        let annotations = json!({"storage.alpha.kubernetes.io/migrated-plugins": migrated});
        let metadata = json!({"name": node["metadata"]["name"], "annotations": annotations});
        lab.create(json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": metadata, "spec": {}}))
            .await;
        Machine { node, zone, rack, has_driver: keys.contains(&self.key) }
    }

    /// Puts a disk in the cloud, or in `rules`.
    fn add_disk(&self, site: &Site, random: &mut Rng, rules: &mut Vec<Value>) -> Disk {
        let id = format!("vol-{:08x}", random.u32(..));
        let (first, spread) = (random.usize(..3), random.u8(..3) == 0);
        let mut zones = vec![self.zones[first]];
        let (mut rack, mut is_hidden) = (None, false);
        let (handle, in_tree) = match self.driver {
            EBS | EBS_AUTO => {
                site.cloud.add_ebs_volume(&id, zones[0], None);
                is_hidden = random.u8(..3) == 0;
                site.cloud.state().forbidden.extend(is_hidden.then(|| id.clone()));
                // The zone in a handle may be stale.
                let handle = if spread { id } else { format!("aws://{}/{id}", self.zones[random.usize(..3)]) };
                (handle.clone(), (self.driver == EBS).then(|| json!({"awsElasticBlockStore": {"volumeID": handle}})))
            }
            GCE_PD => {
                zones.extend(spread.then_some(self.zones[(first + 1) % 3]));
                (site.cloud.add_gce_disk(&id, &zones), Some(json!({"gcePersistentDisk": {"pdName": id}})))
            }
            AZURE_DISK => {
                let numbers = zones[0].strip_prefix("eastus-").filter(|_| !spread).map(|number| [number]);
                let sku = if spread { "Premium_ZRS" } else { "Premium_LRS" };
                zones = if spread { self.zones.to_vec() } else { zones };
                let disk = json!({"location": self.region, "zones": numbers, "sku": {"name": sku}});
                let handle = site.cloud.add_azure_disk(&id, disk);
                (handle.clone(), Some(json!({"azureDisk": {"kind": "Managed", "diskName": id, "diskURI": handle}})))
            }
            driver => {
                rack = random.bool().then(|| RACKS[random.usize(..2)]);
                let labels = rack.map_or(json!({}), |rack| json!({RACK: rack}));
                let place = json!({"zones": zones, "region": self.region, "labels": labels});
                rules.push(merged(json!({"driver": driver, "handle": id}), place));
                (id.clone(), (driver == CINDER).then(|| json!({"cinder": {"volumeID": id}})))
            }
        };
        let spec = csi(self.driver, &handle);
        let spec = match (random.u8(..5), in_tree) {
            (0, Some(in_tree)) => in_tree,
            // As its driver provisions it.
            (1 | 2, _) => {
                let terms: Value =
                    zones.iter().map(|zone| json!({"matchExpressions": [within(self.key, &[zone])]})).collect();
                merged(spec, json!({"nodeAffinity": affinity(terms)}))
            }
            (3, _) => pinned(spec, "kubernetes.io/os", "linux"),
            _ => spec,
        };
        Disk { zones, rack, is_hidden, spec }
    }
}

/// For each volume, the machines on which kube-scheduler places a pod that uses it.
async fn placeable(lab: &Lab, volumes: &[Value], machines: &[Machine], step: &str) -> Vec<BTreeSet<usize>> {
    // Watches keep their order, so once this pod is bound the scheduler knows all that came before.
    let mark = merged(volume(lab, "", csi("mark.example.com", "1")), json!({"metadata": {"name": step}}));
    let mark = lab.create(mark).await;
    lab.create(bound_claim(lab, &mark)).await;
    lab.until_bound(&lab.create(pod_on(lab, name(&machines.last().unwrap().node), step)).await).await;

    let fits = async |volume: &Value, machine: &Machine| {
        let pod = lab.create(pod_on(lab, name(&machine.node), name(volume))).await;
        let is_bound = |pod: &Value| pod["spec"]["nodeName"].is_string();
        let decided = lab.until(&pod, "a decision", |pod| is_bound(pod) || is_kept_away(pod)).await;
        lab.api.delete_with(&pod, json!({"gracePeriodSeconds": 0})).await.unwrap();
        is_bound(&decided)
    };
    let mut sets = Vec::new();
    for volume in volumes {
        let answers = join_all(machines.iter().map(|machine| fits(volume, machine))).await;
        sets.push((0..machines.len()).filter(|index| answers[*index]).collect());
    }
    sets
}

async fn add_volumes(site: &Site, disks: &[Disk], prefix: &str) -> Vec<Value> {
    let mut volumes = Vec::new();
    for (index, disk) in disks.iter().enumerate() {
        let named = json!({"metadata": {"name": format!("{prefix}-{index}")}});
        let volume = site.lab.create(merged(site.volume("", disk.spec.clone()), named)).await;
        site.lab.create(bound_claim(&site.lab, &volume)).await;
        volumes.push(volume);
    }
    volumes
}

/// Returns how many volumes Berth kept from a wrong node.
async fn try_cluster(site: &Site, cloud: &Cloud, usual: &[&str], seed: u64) -> usize {
    let lab = &site.lab;
    let random = &mut Rng::with_seed(seed);
    let is_mixed = random.bool();
    let mut machines = Vec::new();
    for index in 0..5 {
        let other = cloud.kinds[random.usize(..cloud.kinds.len())];
        let keys = match random.u8(..8) {
            // The driver does not run everywhere.
            0 => other.iter().copied().filter(|key| other.len() > 1 && *key != VSPHERE_REGION).collect(),
            1..4 if is_mixed => [other, &[cloud.key]].concat(),
            _ => [usual, &[cloud.key]].concat(),
        };
        let (zone, rack) = (cloud.zones[random.usize(..3)], RACKS[random.usize(..2)]);
        machines.push(cloud.add_machine(lab, &format!("{seed}-{index}"), &keys, zone, rack).await);
    }
    let mut rules = Vec::new();
    let disks: Vec<Disk> = (0..4).map(|_| cloud.add_disk(site, random, &mut rules)).collect();
    // The webhook is sent only names that start with the test's own.
    let existing = add_volumes(site, &disks, &format!("existing-{seed}")).await;
    let before = placeable(lab, &existing, &machines, &format!("before-{seed}")).await;

    let inventory = site.write_inventory(json!(rules));
    let backfill = if random.bool() { "--volume-backfill=labels" } else { "--volume-backfill=affinity" };
    let flags = ["--volume-providers=aws,gce,azure", "--volume-lookup-failure=admit", &inventory, backfill];
    let replica = site.serve(&flags, &AWS_KEY).await;
    until("the backfill", || async {
        (metric(&replica, "berth_volume_backfills_total").await >= disks.len() as f64).then_some(())
    })
    .await;
    site.register(&replica, &[&inventory]).await;
    let admitted = add_volumes(site, &disks, &lab.unique(&format!("new-{seed}"))).await;
    site.stop(replica).await;
    let volumes = [existing, admitted].concat();
    let after = placeable(lab, &volumes, &machines, &format!("after-{seed}")).await;

    let (mut faults, mut narrowed) = (Vec::new(), 0);
    for (index, (volume, after)) in volumes.iter().zip(after).enumerate() {
        let (disk, before, is_new) = (&disks[index % disks.len()], &before[index % disks.len()], index >= disks.len());
        let is_in_zone = |at: &usize| disk.zones.contains(&machines[*at].zone);
        let is_near = |at: &usize| is_in_zone(at) && disk.rack.is_none_or(|rack| rack == machines[*at].rack);
        // Berth adds nothing to an affinity that names a zone.
        let is_left_alone = disk.spec["nodeAffinity"].to_string().contains(cloud.key);
        let attachable: BTreeSet<usize> =
            before.iter().copied().filter(|at| is_near(at) && machines[*at].has_driver).collect();
        narrowed += usize::from(after != *before);
        let fault = match () {
            () if !attachable.is_subset(&after) => "lost a node that can attach it",
            () if !is_new && after != *before && !(0..machines.len()).any(|at| is_near(&at)) => {
                "was tied to a place with no node"
            }
            () if disk.is_hidden && after != *before => "was tied though its lookup failed",
            () if disk.is_hidden || !is_new || attachable.is_empty() => continue,
            () if !after.iter().all(is_in_zone) => "can go to another zone",
            () if !is_left_alone && !after.iter().all(is_near) => "can go to another rack",
            () => continue,
        };
        let nodes: Value = machines.iter().map(|machine| machine.node["metadata"]["labels"].clone()).collect();
        let (name, stored) = (name(volume), placement(&lab.reread(volume).await));
        faults.push(format!("{name} in {:?} {fault}: {before:?}, then {after:?}, as {stored}, on {nodes}", disk.zones));
    }
    assert!(faults.is_empty(), "seed {seed}:\n{}", faults.join("\n"));
    for object in volumes.iter().chain(machines.iter().map(|machine| &machine.node)) {
        lab.api.delete(object).await.unwrap();
    }
    narrowed
}

#[tokio::test]
async fn a_pod_can_still_be_placed_on_every_node_that_can_attach_its_disk() {
    let site = Site::private(|_| {}).await;
    let first = std::env::var("BERTH_VOLUME_SEED").map_or(1, |seed| seed.parse().unwrap());
    let clusters = CLOUDS.iter().flat_map(|cloud| cloud.kinds.iter().map(move |kind| (cloud, kind)));
    let mut narrowed = 0;
    for ((cloud, usual), seed) in clusters.zip(first..) {
        narrowed += try_cluster(&site, cloud, usual, seed).await;
    }
    assert!(narrowed >= 20, "only {narrowed} volumes were kept from any node, so little was tested");
}
