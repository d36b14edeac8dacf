//! History's pages in the API server. The head is `current`. The others never change, and count only while it lists them.

use anyhow::{Context, Result};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::book::{Draft, Head, Pages, Retention};
use super::span::Episode;
use crate::api::meta::{MetaOnly, Version};
use crate::api::packed::Packed;
use crate::api::{HISTORY_PAGES, HistoryPage};
use crate::cluster::client::{ApiClient, ApiError};

const HEAD: &str = "current";
const NAME_LABEL: &str = "berth.dev/page";
const SERIAL_LABEL: &str = "berth.dev/serial";

#[derive(Clone)]
pub(super) struct Shelf(pub ApiClient);

/// The head as it was last read or written.
#[derive(Default)]
pub(super) struct StoredHead {
    pub head: Head,
    /// `None` if there is none yet.
    pub version: Option<Version>,
}

impl Pages for Shelf {
    async fn read(&self, name: &str) -> Result<Option<Packed>> {
        Ok(self.0.get::<HistoryPage>(HISTORY_PAGES.one("", name)).await?.map(|page| page.spec.content))
    }
}

fn page(metadata: Value, content: &Packed) -> Value {
    let spec = json!({"content": content});
    json!({"apiVersion": HISTORY_PAGES.api_version, "kind": HISTORY_PAGES.kind, "metadata": metadata, "spec": spec})
}

/// Whether the head has been written or deleted by someone else.
pub(super) fn is_outdated(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| error.is_conflict() || error.is_not_found())
}

impl Shelf {
    pub async fn head(&self) -> Result<StoredHead> {
        let Some(page) = self.0.get::<HistoryPage>(HISTORY_PAGES.one("", HEAD)).await? else {
            return Ok(StoredHead::default());
        };
        let damaged = "the HistoryPage `current` is damaged; `kubectl delete historypages --all` starts history anew";
        Ok(StoredHead {
            head: page.spec.content.open().context(damaged)?,
            version: Some(page.metadata.resource_version),
        })
    }

    /// Only if the stored head is still at this version. Nothing counts until the head is written.
    pub async fn write(&self, head: Head, version: Option<Version>, limits: Retention) -> Result<StoredHead> {
        let (Draft { head, new_pages, .. }, packed) =
            Draft::of(head, limits, self, crate::clock::now().as_second()).await?;
        for (name, content) in &new_pages {
            let metadata = json!({"name": name, "labels": {NAME_LABEL: name, SERIAL_LABEL: head.serial.to_string()}});
            match self.0.create::<IgnoredAny>(HISTORY_PAGES.all(""), &page(metadata, content)).await {
                Err(error) if !error.is_conflict() => return Err(error.into()),
                _ => {}
            }
        }
        let body = page(json!({"name": HEAD, "resourceVersion": version}), &packed);
        let written: MetaOnly = match version {
            Some(_) => self.0.merge(HISTORY_PAGES.one("", HEAD), &body).await?,
            None => self.0.create(HISTORY_PAGES.all(""), &body).await?,
        };
        Ok(StoredHead { head, version: Some(written.metadata.resource_version) })
    }

    /// Deletes the pages that this stored head does not list. Those of later heads have higher serials.
    pub async fn sweep(&self, head: &Head) -> Result<(), ApiError> {
        let listed = Vec::from_iter(head.pages.iter().map(|page| page.name.as_str()).chain([HEAD])).join(",");
        let selector = format!("{SERIAL_LABEL}<{},{NAME_LABEL} notin ({listed})", head.serial + 1);
        self.0.delete_with(HISTORY_PAGES.all("").query("labelSelector", &selector), &json!({})).await
    }
}

/// For a sandbox: adds spans that never happened, oldest first, and marks the history so.
pub async fn add_made_up(client: &ApiClient, spans: &[Episode]) -> Result<()> {
    let (shelf, now) = (Shelf(client.clone()), crate::clock::now().as_second());
    let mut tries = 0..5;
    loop {
        let StoredHead { mut head, version } = shelf.head().await?;
        head.recent.splice(..0, spans.iter().cloned());
        (head.since, head.made_up_until) = (spans.iter().map(|span| span.start).min().unwrap_or(now), now);
        match shelf.write(head, version, super::Args::default().limits()).await {
            Err(error) if is_outdated(&error) && tries.next().is_some() => {}
            written => return written.map(drop),
        }
    }
}
