//! Pods that want a DRA device and a seat, beside pods that want only a device.

use std::collections::BTreeSet;

use berth::sandbox::{BIN_DIR_VARIABLE, Binaries, DEFAULT_VERSION};
use futures::future::join_all;

use super::Site;
use crate::support::*;

const DRA: &str = "resource.k8s.io/v1";
const DEVICES: usize = 30;

#[tokio::test]
async fn a_burst_stays_with_one_scheduler_and_gets_devices_and_seats() {
    // Whichever release the other tests run on, this needs one that has DRA.
    let dir = std::env::var_os(BIN_DIR_VARIABLE);
    let binaries = Binaries::find(dir.as_deref().map(std::path::Path::new), DEFAULT_VERSION).await.unwrap();
    let site = Site::start(|options| (options.binaries, options.kubelets) = (binaries, false)).await;
    let lab = site.lab().await;
    let gpus: Vec<Value> = (0..DEVICES).map(|index| json!({"name": format!("gpu-{index}")})).collect();
    let pool = json!({"name": "all", "generation": 1, "resourceSliceCount": 1});
    let slice = json!({"driver": "gpu.example.com", "allNodes": true, "pool": pool, "devices": gpus});
    lab.create(json!({"apiVersion": DRA, "kind": "DeviceClass", "metadata": {"name": "gpu"}, "spec": {}})).await;
    lab.create(json!({"apiVersion": DRA, "kind": "ResourceSlice", "metadata": {"name": "all"}, "spec": slice})).await;
    // It is AtBind, which would send its pods to the second scheduler.
    let seats = lab.pool("seats", json!({"capacity": DEVICES / 2})).await;
    let with_gpu = |pod: &str| json!({"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimName": pod}]}});

    let names: Vec<String> = (0..DEVICES).map(|index| format!("p{index}")).collect();
    let spec = json!({"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]}});
    let claim = |pod| json!({"apiVersion": DRA, "kind": "ResourceClaim", "metadata": {"namespace": lab.id, "name": pod}, "spec": spec});
    let claims = join_all(names.iter().map(|pod| lab.create(claim(pod)))).await;
    let pods =
        names.iter().enumerate().map(|(index, pod)| lab.pod_asking(pod, &[(&seats, 1)][..index % 2], with_gpu(pod)));
    let mut taken = BTreeSet::new();
    for (pod, claim) in join_all(pods.map(|pod| lab.create(pod))).await.iter().zip(&claims) {
        let pod = lab.until_bound(pod).await;
        assert_eq!(pod["spec"]["schedulerName"], "default-scheduler");
        // That no two claims share a device is the scheduler's part, and in a burst 1.34.3 fails at it without Berth.
        assert_contains(&lab.reread(claim).await["status"]["allocation"]["devices"]["results"][0]["device"], "gpu-");
        taken.extend(devices(&pod, &seats).parse::<usize>());
    }
    assert_eq!(taken.len(), DEVICES / 2);

    let slots = lab.pool("slots", json!({"capacity": 1, "scope": "Node"})).await;
    let refusal = lab.api.create(&lab.pod_asking("risky", &[(&slots, 1)], with_gpu("p0"))).await.unwrap_err();
    assert_contains(refusal, "one DRA device to two pods");

    let (risky, flags) = (lab.pod_asking("risky", &[(&seats, 1)], with_gpu("p0")), strings(&["--refuse-dra-pods"]));
    let strict = Replica::start(lab.sandbox.plane(), BERTH.as_ref(), &lab.sandbox.kubeconfig(), &flags).unwrap();
    strict.ready().await.unwrap();
    let resource = json!({"group": "", "version": "v1", "resource": "pods"});
    let request =
        json!({"uid": "1", "operation": "CREATE", "resource": resource, "namespace": lab.id, "object": risky});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    let reply = lab.webhook(&strict).post("/mutate/pods", &review).await["response"].take();
    assert_contains(text(&reply["status"]["message"]), "with assign: BeforeScheduling in pool");
}
