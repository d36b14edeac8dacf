//! When each holder of a pool's units must go. Plain functions, which the command line uses too.

use std::fmt;

use jiff::Timestamp;

use crate::api::Claim;
use crate::api::hold::HoldSpec;
use crate::api::meta::ObjectRef;
use crate::api::taint::{Taint, Toleration};
use crate::eviction::notation::spell;
use crate::facts::Facts;
use crate::facts::asker::Asker;
use crate::model::deadline::deadline;

/// A pod's or a loan's deadline, and the taint that sets it. It displays as the reason.
#[derive(Clone, Copy, Debug)]
pub struct TaintDeadline<'a> {
    /// Or the loan's Claim.
    pub pod: &'a ObjectRef,
    pub due: Timestamp,
    pub hold: &'a HoldSpec,
    pub taint: &'a Taint,
}

impl fmt::Display for TaintDeadline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = if self.hold.count.is_some() { String::new() } else { format!("device {} of ", self.hold.device) };
        write!(f, "{device}pool {} has the taint {}", self.hold.pool, spell(self.taint))
    }
}

/// Every pod that a taint evicts, now or later, soonest first.
pub fn pending_evictions(facts: &Facts) -> Vec<TaintDeadline<'_>> {
    let mut pending: Vec<TaintDeadline> = facts.pods.askers().filter_map(|pod| eviction_of(facts, pod)).collect();
    pending.sort_by_key(|eviction| (eviction.due, eviction.pod));
    pending
}

/// The pod's earliest deadline.
pub fn eviction_of<'a>(facts: &'a Facts, pod: &'a Asker) -> Option<TaintDeadline<'a>> {
    deadlines(facts, pod).min_by_key(|eviction| eviction.due)
}

/// One for each taint on each of the pod's units that it does not tolerate for ever.
pub fn deadlines<'a>(facts: &'a Facts, pod: &'a Asker) -> impl Iterator<Item = TaintDeadline<'a>> {
    units_of(facts, pod).flat_map(move |(hold, tolerations)| {
        let counts = move |toleration: &&Toleration| hold.claim().is_some() || toleration.is_for_devices_too();
        let taints = facts.pools.get(&hold.pool).into_iter().flat_map(|pool| &pool.taints);
        taints.filter(move |active| active.taint.covers(&pod.node, &hold.device)).filter_map(move |active| {
            let (since, own) = (active.since?, || tolerations.iter().filter(counts));
            // It cannot be given another device, so only this keeps it from starting on that one.
            let is_yet_to_start = pod.nodeless_since().is_some() && pod.shape.gang.is_none();
            let is_kept_off =
                is_yet_to_start && active.taint.keeps_off() && !own().any(|each| each.tolerates(&active.taint));
            let due = if is_kept_off { since } else { deadline(&active.taint, since, own())? };
            Some(TaintDeadline { pod: &pod.object, due, hold, taint: &active.taint })
        })
    })
}

/// The loan's earliest deadline.
pub fn loan_eviction<'a>(facts: &'a Facts, claim: &'a Claim) -> Option<TaintDeadline<'a>> {
    loan_deadlines(facts, claim).min_by_key(|eviction| eviction.due)
}

/// As for a pod. A Claim that is no loan has none, and keeps its units.
pub fn loan_deadlines<'a>(facts: &'a Facts, claim: &'a Claim) -> impl Iterator<Item = TaintDeadline<'a>> {
    let is_live = claim.is_loan() && !claim.is_expired() && !claim.is_deleted();
    let holds = facts.holds.of_user(&claim.metadata.uid).map(|(_, hold)| &hold.spec);
    holds.filter(move |hold| is_live && claim.has_committed(hold)).flat_map(move |hold| {
        let taints = facts.pools.get(&hold.pool).into_iter().flat_map(|pool| &pool.taints);
        taints.filter(move |active| active.taint.covers(&hold.node_name, &hold.device)).filter_map(move |active| {
            let due = deadline(&active.taint, active.since?, &claim.spec.tolerations)?;
            Some(TaintDeadline { pod: &hold.holder, due, hold, taint: &active.taint })
        })
    })
}

/// The units that a running pod has, each with the tolerations that go with it.
pub fn units_of<'a>(facts: &'a Facts, pod: &'a Asker) -> impl Iterator<Item = (&'a HoldSpec, &'a [Toleration])> {
    let holds_of = |uid| facts.holds.of_user(uid).map(|(_, hold)| &hold.spec);
    // A Hold for another node is left over from a bind that failed.
    let own = holds_of(&pod.object.uid).filter(|hold| hold.node_name == *pod.node_of_holds());
    let through_claims = facts.claims.of_pod(&pod.object.uid).flat_map(move |claim| {
        let committed = holds_of(&claim.metadata.uid).filter(|hold| claim.has_committed(hold));
        committed.map(|hold| (hold, claim.spec.tolerations.as_slice()))
    });
    let all = own.map(|hold| (hold, pod.shape.constraints.tolerations.as_slice())).chain(through_claims);
    all.filter(|_| pod.is_served() && !pod.terminating)
}
