//! Whether a pod's asks can all be met from a node. Filter, bind, the waiting line, preemption
//! and scale-up all ask this one question.
//!
//! The work that does not depend on the node is done once, in [`Assessment::new`]. What is left
//! costs a few look-ups for each node, however many pods and Holds there are.

use std::cell::OnceCell;

use jiff::Timestamp;

use super::promises::ToOthers;
use super::reason::Why;
use super::score::shares_units;
use crate::Name;
use crate::api::hold::HolderKind;
use crate::api::meta::ObjectRef;
use crate::api::taint::{Taint, Toleration};
use crate::api::undecodable::Undecodable;
use crate::api::{Claim, MAX_UNITS};
use crate::facts::Facts;
use crate::facts::annotations::ANNOTATIONS_LIMIT;
use crate::facts::catalogue::Selection;
use crate::facts::holds::HoldEntry;
use crate::facts::pool::PoolEntry;
use crate::hash::HashMap;
use crate::model::node::Node;
use crate::model::shape::Shape;
use crate::plan::line::Who;

/// Where an ask's units come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The pod takes units of its own.
    Own,
    /// The pod shares its node's units, taking them if the node has too few.
    Host,
    /// The pod's Claim takes units.
    NewClaim,
    /// The pod's Claim has its units.
    HeldClaim,
}

pub struct Ask<'a> {
    pub pool_name: Name,
    pub claim_name: Option<Name>,
    pub count: u32,
    /// Its count plus those of the asks on the same pool that are served before it.
    pub together: u32,
    pub source: Source,
    /// Empty if any device will do.
    pub selector: &'a str,
    /// The devices that it matches.
    pub selection: Option<Selection>,
    pub pool: Option<&'a PoolEntry>,
    pub claim: Option<&'a Claim>,
    /// A reason that holds on every node.
    pub barred: Option<Why>,
    /// The object behind [`Why::Undecodable`].
    pub undecodable: Option<&'a Undecodable>,
    /// The one node from which a Claim's units can be used.
    pub pinned: Option<&'a Name>,
    /// The Claim's Holds, or those that an earlier try took for this pod.
    pub held: Vec<(&'a Name, &'a HoldEntry)>,
    /// The taints that it does not tolerate, by node; `""` has those on every node.
    taints: HashMap<&'a str, Vec<&'a Taint>>,
    /// The most that its namespace may hold, and how many more it may take.
    pub limit: Option<u32>,
    pub quota: i64,
    /// When its units would be free again at the latest, if it has a time limit.
    pub back_by: Option<Timestamp>,
    /// The units that are booked for before then, in order.
    pub booked: Vec<Name>,
    /// Holders of the pool are being evicted for some other pod.
    contested: bool,
    usual_choice: OnceCell<Vec<u32>>,
}

/// What one ask would take from one node's domain.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Take {
    /// Units that need a new Hold.
    pub new: i64,
    /// Units that its namespace does not count yet.
    pub quota: i64,
    /// The units that it may choose from; negative if the domain is overdrawn.
    pub room: i64,
    /// If it has a selector: the numbers of the devices that it would take, as far as there are any.
    pub devices: Vec<u32>,
}

/// The first ask that a node cannot meet, by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    pub ask: usize,
    pub why: Why,
}

pub struct Assessment<'a> {
    facts: &'a Facts,
    namespace: &'a Name,
    pub(super) promised: ToOthers<'a>,
    /// The pools in which other pods are preempting, if this one could share their victims' units.
    contested: Vec<Name>,
    /// Asks on one pool are adjacent, the one with the fewest usable units first.
    pub asks: Vec<Ask<'a>>,
}

impl<'a> Assessment<'a> {
    /// `uid` is that of the pod or Claim that asks.
    pub fn new(facts: &'a Facts, shape: &'a Shape, who: Who, uid: &str, promised: ToOthers<'a>) -> Self {
        let preemptors = shares_units(facts, shape).then(|| facts.pods.preemptors());
        let rivals = preemptors.into_iter().flatten().filter(|pod| pod.object.uid != uid && pod.can_be_served());
        let contested = rivals.flat_map(|pod| facts.pools_of(&pod.shape)).collect();
        let mut assessment = Self { facts, namespace: &shape.namespace, promised, contested, asks: Vec::new() };
        let keyed = shape.constraints.tolerations.iter().filter(|toleration| toleration.is_for_devices_too());
        for (pool, count) in &shape.units {
            let mut ask = assessment.ask(pool, *count, shape.selector_of(pool), keyed.clone());
            if ask.pool.is_some_and(PoolEntry::is_per_host) {
                ask.source = Source::Host;
            } else {
                let own = |hold: &HoldEntry| hold.spec.pool == *pool && hold.spec.holder_kind == HolderKind::Pod;
                ask.held = facts.holds.of_user(uid).filter(|(_, hold)| own(hold)).collect();
            }
            assessment.asks.push(ask);
        }
        for name in &shape.claims {
            let ask = assessment.claim_ask(name, who, uid);
            assessment.asks.push(ask);
        }
        assessment.asks.iter_mut().for_each(|ask| ask.heed_time(facts, shape));
        for ask in assessment.asks.iter_mut().filter(|_| shape.is_nodeless()) {
            let is_tied = ask.pinned.is_some() || ask.pool.is_some_and(PoolEntry::ties_claims_to_a_node);
            ask.barred = ask.barred.or(is_tied.then_some(Why::NeedsANode));
            ask.heed_taints_on_all_nodes(facts);
        }
        let strictness = |ask: &Ask| {
            let matching = ask.selection.as_ref().map_or(usize::MAX, |selection| selection.count_ones(..));
            (matching, std::cmp::Reverse(ask.taints.values().map(Vec::len).sum::<usize>()))
        };
        assessment.asks.sort_by_key(|ask| (ask.pool_name.clone(), ask.source != Source::HeldClaim, strictness(ask)));
        for at in 1..assessment.asks.len() {
            if let [before, ask] = &mut assessment.asks[at - 1..=at]
                && before.pool_name == ask.pool_name
            {
                ask.together = ask.count.saturating_add(before.together);
            }
        }
        let mut bytes = shape.annotation_bytes;
        for asks in assessment.asks.chunk_by_mut(|a, b| a.pool_name == b.pool_name).filter(|_| who == Who::Pod) {
            let Some(last) = asks.last_mut() else { continue };
            bytes += last.pool.map_or(0, |pool| pool.annotation_sizes.at_most(last.together));
            last.barred = last.barred.or((bytes > ANNOTATIONS_LIMIT).then_some(Why::TooLong));
        }
        assessment
    }

    fn ask(
        &self,
        pool_name: &Name,
        count: u32,
        selector: &'a str,
        tolerations: impl Iterator<Item = &'a Toleration> + Clone,
    ) -> Ask<'a> {
        let pool = self.facts.pools.get(pool_name);
        let mut taints: HashMap<&str, Vec<&Taint>> = HashMap::default();
        for taint in pool.into_iter().flat_map(|pool| &pool.taints).map(|active| &active.taint) {
            if taint.keeps_off() && !tolerations.clone().any(|toleration| toleration.tolerates(taint)) {
                taints.entry(&taint.node_name).or_default().push(taint);
            }
        }
        let welcome = |pool: &PoolEntry| {
            let selector = &pool.spec.namespace_selector;
            selector.selects_everything()
                || self
                    .facts
                    .namespaces
                    .get(self.namespace)
                    .is_some_and(|namespace| selector.matches(&namespace.labels))
        };
        let undecodable = self.facts.undecodable.blocking(pool_name);
        let selection = pool.filter(|_| !selector.is_empty()).map(|pool| pool.catalogue.select(selector));
        let barred = match pool {
            _ if undecodable.is_some() => Some(Why::Undecodable),
            None => Some(Why::NoPool),
            Some(pool) if count > MAX_UNITS && !pool.has_tokens() => Some(Why::TooMany),
            _ if selection.as_ref().is_some_and(|selection| {
                selection.as_ref().map_or(true, |all| all.count_ones(..) < count as usize)
            }) =>
            {
                Some(Why::NoMatch)
            }
            Some(pool) => (!welcome(pool)).then_some(Why::NamespaceBarred),
        };
        let limit = pool.and_then(|pool| pool.spec.limit_for(self.namespace));
        let quota = pool.and_then(|pool| {
            let left = i64::from(limit?) - pool.usage.used_by(self.namespace);
            Some(self.promised.quota_of(left, pool_name, self.namespace))
        });
        Ask {
            pool_name: pool_name.clone(),
            claim_name: None,
            count,
            together: count,
            source: Source::Own,
            selector,
            selection: selection.and_then(Result::ok),
            pool,
            claim: None,
            barred,
            undecodable,
            pinned: None,
            held: Vec::new(),
            taints,
            limit,
            quota: quota.unwrap_or(i64::MAX),
            back_by: None,
            booked: Vec::new(),
            contested: self.contested.contains(pool_name),
            usual_choice: OnceCell::new(),
        }
    }

    fn claim_ask(&self, name: &Name, who: Who, uid: &str) -> Ask<'a> {
        let undecodable = self.facts.undecodable.claim(self.namespace, name);
        let Some(claim) = self.facts.claims.get(self.namespace, name).filter(|_| undecodable.is_none()) else {
            let barred = Some(undecodable.map_or(Why::NoClaim, |_| Why::Undecodable));
            let ask = self.ask(&Name::default(), 0, "", [].iter());
            return Ask { claim_name: Some(name.clone()), source: Source::NewClaim, barred, undecodable, ..ask };
        };
        // Once it has its devices, they need not match any more.
        let selector = if claim.is_allocated() { "" } else { claim.spec.selector.trim() };
        let mut ask = self.ask(&claim.spec.pool, claim.spec.count, selector, claim.spec.tolerations.iter());
        (ask.claim_name, ask.claim) = (Some(name.clone()), Some(claim.as_ref()));
        ask.source = if claim.is_allocated() { Source::HeldClaim } else { Source::NewClaim };
        let holds = self.facts.holds.of_user(&claim.metadata.uid).filter(|(_, hold)| hold.spec.pool == claim.spec.pool);
        ask.held = holds.filter(|(_, hold)| !claim.is_allocated() || claim.has_committed(&hold.spec)).collect();
        // Sharers follow the first to its node even before its bind has finished.
        ask.pinned = ask.held.first().map(|(_, hold)| &hold.spec.node_name).filter(|node| !node.is_empty());

        let others = claim.status.pods.iter().filter(|pod| pod.uid != uid).count();
        let exclusive = ask.pool.is_some_and(|pool| !pool.spec.shareable);
        let promised = self.promised.claim(&claim.key());
        let (spoken_for, most) = (promised > 0, ask.pool.map_or(usize::MAX, |pool| pool.spec.most_sharers()));
        let pending = match ask.source {
            // The status is not proof: only the Holds are.
            Source::HeldClaim => ask.held.len() < claim.status.devices.len(),
            _ => who == Who::Pod && claim.is_immediate(),
        };
        let problems = [
            (claim.is_deleted(), Why::ClaimDeleted),
            (claim.is_expired(), Why::ClaimExpired),
            (pending, Why::ClaimPending),
            (exclusive && (others > 0 || spoken_for), Why::ClaimInUse),
            (spoken_for && !claim.is_allocated(), Why::ClaimPending),
            (others + promised >= most, Why::ClaimCrowded),
            (ask.contested && !claim.is_immediate() && self.any_leaving(&claim.status.pods), Why::BeingPreempted),
        ];
        ask.barred = ask.barred.or(problems.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why));
        ask
    }

    fn any_leaving(&self, pods: &[ObjectRef]) -> bool {
        pods.iter().any(|pod| self.facts.pods.get(&pod.uid).is_none_or(|pod| pod.terminating))
    }

    /// Whether the node meets every ask. If so, the fewest units that any ask leaves to spare.
    pub fn verdict(&self, node: &Node) -> Result<i64, Refusal> {
        self.outcomes(Some(node)).enumerate().try_fold(i64::MAX, |spare, (ask, outcome)| match outcome {
            Ok(take) if take.new == 0 => Ok(spare),
            Ok(take) if take.new <= take.room => Ok(spare.min(take.room - take.new)),
            Ok(_) => Err(Refusal { ask, why: Why::Full }),
            Err(why) => Err(Refusal { ask, why }),
        })
    }

    /// Whether something that no node can change is in the way: a full Cluster-scoped Pool, a
    /// namespace's limit, a Claim in use.
    pub fn fails_everywhere(&self) -> bool {
        self.outcomes(None).any(|outcome| outcome.map_or(true, |take| take.is_short()))
    }

    /// Whether a Claim with these asks has to choose a node.
    pub fn ties_to_a_node(&self) -> bool {
        self.asks.iter().any(|ask| ask.pool.is_some_and(PoolEntry::ties_claims_to_a_node))
    }

    /// For each ask in turn, what it would take, after those before it have taken theirs.
    /// A shortage is no error here. With no node, only what holds on all of them is weighed.
    pub fn outcomes<'s>(&'s self, node: Option<&'s Node>) -> impl Iterator<Item = Result<Take, Why>> + 's {
        let mut earlier = Take::default();
        self.asks.iter().enumerate().map(move |(index, ask)| {
            if index == 0 || self.asks[index - 1].pool_name != ask.pool_name {
                earlier = Take::default();
            }
            let mut take = self.weigh(ask, node)?;
            take.room -= earlier.new;
            if ask.selection.is_some() && take.room > 0 && take.new > 0 {
                self.narrow(ask, node, &mut take, &earlier.devices);
                earlier.devices.extend(&take.devices);
            }
            earlier.new += take.new;
            earlier.quota += take.quota;
            // A namespace that is over a lowered limit may not even join its own per-host units.
            if ask.source != Source::HeldClaim && earlier.quota > ask.quota {
                Err(Why::NamespaceLimit)
            } else {
                Ok(take)
            }
        })
    }

    /// Leaves an ask with a selector only the room that it can use. For a whole pool that is the same on most nodes.
    fn narrow(&self, ask: &Ask, node: Option<&Node>, take: &mut Take, spoken_for: &[u32]) {
        let (name, count) = (node.map_or("", |node| &node.name), take.new.min(take.room) as usize);
        let choose = || ask.choose(name, self.promised, spoken_for, count);
        let is_usual =
            ask.pool.is_some_and(|pool| !pool.ties_claims_to_a_node()) && ask.taints.keys().all(|node| node.is_empty());
        take.devices = if is_usual { ask.usual_choice.get_or_init(choose).clone() } else { choose() };
        take.room = take.devices.len() as i64;
    }

    fn weigh(&self, ask: &Ask, node: Option<&Node>) -> Result<Take, Why> {
        let pool = ask.barred.map_or(ask.pool.ok_or(Why::NoPool), Err)?;
        let name = node.map_or("", |node| &node.name);
        if let Some(node) = node {
            if ask.pinned.is_some_and(|pinned| *pinned != node.name) {
                return Err(Why::ClaimElsewhere);
            }
            if !pool.spec.node_selector.matches(&node.labels) {
                return Err(Why::NotOffered);
            }
        }
        if ask.taints_on(name).any(|taint| taint.device.is_empty()) {
            return Err(Why::Tainted);
        }
        let domain = pool.usage.domain(name);
        let count = i64::from(ask.count);
        let (have, counted) = match ask.source {
            Source::HeldClaim if ask.held.iter().any(|(_, hold)| ask.shuns(name, &hold.spec.device)) => {
                return Err(Why::Tainted);
            }
            Source::HeldClaim => return Ok(Take::default()),
            Source::Host => {
                let (mut have, mut counted) = (0, 0);
                for (_, hold) in self.shared(ask, name) {
                    if ask.shuns(name, &hold.spec.device) {
                        return Err(Why::Tainted);
                    }
                    if !ask.selects(name, &hold.spec.device) {
                        return Err(Why::NoMatchHere);
                    }
                    if ask.contested && self.any_leaving(&hold.spec.pods) {
                        return Err(Why::BeingPreempted);
                    }
                    have += 1;
                    counted += i64::from(hold.spec.pods.iter().any(|pod| pod.namespace == *self.namespace));
                }
                (have, counted)
            }
            Source::Own | Source::NewClaim => {
                let on_domain = ask.held.iter().filter(|(_, hold)| pool.usage.domain(&hold.spec.node_name) == domain);
                let units = |(_, hold): &(&Name, &HoldEntry)| hold.spec.units();
                (on_domain.map(units).sum::<i64>().min(count), ask.held.iter().map(units).sum::<i64>().min(count))
            }
        };
        if node.is_none() && pool.ties_claims_to_a_node() {
            return Ok(Take::default());
        }

        let capacity = i64::from(pool.usage.inventory.capacity(domain));
        if pool.outside.blocks && have < count {
            return Err(Why::NoReading);
        }
        let (avoid, kept_off) = (ask.avoided(name), if ask.booked.is_empty() { Why::Tainted } else { Why::Booked });
        match capacity {
            0 if !domain.is_empty() => return Err(Why::NotOffered),
            _ if pool.usage.most(domain) < ask.together.into() => return Err(Why::TooSmall),
            _ if capacity - (avoid.len() as i64) < ask.together.into() => return Err(kept_off),
            _ => {}
        }
        if let Some(selection) = ask.selection.as_ref().filter(|_| !domain.is_empty() || !avoid.is_empty()) {
            let listed = pool.usage.inventory.listed(domain);
            let matches = |number: &u32| listed.get(*number as usize).is_some_and(|(_, at)| selection.contains(*at));
            let matching = if domain.is_empty() {
                selection.count_ones(..)
            } else {
                (0..listed.len() as u32).filter(matches).count()
            };
            match matching {
                _ if matching < ask.count as usize => return Err(Why::NoMatchHere),
                _ if matching - avoid.iter().copied().filter(matches).count() < ask.count as usize => {
                    return Err(kept_off);
                }
                _ => {}
            }
        }
        let free = pool.usage.free(domain, &avoid);
        let room = match (
            free - self.promised.until(ask.back_by).units(&ask.pool_name, domain),
            self.promised.own_units(&ask.pool_name, domain),
        ) {
            (room, 0) => room,
            // What others were promised may be tainted units, which are not among ours to begin with.
            (room, own) => room.max(own.min(free)),
        };
        Ok(Take { new: count - have, quota: count - counted, room, devices: Vec::new() })
    }

    /// The Holds of this node that a pod would join: as many as it asks for, at most.
    pub fn shared<'s>(&'s self, ask: &'s Ask, node: &'s str) -> impl Iterator<Item = (&'s Name, &'s HoldEntry)> {
        let holds = ask.pool.into_iter().flat_map(move |pool| {
            let named = pool.usage.shared_on(node).iter().filter_map(|name| Some((name, self.facts.holds.get(name)?)));
            named.filter(|(_, hold)| pool.usage.offers(&hold.spec))
        });
        holds.take(ask.count as usize)
    }

    /// Why it cannot have its units, in words that hold for all nodes: judged on the one that comes nearest.
    pub fn holdup(&self, shape: &Shape) -> Option<String> {
        let everywhere = self.outcomes(None).enumerate().find_map(|(ask, outcome)| {
            Some(Refusal { ask, why: outcome.map_or_else(Some, |take| take.is_short().then_some(Why::Full))? })
        });
        let nearest = || {
            if shape.is_nodeless() {
                return None;
            }
            let nodes = self.facts.known_nodes().filter(|(node, _)| shape.constraints.allow(node));
            let refusals: Vec<Refusal> = nodes.map(|(node, _)| self.verdict(node).err()).collect::<Option<_>>()?;
            refusals.into_iter().max_by_key(|refusal| (refusal.why, refusal.ask))
        };
        Some(self.explain(everywhere.or_else(nearest)?).replace("on the node", "on any node"))
    }

    /// The refusal in words, as the scheduler shows them.
    pub fn explain(&self, refusal: Refusal) -> String {
        self.asks.get(refusal.ask).map(|ask| ask.explain(refusal.why)).unwrap_or_default()
    }
}

impl Take {
    pub fn is_short(&self) -> bool {
        self.new > 0 && self.new > self.room
    }
}

impl Ask<'_> {
    /// Whether the ask would be within its namespace's limit if that held nothing else.
    pub fn could_fit_quota(&self) -> bool {
        self.pool.is_some() && self.limit.is_none_or(|most| self.together <= most)
    }

    fn taints_on<'s>(&'s self, node: &'s str) -> impl Iterator<Item = &'s Taint> {
        let scopes =
            ["", node].into_iter().take(if self.taints.is_empty() { 0 } else { 1 + usize::from(!node.is_empty()) });
        scopes.filter_map(|scope| self.taints.get(scope)).flatten().copied()
    }

    /// Whether a taint keeps this ask off the device, when used from this node.
    pub fn shuns(&self, node: &str, device: &str) -> bool {
        self.taints_on(node).any(|taint| taint.device.is_empty() || taint.device == device)
    }

    /// A pod with no node yet must not take a device that taints keep it off on every node of the pool.
    fn heed_taints_on_all_nodes(&mut self, facts: &Facts) {
        let Some(pool) = self.pool.filter(|_| self.taints.keys().any(|node| !node.is_empty())) else { return };
        let nodes =
            || facts.known_nodes().map(|(node, _)| node).filter(|node| pool.spec.node_selector.matches(&node.labels));
        if nodes().next().is_some() && nodes().all(|node| self.taints.contains_key(node.name.as_str())) {
            let is_everywhere = |taint: &&Taint| nodes().all(|node| self.shuns(&node.name, &taint.device));
            let everywhere: Vec<&Taint> = self.taints.values().flatten().copied().filter(is_everywhere).collect();
            self.taints.entry("").or_default().extend(everywhere);
        }
    }

    /// The nodes from which taints keep this ask off any of these devices.
    pub fn shunned_nodes<'s>(&'s self, devices: &'s [Name]) -> impl Iterator<Item = &'s str> {
        let is_shunned = |node: &&str| !node.is_empty() && devices.iter().any(|device| self.shuns(node, device));
        self.taints.keys().copied().filter(is_shunned)
    }

    /// The numbers of the units on the node's domain that this ask cannot have, taken or not.
    pub fn avoided(&self, node: &str) -> Vec<u32> {
        let Some(usage) = self.pool.map(|pool| &pool.usage) else { return Vec::new() };
        let devices = self.taints_on(node).map(|taint| &taint.device).chain(&usage.unplaced).chain(&self.booked);
        let mut numbers: Vec<u32> =
            devices.filter_map(|device| usage.inventory.number(usage.domain(node), device)).collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    pub(super) fn taint_keys(&self) -> String {
        let keys: std::collections::BTreeSet<&str> =
            self.taints.values().flatten().map(|taint| taint.key.as_str()).collect();
        keys.into_iter().take(3).collect::<Vec<_>>().join(" or ")
    }
}
