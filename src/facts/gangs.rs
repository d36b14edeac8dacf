//! The pods of each gang: the runs that have started, and the waves that are to start next.
//!
//! A *run* is pods that started together. Each names its run in an annotation, so nothing depends on finished pods
//! being kept. The watch of all pods leaves those out, so a second one follows the pods of gangs, to tell a member
//! that has succeeded from one that needs a replacement.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::asker::Asker;
use super::time_limits::later;
use super::{Change, Facts};
use crate::Name;
use crate::api::keys::digest;
use crate::hash::{HashMap, HashSet};
use crate::model::gang::{GangId, RunNote};
use crate::model::pod::Pod;
use crate::model::rank::Rank;
use crate::model::shape::Shape;

/// Seconds, unless one of its pools has `startSeconds`. It allows for volumes to be made.
const TO_BE_BOUND: u32 = 120;
/// A lost member's units are kept for this many seconds.
const FOR_A_REPLACEMENT: u32 = 120;

#[derive(Default)]
pub struct Gangs {
    by_id: HashMap<GangId, Gang>,
    /// By UID: the gangs of the pods that ask for nothing, such as a launcher.
    companions: HashMap<Name, GangId>,
    /// By UID: the gangs of the pods that the second watch last showed as holding units.
    running: HashMap<Name, GangId>,
    /// By UID: the holders that this process is preempting. The Eviction API leaves no sign on them of who did it.
    pub preempted: HashSet<Name>,
    /// Until the second watch has listed, no gang knows how many pods it needs.
    listed: bool,
}

#[derive(Default)]
struct Gang {
    waiting: BTreeSet<Rank>,
    runs: BTreeMap<Name, GangRun>,
    /// By UID: when each was created.
    companions: HashMap<Name, Timestamp>,
}

#[derive(Default)]
pub struct GangRun {
    id: Name,
    /// The most pods that it is known to have started with.
    size: u32,
    /// How many of those have yet to succeed. 0 once it is being evicted whole.
    left: u32,
    /// By UID.
    holding: BTreeSet<Name>,
    done: HashSet<Name>,
    /// By UID: the members that have gone, and have not been replaced.
    lost: BTreeMap<Name, Arc<Shape>>,
    /// When it last lost a member or began, as far as this process saw.
    changed_at: Timestamp,
    progress: Progress,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Progress {
    /// It began before this process did.
    #[default]
    Unknown,
    Starting,
    /// All its pods have been seen bound.
    Whole,
}

/// Pods that are to start together.
pub struct Wave<'a> {
    /// The run that they begin or join.
    pub run: Name,
    pub size: u32,
    pub joins_a_run: bool,
    pub pods: Vec<&'a Asker>,
    /// The shapes of those that hold units already, with whose choice of alternatives these must agree.
    pub fellows: Vec<&'a Shape>,
    /// The shapes of the run's lost pods that have no replacement yet, and until when their units are kept.
    pub vacancies: Vec<Arc<Shape>>,
    pub kept_until: Timestamp,
}

impl Gangs {
    pub fn ids(&self) -> impl Iterator<Item = &GangId> {
        self.by_id.keys()
    }

    pub fn runs(&self, id: &GangId) -> impl Iterator<Item = &GangRun> + use<'_> {
        self.by_id.get(id).into_iter().flat_map(|gang| gang.runs.values())
    }
}

impl GangRun {
    pub fn id(&self) -> &Name {
        &self.id
    }

    /// Berth has evicted one of its pods in order to evict them all.
    pub fn is_broken(&self) -> bool {
        self.left == 0
    }

    /// What its pods' annotations should come to.
    pub fn note(&self) -> RunNote {
        RunNote { id: self.id.clone(), size: self.left }
    }

    fn missing(&self) -> usize {
        (self.left as usize).saturating_sub(self.holding.len())
    }

    /// The member has ended, and needs no replacement.
    fn finish(&mut self, uid: &Name) {
        let was_a_member = self.holding.remove(uid) | self.lost.remove(uid).is_some();
        if self.done.insert(uid.clone()) && !self.is_broken() {
            let left = (self.left - u32::from(was_a_member)).min(self.size.saturating_sub(self.done.len() as u32));
            self.left = left.max(self.holding.len() as u32).max(1);
        }
    }
}

impl Facts {
    /// `old` is the pod as it was. It is the same as `pod` if that has gone.
    pub(super) fn follow_member(&mut self, pod: &Asker, old: Option<&Asker>) {
        let (Some(id), uid) = (&pod.shape.gang, &pod.object.uid) else { return };
        let (exists, now) = (self.pods.get(uid).is_some(), crate::clock::now());
        let has_had_its_time = self.time_is_up_at(pod).is_some_and(|end| end <= now);
        let is_evicted_whole = pod.is_evicted_whole() || self.gangs.preempted.contains(uid);
        let gang = self.gangs.by_id.entry(id.clone()).or_default();
        if let Some(old) = &old {
            gang.waiting.remove(&old.rank());
        }
        let note = pod.run_note().cloned().unwrap_or_default();
        if exists && pod.can_be_served() {
            gang.waiting.insert(pod.rank());
        } else if exists && pod.is_served() && !pod.terminating {
            let progress = if self.synced { Progress::Starting } else { Progress::Unknown };
            let new =
                || GangRun { id: note.id.clone(), left: note.size, changed_at: now, progress, ..GangRun::default() };
            let run = gang.runs.entry(note.id.clone()).or_insert_with(new);
            if !run.done.contains(uid) && run.holding.insert(uid.clone()) {
                run.lost.pop_first();
                // A pod that got its units with no note of its run stands for itself.
                run.left += u32::from(note.id.is_empty());
                run.size = run.size.max(note.size).max(run.left);
            }
        } else if let Some(run) = gang.runs.get_mut(&note.id).filter(|run| run.holding.contains(uid) || pod.is_served())
        {
            if is_evicted_whole {
                run.left = 0;
            }
            if has_had_its_time {
                run.finish(uid);
            } else if run.holding.remove(uid) {
                run.lost.insert(uid.clone(), pod.shape.clone());
                run.changed_at = now;
            }
        }
        self.note_gang(id);
    }

    /// A pod that asks for nothing is no waiter, but it is one of the gang's size.
    pub(super) fn follow_companion(&mut self, uid: &Name, pod: Option<&Pod>) {
        let present = pod.filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let found = present.and_then(|pod| Some((GangId::of(pod).ok()??, pod.metadata.creation_timestamp?)));
        let id = match found {
            Some(_) if self.gangs.companions.contains_key(uid) => return,
            Some((id, created)) => {
                self.gangs.companions.insert(uid.clone(), id.clone());
                self.gangs.by_id.entry(id.clone()).or_default().companions.insert(uid.clone(), created);
                id
            }
            None => {
                let Some(id) = self.gangs.companions.remove(uid) else { return };
                self.gangs.by_id.entry(id.clone()).or_default().companions.remove(uid);
                id
            }
        };
        self.note_gang(&id);
    }

    pub(super) fn companions(&self) -> impl Iterator<Item = &Name> {
        self.gangs.companions.keys()
    }

    fn note_gang(&mut self, id: &GangId) {
        if let Some(gang) = self.gangs.by_id.get_mut(id) {
            // Its first pod may succeed before the next is bound, and the rest would then be too few to start.
            let awaits_the_rest = |run: &GangRun| {
                let began_with = |rank: &Rank| rank.created <= run.changed_at;
                run.progress == Progress::Starting
                    && !run.is_broken()
                    && run.done.len() + run.lost.len() < run.size as usize
                    && run.lost.keys().all(|uid| self.gangs.running.contains_key(uid))
                    && gang.waiting.first().is_some_and(began_with)
            };
            gang.runs.retain(|_, run| !run.holding.is_empty() || awaits_the_rest(run));
            for run in gang.runs.values_mut().filter(|run| run.progress != Progress::Whole && run.missing() == 0) {
                if run.holding.iter().all(|uid| self.pods.get(uid).is_some_and(Asker::is_bound)) {
                    run.progress = Progress::Whole;
                }
            }
            if gang.waiting.is_empty() && gang.runs.is_empty() && gang.companions.is_empty() {
                self.gangs.by_id.remove(id);
            }
        }
        self.note(Change::Gang(id.clone()));
    }

    /// From the second watch.
    pub fn apply_gang_pod(&mut self, pod: &Pod) {
        let (Ok(Some(id)), uid) = (GangId::of(pod), &pod.metadata.uid) else { return };
        let is_served = pod.is_served();
        let stays = is_served && pod.metadata.deletion_timestamp.is_none();
        match stays && !pod.is_finished() {
            true => self.gangs.running.insert(uid.clone(), id.clone()),
            false => self.gangs.running.remove(uid),
        };
        let note = RunNote::of(pod).unwrap_or_default();
        let Some(run) =
            self.gangs.by_id.get_mut(&id).and_then(|gang| gang.runs.get_mut(&note.id)).filter(|_| is_served)
        else {
            return;
        };
        // Here a note comes after the success that it tells of, so that none counts twice.
        if !note.id.is_empty() {
            (run.size, run.left) = (run.size.max(note.size), run.left.min(note.size));
        }
        if stays && pod.status.phase == "Succeeded" {
            run.finish(uid);
        }
        self.note_gang(&id);
    }

    pub fn remove_gang_pod(&mut self, uid: &Name) {
        self.gangs.running.remove(uid).iter().for_each(|id| self.note_gang(id));
    }

    pub fn retain_gang_pods(&mut self, listed: impl Fn(&str) -> bool) {
        self.gangs.running.retain(|uid, _| listed(uid));
        self.gangs.listed = true;
        Vec::from_iter(self.gangs.ids().cloned()).iter().for_each(|id| self.note_gang(id));
    }

    pub fn run_of(&self, pod: &Asker) -> Option<&GangRun> {
        let run = self.gangs.by_id.get(pod.shape.gang.as_ref()?)?.runs.get(pod.run_note().map_or("", |note| &note.id));
        run.filter(|run| run.holding.contains(&pod.object.uid))
    }

    pub fn pods_of_run<'a>(&'a self, run: &'a GangRun) -> impl Iterator<Item = &'a Asker> {
        run.holding.iter().filter_map(|uid| self.pods.get(uid))
    }

    /// The oldest pods that wait go to the runs that lack any. Once there are enough more, those are the next wave.
    pub fn waves(&self, id: &GangId, now: Timestamp) -> Vec<Wave<'_>> {
        let Some(gang) = self.gangs.by_id.get(id) else { return Vec::new() };
        // Before the second watch has listed, none may start, but what a run lacks is kept for it.
        let mut waiting =
            gang.waiting.iter().filter(|_| self.gangs.listed).filter_map(|rank| self.pods.get(&rank.object.uid));
        let mut waves = Vec::new();
        for run in gang.runs.values().filter(|run| run.missing() > 0) {
            let pods = Vec::from_iter(waiting.by_ref().take(self.replaceable(run)));
            let (kept_until, holder) = (later(run.changed_at, FOR_A_REPLACEMENT), self.pods_of_run(run).next());
            // One that is still ending has its units.
            let ending = run.lost.keys().filter(|uid| self.pods.get(uid).is_some()).count();
            let shapes = run.lost.values().chain(holder.map(|pod| &pod.shape).into_iter().cycle()).cloned();
            let vacant = if now < kept_until { run.missing().saturating_sub(pods.len() + ending) } else { 0 };
            let vacancies = shapes.take(vacant).collect();
            let (fellows, size) = (self.choices_in(run), run.left);
            waves.push(Wave { run: run.id.clone(), size, joins_a_run: true, pods, fellows, vacancies, kept_until });
        }
        let (present, needed) = self.waiting_and_needed(id);
        let pods = Vec::from_iter(waiting.take(if present >= needed { needed } else { 0 }));
        if let Some(first) = pods.first() {
            let ids = std::iter::successors(Some(digest(&*first.object.uid, 12)), |last| Some(digest(last, 12)));
            let run = ids.map(Name::from).find(|run| !gang.runs.contains_key(run)).unwrap_or_default();
            waves.push(Wave {
                run,
                size: needed as u32,
                joins_a_run: false,
                pods,
                fellows: Vec::new(),
                vacancies: Vec::new(),
                kept_until: now,
            });
        }
        waves
    }

    /// One shape for each choice of alternatives that its pods have made.
    fn choices_in<'a>(&'a self, run: &'a GangRun) -> Vec<&'a Shape> {
        let shapes = self.pods_of_run(run).map(|pod| pod.shape.as_ref()).filter(|shape| !shape.chosen.is_empty());
        BTreeMap::from_iter(shapes.map(|shape| ((&shape.chosen, &shape.alternatives), shape))).into_values().collect()
    }

    /// A pod that only the first watch has seen go may have succeeded.
    fn replaceable(&self, run: &GangRun) -> usize {
        let is_in_doubt = |uid: &&Name| self.gangs.running.contains_key(*uid) && self.pods.get(uid).is_none();
        run.missing().saturating_sub(run.lost.keys().filter(is_in_doubt).count())
    }

    /// For the next wave: how many pods wait, and how many must start together.
    pub fn waiting_and_needed(&self, id: &GangId) -> (usize, usize) {
        let Some(gang) = self.gangs.by_id.get(id) else { return (0, id.size as usize) };
        let replacements = gang.runs.values().map(|run| self.replaceable(run)).sum();
        let first = gang.waiting.iter().nth(replacements).and_then(|rank| self.pods.get(&rank.object.uid));
        let rest = first.and_then(Asker::run_note).filter(|note| note.id.is_empty() && note.size > 0);
        let began = gang.runs.values().filter_map(|run| self.pods_of_run(run).next()?.served_at()).max();
        let companions = gang.companions.values().filter(|created| began.is_none_or(|began| **created > began.time()));
        let needed = rest.map_or(id.size, |note| note.size.min(id.size)) as usize;
        (gang.waiting.len().saturating_sub(replacements), needed.saturating_sub(companions.count()).max(1))
    }

    /// If none of the gang's pods runs and too few wait: the first of those, and how many companions they have.
    pub fn stranded(&self, id: &GangId) -> Option<(&Asker, u32)> {
        let gang = self.gangs.by_id.get(id).filter(|gang| self.gangs.listed && gang.runs.is_empty())?;
        let (waiting, needed) = self.waiting_and_needed(id);
        let first = self.pods.get(&gang.waiting.first()?.object.uid).filter(|_| waiting < needed)?;
        Some((first, gang.companions.len() as u32))
    }

    /// Its pods hold units while some that were to start with them have no node.
    pub fn is_in_part(&self, id: &GangId, run: &GangRun) -> bool {
        let pods = || self.pods_of_run(run);
        let waiting = self.gangs.by_id.get(id).and_then(|gang| gang.waiting.first()).filter(|_| run.missing() > 0);
        let mut unbound =
            pods().filter(|pod| !pod.is_bound()).map(|pod| pod.created).chain(waiting.map(|rank| rank.created));
        let choices = self.choices_in(run);
        match run.progress {
            _ if !self.gangs.listed => false,
            // Two replicas have started it at once, each in another way.
            _ if choices.iter().any(|one| choices.iter().any(|other| !one.agrees_with(other))) => true,
            Progress::Whole => false,
            Progress::Starting => true,
            // A replacement came later, and the others do not wait for it.
            Progress::Unknown => {
                let began = pods().filter_map(Asker::served_at).min();
                began.is_some_and(|began| unbound.any(|created| created <= began.time()))
            }
        }
    }

    /// For how many seconds a run may be in part.
    pub fn start_limit_of(&self, run: &GangRun) -> Option<u32> {
        let shape = &self.pods_of_run(run).next()?.shape;
        let pools = self.pools_of(shape);
        let specs = pools.iter().filter_map(|pool| Some(&self.pools.get(pool)?.spec));
        let limits = specs.filter_map(|spec| {
            if shape.is_nodeless() || spec.start_seconds.is_some() { spec.start_limit() } else { Some(TO_BE_BOUND) }
        });
        limits.min()
    }
}
