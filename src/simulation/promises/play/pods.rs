//! Plays pods, with the Job controller and Kueue.

use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::super::kueue;
use super::super::record::{KEPT_PREFIX, NEVER};
use super::super::workload::Pod;
use super::objects::{Job, object};
use super::{Cluster, Player, seconds};

/// Longer than Berth is down.
const RECOVERS_WITHIN: u32 = 25;
const KUEUE_LAG: Duration = Duration::from_millis(100);

impl<C: Cluster> Player<'_, C> {
    /// One pod, from its creation to its end. True if it had a node or its units, and did not succeed.
    pub(super) async fn run(&self, pod: &Pod, name: &str, job: Option<&Job>, lost_after: u32) -> bool {
        let object = pod.to_object(name, job);
        if let Err(refusal) = self.admit(&object).await {
            let at = self.time();
            let mut record = self.journal.record.lock();
            let has_claim = record.askers.get(&pod.claim).is_some_and(|claim| claim.stopped == NEVER);
            if pod.claim.is_empty() || has_claim {
                record.refusals.push((at, format!("{name} is refused: {refusal}")));
            }
            return false;
        }
        let ended = || self.journal.until(name, |pod| pod.ended < NEVER);
        let placed = self.journal.until(name, |pod| pod.bound.min(pod.ended) < NEVER);
        let is_deleted = match pod.patience {
            0 => {
                placed.await;
                lost_after > 0 && timeout(seconds(lost_after), ended()).await.is_err()
            }
            patience => timeout(seconds(patience), placed).await.is_err(),
        };
        if is_deleted {
            self.cluster.delete(&object).await;
        }
        ended().await;
        if let Some(job) = job {
            self.count_end(pod, name, job).await;
        }
        if pod.keeps > 0 {
            sleep(seconds(pod.keeps + RECOVERS_WITHIN)).await;
            self.delete_claims(&pod.namespace, |claim| claim.name.starts_with(KEPT_PREFIX) && claim.made_for == name)
                .await;
        }
        if pod.tidy {
            self.cluster.delete(&object).await;
        }
        let record = self.journal.record.lock();
        record.askers[name].started < NEVER && !record.askers[name].succeeded
    }

    /// In the Job, and in its Workload. A Job that is no gang tries only once.
    async fn count_end(&self, pod: &Pod, name: &str, job: &Job) {
        if pod.gang == 0 {
            self.cluster.delete(&pod.to_workload(job)).await;
        } else if self.journal.record.lock().askers[name].succeeded {
            let mut succeeded = job.succeeded.lock().await;
            *succeeded += 1;
            self.cluster.patch(&job.object, json!({"status": {"succeeded": *succeeded}})).await;
            if pod.queued {
                let done = json!({"reclaimablePods": [{"name": "main", "count": *succeeded}]});
                self.cluster.patch(&pod.to_workload(job), json!({"status": done})).await;
            }
        }
    }

    pub(super) async fn run_job(&self, pod: &Pod) {
        let template = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "app"}]}});
        let spec = json!({"parallelism": pod.gang.max(1), "completions": pod.gang.max(1), "template": template});
        let object = self.cluster.create(&object("batch/v1", "Job", &pod.namespace, &pod.name, "spec", spec)).await;
        let job = Job { object: object.unwrap(), succeeded: 0.into() };
        let run_pods = async {
            match pod.gang {
                0 => drop(self.run(pod, &pod.name, Some(&job), 0).await),
                size => drop(join_all((0..size).map(|at| self.keep_member(pod, &job, at))).await),
            }
        };
        if !pod.queued {
            return run_pods.await;
        }
        let workload = self.cluster.create(&pod.to_workload(&job)).await.unwrap();
        let patience = seconds(if pod.patience > 0 { pod.patience } else { u32::MAX });
        if timeout(patience, self.queue(&pod.name)).await.is_ok() {
            run_pods.await;
        }
        self.cluster.delete(&workload).await;
    }

    /// Plays Kueue until the Workload is admitted.
    async fn queue(&self, name: &str) {
        let mut handled = Value::Null;
        while !kueue::is(&handled, "Admitted") {
            let changed = self.journal.workload_changed.notified();
            let news = self.journal.workloads.lock().get(name).filter(|now| **now != handled).cloned();
            let Some(workload) = news else {
                changed.await;
                continue;
            };
            if let Some(next) = kueue::next(&workload, self.cluster.now()) {
                sleep(KUEUE_LAG).await;
                self.cluster.update_status(&next).await;
            }
            handled = workload;
        }
    }

    /// As a Job does, until one of the member's pods has succeeded. Replacements keep within their time limits.
    async fn keep_member(&self, job: &Pod, owner: &Job, index: u32) {
        let limits = job.pools().filter_map(|pool| self.workload.pools[pool]["maxHoldSeconds"].as_u64());
        let limit = limits.map(|limit| limit as u32).chain((job.limit > 0).then_some(job.limit)).min();
        let replacement = Pod { runs: job.runs.min(limit.map_or(u32::MAX, |limit| limit / 2)), ..job.clone() };
        for attempt in 0.. {
            let (pod, name) = (if attempt == 0 { job } else { &replacement }, job.member_name(index, attempt));
            if !self.run(pod, &name, Some(owner), if (index, attempt) == (0, 0) { job.loses_after } else { 0 }).await {
                return;
            }
            sleep(seconds(job.replaces_after)).await;
        }
    }
}
