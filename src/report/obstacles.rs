//! What stands between a pod or Claim and its units, judged by the allocator's own rules.

use serde::{Deserialize, Serialize};

use super::standstill::{late_reading, not_running};
use super::words::counted;
use crate::Name;
use crate::api::undecodable::Undecodable;
use crate::dispatch::State;
use crate::facts::asker::{Asker, Gated, LastTry};
use crate::model::node::Node;
use crate::model::shape::Shape;
use crate::model::verdict::{self, Ignored};
use crate::plan::assess::reason::Why;
use crate::plan::assess::{Ask, Assessment, Take};
use crate::plan::schedule::Account;
use crate::plan::{Request, Who};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Obstacle {
    pub reason: Reason,
    /// Empty if it is not about a pool.
    pub pool: Name,
    pub claim: Name,
    pub message: String,
}

/// These names are part of the JSON format, so they are kept apart from the allocator's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    PoolFull,
    PoolTooSmall,
    PoolMissing,
    PoolRestoring,
    PoolNotOnNode,
    TooManyUnits,
    AnnotationsTooLong,
    Tainted,
    NamespaceBarred,
    NamespaceLimit,
    TeamLimit,
    ClaimMissing,
    ClaimDeleted,
    ClaimPending,
    ClaimInUse,
    ClaimElsewhere,
    BeingPreempted,
    NoNode,
    Gated,
    NotTried,
    NotAdmitted,
    SchedulerError,
    Undecodable,
    NeedsANode,
    NoReading,
    NoMatch,
    ClaimExpired,
    Booked,
    Maintenance,
    GangIncomplete,
    GangWaiting,
    NoQuota,
    NotRunning,
    /// Only for one who may not read the whole cluster: the leader has published nothing of this waiter.
    #[serde(other)]
    Unweighed,
}

impl Reason {
    /// Whether more units would end it.
    pub fn is_shortage(self) -> bool {
        matches!(self, Self::PoolFull | Self::PoolTooSmall)
    }
}

impl From<Why> for Reason {
    fn from(why: Why) -> Self {
        match why {
            Why::Undecodable => Self::Undecodable,
            Why::NoPool => Self::PoolMissing,
            Why::Restoring => Self::PoolRestoring,
            Why::NoClaim => Self::ClaimMissing,
            Why::TooMany => Self::TooManyUnits,
            Why::TooLong => Self::AnnotationsTooLong,
            Why::NeedsANode => Self::NeedsANode,
            Why::NoReading => Self::NoReading,
            Why::NoMatch | Why::NoMatchHere | Why::Unrelated => Self::NoMatch,
            Why::Booked => Self::Booked,
            Why::Maintenance => Self::Maintenance,
            Why::ClaimExpired => Self::ClaimExpired,
            Why::NamespaceBarred => Self::NamespaceBarred,
            Why::NamespaceLimit => Self::NamespaceLimit,
            Why::TeamLimit(_) => Self::TeamLimit,
            Why::ClaimDeleted => Self::ClaimDeleted,
            Why::ClaimPending => Self::ClaimPending,
            Why::ClaimInUse | Why::ClaimCrowded => Self::ClaimInUse,
            Why::ClaimElsewhere => Self::ClaimElsewhere,
            Why::BeingPreempted => Self::BeingPreempted,
            Why::NotOffered => Self::PoolNotOnNode,
            Why::Tainted => Self::Tainted,
            Why::TooSmall => Self::PoolTooSmall,
            Why::Full | Why::Draining => Self::PoolFull,
        }
    }
}

impl Obstacle {
    pub fn general(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, pool: Name::default(), claim: Name::default(), message: message.into() }
    }

    pub fn unweighed() -> Self {
        Self::in_brief(Reason::Unweighed, Name::default(), Name::default())
    }

    /// From the reason alone, which is all that a summary has.
    pub fn in_brief(reason: Reason, pool: Name, claim: Name) -> Self {
        let message = match reason {
            Reason::PoolFull => format!("pool {pool} has too few units to spare"),
            Reason::PoolTooSmall => format!("pool {pool} has fewer units than it asks for"),
            Reason::PoolMissing => format!("pool {pool} does not exist"),
            Reason::PoolRestoring => format!("pool {pool} was just restored"),
            Reason::PoolNotOnNode => format!("pool {pool} is not offered on any node that it can use"),
            Reason::TooManyUnits => format!("it asks for more units of pool {pool} than one holder may have"),
            Reason::AnnotationsTooLong => format!("its devices of pool {pool} would not fit into its annotations"),
            Reason::Tainted => format!("a taint keeps it off the free units of pool {pool}"),
            Reason::Maintenance => format!("it would have units of pool {pool} during their maintenance"),
            Reason::NamespaceBarred => format!("pool {pool} is not open to its namespace"),
            Reason::NamespaceLimit => format!("its namespace would be over its limit in pool {pool}"),
            Reason::TeamLimit => format!("one of its teams would be over its max in pool {pool}"),
            Reason::ClaimMissing => format!("claim {claim} does not exist"),
            Reason::ClaimDeleted => format!("claim {claim} is being deleted"),
            Reason::ClaimPending => format!("claim {claim} has yet to get its units"),
            Reason::ClaimInUse => format!("claim {claim} has no room for another pod"),
            Reason::ClaimElsewhere => format!("claim {claim} has its units on a node that it cannot use"),
            Reason::ClaimExpired => format!("claim {claim} has expired"),
            Reason::BeingPreempted => format!("the holders of its units of pool {pool} are being preempted"),
            Reason::NoNode => "no node suits it".into(),
            Reason::Undecodable => format!("an object of pool {pool} cannot be decoded"),
            Reason::NeedsANode => format!("the units of pool {pool} need a node first"),
            Reason::NoReading => format!("no reading of its licence server shows a seat of pool {pool} free"),
            Reason::NoMatch => format!("too few devices of pool {pool} match its selector"),
            Reason::Booked => format!("the free units of pool {pool} are booked before it would end"),
            Reason::GangIncomplete | Reason::GangWaiting => {
                "its gang waits until all its pods can start together".into()
            }
            Reason::NoQuota => "it lacks Kueue's quota".into(),
            Reason::NotRunning => return not_running(),
            Reason::Gated | Reason::NotTried | Reason::NotAdmitted | Reason::SchedulerError | Reason::Unweighed => {
                "it waits in line".into()
            }
        };
        Self { reason, pool, claim, message }
    }

    fn of(ask: &Ask, why: Why) -> Self {
        let pool = &ask.pool_name;
        // The scheduler's wording is about one node, and has to keep still as units come and go.
        let message = match why {
            Why::Undecodable => ask.undecodable.map(Undecodable::problem).unwrap_or_default(),
            Why::Full if ask.selection.is_some() => {
                format!("pool {pool} has too few devices to spare that match {:?}", ask.selector)
            }
            Why::Full if ask.count == 1 => format!("pool {pool} has no unit to spare"),
            Why::Full => format!("pool {pool} does not have {} to spare", counted(ask.count, "unit")),
            Why::NotOffered => format!("pool {pool} is not offered on any node that it can use"),
            _ => ask.explain_for(why, " on any one node"),
        };
        Self { reason: why.into(), pool: pool.clone(), claim: ask.claim_name.clone().unwrap_or_default(), message }
    }
}

/// Why an unbound pod has no place in the line, or no node though it has its units.
pub fn out_of_line(state: &State, pod: &Asker) -> Obstacle {
    if let Some(id) = pod.shape.gang.as_ref().filter(|_| pod.can_be_served()) {
        return match state.waiting_and_needed(id) {
            (waiting, needed) if waiting < needed => {
                let message = format!(
                    "its gang starts {needed} pods together, and lacks {} that no other gate holds back",
                    needed - waiting
                );
                Obstacle::general(Reason::GangIncomplete, message)
            }
            (_, needed) => Obstacle::general(
                Reason::GangWaiting,
                format!("{} of its gang must start first", counted(needed, "older pod")),
            ),
        };
    }
    match pod.last_try {
        _ if pod.gated != Gated::No => Obstacle::general(Reason::Gated, "a scheduling gate holds it back"),
        LastTry::None => Obstacle::general(Reason::NotTried, "no scheduler has tried it yet"),
        _ => Obstacle::general(Reason::NoNode, "no node suits it"),
    }
}

/// Nothing, if it could have everything now. A Claim that has no units yet is followed by the cause of that.
pub fn obstacles(state: &State, shape: &Shape, who: Who, uid: &str) -> Vec<Obstacle> {
    obstacles_given(state, &state.ignored_for_waiters(), shape, who, uid)
}

/// For a whole line, which need work out `ignored` only once.
pub fn obstacles_given(state: &State, ignored: &Ignored, shape: &Shape, who: Who, uid: &str) -> Vec<Obstacle> {
    if let Some(sight) = &state.partial {
        return super::summary::partial::obstacles(state, sight, uid);
    }
    let request = state.dispatch.get(uid).and_then(|waiter| state.dispatch.line.get(&waiter.request));
    let is_a_group = match who {
        Who::Workload => request.is_some_and(|request| request.members.len() > 1),
        _ => shape.gang.is_some() && !state.dispatch.gang_lets_go(uid),
    };
    let mut all = match request.filter(|_| is_a_group) {
        Some(gang) => {
            let is_meant = |way: &&Request| {
                shape.chosen.is_empty() || way.members.iter().any(|it| it.shape.chosen == shape.chosen)
            };
            in_every_way(gang.ways().iter().filter(is_meant).map(|way| gangs_obstacles(state, ignored, way)))
        }
        None => in_every_way(shape.ways().map(|way| own_obstacles(state, ignored, way, who, uid))),
    };
    if let Some(loan) = request.filter(|request| who == Who::Claim && request.id() != uid && all.is_empty()) {
        let ways = loan.ways().iter().filter(|way| way.has_member(uid));
        all = in_every_way(ways.map(|way| {
            way.members.iter().flat_map(|part| own_obstacles(state, ignored, &part.shape, who, &part.uid)).collect()
        }));
    }
    if let Some(no_quota) = super::kueue::obstacle(state, uid) {
        all.retain(|each| each.reason != Reason::GangWaiting);
        all.insert(0, no_quota);
    }
    let pending = all.iter().filter(|obstacle| obstacle.reason == Reason::ClaimPending);
    let takers = pending.filter_map(|obstacle| {
        let claim = state.claims.get(&shape.namespace, &obstacle.claim).filter(|claim| !claim.is_allocated())?;
        if claim.is_immediate() {
            return Some((&claim.metadata.uid, state.dispatch.get(&claim.metadata.uid)?));
        }
        let first = &state
            .dispatch
            .schedule
            .spans(&claim.spec.pool, &Account::Claim(claim.metadata.uid.clone()))
            .first()?
            .owner;
        Some((first, state.dispatch.get(first)?))
    });
    let waiting = takers.filter(|(_, taker)| taker.turn().is_none());
    let causes: Vec<Obstacle> =
        waiting.flat_map(|(uid, taker)| own_obstacles(state, ignored, &taker.shape, taker.who, uid)).collect();
    let full = all.iter().chain(&causes).filter(|each| each.reason == Reason::PoolFull);
    let late = full.filter_map(|each| late_reading(state, state.pools.get(&each.pool)?, crate::clock::now()));
    for cause in [causes.clone(), late.collect()].concat() {
        if !all.contains(&cause) {
            all.push(cause);
        }
    }
    all
}

/// From the obstacles to each way: none, if one of those is clear.
fn in_every_way(ways: impl Iterator<Item = Vec<Obstacle>>) -> Vec<Obstacle> {
    let mut all = Vec::new();
    for own in ways {
        if own.is_empty() {
            return own;
        }
        all.extend(Vec::from_iter(own.into_iter().filter(|obstacle| !all.contains(obstacle))));
    }
    all
}

/// A gang's pods all wait for the same. What is set aside for it goes by the name of its first.
fn gangs_obstacles(state: &State, ignored: &Ignored, gang: &Request) -> Vec<Obstacle> {
    let (outlook, first, pods) = (state.outlook(), &gang.members[0], counted(gang.members.len(), "pod"));
    let whole = if first.who == Who::Workload { "its set" } else { "its gang" };
    let mut all = own_obstacles(state, ignored, &first.shape, first.who, &first.uid);
    let assessment = outlook.assess(&first.shape, first.who, &first.uid);
    for (ask, take) in assessment.asks.iter().zip(assessment.outcomes(None)) {
        let (name, Some(pool)) = (&ask.pool_name, ask.pool) else { continue };
        let (wants, is_named) =
            (gang.wants(state, name), |each: &Obstacle| each.pool == *name && each.reason != Reason::PoolFull);
        let room = match take {
            Ok(take) if !pool.ties_claims_to_a_node() => take.room,
            _ => state.unused(pool),
        };
        let units = counted(wants, "unit");
        let limit = ask.limits.iter().position(|(team, most)| pool.usage.used_by(team) + wants > (*most).into());
        let (reason, message) = match (state.capacity(pool), limit.map(|at| ask.over_limit(at))) {
            _ if pool.is_per_host() || all.iter().any(is_named) => continue,
            (Some(size), _) if size < wants => {
                (Reason::PoolTooSmall, format!("{whole} of {pods} needs {units}, and pool {name} has {size}"))
            }
            (_, Some(why)) => (why.into(), format!("{whole} of {pods} needs {units}, and {}", ask.explain(why))),
            _ if room < wants => (
                Reason::PoolFull,
                format!("{whole} of {pods} needs {units}, and pool {name} has {} for it", room.max(0)),
            ),
            _ => continue,
        };
        all.retain(|each| each.pool != *name);
        all.push(Obstacle { reason, pool: name.clone(), claim: ask.claim_name.clone().unwrap_or_default(), message });
    }
    if all.is_empty() {
        all.push(Obstacle::general(Reason::GangWaiting, format!("{whole} waits until all {pods} can start together")));
    }
    all
}

/// Only those that can be told without a look at each node.
pub fn on_every_node(state: &State, shape: &Shape, who: Who, uid: &str) -> Vec<Obstacle> {
    let outlook = state.outlook();
    let found = in_every_way(shape.ways().map(|way| {
        let assessment = outlook.assess(way, who, uid);
        refusals(&assessment, None).into_iter().map(|(ask, why)| Obstacle::of(&assessment.asks[ask], why)).collect()
    }));
    if found.is_empty() { vec![Obstacle::unweighed()] } else { found }
}

fn own_obstacles(state: &State, ignored: &Ignored, shape: &Shape, who: Who, uid: &str) -> Vec<Obstacle> {
    let outlook = state.outlook();
    let assessment = outlook.assess(shape, who, uid);
    let mut found = Vec::new();
    let nodes = match who {
        Who::Claim if !assessment.ties_to_a_node() => Ok(Vec::new()),
        Who::Claim => Ok(state.known_nodes().map(|(node, _)| node).collect()),
        _ if shape.is_nodeless() => Ok(Vec::new()),
        _ => usable_nodes(state, ignored, shape),
    };
    let nodes = nodes.unwrap_or_else(|message| {
        found.push(Obstacle::general(Reason::NoNode, message));
        Vec::new()
    });

    // Of all the nodes, the one that comes nearest tells the most.
    let nearest = nodes.iter().map(|node| refusals(&assessment, Some(node))).min_by_key(|refusals| {
        let worst = refusals.iter().map(|(_, why)| *why).min();
        (worst.is_some(), std::cmp::Reverse(worst), refusals.len(), refusals.clone())
    });
    let nearest = nearest.unwrap_or_else(|| refusals(&assessment, None));
    found.extend(nearest.into_iter().map(|(ask, why)| Obstacle::of(&assessment.asks[ask], why)));
    found
}

/// Each ask that cannot be met, by its index.
fn refusals(assessment: &Assessment, node: Option<&Node>) -> Vec<(usize, Why)> {
    let why = |outcome: Result<Take, Why>| outcome.map_or_else(Some, |take| take.is_short().then_some(Why::Full));
    assessment.outcomes(node).enumerate().filter_map(|(ask, outcome)| Some((ask, why(outcome)?))).collect()
}

fn usable_nodes<'a>(state: &'a State, ignored: &Ignored, shape: &Shape) -> Result<Vec<&'a Node>, String> {
    let (mut usable, mut misfits) = (Vec::new(), Vec::new());
    for (node, load) in state.known_nodes().filter(|(node, _)| shape.constraints.allow(node)) {
        match verdict::check(&shape.requests, node, load, ignored) {
            Ok(()) => usable.push(node),
            Err(misfit) => misfits.push(misfit),
        }
    }
    if !usable.is_empty() {
        return Ok(usable);
    }
    Err(match misfits.iter().map(ToString::to_string).min_by_key(|words| (words.len(), words.clone())) {
        Some(misfit) => format!("no node has room for it ({misfit})"),
        None => "no node passes its node selector, affinity and tolerations".into(),
    })
}
