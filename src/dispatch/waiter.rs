//! One pod, Claim or Workload in line, and where it stands.

use std::sync::Arc;

use tokio::time::Instant;

use super::offers::Offer;
use crate::Name;
use crate::api::hold::StartCause;
use crate::api::meta::ObjectRef;
use crate::facts::asker::LastTry;
use crate::model::rank::Rank;
use crate::model::shape::Shape;
use crate::plan::Who;
use crate::plan::schedule::Allotment;

#[derive(Debug)]
pub struct Waiter {
    /// Its own, which in a gang or a loan is not its request's.
    pub rank: Rank,
    /// The ID of its request.
    pub request: Name,
    pub who: Who,
    pub shape: Arc<Shape>,
    /// Those that it draws on, by limit or through a Claim.
    pub pools: Vec<Name>,
    pub stage: Stage,
    pub gate: Gate,
    /// What is set aside for it.
    pub allotments: Vec<Allotment>,
    /// The pools of the alternatives for which it was last called.
    pub(super) chosen: Name,
    pub(super) missed_turns: u32,
    pub failure: Option<Box<FailedTries>>,
    /// It could not be bound with the units that were freed for it.
    pub wasted_its_victims: bool,
    /// The nodes that the scheduler last offered this replica.
    pub offered: Option<Box<Offer>>,
    /// Where nodes differ: the one on which holders are being evicted for it. Without an offer, no other is known to do.
    pub cleared_node: Option<Name>,
    /// This replica has refused it, and therefore wakes it.
    pub refused_here: bool,
    /// That refusal was for cpu or the like. The scheduler found room, so this cache is behind.
    pub refused_for_fit: bool,
    /// Of a Claim near the front, as its status shows it.
    pub place: Option<u32>,
    /// It is the first without a turn in one of its pools.
    pub(super) is_next: bool,
    /// Until then the scheduler is waiting for an answer about it, so it needs no wake.
    pub(super) lingers_until: Option<Instant>,
    /// As its pod last showed them.
    pub(super) last_try: LastTry,
    pub(super) nudge: u64,
}

#[derive(Debug)]
pub enum Stage {
    Waiting,
    /// Everything that it needs is set aside.
    Called(Turn),
    /// Nothing is set aside for it, though it keeps its place.
    Paused {
        until: Instant,
        /// It was waiting for the scheduler, so the pause ends as soon as that tries it.
        until_tried: bool,
    },
}

/// Berth's scheduling gate on the waiter's pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Open,
    /// It is at the front. The gate is lifted now, or with its units if those need no node.
    Opening,
    Closed,
}

#[derive(Debug)]
pub struct Turn {
    pub(super) since: Instant,
    pub(super) until: Instant,
    /// Where the plan has room for it.
    pub node: Option<Name>,
    pub(super) cause: StartCause,
    /// How often it has been woken in this turn.
    pub wakes: u8,
    /// A wake is due and has not been seen to happen.
    pub wake_pending: bool,
    /// The scheduler has tried it in this turn.
    pub(super) tried: bool,
}

/// Tries at taking its units that went wrong for another cause than a shortage.
#[derive(Debug)]
pub struct FailedTries {
    pub(super) count: u32,
    /// Of the last.
    pub cause: String,
    pub(super) refused_until: Option<Instant>,
    pub(super) forgotten_at: Instant,
}

impl FailedTries {
    pub fn is_recent(&self, now: Instant) -> bool {
        now < self.forgotten_at
    }
}

impl Waiter {
    pub(super) fn new(rank: Rank) -> Self {
        Self {
            request: rank.object.uid.clone(),
            rank,
            who: Who::Pod,
            shape: Arc::default(),
            pools: Vec::new(),
            stage: Stage::Waiting,
            gate: Gate::Open,
            allotments: Vec::new(),
            chosen: Name::default(),
            missed_turns: 0,
            failure: None,
            wasted_its_victims: false,
            offered: None,
            cleared_node: None,
            refused_here: false,
            refused_for_fit: false,
            place: None,
            is_next: false,
            lingers_until: None,
            last_try: LastTry::None,
            nudge: 0,
        }
    }

    pub fn object(&self) -> &ObjectRef {
        &self.rank.object
    }

    /// False if the leader takes its units at its turn: a Claim, or a pod that gets them before scheduling.
    pub fn needs_scheduler(&self) -> bool {
        self.who == Who::Pod && !self.shape.is_nodeless()
    }

    pub fn turn(&self) -> Option<&Turn> {
        if let Stage::Called(turn) = &self.stage { Some(turn) } else { None }
    }

    pub fn turn_mut(&mut self) -> Option<&mut Turn> {
        if let Stage::Called(turn) = &mut self.stage { Some(turn) } else { None }
    }

    /// Whether the scheduler has found it a node, or need not. Of a gated pod nobody knows.
    pub fn lacks_only_units(&self) -> bool {
        self.refused_here || self.last_try == LastTry::Berth || !self.needs_scheduler()
    }

    /// It had its turn, and this replica has not heard of it from the scheduler since.
    pub fn is_with_the_scheduler(&self) -> bool {
        matches!(self.stage, Stage::Paused { until_tried: true, .. })
    }

    pub fn has_missed_a_turn(&self) -> bool {
        self.missed_turns > 0
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.stage, Stage::Paused { .. })
    }

    /// Whether its nodes are those that Berth's own view gives any waiter of its shape.
    pub fn goes_by_shape(&self) -> bool {
        self.offered.as_ref().map_or(self.cleared_node.is_none(), |offer| !offer.confines)
    }

    /// The offer that its units must keep to, where Berth's own view of the nodes would not do.
    pub fn confinement(&self) -> Option<&Offer> {
        self.offered.as_deref().filter(|offer| offer.confines)
    }

    /// The node that the scheduler must be pointed to in this turn, since its sample of the nodes missed.
    pub fn nominee(&self) -> Option<&Name> {
        self.turn()?.node.as_ref().filter(|_| self.offered.as_ref().is_some_and(|offer| offer.is_sample))
    }
}
