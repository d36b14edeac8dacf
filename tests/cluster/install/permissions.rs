//! Every other test's Berth runs with the shipped roles. This shows that it has no more than those.

use super::*;

#[tokio::test]
async fn the_sandboxs_berth_has_an_optional_parts_role_only_with_its_flag() {
    let lab = Lab::shared().await;
    let plane = lab.sandbox.plane();
    let may = async |kubeconfig: &Path, request: &[&str]| {
        let kubeconfig = format!("--kubeconfig={}", kubeconfig.display());
        lab.kubectl(&[&["auth", "can-i", &kubeconfig], request].concat()).await.is_ok()
    };
    let in_use = plane.dir().join("berth.kubeconfig");
    assert!(may(&in_use, &["create", "holds.berth.dev"]).await);
    for request in [["update", "pods"], ["get", "secrets"], ["patch", "persistentvolumes"]] {
        assert!(!may(&in_use, &request).await, "{request:?}");
    }
    let token = plane.berth_token(&strings(&["--volume-providers=aws"]));
    assert!(
        may(&plane.write_kubeconfig(&lab.id, plane.api_port, &token).unwrap(), &["patch", "persistentvolumes"]).await
    );
}
