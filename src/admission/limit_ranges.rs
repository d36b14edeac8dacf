//! Holds a pod to its namespace's LimitRanges, where the API server sees only limits of 0.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::Deserialize;

use crate::Name;
use crate::api::meta::{Meta, null_as_default};
use crate::api::path::Kind;
use crate::cluster::watch::{Listed, Sink};
use crate::model::pod::ResourceList;
use crate::model::shape::by_limit;
use crate::model::units::Units;
use crate::runtime::Context;

const LIMIT_RANGES: Kind = Kind::new("v1", "LimitRange", "limitranges");

/// By namespace and name: those that bound a pool.
#[derive(Clone, Default)]
pub struct LimitRanges(Arc<RwLock<BTreeMap<(Name, Name), LimitRange>>>);

#[derive(Deserialize)]
pub struct LimitRange {
    metadata: Meta,
    #[serde(default)]
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(deserialize_with = "null_as_default")]
    limits: Vec<Bounds>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Bounds {
    r#type: Name,
    min: ResourceList,
    max: ResourceList,
}

impl LimitRanges {
    pub fn follow(context: &Context) -> Self {
        let ranges = Self::default();
        context.watch("limitranges", LIMIT_RANGES.all(""), ranges.clone());
        ranges
    }

    /// `containers` are the limits that the pod would have if none were hidden, and `whole` is their total.
    pub fn check(
        &self,
        namespace: &Name,
        (containers, whole): (&[Units], &Units),
        is_hidden: impl Fn(&str) -> bool,
    ) -> Result<(), String> {
        let all = self.0.read();
        let here = all.range((namespace.clone(), Name::default())..).take_while(|((each, _), _)| each == namespace);
        for ((_, name), range) in here {
            for bounds in &range.spec.limits {
                let (what, bounded) = match bounds.r#type.as_str() {
                    "Container" => ("a container", containers),
                    "Pod" => ("a pod", std::slice::from_ref(whole)),
                    _ => continue,
                };
                if let Some((pool, _)) =
                    by_limit(&bounds.min).into_iter().find(|(pool, least)| *least > 0 && is_hidden(pool))
                {
                    return Err(format!(
                        "the LimitRange {name} has a min for pool {pool}, which this pod cannot meet: its limits \
                         become 0 for units that it gets before scheduling, as an alternative, or for one step; remove that min, and keep the default"
                    ));
                }
                for (pool, most) in by_limit(&bounds.max).into_iter().filter(|(pool, _)| is_hidden(pool)) {
                    if let Some(count) =
                        bounded.iter().filter_map(|limits| limits.get(&pool)).find(|count| **count > most)
                    {
                        return Err(format!(
                            "the LimitRange {name} lets {what} ask for at most {most} of pool {pool}, not {count}; ask for fewer"
                        ));
                    }
                }
            }
        }
        Ok(())
    }
}

impl Sink for LimitRanges {
    type Object = LimitRange;

    fn apply(&mut self, mut range: LimitRange) {
        range.spec.limits.retain(|bounds| !by_limit(&bounds.min).is_empty() || !by_limit(&bounds.max).is_empty());
        match range.spec.limits.is_empty() {
            true => self.delete(&range.metadata),
            false => {
                drop(self.0.write().insert((range.metadata.namespace.clone(), range.metadata.name.clone()), range))
            }
        }
    }

    fn delete(&mut self, meta: &Meta) {
        self.0.write().remove(&(meta.namespace.clone(), meta.name.clone()));
    }

    fn retain(&mut self, listed: &Listed) {
        self.0.write().retain(|_, range| listed.contains(&range.metadata.uid));
    }
}
