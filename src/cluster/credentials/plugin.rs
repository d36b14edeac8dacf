//! A kubeconfig's exec plugin. No message quotes its output, which holds the secret.

use std::io::{ErrorKind, IsTerminal};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

use super::{Credential, bearer};

/// Time for a person to log in.
const LONGEST_RUN: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredential {
    api_version: Option<String>,
    status: Option<Status>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

pub async fn run(exec: &ExecConfig, stdin_is_free: bool) -> Result<Credential> {
    let program = exec.command.as_deref().context("the user's exec has no command")?;
    let obtained = async { parse(&output(program, exec, stdin_is_free).await?, exec) };
    obtained.await.with_context(|| format!("the exec plugin {program} gave none"))
}

async fn output(program: &str, exec: &ExecConfig, stdin_is_free: bool) -> Result<Vec<u8>> {
    let can_ask = stdin_is_free && std::io::stdin().is_terminal();
    let interactive = match exec.interactive_mode {
        Some(ExecInteractiveMode::Never) => false,
        Some(ExecInteractiveMode::Always) if !can_ask => {
            bail!("its interactiveMode is Always, and no terminal is free for it; use IfAvailable")
        }
        _ => can_ask,
    };
    let mut spec = json!({"interactive": interactive});
    if let Some(cluster) = &exec.cluster {
        spec["cluster"] = json!(cluster);
    }
    let request = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec});
    let mut command = tokio::process::Command::new(program);
    command
        .args(exec.args.iter().flatten())
        .envs(exec.env.iter().flatten().filter_map(|each| each.get("name").zip(each.get("value"))))
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    let child = command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            let hint = exec.install_hint.as_deref().unwrap_or("Install it, or correct the kubeconfig");
            anyhow!("it is not found. {}", hint.lines().map(crate::terminal::harmless).collect::<Vec<_>>().join(" "))
        }
        _ => error.into(),
    })?;
    let ended = tokio::time::timeout(LONGEST_RUN, child.wait_with_output()).await;
    let output = ended.ok().with_context(|| format!("it did not end within {} s", LONGEST_RUN.as_secs()))??;
    ensure!(output.status.success(), "it ended with {}; log in again", output.status);
    Ok(output.stdout)
}

fn parse(output: &[u8], exec: &ExecConfig) -> Result<Credential> {
    let parsed = serde_json::from_slice(output).ok().or_else(|| serde_saphyr::from_slice(output).ok());
    let ExecCredential { api_version, status } = parsed.context("it printed no ExecCredential")?;
    if let Some((given, asked)) = api_version.as_ref().zip(exec.api_version.as_ref()) {
        ensure!(given == asked, "it answered in {given:?}, and the kubeconfig's apiVersion is {asked:?}");
    }
    let status = status.context("its ExecCredential has no status")?;
    let [token, chain, key] = [status.token, status.client_certificate_data, status.client_key_data]
        .map(|text| text.filter(|text| !text.is_empty()));
    let mut credential = Credential { authorization: token.as_deref().map(bearer).transpose()?, ..Default::default() };
    match (chain, key) {
        (Some(chain), Some(key)) => credential.certify(chain.as_bytes(), key.as_bytes())?,
        (None, None) => ensure!(token.is_some(), "its ExecCredential has neither a token nor a certificate"),
        _ => bail!("its ExecCredential has only one of a certificate and its key"),
    }
    credential.renew_by(status.expiration_timestamp);
    Ok(credential)
}
