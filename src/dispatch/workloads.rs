//! Kueue's Workloads in the line.
//!
//! A Workload waits as one request of pods that do not exist yet. At its turn the check turns `Ready`, and from then on
//! its pods go first, and units are kept for those that are missing. All of that is read from the Workload itself.

use smol_str::format_smolstr;

use super::waiter::Stage;
use super::{Alarm, Dispatcher, Signal, Urgency};
use crate::Name;
use crate::facts::Facts;
use crate::facts::asker::{Asker, LastTry};
use crate::facts::workloads::{PodLot, Vacancies};
use crate::hash::{HashMap, HashSet};
use crate::model::kueue::{CheckState, CheckStatus};
use crate::plan::{Request, Seat, Who};

/// Of those that ask for units, in one Workload.
pub(super) const MOST_PODS: u64 = 4_096;
/// Each of a Workload's pods looks through them all.
const MOST_SEATS_KEPT: usize = 64;

#[derive(Default)]
pub(super) struct WorkloadRequests {
    /// The UIDs of those that wait and have quota.
    with_quota: HashSet<Name>,
    /// The UIDs of those whose pods could start by evicting.
    pub preemptors: HashSet<Name>,
    /// By UID: the first seats with which each was last called.
    pub seats: HashMap<Name, Vec<Seat>>,
}

impl Dispatcher {
    pub(super) fn follow_workload(&mut self, uid: &Name, facts: &Facts) {
        let (workload, now) = (facts.workloads.get(uid), crate::clock::now());
        let waiting = workload.filter(|it| facts.workloads.check_of(it).is_some_and(is_open));
        let lots = waiting.map(|it| facts.lots_of(it)).filter(|lots| pods_in(lots) <= MOST_PODS);
        match waiting.zip(lots).and_then(|(it, lots)| Request::of_workload(facts, it, &lots)) {
            Some(request) => self.join(request, facts),
            None => self.dismiss(uid, false),
        }
        let has_quota = self.get(uid).and(waiting).is_some_and(|it| it.quota_since.is_some());
        let with_quota = &mut self.workloads.with_quota;
        if !has_quota {
            with_quota.remove(uid);
        } else if with_quota.insert(uid.clone()) {
            // It may have missed a turn for want of quota.
            let paused = self.get_mut(uid).filter(|waiter| waiter.is_paused());
            paused.into_iter().for_each(|waiter| waiter.stage = Stage::Waiting);
        }
        self.disturb_for(uid, Urgency::Soon);

        if workload.is_none() {
            self.workloads.seats.remove(uid);
        }
        // Nothing is kept for a pod that no node will take.
        let is_there =
            |pod: &Asker| pod.is_served() || pod.last_try == LastTry::Elsewhere || self.get(&pod.object.uid).is_some();
        let vacancies = facts.vacancies_of(uid, is_there);
        let vacancies = vacancies.filter(|it| now < it.kept_until && pods_in(&it.lots) <= MOST_PODS);
        let id = format_smolstr!("{uid}/vacant");
        let request = workload
            .zip(vacancies.as_ref())
            .and_then(|(it, vacancies)| Request::kept_for(facts, it, &id, vacancies, now));
        match request.zip(vacancies) {
            Some((request, Vacancies { kept_until, .. })) => {
                self.disturb(&request.pools, Urgency::Soon);
                self.join(request, facts);
                self.due.push((kept_until.duration_since(now).unsigned_abs(), Alarm::Workload(uid.clone())));
            }
            None => {
                let pools = self.line.remove(&id).map(|request| request.pools).unwrap_or_default();
                self.disturb(&pools, Urgency::BeforeNextAnswer);
            }
        }
    }

    /// Whether a pool needs a node decides the shape in which they wait.
    pub(super) fn follow_workloads_of(&mut self, pool: &Name, facts: &Facts) {
        let asks_it = |uid: &&Name| self.line.get(uid).is_some_and(|request| request.pools.contains(pool));
        let uids = Vec::from_iter(facts.workloads.all().map(|it| &it.object.uid).filter(asks_it));
        uids.into_iter().for_each(|uid| self.review_workload(uid, facts));
    }

    /// Something that it asks for has changed.
    pub(super) fn review_workload(&mut self, uid: &Name, facts: &Facts) {
        self.follow_workload(uid, facts);
        self.signal(Signal::Answer(uid.clone()));
    }

    pub(super) fn remember_seats(&mut self, request: &Name, seats: &[Seat]) {
        if self.get(request).is_some_and(|waiter| waiter.who == Who::Workload) {
            self.workloads.seats.insert(request.clone(), seats.iter().take(MOST_SEATS_KEPT).cloned().collect());
        }
    }

    /// A Workload evicts nobody. It is let through, and its pods do that.
    pub fn let_workloads_preempt(&mut self, uids: HashSet<Name>) {
        let old = std::mem::replace(&mut self.workloads.preemptors, uids.clone());
        uids.difference(&old).for_each(|uid| self.signal(Signal::Answer(uid.clone())));
    }
}

fn is_open(check: &CheckStatus) -> bool {
    matches!(check.state, CheckState::Pending | CheckState::Retry)
}

pub(super) fn pods_in(lots: &[PodLot]) -> u64 {
    lots.iter().map(|(_, count)| u64::from(*count)).sum()
}
