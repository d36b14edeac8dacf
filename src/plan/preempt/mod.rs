//! Chooses which holders must go so that waiters of higher priority can run.
//!
//! The choice is made afresh from the state each time. Holders that are already on their way out
//! count as gone, so nobody is evicted for units that are coming back anyway.

mod nodes;
mod victims;

use std::sync::Arc;

use self::nodes::Arriving;
pub use self::nodes::Refused;
use self::victims::{Contest, Freeable};
use super::State;
use super::assess::Assessment;
use super::line::offers::Offer;
use super::line::{Waiter, Who};
use super::planner::Planner;
use super::promises::Promises;
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::api::pool::Preemption;
use crate::facts::pods::Asker;
use crate::hash::HashSet;
use crate::model::shape::Shape;

/// Pods for which victims are chosen in one pass, since each choice visits the pool's Holds. The
/// next get their turn as these victims go.
const MAX_PREEMPTORS: usize = 32;

/// A pod that will be able to run once its victims, and the holders already leaving, have gone.
#[derive(Clone, Debug, PartialEq)]
pub struct Preemptor {
    pub pod: ObjectRef,
    /// Empty if its units need no node.
    pub node: Name,
    /// Empty once they are all on their way out, and until the scheduler has said where the pod can run.
    pub victims: Vec<ObjectRef>,
}

/// Pods, by UID, of which the caller knows more than the state does.
#[derive(Default)]
pub struct VictimHints {
    /// A disruption budget forbids their eviction.
    pub protected: HashSet<Name>,
    /// They were chosen last time and may already have been evicted.
    pub chosen: HashSet<Name>,
    /// Preemptors that have had their victims, while they wait.
    pub has_evicted: HashSet<Name>,
    /// Nobody will be evicted, so Berth's own view of the nodes will do where the scheduler's is not known.
    pub dry_run: bool,
}

impl State {
    fn preempts(&self, pool: &str) -> bool {
        self.pools.get(pool).is_some_and(|pool| pool.spec.preemption == Preemption::LowerPriority)
    }

    pub(super) fn preempts_for(&self, shape: &Shape) -> bool {
        self.pools_of(shape).iter().any(|pool| self.preempts(pool))
    }

    pub fn has_preemption(&self) -> bool {
        self.pools.keys().any(|pool| self.preempts(pool))
    }

    /// Goes down the line as it will be once the leaving holders have left.
    pub fn choose_victims(&self, hints: &VictimHints) -> Vec<Preemptor> {
        let contender = |uid: &str, waiter: &Waiter| {
            let able = !waiter.is_paused() && self.preempts_for(&waiter.shape);
            self.pods.get(uid).filter(|pod| able && pod.may_preempt)
        };
        let contenders = self.line.distinct().filter(|(rank, waiter)| contender(&rank.object.uid, waiter).is_some());
        let pools: HashSet<Name> = contenders.flat_map(|(_, waiter)| waiter.pools.iter().cloned()).collect();
        if pools.is_empty() {
            return Vec::new();
        }
        let mut freeable = Freeable::new(self, &pools, hints);
        let mut planner = Planner::expecting(self, &freeable.leaving());
        let mut hopeless = HashSet::default();
        let mut arriving = Arriving::marked(self);
        let (mut preemptors, mut searches, mut guesses) = (Vec::new(), 0, 0);
        let mut walk = self.walk();
        while let Some((rank, waiter)) = walk.next(&planner.promised) {
            let uid = &rank.object.uid;
            // A follower is looked at again once the other is bound, and by then may need nothing.
            if self.line.is_underway(uid) || waiter.is_paused() || planner.would_follow(waiter, uid) {
                walk.skip_its_like();
                continue;
            }
            let placed = planner.place(waiter, uid).is_some();
            let Some(pod) = contender(uid, waiter) else {
                if !placed {
                    walk.skip_its_like();
                }
                continue;
            };
            if placed {
                preemptors.extend(pod.preempting_on.clone().map(|node| Preemptor {
                    pod: pod.object.clone(),
                    node,
                    victims: Vec::new(),
                }));
                continue;
            }
            let unmarked = pod.preempting_on.is_none();
            let kind =
                unmarked.then(|| (Arc::as_ptr(&pod.shape), pod.priority, waiter.offered.as_deref().map(Offer::id)));
            if kind.is_some_and(|kind| hopeless.contains(&kind)) || self.refused_node(uid).is_some() {
                walk.skip_its_like();
                continue;
            }
            let needs_offer = self.nodes_differ_for(&pod.shape);
            let unoffered = needs_offer && unmarked && waiter.offered.is_none();
            let is_guess = (unoffered || (unmarked && !waiter.lacks_only_units())) && !hints.dry_run;
            let count = if is_guess { &mut guesses } else { &mut searches };
            if *count >= MAX_PREEMPTORS {
                walk.skip_its_like();
                continue;
            }
            let allowed = |node: &Name| {
                !needs_offer || ((unoffered || self.is_on_offer(waiter, pod, node)) && arriving.leave_room(pod, node))
            };
            // Where only the scheduler can tell, a node that it has offered goes before a guess.
            let is_listed = |node: &Name| {
                pod.preempting_on.as_ref() == Some(node)
                    || waiter.confinement().is_none_or(|offer| self.line.offers.lists(offer, node))
            };
            let guess = || {
                waiter
                    .confinement()
                    .filter(|offer| offer.is_sample)
                    .and_then(|_| freeable.best_node(&planner, waiter, pod, allowed))
            };
            let listed = freeable.best_node(&planner, waiter, pod, |node| allowed(node) && is_listed(node));
            let Some((node, mut victims)) = listed.or_else(guess) else {
                walk.skip_its_like();
                hopeless.extend(kind);
                continue;
            };
            *count += 1;
            if is_guess {
                victims.clear();
            } else {
                planner.expect(&freeable.doom(&victims));
                planner.place(waiter, uid);
                if needs_offer {
                    arriving.add(pod, node);
                }
            }
            let victims = victims.iter().map(|victim| victim.object.clone()).collect();
            preemptors.push(Preemptor { pod: pod.object.clone(), node: node.into(), victims });
        }
        preemptors
    }

    /// Of the nodes on which kube-scheduler would evict these pods, those where the pod could then
    /// have its units, if need be by preempting further holders.
    pub fn worth_preempting<'a>(
        &self,
        pod: &Asker,
        candidates: impl Iterator<Item = (&'a Name, Vec<&'a str>)>,
    ) -> HashSet<&'a Name> {
        // A bound pod makes room to grow where it is, and has its units.
        if pod.is_bound() {
            return candidates.map(|(name, _)| name).collect();
        }
        let (pools, hints) = (self.pools_of(&pod.shape).into_iter().collect(), VictimHints::default());
        let mut freeable = Freeable::new(self, &pools, &hints);
        let mut returning = Promises::default();
        freeable.leaving().iter().for_each(|promise| returning.make(promise));
        let mut worthwhile = HashSet::default();
        for (name, victims) in candidates {
            let Some(node) = self.node(name) else { continue };
            let freed = freeable.doom(&victims.iter().filter_map(|uid| self.pods.get(uid)).collect::<Vec<_>>());
            freed.iter().for_each(|promise| returning.make(promise));
            let assessment =
                Contest::new(Assessment::new(self, &pod.shape, Who::Pod, &pod.object.uid, returning.seen_by(&[])));
            if freeable.victims(&assessment, Some(node), pod).is_some_and(|more| more.is_empty() || pod.may_preempt) {
                worthwhile.insert(name);
            }
            freed.iter().for_each(|promise| returning.withdraw(promise));
            freeable.doomed.clear();
        }
        worthwhile
    }
}
