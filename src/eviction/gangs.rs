//! Evicts the pods of a gang that has started only in part, so that its units come back.

use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Budgets, EvictionKind, Evictor, JOB_ADVICE, Order};
use crate::cluster::queue::{Next, Queue};
use crate::facts::Change;
use crate::facts::time_limits::later;
use crate::hash::HashMap;
use crate::model::gang::GangId;
use crate::plan::State;
use crate::runtime::{Context, Store};

const IN_PART: EvictionKind = EvictionKind {
    source: "gang",
    condition_reason: "GangLimitOfBerth",
    condition_message: "Berth: deleting, since other pods of its gang were not bound in time",
    event_reason: "GangNotStarted",
    budgets: Budgets::Ignored,
    watches: &["pods", "pools"],
};

/// Most gangs are whole by then.
const FIRST_LOOK: Duration = Duration::from_secs(1);
/// Its pool's `startSeconds` may be lowered meanwhile.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub fn start(context: &Context, evictor: Evictor, store: Store) {
    evictor.introduce(&IN_PART);
    let queue = Queue::new("gangs");
    let (changed, leadership) = (queue.clone(), context.leadership.clone());
    store.subscribe(move |change, _| {
        if let Change::Gang(id) = change {
            changed.add_after(id.clone(), FIRST_LOOK);
        }
    });
    context.tasks.spawn("gang limits", async move {
        store.synced().await;
        let look_at_all = || store.read(|state| state.gangs.ids().for_each(|id| queue.add(id.clone())));
        let seen = Mutex::default();
        let review = |id| std::future::ready(Ok(store.update(|state| review(state, &evictor, &id, &mut seen.lock()))));
        queue.run_as_leader(&leadership, look_at_all, 1, review).await;
    });
}

/// The time counts from when this leader first saw the gang in part, since it may have been whole before.
/// An order is never taken back, since the gang is broken once the first of its pods has gone.
fn review(state: &mut State, evictor: &Evictor, id: &GangId, seen: &mut HashMap<GangId, Timestamp>) -> Next {
    let since = seen.remove(id).unwrap_or_else(crate::clock::now);
    let Some((pods, Some(limit))) = state.part_of_gang(id) else { return Next::Done };
    seen.insert(id.clone(), since);
    let due = later(since, limit);
    if let Some(left) = crate::clock::until(due) {
        return Next::After(left.min(LONGEST_WAIT));
    }
    for pod in pods {
        let message = format!(
            "some of its gang of {} found no node in time{}",
            id.size,
            if pod.belongs_to_job { JOB_ADVICE } else { "" }
        );
        evictor.schedule(&pod.object, Order { kind: &IN_PART, due, message, version: None });
    }
    state.line.pause_gang(id, Instant::now());
    Next::Done
}
