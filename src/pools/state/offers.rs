//! The nodes that the scheduler offered each waiter when Berth last refused it.
//!
//! The scheduler has rules that Berth does not copy, so only an offer shows where a pod can run.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::shape::Interner;
use crate::Name;
use crate::hash::HashMap;

/// The scheduler tries again within 5 minutes.
const LASTS: Duration = Duration::from_secs(360);
/// Not every change to a node's pods makes the scheduler try again, so nobody is evicted on an older offer.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// The nodes' numbers, sorted.
pub type NodeSet = Box<[u32]>;

#[derive(Debug)]
pub struct Offer {
    nodes: Arc<NodeSet>,
    made: Instant,
    round: u64,
    /// Berth's own view of the nodes would not do for this waiter, so units are kept for it only on these.
    pub confines: bool,
    /// The node on which holders are being evicted for the waiter, if the offer leaves it out.
    pub omits_mark: Option<Name>,
}

impl Offer {
    pub fn expiry(&self) -> Instant {
        self.made + LASTS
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
    pub fn make<'a>(&mut self, nodes: impl Iterator<Item = &'a str>, now: Instant) -> Offer {
        let mut number = |name: &str| {
            self.numbers.get(name).copied().unwrap_or_else(|| {
                let next = self.numbers.len() as u32;
                self.numbers.insert(name.into(), next);
                next
            })
        };
        let mut nodes: NodeSet = nodes.map(&mut number).collect();
        nodes.sort_unstable();
        Offer { nodes: self.sets.intern(nodes), made: now, round: self.round, confines: false, omits_mark: None }
    }

    pub fn includes(&self, offer: &Offer, node: &str) -> bool {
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
