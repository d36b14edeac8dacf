//! What the watches have said, indexed, with the replies to this replica's own writes.
//!
//! Nothing here does I/O or decides anything. It may lag, so it only says what to try; the API server judges.

pub mod annotations;
pub mod asker;
pub mod bookings;
pub mod catalogue;
pub mod claims;
mod forced;
pub mod gangs;
pub mod give_ups;
pub mod holds;
pub mod inventory;
pub mod outside;
mod past_use;
pub mod pods;
pub mod pool;
mod quotas;
pub mod recent_use;
mod restores;
mod shares;
pub mod sight;
pub mod stock;
pub mod taints;
pub mod teams;
pub mod time_limits;
pub mod uncounted;
pub mod undecodable;
pub mod usage;
pub mod workloads;

use self::claims::Claims;
use self::holds::Holds;
use self::pods::Pods;
use self::pool::PoolEntry;
use self::uncounted::Uncounted;
use self::undecodable::Undecodables;
use crate::Name;
use crate::api::PoolTaint;
use crate::api::meta::ObjectRef;
use crate::api::selector::Labels;
use crate::hash::HashMap;
use crate::model::gang::GangId;
use crate::model::node::{Load, Node};
use crate::model::resources::{Resizes, Resources};
use crate::model::shape::Shape;
use crate::model::verdict::{self, Ignored, Misfit};

/// Something that a controller may need to act on.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// A pod that asks for units, or the list of what it holds.
    Pod(ObjectRef),
    /// A Claim, or its Holds.
    Claim(ObjectRef),
    /// The Hold with this name rests and must be removed when its time is up.
    Resting(Name),
    /// A pool's spec or use.
    Pool(Name),
    /// A pool's spec.
    Rules(Name),
    /// A pool's Reading, or whether that is fresh.
    Reading(Name),
    /// A pool's taints, or the times at which they were first seen.
    Taints(Name),
    /// A gang's pods.
    Gang(GangId),
    /// The pods that lack Holds.
    Uncounted,
    /// A node came, went or changed.
    Nodes,
    /// Anything about the pod with this UID, which asks for units.
    Asker(Name),
    /// What fits in a pool. If `freed`, some waiter may now have room.
    Room { pool: Name, freed: bool },
    /// A node has more room for pods.
    Load,
    /// A namespace or a Team came, went or changed.
    Namespaces,
    /// The Team with this name, or its place in the tree.
    Team(Name),
    /// A pool's certain bookings.
    Bookings(Name),
    /// Kueue's Workload with this UID, or its pods.
    Workload(Name),
    /// Berth's AdmissionCheck with this name.
    AdmissionCheck(Name),
    /// A pod or Claim has gone without its units.
    GaveUp(Box<give_ups::GiveUp>),
}

#[derive(Default)]
pub struct Facts {
    pub nodes: HashMap<Name, NodeEntry>,
    pub namespaces: HashMap<Name, Namespace>,
    pub pools: HashMap<Name, PoolEntry>,
    /// By the object's name. Each pool's entry has them merged with its own.
    pub pool_taints: HashMap<Name, PoolTaint>,
    pub pods: Pods,
    pub forced: forced::Forced,
    pub quotas: quotas::Quotas,
    pub teams: teams::Teams,
    pub holds: Holds,
    pub claims: Claims,
    pub gangs: gangs::Gangs,
    pub workloads: workloads::Workloads,
    bookings: bookings::Bookings,
    /// By pool.
    recent_use: HashMap<Name, recent_use::RecentUse>,
    pub readings: outside::Readings,
    /// The Pools whose licence server and feature an older one has too.
    duplicate_pools: crate::hash::HashSet<Name>,
    /// The deleted Pools that had a reset.
    pub had_reset: crate::hash::HashSet<Name>,
    pub uncounted: Uncounted,
    pub undecodable: Undecodables,
    /// `None` leaves resource fit to kube-scheduler.
    pub fit: Option<Ignored>,
    /// This Berth serves no scheduler, so every pod must get its units before scheduling.
    pub lacks_extender: bool,
    /// The keys of the pod labels that history keeps.
    pub history_labels: Vec<Name>,
    /// By pool, once the leader has tried: why its reset Jobs cannot be made, if they cannot.
    reset_troubles: HashMap<Name, Option<(&'static str, String)>>,
    pub resizes: Resizes,
    /// `None` if the whole cluster is seen, as it is by `berth serve`.
    pub partial: Option<sight::PartialSight>,
    /// Only commands look for one.
    pub lapse: Option<sight::Lapse>,
    /// Every watch has delivered its first list.
    pub synced: bool,
    /// Pools have been listed, and so the first list of Holds may have begun.
    pub pools_listed: bool,
    /// In a replay: the time that it has reached.
    pub replay_time: Option<jiff::Timestamp>,
    changes: Vec<Change>,
}

#[derive(Debug, Default)]
pub struct NodeEntry {
    /// `None` while only its pods are known.
    pub node: Option<Node>,
    pub load: Load,
}

#[derive(Debug, Default, PartialEq)]
pub struct Namespace {
    pub uid: Name,
    pub labels: Labels,
}

impl Facts {
    pub fn new(fit: Option<Ignored>) -> Self {
        Self { fit, ..Self::default() }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    fn note(&mut self, change: Change) {
        if self.changes.last() != Some(&change) {
            self.changes.push(change);
        }
    }

    fn note_room(&mut self, pool: &Name, freed: bool) {
        self.note(Change::Room { pool: pool.clone(), freed });
    }

    /// Whether some present node would take a pod of this shape, if nothing else ran there.
    pub fn could_any_node_hold(&self, shape: &Shape) -> bool {
        let fits = |node| self.check_offered(&shape.requests, node, &Load::default()).is_ok();
        self.known_nodes().any(|(node, _)| shape.constraints.allow(node) && fits(node))
    }

    /// Those that would take a pod of this shape now, its units apart.
    pub fn nodes_with_room_for(&self, shape: &Shape) -> impl Iterator<Item = &Node> {
        let suits = |(node, load): &(&Node, &_)| {
            shape.constraints.allow(node) && self.check_offered(&shape.requests, node, load).is_ok()
        };
        self.known_nodes().filter(suits).map(|(node, _)| node)
    }

    pub fn has_room_for_pod(&self, shape: &Shape) -> bool {
        self.nodes_with_room_for(shape).next().is_some()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)?.node.as_ref()
    }

    /// The node with its load, if it exists.
    pub fn site(&self, name: &str) -> Option<(&Node, &Load)> {
        let entry = self.nodes.get(name)?;
        Some((entry.node.as_ref()?, &entry.load))
    }

    /// Every node that exists, with its load.
    pub fn known_nodes(&self) -> impl Iterator<Item = (&Node, &Load)> {
        self.nodes.values().filter_map(|entry| Some((entry.node.as_ref()?, &entry.load)))
    }

    pub fn check_fit(&self, requests: &Resources, node: &Node, load: &Load) -> Result<(), Misfit> {
        self.fit.as_ref().map_or(Ok(()), |ignored| verdict::check(requests, node, load, ignored))
    }

    /// As [`Self::check_fit`], for a node that the scheduler has passed for this pod.
    pub fn check_offered(&self, requests: &Resources, node: &Node, load: &Load) -> Result<(), Misfit> {
        self.fit.as_ref().map_or(Ok(()), |ignored| verdict::check_offered(requests, node, load, ignored))
    }

    /// The one copy of a known node's name. Sharing it saves memory, and filter a cache miss for each look-up.
    fn node_name(&self, name: &Name) -> Name {
        self.nodes.get_key_value(name).map_or(name, |(known, _)| known).clone()
    }

    pub fn apply_node(&mut self, mut node: Node) {
        node.name = self.node_name(&node.name);
        let entry = self.nodes.entry(node.name.clone()).or_default();
        if entry.node.as_ref() != Some(&node) {
            entry.node = Some(node);
            self.note(Change::Nodes);
        }
    }

    pub fn remove_node(&mut self, name: &str) {
        if let Some(entry) = self.nodes.get_mut(name) {
            entry.node = None;
            self.drop_node_if_unused(name);
            self.note(Change::Nodes);
        }
    }

    fn drop_node_if_unused(&mut self, name: &str) {
        if self.nodes.get(name).is_some_and(|entry| entry.node.is_none() && entry.load.pods == 0) {
            self.nodes.remove(name);
        }
    }

    pub fn remove_namespace(&mut self, name: &str) {
        self.namespaces.remove(name);
        self.teams.follow_namespace(&name.into(), None);
        self.note(Change::Namespaces);
    }

    pub fn apply_namespace(&mut self, name: Name, namespace: Namespace) {
        if self.namespaces.get(&name) != Some(&namespace) {
            self.teams.follow_namespace(&name, Some(&namespace.labels));
            self.namespaces.insert(name, namespace);
            self.note(Change::Namespaces);
        }
    }
}
