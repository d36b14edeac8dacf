//! What the scheduler makes necessary: it follows the plan, and is no part of it. Nothing here does I/O.
//!
//! - `members`, `gangs`, `loans` and `workloads` keep the line in step with the facts. Who is in it follows from API objects alone.
//! - `turns` asks for a plan when one is due, and calls those who are to start. `front` lifts their gates.
//! - `gatekeeper` tells the webhook which new pods to gate, from the parts of the state that are `published`.
//! - `filter`, `score`, `shortlist` and `unsuitable` answer the scheduler, and `offers` remembers what it said.
//! - `binds` follows a pod from filter's yes to its bind, for which `tickets` lists the writes.
//! - `stalls` and `doubts` keep a unit from idling behind pods that cannot bind, or find no node.
//! - `preemption` holds the choice of victims to the scheduler's word.
//! - `answers` says what Kueue is to be told.
//! - `shares` sums up how each team stands, for those who watch, and `wants` what a pool could use, for its meter.

pub mod answers;
mod binds;
mod demand;
mod doubts;
pub mod filter;
mod front;
mod gangs;
mod gatekeeper;
mod loans;
mod members;
mod offers;
pub mod preemption;
mod published;
pub mod score;
pub mod shares;
mod shortlist;
mod stalls;
mod state;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
pub mod tickets;
mod turns;
mod unsuitable;
mod waiter;
mod wants;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

pub use self::binds::Outcome;
use self::binds::Underway;
use self::demand::PoolDemand;
pub use self::gatekeeper::Gatekeeper;
use self::offers::Offers;
use self::published::Published;
pub use self::published::Reader;
use self::stalls::Stalls;
pub use self::state::State;
pub use self::turns::TURN;
pub use self::waiter::{Gate, Waiter};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::facts::claims::ClaimKey;
use crate::hash::{HashMap, HashSet};
use crate::model::rank::Rank;
use crate::plan::Line;
use crate::plan::schedule::{Allotment, Schedule};

/// The default of `--line-front`.
pub const FRONT_LENGTH: usize = 32;

/// Something about the line that a controller may need to act on.
#[derive(Clone, Debug, PartialEq)]
pub enum Signal {
    /// It must be planned again.
    Outdated,
    /// This pool was planned, so the next deadline may have moved.
    Planned(Name),
    /// This pool has other waiters, or keeps other places.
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
    /// Kueue may have to be told something else of the Workload with this UID.
    Answer(Name),
}

/// How soon a pool must be planned again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Soon,
    /// Units may have come free, and must not go to whichever pod asks first.
    BeforeNextAnswer,
}

#[derive(Default)]
pub struct Dispatcher {
    /// How many of a pool's waiters the scheduler sees. With 0 it sees all.
    pub front_length: usize,
    /// How many requests one plan may start. With none, it starts all that it can.
    pub most_starts: Option<usize>,
    pub line: Line,
    /// All that is set aside.
    pub schedule: Published<Schedule>,
    /// By UID: the pods and Claims of the line's requests.
    waiters: HashMap<Name, Box<Waiter>>,
    pools: HashMap<Name, PoolWaiters>,
    /// The waiters that name each Claim.
    claims_wanted: HashMap<ClaimKey, BTreeSet<Rank>>,
    /// The extended resources that the scheduler has passed waiters with, and how many have each.
    passed_resources: HashMap<Name, usize>,
    preempting_claims: HashSet<ObjectRef>,
    gangs: gangs::GangRequests,
    loans: loans::Loans,
    workloads: workloads::WorkloadRequests,
    demand: Published<PoolDemand>,
    /// By UID. These need not be waiters.
    underway: HashMap<Name, Underway>,
    /// The UIDs of the waiters whose binds have failed.
    failing: HashSet<Name>,
    stalls: Stalls,
    doubts: doubts::Doubts,
    offers: Offers,
    outdated: BTreeMap<Name, Urgency>,
    /// When something may run out.
    alarms: BTreeSet<(Instant, Alarm)>,
    /// The alarms that are yet to be set, each with the time that is left.
    due: Vec<(std::time::Duration, Alarm)>,
    signals: Vec<Signal>,
}

#[derive(Default)]
struct PoolWaiters {
    /// By UID.
    all: HashSet<Name>,
    /// Those that the scheduler sees.
    open: HashSet<Name>,
    /// How many are behind a gate that is lifted before their turn.
    gated: usize,
    claims: usize,
    /// Those for which the last plan set anything aside, or that it found next.
    planned: Vec<Name>,
    /// The last plan left someone without a turn.
    is_contested: bool,
    awaits_nodes: bool,
    /// The Holds that the large asks whose turn it is will write, and whether others wait for such writes.
    called_writes: u32,
    awaits_writes: bool,
    /// When the passing of time makes its plan out of date.
    alarm: Option<Instant>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    /// The turn, pause, offer or bind of the pod or Claim with this UID.
    Waiter(Name),
    Pool(Name),
    Doubt(Name),
    Gang(crate::model::gang::GangId),
    Workload(Name),
}

impl Dispatcher {
    /// In no order.
    pub fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        self.waiters.values().map(Box::as_ref)
    }

    /// In no order.
    pub fn waiters_of(&self, pool: &str) -> impl Iterator<Item = &Waiter> + use<'_> {
        self.pools.get(pool).into_iter().flat_map(|pool| &pool.all).filter_map(|uid| self.get(uid))
    }

    pub fn waiter_count(&self, pool: &str) -> usize {
        self.pools.get(pool).map_or(0, |pool| pool.all.len())
    }

    pub fn get(&self, uid: &str) -> Option<&Waiter> {
        self.waiters.get(uid).map(Box::as_ref)
    }

    fn get_mut(&mut self, uid: &str) -> Option<&mut Waiter> {
        self.waiters.get_mut(uid).map(Box::as_mut)
    }

    pub fn has_turn(&self, uid: &str) -> bool {
        self.get(uid).is_some_and(|waiter| waiter.turn().is_some())
    }

    /// Whether it has its turn, or is on its way to its units.
    pub fn is_called(&self, uid: &str) -> bool {
        self.has_turn(uid) || self.is_underway(uid)
    }

    pub fn allotted_to(&self, uid: &str) -> &[Allotment] {
        match self.underway.get(uid) {
            Some(underway) => underway.allotments(),
            None => self.get(uid).map_or(&[], |waiter| &waiter.allotments),
        }
    }

    pub fn is_wanted(&self, claim: &ClaimKey) -> bool {
        self.claims_wanted.contains_key(claim)
    }

    /// The pods that wait with this Claim, and the Claim itself if it is in line, by their ranks.
    pub fn wanting(&self, claim: &ClaimKey) -> impl Iterator<Item = &Waiter> + use<'_> {
        self.claims_wanted.get(claim).into_iter().flatten().filter_map(|rank| self.get(&rank.object.uid))
    }

    /// When the line must be planned again, even if nothing changes.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.alarms.first().map(|(time, _)| *time)
    }

    fn disturb<'p>(&mut self, pools: impl IntoIterator<Item = &'p Name>, urgency: Urgency) {
        for pool in pools {
            if !self.pools.contains_key(pool) {
                continue;
            }
            if self.outdated.is_empty() {
                self.signal(Signal::Outdated);
            }
            let known = self.outdated.entry(pool.clone()).or_insert(urgency);
            *known = urgency.max(*known);
        }
    }

    fn disturb_where(&mut self, test: impl Fn(&PoolWaiters) -> bool, urgency: Urgency) {
        let pools = Vec::from_iter(self.pools.iter().filter(|(_, pool)| test(pool)).map(|(name, _)| name.clone()));
        self.disturb(&pools, urgency);
    }

    fn disturb_for(&mut self, uid: &str, urgency: Urgency) {
        let pools = self.get(uid).map(|waiter| waiter.pools.clone()).unwrap_or_default();
        self.disturb(&pools, urgency);
    }

    fn set_alarm(&mut self, time: Instant, alarm: Alarm) {
        if self.next_deadline().is_none_or(|next| time < next) {
            self.signal(Signal::Outdated);
        }
        self.alarms.insert((time, alarm));
    }

    fn signal(&mut self, signal: Signal) {
        if self.signals.last() != Some(&signal) {
            self.signals.push(signal);
        }
    }
}
