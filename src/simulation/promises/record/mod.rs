//! What happened, as the checker asks about it. Names are unique across namespaces.

mod read;

use std::collections::BTreeMap;

use jiff::Timestamp;

/// Seconds since the record began.
pub type Time = f64;
pub const NEVER: Time = f64::INFINITY;
/// The host name of every seat that is used outside the cluster.
pub const DESKS: &str = "desks";
/// A Claim that keeps a pod's devices has the pod's name, so here it has this before it.
pub const KEPT_PREFIX: &str = "kept:";
/// On a Workload: the names that its first pods will have. They stand for it in the record, from when it is made.
pub const FIRST_PODS: &str = "first-pods";

#[derive(Default)]
pub struct Record {
    pub origin: Timestamp,
    pub end: Time,
    pub nodes: Vec<String>,
    /// By namespace or Team: the Team that it is part of.
    pub parents: BTreeMap<String, String>,
    pub pools: BTreeMap<String, Pool>,
    pub askers: BTreeMap<String, Asker>,
    /// By UID. One that has passed to a Claim is here twice.
    pub holds: BTreeMap<String, Hold>,
    /// One with a selector is here once for each device.
    pub taints: BTreeMap<String, Taint>,
    /// Holders' copies of their devices' Secrets, by UID.
    pub copies: BTreeMap<String, SecretCopy>,
    /// The Claims that repeat.
    pub repeats: BTreeMap<String, Repeat>,
    /// By pool: the seats out on each host, from each time on.
    pub readings: BTreeMap<String, Series<BTreeMap<String, u32>>>,
    /// When Berth was down.
    pub outages: Vec<(Time, Time)>,
    /// What admission refused, and why.
    pub refusals: Vec<(Time, String)>,
    pub answers: Vec<Answer>,
}

/// A workload changes no Pool's spec.
#[derive(Clone, Default)]
pub struct Pool {
    pub size: u32,
    /// Each with its model. Tokens have none.
    pub devices: Vec<(String, String)>,
    /// By device.
    pub benches: BTreeMap<String, String>,
    pub has_secrets: bool,
    pub per_node: bool,
    pub per_host: bool,
    pub assigns_first: bool,
    pub is_fair: bool,
    pub preempts: bool,
    pub has_outside: bool,
    /// By namespace or Team.
    pub shares: BTreeMap<String, Share>,
    pub half_life: Option<Time>,
    pub most_per_namespace: Option<u32>,
    pub limit: Option<Time>,
    /// The longest that a unit may rest.
    pub turnaround: Time,
    /// The least that its `collectSeconds` can be.
    pub collect: Time,
    pub states_collect: bool,
    pub min_run: Time,
    /// Its status asks for a Reading taken after this.
    pub wants_reading: Option<Time>,
}

#[derive(Clone, Copy)]
pub struct Share {
    pub weight: u32,
    pub guaranteed: u32,
    pub most: Option<u32>,
}

/// A pod or a Claim.
#[derive(Clone)]
pub struct Asker {
    pub name: String,
    pub uid: String,
    pub namespace: String,
    pub is_claim: bool,
    pub priority: i64,
    /// With all its alternatives, until it has got one.
    pub wants: Vec<Want>,
    /// The preferred one first.
    pub alternatives: Vec<Want>,
    /// The pool whose units it has for one step, and when that ended.
    pub step: Option<(String, Time)>,
    /// The name of the loan that it is part of, and whether that wants only one of its parts.
    pub part_of: Option<(String, bool)>,
    /// Its devices, and those of the rest of its loan, must be on one bench.
    pub same: bool,
    /// The pod has failed by itself, and asks to have its devices kept for this long.
    pub keeps: Option<Time>,
    /// For a Claim that Berth has made: the failed pod, or the Claim that repeats.
    pub made_for: String,
    /// A booking ends this long after its start, since no workload takes one up.
    pub lapses: Option<Time>,
    /// When the lab's owner asked for its end.
    pub called_in: Time,
    /// The Claim that the pod names.
    pub claim: Option<String>,
    /// The gang's name and size.
    pub gang: Option<(String, usize)>,
    /// The only node on which the pod can run.
    pub pin: Option<String>,
    /// Its own; for a Claim, as it first asked.
    pub limit: Option<Time>,
    pub grace: Time,
    pub is_loan: bool,
    /// When a booking begins.
    pub begins: Option<Time>,
    /// A booking's devices, while it is certain.
    pub booked: Series<Option<Vec<String>>>,
    pub expires: Series<Option<Time>>,
    /// When it began to ask: a Claim, by being Immediate.
    pub asked: Time,
    /// When Berth first marked it as a preemptor.
    pub marked: Time,
    /// For the first pods of a Workload: when Berth let that through.
    pub let_through: Option<Time>,
    /// When it got its units.
    pub started: Time,
    pub bound: Time,
    pub node: String,
    /// When it was told to stop, and the reason of its `DisruptionTarget` condition.
    pub stopped: Time,
    pub disruption: String,
    pub ended: Time,
    pub succeeded: bool,
    pub is_gone: bool,
}

#[derive(Clone, PartialEq)]
pub struct Want {
    pub pool: String,
    pub count: u32,
    /// Empty for any.
    pub model: String,
}

#[derive(Clone)]
pub struct Hold {
    pub pool: String,
    pub node: String,
    pub device: String,
    pub count: u32,
    /// For a host's unit, the first pod on it.
    pub holder: String,
    pub taken: Time,
    /// It rests from then until it is gone.
    pub released: Time,
    pub gone: Time,
}

#[derive(Clone)]
pub struct Taint {
    pub pool: String,
    /// Empty for all.
    pub device: String,
    /// It is before `from` for maintenance.
    pub known: Time,
    pub from: Time,
    pub until: Time,
}

pub struct SecretCopy {
    pub pool: String,
    pub owner: String,
    /// Those whose keys it has.
    pub devices: Vec<String>,
    pub made: Time,
    pub gone: Time,
}

pub struct Repeat {
    pub starts: Vec<Time>,
    pub made: Time,
    pub gone: Time,
}

/// One row of the line in `berth status`.
pub struct Answer {
    pub at: Time,
    pub pool: String,
    pub name: String,
    pub place: Option<u64>,
    pub keeps_units: bool,
    /// The end of its range of expected starts.
    pub latest: Option<Time>,
}

/// A value from each time on.
#[derive(Clone, Default)]
pub struct Series<T>(pub Vec<(Time, T)>);

impl<T: PartialEq> Series<T> {
    pub fn at(&self, time: Time) -> Option<&T> {
        self.0.iter().rfind(|(from, _)| *from <= time).map(|(_, value)| value)
    }

    pub fn set(&mut self, time: Time, value: T) {
        if self.0.last().is_none_or(|(_, last)| *last != value) {
            self.0.push((time, value));
        }
    }

    pub fn times(&self) -> impl Iterator<Item = Time> {
        self.0.iter().map(|(time, _)| *time)
    }
}

impl Record {
    pub fn time(&self, stamp: Timestamp) -> Time {
        stamp.duration_since(self.origin).as_secs_f64()
    }

    /// The namespace or Team, and each Team above it.
    pub fn lineage<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> + Clone {
        std::iter::successors(Some(name), |name| self.parents.get(*name).map(String::as_str))
    }

    pub fn is_in(&self, name: &str, team: &str) -> bool {
        self.lineage(name).any(|each| each == team)
    }

    /// Each of the namespace's teams that has a limit in the pool, with that.
    pub fn limits<'a>(&'a self, pool: &str, namespace: &'a str) -> impl Iterator<Item = (&'a str, u32)> + use<'a> {
        let pool = &self.pools[pool];
        self.lineage(namespace).filter_map(move |team| {
            let for_all = pool.most_per_namespace.filter(|_| team == namespace);
            Some((team, pool.share(team).most.into_iter().chain(for_all).min()?))
        })
    }
}

impl Pool {
    pub fn share(&self, team: &str) -> Share {
        self.shares.get(team).copied().unwrap_or(Share { weight: 1, guaranteed: 0, most: None })
    }
}

impl Asker {
    /// One that asks for nothing, and to which nothing has happened.
    pub fn new(name: String, namespace: String) -> Self {
        Self {
            name,
            namespace,
            is_claim: false,
            priority: 0,
            wants: Vec::new(),
            alternatives: Vec::new(),
            step: None,
            part_of: None,
            uid: String::new(),
            same: false,
            keeps: None,
            made_for: String::new(),
            lapses: None,
            called_in: NEVER,
            claim: None,
            gang: None,
            pin: None,
            limit: None,
            grace: 0.0,
            is_loan: false,
            begins: None,
            booked: Series::default(),
            expires: Series::default(),
            asked: NEVER,
            marked: NEVER,
            let_through: None,
            started: NEVER,
            bound: NEVER,
            node: String::new(),
            stopped: NEVER,
            disruption: String::new(),
            ended: NEVER,
            succeeded: false,
            is_gone: false,
        }
    }

    pub fn asks(&self, pool: &str) -> bool {
        self.wants.iter().any(|want| want.pool == pool)
    }

    /// When the step ended for which it had the pool's units.
    pub fn done_with(&self, pool: &str) -> Time {
        self.step.as_ref().filter(|(of, _)| of == pool).map_or(NEVER, |(_, ended)| *ended)
    }

    /// Less what it has given back by then.
    pub fn wants_at(&self, time: Time) -> impl Iterator<Item = &Want> {
        self.wants.iter().filter(move |want| time < self.done_with(&want.pool))
    }

    pub fn is_kept(&self) -> bool {
        self.name.starts_with(KEPT_PREFIX)
    }

    /// Only preemption goes through the Eviction API, whose reason stays if the pod ends at once.
    pub fn was_preempted(&self) -> bool {
        self.stopped < NEVER && ["PreemptionByBerth", "EvictionByEvictionAPI"].contains(&&*self.disruption)
    }

    /// Whether it is a booking that Berth calls certain.
    pub fn is_certain(&self, at: Time) -> bool {
        self.booked.at(at).is_some_and(Option::is_some)
    }
}
