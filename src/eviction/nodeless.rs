//! Evicts a pod that has had its units for longer than `startSeconds`, and still has no node.

use std::time::Duration;

use jiff::Timestamp;

use super::{EvictionKind, Evictor, JOB_ADVICE, Order};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::cluster::queue::{Next, Queue};
use crate::facts::pods::Asker;
use crate::facts::{Change, Facts};
use crate::runtime::{Context, Store};

const EVICTION_KIND: EvictionKind = EvictionKind {
    source: "start",
    condition_reason: "StartLimitOfBerth",
    condition_message: "Berth: deleting, since it held units with no node for longer than startSeconds",
    event_reason: "NotStarted",
    respects_budgets: false,
    watches: &["pods", "pools", "claims"],
};

/// Nearly every pod has a node by then, and so is not remembered until its deadline.
const FIRST_LOOK: Duration = Duration::from_secs(1);

pub fn start(context: &Context, evictor: Evictor, store: Store) {
    evictor.introduce(&EVICTION_KIND);
    let queue = Queue::new("start limits");
    let (changed, canceller) = (queue.clone(), evictor.clone());
    store.subscribe(move |change, facts| match change {
        Change::Pod(pod) if facts.pods.get(&pod.uid).is_some_and(|pod| pod.nodeless_since().is_some()) => {
            changed.add_after(pod.clone(), FIRST_LOOK);
        }
        Change::Pod(pod) => canceller.cancel(pod, &EVICTION_KIND),
        Change::Rules(_) => nodeless(facts).for_each(|pod| changed.add(pod)),
        _ => {}
    });
    context.tasks.spawn("start limits", async move {
        store.synced().await;
        store.read(|facts| nodeless(facts).for_each(|pod| queue.add(pod)));
        // Under the lock, so that no order is given for a pod that has just been bound.
        queue.run(1, |pod| std::future::ready(Ok(store.read(|facts| review(&evictor, facts, &pod))))).await;
    });
}

fn nodeless(facts: &Facts) -> impl Iterator<Item = ObjectRef> {
    facts.pods.askers().filter(|pod| pod.nodeless_since().is_some()).map(|pod| pod.object.clone())
}

/// The order is given only when it is due, since each one is announced in an Event.
fn review(evictor: &Evictor, facts: &Facts, pod: &ObjectRef) -> Next {
    let order = order_for(facts, pod);
    let left = order.as_ref().and_then(|order| Duration::try_from(order.due.duration_since(Timestamp::now())).ok());
    match order.filter(|_| left.is_none()) {
        Some(order) => evictor.schedule(pod, order),
        None => evictor.cancel(pod, &EVICTION_KIND),
    }
    left.map_or(Next::Done, Next::After)
}

fn order_for(facts: &Facts, pod: &ObjectRef) -> Option<Order> {
    let pod = facts.pods.get(&pod.uid)?;
    let (due, pool) = start_deadline(facts, pod)?;
    let advice = if pod.belongs_to_job { JOB_ADVICE } else { "" };
    let message = format!(
        "no scheduler found it a node within the startSeconds of pool {pool}, whose units it holds; \
         its FailedScheduling Events have the cause{advice}"
    );
    Some(Order { kind: &EVICTION_KIND, due, message, version: Some(pod.version) })
}

/// When the pod is evicted unless it has a node by then, and the pool whose limit that is.
pub fn start_deadline(facts: &Facts, pod: &Asker) -> Option<(Timestamp, Name)> {
    let since = pod.nodeless_since()?;
    let deadline = |pool: Name| {
        let limit = facts.pools.get(&pool)?.spec.start_limit()?;
        Some((since.plus(limit), pool))
    };
    facts.pools_of(&pod.shape).into_iter().filter_map(deadline).min()
}
