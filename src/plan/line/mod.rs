//! The waiting line: the pods that Berth has refused or gated, and Immediate Claims without units.
//!
//! Who is in it, and in what order, follows from API objects alone. The *front* is those that the
//! scheduler can see. The *tail* is behind Berth's gate, in one lane for each shape, so that a
//! plan looks at one pod of a lane however long that is.

mod binds;
pub mod demand;
mod gangs;
mod members;
pub mod offers;
mod stalls;
mod turns;
mod waiter;
mod walk;

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use self::binds::Underway;
pub use self::binds::{Outcome, Patience};
use self::demand::Demand;
use self::offers::Offers;
use self::stalls::Stalls;
pub use self::turns::{Assignment, Plan, TURN};
use self::waiter::Lane;
pub use self::waiter::{Gate, Waiter, Who};
use super::promises::{Promise, Promises, ToOthers};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::facts::claims::ClaimKey;
use crate::hash::{HashMap, HashSet};
use crate::model::rank::Rank;

/// The default of `--line-front`.
pub const FRONT_LENGTH: usize = 32;

/// Something about the line that a controller may need to act on.
#[derive(Clone, Debug, PartialEq)]
pub enum Signal {
    /// It must be planned again.
    Outdated,
    /// It was planned, so its next deadline may have moved.
    Planned,
    /// This pool has other waiters.
    Waiters(Name),
    /// This pod has joined behind the gate, and nothing on it says why.
    Gated(ObjectRef),
    /// This pod's gate must be lifted.
    Lift(ObjectRef),
    /// It is this pod's turn, and the scheduler must be told to try it.
    Wake(ObjectRef),
    /// It is the turn of this pod, which gets its units before scheduling.
    Assign(ObjectRef),
    /// It is this Immediate Claim's turn.
    Allocate(ObjectRef),
}

/// How soon the line must be planned again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Soon,
    /// Units may have come free, and must not go to whichever pod asks first.
    BeforeNextAnswer,
}

pub struct Line {
    /// How many of a pool's waiters the scheduler sees. With 0 it sees all.
    pub front_length: usize,
    waiters: BTreeMap<Rank, Box<Waiter>>,
    ranks: HashMap<Name, Rank>,
    front: BTreeSet<Rank>,
    tail: HashMap<Lane, BTreeSet<Rank>>,
    /// The waiters that name each Claim.
    claims_wanted: HashMap<ClaimKey, BTreeSet<Rank>>,
    gangs: gangs::Gangs,
    pub demand: Demand,
    /// By UID. These need not be waiters.
    underway: HashMap<Name, Underway>,
    pub(super) stalls: Stalls,
    /// The sum of all that is set aside.
    pub promised: Promises,
    /// The last waiter with a promise.
    pub(super) last_served: Option<Rank>,
    /// The pools in which the last plan left someone without a turn.
    contested: HashSet<Name>,
    /// The Holds that the large asks whose turn it is will write.
    called_writes: u32,
    pub offers: Offers,
    outdated: Option<Urgency>,
    /// When a turn or a pause next runs out.
    pub next_deadline: Option<Instant>,
    signals: Vec<Signal>,
}

impl Default for Line {
    fn default() -> Self {
        Self {
            front_length: FRONT_LENGTH,
            waiters: BTreeMap::new(),
            ranks: HashMap::default(),
            front: BTreeSet::new(),
            tail: HashMap::default(),
            claims_wanted: HashMap::default(),
            gangs: gangs::Gangs::default(),
            demand: Demand::default(),
            underway: HashMap::default(),
            stalls: Stalls::default(),
            promised: Promises::default(),
            last_served: None,
            contested: HashSet::default(),
            called_writes: 0,
            offers: Offers::default(),
            outdated: None,
            next_deadline: None,
            signals: Vec::new(),
        }
    }
}

impl Line {
    /// In the order of service.
    pub fn iter(&self) -> impl Iterator<Item = (&Rank, &Waiter)> {
        self.waiters.iter().map(|(rank, waiter)| (rank, waiter.as_ref()))
    }

    /// The front, and the first of each lane of the tail.
    pub fn distinct(&self) -> impl Iterator<Item = (&Rank, &Waiter)> {
        let ranks = self.front.iter().chain(self.tail.values().filter_map(BTreeSet::first));
        ranks.filter_map(|rank| self.entry(rank))
    }

    pub fn get(&self, uid: &str) -> Option<&Waiter> {
        self.waiters.get(self.ranks.get(uid)?).map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, uid: &str) -> Option<&mut Waiter> {
        self.waiters.get_mut(self.ranks.get(uid)?).map(Box::as_mut)
    }

    fn entry(&self, rank: &Rank) -> Option<(&Rank, &Waiter)> {
        self.waiters.get_key_value(rank).map(|(rank, waiter)| (rank, waiter.as_ref()))
    }

    pub fn has_turn(&self, uid: &str) -> bool {
        self.get(uid).is_some_and(|waiter| waiter.turn().is_some())
    }

    pub fn promises_to(&self, uid: &str) -> &[Promise] {
        match self.underway.get(uid) {
            Some(underway) => underway.promises(),
            None => self.get(uid).map_or(&[], |waiter| &waiter.promises),
        }
    }

    /// What is set aside for all but this pod or Claim.
    pub fn promised_to_others(&self, uid: &str) -> ToOthers<'_> {
        self.promised.seen_by(self.promises_to(uid))
    }

    pub fn is_wanted(&self, claim: &ClaimKey) -> bool {
        self.claims_wanted.contains_key(claim)
    }

    /// The pods that wait with this Claim, and the Claim itself if it is in line, in the order of service.
    pub fn wanting(&self, claim: &ClaimKey) -> impl Iterator<Item = (&Rank, &Waiter)> + use<'_> {
        self.claims_wanted.get(claim).into_iter().flatten().filter_map(|rank| self.entry(rank))
    }

    pub(super) fn disturb(&mut self, urgency: Urgency) {
        if !self.waiters.is_empty() {
            if self.outdated.is_none() {
                self.signal(Signal::Outdated);
            }
            self.outdated = self.outdated.max(Some(urgency));
        }
    }

    pub(super) fn is_outdated(&self, urgency: Urgency, now: Instant) -> bool {
        self.outdated >= Some(urgency) || self.next_deadline.is_some_and(|deadline| deadline <= now)
    }

    fn signal(&mut self, signal: Signal) {
        if self.signals.last() != Some(&signal) {
            self.signals.push(signal);
        }
    }

    pub(super) fn take_signals(&mut self) -> Vec<Signal> {
        std::mem::take(&mut self.signals)
    }
}

impl super::State {
    /// Tells the Claims among a pool's first hundred waiters their places. Past ten those are rounded up, so
    /// that a hand-off changes few of them.
    pub fn number_claims(&mut self, pool: &str) {
        const MOST: u32 = 100;
        let is_its_claim = |waiter: &Waiter| waiter.who == Who::Claim && waiter.pools.iter().any(|each| each == pool);
        let claims =
            Vec::from_iter(self.line.front.iter().filter(|rank| is_its_claim(&self.line.waiters[*rank])).cloned());
        if claims.is_empty() {
            return;
        }
        let places: BTreeMap<Rank, u32> = self.waiting_for(pool).map(|(rank, _)| rank.clone()).zip(1..=MOST).collect();
        for rank in claims {
            let place = places.get(&rank).map(|place| if *place > 10 { place.next_multiple_of(10) } else { *place });
            self.line.waiters.entry(rank).and_modify(|waiter| waiter.place = place);
        }
    }
}
