//! A queue of keys to reconcile: no key is queued twice or worked on twice at once, and one that
//! fails comes back with backoff. A key that keeps failing waits out its backoff whatever is added
//! meanwhile, since its own writes would otherwise keep bringing it back.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::client::ApiError;
use super::lease::Leadership;
use crate::backoff::Backoff;
use crate::hash::{HashMap, HashSet};

const RETRY: Backoff = Backoff { first: Duration::from_millis(20), longest: Duration::from_secs(30) };
/// Fewer failures in a row than this may be races, which the next change to the key will settle.
const PERSISTENT: u32 = 5;
/// Far-off work is looked at again after this long, which keeps the arithmetic in range.
const LONGEST_DELAY: Duration = Duration::from_secs(3600);

/// What to do with a key after it was reconciled.
#[derive(Debug, PartialEq)]
pub enum Next {
    Done,
    After(Duration),
}

/// A failure that means that the cache was behind. Like a conflict, it is logged only if it lasts.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Behind(pub String);

pub struct Queue<K>(Arc<Shared<K>>);

struct Shared<K> {
    name: &'static str,
    keys: Mutex<Keys<K>>,
    changed: Notify,
}

/// When a delayed key is due, and a serial number that tells equal times apart.
type Slot = (Instant, u64);

struct Keys<K> {
    ready: VecDeque<K>,
    /// Keys in `ready`, and active keys that must run again.
    wanted: HashSet<K>,
    active: HashSet<K>,
    delayed: BTreeMap<Slot, K>,
    slots: HashMap<K, Slot>,
    serial: u64,
    failures: HashMap<K, u32>,
    /// Keys that keep failing, until their slot comes.
    paused: HashSet<K>,
}

impl<K> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Clone + Eq + Hash + Debug> Queue<K> {
    pub fn new(name: &'static str) -> Self {
        let keys = Keys {
            ready: VecDeque::new(),
            wanted: HashSet::default(),
            active: HashSet::default(),
            delayed: BTreeMap::new(),
            slots: HashMap::default(),
            serial: 0,
            failures: HashMap::default(),
            paused: HashSet::default(),
        };
        Self(Arc::new(Shared { name, keys: Mutex::new(keys), changed: Notify::new() }))
    }

    pub fn add(&self, key: K) {
        self.0.keys.lock().make_ready(key);
        self.0.changed.notify_one();
    }

    /// Queues the key after `delay`, unless it is due sooner already.
    pub fn add_after(&self, key: K, delay: Duration) {
        self.0.keys.lock().delay(key, delay);
        self.0.changed.notify_one();
    }

    /// Reconciles keys for ever, up to `workers` at once.
    pub async fn run<F>(&self, workers: usize, reconcile: impl Fn(K) -> F)
    where
        F: Future<Output = anyhow::Result<Next>>,
    {
        let mut running = FuturesUnordered::new();
        loop {
            let next_due = {
                let mut keys = self.0.keys.lock();
                keys.promote_due();
                keys.delayed.first_key_value().map(|(slot, _)| slot.0)
            };
            while running.len() < workers {
                let Some(key) = self.0.keys.lock().start() else { break };
                let work = reconcile(key.clone());
                running.push(async move { (key, work.await) });
            }
            tokio::select! {
                biased;
                Some((key, outcome)) = running.next() => self.finish(key, outcome),
                () = self.0.changed.notified() => {}
                () = tokio::time::sleep_until(next_due.unwrap_or_else(Instant::now)), if next_due.is_some() => {}
            }
        }
    }

    /// As [`Self::run`], but keys are dropped while another replica leads. `requeue_all` is
    /// called whenever this one takes over.
    pub async fn run_as_leader<F>(
        &self,
        leadership: &Leadership,
        requeue_all: impl Fn(),
        workers: usize,
        reconcile: impl Fn(K) -> F,
    ) where
        F: Future<Output = anyhow::Result<Next>>,
    {
        let take_over = leadership.on_each_term(requeue_all);
        let work = self.run(workers, |key| {
            let work = leadership.is_leader().then(|| reconcile(key));
            async move {
                match work {
                    Some(work) => work.await,
                    None => Ok(Next::Done),
                }
            }
        });
        tokio::select! { biased; () = take_over => {}, () = work => {} }
    }

    fn finish(&self, key: K, outcome: anyhow::Result<Next>) {
        let mut keys = self.0.keys.lock();
        keys.active.remove(&key);
        match outcome {
            Ok(next) => {
                keys.failures.remove(&key);
                if let Next::After(delay) = next {
                    // With no delay at all, a key that waits for the clock to pass a time could keep it from moving.
                    keys.delay(key.clone(), delay.max(Duration::from_millis(1)));
                }
            }
            Err(error) => {
                let failures = keys.failures.entry(key.clone()).or_default();
                let delay = RETRY.after(*failures);
                *failures = failures.saturating_add(1);
                let persists = *failures >= PERSISTENT;
                if !persists && (error.is::<Behind>() || error.downcast_ref().is_some_and(ApiError::is_conflict)) {
                    debug!(queue = self.0.name, ?key, "lost a race; retrying");
                } else {
                    warn!(queue = self.0.name, ?key, "retrying in {delay:?}: {error:#}");
                }
                if persists { keys.pause(key.clone(), delay) } else { keys.delay(key.clone(), delay) }
            }
        }
        if keys.wanted.contains(&key) {
            keys.ready.push_back(key);
        }
    }
}

impl<K: Clone + Eq + Hash> Keys<K> {
    fn make_ready(&mut self, key: K) {
        if !self.paused.contains(&key) && self.wanted.insert(key.clone()) && !self.active.contains(&key) {
            self.ready.push_back(key);
        }
    }

    fn delay(&mut self, key: K, delay: Duration) {
        let due = Instant::now() + delay.min(LONGEST_DELAY);
        if self.paused.contains(&key) || self.slots.get(&key).is_some_and(|slot| slot.0 <= due) {
            return;
        }
        self.serial += 1;
        let slot = (due, self.serial);
        if let Some(later) = self.slots.insert(key.clone(), slot) {
            self.delayed.remove(&later);
        }
        self.delayed.insert(slot, key);
    }

    fn pause(&mut self, key: K, delay: Duration) {
        self.wanted.remove(&key);
        if let Some(slot) = self.slots.remove(&key) {
            self.delayed.remove(&slot);
        }
        self.delay(key.clone(), delay);
        self.paused.insert(key);
    }

    fn promote_due(&mut self) {
        let now = Instant::now();
        while let Some(first) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            let key = first.remove();
            self.slots.remove(&key);
            self.paused.remove(&key);
            self.make_ready(key);
        }
    }

    fn start(&mut self) -> Option<K> {
        let key = self.ready.pop_front()?;
        self.wanted.remove(&key);
        self.active.insert(key.clone());
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn merges_repeats_and_backs_off_failures() {
        let queue = Queue::new("test");
        let start = Instant::now();
        let calls = Mutex::new(Vec::new());
        for key in ["once", "once", "fails"] {
            queue.add(key);
        }
        queue.add_after("later", Duration::from_millis(90));
        queue.add_after("later", Duration::from_millis(50));
        let run = queue.run(2, |key| {
            calls.lock().push((key, start.elapsed().as_millis()));
            async move { if key == "fails" { anyhow::bail!("no") } else { Ok(Next::Done) } }
        });
        let _ = tokio::time::timeout(Duration::from_millis(120), run).await;
        assert_eq!(*calls.lock(), [("once", 0), ("fails", 0), ("fails", 20), ("later", 50), ("fails", 60)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_key_that_queues_itself_still_backs_off() {
        let (queue, calls) = (Queue::new("test"), Mutex::new(0));
        queue.add(());
        let run = queue.run(1, |()| async {
            *calls.lock() += 1;
            queue.add(());
            queue.add_after((), Duration::from_millis(1));
            Err(Behind("no".into()).into())
        });
        let _ = tokio::time::timeout(Duration::from_secs(3_600), run).await;
        assert!((120..135).contains(&*calls.lock()), "{calls:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_added_while_active_runs_again_afterwards() {
        let queue = Queue::new("test");
        let start = Instant::now();
        let starts = Mutex::new(Vec::new());
        queue.add(());
        let run = queue.run(4, |()| async {
            starts.lock().push(start.elapsed().as_secs());
            if starts.lock().len() == 1 {
                queue.add(());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok(Next::Done)
        });
        let _ = tokio::time::timeout(Duration::from_secs(9), run).await;
        assert_eq!(*starts.lock(), [0, 1]);
    }
}
