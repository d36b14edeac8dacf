//! Keeps each Pool's PoolSummary current, at a pace that falls as the pool grows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context as _, Result};
use dashmap::DashMap;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Summary;
use crate::Name;
use crate::api::keys::digest;
use crate::api::packed::Packed;
use crate::api::{POOL_SUMMARIES, POOLS};
use crate::backoff::Backoff;
use crate::cluster::queue::{Next, Queue};
use crate::dispatch::Signal;
use crate::dispatch::State;
use crate::facts::Change;
use crate::runtime::{Context, Store};

const COALESCE: Duration = Duration::from_millis(250);
/// Between two summaries of one pool.
const SHORTEST: Duration = Duration::from_secs(2);
/// For each waiter, Hold and share.
const LONGER_FOR_EACH: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_secs(30);
/// Not every change that bears on a waiter's obstacles names its pool, and past use fades with no change.
const WHILE_IT_DRIFTS: Duration = Duration::from_secs(60);
/// Between two writes, whatever their pools.
const PAUSE: Duration = Duration::from_millis(200);
/// Summaries keep the state locked for no more than one part of the time in this many.
const LOCK_SHARE: u32 = 20;
/// What refuses one summary most likely refuses them all.
const RETRY: Backoff = Backoff { first: PAUSE, longest: Duration::from_secs(300) };

struct Publisher {
    context: Context,
    store: Store,
    /// By pool, in this term.
    last: Arc<DashMap<Name, Last>>,
    failures: AtomicU32,
}

struct Last {
    made: Instant,
    /// Of what is stored.
    fingerprint: String,
}

pub fn start(context: &Context, store: &Store) {
    let queue = Queue::new("summaries");
    let last = Arc::new(DashMap::<Name, Last>::new());
    let enqueue = {
        let (queue, last) = (queue.clone(), last.clone());
        move |state: &State, pool: &Name| {
            let left = last.get(pool).map(|last| interval(state, pool).saturating_sub(last.made.elapsed()));
            queue.add_after(pool.clone(), left.unwrap_or_default().max(COALESCE));
        }
    };
    let (changed, joined) = (enqueue.clone(), enqueue);
    store.subscribe(move |change, state| match change {
        Change::Pool(pool) | Change::Taints(pool) | Change::Reading(pool) | Change::Room { pool, .. } => {
            changed(state, pool)
        }
        Change::Nodes => state.pools.keys().for_each(|pool| changed(state, pool)),
        _ => {}
    });
    store.subscribe_to_line(move |signal, state| {
        if let Signal::Waiters(pool) = signal {
            joined(state, pool);
        }
    });
    let this = Arc::new(Publisher { context: context.clone(), store: store.clone(), last, failures: 0.into() });
    context.tasks.spawn("summaries", async move {
        this.store.synced().await;
        let requeue_all = || {
            this.last.clear();
            this.store.read(|state| state.pools.keys().for_each(|pool| queue.add_after(pool.clone(), COALESCE)));
        };
        queue.run_as_leader(&this.context.leadership, requeue_all, 1, |pool| this.publish(pool)).await;
    });
}

fn interval(state: &State, name: &str) -> Duration {
    let holds = state.pools.get(name).filter(|pool| !pool.has_tokens()).map_or(0, |pool| pool.usage.used);
    let shares = state.pools.get(name).map_or(0, |pool| pool.spec.shares.len());
    let size = (holds + (shares + state.dispatch.waiter_count(name)) as i64).clamp(0, u32::MAX.into());
    LONGEST.min(SHORTEST + LONGER_FOR_EACH * size as u32)
}

impl Publisher {
    /// The queue has one worker, so each pause here holds up all pools.
    async fn publish(&self, name: Name) -> Result<Next> {
        let found = self.store.read(|state| {
            let (pool, made) = (state.pools.get(&name)?, Instant::now());
            Some((pool.meta.uid.clone(), Summary::of(state, pool, crate::clock::now()), made))
        });
        let Some((uid, mut summary, made)) = found else {
            self.last.remove(&name);
            return Ok(Next::Done);
        };
        let mut pause = made.elapsed() * LOCK_SHARE;
        // A later time alone is no reason to write.
        let written_at = std::mem::take(&mut summary.written_at);
        let fingerprint = digest(serde_json::to_vec(&(&uid, &summary))?, 16);
        summary.written_at = written_at;
        if self.last.get(&name).is_none_or(|last| last.fingerprint != fingerprint) {
            if let Err(error) = self.write(&name, &uid, Packed::of(&summary)?).await {
                sleep(RETRY.after(self.failures.fetch_add(1, Ordering::Relaxed))).await;
                return Err(error);
            }
            self.failures.store(0, Ordering::Relaxed);
            pause = pause.max(PAUSE);
        }
        self.last.insert(name, Last { made, fingerprint });
        sleep(pause).await;
        let drifts = summary.line_length > 0
            || summary.shares.iter().any(|share| share.past_use.is_some_and(|past| past != share.used as f64));
        Ok(if drifts { Next::After(WHILE_IT_DRIFTS) } else { Next::Done })
    }

    async fn write(&self, name: &Name, uid: &Name, content: Packed) -> Result<()> {
        let owner = json!({"apiVersion": POOLS.api_version, "kind": POOLS.kind, "name": name, "uid": uid});
        let object = json!({
            "apiVersion": POOL_SUMMARIES.api_version,
            "kind": POOL_SUMMARIES.kind,
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": {"content": content},
        });
        let write = self.context.client.apply::<IgnoredAny>(POOL_SUMMARIES.one("", name), "berth", &object);
        write.await.map(drop).context("cannot write its PoolSummary, which needs this release's definitions and roles")
    }
}
