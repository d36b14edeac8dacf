//! The answer to kube-scheduler's question: on which of these nodes can the pod have what it asks for?

use tokio::time::Instant;

use super::assess::{Assessment, Refusal};
use super::reason::Why;
use super::shortlist::Shortlist;
use crate::Name;
use crate::cluster::pod::Pod;
use crate::fit::node::{Load, Node};
use crate::fit::verdict::Misfit;
use crate::hash::HashMap;
use crate::pools::state::State;
use crate::pools::state::line::{Urgency, Who};
use crate::pools::state::offers::Offer;
use crate::pools::state::pods::{Asker, REASON_PREFIX};
use crate::pools::state::pool::PoolEntry;
use crate::pools::state::shape::Shape;

/// A node that the scheduler offers: by name, or whole if it keeps the node cache itself.
#[derive(Clone, Copy)]
pub struct Offered<'a> {
    pub name: &'a str,
    pub node: Option<&'a Node>,
}

#[derive(Debug, PartialEq)]
pub struct Rejection {
    pub reason: String,
    /// Evicting pods for cpu or memory would not help.
    pub unresolvable: bool,
}

#[derive(Debug, Default)]
pub struct Filtered {
    pub passed: Vec<Passed>,
    /// Indexes into the offered nodes, and into `rejections`.
    pub failed: Vec<(usize, usize)>,
    pub rejections: Vec<Rejection>,

    /// Some refusal may be only for the sake of another waiter.
    outranked: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Passed {
    /// An index into the offered nodes.
    pub at: usize,
    /// The fewest units that any ask would leave to spare there.
    pub spare: i64,
}

#[derive(PartialEq, Eq, Hash)]
enum Cause {
    UnknownNode,
    Units(Refusal),
    Fit(Misfit),
}

/// Why one ask rules out some of the offered nodes.
#[derive(Debug, PartialEq)]
pub struct Unsuitable<'a> {
    pub pool: Name,
    pub claim: Option<Name>,
    pub nodes: Vec<(&'a str, String)>,
}

const UNKNOWN_NODE: &str = "the node is not known yet";

impl Filtered {
    pub fn any_pass(&self) -> bool {
        !self.passed.is_empty()
    }

    /// Puts the cause into words, once for all the nodes that share it, and returns its index.
    fn reject(&mut self, cause: &Cause, assessment: &Assessment) -> usize {
        let (reason, unresolvable) = match cause {
            Cause::UnknownNode => (format!("{REASON_PREFIX}{UNKNOWN_NODE}"), true),
            Cause::Units(refusal) => {
                self.outranked |=
                    matches!(refusal.why, Why::Full | Why::NamespaceLimit | Why::ClaimInUse | Why::ClaimPending);
                (format!("{REASON_PREFIX}{}", assessment.explain(*refusal)), true)
            }
            Cause::Fit(misfit) => (misfit.to_string(), misfit.unresolvable),
        };
        self.rejections.push(Rejection { reason, unresolvable });
        self.rejections.len() - 1
    }
}

impl State {
    /// Judges the offered nodes. A pod that is refused on all of them joins the waiting line.
    /// `shortlist` is how many of a long list of passing nodes to return; 0 for all.
    pub fn filter(
        &mut self,
        pod: &Pod,
        shape: &Shape,
        offered: &[Offered],
        shortlist: usize,
        now: Instant,
    ) -> Filtered {
        let uid = &pod.metadata.uid;
        self.observe_pod(pod, shape);
        if let Some(cause) = self.line.pausing_for(uid, now) {
            let reason = format!("{REASON_PREFIX}pausing after a failed bind: {cause}");
            let (rejections, failed) =
                (vec![Rejection { reason, unresolvable: true }], (0..offered.len()).map(|at| (at, 0)));
            self.note_refusal(uid);
            return Filtered { rejections, failed: failed.collect(), ..Filtered::default() };
        }
        let mut unplanned = true;
        if let Some(waiter) = self.line.get_mut(uid) {
            unplanned = waiter.missed.blameless && waiter.missed.until.take().is_some();
        }
        self.plan_if(Urgency::BeforeNextAnswer, now);
        if let Some(waiter) = self.line.get_mut(uid) {
            waiter.lingers_until = None;
            // This is the try that a wake would have asked for.
            if let Some(turn) = &mut waiter.turn {
                (turn.tried, turn.wake_pending) = (true, false);
            }
        }
        let filtered = self.judge(pod, shape, offered, shortlist);
        if filtered.any_pass() {
            self.prepare_rewind(uid);
        }
        let Some(asker) = self.pods.get(uid).filter(|asker| asker.can_be_scheduled() && !filtered.any_pass()) else {
            return filtered;
        };

        let rank = asker.rank();
        let ahead = self.line.last_served.as_ref().is_some_and(|last| rank < *last);
        let (asker, may_preempt) = (asker.clone(), asker.may_preempt && self.preempts_for(shape));
        self.join_line(rank, asker.shape.clone(), Who::Pod);
        let mut offer = self.offer_to(&asker, offered, now);
        let was_vouched_for = self.is_vouched_for(uid, now);
        self.note_refusal(uid);
        let (mut misplaced, mut news) = (false, false);
        if let Some(waiter) = self.line.get_mut(uid) {
            waiter.refused_for_fit = filtered.rejections.iter().any(|each| !each.reason.starts_with(REASON_PREFIX));
            // Refused in its turn: the plan chose a node that the scheduler rules out.
            // Its clock runs on, so that refusals cannot renew the turn for ever.
            misplaced = waiter.turn.as_mut().map(|turn| turn.wakes = 0).is_some();
            offer.confines |= misplaced || waiter.confinement().is_some();
            let differs = |old: Option<&Offer>| {
                old.is_none_or(|old| old.id() != offer.id() || old.omits_mark != offer.omits_mark)
            };
            unplanned |= offer.confines && differs(waiter.confinement());
            news = may_preempt && (!was_vouched_for || differs(waiter.offered.as_ref()));
            waiter.offered = Some(offer);
        }
        if misplaced || (unplanned && ahead && filtered.outranked) {
            self.plan(now);
            let filtered = self.judge(pod, shape, offered, shortlist);
            if filtered.any_pass() {
                self.line.mark_woken(uid);
            }
            return filtered;
        }
        if unplanned || news {
            self.disturb_line(Urgency::Soon);
        }
        filtered
    }

    fn offer_to(&mut self, pod: &Asker, offered: &[Offered], now: Instant) -> Offer {
        let mut offer = self.line.offers.make(offered.iter().map(|node| node.name), now);
        let (shape, needed) = (&pod.shape, self.needs_offer(&pod.shape));
        // The scheduler first tries a nominated node alone, which says nothing of the others.
        let omitted = |node: &Name| needed && !pod.nominated && !self.line.offers.includes(&offer, node);
        offer.omits_mark = pod.preempting_on.clone().filter(omitted);

        // Before units are collected or freed for a pod, it must be known where it can use them.
        let wanted = || self.pools_of(shape).iter().map(|pool| u64::from(self.wanted_by(shape, pool))).sum::<u64>();
        let chooses_node = || (pod.may_preempt && self.preempts_for(shape)) || wanted() > 1;
        let is_served = |name: &Name| {
            let mut nodes = offered.iter().filter_map(|offer| offer.node.or_else(|| self.node(offer.name)));
            nodes.any(|node| node.allocatable.scalar(name) == 0)
        };
        offer.confines = offer.omits_mark.is_some()
            || (needed && shape.constraints.incomplete && chooses_node())
            || shape.requests.servable().any(is_served);
        offer
    }

    /// Whether the pod's pools differ from node to node, so that it matters which nodes it can use.
    pub(in crate::pools) fn needs_offer(&self, shape: &Shape) -> bool {
        self.pools_of(shape).iter().filter_map(|name| self.pools.get(name)).any(PoolEntry::differs_by_node)
    }

    fn judge(&self, pod: &Pod, shape: &Shape, offered: &[Offered], shortlist: usize) -> Filtered {
        let (uid, shortlist) = (&pod.metadata.uid, Shortlist::new(self, pod, shape, offered.len(), shortlist));
        let assessment = self.assess(shape, Who::Pod, uid, self.line.promised.seen_by(self.line.promises_to(uid)));
        let mut filtered = Filtered::default();
        let mut known: HashMap<Cause, usize> = HashMap::default();
        let idle = Load::default();
        for at in shortlist.order() {
            let offer = offered[at];
            let entry = self.nodes.get(offer.name);
            let verdict = offer.node.or_else(|| entry?.node.as_ref()).ok_or(Cause::UnknownNode).and_then(|node| {
                let spare = assessment.verdict(node).map_err(Cause::Units)?;
                self.check_offered(&shape.requests, node, entry.map_or(&idle, |entry| &entry.load))
                    .map_err(Cause::Fit)?;
                Ok(spare)
            });
            match verdict {
                Ok(spare) => filtered.passed.push(Passed { at, spare }),
                Err(cause) => {
                    let rejection = known.entry(cause).or_insert_with_key(|cause| filtered.reject(cause, &assessment));
                    filtered.failed.push((at, *rejection));
                }
            }
            if shortlist.has_seen_enough(filtered.passed.len()) {
                break;
            }
        }
        shortlist.cut(offered, &mut filtered);
        filtered
    }

    /// The same verdicts as [`Self::filter`] on units, told ask by ask. The pod does not join the line.
    pub fn unsuitable<'a>(
        &mut self,
        shape: &Shape,
        uid: &str,
        offered: &[Offered<'a>],
        now: Instant,
    ) -> Vec<Unsuitable<'a>> {
        self.plan_if(Urgency::BeforeNextAnswer, now);
        let assessment = self.assess(shape, Who::Pod, uid, self.line.promised.seen_by(self.line.promises_to(uid)));
        let asks = &assessment.asks;
        let mut answer: Vec<Unsuitable> = asks
            .iter()
            .map(|ask| Unsuitable { pool: ask.pool_name.clone(), claim: ask.claim_name.clone(), nodes: Vec::new() })
            .collect();
        for offer in offered {
            let Some(node) = offer.node.or_else(|| self.node(offer.name)) else {
                answer.iter_mut().for_each(|ask| ask.nodes.push((offer.name, UNKNOWN_NODE.into())));
                continue;
            };
            let outcomes: Vec<_> = assessment.outcomes(Some(node)).collect();
            for (index, (ask, outcome)) in asks.iter().zip(&outcomes).enumerate() {
                // Asks that overdraw a pool together are each unsuitable, not just the last.
                let mut same_pool = asks.iter().zip(&outcomes).filter(|(other, _)| other.pool_name == ask.pool_name);
                let overdrawn = same_pool.find_map(|(other, outcome)| match outcome {
                    Ok(take) if take.is_short() => Some(other.explain(Why::Full)),
                    Err(why @ (Why::TooSmall | Why::NamespaceLimit)) => Some(other.explain(*why)),
                    _ => None,
                });
                let reason = match (outcome, overdrawn) {
                    (Err(why), _) => ask.explain(*why),
                    (Ok(take), Some(reason)) if take.new > 0 => reason,
                    _ => continue,
                };
                answer[index].nodes.push((offer.name, reason));
            }
        }
        answer
    }
}
