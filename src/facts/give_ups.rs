//! Asks that went without their units. No Hold tells of them.

use jiff::Timestamp;

use super::asker::{Gated, LastTry};
use super::{Change, Facts};
use crate::Name;
use crate::api::Claim;
use crate::api::selector::Labels;

#[derive(Clone, Debug, PartialEq)]
pub struct GiveUp {
    pub pool: Name,
    pub units: u32,
    pub namespace: Name,
    pub labels: Labels,
    pub priority: i32,
    pub since: Timestamp,
    pub selector: Name,
    /// Its own time limit, in seconds.
    pub limit: Option<u32>,
}

impl Facts {
    /// The pod is about to be forgotten. It gave up on the pools that lacked its units or, if none did, on all.
    pub(super) fn note_if_it_waited(&mut self, uid: &str) {
        let Some(pod) = self.pods.get(uid).filter(|pod| !pod.is_served()) else { return };
        let has_waited = pod.gated == Gated::InLine || pod.last_try == LastTry::Berth;
        let Some(way) = pod.shape.ways().next().filter(|_| has_waited) else { return };
        let give_up = |pool: Name| GiveUp {
            units: self.wanted_by(way, &pool),
            namespace: pod.object.namespace.clone(),
            labels: pod.labels.clone(),
            priority: pod.priority,
            since: pod.created,
            selector: way.selector_of(&pool).into(),
            limit: way.hold_seconds,
            pool,
        };
        let all = self.pools_of(way).into_iter().map(give_up).filter(|each| each.units > 0);
        let is_short =
            |each: &GiveUp| self.pools.get(&each.pool).is_some_and(|pool| self.unused(pool) < each.units.into());
        let (short, others): (Vec<_>, Vec<_>) = all.partition(is_short);
        for each in if short.is_empty() { others } else { short } {
            self.note(Change::GaveUp(each.into()));
        }
    }

    pub(super) fn note_if_claim_gave_up(&mut self, old: Option<&Claim>, new: Option<&Claim>) {
        let waited = old.filter(|old| old.is_pending() && old.begins_after(crate::clock::now()).is_none());
        let Some(claim) = waited.filter(|_| new.is_none_or(|new| !new.is_pending() && !new.is_allocated())) else {
            return;
        };
        let is_met = |other: &Claim| {
            other.is_allocated() && other.metadata.namespace == claim.metadata.namespace && other.loan() == claim.loan()
        };
        // A loan drops the alternatives that it did not get.
        if claim.loan().is_none() || !self.claims.all().any(|other| is_met(other)) {
            self.note(Change::GaveUp(Box::new(GiveUp {
                pool: claim.spec.pool.clone(),
                units: claim.spec.count,
                namespace: claim.metadata.namespace.clone(),
                labels: Labels::new(),
                priority: 0,
                since: claim.in_line_since(),
                selector: claim.spec.selector.trim().into(),
                limit: claim.firm_seconds(),
            })));
        }
    }
}
