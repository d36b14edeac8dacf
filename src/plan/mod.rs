//! Who gets which units, and when. [`plan`] reads no clock, does no I/O and changes nothing.
//!
//! - A [`Request`] is whatever waits, and the [`Line`] holds them all. One with alternatives has several *ways*.
//! - `order` says who is served before whom.
//! - A `timeline` is one pool's supply over time. The `outlook` builds timelines from the facts, and from the
//!   `schedule` of what has been set aside so far. `maintenance` adds the planned taints.
//! - `assess` turns what a pod or Claim asks for into needs on timelines.
//! - `pass` takes one step for each request in order: start now (`place`), start by evicting (`evict`, `holders`, `victims`),
//!   or reserve the earliest span (`reserve`). `overtaking` holds back a start that could get in the way of an earlier one.
//! - `bookings`, `calendar`, `extension` and `forecast` ask the same timelines and the same pass about the future.

pub mod assess;
pub mod bookings;
pub mod calendar;
mod evict;
mod extension;
pub mod forecast;
mod holders;
mod line;
mod maintenance;
mod order;
mod outlook;
mod overtaking;
mod pass;
mod place;
mod request;
mod reserve;
pub mod schedule;
pub mod timeline;
mod victims;

use std::collections::BTreeSet;

use jiff::Timestamp;

pub use self::evict::{in_the_way_of, once_leavers_have_left, worth_preempting};
pub use self::extension::expiry_of;
pub use self::line::Line;
pub use self::order::in_order;
pub use self::outlook::{Lengths, Outlook};
pub use self::pass::plan;
pub use self::request::{Member, Request, Who};
use self::schedule::{Allotment, Schedule};
pub use self::victims::{Victim, VictimHints};
use crate::Name;
use crate::api::hold::StartCause;
use crate::api::pool::KeptPlace;
use crate::facts::asker::Asker;
use crate::hash::HashMap;
use crate::model::verdict::Ignored;

/// This many requests in a pass reserve a span of their own. Any further one keeps the free units that it could use.
pub const DEPTH: usize = 32;

/// What a plan takes as given, beside the facts.
#[derive(Clone)]
pub struct Assumptions<'a> {
    /// The pools to plan. No request asks both one of these and another.
    pub pools: &'a BTreeSet<Name>,
    pub purpose: Purpose<'a>,
    /// What is set aside already, for pods on their way to a bind.
    pub set_aside: Schedule,
    /// Past this many starts, whoever is left waits for the next plan.
    pub most_starts: usize,
    /// By pool: how many more requests it may call than it has units for, since it has stalled. The first to bind wins.
    pub spare_calls: HashMap<Name, usize>,
    pub dispatch: &'a dyn Dispatch,
}

impl<'a> Assumptions<'a> {
    /// Nothing is under way, and every start succeeds.
    pub fn new(pools: &'a BTreeSet<Name>, purpose: Purpose<'a>) -> Self {
        let (set_aside, spare_calls) = Default::default();
        Self { pools, purpose, set_aside, most_starts: usize::MAX, spare_calls, dispatch: &() }
    }
}

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// Who starts now. The pass ends once nobody else could.
    Serve,
    /// Who must be evicted. Holders that are leaving count as gone, so that nobody goes for units that are coming back.
    Preempt(&'a VictimHints),
    /// When each of the first `depth` requests starts, if holds last that long.
    Foresee { lengths: &'a Lengths<'a>, depth: usize },
}

/// What dispatch has learnt from the scheduler. The defaults are those of a replay, in which every start succeeds.
pub trait Dispatch {
    fn starts_take_time(&self) -> bool {
        false
    }

    /// Its last try came to nothing, so it gets nothing for now.
    fn is_backing_off(&self, _request: &Request) -> bool {
        false
    }

    /// What it needs is set aside already, or is being taken.
    fn is_underway(&self, _uid: &str) -> bool {
        false
    }

    /// What is set aside for it, if it has its turn.
    fn called_with(&self, _uid: &str) -> &[Allotment] {
        &[]
    }

    /// For a Workload's pod or vacancy: what was set aside for the Workload when it was let through.
    fn seats_of_workload(&self, _member: &Member) -> &[Seat] {
        &[]
    }

    /// What resource fit skips. `None` leaves all fit to the scheduler.
    fn fit(&self) -> Option<Ignored> {
        None
    }

    /// Whether the scheduler would put the pod there. `None`, for every node alike, if Berth's own view will do.
    fn offer(&self, _uid: &str, _node: &Name) -> Option<Offered> {
        None
    }

    /// False if the scheduler would not place it, though holders were evicted for it.
    fn may_evict(&self, _request: &Request) -> bool {
        true
    }

    /// Whether holders may be evicted for the pod on that node.
    fn may_clear(&self, _pod: &Asker, _node: &Name) -> bool {
        true
    }
}

impl Dispatch for () {}

/// Ordered from the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offered {
    Yes,
    /// The scheduler looked at a sample of the nodes, and this was not among them.
    Perhaps,
    No,
}

#[derive(Default)]
pub struct Plan {
    /// In the order of service. A request that has none waits, and nothing is set aside for it.
    pub decisions: Vec<Decision>,
    /// All that is set aside.
    pub schedule: Schedule,
    /// By pool: the requests that collect, and those that were ahead of them.
    pub kept_places: HashMap<Name, Vec<KeptPlace>>,
    /// When the passing of time alone would make another plan.
    pub valid_until: Option<Timestamp>,
    /// Some request lacks only room on a node.
    pub awaits_nodes: bool,
}

pub struct Decision {
    /// Its ID.
    pub request: Name,
    pub verdict: Verdict,
    pub seats: Vec<Seat>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Start(StartCause),
    /// It starts once these have gone.
    Evict(Vec<Victim>),
    /// Its span begins then. `None` if that rests on holders with no time limit.
    Reserve(Option<Timestamp>),
}

/// What is set aside for one member of a request, and on which node it has room.
#[derive(Clone)]
pub struct Seat {
    pub uid: Name,
    /// The pools of the alternatives that this is for.
    pub chosen: Name,
    pub node: Option<Name>,
    pub allotments: Vec<Allotment>,
}

impl Seat {
    fn new(member: &Member, node: Option<Name>, allotments: Vec<Allotment>) -> Self {
        Self { uid: member.uid.clone(), chosen: member.shape.chosen.clone(), node, allotments }
    }
}
