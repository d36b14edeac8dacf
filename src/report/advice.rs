//! What would get a pod its units.

use foldhash::HashMap;
use jiff::Timestamp;
use serde::Serialize;

use super::explain::{Explanation, Stage};
use super::holders::{Standing, User};
use super::obstacles::{Obstacle, Reason};
use super::status::{PoolReport, Waiting};
use super::words::{counted, due, qualified, some_of};
use crate::api::hold::HolderKind;
use crate::api::pool::{CountPer, Preemption, Scope};
use crate::api::{MAX_UNITS, taint};
use crate::pools::decide::plan::TURN;
use crate::pools::state::pods::Asker;

/// Of each kind of holder that could be removed, this many are named.
const NAMED: usize = 2;

#[derive(Debug, PartialEq, Serialize)]
pub struct Advice {
    pub text: String,
    /// Holds only names that the API server has checked, so it is safe to paste.
    pub command: Option<String>,
}

fn say(text: impl Into<String>) -> Advice {
    Advice { text: text.into(), command: None }
}

fn run(text: impl Into<String>, command: String) -> Advice {
    Advice { text: text.into(), command: Some(command) }
}

pub fn advise(about: &Explanation, pod: &Asker, scheduler: &str, now: Timestamp) -> Vec<Advice> {
    let mut all = super::uncounted::advise(about);
    if about.state == Stage::ItsTurn {
        all.push(say(format!(
            "Nothing, as a rule. If it is still here in {} s, check that Berth and the scheduler {scheduler} are running.",
            TURN.as_secs()
        )));
    }
    let own = about.pools.iter().flat_map(|pool| &pool.holders).flat_map(|holder| &holder.pods);
    let own = own.filter(|user| user.namespace == about.pod.namespace && user.name == about.pod.name);
    all.extend(own.filter(|user| user.state.is_stuck()).take(1).map(force_out));
    for obstacle in &about.obstacles {
        let advice = match (obstacle.reason, about.pool(&obstacle.pool)) {
            (Reason::PoolFull, Some(pool)) => for_shortage(about, pod, pool, now),
            _ => vec![for_obstacle(obstacle, about, scheduler)],
        };
        for advice in advice {
            if !all.contains(&advice) {
                all.push(advice);
            }
        }
    }
    all
}

fn for_obstacle(Obstacle { reason, pool, claim, .. }: &Obstacle, about: &Explanation, scheduler: &str) -> Advice {
    let (namespace, name) = (&about.pod.namespace, &about.pod.name);
    say(match reason {
        Reason::PoolFull | Reason::PoolTooSmall => format!("Ask for fewer units, or add units to pool {pool}."),
        Reason::PoolMissing => format!("Create the Pool {pool}, or correct the name."),
        Reason::PoolNotOnNode => {
            format!("Let it run on a node that pool {pool} selects, or widen the pool's nodeSelector.")
        }
        Reason::TooManyUnits => format!("Ask for at most {MAX_UNITS} units."),
        Reason::AnnotationsTooLong => {
            format!("Ask for fewer units, or shorten the pod's annotations or the attributes in pool {pool}.")
        }
        Reason::Tainted if claim.is_empty() => {
            format!("Remove the taint from pool {pool}, or give the pod a toleration that names its key.")
        }
        Reason::Tainted => format!("Remove the taint from pool {pool}, or use a Claim that tolerates it."),
        Reason::NamespaceBarred => {
            format!("Label namespace {namespace} to match the namespaceSelector of pool {pool}.")
        }
        Reason::NamespaceLimit => {
            let limit = about.pool(pool).and_then(|pool| pool.max_per_namespace).unwrap_or_default();
            let asks = about.asks.iter().filter(|ask| ask.pool == *pool);
            if asks.map(|ask| u64::from(ask.count)).sum::<u64>() > limit.into() {
                format!("Ask for fewer units, or raise maxPerNamespace of pool {pool}: waiting will not do.")
            } else {
                format!("Wait for a holder in namespace {namespace} to end, or raise maxPerNamespace of pool {pool}.")
            }
        }
        Reason::ClaimMissing => format!("Create the Claim {claim} in namespace {namespace}."),
        Reason::ClaimDeleted => format!("Create the Claim {claim} again once it is gone."),
        Reason::ClaimPending => format!("Wait for claim {claim} to get its units."),
        Reason::ClaimInUse => format!("Wait for claim {claim} to be free, or give the pod a Claim of its own."),
        Reason::ClaimElsewhere => {
            format!("Make room for it on the node of claim {claim}. If that node is gone, make the Claim again.")
        }
        Reason::BeingPreempted => format!("Wait until the pod that is preempting in pool {pool} has been bound."),
        Reason::NoNode => "Add a node that suits it, or loosen its requests and constraints.".into(),
        Reason::Gated => {
            let command = format!("kubectl get pod -n {namespace} {name} -o jsonpath='{{.spec.schedulingGates}}'");
            return run("Whatever set the gate has to lift it. This names the gate:", command);
        }
        Reason::NotTried => format!("If this lasts, check that the scheduler {scheduler} is running."),
        Reason::NotAdmitted => "Check that Berth's webhook covers this namespace, then create the pod again.".into(),
        Reason::SchedulerError => {
            "If this lasts, check that Berth is ready and that the scheduler can reach it.".into()
        }
    })
}

/// Units that are wasted come first, then those on their way back, then what costs something.
fn for_shortage(about: &Explanation, pod: &Asker, pool: &PoolReport, now: Timestamp) -> Vec<Advice> {
    let users = || pool.holders.iter().flat_map(|holder| &holder.pods);
    let mut all: Vec<Advice> = users().filter(|user| user.state.is_stuck()).take(NAMED).map(force_out).collect();
    for claim in pool.holders.iter().filter(|holder| holder.state == Standing::Idle).take(NAMED) {
        let (namespace, name, units) = (&claim.namespace, &claim.name, counted(claim.devices.len(), "unit"));
        let text =
            format!("No pod uses claim {}. If it is not needed, this frees {units}:", qualified(namespace, name));
        all.push(run(text, format!("kubectl delete claims.berth.dev -n {namespace} {name}")));
    }
    if pool.units.tainted > 0 {
        let mut keys: Vec<&str> = pool
            .taints
            .iter()
            .filter(|each| [taint::NO_SCHEDULE, taint::NO_EXECUTE].contains(&each.effect.as_str()))
            .map(|each| each.key.as_str())
            .collect();
        keys.dedup();
        let keys = some_of(keys.into_iter().map(String::from));
        all.push(say(format!("Lifting the taint {keys} would bring back {}.", counted(pool.units.tainted, "unit"))));
    }

    let leaving = |state| matches!(state, Standing::Terminating | Standing::Releasing);
    let pods = || pool.holders.iter().filter(|holder| holder.kind == HolderKind::Pod);
    let returning: usize = pods().filter(|holder| leaving(holder.state)).map(|holder| holder.devices.len()).sum();
    if pod.preempting_on.is_some() {
        return all.into_iter().chain([say("Wait: holders of lower priority are being evicted for it.")]).collect();
    } else if returning > 0 {
        all.push(say(format!("Wait: {} will come back from pods that are ending.", counted(returning, "unit"))));
    } else if let Some(next) = pool.resting.first() {
        all.push(say(format!("Wait: the next resting unit is free {}.", due(next.free_at.max(now), now))));
    }

    // Those whom something else holds up would not take the new units.
    let contends = |waiting: &&Waiting| waiting.obstacles.iter().all(|obstacle| obstacle.reason == Reason::PoolFull);
    let ahead: Vec<&Waiting> = about.ahead(pool).into_iter().filter(contends).collect();
    let can_overtake = about.state == Stage::InLine && !ahead.iter().any(|waiting| waiting.preempting);
    if let Some(highest) = ahead.iter().map(|waiting| waiting.priority).max().filter(|_| can_overtake) {
        all.push(say(format!("A pod with a priority above {highest} would go ahead of the line.")));
    }
    if let Some(lowest) = pods().flat_map(|holder| &holder.pods).map(|user| user.priority).min()
        && pool.preemption == Preemption::LowerPriority
        && lowest >= pod.priority
    {
        all.push(say(format!("A pod with a priority above {lowest} could preempt a holder.")));
    }
    all.push(say(growth(about, pool, &ahead)));
    all
}

/// How much larger the pool would have to be.
fn growth(about: &Explanation, pool: &PoolReport, ahead: &[&Waiting]) -> String {
    let name = &pool.name;
    match (pool.scope, pool.count_per) {
        (Scope::Cluster, CountPer::Pod) => {}
        (Scope::Cluster, CountPer::Node) => return format!("Add units to pool {name}."),
        (Scope::Node, _) => return format!("Add a node that pool {name} selects, or units to each node."),
    }
    let mut used: HashMap<&str, i64> = HashMap::default();
    for holder in &pool.holders {
        *used.entry(&holder.namespace).or_default() += holder.devices.len() as i64;
    }
    let mut missing = pool.units.used + pool.units.tainted - pool.units.capacity.unwrap_or_default();
    for waiting in ahead.iter().copied().chain(about.entry(pool)) {
        let (used, wants) = (used.entry(&waiting.namespace).or_default(), i64::from(waiting.wants));
        if pool.max_per_namespace.is_none_or(|limit| *used + wants <= limit.into()) {
            (*used, missing) = (*used + wants, missing + wants);
        } else if waiting.is_pod(&about.pod) {
            let namespace = &waiting.namespace;
            return format!(
                "Add units to pool {name} and raise its maxPerNamespace: those ahead take namespace {namespace} to the limit."
            );
        }
    }
    let whom = if ahead.is_empty() { "it" } else { "it and those ahead" };
    format!("{} in pool {name} would be enough for {whom}.", counted(missing.max(1), "more unit"))
}

fn force_out(User { namespace, name, node, .. }: &User) -> Advice {
    let text = format!(
        "{namespace}/{name} keeps its units until node {node} answers. Once you know that the machine is off, free them:"
    );
    run(text, format!("kubectl delete pod -n {namespace} {name} --force"))
}
