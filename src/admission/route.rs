//! Which way a pod gets its units, through the extender or before scheduling, and the patch that sends it there.

use serde_json::{Map, Value, json};

use crate::api::keys::{ADMITTED_AT, ASSIGN_GATE, DEFAULT_SCHEDULER, LINE_GATE, MANAGED, RESOURCE_PREFIX, UNITS};
use crate::api::pool::Assign;
use crate::model::pod::Pod;
use crate::model::resources::requests;
use crate::model::shape::{Shape, by_limit};
use crate::model::units::{self, Units};
use crate::model::variables::Supply;
use crate::server::review::Patch;

#[derive(clap::Args, Clone)]
#[group(id = "routing")]
pub struct Routing {
    /// The scheduler profile to which pods that ask for units are sent
    #[arg(long, default_value = "berth", value_name = "NAME")]
    pub scheduler_name: String,
    /// Serve no scheduler: every pod gets its units before scheduling, so only pools that need no node work
    #[arg(long)]
    pub no_extender: bool,
    /// Refuse a pod with DRA claims that would go to a second scheduler, in place of a warning
    #[arg(long)]
    pub refuse_dra_pods: bool,
}

impl Routing {
    /// The pod's way, and a warning if that way is unsafe.
    pub fn choose(&self, pod: &Pod, supplies: &[Supply]) -> Result<(Assign, Option<String>), String> {
        let is_late = |Supply { spec, .. }: &&Supply| {
            spec.needs_a_node() || !(self.no_extender || spec.assign == Some(Assign::BeforeScheduling))
        };
        let late = supplies.iter().filter(is_late).max_by_key(|supply| supply.spec.needs_a_node());
        let (named, ours) = (pod.spec.scheduler_name.as_str(), &self.scheduler_name);
        let Some(Supply { pool, spec, .. }) = late else {
            return match self.no_extender && named == ours && named != DEFAULT_SCHEDULER {
                true => {
                    Err(format!("no scheduler {ours:?} runs, since Berth has --no-extender; remove spec.schedulerName"))
                }
                false => Ok((Assign::BeforeScheduling, None)),
            };
        };
        if self.no_extender {
            return Err(format!(
                "the units of pool {pool} need a node, and this Berth runs with --no-extender; use a Pool with scope \
                 Cluster and countPer Pod, or install Berth with its scheduler"
            ));
        }
        let cure = match spec.needs_a_node() {
            true => format!("assign: BeforeScheduling would cure this, but the units of pool {pool} need a node"),
            false => format!("with assign: BeforeScheduling in pool {pool}, it would keep its own scheduler"),
        };
        if !["", DEFAULT_SCHEDULER, ours].contains(&named) {
            return Err(format!(
                "the scheduler {named:?} would bind the pod without counting its units; remove spec.schedulerName \
                 or set it to {ours:?}; {cure}"
            ));
        }
        let is_at_risk = ours != DEFAULT_SCHEDULER && pod.spec.resource_claims.is_some();
        let risk = is_at_risk.then(|| {
            format!("two schedulers can give one DRA device to two pods, and this pod would go to the second; {cure}")
        });
        match risk {
            Some(risk) if self.refuse_dra_pods => Err(risk),
            risk => Ok((Assign::AtBind, risk)),
        }
    }
}

/// The asks in the pod's annotation, if that is well formed and agrees with its limits.
pub fn annotated(pod: &Pod) -> Result<Units, String> {
    let (annotated, limits) = (units::parse(pod.annotation(UNITS).unwrap_or_default())?, by_limit(&requests(pod)));
    for (pool, count) in &annotated {
        if let Some(limit) = limits.get(pool).filter(|limit| *limit != count) {
            return Err(format!(
                "{UNITS} asks for {count} of pool {pool}, and the pod's limits for {limit}; make them agree, or remove one"
            ));
        }
    }
    Ok(annotated)
}

/// Checks the annotation. On a second pass it has the first one's limits, so those that another webhook has added since add to it.
pub fn settle_asks(pod: &Pod, shape: &mut Shape) -> Result<(), String> {
    if !pod.has_gate(ASSIGN_GATE) || pod.annotation(ADMITTED_AT).is_none() {
        return annotated(pod).map(drop);
    }
    let (earlier, added) = (units::parse(pod.annotation(UNITS).unwrap_or_default())?, by_limit(&requests(pod)));
    for (pool, count) in &mut shape.units {
        *count = earlier.get(pool).unwrap_or(&0).saturating_add(*added.get(pool).unwrap_or(&0));
    }
    Ok(())
}

/// `gated` puts it in the tail of the line.
pub fn to_extender(patch: &mut Patch, pod: &Pod, scheduler_name: &str, gated: bool) {
    if pod.spec.scheduler_name != scheduler_name {
        patch.add(&["spec", "schedulerName"], scheduler_name);
    }
    add_limits(patch, pod);
    set_gates(patch, pod, gated.then_some(LINE_GATE), ASSIGN_GATE);
}

/// The patch has given the pod annotations already.
pub fn to_gate(patch: &mut Patch, pod: &Pod, shape: &Shape) {
    let asks = annotated(pod).unwrap_or_default().into_iter().filter(|(_, count)| *count > 0);
    if !asks.eq(shape.units.iter().cloned()) {
        patch.add(&["metadata", "annotations", UNITS], units::spell(&shape.units));
    }
    remove_limits(patch, pod);
    set_gates(patch, pod, Some(ASSIGN_GATE), LINE_GATE);
}

/// Adds the limit that makes the scheduler consult Berth, and one for each ask that only the annotation has.
pub fn add_limits(patch: &mut Patch, pod: &Pod) {
    let (mut asks, limits) = (annotated(pod).unwrap_or_default(), by_limit(&requests(pod)));
    asks.retain(|pool, count| *count > 0 && !limits.contains_key(pool));
    let asks = asks.into_iter().map(|(pool, count)| (format!("{RESOURCE_PREFIX}{pool}"), count));
    let missing = asks.chain((!pod.is_marked()).then(|| (MANAGED.into(), 0)));
    let missing: Map<String, Value> = missing.map(|(name, count)| (name, count.to_string().into())).collect();
    let Some(first) = pod.spec.containers.first().filter(|_| !missing.is_empty()) else { return };
    match first.resources.as_ref().map(|resources| &resources.limits) {
        None => patch.add(&["spec", "containers", "0", "resources"], json!({"limits": missing})),
        Some(None) => patch.add(&["spec", "containers", "0", "resources", "limits"], missing),
        Some(Some(_)) => missing
            .iter()
            .for_each(|(name, count)| patch.add(&["spec", "containers", "0", "resources", "limits", name], count)),
    }
}

/// No node offers them, so no scheduler or autoscaler may see them.
pub fn remove_limits(patch: &mut Patch, pod: &Pod) {
    for (list, containers) in [("initContainers", &pod.spec.init_containers), ("containers", &pod.spec.containers)] {
        for (index, resources) in
            containers.iter().enumerate().filter_map(|(at, each)| Some((at, each.resources.as_ref()?)))
        {
            for (part, amounts) in [("limits", &resources.limits), ("requests", &resources.requests)] {
                for (name, _) in amounts.iter().flatten().filter(|(name, _)| name.starts_with(RESOURCE_PREFIX)) {
                    patch.remove(&["spec", list, &index.to_string(), "resources", part, name]);
                }
            }
        }
    }
}

/// A copy of a waiting pod may have the gate of the other way.
fn set_gates(patch: &mut Patch, pod: &Pod, wanted: Option<&str>, unwanted: &str) {
    let missing = wanted.filter(|gate| !pod.has_gate(gate));
    if missing.is_some() || pod.has_gate(unwanted) {
        let kept = pod.spec.scheduling_gates.iter().map(|gate| gate.name.as_str()).filter(|name| *name != unwanted);
        patch.add(&["spec", "schedulingGates"], Vec::from_iter(kept.chain(missing).map(|name| json!({"name": name}))));
    }
}
