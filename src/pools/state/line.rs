//! The waiting line: the pods that Berth has refused, and Immediate Claims without units.
//!
//! Who is in it, and in what order, follows from API objects alone. `decide::plan` works out
//! whose turn it is.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::claims::ClaimKey;
use super::offers::{Offer, Offers};
use super::shape::Shape;
use super::{Change, State};
use crate::Name;
use crate::cluster::backoff::Backoff;
use crate::cluster::meta::ObjectRef;
use crate::hash::HashMap;
use crate::pools::decide::promises::{Promise, Promises};
use crate::pools::decide::rewind::Rewind;

/// After the second failure in a row. Each try writes every ticket, so a large ask may pause for longer.
const FAILURE_PAUSE: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };
const LONGER_FOR_EACH_UNIT: Duration = Duration::from_millis(500);

/// A failure this long after the pause for the last one is not in a row with it.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

/// A place in line; the smallest is served first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    preempting: Reverse<bool>,
    priority: Reverse<i32>,
    pub created: Timestamp,
    admitted: Timestamp,
    pub object: ObjectRef,
}

impl Rank {
    pub fn new(preempting: bool, priority: i32, created: Timestamp, admitted: Timestamp, object: &ObjectRef) -> Self {
        Self { preempting: Reverse(preempting), priority: Reverse(priority), created, admitted, object: object.clone() }
    }

    pub fn ties_in_priority(&self, other: &Self) -> bool {
        self.priority == other.priority
    }

    /// Greater is younger.
    pub fn age_order(&self) -> (Timestamp, Timestamp) {
        (self.created, self.admitted)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Who {
    #[default]
    Pod,
    Claim,
}

#[derive(Debug, Default)]
pub struct Waiter {
    pub who: Who,
    pub shape: Arc<Shape>,
    /// What is set aside for it.
    pub promises: Vec<Promise>,
    /// Present while everything that it needs is set aside.
    pub turn: Option<Turn>,
    /// The pools that it has found short. It keeps its share of these while it waits for the rest.
    pub waited_for: Vec<Name>,
    pub missed: Missed,
    pub failure: Option<Failure>,
    /// The nodes that the scheduler last offered this replica.
    pub offered: Option<Offer>,
    /// The node on which holders are being evicted for it, where nodes differ. Without an offer, it is the only one known to do.
    pub cleared_node: Option<Name>,
    /// Its last refusal by this replica, which therefore wakes it. They are numbered from 1.
    pub refusal: u64,
    /// That refusal was for cpu or the like. The scheduler found room, so this cache is behind.
    pub refused_for_fit: bool,
    /// This replica is taking its units.
    pub binding: bool,
    /// It is the first without a turn in one of its pools.
    pub is_next: bool,
    /// Until then the scheduler is waiting for an answer about it, so it needs no wake.
    pub lingers_until: Option<Instant>,
}

impl Waiter {
    /// Whether its nodes are those that Berth's own view gives any waiter of its shape.
    pub fn goes_by_shape(&self) -> bool {
        self.offered.as_ref().map_or(self.cleared_node.is_none(), |offer| !offer.confines)
    }

    /// The offer that its units must keep to, where Berth's own view of the nodes would not do.
    pub fn confinement(&self) -> Option<&Offer> {
        self.offered.as_ref().filter(|offer| offer.confines)
    }
}

#[derive(Debug)]
pub struct Turn {
    pub since: Instant,
    /// How often it has been woken in this turn.
    pub wakes: u8,
    /// A wake is due and has not been seen to happen.
    pub wake_pending: bool,
    /// The scheduler has tried it in this turn.
    pub tried: bool,
}

/// Turns that ran out.
#[derive(Debug, Default)]
pub struct Missed {
    pub count: u32,
    /// Nothing is set aside for it until then.
    pub until: Option<Instant>,
    /// The scheduler never got to it, so the pause ends as soon as it does.
    pub blameless: bool,
}

/// Tries at taking its units that went wrong for another cause than a shortage.
#[derive(Debug)]
pub struct Failure {
    count: u32,
    /// Of the last.
    pub cause: String,
    pub paused_until: Option<Instant>,
    forgotten_at: Instant,
}

impl Failure {
    pub fn is_recent(&self, now: Instant) -> bool {
        now < self.forgotten_at
    }
}

/// How a try at taking units ended.
pub enum Outcome {
    Served,
    /// The units were not to be had.
    Refused,
    Failed(String),
}

/// How soon the line must be planned again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Soon,
    /// Units may have come free, and must not go to whichever pod asks first.
    BeforeNextAnswer,
}

#[derive(Default)]
pub struct Line {
    pub(in crate::pools) waiters: BTreeMap<Rank, Waiter>,
    ranks: HashMap<Name, Rank>,
    /// The sum of every waiter's promises.
    pub promised: Promises,
    /// The last waiter with a promise.
    pub(in crate::pools) last_served: Option<Rank>,
    /// The waiters that name each Claim.
    claims_wanted: HashMap<ClaimKey, BTreeSet<Rank>>,
    pub(in crate::pools) outdated: Option<Urgency>,
    /// When a turn or a pause next runs out.
    pub next_deadline: Option<Instant>,
    pub offers: Offers,
    /// How many times this replica has refused a waiter.
    pub(in crate::pools) refusals: u64,
    pub(in crate::pools) rewind: Option<Rewind>,
}

impl Line {
    /// In the order of service.
    pub fn iter(&self) -> impl Iterator<Item = (&Rank, &Waiter)> {
        self.waiters.iter()
    }

    pub fn get(&self, uid: &str) -> Option<&Waiter> {
        self.waiters.get(self.ranks.get(uid)?)
    }

    pub(in crate::pools) fn get_mut(&mut self, uid: &str) -> Option<&mut Waiter> {
        self.waiters.get_mut(self.ranks.get(uid)?)
    }

    pub fn promises_to(&self, uid: &str) -> &[Promise] {
        self.get(uid).map_or(&[], |waiter| &waiter.promises)
    }

    /// Why this waiter must not try now, if it is pausing after a failure.
    pub fn pausing_for(&self, uid: &str, now: Instant) -> Option<&str> {
        let failure = self.get(uid)?.failure.as_ref()?;
        (failure.paused_until? > now).then_some(failure.cause.as_str())
    }

    pub fn is_wanted(&self, claim: &ClaimKey) -> bool {
        self.claims_wanted.contains_key(claim)
    }

    /// The pods that wait with this Claim, and the Claim itself if it is in line, in the order of service.
    pub fn wanting(&self, claim: &ClaimKey) -> impl Iterator<Item = (&Rank, &Waiter)> + use<'_> {
        self.claims_wanted.get(claim).into_iter().flatten().filter_map(|rank| self.waiters.get_key_value(rank))
    }

    /// Notes that the scheduler is kept waiting for this pod, if it is next in line.
    pub fn linger(&mut self, uid: &str, until: Instant) -> bool {
        self.get_mut(uid).filter(|waiter| waiter.is_next).map(|waiter| waiter.lingers_until = Some(until)).is_some()
    }

    pub fn mark_woken(&mut self, uid: &str) {
        if let Some(turn) = self.get_mut(uid).and_then(|waiter| waiter.turn.as_mut()) {
            turn.wake_pending = false;
        }
    }

    /// The waiter's units are being taken, so they no longer need to be set aside.
    pub(in crate::pools) fn begin_bind(&mut self, uid: &str) {
        let Some(waiter) = self.get_mut(uid) else { return };
        waiter.binding = true;
        for promise in std::mem::take(&mut waiter.promises) {
            self.promised.withdraw(&promise);
        }
    }
}

impl State {
    pub(in crate::pools) fn disturb_line(&mut self, urgency: Urgency) {
        if !self.line.waiters.is_empty() {
            if self.line.outdated.is_none() {
                self.note(Change::Line);
            }
            self.line.outdated = self.line.outdated.max(Some(urgency));
        }
    }

    /// Adds a waiter, or moves one whose rank or shape has changed.
    pub(in crate::pools) fn join_line(&mut self, rank: Rank, shape: Arc<Shape>, who: Who) {
        let uid = rank.object.uid.clone();
        if self.line.waiters.get(&rank).is_some_and(|waiter| waiter.shape == shape) {
            return;
        }
        if self.line.ranks.is_empty() {
            // No offer is left, so the names of past nodes can go.
            self.line.offers = Offers::default();
        }
        let old = self.leave_line(&uid);
        self.index_waiter(&rank, &shape, true);
        let moved = old.is_some();
        let mut waiter = Waiter { who, shape, promises: Vec::new(), turn: None, ..old.unwrap_or_default() };
        if let Some(offer) = waiter.offered.as_mut().filter(|_| !rank.preempting.0) {
            offer.omits_mark = None;
        }
        self.line.ranks.insert(uid, rank.clone());
        self.line.waiters.insert(rank, waiter);
        self.disturb_line(if who == Who::Claim || moved { Urgency::BeforeNextAnswer } else { Urgency::Soon });
    }

    pub(super) fn note_cleared_node(&mut self, uid: &str, node: Option<Name>) {
        let Some(waiter) = self.line.get_mut(uid).filter(|waiter| waiter.cleared_node != node) else { return };
        // Turns that it missed here were on nodes that the scheduler may never have offered.
        if node.is_some() && waiter.offered.is_none() {
            waiter.missed = Missed::default();
        }
        waiter.cleared_node = node;
        self.disturb_line(Urgency::BeforeNextAnswer);
    }

    pub(in crate::pools) fn leave_line(&mut self, uid: &str) -> Option<Waiter> {
        let (rank, waiter) = self.line.waiters.remove_entry(&self.line.ranks.remove(uid)?)?;
        self.index_waiter(&rank, &waiter.shape, false);
        waiter.promises.iter().for_each(|promise| self.line.promised.withdraw(promise));
        if !waiter.promises.is_empty() {
            self.disturb_line(Urgency::BeforeNextAnswer);
        }
        Some(waiter)
    }

    /// The scheduler is being told to leave this waiter for now, so this replica must wake it later.
    pub(in crate::pools) fn note_refusal(&mut self, uid: &str) {
        self.line.refusals += 1;
        let refusal = self.line.refusals;
        if let Some(waiter) = self.line.get_mut(uid) {
            (waiter.refusal, waiter.binding) = (refusal, false);
        }
    }

    /// For a new leader: the last one may have died before it woke those whose turn had come.
    pub(in crate::pools) fn renew_untried_turns(&mut self) {
        for waiter in self.line.waiters.values_mut() {
            waiter.turn.take_if(|turn| !turn.tried);
            waiter.missed.until.take_if(|_| waiter.missed.blameless);
        }
        self.disturb_line(Urgency::BeforeNextAnswer);
    }

    /// The bind is over. Unless it succeeded, the waiter has its place again.
    pub(in crate::pools) fn end_bind(&mut self, uid: &str, outcome: Outcome, now: Instant) {
        let cause = match outcome {
            Outcome::Served => return,
            Outcome::Refused => None,
            Outcome::Failed(cause) => Some(cause),
        };
        if let Some(pod) = self.pods.get(uid).filter(|pod| cause.is_some() && pod.can_be_scheduled()) {
            self.join_line(pod.rank(), pod.shape.clone(), Who::Pod);
        }
        let Some(shape) = self.line.get(uid).map(|waiter| waiter.shape.clone()) else { return };
        let units =
            self.pools_of(&shape).iter().fold(0, |sum: u32, pool| sum.saturating_add(self.wanted_by(&shape, pool)));
        let Some(waiter) = self.line.get_mut(uid) else { return };
        waiter.binding = false;
        if let Some(cause) = cause {
            let recent = waiter.failure.as_ref().filter(|failure| failure.is_recent(now));
            let count = recent.map_or(0, |failure| failure.count).saturating_add(1);
            let backoff = Backoff { longest: FAILURE_PAUSE.longest + LONGER_FOR_EACH_UNIT * units, ..FAILURE_PAUSE };
            // One failure may be bad luck, and must not cost it the units that it has collected.
            let paused_until = count.checked_sub(2).map(|earlier| now + backoff.after(earlier));
            if paused_until.is_some() {
                (waiter.turn, waiter.missed.until, waiter.missed.blameless) = (None, paused_until, false);
            }
            let forgotten_at = paused_until.unwrap_or(now) + FORGOTTEN_AFTER;
            waiter.failure = Some(Failure { count, cause, paused_until, forgotten_at });
        }
        self.disturb_line(Urgency::BeforeNextAnswer);
    }

    fn index_waiter(&mut self, rank: &Rank, shape: &Shape, waits: bool) {
        for name in &shape.claims {
            let key = (shape.namespace.clone(), name.clone());
            let ranks = self.line.claims_wanted.entry(key.clone()).or_default();
            if waits {
                ranks.insert(rank.clone());
            } else if ranks.remove(rank) && ranks.is_empty() {
                self.line.claims_wanted.remove(&key);
            }
        }
        for pool in self.pools_of(shape) {
            self.note(Change::Pool(pool));
        }
    }

    /// The pools that a shape draws on, by limit or through a Claim.
    pub fn pools_of(&self, shape: &Shape) -> Vec<Name> {
        let claimed = shape.claims.iter().filter_map(|name| Some(&self.claims.get(&shape.namespace, name)?.spec.pool));
        let mut pools: Vec<Name> = shape.units.iter().map(|(pool, _)| pool).chain(claimed).cloned().collect();
        pools.sort();
        pools.dedup();
        pools
    }

    /// Those who wait for this pool, in the order of service.
    pub fn waiting_for<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = (&'a Rank, &'a Waiter)> {
        self.line.iter().filter(move |(_, waiter)| self.pools_of(&waiter.shape).iter().any(|each| each == pool))
    }
}
