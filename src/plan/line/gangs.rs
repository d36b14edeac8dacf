//! Gangs in the line. Of each, only the pods that are to start next are in it, and only once they all exist.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::{Line, Urgency, Waiter};
use crate::Name;
use crate::backoff::Backoff;
use crate::facts::Facts;
use crate::hash::{HashMap, HashSet};
use crate::model::gang::GangId;
use crate::model::rank::Rank;

/// After it was evicted for having started in part.
const PAUSE: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(600) };
/// It outlasts a further try.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3_600);

#[derive(Default)]
pub(super) struct Gangs {
    members: HashMap<GangId, BTreeSet<Rank>>,
    /// Some of their pods hold units, and others that were to start with those do not.
    in_part: BTreeSet<GangId>,
    /// Everything is set aside for them.
    pub(super) called: HashSet<GangId>,
    /// The pods that have something set aside, though they stay behind the gate.
    pub(super) collecting: Vec<Rank>,
    pauses: BTreeMap<GangId, Pause>,
}

struct Pause {
    failures: u32,
    until: Instant,
    lasts: bool,
}

impl Line {
    pub(super) fn follow_gang(&mut self, id: &GangId, facts: &Facts) {
        // One that is in line keeps its rank, and so its turn.
        let kept = |rank: Rank| self.ranks.get(&rank.object.uid).cloned().unwrap_or(rank);
        let next: BTreeSet<Rank> = facts.next_of_gang(id).into_iter().map(kept).collect();
        for rank in self.gangs.members.remove(id).unwrap_or_default().difference(&next) {
            self.dismiss(&rank.object.uid, false);
            self.gangs.called.remove(id);
        }
        self.gangs.in_part.remove(id);
        if next.is_empty() {
            return;
        }
        if facts.gangs.waiting_and_needed(id).1 < id.size as usize && facts.part_of_gang(id).is_some() {
            self.gangs.in_part.insert(id.clone());
        }
        for rank in &next {
            let Some(pod) = facts.pods.get(&rank.object.uid) else { continue };
            self.join_as(rank.clone(), pod, facts);
        }
        self.gangs.members.insert(id.clone(), next);
    }

    /// A pod of a gang has its units, which takes nothing from the others.
    pub(super) fn drop_member(&mut self, id: &GangId, rank: &Rank) {
        self.gangs.members.get_mut(id).map(|members| members.remove(rank));
    }

    /// By UID, in the order of service.
    pub fn members_of(&self, id: &GangId) -> impl Iterator<Item = (&Name, &Waiter)> + use<'_> {
        let ranks = self.gangs.members.get(id).into_iter().flatten();
        ranks.filter_map(|rank| Some((&rank.object.uid, self.entry(rank)?.1)))
    }

    /// Those that have begun to start. They go before anyone else, or they would be left in part.
    pub fn starting_gangs(&self) -> BTreeSet<&GangId> {
        self.gangs.in_part.iter().chain(&self.gangs.called).filter(|id| self.gangs.members.contains_key(*id)).collect()
    }

    /// Whether it gets nothing for now, since a try has come to nothing.
    pub fn gang_sits_out(&self, id: &GangId) -> bool {
        let has_failed =
            |(uid, waiter): (&Name, &Waiter)| waiter.is_paused() || self.stalls.has_tried(&waiter.pools, uid);
        self.gangs.pauses.get(id).is_some_and(|pause| pause.lasts)
            || (!self.gangs.in_part.contains(id) && self.members_of(id).any(has_failed))
    }

    /// Whether this pod of that gang may take its units.
    pub fn gang_lets_go(&self, id: &GangId, uid: &str) -> bool {
        self.is_underway(uid) || (self.gangs.called.contains(id) && self.get(uid).is_some())
    }

    pub fn pause_gang(&mut self, id: &GangId, now: Instant) {
        let Pause { failures, until, lasts } =
            self.gangs.pauses.entry(id.clone()).or_insert(Pause { failures: 0, until: now, lasts: false });
        if !std::mem::replace(lasts, true) {
            (*failures, *until) = (failures.saturating_add(1), now + PAUSE.after(*failures));
            self.disturb(Urgency::BeforeNextAnswer);
        }
    }

    pub(super) fn end_gang_pauses(&mut self, now: Instant) {
        self.gangs.pauses.retain(|_, Pause { until, lasts, .. }| {
            *lasts = now < *until;
            now < *until + FORGOTTEN_AFTER
        });
    }

    pub(super) fn next_end_of_a_gang_pause(&self) -> Option<Instant> {
        self.gangs.pauses.values().filter(|pause| pause.lasts).map(|pause| pause.until).min()
    }
}
