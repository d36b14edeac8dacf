//! Holds the plan's choice of victims to the scheduler's word. A pod preempts only on a node that the scheduler has
//! just offered it, and never on a second one after the scheduler has refused the first.

use std::collections::BTreeSet;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{State, Waiter};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::facts::asker::{Asker, LastTry};
use crate::model::node::Node;
use crate::model::shape::Shape;
use crate::plan::schedule::Account;
use crate::plan::{Decision, Purpose, Verdict, Victim, VictimHints, Who, once_leavers_have_left, plan};

/// A request that will be able to run once its victims, and the holders already leaving, have gone.
#[derive(Clone, Debug, PartialEq)]
pub struct Preemptor {
    /// The pod that stands for it, or its Claim.
    pub object: ObjectRef,
    pub who: Who,
    /// Empty if its units need no node, or it is a gang.
    pub node: Name,
    /// The pools of the alternatives that it is to have.
    pub chosen: Name,
    /// Empty once they are all on their way out, and until the scheduler has said where the pod can run.
    pub victims: Vec<Victim>,
}

impl Preemptor {
    /// Its victims, but for loans.
    pub fn pods(&self) -> impl Iterator<Item = &ObjectRef> {
        self.victims.iter().filter_map(|victim| if let Victim::Pod(pod) = victim { Some(pod) } else { None })
    }
}

#[derive(Default)]
pub struct Preemption {
    pub preemptors: Vec<Preemptor>,
    /// When holders that are too young to go no longer are.
    pub valid_until: Option<Timestamp>,
    /// Some request might preempt if a node had room.
    pub awaits_nodes: bool,
}

/// A preemptor that cannot run on its node: the scheduler rules it out, or it cannot be bound.
#[derive(Debug, PartialEq)]
pub struct Refused {
    pub pod: ObjectRef,
    pub node: Name,
    /// It has had its victims. If not, it may choose again.
    pub evicted: bool,
}

impl State {
    pub(super) fn preempts_for(&self, shape: &Shape) -> bool {
        self.pools_of(shape).iter().any(|pool| self.preempts(pool))
    }

    pub fn preempts(&self, pool: &str) -> bool {
        self.pools.get(pool).is_some_and(|pool| pool.spec.preempts())
    }

    /// Whether this replica could mark any pod. One that does not lead marks only those whose nodes it alone knows.
    pub fn could_preempt(&self, leads: bool) -> bool {
        let mut pools = self.dispatch.pools.iter().filter(|(name, _)| self.preempts(name));
        pools.any(|(_, pool)| {
            leads || pool.open.iter().filter_map(|uid| self.dispatch.get(uid)).any(|each| self.knows_nodes_of(each))
        })
    }

    /// Plans the pools that preempt, as they will be once the leaving holders have left.
    pub fn choose_victims(&self, hints: &VictimHints) -> Preemption {
        let (line, mut chosen) = (&self.dispatch.line, Preemption::default());
        let mut left = BTreeSet::from_iter(line.pools().filter(|pool| self.preempts(pool)));
        while let Some(pool) = left.pop_first() {
            let pools = line.connected(pool);
            left.retain(|pool| !pools.contains(*pool));
            let plan = plan(self, line, &self.assumptions(&pools, Purpose::Preempt(hints)).0, crate::clock::now());
            chosen.preemptors.extend(plan.decisions.into_iter().filter_map(|decision| self.preemptor(decision, hints)));
            chosen.valid_until = chosen.valid_until.into_iter().chain(plan.valid_until).min();
            chosen.awaits_nodes |= plan.awaits_nodes;
        }
        chosen
    }

    /// The node for which it is marked as a preemptor. That is empty if it needs none.
    fn mark_of(&self, waiter: &Waiter) -> Option<Name> {
        match waiter.who {
            Who::Claim => waiter.rank.is_preempting().then(Name::default),
            _ => self.pods.get(&waiter.object().uid)?.preempting_on.clone(),
        }
    }

    /// Every pod and Claim that is marked as a preemptor, with its node.
    pub fn marks(&self) -> impl Iterator<Item = (&ObjectRef, Name)> {
        let pods = self.pods.preemptors().filter_map(|pod| Some((&pod.object, pod.preempting_on.clone()?)));
        pods.chain(self.dispatch.preempting_claims.iter().map(|claim| (claim, Name::default())))
    }

    fn preemptor(&self, Decision { verdict, seats, .. }: Decision, hints: &VictimHints) -> Option<Preemptor> {
        let mark_of = |uid: &Name| self.mark_of(self.dispatch.get(uid)?);
        let seat = seats.iter().find(|seat| mark_of(&seat.uid).is_some()).or(seats.first())?;
        let (waiter, marked) = (self.dispatch.get(&seat.uid)?, mark_of(&seat.uid));
        let is_single_pod = waiter.who == Who::Pod && waiter.shape.gang.is_none();
        let (node, victims) = match verdict {
            Verdict::Start(_) => (marked?, Vec::new()),
            Verdict::Reserve(_) => return None,
            Verdict::Evict(victims) => {
                let is_unoffered = waiter.offered.is_none() && self.nodes_differ_for(&waiter.shape);
                let is_a_guess = is_single_pod && marked.is_none() && (is_unoffered || !waiter.lacks_only_units());
                let node = seat.node.clone().filter(|_| is_single_pod).unwrap_or_default();
                (node, if is_a_guess && !hints.dry_run { Vec::new() } else { victims })
            }
        };
        Some(Preemptor { object: waiter.object().clone(), who: waiter.who, node, chosen: seat.chosen.clone(), victims })
    }

    /// Whether the scheduler's word, on this node if one is given, is recent enough for victims to be chosen.
    pub fn is_vouched_for(&self, uid: &str, node: Option<&str>, now: Instant) -> bool {
        let offers = &self.dispatch.offers;
        let vouches = |offer| offers.is_fresh(offer, now) && node.is_none_or(|node| offers.lists(offer, node));
        let waiter = self.dispatch.get(uid);
        // The scheduler sees a gang only at its turn, and a Claim never, so Berth's own view of the nodes must do.
        waiter.is_some_and(|waiter| {
            let is_offered = || !self.nodes_differ_for(&waiter.shape) || waiter.offered.as_deref().is_some_and(vouches);
            waiter.who == Who::Claim || waiter.shape.gang.is_some() || (waiter.lacks_only_units() && is_offered())
        })
    }

    /// Whether this replica has been told which nodes the waiter can use, and that matters.
    pub fn knows_nodes_of(&self, waiter: &Waiter) -> bool {
        waiter.offered.is_some() && waiter.shape.gang.is_none() && self.nodes_differ_for(&waiter.shape)
    }

    /// A mark stands for an offer of its node, which another replica may have had.
    pub(super) fn is_on_offer(&self, waiter: &Waiter, pod: &Asker, node: &Name) -> bool {
        let marked = pod.preempting_on.as_ref() == Some(node);
        waiter.offered.as_ref().map_or(marked, |offer| {
            self.dispatch.offers.allows(offer, node) || (marked && offer.omits_mark.as_ref() != Some(node))
        })
    }

    /// The pod's marked node, if the scheduler refuses it although every rule that Berth copies allows it.
    pub fn refused_node(&self, uid: &str) -> Option<&Node> {
        let pod = self.pods.get(uid).filter(|pod| pod.can_be_served())?;
        let (node, load) = self.site(pod.preempting_on.as_ref()?)?;
        let refused = match self.dispatch.get(uid) {
            Some(waiter) => {
                !self.dispatch.is_underway(uid)
                    && waiter.offered.as_ref().is_some_and(|offer| offer.omits_mark == pod.preempting_on)
            }
            None => pod.last_try == LastTry::Elsewhere,
        };
        let allowed =
            || pod.shape.constraints.allow(node) && self.check_offered(&pod.shape.requests, node, load).is_ok();
        (refused && allowed()).then_some(node)
    }

    pub fn refused_preemptors(&self) -> Vec<Refused> {
        let refusal = |pod: &Asker| {
            let waiter = self.dispatch.get(&pod.object.uid);
            if waiter.is_some_and(|waiter| waiter.wasted_its_victims) {
                return Some(Refused { pod: pod.object.clone(), node: pod.preempting_on.clone()?, evicted: true });
            }
            let node = self.refused_node(&pod.object.uid)?;
            let evicted = match waiter {
                Some(waiter) => self.has_evicted(waiter, pod, node)?,
                // No node at all will do, and its units may have gone to others already.
                None => true,
            };
            Some(Refused { pod: pod.object.clone(), node: node.name.clone(), evicted })
        };
        self.pods.preemptors().filter_map(refusal).collect()
    }

    /// `None` if it does not matter, since the pod can have its units on another node with no further victim.
    fn has_evicted(&self, waiter: &Waiter, pod: &Asker, marked: &Node) -> Option<bool> {
        once_leavers_have_left(self, pod, crate::clock::now(), |outlook| {
            let assessment = outlook.assess(&pod.shape, Who::Pod, &pod.object.uid);
            let has_room = |node: &Node| assessment.verdict(node).is_ok();
            if self.known_nodes().any(|(node, _)| self.is_on_offer(waiter, pod, &node.name) && has_room(node)) {
                return None;
            }
            let domains = [Name::default(), marked.name.clone()].map(Account::Domain);
            let is_leaving =
                |pool: &Name| domains.iter().any(|domain| !outlook.schedule.spans(pool, domain).is_empty());
            Some(has_room(marked) || waiter.pools.iter().any(is_leaving))
        })
    }
}
