//! Whether a pod's asks can all be met from a node. Filter, bind, the waiting line, preemption
//! and scale-up all ask this one question.
//!
//! The work that does not depend on the node is done once, in [`Assessment::new`]. What is left
//! costs a few look-ups for each node, however many pods and Holds there are.

mod ask;
mod gather;

pub use self::ask::{Ask, Source};
use super::promises::ToOthers;
use super::reason::Why;
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::facts::Facts;
use crate::facts::holds::HoldEntry;
use crate::facts::pool::PoolEntry;
use crate::model::node::Node;
use crate::model::shape::Shape;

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

impl Assessment<'_> {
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
        if pool.outside.bars(count - have) {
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
