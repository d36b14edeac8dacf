//! Finds the devices of a pool that a selector matches, and those that agree in some attributes.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use fixedbitset::FixedBitSet;
use parking_lot::Mutex;

use crate::Name;
use crate::api::pool::{Device, PoolSpec};
use crate::hash::HashMap;
use crate::model::device_selector::{DeviceSelector, Requirement, Test, dotted};

/// Each takes a bit for each device.
const MOST_REMEMBERED: usize = 16_384;
const MOST_GROUPINGS: usize = 64;
const VALUES_SHOWN: usize = 10;
const STEP: usize = 64;

/// Devices, by their positions in the spec's list.
pub type Selection = Arc<FixedBitSet>;

/// Devices that agree in some attributes, such as those of one bench: a hash of the values, so the same in every pool.
pub type DeviceGroup = u64;

/// By position. A device that lacks one of the attributes is in no group.
pub type Groups = Arc<[Option<DeviceGroup>]>;

/// By key.
type Index = BTreeMap<String, Attribute>;

/// The positions of the devices that have one key.
#[derive(Debug, Default)]
struct Attribute {
    all: FixedBitSet,
    by_value: BTreeMap<String, Vec<usize>>,
    scale: OnceLock<Scale>,
}

/// The devices whose values are numbers, from the least, so that a comparison need not visit each.
#[derive(Debug)]
struct Scale {
    sorted: Vec<(Vec<u64>, usize)>,
    /// The positions of the first none, [`STEP`], twice that, and so on.
    firsts: Vec<FixedBitSet>,
}

impl Scale {
    fn new(by_value: &BTreeMap<String, Vec<usize>>) -> Self {
        let numbers = by_value.iter().filter_map(|(value, positions)| Some((dotted(value)?, positions)));
        let mut sorted =
            Vec::from_iter(numbers.flat_map(|(number, all)| all.iter().map(move |at| (number.clone(), *at))));
        sorted.sort_unstable();
        let mut firsts = vec![FixedBitSet::new()];
        for step in sorted.chunks_exact(STEP) {
            firsts.push(with(&firsts[firsts.len() - 1], step));
        }
        Self { sorted, firsts }
    }

    fn comparing(&self, allowed: &RangeInclusive<Ordering>, number: &[u64]) -> FixedBitSet {
        let first = |count: usize| with(&self.firsts[count / STEP], &self.sorted[count / STEP * STEP..count]);
        let count =
            |test: &dyn Fn(Ordering) -> bool| self.sorted.partition_point(|(each, _)| test(each[..].cmp(number)));
        let mut found = first(count(&|order| order <= *allowed.end()));
        found.difference_with(&first(count(&|order| order < *allowed.start())));
        found
    }
}

fn with(positions: &FixedBitSet, more: &[(Vec<u64>, usize)]) -> FixedBitSet {
    let mut positions = positions.clone();
    positions.extend(more.iter().map(|(_, at)| *at));
    positions
}

/// For one spec. It does nothing until a selector is used.
#[derive(Debug)]
pub struct Catalogue {
    spec: Arc<PoolSpec>,
    index: OnceLock<Index>,
    selections: Mutex<HashMap<Name, Selection>>,
    groupings: Mutex<HashMap<Vec<Name>, Groups>>,
}

impl Catalogue {
    pub fn new(spec: Arc<PoolSpec>) -> Self {
        Self { spec, index: OnceLock::new(), selections: Mutex::default(), groupings: Mutex::default() }
    }

    fn devices(&self) -> &[Device] {
        self.spec.devices.as_deref().unwrap_or_default()
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::new();
            for (position, Device { name, attributes, .. }) in self.devices().iter().enumerate() {
                let own_name = (!attributes.contains_key("name")).then_some(("name", name.as_str()));
                for (key, value) in attributes.iter().map(|(key, value)| (key.as_str(), value.as_str())).chain(own_name)
                {
                    let attribute = index.entry(key.into()).or_default();
                    attribute.all.grow_and_insert(position);
                    attribute.by_value.entry(value.into()).or_default().push(position);
                }
            }
            index
        })
    }

    /// The error says what is wrong with the selector.
    pub fn select(&self, selector: &str) -> Result<Selection, String> {
        let mut known = self.selections.lock();
        if let Some(selection) = known.get(selector) {
            return Ok(selection.clone());
        }
        let mut selection = FixedBitSet::with_capacity(self.devices().len());
        selection.insert_range(..);
        selector
            .parse::<DeviceSelector>()?
            .0
            .iter()
            .for_each(|requirement| selection.intersect_with(&self.meeting(requirement)));
        if known.len() >= MOST_REMEMBERED {
            known.clear();
        }
        Ok(known.entry(selector.into()).or_insert(Arc::new(selection)).clone())
    }

    /// `attributes` are sorted.
    pub fn groups(&self, attributes: &[Name]) -> Groups {
        if !attributes.iter().all(|attribute| self.index().contains_key(attribute.as_str())) {
            return Groups::default();
        }
        let mut known = self.groupings.lock();
        if let Some(groups) = known.get(attributes) {
            return groups.clone();
        } else if known.len() >= MOST_GROUPINGS {
            known.clear();
        }
        let group = |device: &Device| {
            let value = |attribute: &Name| device.attributes.get(attribute.as_str()).filter(|value| !value.is_empty());
            let values: Vec<&String> = attributes.iter().map(value).collect::<Option<_>>()?;
            Some(crate::hash::hash_of(values))
        };
        known.entry(attributes.into()).or_insert(self.devices().iter().map(group).collect()).clone()
    }

    fn meeting(&self, Requirement { key, test, is_negated }: &Requirement) -> FixedBitSet {
        let mut found = FixedBitSet::with_capacity(self.devices().len());
        if let Some(Attribute { all, by_value, scale }) = self.index().get(key) {
            match test {
                Test::Exists => found.union_with(all),
                Test::In(wanted) => {
                    found.extend(wanted.iter().filter_map(|value| by_value.get(value)).flatten().copied())
                }
                Test::Compares(allowed, number) => {
                    found.union_with(&scale.get_or_init(|| Scale::new(by_value)).comparing(allowed, number))
                }
            }
        }
        if *is_negated {
            found.toggle_range(..);
        }
        found
    }

    /// If too few devices match: how many do, and the values that there are.
    pub fn shortfall(&self, pool: &str, selector: &str, wanted: u32) -> Result<Option<String>, String> {
        let matching = self.select(selector)?.count_ones(..);
        if matching >= wanted as usize {
            return Ok(None);
        }
        let some_of = |all: &mut dyn ExactSizeIterator<Item = &String>| {
            let more = all.len().checked_sub(VALUES_SHOWN).filter(|more| *more > 0).map(|more| format!("{more} more"));
            all.take(VALUES_SHOWN)
                .map(|each| each.chars().take(40).collect())
                .chain(more)
                .collect::<Vec<String>>()
                .join(", ")
        };
        let describe = |Requirement { key, .. }: &Requirement| match self.index().get(key) {
            Some(attribute) => format!("{key} is one of {}", some_of(&mut attribute.by_value.keys())),
            None if self.devices().is_empty() => "it lists no devices".into(),
            None => format!("none has {key}, only {}", some_of(&mut self.index().keys())),
        };
        let mut facts: Vec<String> = selector.parse::<DeviceSelector>()?.0.iter().map(describe).collect();
        facts.dedup();
        let count = if matching == 0 { "no device".into() } else { format!("only {matching}") };
        Ok(Some(format!("{selector:?} matches {count} of pool {pool}: {}", facts.join("; "))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn catalogue() -> Catalogue {
        let devices = json!([
            {"name": "a", "attributes": {"model": "x", "firmware": "2.10"}},
            {"name": "b", "attributes": {"model": "big y", "firmware": "2.0"}},
            {"name": "c", "attributes": {"name": "a"}},
        ]);
        Catalogue::new(Arc::new(serde_json::from_value(json!({"devices": devices})).unwrap()))
    }

    #[test]
    fn selectors_mean_what_they_do_for_kubectl() {
        for (selector, positions) in [
            ("", &[0, 1, 2][..]),
            ("model=x", &[0]),
            (" model == 'big y' ", &[1]),
            ("model!=x", &[1, 2]),
            ("model in (x, z), firmware>=2.2", &[0]),
            ("model notin (x,\"big y\")", &[2]),
            ("model", &[0, 1]),
            ("!model", &[2]),
            ("firmware<2.1", &[1]),
            ("name=a", &[0, 2]),
            ("name=c", &[]),
        ] {
            assert_eq!(Vec::from_iter(catalogue().select(selector).unwrap().ones()), positions, "{selector}");
        }
    }

    #[test]
    fn comparisons_among_many_devices_agree_with_arithmetic() {
        let mut random = fastrand::Rng::with_seed(1);
        let sizes = Vec::from_iter((0..5 * STEP).map(|_| random.u32(..100)));
        let devices = sizes
            .iter()
            .enumerate()
            .map(|(at, size)| json!({"name": at.to_string(), "attributes": {"size": size.to_string()}}));
        let catalogue =
            Catalogue::new(Arc::new(serde_json::from_value(json!({"devices": Vec::from_iter(devices)})).unwrap()));
        for (sign, holds) in
            [("<", u32::lt as fn(&u32, &u32) -> bool), ("<=", u32::le), (">=", u32::ge), (">", u32::gt)]
        {
            for bound in 0..=100 {
                let expected = (0..sizes.len()).filter(|at| holds(&sizes[*at], &bound));
                assert!(catalogue.select(&format!("size{sign}{bound}")).unwrap().ones().eq(expected), "{sign}{bound}");
            }
        }
    }

    #[test]
    fn a_shortfall_lists_what_there_is() {
        let shortfall = |selector, wanted| catalogue().shortfall("rigs", selector, wanted).unwrap();
        assert_eq!(shortfall("model=x", 1), None);
        assert!(shortfall("model=x", 2).unwrap().contains("only 1 of pool rigs: model is one of big y, x"));
        assert!(shortfall("modle=x", 1).unwrap().ends_with("none has modle, only firmware, model, name"));
    }
}
