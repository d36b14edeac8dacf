//! The eviction orders that preemption has given, each for as long as its preemptor waits.

use parking_lot::Mutex;

use crate::api::keys::PREEMPTED;
use crate::api::meta::ObjectRef;
use crate::dispatch::State;
use crate::dispatch::preemption::Preemptor;
use crate::eviction::{BudgetRule, EvictionKind, EvictionOrder, Evictor, JOB_ADVICE};
use crate::facts::asker::Asker;
use crate::facts::gangs::GangRun;
use crate::hash::HashMap;

const EVICTION_KIND: EvictionKind = EvictionKind {
    source: "preemption",
    condition_reason: PREEMPTED,
    condition_message: "Berth: preempting to give its units to a pod of higher priority, or to a guarantee",
    event_reason: "Preempted",
    budgets: BudgetRule::Respected,
    watches: &["pods", "pools", "pooltaints", "holds", "claims", "nodes", "namespaces", "teams"],
};

/// Changed only under the state's lock, so that no order is given for a pod that has just gone.
pub struct VictimOrders {
    evictor: Evictor,
    /// Each victim's preemptor.
    orders: Mutex<HashMap<ObjectRef, ObjectRef>>,
}

impl VictimOrders {
    pub fn new(evictor: Evictor) -> Self {
        evictor.introduce(&EVICTION_KIND);
        Self { evictor, orders: Mutex::default() }
    }

    pub fn is_dry_run(&self) -> bool {
        self.evictor.is_dry_run()
    }

    /// Makes the engine's orders those for these preemptors' victims.
    pub fn replace(&self, preemptors: &[&Preemptor], state: &State) {
        let wanted = preemptors
            .iter()
            .filter(|preemptor| waits(&preemptor.object, state))
            .flat_map(|preemptor| preemptor.pods().map(|victim| (victim.clone(), preemptor.object.clone())));
        let mut orders = self.orders.lock();
        let old = std::mem::replace(&mut *orders, wanted.collect());
        orders.extend(old.clone().into_iter().filter(|(victim, _)| must_follow(victim, state)));
        old.keys()
            .filter(|victim| !orders.contains_key(victim))
            .for_each(|victim| self.evictor.cancel(victim, &EVICTION_KIND));
        for (victim, pod) in orders.iter().filter(|(victim, _)| !old.contains_key(victim)) {
            let Some(holder) = state.pods.get(&victim.uid) else { continue };
            let message = message(victim, pod, state);
            self.evictor.schedule(
                victim,
                EvictionOrder::for_holder(state, holder, &EVICTION_KIND, crate::clock::now(), message),
            );
        }
    }

    /// Takes back the orders that were given for this pod, if it has gone or has been bound.
    pub fn spare_if_needless(&self, pod: &ObjectRef, state: &State) {
        if !waits(pod, state) {
            let mut orders = self.orders.lock();
            let spared = orders.extract_if(|victim, preemptor| preemptor.uid == pod.uid && !must_follow(victim, state));
            spared.for_each(|(victim, _)| self.evictor.cancel(&victim, &EVICTION_KIND));
        }
    }
}

/// Once one of a gang has gone, the others follow whatever has changed.
fn must_follow(victim: &ObjectRef, state: &State) -> bool {
    state.pods.get(&victim.uid).and_then(|pod| state.run_of(pod)).is_some_and(GangRun::is_broken)
}

fn waits(object: &ObjectRef, state: &State) -> bool {
    state.pods.get(&object.uid).is_some_and(Asker::can_be_served)
        || state.claims.find(object).is_some_and(|claim| claim.is_pending())
}

fn message(victim: &ObjectRef, pod: &ObjectRef, state: &State) -> String {
    let advice = if state.pods.get(&victim.uid).is_some_and(|victim| victim.belongs_to_job) { JOB_ADVICE } else { "" };
    let priority = |object: &ObjectRef| state.pods.get(&object.uid).map_or(0, |pod| pod.priority);
    // Another team's pod names are not for this namespace's Events.
    if priority(victim) >= priority(pod) {
        format!("its units go back to a team that is below its guarantee (UID {}){advice}", pod.uid)
    } else if victim.namespace == pod.namespace {
        format!("its units go to pod {}, of higher priority (UID {}){advice}", pod.name, pod.uid)
    } else {
        format!("its units go to a pod of higher priority in another namespace (UID {}){advice}", pod.uid)
    }
}
