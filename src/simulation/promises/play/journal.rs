//! What the cluster tells the player of each change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

use super::super::record::{Asker, Record};

/// The record, while the cluster is writing it.
pub struct Journal {
    pub record: Mutex<Record>,
    pub(super) moved: Notify,
    /// Kueue's, by name, as they are now.
    pub(super) workloads: Mutex<BTreeMap<String, Value>>,
    pub(super) workload_changed: Notify,
}

impl Journal {
    pub fn new(origin: Timestamp) -> Self {
        let (moved, workloads, workload_changed) = Default::default();
        Self { record: Mutex::new(Record { origin, ..Record::default() }), moved, workloads, workload_changed }
    }

    pub fn note(&self, now: Timestamp, plural: &str, object: &Value, is_gone: bool) {
        let mut record = self.record.lock();
        let at = record.time(now);
        if record.note(at, plural, object, is_gone) {
            self.moved.notify_waiters();
        }
        if let Some(name) = object["metadata"]["name"].as_str().filter(|_| plural == "workloads") {
            self.workloads.lock().insert(name.into(), object.clone());
            self.workload_changed.notify_waiters();
        }
    }

    pub(super) async fn until(&self, name: &str, test: impl Fn(&Asker) -> bool) {
        loop {
            let moved = self.moved.notified();
            if self.record.lock().askers.get(name).is_some_and(&test) {
                return;
            }
            moved.await;
        }
    }
}
