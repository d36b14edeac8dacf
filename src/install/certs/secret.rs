//! Keeps the certificates in a Secret that all replicas share. Each write is conditional on the
//! version read, so of any number of replicas one wins, and the others use what it wrote.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use time::OffsetDateTime;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Files, folder, renewal};
use crate::api::meta::{Meta, null_as_default};
use crate::api::path::Kind;
use crate::cluster::client::{ApiClient, ApiError};
use crate::runtime::Context;

const SECRETS: Kind = Kind::new("v1", "Secret", "secrets");
const POLL: Duration = Duration::from_secs(3);
/// At a first install, the permissions and the Secret can arrive a moment after the pod.
const START_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
struct Secret {
    metadata: Meta,
    #[serde(default, deserialize_with = "null_as_default")]
    data: BTreeMap<String, ByteString>,
}

pub struct Keeper {
    pub client: ApiClient,
    pub namespace: String,
    pub name: String,
    pub hosts: Vec<String>,
    pub dir: PathBuf,
}

impl Keeper {
    /// Returns once the folder is filled, and keeps it and the Secret current in the background.
    pub async fn start(self, context: &Context) -> Result<()> {
        folder::ensure_ours(&self.dir)?;
        let give_up = Instant::now() + START_PATIENCE;
        while let Err(error) = self.sync().await {
            if !error.is::<ApiError>() || Instant::now() > give_up {
                return Err(error);
            }
            warn!("will retry: {error:#}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        context.tasks.spawn("certificate renewal", async move {
            loop {
                tokio::time::sleep(POLL).await;
                if let Err(error) = self.sync().await {
                    warn!("keeping the old certificates: {error:#}");
                }
            }
        });
        Ok(())
    }

    async fn sync(&self) -> Result<()> {
        let files = match self.read_and_renew().await {
            Err(error) if error.downcast_ref().is_some_and(ApiError::is_conflict) => self.read_and_renew().await,
            other => other,
        };
        let files = files.with_context(|| format!("cannot use the Secret {}/{}", self.namespace, self.name))?;
        folder::swap(&self.dir, &files)
    }

    async fn read_and_renew(&self) -> Result<Files> {
        let path = SECRETS.one(&self.namespace, &self.name);
        let secret: Option<Secret> = self.client.get(path.clone()).await?;
        let as_text = |(name, bytes): (&String, &ByteString)| (name.clone(), String::from_utf8_lossy(&bytes.0).into());
        let stored: Files = secret.iter().flat_map(|secret| &secret.data).map(as_text).collect();
        let files = renewal::renewed(&stored, &self.hosts, OffsetDateTime::now_utc())?;
        if files == stored {
            return Ok(files);
        }
        let changes: BTreeMap<&String, Value> = (stored.keys().chain(files.keys()))
            .filter(|name| stored.get(*name) != files.get(*name))
            .map(|name| (name, json!(files.get(name).map(|text| ByteString(text.clone().into())))))
            .collect();
        if let Some(Secret { metadata, .. }) = secret {
            let patch = json!({"metadata": {"resourceVersion": metadata.resource_version}, "data": changes});
            self.client.merge::<IgnoredAny>(path, &patch).await?;
        } else {
            let secret = json!({"metadata": {"name": self.name}, "data": changes});
            let created = self.client.create::<IgnoredAny>(SECRETS.all(&self.namespace), &secret).await;
            created.context("it is missing; make an empty one with `kubectl create secret generic`")?;
        }
        info!(secret = self.name, files = ?changes.keys(), "renewed certificates");
        Ok(files)
    }
}
