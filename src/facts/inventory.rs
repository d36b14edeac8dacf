//! The units that a pool offers, numbered within each domain.
//!
//! A *domain* is a set of units that stand in for one another: the whole pool if its scope is
//! Cluster (the domain named `""`), otherwise those of one node.

use crate::Name;
use crate::api::pool::PoolSpec;
use crate::hash::HashMap;

#[derive(Debug, PartialEq)]
pub enum Inventory {
    /// This many on every domain, named by their numbers.
    Numbered(u32),
    /// This many in every domain, with no names or numbers.
    Tokens(u32),
    Named(HashMap<Name, NamedDomain>),
}

#[derive(Debug, Default, PartialEq)]
pub struct NamedDomain {
    /// Each unit's name, and its position in the spec's device list.
    devices: Vec<(Name, usize)>,
    numbers: HashMap<Name, u32>,
}

impl Inventory {
    pub fn of(spec: &PoolSpec) -> Self {
        if let Some(tokens) = spec.tokens {
            return Self::Tokens(tokens);
        }
        let Some(devices) = &spec.devices else {
            return Self::Numbered(if spec.unlimited { u32::MAX } else { spec.capacity.unwrap_or(0) });
        };
        let mut domains: HashMap<Name, NamedDomain> = HashMap::default();
        for (position, device) in devices.iter().enumerate() {
            let domain = domains.entry(device.node_name.clone()).or_default();
            domain.numbers.entry(device.name.clone()).or_insert_with(|| {
                domain.devices.push((device.name.clone(), position));
                domain.devices.len() as u32 - 1
            });
        }
        Self::Named(domains)
    }

    /// Those that have listed devices.
    pub fn domains(&self) -> impl Iterator<Item = &str> {
        let named = if let Self::Named(domains) = self { Some(domains) } else { None };
        named.into_iter().flat_map(|domains| domains.keys().map(Name::as_str))
    }

    pub fn capacity(&self, domain: &str) -> u32 {
        match self {
            Self::Numbered(capacity) | Self::Tokens(capacity) => *capacity,
            Self::Named(domains) => domains.get(domain).map_or(0, |domain| domain.devices.len() as u32),
        }
    }

    /// `None` if the pool does not offer that unit (any more).
    pub fn number(&self, domain: &str, device: &str) -> Option<u32> {
        match self {
            Self::Numbered(capacity) => {
                let plain = device == "0" || !device.starts_with(['0', '+']);
                device.parse().ok().filter(|number| plain && number < capacity)
            }
            Self::Tokens(_) => None,
            Self::Named(domains) => domains.get(domain)?.numbers.get(device).copied(),
        }
    }

    pub fn device(&self, domain: &str, number: u32) -> Option<Name> {
        match self {
            Self::Numbered(capacity) => (number < *capacity).then(|| smol_str::format_smolstr!("{number}")),
            Self::Tokens(_) => None,
            Self::Named(domains) => Some(domains.get(domain)?.devices.get(number as usize)?.0.clone()),
        }
    }

    /// By number: each unit's name, and its position in the spec's device list.
    pub fn listed(&self, domain: &str) -> &[(Name, usize)] {
        let Self::Named(domains) = self else { return &[] };
        domains.get(domain).map_or(&[], |domain| &domain.devices)
    }

    /// The unit's position in the spec's device list.
    pub fn position(&self, domain: &str, device: &str) -> Option<usize> {
        let Self::Named(domains) = self else { return None };
        let domain = domains.get(domain)?;
        Some(domain.devices.get(*domain.numbers.get(device)? as usize)?.1)
    }
}
