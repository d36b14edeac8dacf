//! Stands in for the kubelet and the container engine: runs a pod's own commands, volumes and
//! ServiceAccount. Only paths, ports and the way to the API server are changed.

use std::collections::BTreeMap;

use super::*;

/// The chart's default ports.
const PORTS: [u16; 6] = [8443, 8444, 8080, 8081, 8086, 10259];

pub struct Pod {
    /// The first container.
    pub berth: Replica,
    pub scheduler: Option<Replica>,
    pub cert_dir: PathBuf,
}

impl Pod {
    pub async fn start(cluster: &Cluster, namespace: &str, spec: &Value) -> Self {
        let host = Host::prepare(cluster, namespace, spec).await;
        for container in items(&spec["initContainers"]) {
            let process = host.run(container);
            let status = until("an init container", || async { process.exit_status() }).await;
            assert!(status.success(), "{}", process.log());
        }
        let mut containers = items(&spec["containers"]).iter().map(|container| {
            let probe = &container["readinessProbe"]["httpGet"]["port"];
            let probe = items(&container["ports"]).iter().find(|port| port["name"] == *probe);
            Replica {
                process: host.run(container),
                webhook_port: host.ports[&8443],
                extender_port: host.ports[&8444],
                probe_port: probe.map_or(0, |port| host.ports[&(port["containerPort"].as_u64().unwrap() as u16)]),
            }
        });
        Self {
            berth: containers.next().unwrap(),
            scheduler: containers.next(),
            cert_dir: host.root.join("certificates"),
        }
    }

    /// A pod of the Deployment that the cluster has.
    pub async fn of_deployment(cluster: &Cluster, namespace: &str) -> Self {
        let deployment = cluster.get("apps/v1", "Deployment", namespace, "berth").await;
        Self::start(cluster, namespace, &deployment["spec"]["template"]["spec"]).await
    }

    fn containers(&self) -> impl Iterator<Item = &Replica> {
        [&self.berth].into_iter().chain(&self.scheduler)
    }

    pub async fn ready(&self) {
        for container in self.containers() {
            container.ready().await.unwrap();
        }
    }

    pub fn scheduler_log(&self) -> String {
        self.scheduler.as_ref().unwrap().process.log()
    }

    pub fn terminate(&self) {
        self.containers().for_each(|container| container.process.terminate());
    }

    pub async fn until_ended_well(&self) {
        for Replica { process, .. } in self.containers() {
            let status = until("a container to end", || async { process.exit_status() }).await;
            assert!(status.success(), "{}", process.log_tail(15));
        }
    }

    /// Fails if the API server denied either container anything.
    pub fn assert_permitted(&self) {
        for log in self.containers().map(|container| container.process.log()) {
            assert_eq!(log.lines().find(|line| line.contains("forbidden: User")), None);
        }
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.containers().for_each(|container| eprintln!("A log ends:\n{}", container.process.log_tail(12)));
        }
    }
}

struct Host<'a> {
    cluster: &'a Cluster,
    root: PathBuf,
    kubeconfig: String,
    ports: BTreeMap<u16, u16>,
    /// Volumes' names by mount path.
    mounts: BTreeMap<&'a str, &'a str>,
}

impl<'a> Host<'a> {
    async fn prepare(cluster: &'a Cluster, namespace: &str, spec: &'a Value) -> Self {
        let Cluster { api, plane, .. } = cluster;
        let root = tempfile::tempdir_in(plane.dir()).unwrap().keep();
        let account = cluster.get("v1", "ServiceAccount", namespace, text(&spec["serviceAccountName"])).await;
        let token = api.post(&account, "token", &json!({"spec": {}})).await.unwrap();
        let file = root.join("kubeconfig").display().to_string();
        plane.write_kubeconfig(&file, plane.api_port, text(&token["status"]["token"])).unwrap();
        let mounts = items(&spec["containers"]).iter().flat_map(|container| items(&container["volumeMounts"]));
        let host = Self {
            cluster,
            root,
            kubeconfig: file,
            ports: PORTS.map(|port| (port, free_port().unwrap())).into(),
            mounts: mounts.map(|mount| (text(&mount["mountPath"]), text(&mount["name"]))).collect(),
        };
        for volume in items(&spec["volumes"]) {
            let dir = host.root.join(text(&volume["name"]));
            std::fs::create_dir(&dir).unwrap();
            for (file, content) in host.files_of(namespace, volume).await {
                std::fs::write(dir.join(file), content).unwrap();
            }
        }
        host
    }

    async fn files_of(&self, namespace: &str, volume: &Value) -> Vec<(String, String)> {
        let mut files = Vec::new();
        if let Some(name) = volume["configMap"]["name"].as_str() {
            let map = self.cluster.get("v1", "ConfigMap", namespace, name).await;
            for (file, content) in map["data"].as_object().unwrap() {
                let in_cluster = format!("clientConnection:\n  kubeconfig: {}\n", self.kubeconfig);
                files.push((file.clone(), self.localized(text(content)).replace("clientConnection:\n", &in_cluster)));
            }
        }
        for source in items(&volume["projected"]["sources"]).iter().map(|source| &source["secret"]) {
            let secret = self.cluster.get("v1", "Secret", namespace, text(&source["name"])).await;
            for (key, content) in secret["data"].as_object().unwrap() {
                match items(&source["items"]) {
                    [] => files.push((key.clone(), decoded(content))),
                    chosen => files.extend(
                        chosen
                            .iter()
                            .filter(|item| item["key"] == *key)
                            .map(|item| (text(&item["path"]).into(), decoded(content))),
                    ),
                }
            }
        }
        files
    }

    fn localized(&self, text: &str) -> String {
        let mut text = text.replace("0.0.0.0:", "127.0.0.1:");
        for (port, local) in &self.ports {
            text = text
                .replace(&format!(":{port}"), &format!(":{local}"))
                .replace(&format!("={port}"), &format!("={local}"));
        }
        // The other mounts are moved to below /tmp, so that one stays.
        self.mounts
            .iter()
            .filter(|(path, _)| **path != "/tmp")
            .fold(text, |text, (path, volume)| text.replace(path, self.root.join(volume).to_str().unwrap()))
    }

    fn run(&self, container: &Value) -> Process {
        let words = items(&container["command"]).iter().chain(items(&container["args"]));
        let mut words: Vec<String> = words.map(|word| self.localized(text(word))).collect();
        let program = Some(words.remove(0)).filter(|program| program != "/berth").unwrap_or(BERTH.into());
        if container["name"] == "kube-scheduler" {
            words.push("--bind-address=127.0.0.1".into());
            words.extend(
                ["authentication", "authorization"].map(|what| format!("--{what}-kubeconfig={}", self.kubeconfig)),
            );
        }
        let programs = self.cluster.binaries.path("");
        // As in an image with no root certificates.
        let roots = ("SSL_CERT_FILE", "/dev/null");
        let variables = [("KUBECONFIG", self.kubeconfig.as_str()), ("PATH", programs.to_str().unwrap()), roots];
        let log = self.root.join(text(&container["name"])).with_extension("log");
        Process::start(program.as_ref(), words, &variables, log).unwrap()
    }
}
