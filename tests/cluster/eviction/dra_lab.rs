//! A control plane with device taints turned on, and the objects that a DRA driver and the scheduler would write.

use std::path::Path;
use std::sync::Arc;

use berth::sandbox::{Binaries, DEFAULT_VERSION};
use tokio::sync::{Mutex, MutexGuard, OnceCell};

use super::*;

pub const V1: &str = "resource.k8s.io/v1";
pub const V1ALPHA3: &str = "resource.k8s.io/v1alpha3";
pub const DRIVER: &str = "gpu.example.com";
const GATES: &str = "--feature-gates=DRADeviceTaints=true,DRAExtendedResource=true";

/// No evictor, scheduler or kubelet runs until a test starts one.
pub async fn start_plane(runtime_config: &str) -> Arc<Sandbox> {
    // Whichever release the other tests run on, these need one that has device taints.
    let dir = std::env::var_os(berth::sandbox::BIN_DIR_VARIABLE);
    let binaries = Binaries::find(dir.as_deref().map(Path::new), DEFAULT_VERSION).await.unwrap();
    let sandbox = Lab::start(|options| {
        options.binaries = binaries;
        options.api_server_flags = strings(&[GATES, &format!("--runtime-config={runtime_config}")]);
        (options.scheduler, options.kubelets) = (false, false);
    })
    .await;
    sandbox.berth().process.kill();
    sandbox
}

/// An evictor sees the whole cluster, so the tests that share this one take turns.
pub async fn dra_lab() -> (Lab, MutexGuard<'static, ()>) {
    static PLANE: OnceCell<Arc<Sandbox>> = OnceCell::const_new();
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    let lab = Lab::on(PLANE.get_or_init(|| start_plane("resource.k8s.io/v1alpha3=true")).await.clone()).await;
    clear(&lab).await;
    (lab, turn)
}

/// Removes what earlier tests left that could be evicted.
pub async fn clear(lab: &Lab) {
    for (version, kind) in [(V1ALPHA3, "DeviceTaintRule"), (V1, "ResourceSlice")] {
        for object in lab.api.list(version, kind, "", "").await.unwrap() {
            lab.api.delete(&object).await.unwrap();
        }
    }
    for pod in lab.api.list("v1", "Pod", "", "").await.unwrap() {
        lab.api.delete_with(&pod, json!({"gracePeriodSeconds": 0})).await.unwrap();
    }
}

/// Starts Berth with `--evict-dra`, free to take the Lease at once.
pub async fn start_as(lab: &Lab, kubeconfig: &Path, flags: &[&str]) -> Replica {
    for lease in lab.api.list("coordination.k8s.io/v1", "Lease", "berth-system", "").await.unwrap() {
        lab.api.delete(&lease).await.unwrap();
    }
    let flags = strings(&[&["--evict-dra"], flags].concat());
    Replica::start(lab.sandbox.plane(), BERTH.as_ref(), kubeconfig, &flags).unwrap()
}

pub async fn evictor(lab: &Lab, flags: &[&str]) -> Replica {
    let replica = start_as(lab, &lab.sandbox.kubeconfig(), flags).await;
    replica.ready().await.unwrap();
    replica
}

/// Runs a part of Kubernetes with device taints turned on.
pub fn start_component(lab: &Lab, program: &str, flags: &[&str]) -> Process {
    let kubeconfig = format!("--kubeconfig={}", lab.sandbox.kubeconfig().display());
    let flags = [&[kubeconfig.as_str(), "--secure-port=0", GATES], flags].concat();
    let log = lab.sandbox.plane().unused_file(program, "log");
    Process::start(&lab.sandbox.options().binaries.path(program), flags, &[], log).unwrap()
}

pub fn taint(effect: &str) -> Value {
    json!({"key": "example.com/broken", "value": "yes", "effect": effect})
}

pub fn taint_since(added: Timestamp) -> Value {
    merged(taint("NoExecute"), json!({"timeAdded": added}))
}

pub fn tolerate(seconds: Option<i64>) -> Value {
    json!({"key": "example.com/broken", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds})
}

/// A slice of `pool` with one device.
pub fn slice(pool: &str, generation: i64, device: &str, taints: &[Value]) -> Value {
    json!({
        "apiVersion": V1,
        "kind": "ResourceSlice",
        "metadata": {"name": format!("{pool}-{generation}-{device}")},
        "spec": {
            "driver": DRIVER,
            "allNodes": true,
            "pool": {"name": pool, "generation": generation, "resourceSliceCount": 1},
            "devices": [{"name": device, "taints": taints}],
        },
    })
}

pub fn rule(name: &str, selector: Value, taint: Value) -> Value {
    let spec = json!({"deviceSelector": selector, "taint": taint});
    json!({"apiVersion": V1ALPHA3, "kind": "DeviceTaintRule", "metadata": {"name": name}, "spec": spec})
}

pub fn cel(expression: &str) -> Value {
    json!({"cel": {"expression": expression}})
}

pub fn class(name: &str, selectors: Value) -> Value {
    json!({"apiVersion": V1, "kind": "DeviceClass", "metadata": {"name": name}, "spec": {"selectors": selectors}})
}

/// A claim for one device.
pub fn claim(lab: &Lab, name: &str, tolerations: &[Value]) -> Value {
    let request = json!({"name": "main", "exactly": {"deviceClassName": "gpu", "tolerations": tolerations}});
    let metadata = json!({"namespace": lab.id, "name": name});
    json!({"apiVersion": V1, "kind": "ResourceClaim", "metadata": metadata, "spec": {"devices": {"requests": [request]}}})
}

/// A bound pod that names these claims.
pub fn pod(lab: &Lab, name: &str, claims: &[&str]) -> Value {
    let claims: Vec<Value> = claims.iter().map(|name| json!({"name": name, "resourceClaimName": name})).collect();
    lab.plain_pod(name, json!({"spec": {"nodeName": "node", "resourceClaims": claims}}))
}

/// The status of a claim that has device `d0` of `pool`.
pub fn allocation(pool: &str, tolerations: &[Value], pods: &[&Value]) -> Value {
    let result = json!({"request": "main", "driver": DRIVER, "pool": pool, "device": "d0", "tolerations": tolerations});
    let user = |pod: &&Value| json!({"resource": "pods", "name": name(pod), "uid": pod["metadata"]["uid"]});
    json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": pods.iter().map(user).collect::<Vec<_>>()})
}

/// A pod that holds device `d0` of `pool` through a claim of its own name.
pub async fn holder(lab: &Lab, name: &str, pool: &str, tolerations: &[Value]) -> Value {
    let pod = lab.create(pod(lab, name, &[name])).await;
    let claim = lab.create(claim(lab, name, tolerations)).await;
    lab.api.patch_status(&claim, allocation(pool, tolerations, &[&pod])).await.unwrap();
    pod
}

pub async fn taint_pool(lab: &Lab, pool: &str, taint: Value) -> Value {
    lab.create(rule(pool, json!({"pool": pool}), taint)).await
}

/// Sees a pod evicted `seconds` from now, which gives the evictor time for whatever was due before.
pub async fn see_a_witness_go(lab: &Lab, name: &str, seconds: i64) -> Value {
    let pool = lab.unique(name);
    let witness = holder(lab, name, &pool, &[tolerate(Some(seconds))]).await;
    lab.create(slice(&pool, 1, "d0", &[taint("NoExecute")])).await;
    until_evicted(lab, &witness).await
}
