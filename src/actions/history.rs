//! Reads history for a report, and says what to do if that is refused.

use anyhow::{Context, Result};

use super::look::{Reworded, ask_for_the_role, unreadable};
use crate::api::team::Tree;
use crate::api::{HISTORY_PAGES, POOLS, Pool, TEAMS};
use crate::cluster::client::{ApiClient, ApiError};
use crate::history::archive::{Archive, Reader};
use crate::report::advice::Advice;
use crate::report::history::usage::{By, Usage};
use crate::report::history::what_if::{Capacities, WhatIf};

pub struct Historian {
    client: ApiClient,
    reader: Reader,
}

impl Historian {
    pub fn new(client: &ApiClient) -> Self {
        Self { client: client.patient(), reader: Reader::new(client.patient()) }
    }

    /// `since` is in seconds before now.
    pub async fn usage(&self, pool: Option<String>, since: u32, by: By, most_steps: i64) -> Result<Usage> {
        let (archive, only) = (self.last(since).await?, pool.clone());
        let tree = if by == By::Team { self.tree().await? } else { Tree::default() };
        let usage = tokio::task::spawn_blocking(move || Usage::of(&archive, only.as_deref(), (by, &tree), most_steps))
            .await??;
        // A deleted Pool's history stays, so only an empty answer may mean a misspelt name.
        if let Some(pool) = pool.filter(|_| usage.rows.is_empty()) {
            self.pool(&pool).await?;
        }
        Ok(usage)
    }

    pub async fn what_if(&self, pool: &str, since: u32, capacities: Capacities) -> Result<WhatIf> {
        let (archive, mut pool) = (self.last(since).await?, self.pool(pool).await?);
        if pool.spec.heeds_teams() {
            pool.spec.divide(&self.tree().await?.into());
        }
        tokio::task::spawn_blocking(move || WhatIf::of_pool(&archive, &pool, capacities)).await?
    }

    async fn last(&self, seconds: u32) -> Result<Archive> {
        self.since(jiff::Timestamp::now().as_second() - i64::from(seconds)).await
    }

    /// `from` is in Unix seconds.
    pub async fn since(&self, from: i64) -> Result<Archive> {
        match self.reader.read(from).await.map_err(anyhow::Error::downcast::<ApiError>) {
            Ok(Some(archive)) => Ok(archive),
            Ok(None) => {
                self.client
                    .can_list(HISTORY_PAGES.all(""))
                    .await
                    .map_err(|error| Reworded::error("this cluster has no Berth; check --context".into(), &error))?;
                anyhow::bail!(
                    "no history has been recorded; check that `berth serve` runs, and not with --history-days 0"
                )
            }
            Err(Ok(error)) if error.code() == Some(403) => Err(self.lacks_the_role("history", &error).await),
            Err(Ok(error)) => Err(unreadable(error)),
            Err(Err(error)) => Err(error),
        }
    }

    async fn tree(&self) -> Result<Tree> {
        match self.client.list(TEAMS.all("")).await {
            Ok(teams) => Ok(Tree::of_statuses(&teams)),
            Err(error) if error.code() == Some(403) => Err(self.lacks_the_role("the Teams", &error).await),
            Err(error) => Err(unreadable(error)),
        }
    }

    async fn lacks_the_role(&self, what: &str, error: &ApiError) -> anyhow::Error {
        let Advice { text, command } = ask_for_the_role(&self.client, what).await;
        Reworded::error(format!("{text}\n  {}", command.unwrap_or_default()), error)
    }

    async fn pool(&self, name: &str) -> Result<Pool> {
        let found = self.client.get(POOLS.one("", name)).await.map_err(unreadable)?;
        found.with_context(|| format!("there is no pool {name}; `kubectl get pools` lists them"))
    }
}
