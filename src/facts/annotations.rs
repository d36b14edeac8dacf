//! The annotations that tell a pod its devices, and how much room they take.
//!
//! The API server lets a Binding carry a pod past its limit on annotations, and then refuses
//! every update of that pod, its end included.

use std::collections::BTreeSet;

use super::pool::PoolEntry;
use crate::Name;
use crate::api::MAX_ASKS;
use crate::api::keys::{DEVICES_PREFIX, attribute_annotation, attribute_list};
use crate::api::pool::PoolSpec;

/// Kubernetes' limit on the keys and values of one object's annotations.
pub const ANNOTATIONS_LIMIT: usize = 256 << 10;
const NUMBER_BYTES: usize = 10;
/// The names of Holds of tokens, one for each ask.
const TOKEN_BYTES: usize = 24 * MAX_ASKS;

/// The most that a pool's annotations can take, whichever devices a pod gets.
#[derive(Debug)]
pub struct AnnotationSizes {
    has_tokens: bool,
    device_key: usize,
    longest_attribute_key: usize,
    attributes: usize,
    attributes_of_one_device: usize,
    /// The text of the largest device, of the two largest, and so on. `None` if units are numbered.
    largest: Option<Vec<usize>>,
}

impl AnnotationSizes {
    pub fn new(pool: &str, spec: &PoolSpec, attributes: &BTreeSet<String>) -> Self {
        // As one of several, where it is longest.
        let listed_len = |value: &String| attribute_list(&[value, ""]).len() - 1;
        let largest = spec.devices.as_ref().map(|devices| {
            let mut sizes: Vec<usize> = devices
                .iter()
                .map(|device| device.name.len() + device.attributes.values().map(listed_len).sum::<usize>())
                .collect();
            sizes.sort_unstable_by(|a, b| b.cmp(a));
            (1..sizes.len()).for_each(|at| sizes[at] += sizes[at - 1]);
            sizes
        });
        let devices = spec.devices.iter().flatten();
        Self {
            has_tokens: spec.tokens.is_some(),
            device_key: DEVICES_PREFIX.len() + pool.len(),
            longest_attribute_key: attributes
                .iter()
                .map(|name| attribute_annotation(pool, name).len())
                .max()
                .unwrap_or(0),
            attributes: attributes.len(),
            attributes_of_one_device: devices.map(|device| device.attributes.len()).max().unwrap_or(0),
            largest,
        }
    }

    pub fn at_most(&self, units: u32) -> usize {
        if self.has_tokens {
            return self.device_key + TOKEN_BYTES;
        }
        let units = units as usize;
        let of_largest = |sums: &Vec<usize>| sums[..sums.len().min(units)].last().copied().unwrap_or(0);
        let lists = self.attributes.min(units * self.attributes_of_one_device);
        let (keys, commas) = (self.device_key + lists * self.longest_attribute_key, units * (1 + lists));
        keys + commas + self.largest.as_ref().map_or(units * NUMBER_BYTES, of_largest)
    }
}

impl PoolEntry {
    /// The device list, and for each attribute its values in the same order.
    pub fn annotations(&self, node: &str, devices: &[Name]) -> Vec<(String, String)> {
        let name = &self.meta.name;
        let position = |device: &Name| self.usage.inventory.position(self.usage.domain(node), device);
        let described: Vec<_> =
            devices.iter().map(|device| self.spec.devices.as_ref()?.get(position(device)?)).collect();
        let mut annotations = vec![(format!("{DEVICES_PREFIX}{name}"), devices.join(","))];
        for attribute in self.attributes.iter() {
            let values: Vec<Option<&String>> =
                described.iter().map(|device| (*device)?.attributes.get(attribute)).collect();
            if values.iter().any(Option::is_some) {
                let list: Vec<&str> = values.iter().map(|value| value.map_or("", String::as_str)).collect();
                annotations.push((attribute_annotation(name, attribute), attribute_list(&list)));
            }
        }
        annotations
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use crate::Name;
    use crate::dispatch::testing::World;

    #[test]
    fn no_choice_of_devices_takes_more_room_than_was_allowed_for() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..200 {
            let mut text = |longest| "x".repeat(random.usize(1..longest));
            let mut device = |number| {
                let attributes: Map<_, _> =
                    (0..text(4).len()).map(|_| (text(70), text(99).replace('x', ",").into())).collect();
                json!({"name": format!("{number}{}", text(40)), "attributes": attributes})
            };
            let mut devices: Vec<Value> = (0..9).map(&mut device).collect();
            let mut world = World::new(&[]);
            world.pool("p", json!({"devices": devices}));
            random.shuffle(&mut devices);
            let chosen = devices[..random.usize(1..9)].iter().map(|device| device["name"].as_str().unwrap());
            let (pool, chosen): (_, Vec<Name>) = (&world.state.pools["p"], chosen.map(Name::from).collect());
            let bytes: usize = pool.annotations("", &chosen).iter().map(|(key, value)| key.len() + value.len()).sum();
            assert!(bytes <= pool.annotation_sizes.at_most(chosen.len() as u32));
        }
    }
}
