//! Gangs in the line. Of each, only the pods that are to start next are in it, and only once they all exist.

use std::time::Duration;

use tokio::time::Instant;

use super::{Alarm, Dispatcher, Urgency};
use crate::Name;
use crate::backoff::Backoff;
use crate::facts::Facts;
use crate::hash::{HashMap, HashSet};
use crate::model::gang::{GangId, RunNote};
use crate::plan::Request;

/// After it was evicted for having started in part.
const PAUSE: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(600) };
/// It outlasts a further try.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3_600);

#[derive(Default)]
pub(super) struct Gangs {
    /// By gang and ID.
    requests: HashMap<GangId, HashMap<Name, Wave>>,
    /// The IDs of the requests for which everything is set aside.
    called: HashSet<Name>,
    pauses: HashMap<GangId, Pause>,
}

struct Wave {
    note: RunNote,
    joins_a_run: bool,
}

struct Pause {
    failures: u32,
    until: Instant,
    lasts: bool,
}

impl Gangs {
    pub fn is_paused(&self, id: &GangId) -> bool {
        self.pauses.get(id).is_some_and(|pause| pause.lasts)
    }

    /// It has lately started only in part.
    pub fn has_failed(&self, id: &GangId) -> bool {
        self.pauses.contains_key(id)
    }

    pub fn joins_a_run(&self, id: &GangId, request: &str) -> bool {
        self.requests.get(id).and_then(|all| all.get(request)).is_some_and(|wave| wave.joins_a_run)
    }
}

impl Dispatcher {
    pub(super) fn follow_gang(&mut self, id: &GangId, facts: &Facts) {
        let (mut requests, mut waves, now) = (Vec::new(), HashMap::default(), crate::clock::now());
        for wave in facts.waves(id, now) {
            let of_pods = Request::of_wave(facts, id, &wave, self.gangs.called.contains(&wave.run));
            let vacancies = Request::of_vacancies(facts, id, &wave);
            if let Some(left) = vacancies.as_ref().and_then(|_| wave.kept_until.duration_since(now).try_into().ok()) {
                self.gangs_due.push((left, id.clone()));
            }
            for request in of_pods.into_iter().chain(vacancies) {
                let note = RunNote { id: wave.run.clone(), size: wave.size };
                waves.insert(request.id().clone(), Wave { note, joins_a_run: wave.joins_a_run });
                requests.push(request);
            }
        }
        let staying: HashSet<&Name> =
            requests.iter().flat_map(|request| &request.members).map(|member| &member.uid).collect();
        for old in self.gangs.requests.remove(id).unwrap_or_default().into_keys() {
            let members = self.line.get(&old).map(|request| request.members.clone()).unwrap_or_default();
            members
                .iter()
                .filter(|member| !staying.contains(&member.uid))
                .for_each(|member| self.dismiss(&member.uid, false));
            if !waves.contains_key(&old) {
                self.gangs.called.remove(&old);
                let pools = self.line.remove(&old).map(|request| request.pools).unwrap_or_default();
                self.disturb(&pools, Urgency::BeforeNextAnswer);
            }
        }
        requests.into_iter().for_each(|request| self.join(request, facts));
        self.gangs.requests.extend((!waves.is_empty()).then(|| (id.clone(), waves)));
    }

    /// A gang that is called goes before anyone else from then on, or it could be left in part.
    pub(super) fn call_gang(&mut self, id: &GangId, request: &Name, is_called: bool, facts: &Facts) {
        let changes =
            if is_called { self.gangs.called.insert(request.clone()) } else { self.gangs.called.remove(request) };
        if changes {
            self.follow_gang(id, facts);
        }
    }

    /// Whether this pod of a gang may take its units.
    pub fn gang_lets_go(&self, uid: &str) -> bool {
        self.is_underway(uid) || self.get(uid).is_some_and(|waiter| self.gangs.called.contains(&waiter.request))
    }

    /// What this pod of a gang is to say of its run.
    pub(super) fn run_note_for(&self, uid: &str) -> Option<&RunNote> {
        let waiter = self.get(uid)?;
        Some(&self.gangs.requests.get(waiter.shape.gang.as_ref()?)?.get(&waiter.request)?.note)
    }

    pub fn pause_gang(&mut self, id: &GangId, now: Instant) {
        let pause = self.gangs.pauses.entry(id.clone()).or_insert(Pause { failures: 0, until: now, lasts: false });
        if !std::mem::replace(&mut pause.lasts, true) {
            (pause.failures, pause.until) = (pause.failures.saturating_add(1), now + PAUSE.after(pause.failures));
            let until = pause.until;
            [until, until + FORGOTTEN_AFTER].into_iter().for_each(|time| self.set_alarm(time, Alarm::Gang(id.clone())));
            self.disturb_gang(id);
        }
    }

    /// Ends its pause, or the keeping of its lost members' units, if the time has come.
    pub(super) fn run_gangs_clock(&mut self, id: &GangId, facts: &Facts, now: Instant) {
        if let Some(pause) = self.gangs.pauses.get_mut(id) {
            pause.lasts = now < pause.until;
            if now >= pause.until + FORGOTTEN_AFTER {
                self.gangs.pauses.remove(id);
            }
        }
        self.follow_gang(id, facts);
        self.disturb_gang(id);
    }

    fn disturb_gang(&mut self, id: &GangId) {
        let requests =
            self.gangs.requests.get(id).into_iter().flat_map(HashMap::keys).filter_map(|id| self.line.get(id));
        let pools = Vec::from_iter(requests.flat_map(|request| request.pools.clone()));
        self.disturb(&pools, Urgency::BeforeNextAnswer);
    }
}
