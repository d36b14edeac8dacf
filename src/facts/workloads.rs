//! Kueue's Workloads, and which pods may use the units of one that Berth has let through.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::asker::Asker;
use super::give_ups::GiveUp;
use super::time_limits::later;
use super::{Change, Facts};
use crate::Name;
use crate::hash::{HashMap, HashSet};
use crate::model::kueue::{AdmissionCheck, CONTROLLER, CheckState, CheckStatus, Workload};
use crate::model::shape::Shape;

/// Units are kept for this many seconds for a pod that has yet to come.
const FOR_A_POD: u32 = 120;

#[derive(Default)]
pub struct Workloads {
    /// By UID. Those that are over are left out.
    all: HashMap<Name, QueuedWorkload>,
    /// The UID of each owner's Workload.
    of_owners: HashMap<Name, Name>,
    /// The UIDs of each asker's owner and of the asker.
    owned: BTreeSet<(Name, Name)>,
    /// Berth's AdmissionChecks, by name.
    pub checks: HashMap<Name, AdmissionCheck>,
}

pub struct QueuedWorkload {
    pub workload: Workload,
    /// When it was let through or last lost a pod, as far as this process saw.
    changed_at: Timestamp,
    /// The UIDs of its first pods, which stand for its wait. Later ones have not waited with it.
    first_pods: HashSet<Name>,
}

/// So many pods of one shape.
pub type PodLot = (Arc<Shape>, u32);

/// The pods that a Workload may yet make, once it has been let through.
pub struct Vacancies {
    pub lots: Vec<PodLot>,
    pub kept_until: Timestamp,
    /// A pod that comes later waits like any other.
    pub grant_ends: Timestamp,
}

impl Workloads {
    pub fn get(&self, uid: &str) -> Option<&Workload> {
        self.all.get(uid).map(|each| &each.workload)
    }

    pub fn all(&self) -> impl Iterator<Item = &Workload> {
        self.all.values().map(|each| &each.workload)
    }

    pub fn owned_by(&self, uid: &str) -> Option<&Workload> {
        self.get(self.of_owners.get(uid)?)
    }

    pub fn of_pod(&self, pod: &Asker) -> Option<&Workload> {
        self.owned_by(&pod.object.uid).or_else(|| self.owned_by(&pod.owner))
    }

    /// The entry that Berth answers, if the Workload's queue has Berth's check.
    pub fn check_of<'w>(&self, workload: &'w Workload) -> Option<&'w CheckStatus> {
        workload.checks.iter().find(|check| self.checks.contains_key(&check.name))
    }

    /// When Berth let it through, if it has had quota ever since.
    pub fn granted_at(&self, workload: &Workload) -> Option<Timestamp> {
        let check = self.check_of(workload).filter(|check| check.state == CheckState::Ready)?;
        workload.quota_since.map(|_| check.since)
    }
}

impl Facts {
    pub fn apply_admission_check(&mut self, check: AdmissionCheck) {
        let name = check.metadata.name.clone();
        if check.spec.controller_name != CONTROLLER {
            return self.remove_admission_check(&name);
        }
        if self.workloads.checks.insert(name.clone(), check).is_none() {
            self.review_workloads();
        }
        self.note(Change::AdmissionCheck(name));
    }

    pub fn remove_admission_check(&mut self, name: &str) {
        if self.workloads.checks.remove(name).is_some() {
            self.review_workloads();
        }
    }

    fn review_workloads(&mut self) {
        Vec::from_iter(self.workloads.all.keys().cloned()).iter().for_each(|uid| self.share_out(uid));
    }

    pub fn apply_workload(&mut self, workload: Workload) {
        let (uid, now) = (workload.object.uid.clone(), crate::clock::now());
        if workload.is_over {
            return self.remove_workload(&uid);
        }
        let old = self.workloads.all.remove(&uid);
        old.iter().for_each(|old| self.forget_owners(&old.workload));
        for owner in &workload.owners {
            // A Job that grows has a second Workload while the first runs on.
            let is_taken = self.workloads.owned_by(&owner.uid).is_some_and(|other| other.is_admitted);
            if !is_taken || workload.is_admitted {
                self.workloads.of_owners.insert(owner.uid.clone(), uid.clone());
            }
        }
        let goes_on =
            |old: &QueuedWorkload| self.workloads.granted_at(&old.workload) == self.workloads.granted_at(&workload);
        let (changed_at, first_pods) =
            old.filter(goes_on).map_or((now, HashSet::default()), |old| (old.changed_at, old.first_pods));
        self.workloads.all.insert(uid.clone(), QueuedWorkload { workload, changed_at, first_pods });
        self.share_out(&uid);
    }

    pub fn remove_workload(&mut self, uid: &Name) {
        let Some(QueuedWorkload { workload, .. }) = self.workloads.all.remove(uid) else { return };
        self.forget_owners(&workload);
        self.note_if_workload_gave_up(&workload);
        let granted = self.pods_of_workload(&workload).filter(|pod| pod.is_granted).cloned();
        Vec::from_iter(granted).into_iter().for_each(|pod| self.revise_pod(Asker { is_granted: false, ..pod }));
        self.note(Change::Workload(uid.clone()));
    }

    fn forget_owners(&mut self, workload: &Workload) {
        for owner in &workload.owners {
            if self.workloads.of_owners.get(&owner.uid) == Some(&workload.object.uid) {
                self.workloads.of_owners.remove(&owner.uid);
            }
        }
    }

    fn note_if_workload_gave_up(&mut self, workload: &Workload) {
        let has_waited = self.workloads.check_of(workload).is_some_and(|check| check.errand().is_some());
        for set in workload.pod_sets.iter().filter(|_| has_waited) {
            for (pool, units) in &set.shape.units {
                self.note(Change::GaveUp(Box::new(GiveUp {
                    pool: pool.clone(),
                    units: units.saturating_mul(set.count),
                    namespace: workload.object.namespace.clone(),
                    labels: Default::default(),
                    priority: workload.priority,
                    since: workload.created,
                    selector: set.shape.selector_of(pool).into(),
                    limit: set.shape.hold_seconds,
                })));
            }
        }
    }

    /// `old` is the pod as it was, and `new` as it is. Either may be missing.
    pub(super) fn follow_owned(&mut self, old: Option<&Asker>, new: Option<&Asker>) {
        let key = |pod: &Asker| (pod.owner.clone(), pod.object.uid.clone());
        let has_moved = old.map(|pod| (&pod.owner, pod.terminating)) != new.map(|pod| (&pod.owner, pod.terminating));
        if has_moved {
            if let Some(old) = old {
                self.workloads.owned.remove(&key(old));
            }
            self.workloads.owned.extend(new.filter(|pod| !pod.owner.is_empty()).map(key));
        }
        let workloads = old.into_iter().chain(new).filter_map(|pod| self.workloads.of_pod(pod));
        for uid in BTreeSet::from_iter(workloads.map(|workload| workload.object.uid.clone())) {
            if !has_moved {
                self.note(Change::Workload(uid));
                continue;
            }
            if let Some(queued) = self.workloads.all.get_mut(&uid).filter(|_| old.is_some_and(Asker::is_served)) {
                queued.changed_at = crate::clock::now();
            }
            self.share_out(&uid);
        }
    }

    /// A warning, if Kueue has started it though it may have to wait for Berth.
    pub fn lacks_a_check(&self, workload: &Workload) -> Option<String> {
        let is_unchecked =
            workload.is_admitted && !workload.counts_units && self.workloads.check_of(workload).is_none();
        (is_unchecked && !self.lots_of(workload).is_empty()).then(|| {
            format!(
                "Kueue has started it without asking Berth, and evicts all its pods if one waits too long for units. \
                 Add the AdmissionCheck {} to the admissionChecksStrategy of ClusterQueue {}",
                self.workloads.checks.keys().min().map_or("berth", |name| name),
                workload.queue
            )
        })
    }

    /// Those that ask for units.
    pub fn pods_of_workload<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Asker> {
        let uids = workload.owners.iter().flat_map(|owner| {
            let from = self.workloads.owned.range((owner.uid.clone(), Name::default())..);
            from.take_while(|(each, _)| *each == owner.uid).map(|(_, pod)| pod).chain([&owner.uid])
        });
        uids.filter_map(|uid| self.pods.get(uid)).filter(|pod| pod.object.namespace == workload.object.namespace)
    }

    /// What it asks for. Of pods that Kueue queues themselves, it copies no annotations.
    pub fn lots_of(&self, workload: &Workload) -> Vec<PodLot> {
        if !workload.is_owned_by_pods() {
            let sets = workload.pod_sets.iter().filter(|set| set.count > 0);
            return sets.map(|set| (self.with_times_of_series(&set.shape), set.count)).collect();
        }
        let (mut lots, mut places) = (Vec::<PodLot>::new(), BTreeMap::new());
        for pod in self.pods_of_workload(workload).filter(|pod| !pod.terminating) {
            let at = *places.entry(Arc::as_ptr(&pod.shape)).or_insert(lots.len());
            lots.extend((at == lots.len()).then(|| (pod.shape.clone(), 0)));
            lots[at].1 += 1;
        }
        lots
    }

    /// The webhook gives a pod that names a recurring booking the next time of it.
    fn with_times_of_series(&self, shape: &Arc<Shape>) -> Arc<Shape> {
        let time_of = |name: &Name| {
            let series = self.claims.get(&shape.namespace, name).filter(|claim| claim.spec.repeat.is_some())?;
            Some(self.claims.times_of(series).first()?.metadata.name.clone())
        };
        let claims = BTreeSet::from_iter(shape.claims.iter().map(|name| time_of(name).unwrap_or(name.clone())));
        if claims.iter().eq(&shape.claims) {
            return shape.clone();
        }
        let ways = shape.ways.iter().map(|way| self.with_times_of_series(way)).collect();
        Arc::new(Shape { claims: claims.into_iter().collect(), ways, ..Shape::clone(shape) })
    }

    /// Besides the pods that `are_there`.
    pub fn vacancies_of(&self, uid: &str, are_there: impl Fn(&Asker) -> bool) -> Option<Vacancies> {
        let QueuedWorkload { workload, changed_at, first_pods } = self.workloads.all.get(uid)?;
        let mut lots = self.lots_of(workload);
        let has_begun = first_pods.len() >= lots.iter().map(|(_, count)| *count as usize).sum();
        let grant_ends = self.grant_ends(workload, &lots)?;
        let until = later(*changed_at, FOR_A_POD).min(grant_ends);
        for pod in self.pods_of_workload(workload).filter(|pod| pod.is_granted && are_there(pod)) {
            take_a_place(&mut lots, pod);
        }
        // Units for one step have gone to others by the time that the next pod comes.
        lots.retain(|(shape, count)| *count > 0 && (!has_begun || shape.for_one_step.is_empty()));
        Some(Vacancies { lots, kept_until: until, grant_ends })
    }

    /// The last time at which another pod of its Workload may take over a unit from this one.
    pub fn passed_on_until(&self, pod: &Asker) -> Option<Timestamp> {
        let workload = (pod.is_granted && pod.shape.for_one_step.is_empty()).then(|| self.workloads.of_pod(pod))??;
        // Pods that Kueue queues themselves have no successors.
        (!workload.is_owned_by_pods()).then(|| self.grant_ends(workload, &self.lots_of(workload)))?
    }

    /// A Job could otherwise pass its units from pod to pod for longer than a pool lets anyone hold them.
    fn grant_ends(&self, workload: &Workload, lots: &[PodLot]) -> Option<Timestamp> {
        let since = self.workloads.granted_at(workload)?;
        let pools = lots.iter().flat_map(|(shape, _)| self.pools_of(shape));
        let limit = pools.filter_map(|pool| self.pools.get(&pool)?.spec.max_hold_seconds).min();
        Some(limit.map_or(Timestamp::MAX, |limit| later(since, limit)))
    }

    /// Gives its places to as many of its pods as it has asked for, and to none that asks for anything else.
    fn share_out(&mut self, uid: &Name) {
        let Some(QueuedWorkload { workload, first_pods, .. }) = self.workloads.all.get(uid) else { return };
        let (mut lots, mut first_pods) = (self.lots_of(workload), first_pods.clone());
        let (size, ends) = (lots.iter().map(|(_, count)| *count as usize).sum(), self.grant_ends(workload, &lots));
        let mut pods = Vec::from_iter(self.pods_of_workload(workload));
        pods.sort_by_key(|pod| (!pod.is_served(), !pod.is_granted, pod.age_order()));
        let mut revised = Vec::new();
        for pod in pods {
            let is_granted =
                !pod.terminating && ends.is_some_and(|ends| pod.created < ends) && take_a_place(&mut lots, pod);
            if (is_granted || workload.counts_units) && first_pods.len() < size {
                first_pods.insert(pod.object.uid.clone());
            }
            let asked_at = if first_pods.contains(&pod.object.uid) { workload.created } else { pod.created };
            let priority = if is_granted { workload.priority } else { pod.priority };
            let asked_at = asked_at.min(pod.created);
            if (is_granted, asked_at, priority) != (pod.is_granted, pod.asked_at, pod.priority) {
                revised.push(Asker { is_granted, asked_at, priority, ..pod.clone() });
            }
        }
        self.workloads.all.get_mut(uid).into_iter().for_each(|queued| queued.first_pods = first_pods.clone());
        revised.into_iter().for_each(|pod| self.revise_pod(pod));
        self.note(Change::Workload(uid.clone()));
    }
}

/// False if no lot that asks as the pod does has a place left.
fn take_a_place(lots: &mut [PodLot], pod: &Asker) -> bool {
    let open = lots.iter_mut().filter(|(shape, count)| *count > 0 && pod.shape.asks_as(shape));
    let nearest = open.min_by_key(|(shape, _)| shape.requests != pod.shape.requests);
    nearest.map(|(_, count)| *count -= 1).is_some()
}
