//! What the chapters share.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::api::keys::{DEVICES_PREFIX, RESOURCE_PREFIX};
use crate::sandbox::{Objects, Sandbox, wait_for};

pub struct Demo {
    pub api: Objects,
    berth: PathBuf,
    kubeconfig: PathBuf,
}

pub fn say(line: &str) -> Result<()> {
    crate::terminal::print(&format!("{line}\n"))
}

pub fn heading(title: &str) -> Result<()> {
    say(&format!("\n{title}"))
}

/// Reports something that was just seen to happen.
pub fn step(what: impl AsRef<str>) -> Result<()> {
    say(&format!("  - {}", what.as_ref()))
}

/// A JSON string's text; empty for anything else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// What a bound pod was given of a pool.
pub fn devices<'a>(pod: &'a Value, pool: &str) -> &'a str {
    text(&pod["metadata"]["annotations"][format!("{DEVICES_PREFIX}{pool}")])
}

/// A pod in the default namespace that asks for one unit of a pool.
pub fn pod_asking(name: &str, pool: &str) -> Value {
    let container =
        json!({"name": "main", "image": "busybox", "resources": {"limits": {format!("{RESOURCE_PREFIX}{pool}"): 1}}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "default", "name": name}, "spec": {"containers": [container]}})
}

impl Demo {
    pub async fn new(sandbox: &Sandbox) -> Result<Self> {
        Ok(Self {
            api: sandbox.plane().objects().await?,
            berth: sandbox.options().berth.clone(),
            kubeconfig: sandbox.kubeconfig(),
        })
    }

    /// Runs the real command, and returns what it prints.
    pub async fn berth(&self, arguments: &[&str]) -> Result<String> {
        let mut command = tokio::process::Command::new(&self.berth);
        let output =
            command.args(arguments).arg("--kubeconfig").arg(&self.kubeconfig).kill_on_drop(true).output().await?;
        anyhow::ensure!(
            output.status.success(),
            "berth {} failed: {}",
            arguments[0],
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Waits until the object passes `test`, and returns it.
    pub async fn until(&self, object: &Value, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        wait_for(what, || async { Ok(self.api.reread(object).await?.filter(&test)) }).await
    }

    pub async fn until_bound(&self, pod: &Value) -> Result<Value> {
        self.until(pod, &format!("{} to be bound", name(pod)), |pod| pod["spec"]["nodeName"].is_string()).await
    }

    /// Waits until Berth has refused the pod, and returns its reason as the scheduler reports it.
    pub async fn until_refused(&self, pod: &Value) -> Result<String> {
        let reason = |pod: &Value| {
            let mut messages =
                pod["status"]["conditions"].as_array()?.iter().map(|condition| text(&condition["message"]));
            let (_, reason) = messages.find_map(|message| message.split_once(crate::facts::asker::REASON_PREFIX))?;
            reason.split(['.', ',']).next().map(str::to_owned)
        };
        let refused = self.until(pod, &format!("{} to wait", name(pod)), |pod| reason(pod).is_some()).await?;
        reason(&refused).context("the reason has gone")
    }
}
