//! The units that a pool offers, numbered within each shelf.
//!
//! A shelf is a set of units that stand in for one another: the whole pool if its scope is
//! Cluster (the shelf named `""`), otherwise those of one node.

use crate::Name;
use crate::api::pool::PoolSpec;
use crate::hash::HashMap;

#[derive(Debug, PartialEq)]
pub enum Inventory {
    /// This many on every shelf, named by their numbers.
    Numbered(u32),
    Named(HashMap<Name, NamedShelf>),
}

#[derive(Debug, Default, PartialEq)]
pub struct NamedShelf {
    /// Each unit's name, and its position in the spec's device list.
    devices: Vec<(Name, usize)>,
    numbers: HashMap<Name, u32>,
}

impl Inventory {
    pub fn of(spec: &PoolSpec) -> Self {
        let Some(devices) = &spec.devices else {
            return Self::Numbered(if spec.unlimited { u32::MAX } else { spec.capacity.unwrap_or(0) });
        };
        let mut shelves: HashMap<Name, NamedShelf> = HashMap::default();
        for (position, device) in devices.iter().enumerate() {
            let shelf = shelves.entry(device.node_name.clone()).or_default();
            shelf.numbers.entry(device.name.clone()).or_insert_with(|| {
                shelf.devices.push((device.name.clone(), position));
                shelf.devices.len() as u32 - 1
            });
        }
        Self::Named(shelves)
    }

    pub fn capacity(&self, shelf: &str) -> u32 {
        match self {
            Self::Numbered(capacity) => *capacity,
            Self::Named(shelves) => shelves.get(shelf).map_or(0, |shelf| shelf.devices.len() as u32),
        }
    }

    /// `None` if the pool does not offer that unit (any more).
    pub fn number(&self, shelf: &str, device: &str) -> Option<u32> {
        match self {
            Self::Numbered(capacity) => {
                let plain = device == "0" || !device.starts_with(['0', '+']);
                device.parse().ok().filter(|number| plain && number < capacity)
            }
            Self::Named(shelves) => shelves.get(shelf)?.numbers.get(device).copied(),
        }
    }

    pub fn device(&self, shelf: &str, number: u32) -> Option<Name> {
        match self {
            Self::Numbered(capacity) => (number < *capacity).then(|| smol_str::format_smolstr!("{number}")),
            Self::Named(shelves) => Some(shelves.get(shelf)?.devices.get(number as usize)?.0.clone()),
        }
    }

    /// The unit's position in the spec's device list.
    pub fn position(&self, shelf: &str, device: &str) -> Option<usize> {
        let Self::Named(shelves) = self else { return None };
        let shelf = shelves.get(shelf)?;
        Some(shelf.devices.get(*shelf.numbers.get(device)? as usize)?.1)
    }
}
