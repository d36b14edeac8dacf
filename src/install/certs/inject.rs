//! Fills in the `caBundle` of Berth's webhooks, and puts it back if a deployment tool drops it.

use std::collections::BTreeSet;
use std::time::Duration;

use base64::Engine;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::api::meta::Meta;
use crate::api::path::WEBHOOK_CONFIGURATIONS;
use crate::cluster::client::{ApiClient, ApiError};
use crate::runtime::Context;

const POLL: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
struct Configuration {
    metadata: Meta,
    #[serde(default)]
    webhooks: Vec<Value>,
}

/// The replica is not ready until the first round has worked.
pub fn start(context: &Context, names: Vec<String>, mut authorities: watch::Receiver<String>) {
    let (client, check) = (context.client.clone(), context.health.require("caBundle"));
    context.tasks.spawn("caBundle", async move {
        let mut missing = BTreeSet::new();
        loop {
            let bundle = base64::prelude::BASE64_STANDARD.encode(&*authorities.borrow_and_update());
            let mut done = true;
            for name in &names {
                match inject(&client, name, &bundle).await {
                    Ok(()) => drop(missing.remove(name)),
                    // It may be applied later, or have been removed in an emergency. Scheduling goes on without it.
                    Err(error) if error.is_not_found() => {
                        if missing.insert(name) {
                            warn!("--inject-ca names the MutatingWebhookConfiguration {name}, which does not exist");
                        }
                    }
                    Err(error) => {
                        warn!("cannot set the caBundle of the MutatingWebhookConfiguration {name}: {error}");
                        done = false;
                        if !check.is_synced() {
                            check.mark_failing(error.to_string());
                        }
                    }
                }
            }
            if done {
                check.mark_working();
                check.mark_synced();
            }
            tokio::select! {
                Ok(()) = authorities.changed() => {}
                () = tokio::time::sleep(POLL) => {}
            }
        }
    });
}

async fn inject(client: &ApiClient, name: &str, bundle: &str) -> Result<(), ApiError> {
    match inject_once(client, name, bundle).await {
        // Most likely another replica has just done it.
        Err(error) if error.is_conflict() => inject_once(client, name, bundle).await,
        other => other,
    }
}

async fn inject_once(client: &ApiClient, name: &str, bundle: &str) -> Result<(), ApiError> {
    let path = WEBHOOK_CONFIGURATIONS.one("", name);
    let Configuration { metadata, webhooks } = client.get_existing(path.clone()).await?;
    let outdated: Vec<Value> = (webhooks.iter())
        .filter(|webhook| webhook["clientConfig"]["caBundle"] != bundle)
        .map(|webhook| json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}}))
        .collect();
    if outdated.is_empty() {
        return Ok(());
    }
    // Webhooks are called in order, and a patch that names only some of them could move those.
    let order: Vec<Value> = webhooks.iter().map(|webhook| json!({"name": webhook["name"]})).collect();
    let patch = json!({
        "metadata": {"resourceVersion": metadata.resource_version},
        "$setElementOrder/webhooks": order,
        "webhooks": outdated,
    });
    client.merge_lists(path, &patch).await?;
    info!(configuration = name, "set the webhooks' caBundle");
    Ok(())
}
