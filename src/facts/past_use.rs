//! What each team has used of a pool with `halfLifeSeconds`.
//!
//! A team's figure is brought up to date just before what it holds changes. In between it follows from that alone.

use std::f64::consts::LN_2;

use jiff::Timestamp;

use super::Facts;
use super::pool::PoolEntry;
use super::usage::Usage;
use crate::Name;
use crate::api::hold::HoldSpec;
use crate::api::shares::{MOST_PAST_USERS, PastUse, TeamUse};
use crate::api::team;
use crate::hash::HashMap;

#[derive(Debug)]
pub struct Fading {
    half_life: f64,
    /// By team: its unit-seconds, and when it had those.
    known: HashMap<Name, (f64, Timestamp)>,
    /// Any other team had none then.
    since: Timestamp,
    changed_at: Timestamp,
}

impl Fading {
    fn new(half_life: u32, PastUse { at, teams }: &PastUse) -> Self {
        let known = teams.iter().map(|each| (each.team.clone(), (each.unit_seconds as f64, *at))).collect();
        Self { half_life: half_life.into(), known, since: *at, changed_at: *at }
    }

    /// What one unit comes to, if it has been held for ever.
    fn memory_seconds(&self) -> f64 {
        self.half_life / LN_2
    }

    /// Of a team that holds so many units.
    pub fn unit_seconds(&self, team: &str, held: i64, now: Timestamp) -> f64 {
        let (before, at) = self.known.get(team).copied().unwrap_or((0.0, self.since));
        let faded = -(-now.duration_since(at).as_secs_f64().max(0.0) / self.memory_seconds()).exp_m1();
        before + (held as f64 * self.memory_seconds() - before) * faded
    }

    fn settle(&mut self, team: &Name, usage: &Usage, now: Timestamp) {
        self.changed_at = now.max(self.changed_at);
        let figure = self.unit_seconds(team, usage.used_by(team), self.changed_at);
        self.known.insert(team.clone(), (figure, self.changed_at));
    }

    fn at(&self, at: Timestamp, usage: &Usage) -> PastUse {
        let idle = self.known.keys().filter(|team| usage.used_by(team) == 0).map(|team| (team, 0));
        let figure = |(team, held): (&Name, i64)| TeamUse {
            team: team.clone(),
            unit_seconds: self.unit_seconds(team, held, at).round() as i64,
        };
        let mut teams = Vec::from_iter(usage.teams().chain(idle).map(figure).filter(|each| each.unit_seconds > 0));
        teams.sort_unstable_by(|a, b| (b.unit_seconds, &a.team).cmp(&(a.unit_seconds, &b.team)));
        teams.truncate(MOST_PAST_USERS);
        PastUse { at, teams }
    }
}

impl PoolEntry {
    /// For its status. It stays the same for as long as the holders do.
    pub fn past_use_to_store(&self) -> Option<PastUse> {
        self.past_use.as_ref().map(|fading| fading.at(fading.changed_at, &self.usage))
    }

    /// By team: the units that it has held on average, with recent times counting most.
    pub fn past_units(&self, now: Timestamp) -> Option<HashMap<Name, f64>> {
        let fading = self.past_use.as_ref()?;
        let teams = fading.at(now, &self.usage).teams.into_iter();
        Some(teams.map(|each| (each.team, each.unit_seconds as f64 / fading.memory_seconds())).collect())
    }

    /// Takes over the past use of the entry that it replaces, or else that of its status.
    pub(super) fn recall_past_use(&mut self, old: Option<&Self>, now: Timestamp) {
        let Some(half_life) = self.spec.half_life_seconds else { return };
        let known = old.and_then(|old| Some(old.past_use.as_ref()?.at(now, &old.usage)));
        let past = known.or_else(|| self.status.past_use.clone()).unwrap_or(PastUse { at: now, teams: Vec::new() });
        let mut fading = Fading::new(half_life, &past);
        // A new Team starts with what its namespaces have used, or making one would wipe their slate.
        let mut new: HashMap<Name, f64> = HashMap::default();
        for each in past.teams.iter().filter(|each| team::name_in(&each.team).is_none()) {
            for team in self.spec.lineage(&each.team).filter(|team| !fading.known.contains_key(*team)) {
                *new.entry(team.clone()).or_default() += each.unit_seconds as f64;
            }
        }
        fading.known.extend(new.into_iter().map(|(team, figure)| (team, (figure, past.at))));
        self.past_use = Some(fading);
    }
}

impl Facts {
    /// When what is being applied happened. `None` during the first lists, which tell of the past.
    pub(super) fn time_of_change(&self) -> Option<Timestamp> {
        self.replay_time.or_else(|| self.synced.then(crate::clock::now))
    }

    /// The usage of the Hold's pool, which the caller is about to change by that Hold.
    pub(super) fn usage_to_change(&mut self, hold: &HoldSpec) -> Option<&mut Usage> {
        let now = self.time_of_change();
        let PoolEntry { past_use, usage, spec, .. } = self.pools.get_mut(&hold.pool)?;
        if let Some((fading, now)) = past_use.as_mut().zip(now) {
            usage.teams_of(hold).into_iter().for_each(|team| fading.settle(team, usage, now));
            if fading.known.len() > 4 * MOST_PAST_USERS {
                *fading = Fading::new(spec.half_life_seconds?, &fading.at(now, usage));
            }
        }
        Some(usage)
    }
}
