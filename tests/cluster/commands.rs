//! The commands as a user runs them: demo, sandbox, serve, certs and manifests.

use std::path::Path;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::support::*;

/// `berth`, with its temporary files under `scratch`.
async fn command(subcommand: &str, scratch: &Path) -> Command {
    let binaries = berth::sandbox::Binaries::from_environment().await.unwrap();
    let mut command = Command::new(BERTH);
    command.arg(subcommand).arg("--bin-dir").arg(binaries.path("")).env("TMPDIR", scratch).kill_on_drop(true);
    command
}

async fn until_cleaned_up(scratch: &Path) {
    let marker = scratch.to_str().unwrap();
    until("every file and process to go", || async {
        let mut commands = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| std::fs::read(entry.ok()?.path().join("cmdline")).ok());
        let running = commands.any(|line| String::from_utf8_lossy(&line).contains(marker));
        (!running && std::fs::read_dir(scratch).unwrap().next().is_none()).then_some(())
    })
    .await;
}

#[tokio::test]
async fn the_demo_tells_its_story_and_cleans_up() {
    let scratch = tempfile::tempdir().unwrap();
    let story = outcome(command("demo", scratch.path()).await.output().await).unwrap();
    assert_contains(&story, "simulation-3 is Pending: pool matlab has no free unit");
    assert_contains(&story, "Every step happened as told");
    until_cleaned_up(scratch.path()).await;
}

#[tokio::test]
async fn the_examples_run_in_a_sandbox_that_cleans_up_even_when_killed() {
    let scratch = tempfile::tempdir().unwrap();
    let mut sandbox =
        command("sandbox", scratch.path()).await.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let line = BufReader::new(sandbox.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let kubeconfig = line.strip_prefix("export KUBECONFIG=").unwrap();
    let (program, home) =
        (berth::sandbox::Binaries::from_environment().await.unwrap().path("kubectl"), tempfile::tempdir().unwrap());
    let attempt = async |arguments: &str| {
        let mut command = Command::new(&program);
        command
            .env_clear()
            .env("HOME", home.path())
            .env("KUBECONFIG", kubeconfig)
            .current_dir(env!("CARGO_MANIFEST_DIR"));
        outcome(command.args(arguments.split(' ')).output().await)
    };
    let kubectl = async |arguments: &str| attempt(arguments).await.unwrap();
    kubectl("apply -f examples/seats.yaml -f examples/rigs.yaml -f examples/slots.yaml").await;
    kubectl("wait --timeout=90s --for=condition=Complete job/builds").await;
    kubectl("wait --timeout=90s --for=condition=Available deployment/rig-tests").await;
    kubectl("wait --timeout=90s --for=jsonpath={.status.waiting}=1 pool/matlab").await;
    kubectl("wait --timeout=90s --for=condition=Ready pod/simulation-1 pod/simulation-2").await;
    assert_contains(kubectl("get pod simulation-1").await, "1/1");
    assert_contains(attempt("delete hold matlab.0 --wait=false").await.unwrap_err(), "only Berth writes Holds");
    kubectl("get clusterrole berth-viewer berth-pool-admin berth-claims-edit berth-claims-view").await;
    kubectl("delete pod simulation-1").await;
    kubectl("wait --timeout=90s --for=condition=Ready pod/simulation-3").await;
    until("the Events", || async { kubectl("get events").await.contains("Given 0 of pool matlab").then_some(()) })
        .await;

    kubectl("apply -f examples/lab.yaml").await;
    kubectl("wait --timeout=90s --for=condition=Ready pod/hardware-test").await;
    kubectl("wait --timeout=90s --for=condition=ResetReady pool/benches").await;

    sandbox.kill().await.unwrap();
    until_cleaned_up(scratch.path()).await;
}

#[tokio::test]
async fn printed_manifests_are_accepted_as_yaml_and_json() {
    let lab = Lab::shared().await;
    let dir = tempfile::tempdir().unwrap();
    let (certs, file) = (dir.path().to_str().unwrap(), dir.path().join("printed"));
    berth(&["certs", "--dir", certs, "--host", "127.0.0.1", "berth.example.com"]).await.unwrap();
    for format in ["yaml", "json"] {
        for which in [&["crds"][..], &["webhooks", "--url", "https://127.0.0.1:1/", "--cert-dir", certs]] {
            std::fs::write(&file, berth(&[&["manifests"], which, &["-o", format]].concat()).await.unwrap()).unwrap();
            lab.kubectl(&["apply", "--dry-run=server", "-f", file.to_str().unwrap()]).await.unwrap();
        }
    }
    for (arguments, fix) in [
        (&["certs", "--dir", certs][..], "--force"),
        (&["certs", "--dir", certs, "--host", "https://x:1"], "no scheme or port"),
        (&["manifests", "webhooks", "--url", "http://x", "--cert-dir", certs], "https://HOST:PORT"),
        (&["manifests", "webhooks", "--url", "https://x", "--cert-dir", "/nowhere"], "berth certs"),
        (&["serve", "--cert-dir", certs, "--ignored-resource-groups", "a.io/b"], "the part before"),
        (&["serve", "--cert-dir", certs], "--kubeconfig"),
        (&["demo", "--bin-dir", certs], "has no etcd"),
    ] {
        assert_contains(berth(arguments).await.unwrap_err(), fix);
    }
}
