//! What a pod asks for, and where it may run.

use crate::Name;
use crate::api::MAX_ASKS;
use crate::api::keys::{CLAIMS, MANAGED, RESOURCE_PREFIX, SELECT_PREFIX, UNITS};
use crate::api::pool::Assign;
use crate::model::constraints::Constraints;
use crate::model::gang::GangId;
use crate::model::pod::{Pod, ResourceList, USUAL_GRACE, Volume};
use crate::model::resources::{Resources, requests};
use crate::model::units::{self, Units};

/// Of the limit on annotations: left for what Berth, the network plugin and others add later.
const HEADROOM: usize = 8 << 10;
/// Sizes are rounded up to this, so that pods which differ in little else share a shape.
const STEP: usize = 16 << 10;

/// Pods of one shape get the same answers, so they share one copy and are weighed once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub namespace: Name,
    pub assign: Assign,
    /// Units asked for by limit or annotation, by pool.
    pub units: Vec<(Name, u32)>,
    /// By pool: which devices will do for those units.
    pub selectors: Vec<(Name, Name)>,
    /// Sorted, without repeats.
    pub claims: Vec<Name>,
    pub gang: Option<GangId>,
    /// Its own time limit, and how long it may take to end after that or any other.
    pub hold_seconds: Option<u32>,
    pub grace_seconds: u32,
    pub requests: Resources,
    pub constraints: Constraints,
    /// The scheduler may wait for a volume between choosing a node and binding.
    pub has_claimed_volumes: bool,
    /// Its host name is its node's.
    pub has_nodes_name: bool,
    /// What its own annotations may take of the limit on those.
    pub annotation_bytes: usize,
}

impl Shape {
    pub fn of(pod: &Pod) -> Self {
        Self::with_requests(pod, &requests(pod))
    }

    /// For a pod that comes in a request, and so may never have been admitted.
    pub fn checked(pod: &Pod) -> Result<Self, String> {
        let short_enough = pod.annotation(CLAIMS).is_none_or(|names| names.len() <= MAX_ASKS * 256);
        let shape =
            short_enough.then(|| Self::of(pod)).filter(|shape| shape.units.len() + shape.claims.len() <= MAX_ASKS);
        shape.ok_or_else(|| format!("a pod may use at most {MAX_ASKS} pools and claims together"))
    }

    pub fn with_requests(pod: &Pod, requests: &ResourceList) -> Self {
        let mut units = by_limit(requests);
        for (pool, count) in pod.annotation(UNITS).and_then(|text| units::parse(text).ok()).unwrap_or_default() {
            let asked = units.entry(pool).or_default();
            *asked = count.max(*asked);
        }
        units.retain(|_, count| *count > 0);
        let names = pod.annotation(CLAIMS).unwrap_or_default().split(',').map(str::trim);
        let mut claims: Vec<Name> = names.filter(|name| !name.is_empty()).map(Name::from).collect();
        claims.sort();
        claims.dedup();
        let asks = Self {
            namespace: pod.metadata.namespace.clone(),
            assign: pod.assign(),
            selectors: units
                .keys()
                .filter_map(|pool| {
                    Some((pool.clone(), pod.annotation(&format!("{SELECT_PREFIX}{pool}"))?.trim().into()))
                })
                .collect(),
            units: units.into_iter().collect(),
            claims,
            gang: GangId::of(pod).unwrap_or_default(),
            hold_seconds: pod.hold_seconds().unwrap_or_default(),
            grace_seconds: pod.spec.termination_grace_period_seconds.unwrap_or(USUAL_GRACE).clamp(0, i32::MAX.into())
                as u32,
            annotation_bytes: own_annotation_bytes(pod),
            ..Self::default()
        };
        match asks.assign {
            Assign::BeforeScheduling => Self { constraints: Constraints::for_devices(&pod.spec), ..asks },
            Assign::AtBind => Self {
                requests: Resources::from_list(requests),
                has_claimed_volumes: pod.spec.volumes.iter().any(Volume::is_claimed),
                has_nodes_name: pod.other_host() == Some(""),
                constraints: Constraints::of(&pod.spec),
                ..asks
            },
        }
    }

    /// What a pod that gets its units before scheduling will ask of a node.
    pub fn on_a_node(pod: &Pod, requests: &ResourceList) -> Self {
        Self { requests: Resources::from_list(requests), constraints: Constraints::of(&pod.spec), ..Self::default() }
    }

    /// Whether it gets its units before any scheduler sees it, and so with no regard to nodes.
    pub fn is_nodeless(&self) -> bool {
        self.assign == Assign::BeforeScheduling
    }

    /// An Immediate Claim, which waits for its units as a pod would.
    pub fn of_claim(namespace: &Name, name: &Name) -> Self {
        Self { namespace: namespace.clone(), claims: vec![name.clone()], ..Self::default() }
    }

    pub fn asks_nothing(&self) -> bool {
        self.units.is_empty() && self.claims.is_empty()
    }

    /// Empty if any device will do.
    pub fn selector_of(&self, pool: &str) -> &str {
        self.selectors.iter().find(|(each, _)| each == pool).map_or("", |(_, selector)| selector)
    }

    pub fn units_of(&self, pool: &str) -> u32 {
        self.units.iter().find(|(each, _)| each == pool).map_or(0, |(_, count)| *count)
    }
}

/// The asks among a pod's summed requests.
pub fn by_limit(requests: &ResourceList) -> Units {
    let asks = requests.iter().filter(|(name, _)| *name != MANAGED).filter_map(|(name, amount)| {
        Some((name.strip_prefix(RESOURCE_PREFIX)?.into(), u32::try_from(amount.units().max(0)).unwrap_or(u32::MAX)))
    });
    asks.collect()
}

/// The bytes to allow for a pod's own annotations.
fn own_annotation_bytes(pod: &Pod) -> usize {
    let own: usize = pod.metadata.annotations.iter().flatten().map(|(key, value)| key.len() + value.len()).sum();
    (own + HEADROOM).next_multiple_of(STEP)
}
