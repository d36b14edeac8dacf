//! Keeps each Pool's PoolSummary current, at a pace that falls as the pool grows.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use dashmap::DashMap;
use serde::de::IgnoredAny;
use serde_json::json;

use super::summary::Summary;
use crate::Name;
use crate::api::keys::digest;
use crate::api::packed::Packed;
use crate::api::{POOL_SUMMARIES, POOLS};
use crate::cluster::queue::{Next, Queue};
use crate::facts::Change;
use crate::plan::State;
use crate::plan::line::Signal;
use crate::runtime::{Context, Store};

const COALESCE: Duration = Duration::from_secs(2);
/// For each waiter, and each Hold.
const LONGER_FOR_EACH: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_secs(30);
/// Not every change that bears on a waiter's obstacles names its pool.
const WHILE_ANY_WAIT: Duration = Duration::from_secs(60);

struct Publisher {
    context: Context,
    store: Store,
    /// By pool: a digest of what was last written in this term.
    written: DashMap<Name, String>,
}

pub fn start(context: &Context, store: &Store) {
    let queue = Queue::new("summaries");
    let (changed, joined) = (queue.clone(), queue.clone());
    store.subscribe(move |change, state| {
        let pool = match change {
            Change::Pool(pool) | Change::Taints(pool) | Change::Reading(pool) => Some(pool),
            Change::Claim(_) | Change::Nodes => None,
            _ => return,
        };
        match pool {
            Some(pool) => changed.add_after(pool.clone(), delay(state, pool)),
            None => (state.pools.iter())
                .filter(|(_, pool)| *change == Change::Nodes || pool.spec.max_booking_days.is_some())
                .for_each(|(pool, _)| changed.add_after(pool.clone(), delay(state, pool))),
        }
    });
    store.subscribe_to_line(move |signal, state| {
        if let Signal::Waiters(pool) = signal {
            joined.add_after(pool.clone(), delay(state, pool));
        }
    });
    let this = Arc::new(Publisher { context: context.clone(), store: store.clone(), written: DashMap::new() });
    context.tasks.spawn("summaries", async move {
        this.store.synced().await;
        let requeue_all = || {
            this.written.clear();
            this.store.read(|state| state.pools.keys().for_each(|pool| queue.add_after(pool.clone(), COALESCE)));
        };
        queue.run_as_leader(&this.context.leadership, requeue_all, 1, |pool| this.publish(pool)).await;
    });
}

fn delay(state: &State, name: &str) -> Duration {
    let holds = state.pools.get(name).filter(|pool| !pool.has_tokens()).map_or(0, |pool| pool.usage.used);
    let size = (holds + state.line.demand.from(name, i32::MIN).waiters).clamp(0, u32::MAX.into());
    LONGEST.min(COALESCE + LONGER_FOR_EACH * size as u32)
}

impl Publisher {
    async fn publish(&self, name: Name) -> Result<Next> {
        let found = self.store.read(|state| {
            let pool = state.pools.get(&name)?;
            Some((pool.meta.uid.clone(), Summary::of(state, pool, crate::clock::now())))
        });
        let Some((uid, summary)) = found else {
            self.written.remove(&name);
            return Ok(Next::Done);
        };
        let content = Packed::of(&summary)?;
        let fingerprint = digest(format!("{uid} {}", content.as_str()), 16);
        if self.written.get(&name).is_none_or(|written| *written != fingerprint) {
            let owner = json!({"apiVersion": POOLS.api_version, "kind": POOLS.kind, "name": name, "uid": uid});
            let object = json!({
                "apiVersion": POOL_SUMMARIES.api_version,
                "kind": POOL_SUMMARIES.kind,
                "metadata": {"name": name, "ownerReferences": [owner]},
                "spec": {"content": content},
            });
            let write = self.context.client.apply::<IgnoredAny>(POOL_SUMMARIES.one("", &name), "berth", &object);
            write.await.context("cannot write its PoolSummary, which needs this release's definitions and roles")?;
            self.written.insert(name, fingerprint);
        }
        Ok(if summary.line_length > 0 { Next::After(WHILE_ANY_WAIT) } else { Next::Done })
    }
}
