//! Plays a workload on a cluster, as its users, its Job controller, its Kueue and its licence server's meter.

mod claims;
mod journal;
mod objects;
mod pods;
mod site;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{join_all, join3};
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

pub use self::journal::Journal;
use self::objects::scenery;
use super::record::{Record, Time};
use super::workload::{Step, Workload, size_of};

/// In memory or real. Objects are addressed by their own kind and metadata.
pub trait Cluster {
    fn now(&self) -> Timestamp;
    /// The name by which the API server knows the caller.
    fn user(&self) -> String;
    /// The error is admission's refusal.
    async fn create(&self, object: &Value) -> Result<Value, String>;
    /// A merge patch of either the status or the rest.
    async fn patch(&self, object: &Value, patch: Value);
    /// Writes the object's status, unless it has changed since that version.
    async fn update_status(&self, object: &Value);
    async fn delete(&self, object: &Value);
    /// Those of the namespace `lab`.
    async fn jobs(&self) -> Vec<Value>;
    /// What `berth status -o json` prints.
    async fn status(&self) -> Value;
    /// Kills Berth, and returns once it serves again.
    async fn restart(&self, down: Duration);
}

struct Player<'a, C> {
    cluster: &'a C,
    journal: &'a Journal,
    workload: &'a Workload,
    /// Written while Berth is down, when admission lets nothing in.
    berth: RwLock<()>,
    /// By pool: the seats at desks.
    desks: RefCell<BTreeMap<&'a str, u32>>,
}

/// The cluster must have the workload's nodes, and tell the journal of every change.
/// Once nothing has started or ended for `patience`, the rest is taken never to.
pub async fn play(workload: &Workload, cluster: &impl Cluster, journal: &Journal, patience: Duration) -> Record {
    let player = Player { cluster, journal, workload, berth: RwLock::new(()), desks: RefCell::default() };
    for object in scenery(workload) {
        cluster.create(&object).await.unwrap_or_else(|refusal| panic!("{object} is refused: {refusal}"));
    }
    let steps = join_all(workload.steps.iter().enumerate().map(|(index, (at, step))| player.take(index, *at, step)));
    let meters = workload.pools.iter().filter(|(_, spec)| spec["outside"].is_object());
    let meters = join_all(meters.map(|(pool, spec)| player.meter(pool, size_of(spec))));
    let stuck = async { while timeout(patience, journal.moved.notified()).await.is_ok() {} };
    tokio::select! {
        biased;
        _ = steps => {}
        () = stuck => {}
        _ = join3(meters, player.run_resets(), player.ask_status()) => {}
    }
    let (end, nodes) = (player.time(), workload.node_names().collect());
    Record { end, nodes, parents: workload.parents(), ..std::mem::take(&mut *journal.record.lock()) }
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

impl<'a, C: Cluster> Player<'a, C> {
    fn time(&self) -> Time {
        self.journal.record.lock().time(self.cluster.now())
    }

    async fn take(&self, index: usize, at: u32, step: &'a Step) {
        sleep(seconds(at)).await;
        match step {
            Step::Pod(pod) if pod.gang > 0 || pod.queued => self.run_job(pod).await,
            Step::Pod(pod) => drop(self.run(pod, &pod.name, None, 0).await),
            Step::Claim(claim) if !claim.with.is_empty() => self.borrow_both(claim).await,
            Step::Claim(claim) => self.claim(claim).await,
            Step::Taint(taint) => self.taint(index, taint).await,
            Step::Desks(desks) => self.sit(desks).await,
            Step::Restart(down) => {
                let (_down, from) = (self.berth.write().await, self.time());
                self.cluster.restart(seconds(*down)).await;
                let until = self.time();
                self.journal.record.lock().outages.push((from, until));
            }
        }
    }

    async fn admit(&self, object: &Value) -> Result<Value, String> {
        let _up = self.berth.read().await;
        self.cluster.create(object).await
    }
}
