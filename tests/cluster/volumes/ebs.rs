//! The AWS provider, against moto with its signature and policy checks turned on.

use super::*;

const MOTO: &str = "5.2.7";

async fn python() -> PathBuf {
    let packages = [&format!("moto[ec2]=={MOTO}"), "flask", "flask-cors"];
    berth::sandbox::pip_install(&format!("moto-{MOTO}"), &packages).await.unwrap().join("python")
}

/// Runs `fixtures.py`, and returns what it prints.
pub async fn run_script(arguments: &[&str]) -> Value {
    let mut command = tokio::process::Command::new(python().await);
    command
        .env_clear()
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .args(["-c", include_str!("fixtures.py")])
        .args(arguments);
    serde_json::from_str(&outcome(command.output().await).unwrap()).unwrap()
}

#[tokio::test]
async fn ebs_volumes_are_found_with_each_kind_of_credential() {
    let python = python().await;
    let site = Site::new().await;
    let plane = site.lab.sandbox.plane();
    let port = free_port().unwrap();
    let arguments = ["-m", "moto.server", "--host=127.0.0.1", &format!("--port={port}")];
    let variables = [("MOTO_EC2_LOAD_DEFAULT_AMIS", "false"), ("AWS_EC2_METADATA_DISABLED", "true")];
    let moto = Process::start(&python, arguments, &variables, plane.unused_file("moto", "log")).unwrap();
    until("moto to listen", || async {
        moto.ensure_running().unwrap();
        tokio::net::TcpStream::connect(("127.0.0.1", port)).await.ok()
    })
    .await;
    let url = format!("http://127.0.0.1:{port}");
    let account = run_script(&["aws-account", &url]).await;
    let id = text(&account["volume"]);
    let expected = placed("eu-west-1", &["eu-west-1b"]);
    let start = async |variables: &[(&str, &str)]| {
        site.admit_with("aws", &[&[("AWS_ENDPOINT_URL", &*url)], variables].concat()).await
    };
    let region = ("AWS_REGION", "eu-west-1");

    let token_file = plane.unused_file("token", "jwt");
    std::fs::write(&token_file, "projected").unwrap();
    let token_file = token_file.to_str().unwrap();
    let role = ("AWS_ROLE_ARN", text(&account["role"]));
    let _replica = start(&[region, role, ("AWS_WEB_IDENTITY_TOKEN_FILE", token_file)]).await;
    assert_eq!(site.placement_of(csi(EBS, id)).await, expected);

    // Only now: with its checks on, moto refuses the unsigned call that trades a web identity for a role.
    run_script(&["check-signatures", &url]).await;
    let key = ("AWS_ACCESS_KEY_ID", text(&account["key"]["AccessKeyId"]));
    let _replica = start(&[region, key, ("AWS_SECRET_ACCESS_KEY", "wrong")]).await;
    assert_contains(site.refusal_of(csi(EBS, id)).await, "EC2 answered 401 Unauthorized: AuthFailure");
    let named = json!({"awsElasticBlockStore": {"volumeID": format!("aws://eu-west-1b/{id}")}});
    assert_eq!(site.placement_of(named).await, expected);

    let _replica = start(&[region, key, ("AWS_SECRET_ACCESS_KEY", text(&account["key"]["SecretAccessKey"]))]).await;
    assert_eq!(
        site.placement_of(json!({"awsElasticBlockStore": {"volumeID": format!("aws:///{id}")}})).await,
        expected
    );
    assert_contains(site.refusal_of(csi(EBS, "vol-0123abcd")).await, "EC2 has no volume vol-0123abcd in eu-west-1");

    site.cloud.state().aws_credentials = account["session"].clone();
    site.cloud.state().federated_token = "projected".into();
    let agent = format!("{}/v1/credentials", site.cloud.url);
    let pod_identity = [
        region,
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &agent),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token_file),
    ];
    let _replica = start(&pod_identity).await;
    assert_eq!(site.placement_of(csi(EBS, id)).await, expected);

    let replica = start(&[("RUST_LOG", "trace")]).await;
    let volume = site.lab.create(site.volume("data", csi(EBS, id))).await;
    assert_eq!(placement(&volume), expected);
    assert_eq!(site.cloud.state().grants, ["pod identity", "instance"]);
    for secret in ["SecretAccessKey", "Token"] {
        assert!(!replica.process.log().contains(text(&account["session"][secret])), "the {secret} was logged");
    }
    site.assert_pod_follows(&volume, "eu-west-1", "eu-west-1b", "eu-west-1a").await;
}
