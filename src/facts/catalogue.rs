//! Finds the devices of a pool that a selector matches.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use fixedbitset::FixedBitSet;
use parking_lot::Mutex;

use crate::Name;
use crate::api::pool::{Device, PoolSpec};
use crate::hash::HashMap;
use crate::model::device_selector::{DeviceSelector, Requirement, Test};

/// Each takes a bit for each device.
const MOST_REMEMBERED: usize = 16_384;
const VALUES_SHOWN: usize = 10;

/// Devices, by their positions in the spec's list.
pub type Selection = Arc<FixedBitSet>;

/// By key and value: the positions of the devices that have it.
type Index = BTreeMap<String, BTreeMap<String, Vec<usize>>>;

/// For one spec. It does nothing until a selector is used.
#[derive(Debug)]
pub struct Catalogue {
    spec: Arc<PoolSpec>,
    index: OnceLock<Index>,
    selections: Mutex<HashMap<Name, Selection>>,
}

impl Catalogue {
    pub fn new(spec: Arc<PoolSpec>) -> Self {
        Self { spec, index: OnceLock::new(), selections: Mutex::default() }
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
                    index.entry(key.into()).or_default().entry(value.into()).or_default().push(position);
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

    fn meeting(&self, Requirement { key, test, is_negated }: &Requirement) -> FixedBitSet {
        let mut found = FixedBitSet::with_capacity(self.devices().len());
        if let Some(values) = self.index().get(key) {
            match test {
                Test::In(wanted) => {
                    found.extend(wanted.iter().filter_map(|value| values.get(value)).flatten().copied())
                }
                _ => found.extend(
                    values.iter().filter(|(value, _)| test.passes(value)).flat_map(|(_, positions)| positions).copied(),
                ),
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
            Some(values) => format!("{key} is one of {}", some_of(&mut values.keys())),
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
    fn a_shortfall_lists_what_there_is() {
        let shortfall = |selector, wanted| catalogue().shortfall("rigs", selector, wanted).unwrap();
        assert_eq!(shortfall("model=x", 1), None);
        assert!(shortfall("model=x", 2).unwrap().contains("only 1 of pool rigs: model is one of big y, x"));
        assert!(shortfall("modle=x", 1).unwrap().ends_with("none has modle, only firmware, model, name"));
    }
}
