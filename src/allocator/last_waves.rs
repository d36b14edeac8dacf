//! Lets the last pods of a Job start, once fewer are left than its gang's size.
//!
//! The Job is read only while none of the gang's pods runs. Its status can then lag only towards too many.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Allocator, lead};
use crate::Name;
use crate::api::keys::GANG_RUN;
use crate::api::path::{JOBS, PODS};
use crate::backoff::Backoff;
use crate::cluster::queue::{Next, Queue};
use crate::facts::Change;
use crate::hash::HashMap;
use crate::ledger::LedgerError;
use crate::model::gang::{GangId, RunNote};
use crate::model::maker::Maker;

/// Most gangs have all their pods by then.
const FIRST_LOOK: Duration = Duration::from_secs(1);
/// Between the reads for one gang, while the same pod is its first.
const AGAIN: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(120) };
/// Between any two reads.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Reads {
    by_gang: Mutex<HashMap<GangId, Tries>>,
    turn: tokio::sync::Mutex<()>,
}

struct Tries {
    /// The UID of the gang's first pod.
    first: Name,
    count: u32,
    next: Instant,
}

pub fn start(allocator: &Arc<Allocator>) {
    let (queue, reads) = (Queue::new("last-waves"), Arc::new(Reads::default()));
    let (changed, known) = (queue.clone(), reads.clone());
    allocator.store.subscribe(move |change, state| match change {
        Change::Gang(id) if state.stranded(id).is_some() => changed.add_after(id.clone(), FIRST_LOOK),
        Change::Gang(id) => drop(known.by_gang.lock().remove(id)),
        _ => {}
    });
    lead(
        allocator,
        "last-waves",
        queue,
        |state| state.gangs.ids().cloned().collect(),
        move |this, id| review(this, id, reads.clone()),
    );
}

impl Reads {
    /// The time until the read after this one, or as an error that until this one is due.
    fn take_turn(&self, id: &GangId, first: &Name, now: Instant) -> Result<Duration, Duration> {
        let mut all = self.by_gang.lock();
        let count = match all.get(id).filter(|tries| tries.first == *first) {
            Some(tries) if tries.next > now => return Err(tries.next - now),
            known => known.map_or(0, |tries| tries.count),
        };
        let wait = AGAIN.after(count);
        all.insert(id.clone(), Tries { first: first.clone(), count: count.saturating_add(1), next: now + wait });
        Ok(wait)
    }
}

async fn review(this: Arc<Allocator>, id: GangId, reads: Arc<Reads>) -> Result<Next, LedgerError> {
    let _turn = reads.turn.lock().await;
    let found = this.store.read(|state| {
        let (first, companions) = state.stranded(&id)?;
        let (pod, job, noted) = (first.object.clone(), first.job_of_its_gang()?, first.run_note().cloned());
        Some((reads.take_turn(&id, &pod.uid, Instant::now()), pod, job, noted, companions))
    });
    let Some((turn, pod, job, noted, companions)) = found else { return Ok(Next::Done) };
    let wait = match turn {
        Ok(wait) => wait,
        Err(early) => return Ok(Next::After(early)),
    };
    let client = &this.context.client;
    let read = client.get::<Maker>(JOBS.one(&job.namespace, &job.name)).await;
    sleep(PAUSE).await;
    // Other makers may yet add pods to a later wave of a gang that has a name.
    let maker = read?.filter(|maker| maker.metadata.uid == job.uid && (id.name == job.uid || maker.has_one_wave()));
    let left = maker.and_then(|maker| maker.pods_left()).map(|left| left.saturating_add(companions));
    let note = left.filter(|left| *left < id.size).map(|size| RunNote { id: Name::default(), size });
    if let Some(note) = note.filter(|note| noted.as_ref() != Some(note)) {
        // A pod that has changed meanwhile may have its run's own note by now.
        let version = this
            .store
            .read(|state| state.stranded(&id).filter(|(first, _)| first.object == pod).map(|(first, _)| first.version));
        let Some(version) = version else { return Ok(Next::After(wait)) };
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": {GANG_RUN: note.to_string()}}});
        match client.merge::<IgnoredAny>(PODS.one(&pod.namespace, &pod.name).join("status"), &patch).await {
            Err(error) if !error.is_not_found() => return Err(error.into()),
            _ => {}
        }
    }
    Ok(Next::After(wait))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_read_ever_more_seldom_however_often_its_gang_changes() {
        let (reads, start) = (Reads::default(), Instant::now());
        let id = GangId { namespace: "a".into(), name: "job".into(), size: 4 };
        let reads_at = |first: &str, second| reads.take_turn(&id, &first.into(), start + Duration::from_secs(second));
        let seconds = Vec::from_iter((0..400).filter(|second| reads_at("pod", *second).is_ok()));
        assert_eq!(seconds, [0, 1, 3, 7, 15, 31, 63, 127, 247, 367]);
        assert!(reads_at("retry", 400).is_ok());
    }
}
