//! Taints on Berth's own pools, as a source of evictions.

mod claims;
#[cfg(test)]
mod tests;
mod tracker;
pub mod verdict;

use std::sync::Arc;

use parking_lot::Mutex;

use self::tracker::Tracker;
use self::verdict::eviction_of;
use super::{Evictor, Grounds, JOB_ADVICE, Order, device_taint};
use crate::pools::state::{Change, State};
use crate::pools::store::Store;
use crate::server::Context;

const GROUNDS: Grounds = device_taint("pool", &["pods", "pools", "pooltaints", "holds", "claims"]);

struct Source {
    evictor: Evictor,
    tracker: Mutex<Tracker>,
}

pub fn start(context: &Context, evictor: Evictor, store: Store) {
    evictor.introduce(&GROUNDS);
    claims::start(context, &store);
    let source = Arc::new(Source { evictor, tracker: Mutex::default() });
    let subscriber = source.clone();
    store.subscribe(move |change, state| subscriber.follow(change, state));
    context.tasks.spawn("pool eviction", async move {
        store.synced().await;
        // Subscribers hear nothing of the first lists.
        store.read(|state| {
            let pools = state.pools.keys().cloned().map(Change::Taints);
            let pods = state.pods.askers().map(|pod| Change::Pod(pod.object.clone()));
            pools.chain(pods).for_each(|change| source.follow(&change, state));
        });
        std::future::pending().await
    });
}

impl Source {
    fn follow(&self, change: &Change, state: &State) {
        for pod in self.tracker.lock().touched_by(change, state) {
            let order = state.pods.get(&pod.uid).and_then(|asker| {
                let eviction = eviction_of(state, asker)?;
                let advice = if asker.belongs_to_job { JOB_ADVICE } else { "" };
                let (due, message) = (eviction.due, format!("{eviction}{advice}"));
                Some(Order { grounds: &GROUNDS, due, message, version: Some(asker.version) })
            });
            match order {
                Some(order) => self.evictor.schedule(&pod, order),
                None => self.evictor.cancel(&pod, &GROUNDS),
            }
        }
    }
}
