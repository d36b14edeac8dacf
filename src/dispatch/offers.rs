//! The nodes that the scheduler offered each waiter when Berth last refused it.
//!
//! The scheduler has rules that Berth does not copy, so only an offer shows where a pod can run.
//! In a large cluster it stops at a sample, and is asked about any other node by a nomination.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::Name;
use crate::hash::HashMap;
use crate::model::interner::Interner;

/// The scheduler tries again within 5 minutes.
const LASTS: Duration = Duration::from_secs(360);
/// Not every change to a node's pods makes the scheduler try again, so nobody is evicted on an older offer.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// The scheduler looks for at least this many nodes, so a shorter offer has all that it found.
pub const SMALLEST_SAMPLE: usize = 100;
/// Past this many nominations in vain, a sample is taken to be all that there is.
const MOST_RULED_OUT: usize = 64;

/// Whether the scheduler may have stopped before it had looked at every node.
pub fn may_be_a_sample(offered: usize, known: usize) -> bool {
    (SMALLEST_SAMPLE..known).contains(&offered)
}

/// The nodes' numbers, sorted.
pub type NodeSet = Box<[u32]>;

#[derive(Clone, Debug)]
pub struct Offer {
    nodes: Arc<NodeSet>,
    made: Instant,
    round: u64,
    /// There may be other nodes that would do.
    pub is_sample: bool,
    /// Nodes outside the sample that the scheduler was pointed to, and refused.
    ruled_out: Vec<Name>,
    /// The last such node that it passed, and when. Later samples do not take that back.
    asked_about: Option<(Name, Instant)>,
    /// Berth's own view of the nodes would not do for this waiter, so units are kept for it only on these.
    pub confines: bool,
    /// The node on which holders are being evicted for the waiter, if the offer leaves it out.
    pub omits_mark: Option<Name>,
}

impl Offer {
    pub fn expiry(&self) -> Instant {
        self.made + LASTS
    }

    /// A sample by itself says nothing against the nodes that it leaves out.
    pub fn rules_some_out(&self) -> bool {
        !self.is_sample || !self.ruled_out.is_empty()
    }

    /// The same for offers of the same nodes.
    pub fn id(&self) -> *const NodeSet {
        Arc::as_ptr(&self.nodes)
    }
}

#[derive(Default)]
pub struct Offers {
    numbers: HashMap<Name, u32>,
    sets: Interner<NodeSet>,
    round: u64,
}

impl Offers {
    /// `names` are of the `known` nodes. The scheduler asks about a `nominated` node alone first, if that passes its own rules.
    pub fn make(
        &mut self,
        names: &[&str],
        known: usize,
        (nominated, last): (Option<&Name>, Option<&Offer>),
        now: Instant,
    ) -> Offer {
        let mut ruled_out = last.map(|last| last.ruled_out.clone()).unwrap_or_default();
        let is_sample = may_be_a_sample(names.len(), known) && ruled_out.len() < MOST_RULED_OUT;
        let asked_now = nominated.filter(|node| names == [node.as_str()]).map(|node| (node.clone(), now));
        let asked_before = last.filter(|last| last.round == self.round).and_then(|last| last.asked_about.clone());
        let asked_about = asked_now.or(asked_before).filter(|(_, then)| now < *then + FRESH_FOR);
        let passed = asked_about.as_ref().map(|(node, _)| node);
        let is_outside = |node: &&Name| is_sample && !names.contains(&node.as_str());
        let refused = nominated.filter(is_outside).filter(|node| passed != Some(node) && !ruled_out.contains(node));
        ruled_out.extend(refused.cloned());
        let nodes = names.iter().copied().chain(passed.filter(is_outside).map(Name::as_str));
        let mut number = |name: &str| {
            self.numbers.get(name).copied().unwrap_or_else(|| {
                let next = self.numbers.len() as u32;
                self.numbers.insert(name.into(), next);
                next
            })
        };
        let mut nodes: NodeSet = nodes.map(&mut number).collect();
        nodes.sort_unstable();
        Offer {
            nodes: self.sets.intern(nodes),
            made: now,
            round: self.round,
            is_sample,
            ruled_out,
            asked_about,
            confines: false,
            omits_mark: None,
        }
    }

    /// Whether the scheduler might place the waiter there.
    pub fn allows(&self, offer: &Offer, node: &Name) -> bool {
        self.lists(offer, node) || (offer.is_sample && !offer.ruled_out.contains(node))
    }

    pub fn lists(&self, offer: &Offer, node: &str) -> bool {
        self.numbers.get(node).is_some_and(|number| offer.nodes.binary_search(number).is_ok())
    }

    pub fn is_fresh(&self, offer: &Offer, now: Instant) -> bool {
        offer.round == self.round && now < offer.made + FRESH_FOR
    }

    /// No offer made so far counts as fresh.
    pub fn outdate(&mut self) {
        self.round += 1;
    }
}
