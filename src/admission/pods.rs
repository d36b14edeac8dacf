//! `/mutate/pods`: refuses an ask that could never be counted or met, and prepares the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;

use super::asks::{Asks, PodLayout};
use super::env_from::Overrides;
use super::limit_ranges::LimitRanges;
use super::lookup::Lookup;
use super::patch::{self, Editable};
use super::route::Routing;
use super::safeguards::Safeguards;
use super::{CLAIMS_ROUTE, TAINTS_ROUTE, choices, secrets, series, taints};
use super::{ROUTE, WARN_ROUTE, advice, reapply};
use crate::allocator::Allocator;
use crate::api::keys::RESTORE_LABEL;
use crate::api::keys::{CLAIMS, MANAGED, RESOURCE_PREFIX, is_object_name, parameter_annotation};
use crate::api::path::PODS;
use crate::api::pool::Assign;
use crate::api::{MAX_TOKENS, MAX_UNITS};
use crate::facts::annotations::ANNOTATIONS_LIMIT;
use crate::model::constraints::MAX_TOLERATIONS;
use crate::model::pod::Pod;
use crate::model::resources::requests;
use crate::model::shape::Shape;
use crate::model::units::Units;
use crate::model::variables::SuppliedAsk;
use crate::model::variables::{self, Unfit};
use crate::runtime::Store;
use crate::server::review::Patch;
use crate::server::review::{Admitted, Creation, Denial, Operation, Webhooks};

/// Init containers included. Each is compared with every variable.
const MAX_CONTAINERS: usize = 1_024;
/// Earlier kubelets overlook a resource that the node lacks only in ordinary containers.
const FIRST_KUBELET_FOR_INIT_ASKS: u32 = 31;
/// For all requests about pods that are in progress.
const MAX_MEMORY: usize = 64 << 20;

struct Admission {
    allocator: Arc<Allocator>,
    routing: Routing,
    safeguards: Safeguards,
    limit_ranges: LimitRanges,
}

pub fn routes(allocator: &Arc<Allocator>, routing: Routing) -> Router {
    let webhooks = Webhooks::new(&allocator.context, MAX_MEMORY);
    let (safeguards, limit_ranges) = (Safeguards::default(), LimitRanges::follow(&allocator.context));
    let shared = Arc::new(Admission { allocator: allocator.clone(), routing, safeguards, limit_ranges });
    let store = allocator.store.clone();
    let mutate = webhooks.route(ROUTE, Some(PODS), move |operation| {
        let shared = shared.clone();
        async move {
            match operation {
                Operation::Create(creation) => admit(&shared, creation).await,
                Operation::Update(update) => Ok(reapply::review(&update)),
            }
        }
    });
    let (allocator, for_claims) = (allocator.clone(), store.clone());
    let check_claim = move |operation: Operation| std::future::ready(choices::of_claim(&for_claims, &operation));
    let check_taints = move |operation| taints::review(allocator.clone(), operation);
    let warn = move |operation: Operation| std::future::ready(Ok(advice::review(&store, &operation)));
    mutate
        .merge(webhooks.route(WARN_ROUTE, None, warn))
        .merge(webhooks.route(CLAIMS_ROUTE, Some(crate::api::CLAIMS), check_claim))
        .merge(webhooks.route(TAINTS_ROUTE, None, check_taints))
}

async fn admit(
    Admission { allocator, routing, safeguards, limit_ranges }: &Admission,
    creation: Creation,
) -> Result<Admitted, Denial> {
    let mut pod: Pod = creation.object()?;
    if !creation.namespace.is_empty() {
        pod.metadata.namespace = creation.namespace.as_str().into();
    }
    Shape::checked(&pod).map_err(Denial::forbidden)?;
    let claims = series::resolve(&allocator.store, &pod).map_err(Denial::forbidden)?;
    pod.metadata.annotations.iter_mut().for_each(|all| all.extend(claims.clone().map(|names| (CLAIMS.into(), names))));
    let asks = check_amounts(&pod).and_then(|()| Asks::of(&pod)).map_err(Denial::forbidden)?;
    let shape = Shape::asking(&pod, &requests(&pod), &asks.all);
    if shape.asks_nothing() {
        return Ok(Admitted::default());
    }
    check_unbound(&pod).and_then(|()| check_size(&pod, &shape)).map_err(Denial::forbidden)?;
    let editable: Editable = creation.object()?;

    let mut lookup = Lookup::new(allocator, &shape.namespace, &creation.memory);
    let (supplies, assign, missing) = match lookup.supplies(&shape).await {
        Ok(mut supplies) => {
            let assign = routing.choose(&pod, &supplies).map_err(Denial::forbidden)?;
            supplies.iter_mut().for_each(|supply| supply.is_nodeless = assign == Assign::BeforeScheduling);
            (supplies, assign, None)
        }
        // Velero restores pods before Pools and Claims, and tries each once. The pod has its variables already.
        Err(denial) if pod.metadata.labels.contains_key(RESTORE_LABEL) && pod.is_prepared() => (
            Vec::new(),
            routing.choose_again(&pod),
            Some(format!("the restored pod will wait, since {}", denial.message)),
        ),
        Err(denial) => return Err(denial),
    };
    shape.ways().try_for_each(|way| check_counts(way, &supplies)).map_err(Denial::forbidden)?;
    let doubts = choices::of_pod(&allocator.store, &pod, &shape).map_err(Denial::forbidden)?;
    let (mut variables, clashes) =
        variables::collect(&supplies, &|bytes| creation.memory.take(bytes)).map_err(|unfit| match unfit {
            Unfit::Value(cause) => Denial::forbidden(cause),
            Unfit::TooLarge => patch::too_large(),
            Unfit::Memory(error) => Denial::unread(error),
        })?;
    check_parameters(&shape, &supplies).map_err(Denial::forbidden)?;
    secrets::prepare(&allocator.context.client, &shape.namespace, &supplies, &mut variables).await?;
    let overrides = Overrides::find(&lookup, editable.env_from().collect(), &variables).await;
    let (mut patch, mut warnings) = (Patch::default(), advice::shortfalls(&shape.namespace, &supplies));
    patch::annotate(&mut patch, &pod, &editable, crate::clock::now())?;
    claims.into_iter().for_each(|names| patch.add(&["metadata", "annotations", CLAIMS], names));
    super::workloads::note_owner(&mut patch, allocator, &pod).await?;
    // A restored pod whose pools are yet to come keeps its volumes.
    if missing.is_none() {
        secrets::mount(&mut patch, &creation, &pod, &supplies)?;
    }
    super::pinning::pin(&mut patch, &pod, &supplies);
    warnings.extend(super::gangs::admit(&mut patch, &creation, &pod)?);
    let layout = match assign {
        Assign::AtBind => layout_for_kubelets(&allocator.store, &pod, &shape),
        Assign::BeforeScheduling => PodLayout::Annotation,
    };
    check_hidden(&allocator.store, limit_ranges, &pod, &asks, layout).map_err(Denial::forbidden)?;
    if shape.gang.is_some() || assign == Assign::BeforeScheduling {
        safeguards.check(&allocator.context.client).await?;
    }
    match assign {
        Assign::AtBind => {
            let gated = shape.gang.is_some() || allocator.should_gate(&shape, pod.spec.priority.unwrap_or_default());
            routing.to_extender(&mut patch, &pod, gated);
        }
        Assign::BeforeScheduling => routing.to_gate(&mut patch, &pod),
    }
    asks.lay_out(&mut patch, &pod, layout);
    patch::add_variables(&mut patch, &editable, &variables, &overrides)?;
    warnings.extend(missing.into_iter().chain(doubts).chain(advice::copy(&pod, &editable, &shape)));
    warnings.extend(overrides.warnings.into_iter().chain(clashes));
    Ok(Admitted { patch, warnings })
}

fn layout_for_kubelets(store: &Store, pod: &Pod, shape: &Shape) -> PodLayout {
    let is_old = |minor| minor < FIRST_KUBELET_FOR_INIT_ASKS;
    let may_meet_one = !pod.spec.init_containers.is_empty()
        && store.facts(|facts| {
            facts.known_nodes().any(|(node, _)| node.kubelet_minor.is_some_and(is_old) && shape.constraints.allow(node))
        });
    if may_meet_one { PodLayout::OrdinaryContainers } else { PodLayout::Limits }
}

/// Does the API server's checks for the asks that it will not see. The line keeps a namespace within its unscoped quotas.
fn check_hidden(store: &Store, ranges: &LimitRanges, pod: &Pod, asks: &Asks, layout: PodLayout) -> Result<(), String> {
    let hidden = Units::from_iter(asks.all.all().filter(|(pool, _)| asks.is_hidden(pool, layout)));
    ranges.check(&pod.metadata.namespace, (&asks.in_full(pod), &hidden), |pool| asks.is_hidden(pool, layout))?;
    store.facts(|facts| {
        let Some((quota, pool)) = facts.quotas.scoped_for(pod, &hidden) else { return Ok(()) };
        let (whom, other_cure) = match asks.hidden.contains(pool) {
            true => ("an alternative, or for units that go back after one step", ""),
            false => ("a pod that gets its units before scheduling", ", or give the pool assign: AtBind"),
        };
        Err(format!(
            "the ResourceQuota {quota} limits pool {pool} within a scope, which cannot be counted for {whom}; move that \
             limit to a quota with no scope{other_cure}"
        ))
    })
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

fn check_unbound(pod: &Pod) -> Result<(), String> {
    if !pod.spec.node_name.is_empty() {
        return Err("spec.nodeName bypasses the scheduler, so the pod's units would not be counted; \
                    remove it and use the nodeSelector kubernetes.io/hostname"
            .into());
    }
    Ok(())
}

fn check_size(pod: &Pod, shape: &Shape) -> Result<(), String> {
    if pod.spec.containers.len() + pod.spec.init_containers.len() > MAX_CONTAINERS {
        return Err(format!("a pod that asks for units may have at most {MAX_CONTAINERS} containers"));
    }
    if pod.spec.tolerations.len() > MAX_TOLERATIONS {
        return Err(format!("a pod that asks for units may have at most {MAX_TOLERATIONS} tolerations"));
    }
    match shape.claims.iter().find(|name| !is_object_name(name)) {
        Some(name) => Err(format!(
            "{name:?} is not a Claim's name; {CLAIMS} lists Claims in the pod's own namespace, separated by commas"
        )),
        None => Ok(()),
    }
}

/// The pools' parameters reach the pod as annotations.
fn check_parameters(shape: &Shape, supplies: &[SuppliedAsk]) -> Result<(), String> {
    let by_pool = BTreeMap::from_iter(supplies.iter().map(|supply| (&supply.pool, &supply.pool_parameters)));
    let sizes = by_pool.iter().flat_map(|(pool, parameters)| {
        parameters.iter().map(|(key, value)| parameter_annotation(pool, key).len() + value.len())
    });
    let alternatives = supplies.iter().filter(|supply| supply.group.is_some());
    let variables = alternatives.flat_map(|supply| variables::of_an_alternative(supply.clone(), ""));
    match sizes.chain(variables.map(|(key, value)| key.len() + value.len())).sum::<usize>() {
        bytes if bytes > 0 && shape.annotation_bytes + bytes > ANNOTATIONS_LIMIT => Err(format!(
            "the parameters of its pools would take the pod's annotations past the limit of {} KiB; use fewer and \
             shorter ones, and mount a large ConfigMap as a volume instead",
            ANNOTATIONS_LIMIT >> 10
        )),
        _ => Ok(()),
    }
}

fn check_counts(way: &Shape, supplies: &[SuppliedAsk]) -> Result<(), String> {
    let supplies = supplies.iter().filter(|supply| supply.group.is_none() || way.units_of(&supply.pool) > 0);
    let (tokens, units): (Vec<&SuppliedAsk>, Vec<_>) = supplies.partition(|supply| supply.spec.tokens.is_some());
    let by_limit: u64 =
        units.iter().filter(|supply| supply.claim.is_none()).map(|supply| u64::from(supply.count)).sum();
    if by_limit > MAX_UNITS.into() || units.iter().any(|supply| supply.count > MAX_UNITS) {
        return Err(format!(
            "a pod may ask for at most {MAX_UNITS} units; for more, give the Pool tokens in place of its capacity"
        ));
    }
    match tokens.iter().find(|supply| supply.count > MAX_TOKENS) {
        Some(SuppliedAsk { pool, .. }) => Err(format!("a pod may ask for at most {MAX_TOKENS} tokens of pool {pool}")),
        None => Ok(()),
    }
}
