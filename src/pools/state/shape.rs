//! What a pod asks for, and where it may run.

use std::hash::Hash;
use std::sync::Arc;

use crate::Name;
use crate::api::MAX_ASKS;
use crate::api::keys::{CLAIMS, MANAGED, RESOURCE_PREFIX};
use crate::cluster::pod::{Pod, ResourceList};
use crate::fit::constraints::Constraints;
use crate::fit::resources::{Resources, requests};
use crate::hash::HashSet;

/// Pods of one shape get the same answers, so they share one copy and are weighed once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub namespace: Name,
    /// Units asked for by limit, by pool.
    pub units: Vec<(Name, u32)>,
    /// Sorted, without repeats.
    pub claims: Vec<Name>,
    pub requests: Resources,
    pub constraints: Constraints,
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

    pub(super) fn with_requests(pod: &Pod, requests: &ResourceList) -> Self {
        let units = requests.iter().filter(|(name, _)| *name != MANAGED).filter_map(|(name, amount)| {
            let count = u32::try_from(amount.units().max(0)).unwrap_or(u32::MAX);
            Some((name.strip_prefix(RESOURCE_PREFIX).filter(|_| count > 0)?.into(), count))
        });
        let names = pod.annotation(CLAIMS).unwrap_or_default().split(',').map(str::trim);
        let mut claims: Vec<Name> = names.filter(|name| !name.is_empty()).map(Name::from).collect();
        claims.sort();
        claims.dedup();
        Self {
            namespace: pod.metadata.namespace.clone(),
            units: units.collect(),
            claims,
            requests: Resources::from_list(requests),
            annotation_bytes: super::annotations::own_annotation_bytes(pod),
            constraints: Constraints::of(&pod.spec),
        }
    }

    /// An Immediate Claim, which waits for its units as a pod would.
    pub fn of_claim(namespace: &Name, name: &Name) -> Self {
        Self { namespace: namespace.clone(), claims: vec![name.clone()], ..Self::default() }
    }

    pub fn asks_nothing(&self) -> bool {
        self.units.is_empty() && self.claims.is_empty()
    }

    pub fn units_of(&self, pool: &str) -> u32 {
        self.units.iter().find(|(each, _)| each == pool).map_or(0, |(_, count)| *count)
    }
}

pub(super) type Shapes = Interner<Shape>;

/// Keeps one copy of equal values, for as long as they are in use.
#[derive(Default)]
pub(super) struct Interner<T> {
    known: HashSet<Arc<T>>,
    sweep_at: usize,
}

impl<T: Eq + Hash> Interner<T> {
    pub fn intern(&mut self, value: T) -> Arc<T> {
        if let Some(known) = self.known.get(&value) {
            return known.clone();
        }
        if self.known.len() >= self.sweep_at {
            self.known.retain(|value| Arc::strong_count(value) > 1);
            self.sweep_at = self.known.len() * 2 + 64;
        }
        let value = Arc::new(value);
        self.known.insert(value.clone());
        value
    }
}
