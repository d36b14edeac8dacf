//! A pool's parameters, for a borrower. As with a pod, it is enough that the namespace may use the pool.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::api::CLAIMS;
use crate::api::keys::PARAMETERS;
use crate::api::path::CONFIG_MAPS;
use crate::cluster::client::ApiClient;
use crate::facts::pool::PoolEntry;
use crate::model::variables::Parameters;

pub async fn of_pool(client: &ApiClient, pool: &PoolEntry, namespace: &str) -> Result<Parameters> {
    let Some(source) = &pool.spec.parameters_ref else { return Ok(Parameters::default()) };
    match client.get_existing::<Value>(CONFIG_MAPS.one(&source.namespace, &source.name)).await {
        Err(error) if error.code() == Some(403) => ask_the_webhook(client, &pool.meta.name, namespace).await,
        found => Ok(serde_json::from_value(found?["data"].take()).unwrap_or_default()),
    }
}

async fn ask_the_webhook(client: &ApiClient, pool: &str, namespace: &str) -> Result<Parameters> {
    let metadata = json!({"generateName": "parameters-", "annotations": {PARAMETERS: ""}});
    let question =
        json!({"apiVersion": CLAIMS.api_version, "kind": CLAIMS.kind, "metadata": metadata, "spec": {"pool": pool}});
    let answer: Value = client.create(CLAIMS.all(namespace).query("dryRun", "All"), &question).await?;
    let text = answer["metadata"]["annotations"][PARAMETERS].as_str().unwrap_or_default();
    serde_json::from_str(text).ok().context("Berth's webhook did not answer; check that it runs")
}
