//! Plays what goes on around those who ask: taints, desks, the meter, reset Jobs and someone who reads the status.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::super::record::{DESKS, NEVER, Time};
use super::super::workload::{Desks, Taint, has_an_allowance, size_of};
use super::objects::{BERTH, object, set};
use super::{Cluster, Player, seconds};

const READING_INTERVAL: Time = 60.0;
const STATUS_INTERVAL: u32 = 20;
const RESET_TAKES: u32 = 3;

impl<'a, C: Cluster> Player<'a, C> {
    pub(super) async fn taint(&self, index: usize, Taint { pool, device, model, evicts, ahead, lasts }: &Taint) {
        let mut taint = json!({"key": "broken", "effect": if *evicts { "NoExecute" } else { "NoSchedule" }});
        let start = Timestamp::from_second(self.cluster.now().as_second() + i64::from(*ahead)).ok();
        let window = (*ahead > 0).then(|| json!({"start": start, "seconds": lasts}));
        let selector = (!model.is_empty()).then(|| format!("model={model}"));
        set(&mut taint, [("device", json!(device)), ("selector", json!(selector)), ("window", json!(window))]);
        let object =
            object(BERTH, "PoolTaint", "", &format!("t{index}"), "spec", json!({"pool": pool, "taint": taint}));
        self.cluster.create(&object).await.unwrap();
        // A window ends by itself.
        sleep(seconds(if *ahead > 0 { ahead + lasts + 60 } else { *lasts })).await;
        self.cluster.delete(&object).await;
    }

    /// Each running pod has checked out what it asked for.
    fn seats_out(&self, pool: &str) -> BTreeMap<String, u32> {
        let (now, record) = (self.time(), self.journal.record.lock());
        let running = record.askers.values().filter(|pod| pod.bound < NEVER && pod.ended == NEVER);
        let seats =
            running.filter_map(|pod| Some((pod.name.clone(), pod.wants_at(now).find(|want| want.pool == pool)?.count)));
        seats.chain(self.desks.borrow().get(pool).map(|seats| (DESKS.into(), *seats))).collect()
    }

    pub(super) async fn sit(&self, Desks { pool, seats, lasts }: &'a Desks) {
        let left = size_of(&self.workload.pools[pool]).saturating_sub(self.seats_out(pool).values().sum());
        *self.desks.borrow_mut().entry(pool).or_default() += left.min(*seats);
        sleep(seconds(*lasts)).await;
        *self.desks.borrow_mut().entry(pool).or_default() -= left.min(*seats);
    }

    /// Reads at intervals, and when the Pool asks. It also reads when desks come or go, to save the time until then.
    pub(super) async fn meter(&self, pool: &str, issued: u32) {
        let mut last: Option<(Time, Option<u32>)> = None;
        let mut listed: Vec<String> = Vec::new();
        loop {
            let (now, desks) = (self.time(), self.desks.borrow().get(pool).copied());
            let wanted = self.journal.record.lock().pools.get(pool).and_then(|pool| pool.wants_reading);
            if last.is_none_or(|(at, seen)| seen != desks || wanted >= Some(at) || now >= at + READING_INTERVAL) {
                let mut hosts = self.seats_out(pool);
                let allowed = has_an_allowance(pool).then(|| issued - hosts.remove(DESKS).unwrap_or(0));
                let in_use: u32 = hosts.values().sum();
                let mut spec =
                    json!({"issued": issued, "inUse": in_use, "takenAt": self.cluster.now(), "hosts": hosts});
                allowed.into_iter().for_each(|seats| spec["allowance"] = json!({"seats": seats, "term": 1}));
                let reading = object(BERTH, "Reading", "", pool, "spec", spec);
                if last.replace((now, desks)).is_none() {
                    self.cluster.create(&reading).await.unwrap();
                } else {
                    let mut spec = reading["spec"].clone();
                    listed
                        .iter()
                        .filter(|host| !hosts.contains_key(*host))
                        .for_each(|host| spec["hosts"][host] = Value::Null);
                    self.cluster.patch(&reading, json!({"spec": spec})).await;
                }
                listed = hosts.into_keys().collect();
            }
            sleep(seconds(1)).await;
        }
    }

    /// Each reset Job succeeds, and is then removed with its Hold.
    pub(super) async fn run_resets(&self) {
        while self.workload.pools.values().any(|spec| spec["reset"].is_object()) {
            sleep(seconds(RESET_TAKES)).await;
            for job in self.cluster.jobs().await {
                let owner = job["metadata"]["ownerReferences"][0]["uid"].as_str().unwrap_or_default();
                if self.journal.record.lock().holds.get(owner).is_some_and(|hold| hold.gone < NEVER) {
                    self.cluster.delete(&job).await;
                } else if job["spec"]["suspend"] == false && job["status"]["succeeded"].is_null() {
                    let now = self.cluster.now().round(jiff::Unit::Second).unwrap();
                    let conditions =
                        ["SuccessCriteriaMet", "Complete"].map(|kind| json!({"type": kind, "status": "True"}));
                    let began = now - SignedDuration::from_secs(1);
                    let status =
                        json!({"succeeded": 1, "startTime": began, "completionTime": now, "conditions": conditions});
                    self.cluster.patch(&job, json!({"status": status})).await;
                }
            }
        }
    }

    pub(super) async fn ask_status(&self) {
        loop {
            sleep(seconds(STATUS_INTERVAL)).await;
            let _up = self.berth.read().await;
            let status = self.cluster.status().await;
            let at = self.time();
            self.journal.record.lock().note_status(at, &status);
        }
    }
}
