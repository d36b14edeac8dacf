//! The summary that is kept of a pod that asks for units.

use std::sync::Arc;

use jiff::Timestamp;

use crate::Name;
use crate::api::hold::HoldSpec;
use crate::api::keys::{
    ADMITTED_AT, ASSIGN_GATE, DEVICES_PREFIX, GANG_EVICTED, HAS_EVICTED, LINE_GATE, NUDGE, PREEMPTED, PREEMPTING,
    PREEMPTING_ON, PREEMPTION_FAILED, QUEUED_AS, SEATS_BEFORE_PREFIX, VOLCANO_GATE,
};
use crate::api::meta::{ObjectRef, Version};
use crate::api::reading::short_host;
use crate::api::selector::Labels;
use crate::hash::hash_of;
use crate::model::gang::RunNote;
use crate::model::pod::Pod;
use crate::model::rank::{Grant, Rank, Standing};
use crate::model::second::Second;
use crate::model::shape::Shape;

/// Starts every reason that Berth gives for want of units. The scheduler copies reasons into the
/// pod's `PodScheduled` condition, which is how any replica can tell that a pod waits for Berth.
pub const REASON_PREFIX: &str = "berth: ";

/// What few pods have.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Rare {
    /// As [`Pod::other_host`].
    host: Option<Name>,
    /// By pool.
    seats_before: Vec<(Name, u32)>,
    run: Option<RunNote>,
    /// The name and UID of its Job, if it is of a gang.
    job: Option<(Name, Name)>,
    /// Berth evicts it with the rest of its gang.
    is_evicted_whole: bool,
    has_evicted: bool,
    is_disruption_target: bool,
}

/// A pod that asks for units.
#[derive(Clone, Debug)]
pub struct Asker {
    pub object: ObjectRef,
    pub version: Version,
    pub shape: Arc<Shape>,
    /// Empty until it is bound.
    pub node: Name,
    /// When it got its units, if that was before scheduling.
    pub assigned_at: Option<Second>,
    pub bound_at: Option<Second>,
    pub running_since: Option<Second>,
    pub priority: i32,
    pub created: Timestamp,
    pub(super) admitted: Timestamp,
    /// When it began to wait, which its Workload may have done before it was made.
    pub asked_at: Timestamp,
    /// The UID of what Kueue would queue for it. Empty if it has no controller.
    pub owner: Name,
    /// It has a place in a Workload that has had its turn, and that Workload's priority.
    pub is_granted: bool,
    pub terminating: bool,
    /// When its grace period ends, once it is terminating.
    pub gone_by: Option<Second>,
    /// What it will ask of a node, while it has none and gets its units before scheduling.
    pub wants_of_a_node: Option<Arc<Shape>>,
    pub gated: Gated,
    pub may_preempt: bool,
    /// The node on which holders are being evicted for it; `""` if its units need none.
    pub preempting_on: Option<Name>,
    /// The node that the scheduler tries first: it is evicting pods there, or Berth has pointed to it.
    pub nominated: Option<Name>,
    pub last_try: LastTry,
    /// Its `PodScheduled` condition has a reason of Berth's.
    pub has_reason: bool,
    pub belongs_to_job: bool,
    /// Changes whenever it is nudged.
    pub nudge: u64,
    /// Those that history keeps. The facts fill them in.
    pub labels: Labels,
    pub(super) rare: Option<Box<Rare>>,
    /// By pool: the list of devices that it was told of.
    pub(super) devices: Box<[(Name, Name)]>,
}

/// A pod's scheduling gates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gated {
    No,
    /// It has one of Berth's gates alone.
    InLine,
    ByOthers,
}

/// How the scheduler's last try at a pod ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LastTry {
    #[default]
    None,
    /// Some node would do, but for want of units; or the bind failed.
    Berth,
    /// No node would do, whatever Berth had to give.
    Elsewhere,
}

impl Asker {
    pub fn new(pod: &Pod, shape: Arc<Shape>) -> Self {
        let created = pod.metadata.creation_timestamp.unwrap_or_default();
        let seats_before = pod
            .metadata
            .annotations
            .iter()
            .flatten()
            .filter_map(|(key, seats)| Some((key.strip_prefix(SEATS_BEFORE_PREFIX)?.into(), seats.parse().ok()?)));
        let disruption = pod.condition("DisruptionTarget").filter(|each| each.status == "True");
        let rare = Rare {
            host: pod.other_host().map(short_host),
            seats_before: seats_before.collect(),
            run: RunNote::of(pod),
            job: (pod.metadata.owner_references.iter())
                .find(|owner| shape.gang.is_some() && owner.controller && owner.kind == "Job")
                .map(|owner| (owner.name.clone(), owner.uid.clone())),
            has_evicted: pod.condition(HAS_EVICTED).is_some(),
            is_disruption_target: disruption.is_some() && pod.metadata.deletion_timestamp.is_none(),
            is_evicted_whole: shape.gang.is_some()
                && disruption.is_some_and(|each| [PREEMPTED, GANG_EVICTED].contains(&each.reason.as_str())),
        };
        let is_nodeless = shape.is_nodeless();
        let gate = if is_nodeless { ASSIGN_GATE } else { LINE_GATE };
        let scheduled = pod.condition("PodScheduled");
        let last_try = match scheduled {
            Some(gated) if gated.reason == "SchedulingGated" => LastTry::None,
            Some(tried) if tried.message.contains(REASON_PREFIX) || tried.reason == "SchedulerError" => LastTry::Berth,
            Some(tried) if tried.reason == "Unschedulable" => LastTry::Elsewhere,
            _ => LastTry::None,
        };
        Self {
            object: pod.to_ref(),
            version: pod.metadata.resource_version,
            shape,
            node: pod.spec.node_name.clone(),
            assigned_at: pod.assigned_at().map(Second::from),
            bound_at: (!pod.spec.node_name.is_empty())
                .then(|| scheduled.and_then(|each| each.since).unwrap_or(created).into()),
            running_since: pod.running_since().map(Second::from),
            rare: (rare != Rare::default()).then(|| Box::new(rare)),
            priority: pod.spec.priority.unwrap_or_default(),
            created,
            admitted: pod.annotation(ADMITTED_AT).and_then(|text| text.parse().ok()).unwrap_or(created),
            asked_at: created,
            owner: (pod.annotation(QUEUED_AS).map(Name::from))
                .or_else(|| Some(pod.metadata.controller()?.uid.clone()))
                .unwrap_or_default(),
            is_granted: false,
            terminating: pod.metadata.deletion_timestamp.is_some(),
            gone_by: pod.metadata.deletion_timestamp.map(Second::from),
            wants_of_a_node: None,
            gated: match pod.spec.scheduling_gates.as_slice() {
                [] => Gated::No,
                [only] if only.name == gate => Gated::InLine,
                [one, other]
                    if [(one, other), (other, one)].iter().any(|(a, b)| a.name == gate && b.name == VOLCANO_GATE) =>
                {
                    Gated::InLine
                }
                _ => Gated::ByOthers,
            },
            may_preempt: pod.spec.preemption_policy.as_deref() != Some("Never")
                && pod.condition(PREEMPTION_FAILED).is_none(),
            preempting_on: pod.condition(PREEMPTING).map(|_| pod.annotation(PREEMPTING_ON).unwrap_or_default().into()),
            nominated: pod.status.nominated_node_name.clone().filter(|node| !node.is_empty()),
            last_try,
            has_reason: scheduled.is_some_and(|condition| condition.message.contains(REASON_PREFIX)),
            belongs_to_job: pod.metadata.owner_references.iter().any(|owner| owner.kind == "Job"),
            nudge: pod.annotation(NUDGE).map_or(0, hash_of),
            labels: Labels::new(),
            devices: (pod.metadata.annotations.iter().flatten())
                .filter_map(|(key, list)| Some((key.strip_prefix(DEVICES_PREFIX)?.into(), list.into())))
                .collect(),
        }
    }

    /// Its annotation's word, which is no proof.
    pub fn devices(&self, pool: &str) -> impl Iterator<Item = Name> {
        let list = self.devices.iter().find(|(each, _)| each == pool).map_or("", |(_, list)| list);
        list.split(',').filter(|device| !device.is_empty()).map(Name::from)
    }

    /// The name by which a licence server knows it, when on this node.
    pub fn host(&self, node: &str) -> Name {
        match self.rare.as_ref().and_then(|rare| rare.host.as_ref()) {
            None => short_host(&self.object.name),
            Some(host) if host.is_empty() => short_host(node),
            Some(host) => host.clone(),
        }
    }

    /// Its host is its node and it got its units first, so the seats which that had are noted only once it is bound.
    pub fn gets_its_host_late(&self) -> bool {
        self.assigned_at.is_some() && self.host("").is_empty()
    }

    pub fn knows_seats_before(&self, pool: &str) -> bool {
        let mut noted = self.rare.iter().flat_map(|rare| &rare.seats_before);
        !self.gets_its_host_late() || noted.any(|(each, _)| each == pool)
    }

    /// The seats of this pool that its host had before it came, and still may.
    pub fn seats_before(&self, pool: &str) -> u32 {
        let mut all = self.rare.iter().flat_map(|rare| &rare.seats_before);
        all.find(|(each, _)| each == pool).map_or(0, |(_, seats)| *seats)
    }

    pub fn is_bound(&self) -> bool {
        !self.node.is_empty()
    }

    /// Whether it has its units: it is bound, or got them before scheduling.
    pub fn is_served(&self) -> bool {
        self.is_bound() || self.assigned_at.is_some()
    }

    /// Whether the step for which it had this Hold has ended.
    pub fn has_given_back(&self, hold: &HoldSpec) -> bool {
        hold.claim().is_none() && self.shape.given_back.contains(&hold.pool)
    }

    /// Since when it has held units with no node, if it does.
    pub fn nodeless_since(&self) -> Option<Second> {
        self.assigned_at.filter(|_| !self.is_bound() && !self.terminating)
    }

    /// The node that its own Holds name: none, if it got them before scheduling.
    pub fn node_of_holds(&self) -> &Name {
        static NONE: Name = Name::new_static("");
        if self.assigned_at.is_some() { &NONE } else { &self.node }
    }

    /// Whether only Berth or a lack of nodes keeps it from being served.
    pub fn can_be_served(&self) -> bool {
        !self.is_served() && !self.terminating && self.gated != Gated::ByOthers
    }

    pub fn rank(&self) -> Rank {
        let standing = match self.preempting_on {
            Some(_) => Standing::Granted(Grant::Preemption),
            None if self.is_granted => Standing::Granted(Grant::Workload),
            None => Standing::Waiting,
        };
        Rank::new(standing, self.priority, self.created, self.admitted, &self.object)
    }

    /// Greater is younger.
    pub fn age_order(&self) -> (Timestamp, Timestamp) {
        (self.created, self.admitted)
    }

    pub fn served_at(&self) -> Option<Second> {
        self.assigned_at.or(self.bound_at)
    }

    pub fn run_note(&self) -> Option<&RunNote> {
        self.rare.as_ref()?.run.as_ref()
    }

    pub fn has_evicted(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.has_evicted)
    }

    /// It has the condition `DisruptionTarget`, and has not been deleted.
    pub fn is_disruption_target(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.is_disruption_target)
    }

    pub fn job_of_its_gang(&self) -> Option<ObjectRef> {
        let (name, uid) = self.rare.as_ref()?.job.clone()?;
        Some(ObjectRef { namespace: self.object.namespace.clone(), name, uid })
    }

    pub(super) fn is_evicted_whole(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.is_evicted_whole)
    }
}
