//! The answer to kube-scheduler's question: on which of these nodes can the pod have what it asks for?

use tokio::time::Instant;

use super::binds::BindWait;
use super::gangs::WAITS_FOR_ITS_GANG;
use super::offers::Offer;
use super::shortlist::Shortlist;
use super::{State, Urgency};
use crate::Name;
use crate::facts::asker::{Asker, REASON_PREFIX};
use crate::hash::HashMap;
use crate::model::node::{Load, Node};
use crate::model::pod::Pod;
use crate::model::shape::Shape;
use crate::model::verdict::Misfit;
use crate::plan::Who;
use crate::plan::assess::reason::Why;
use crate::plan::assess::{Assessment, Refusal};

/// A node that the scheduler offers: by name, or whole if it keeps the node cache itself.
#[derive(Clone, Copy)]
pub struct OfferedNode<'a> {
    pub name: &'a str,
    pub node: Option<&'a Node>,
}

#[derive(Clone, Debug, PartialEq)]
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
    /// Some node was refused for cpu or the like.
    is_for_fit: bool,
    /// The pools of the alternatives with which nodes pass.
    chosen: Name,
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

pub(super) const UNKNOWN_NODE: &str = "the node is not known yet";

impl Rejection {
    /// A node that has the units for one way lacks only what that says.
    fn and(&self, other: &Self) -> Self {
        match (self.reason.starts_with(REASON_PREFIX), other.reason.strip_prefix(REASON_PREFIX)) {
            (true, None) => other.clone(),
            (true, Some(more)) if !self.reason.contains(more) => {
                Self { reason: format!("{}, and {more}", self.reason), unresolvable: true }
            }
            _ => self.clone(),
        }
    }
}

impl Filtered {
    pub fn any_pass(&self) -> bool {
        !self.passed.is_empty()
    }

    fn refusing_all(offered: &[OfferedNode], reason: &str) -> Self {
        let rejections = vec![Rejection { reason: format!("{REASON_PREFIX}{reason}"), unresolvable: true }];
        Self { rejections, failed: (0..offered.len()).map(|at| (at, 0)).collect(), ..Self::default() }
    }

    /// For two ways that both fail on every node.
    fn and(self, other: Self) -> Self {
        let (outranked, is_for_fit) = (self.outranked || other.outranked, self.is_for_fit || other.is_for_fit);
        let (mut both, mut known) = (Self { outranked, is_for_fit, ..Self::default() }, HashMap::default());
        let others = HashMap::from_iter(other.failed);
        for (at, first) in self.failed {
            let Some(second) = others.get(&at) else { continue };
            let rejection = known.entry((first, *second)).or_insert_with(|| {
                both.rejections.push(self.rejections[first].and(&other.rejections[*second]));
                both.rejections.len() - 1
            });
            both.failed.push((at, *rejection));
        }
        both
    }

    /// Puts the cause into words, once for all the nodes that share it, and returns its index.
    fn reject(&mut self, cause: &Cause, assessment: &Assessment) -> usize {
        let (reason, unresolvable) = match cause {
            Cause::UnknownNode => (format!("{REASON_PREFIX}{UNKNOWN_NODE}"), true),
            Cause::Units(refusal) => {
                self.outranked |= matches!(
                    refusal.why,
                    Why::Full
                        | Why::Draining
                        | Why::NamespaceLimit
                        | Why::TeamLimit(_)
                        | Why::ClaimInUse
                        | Why::ClaimCrowded
                        | Why::ClaimPending
                );
                (format!("{REASON_PREFIX}{}", assessment.explain(*refusal)), true)
            }
            Cause::Fit(misfit) => {
                self.is_for_fit = true;
                (misfit.to_string(), misfit.unresolvable)
            }
        };
        self.rejections.push(Rejection { reason, unresolvable });
        self.rejections.len() - 1
    }
}

impl State {
    /// Judges the offered nodes. A pod that passes has its units set aside, and one that does not joins the line.
    /// `shortlist` is how many of a long list of passing nodes to return; 0 for all.
    pub fn filter(
        &mut self,
        pod: &Pod,
        shape: &Shape,
        offered: &[OfferedNode],
        shortlist: usize,
        now: Instant,
    ) -> Filtered {
        let uid = &pod.metadata.uid;
        self.edit().observe_pod(pod, shape);
        if let Some(cause) = self.dispatch.pausing_for(uid, now) {
            let filtered = Filtered::refusing_all(offered, &format!("pausing after a failed bind: {cause}"));
            self.dispatch.note_refusal(uid);
            return filtered;
        }
        let unplanned = self.dispatch.resume(uid);
        self.plan_if(Urgency::BeforeNextAnswer, now);
        self.dispatch.mark_tried(uid);
        let mut filtered = self.judge(pod, shape, offered, shortlist);
        let Some(asker) = self.pods.get(uid).filter(|asker| asker.can_be_served()).cloned() else { return filtered };
        if !filtered.any_pass() && self.refuse(&asker, offered, &filtered, unplanned, now) {
            self.dispatch.disturb_for(uid, Urgency::BeforeNextAnswer);
            self.plan_if(Urgency::BeforeNextAnswer, now);
            filtered = self.judge(pod, shape, offered, shortlist);
        }
        if filtered.any_pass() {
            self.dispatch.mark_tried(uid);
            self.set_aside(pod, shape, offered, &filtered, now);
        }
        filtered
    }

    /// Where several nodes pass, it takes the one that the plan had in mind, or the first, until the bind says which.
    fn set_aside(&mut self, pod: &Pod, shape: &Shape, offered: &[OfferedNode], filtered: &Filtered, now: Instant) {
        let uid = &pod.metadata.uid;
        let planned = self.dispatch.get(uid).and_then(|waiter| waiter.turn()?.node.as_deref());
        let chosen =
            filtered.passed.iter().map(|node| offered[node.at]).min_by_key(|offer| Some(offer.name) != planned);
        let node = chosen.and_then(|offer| offer.node.or_else(|| self.node(offer.name)));
        let way = shape.ways().find(|way| way.chosen == filtered.chosen).unwrap_or(shape);
        let allotments = self.outlook().assess(way, Who::Pod, uid).allot_alone(node);
        let patience = if shape.has_claimed_volumes { BindWait::Volumes } else { BindWait::Nothing };
        self.dispatch.pass(
            uid,
            (self.facts.pools_of(shape), allotments, self.facts.holds_wanted_by(shape)),
            patience,
            now,
        );
    }

    /// Puts the pod in line. True if a new plan might change the answer.
    fn refuse(
        &mut self,
        pod: &Asker,
        offered: &[OfferedNode],
        filtered: &Filtered,
        unplanned: bool,
        now: Instant,
    ) -> bool {
        let uid = &pod.object.uid;
        let planned = self.pools_of(&pod.shape).into_iter().filter_map(|pool| self.dispatch.pools.get(&pool));
        let is_for_a_waiter = planned
            .flat_map(|pool| &pool.planned)
            .filter_map(|uid| self.dispatch.get(uid))
            .any(|other| !other.allotments.is_empty());
        let is_for_a_waiter = is_for_a_waiter
            || self
                .pools_of(&pod.shape)
                .iter()
                .any(|pool| self.dispatch.schedule.of(pool).is_some_and(|pool| pool.is_closed));
        let may_preempt = pod.may_preempt && self.preempts_for(&pod.shape);
        self.dispatch.join_pod(pod, &self.facts);
        self.dispatch.note_refusal(uid);
        let mut offer = self.offer_to(pod, offered, now);
        let was_vouched_for = self.is_vouched_for(uid, None, now);
        let Some(waiter) = self.dispatch.get_mut(uid) else { return false };
        waiter.refused_for_fit = filtered.is_for_fit;
        // Refused in its turn: the plan chose a node that the scheduler rules out, or has not sampled.
        // Its clock runs on, so that refusals cannot renew the turn for ever.
        let misplaced = waiter.turn_mut().map(|turn| turn.wakes = 0).is_some();
        offer.confines |= (misplaced && offer.rules_some_out()) || waiter.confinement().is_some();
        let differs =
            |old: Option<&Offer>| old.is_none_or(|old| old.id() != offer.id() || old.omits_mark != offer.omits_mark);
        let unplanned = unplanned || (offer.confines && differs(waiter.confinement()));
        let news = may_preempt && (!was_vouched_for || differs(waiter.offered.as_deref()));
        waiter.offered = Some(Box::new(offer));
        self.dispatch.set_waiters_alarm(uid);
        if unplanned || news {
            self.dispatch.disturb_for(uid, Urgency::Soon);
        }
        misplaced || (unplanned && is_for_a_waiter && filtered.outranked)
    }

    fn offer_to(&mut self, pod: &Asker, offered: &[OfferedNode], now: Instant) -> Offer {
        let names: Vec<&str> = offered.iter().map(|node| node.name).collect();
        let last = self.dispatch.get(&pod.object.uid).and_then(|waiter| waiter.offered.clone());
        let mut offer =
            self.dispatch.offers.make(&names, self.facts.nodes.len(), (pod.nominated.as_ref(), last.as_deref()), now);
        let (shape, needed) = (&pod.shape, self.nodes_differ_for(&pod.shape));
        // The scheduler first tries a nominated node alone, which says nothing of the others.
        let omitted = |node: &Name| {
            needed && (offer.is_sample || pod.nominated.is_none()) && !self.dispatch.offers.allows(&offer, node)
        };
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

    /// By the first of its ways that any node can meet.
    fn judge(&self, pod: &Pod, shape: &Shape, offered: &[OfferedNode], shortlist: usize) -> Filtered {
        let (uid, mut refusals) = (&pod.metadata.uid, Vec::new());
        if shape.gang.is_none() || self.dispatch.gang_lets_go(uid) {
            for way in self.dispatch.ways_open_to(uid, shape) {
                match self.judge_way(pod, way, offered, shortlist) {
                    filtered if filtered.any_pass() => return filtered,
                    refusal => refusals.push(refusal),
                }
            }
        }
        refusals
            .into_iter()
            .reduce(Filtered::and)
            .unwrap_or_else(|| Filtered::refusing_all(offered, WAITS_FOR_ITS_GANG))
    }

    fn judge_way(&self, pod: &Pod, shape: &Shape, offered: &[OfferedNode], shortlist: usize) -> Filtered {
        let (uid, shortlist) = (&pod.metadata.uid, Shortlist::new(self, pod, shape, offered.len(), shortlist));
        let outlook = self.outlook();
        let assessment = outlook.assess(shape, Who::Pod, uid).in_brief();
        let mut filtered = Filtered { chosen: shape.chosen.clone(), ..Filtered::default() };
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
        if filtered.any_pass() && self.dispatch.is_too_busy_for(uid, self.holds_wanted_by(shape)) {
            return Filtered::refusing_all(offered, "waiting while other large asks take their units");
        }
        if filtered.any_pass() && shortlist.missed_a_better_node(offered, &filtered, &assessment) {
            return Filtered::refusing_all(offered, "a node outside the scheduler's sample suits its pools better");
        }
        if !filtered.any_pass() && shortlist.is_of_a_sample() && !filtered.is_for_fit {
            // Words that changed with each sample would cost a write to the pod at each try.
            let reason = assessment.holdup().unwrap_or_else(|| "its units are on other nodes".into());
            return Filtered { outranked: filtered.outranked, ..Filtered::refusing_all(offered, &reason) };
        }
        shortlist.cut(offered, &mut filtered);
        filtered
    }
}
