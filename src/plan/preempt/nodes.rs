//! Where a pod may preempt: only on a node that the scheduler has just offered it, and never on a
//! second one after the scheduler has refused the first.

use tokio::time::Instant;

use super::{Freeable, VictimHints};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::facts::pods::{Asker, LastTry};
use crate::hash::HashMap;
use crate::model::constraints::Reach;
use crate::model::node::Node;
use crate::plan::State;
use crate::plan::assess::Assessment;
use crate::plan::line::{Waiter, Who};
use crate::plan::promises::{Promise, Promises};

/// A preemptor that cannot run on its node: the scheduler rules it out, or it cannot be bound.
#[derive(Debug, PartialEq)]
pub struct Refused {
    pub pod: ObjectRef,
    pub node: Name,
    /// It has had its victims. If not, it may choose again.
    pub evicted: bool,
}

impl State {
    /// Whether the scheduler's word, on this node if one is given, is recent enough for victims to be chosen.
    pub fn is_vouched_for(&self, uid: &str, node: Option<&str>, now: Instant) -> bool {
        let offers = &self.line.offers;
        let vouches = |offer| offers.is_fresh(offer, now) && node.is_none_or(|node| offers.lists(offer, node));
        let waiter = self.line.get(uid);
        waiter.filter(|waiter| waiter.lacks_only_units()).is_some_and(|waiter| {
            !self.nodes_differ_for(&waiter.shape) || waiter.offered.as_deref().is_some_and(vouches)
        })
    }

    /// Whether this replica has been told which nodes the waiter can use, and that matters.
    pub fn knows_nodes_of(&self, waiter: &Waiter) -> bool {
        waiter.offered.is_some() && self.nodes_differ_for(&waiter.shape)
    }

    /// A mark stands for an offer of its node, which another replica may have had.
    pub(super) fn is_on_offer(&self, waiter: &Waiter, pod: &Asker, node: &Name) -> bool {
        let marked = pod.preempting_on.as_ref() == Some(node);
        waiter.offered.as_ref().map_or(marked, |offer| {
            self.line.offers.allows(offer, node) || (marked && offer.omits_mark.as_ref() != Some(node))
        })
    }

    /// The pod's marked node, if the scheduler refuses it although every rule that Berth copies allows it.
    pub fn refused_node(&self, uid: &str) -> Option<&Node> {
        let pod = self.pods.get(uid).filter(|pod| pod.can_be_served())?;
        let (node, load) = self.site(pod.preempting_on.as_ref()?)?;
        let refused = match self.line.get(uid) {
            Some(waiter) => {
                !self.line.is_underway(uid)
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
            let waiter = self.line.get(&pod.object.uid);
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
        let (pools, hints) = (self.pools_of(&pod.shape).into_iter().collect(), VictimHints::default());
        let freeable = Freeable::new(self, &pools, &hints);
        let (leaving, mut returning) = (freeable.leaving(), Promises::default());
        leaving.iter().for_each(|promise| returning.make(promise));
        let assessment = Assessment::new(self, &pod.shape, Who::Pod, &pod.object.uid, returning.seen_by(&[]));
        let has_room = |node: &Node| assessment.verdict(node).is_ok();
        if self.known_nodes().any(|(node, _)| self.is_on_offer(waiter, pod, &node.name) && has_room(node)) {
            return None;
        }
        let leaves_there = |promise: &Promise| matches!(promise, Promise::Units { domain, .. } if domain.is_empty() || *domain == marked.name);
        Some(has_room(marked) || leaving.iter().any(leaves_there))
    }
}

/// The preemptors that are on their way to a node. The scheduler's offers know nothing of them, so
/// two that could rule each other out take turns.
#[derive(Default)]
pub(super) struct Arriving<'a> {
    on_node: HashMap<&'a str, Reach>,
    in_namespace: HashMap<&'a str, Reach>,
}

impl<'a> Arriving<'a> {
    pub fn marked(state: &'a State) -> Self {
        let mut arriving = Self::default();
        for pod in state.pods.preemptors().filter(|pod| state.nodes_differ_for(&pod.shape)) {
            pod.preempting_on.iter().for_each(|node| arriving.add(pod, node));
        }
        arriving
    }

    pub fn add(&mut self, pod: &'a Asker, node: &'a str) {
        for reach in
            [self.on_node.entry(node).or_default(), self.in_namespace.entry(&pod.object.namespace).or_default()]
        {
            *reach = pod.shape.constraints.reach.max(*reach);
        }
    }

    pub fn leave_room(&self, pod: &Asker, node: &Name) -> bool {
        let within = |others: Option<&Reach>| others.map(|reach| pod.shape.constraints.reach.max(*reach));
        pod.preempting_on.as_ref() == Some(node)
            || (within(self.on_node.get(node.as_str())) < Some(Reach::Node)
                && within(self.in_namespace.get(pod.object.namespace.as_str())) < Some(Reach::Zone))
    }
}
