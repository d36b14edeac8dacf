//! `/mutate/pods`: refuses an ask that could never be counted or met, and prepares the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;

use super::lookup::{Lookup, Supply};
use super::patch::{self, Editable};
use super::review::{self, Admitted, Creation, Denial};
use super::variables;
use crate::api::MAX_UNITS;
use crate::api::keys::{CLAIMS, MANAGED, RESOURCE_PREFIX, is_object_name};
use crate::api::pool::{CountPer, Device, PoolSpec};
use crate::cluster::pod::Pod;
use crate::cluster::rest::PODS;
use crate::manifests::scheduler::DEFAULT_SCHEDULER;
use crate::pools::Allocator;
use crate::pools::decide::reason::units;
use crate::pools::state::shape::Shape;

/// Pools and Claims together, for one pod.
const MAX_ASKS: usize = 64;

pub fn routes(allocator: &Arc<Allocator>, scheduler_name: String) -> Router {
    let webhook = Arc::new((Lookup::new(allocator), scheduler_name));
    review::route(&allocator.context, "/mutate/pods", PODS, move |creation| {
        let webhook = webhook.clone();
        async move { admit(&webhook.0, &webhook.1, creation).await }
    })
}

async fn admit(lookup: &Lookup, scheduler_name: &str, creation: Creation) -> Result<Admitted, Denial> {
    let mut pod: Pod = creation.object()?;
    if !creation.namespace.is_empty() {
        pod.metadata.namespace = creation.namespace.as_str().into();
    }
    let shape = Shape::of(&pod);
    check_amounts(&pod).map_err(Denial::forbidden)?;
    if shape.asks_nothing() {
        return Ok(Admitted::default());
    }
    check_route(&pod, scheduler_name).and_then(|()| check_size(&shape)).map_err(Denial::forbidden)?;

    let supplies = lookup.supplies(&shape).await?;
    let (variables, mut warnings) = variables::collect(&supplies);
    warnings.extend(shortfalls(&supplies));
    let editable: Editable = creation.object()?;
    let patch = patch::prepare(&pod, &editable, scheduler_name, &variables, jiff::Timestamp::now());
    Ok(Admitted { patch, warnings })
}

fn check_amounts(pod: &Pod) -> Result<(), String> {
    let resources = pod
        .spec
        .containers
        .iter()
        .chain(&pod.spec.init_containers)
        .filter_map(|container| container.resources.as_ref());
    for (name, amount) in resources.flat_map(|each| each.limits.iter().chain(&each.requests)).flatten() {
        if name == MANAGED && amount.units() != 0 {
            return Err(format!("{MANAGED} is reserved for Berth; ask for {RESOURCE_PREFIX}<pool> instead"));
        }
        if name.starts_with(RESOURCE_PREFIX) && (!amount.is_whole() || amount.units() < 0) {
            return Err(format!("{name:?} must be a whole number of units, such as 1"));
        }
    }
    Ok(())
}

fn check_route(pod: &Pod, scheduler_name: &str) -> Result<(), String> {
    if !pod.spec.node_name.is_empty() {
        return Err("spec.nodeName bypasses the scheduler, so the pod's units would not be counted; \
                    remove it and use the nodeSelector kubernetes.io/hostname"
            .into());
    }
    match pod.spec.scheduler_name.as_str() {
        named if named.is_empty() || named == DEFAULT_SCHEDULER || named == scheduler_name => Ok(()),
        other => Err(format!(
            "the scheduler {other:?} would bind the pod without counting its units; remove spec.schedulerName or set it to {scheduler_name:?}"
        )),
    }
}

fn check_size(shape: &Shape) -> Result<(), String> {
    if shape.units.len() + shape.claims.len() > MAX_ASKS {
        return Err(format!("a pod may use at most {MAX_ASKS} pools and claims together"));
    }
    if shape.units.iter().map(|(_, count)| u64::from(*count)).sum::<u64>() > MAX_UNITS.into() {
        return Err(format!("a pod may ask for at most {MAX_UNITS} units; let one unit of the pool stand for more"));
    }
    match shape.claims.iter().find(|name| !is_object_name(name)) {
        Some(name) => Err(format!(
            "{name:?} is not a Claim's name; {CLAIMS} lists Claims in the pod's own namespace, separated by commas"
        )),
        None => Ok(()),
    }
}

/// Asks that the pool cannot meet as it stands. The pod is admitted, since pools grow.
fn shortfalls(supplies: &[Supply]) -> Vec<String> {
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
        let most = [spec.capacity, listed, spec.max_per_namespace].into_iter().flatten().min()?;
        (count > most).then(|| format!("the pod needs {} of pool {pool}, which can give it at most {most}; it will wait until the pool allows more", units(count)))
    };
    wanted.into_iter().filter_map(warn).collect()
}

/// The devices of a Cluster-scoped pool name no node, and so all count together.
fn most_on_one_node(devices: &[Device]) -> u32 {
    let mut counts: foldhash::HashMap<&str, u32> = Default::default();
    devices.iter().for_each(|device| *counts.entry(&device.node_name).or_default() += 1);
    counts.into_values().max().unwrap_or(0)
}
