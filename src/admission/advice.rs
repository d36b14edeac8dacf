//! Warnings about pods, workloads and Pools that are admitted, but will not do what their author meant.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::patch::Editable;
use crate::Name;
use crate::api::Pool;
use crate::api::keys::{
    ADMITTED_AT, CLAIMS, GANG, GANG_SIZE, HOLD_SECONDS, POD_ANNOTATIONS, RESOURCE_PREFIX, SELECT_PREFIX, UNITS,
    UNTIL_PREFIX, is_output,
};
use crate::api::meta::null_as_default;
use crate::api::pool::{CountPer, Device, PoolSpec};
use crate::facts::Facts;
use crate::model::maker::{Hang, Maker};
use crate::model::pod::Pod;
use crate::model::shape::Shape;
use crate::model::variables;
use crate::model::variables::SuppliedAsk;
use crate::plan::assess::reason::units;
use crate::runtime::Store;
use crate::server::review::{Admitted, Creation, Operation};

/// Each is compared with every real name.
const MAX_UNKNOWN: usize = 8;
const MAX_KEY_BYTES: usize = RESOURCE_PREFIX.len() + 63;

/// A pod, or a workload with the template for one.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotated {
    kind: Name,
    metadata: Metadata,
    spec: Templates,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    #[serde(deserialize_with = "null_as_default")]
    annotations: BTreeMap<Name, Name>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Templates {
    #[serde(alias = "jobTemplate")]
    template: Option<Box<Annotated>>,
}

/// `/warn`, for objects that need not ask for anything. It refuses none, so that they need no Berth.
pub fn review(store: &Store, operation: &Operation) -> Admitted {
    let stray = match operation {
        Operation::Create(creation) => stray_copy(creation).or_else(|| idle_choice(creation)),
        Operation::Update(_) => None,
    };
    let mut pod: Annotated = object_of(operation).unwrap_or_default();
    if pod.kind == "Pool" {
        return Admitted { warnings: Vec::from_iter(unsound_shares(store, operation)), ..Admitted::default() };
    }
    while let Some(template) = pod.spec.template {
        pod = *template;
    }
    let is_unknown = |key: &&Name| {
        key.starts_with(RESOURCE_PREFIX) && key.len() <= MAX_KEY_BYTES && !POD_ANNOTATIONS.contains(&key.as_str())
    };
    let unknown = pod.metadata.annotations.keys().filter(is_unknown).take(MAX_UNKNOWN);
    let others = stray.into_iter().chain(hanging_gang(&pod.metadata, operation));
    Admitted {
        warnings: unknown.map(|key| unknown_annotation(store, key)).chain(others).collect(),
        ..Admitted::default()
    }
}

fn object_of<T: DeserializeOwned>(operation: &Operation) -> Option<T> {
    match operation {
        Operation::Create(creation) => creation.object().ok(),
        Operation::Update(update) => update.object().ok(),
    }
}

fn unsound_shares(store: &Store, operation: &Operation) -> Option<String> {
    let mut alone = Facts::default();
    alone.teams.tree = store.facts(|facts| facts.teams.tree.clone());
    alone.apply_pool(object_of::<Pool>(operation)?);
    let pool = alone.pools.values().next()?;
    store.facts(|facts| facts.fault_of_shares(pool).filter(|_| facts.synced)).map(|(_, message)| message)
}

fn hanging_gang(template: &Metadata, operation: &Operation) -> Option<String> {
    let size = template.annotations.get(GANG_SIZE)?.trim().parse().ok().filter(|size| *size > 1)?;
    let Hang { cause, cure } = object_of::<Maker>(operation)?.hang(size, template.annotations.contains_key(GANG))?;
    Some(format!("a gang starts {size} pods together, and would wait for ever, since {cause}; {cure}"))
}

fn unknown_annotation(store: &Store, key: &str) -> String {
    let name = &key[RESOURCE_PREFIX.len()..];
    let cure = if store.facts(|facts| facts.pools.contains_key(name)) {
        format!("to ask for pool {name}, put it under a container's resources.limits, or write {UNITS}: {name}=1")
    } else {
        let nearest = POD_ANNOTATIONS.iter().min_by_key(|real| strsim::damerau_levenshtein(&key.to_lowercase(), real));
        format!("did you mean {}?", nearest.unwrap_or(&CLAIMS))
    };
    format!("{key} is not one of Berth's annotations, and does nothing; {cure}")
}

/// A copy that has kept Berth's variables, and lost the annotation that asked.
fn stray_copy(creation: &Creation) -> Option<String> {
    let pod: Pod = creation.object().ok().filter(Pod::is_prepared)?;
    let editable: Editable = creation.object().ok()?;
    (editable.sets(variables::tells_units) && Shape::checked(&pod).ok()?.asks_nothing()).then(|| {
        format!("this pod is a copy of one that used Berth, but it gets no units; to share the original's, copy its annotation {CLAIMS} too")
    })
}

/// A selector, a step or a time limit on a pod that has forgotten to ask.
fn idle_choice(creation: &Creation) -> Option<String> {
    let pod: Pod = creation.object().ok()?;
    let mut keys = pod.metadata.annotations.iter().flatten().map(|(key, _)| key);
    // A launcher counts towards a gang whose other pods, made from another template, may ask.
    let is_of_one_template = |kind: &str| ["Job", "ReplicaSet", "StatefulSet", "DaemonSet"].contains(&kind);
    let may_launch = pod.annotation(GANG).is_some()
        || pod.metadata.owner_references.iter().any(|owner| owner.controller && !is_of_one_template(&owner.kind));
    let key = keys.find(|key| {
        key.starts_with(SELECT_PREFIX)
            || key.starts_with(UNTIL_PREFIX)
            || *key == HOLD_SECONDS
            || (*key == GANG_SIZE && !may_launch)
    })?;
    Shape::checked(&pod)
        .ok()?
        .asks_nothing()
        .then(|| format!("{key:.100} does nothing, since the pod asks for no units; add a limit or {UNITS}"))
}

/// `kubectl debug --copy-to` keeps or drops the annotations, by its release and its flags.
pub fn copy(pod: &Pod, editable: &Editable, shape: &Shape) -> Option<String> {
    let was_bound = pod.metadata.annotations.iter().flatten().any(|(key, _)| is_output(key));
    // On a second pass over one pod, the annotation is there.
    let was_admitted =
        pod.is_prepared() && pod.annotation(ADMITTED_AT).is_none() && editable.sets(variables::tells_units);
    let pools: Vec<&str> = shape.units.iter().map(|(pool, _)| pool.as_str()).collect();
    ((was_bound || was_admitted) && !pools.is_empty()).then(|| {
        format!(
            "this pod is a copy of another, and takes units of its own from pool {}; to reach the original's, use kubectl debug without --copy-to",
            pools.join(" and ")
        )
    })
}

/// Asks that the pool cannot meet as it stands. The pod is admitted, since pools grow.
pub fn shortfalls(namespace: &Name, supplies: &[SuppliedAsk]) -> Vec<String> {
    let mut wanted: BTreeMap<&str, (&PoolSpec, u32)> = BTreeMap::new();
    for supply in supplies {
        let (spec, count) = wanted.entry(&supply.pool).or_insert((&supply.spec, 0));
        *count = if spec.count_per == CountPer::Node {
            supply.count.max(*count)
        } else {
            count.saturating_add(supply.count)
        };
    }
    let warn = |(pool, (spec, count)): (&str, (&PoolSpec, u32))| {
        let listed = spec.devices.as_deref().map(most_on_one_node);
        let most = [spec.capacity, spec.tokens, listed, spec.limits_over(namespace).map(|(_, most)| most).min()]
            .into_iter()
            .flatten()
            .min()?;
        (count > most).then(|| format!("the pod needs {} of pool {pool}, which can give it at most {most}; it will wait until the pool allows more", units(count)))
    };
    let short: BTreeMap<&str, String> = wanted.into_iter().filter_map(|each| Some((each.0, warn(each)?))).collect();
    let has_another_way = |pool: &str| {
        let group = supplies.iter().find(|supply| supply.pool == pool).and_then(|supply| supply.group);
        group.is_some() && supplies.iter().any(|other| other.group == group && !short.contains_key(other.pool.as_str()))
    };
    short.iter().filter(|(pool, _)| !has_another_way(pool)).map(|(_, warning)| warning.clone()).collect()
}

/// The devices of a Cluster-scoped pool name no node, and so all count together.
fn most_on_one_node(devices: &[Device]) -> u32 {
    let mut counts: crate::hash::HashMap<&str, u32> = Default::default();
    devices.iter().for_each(|device| *counts.entry(&device.node_name).or_default() += 1);
    counts.into_values().max().unwrap_or(0)
}
