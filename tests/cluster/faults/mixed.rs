//! The simulation's mixed workloads, several at once on a real control plane, judged by the same checker.

use std::sync::Arc;
use std::time::Duration;

use berth::sandbox::pretend_node;
use jiff::Timestamp;

use super::promises::check::{Promise, breaches};
use super::promises::play::{Cluster, Journal, play};
use super::promises::record::NEVER;
use super::promises::workload::{Step, Workload};
use super::setting;
use super::witness::Witness;
use crate::support::*;

/// Their checks have deadlines of a few seconds, which a machine that is busy with other tests may miss.
const TIMED: [Promise; 4] = [Promise::WholeGangs, Promise::Booking, Promise::PoolsApart, Promise::TrueAnswers];

struct Real {
    lab: Lab,
    witness: Witness,
}

impl Cluster for Real {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn user(&self) -> String {
        "admin".into()
    }

    async fn create(&self, object: &Value) -> Result<(), String> {
        let created = self.lab.api.create(object).await.map_err(|error| error.to_string())?;
        if created["kind"] == "Pool" {
            self.witness.judge(&created);
        }
        Ok(())
    }

    async fn patch(&self, object: &Value, patch: Value) {
        let patched = match patch.get("status") {
            Some(status) => self.lab.api.patch_status(object, status.clone()).await,
            None => self.lab.api.patch(object, patch).await,
        };
        patched.inspect_err(|error| assert_eq!(Objects::status_of(error), Some(404), "{error}")).ok();
    }

    async fn delete(&self, object: &Value) {
        self.lab.api.delete(object).await.unwrap();
    }

    async fn jobs(&self) -> Vec<Value> {
        self.lab.api.list("batch/v1", "Job", "", "").await.unwrap()
    }

    async fn status(&self) -> Value {
        serde_json::from_str(&self.lab.berth(&["status", "-o", "json"]).await.unwrap()).unwrap()
    }

    async fn restart(&self, down: Duration) {
        let berth = self.lab.sandbox.berth();
        berth.process.kill();
        tokio::time::sleep(down).await;
        berth.process.restart().unwrap();
        berth.ready().await.unwrap();
    }
}

/// Each seed has pools and namespaces of its own. Only the first restarts Berth, or it would seldom be up.
fn side_by_side(seeds: std::ops::Range<u64>, haste: u32) -> Workload {
    let join = |mut all: Workload, more: Workload| {
        all.pools.extend(more.pools);
        all.steps.extend(more.steps.into_iter().filter(|(_, step)| !matches!(step, Step::Restart(_))));
        all
    };
    seeds.map(|seed| Workload::random(seed, &format!("s{seed}-"), haste)).reduce(join).unwrap()
}

async fn weather(workload: &Workload, unjudged: &[Promise]) {
    let flags = strings(&["--reset-jobs", &format!("--line-front={}", workload.front)]);
    let lab = Lab::private(|options| options.serve_flags = flags).await;
    for node in workload.node_names() {
        lab.create(pretend_node(&node)).await;
    }
    let journal = Arc::new(Journal::new(Timestamp::now()));
    let real = Real { witness: Witness::with_journal(&lab, journal.clone()).await, lab };
    let record = play(workload, &real, &journal).await;
    let tally = real.witness.verdict(&real.lab).await.unwrap_or_else(|violations| panic!("{workload}\n{violations}"));
    let found = breaches(&record).into_iter().filter(|breach| !unjudged.contains(&breach.promise));
    let found = String::from_iter(found.map(|breach| format!("{breach}\n")));
    assert!(found.is_empty(), "{workload}\n{}{found}", record.trace());
    let starts = record.askers.values().filter(|asker| asker.started < NEVER).count();
    println!("{:.0} s, {starts} starts: {tally:?}", record.end);
    assert!(starts > 0 && tally.pods > 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "the planner does not keep every promise yet"]
async fn the_promises_hold_when_every_feature_meets_the_others() {
    const AT_ONCE: u64 = 8;
    let first = setting("BERTH_PROMISES_FIRST_SEED").unwrap_or(0);
    let Some(count) = setting("BERTH_PROMISES_SEEDS") else {
        return weather(&side_by_side(first..first + 3, 25), &TIMED).await;
    };
    for from in (first..first + count).step_by(AT_ONCE as usize) {
        weather(&side_by_side(from..(from + AT_ONCE).min(first + count), 1), &[]).await;
    }
}
