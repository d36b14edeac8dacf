//! Who holds a pool's units, and whether they will come back by themselves.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::words::{counted, named_devices};
use crate::Name;
use crate::api::Claim;
use crate::api::hold::{HolderKind, StartCause};
use crate::api::meta::ObjectRef;
use crate::dispatch::State;
use crate::facts::asker::Asker;
use crate::facts::holds::HoldEntry;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub kind: HolderKind,
    pub namespace: Name,
    pub name: Name,
    pub node: Name,
    pub units: i64,
    /// Empty for tokens.
    pub devices: Vec<Name>,
    /// That of the pod which most needs attention.
    pub state: HolderState,
    /// Of the pod or Claim; for a node, of its oldest pod.
    pub created: Option<Timestamp>,
    /// When it took the first of its units.
    pub held_since: Option<Timestamp>,
    /// Why it took them when it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<StartCause>,
    /// When its time is up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// That time moves on for as long as the borrower's command runs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub renewed: bool,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub borrower: Name,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub note: Name,
    /// It awaits `berth take`.
    #[serde(rename = "toBeTaken", skip_serializing_if = "std::ops::Not::not")]
    pub is_to_be_taken: bool,
    /// A Claim that was returned or has ended. Its units come back once its pods have gone.
    #[serde(rename = "beingReturned", skip_serializing_if = "std::ops::Not::not")]
    pub is_being_returned: bool,
    /// The pods that use the units. A pod lists itself.
    pub pods: Vec<User>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct User {
    pub namespace: Name,
    pub name: Name,
    pub node: Name,
    pub priority: i32,
    pub state: HolderState,
}

/// Those that most need attention come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum HolderState {
    NodeUnreachable,
    NodeGone,
    /// The pod got its units before scheduling, and has yet to be placed.
    NoNode,
    /// A Claim that no pod uses.
    Idle,
    Terminating,
    /// The pod has ended, and its units are about to be returned.
    Releasing,
    Binding,
    Active,
}

impl HolderState {
    /// Of a Claim that no pod uses.
    pub fn of_unused(claim: &Claim) -> Self {
        match claim.is_immediate() && !claim.is_deleted() {
            _ if claim.is_expired() => Self::Releasing,
            true if !claim.is_loan() => Self::Idle,
            true => Self::Active,
            false if claim.is_allocated() => Self::Releasing,
            false => Self::Binding,
        }
    }

    pub fn is_stuck(self) -> bool {
        matches!(self, Self::NodeUnreachable | Self::NodeGone)
    }
}

impl Holder {
    /// Such as "200 tokens", if that is what it holds.
    pub fn tokens(&self) -> Option<String> {
        self.devices.is_empty().then(|| counted(self.units, "token"))
    }

    /// Such as "devices 0-3" or "200 tokens".
    pub fn holding(&self) -> String {
        self.tokens().unwrap_or_else(|| named_devices(&self.devices))
    }

    pub fn serves(&self, namespace: &str) -> bool {
        self.namespace == namespace || self.pods.iter().any(|pod| pod.namespace == namespace)
    }
}

/// Those that need attention first, then by name.
pub fn holders(state: &State, pool: &str) -> Vec<Holder> {
    let mut grouped: BTreeMap<(&ObjectRef, &Name), Vec<&HoldEntry>> = BTreeMap::new();
    for (_, hold) in state.holds.of_pool(pool).filter(|(_, hold)| !hold.spec.is_resting()) {
        grouped.entry((&hold.spec.holder, &hold.spec.node_name)).or_default().push(hold);
    }
    let mut holders: Vec<Holder> = grouped.values().map(|holds| holder(state, holds)).collect();
    holders.sort_by_key(|holder| holder.state);
    holders
}

pub fn sort_devices(devices: &mut [Name]) {
    devices.sort_by_key(|device| (device.parse::<u32>().ok(), device.clone()));
}

fn holder(state: &State, holds: &[&HoldEntry]) -> Holder {
    let spec = &holds[0].spec;
    let mut devices: Vec<Name> =
        holds.iter().filter(|hold| hold.spec.count.is_none()).map(|hold| hold.spec.device.clone()).collect();
    sort_devices(&mut devices);
    // A Claim's Holds all have the same pods; a node's need not.
    let listing = if spec.claim().is_some() { &holds[..1] } else { holds };
    let mut users: Vec<&ObjectRef> = listing.iter().flat_map(|hold| state.users_of(&hold.spec)).collect();
    users.sort();
    users.dedup();
    let pods: Vec<User> = users.iter().map(|pod| user(state, pod)).collect();
    let claim = spec.claim().and_then(|claim| state.claims.find(claim));
    let oldest_pod = || users.iter().filter_map(|pod| Some(state.pods.get(&pod.uid)?.created)).min();
    let end = |pod: &&ObjectRef| state.time_is_up_at(state.pods.get(&pod.uid)?);
    let last_pods_end = || users.iter().map(end).collect::<Option<Vec<_>>>()?.into_iter().max();
    let unused = match claim {
        _ if spec.claim().is_some_and(|claim| state.undecodable.claim(&claim.namespace, &claim.name).is_some()) => {
            HolderState::Active
        }
        Some(claim) => HolderState::of_unused(claim),
        None => HolderState::Releasing,
    };
    Holder {
        note: claim.map(|claim| claim.spec.note.clone()).unwrap_or_default(),
        is_to_be_taken: claim.is_some_and(|claim| claim.is_to_be_taken()),
        is_being_returned: claim.is_some_and(|claim| claim.is_being_returned()),
        kind: spec.holder_kind,
        namespace: spec.holder.namespace.clone(),
        name: spec.holder.name.clone(),
        node: match &pods[..] {
            [pod] if spec.holder_kind == HolderKind::Pod && spec.node_name.is_empty() => pod.node.clone(),
            _ => spec.node_name.clone(),
        },
        units: holds.iter().map(|hold| hold.spec.units()).sum(),
        devices,
        state: pods.iter().map(|pod| pod.state).min().unwrap_or(unused),
        created: claim.map_or_else(oldest_pod, |claim| claim.metadata.creation_timestamp),
        expires_at: claim.map_or_else(last_pods_end, |claim| claim.status.expires_at),
        renewed: claim.is_some_and(|claim| claim.spec.renewed),
        borrower: claim.map(|claim| claim.spec.borrower.clone()).unwrap_or_default(),
        held_since: holds.iter().filter_map(|hold| hold.created).min(),
        started: holds.iter().find_map(|hold| hold.cause),
        pods,
    }
}

fn user(state: &State, pod: &ObjectRef) -> User {
    let ObjectRef { namespace, name, uid } = pod.clone();
    match state.pods.get(&uid) {
        Some(pod) => User::of(pod, state.is_lost(&pod.node).then(|| state.node(&pod.node).is_some())),
        None => User { namespace, name, node: Name::default(), priority: 0, state: HolderState::Releasing },
    }
}

impl User {
    /// If its node is lost, `lost_node_exists` says how.
    pub fn of(pod: &Asker, lost_node_exists: Option<bool>) -> Self {
        let state = match lost_node_exists {
            _ if !pod.is_served() => HolderState::Binding,
            Some(false) => HolderState::NodeGone,
            Some(true) => HolderState::NodeUnreachable,
            None if pod.terminating => HolderState::Terminating,
            None if pod.is_bound() => HolderState::Active,
            None => HolderState::NoNode,
        };
        let ObjectRef { namespace, name, .. } = pod.object.clone();
        Self { namespace, name, node: pod.node.clone(), priority: pod.priority, state }
    }
}
