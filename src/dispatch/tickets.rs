//! Chooses the very units for a bind, and reserves them in memory until their Holds exist.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::gangs::WAITS_FOR_ITS_GANG;
use super::{State, Urgency};
use crate::Name;
use crate::api::Claim;
use crate::api::hold::{HoldSpec, HolderKind, StartCause};
use crate::api::keys::{CHOSEN, GANG_RUN, SEATS_BEFORE_PREFIX, fresh_value, is_object_name};
use crate::api::meta::ObjectRef;
use crate::api::pool::PoolSpec;
use crate::api::reading::short_host;
use crate::api::selector::{LabelRequirement, Selector};
use crate::facts::asker::Asker;
use crate::facts::holds::HoldEntry;
use crate::facts::pool::PoolEntry;
use crate::model::node::Node;
use crate::model::pod::NodeTerm;
use crate::model::shape::Shape;
use crate::plan::assess::reason::Why;
use crate::plan::assess::{Ask, Assessment, Take, UnitSource};
use crate::plan::{Outlook, Who};

/// Everything that one bind must write before its Binding.
#[derive(Debug, Default)]
pub struct Reservation {
    pub holds: Vec<HoldWrite>,
    pub audits: Vec<Audit>,
    pub claims: Vec<ClaimWrite>,
    /// By pool, in the pool's order.
    pub devices: BTreeMap<Name, Vec<Name>>,
    pub annotations: BTreeMap<String, String>,
    /// For a pod that has no node yet: those from which it may use these units. Empty if any will do.
    pub nodes: NodeTerm,
    pub cause: StartCause,
}

#[derive(Debug)]
pub enum HoldWrite {
    Create(HoldSpec),
    /// Adopts or joins a Hold, if it is still as seen. `pods` is the new list of a shared one.
    Renew {
        name: Name,
        seen: HoldEntry,
        pods: Option<Vec<ObjectRef>>,
    },
}

/// A Claim as seen, and what its status must become.
#[derive(Debug)]
pub struct ClaimWrite {
    pub seen: Arc<Claim>,
    pub devices: Vec<Name>,
    pub node_name: Name,
    pub node_selector: Selector,
    pub most_sharers: usize,
}

/// A limit that unique names do not enforce, to be checked once the watch has delivered the writes.
#[derive(Debug)]
pub struct Audit {
    pub pool: Name,
    pub spec: Arc<PoolSpec>,
    pub node: Name,
    pub namespace: Name,
    /// Units were taken, not just joined.
    pub took: bool,
    /// The most shared units that the node should have.
    pub host_units: Option<u32>,
}

impl State {
    /// Reserves a pod's units, on `node` if it is being bound, or says why it cannot have them.
    pub fn reserve_for_pod(
        &mut self,
        pod: &ObjectRef,
        shape: &Shape,
        node: Option<&str>,
        now: Instant,
    ) -> Result<Reservation, String> {
        node.into_iter().for_each(|node| self.dispatch.move_host_units(&pod.uid, node, &self.facts));
        self.plan_if(Urgency::BeforeNextAnswer, now);
        let node = node.map(|node| self.node(node).ok_or_else(|| format!("node {node} is not known"))).transpose()?;
        let ways = self.dispatch.ways_open_to(&pod.uid, shape);
        let mut first = Err(WAITS_FOR_ITS_GANG.to_owned());
        for way in &ways {
            first = first.or_else(|_| self.choose(pod, way, Who::Pod, node));
        }
        let reservation = first?;
        Ok(self.book(&pod.uid, reservation, now))
    }

    /// Reserves an Immediate Claim's units, on the node that its pool's placement likes best.
    pub fn reserve_for_claim(&mut self, claim: &ObjectRef, now: Instant) -> Result<Reservation, String> {
        self.plan_if(Urgency::BeforeNextAnswer, now);
        if self.claims.find(claim).is_some_and(|claim| claim.loan().is_some()) && !self.dispatch.is_called(&claim.uid) {
            return Err("it waits for the rest of its loan".into());
        }
        let shape = Shape::of_claim(&claim.namespace, &claim.name);
        let node = self.node_for_claim(&shape, &claim.uid)?;
        let reservation = self.choose(claim, &shape, Who::Claim, node)?;
        Ok(self.book(&claim.uid, reservation, now))
    }

    /// Where a Claim could have its units now (`None` if they are tied to no node), or why it cannot.
    pub fn node_for_claim(&self, shape: &Shape, uid: &str) -> Result<Option<&Node>, String> {
        let outlook = self.outlook();
        let assessment = outlook.assess(shape, Who::Claim, uid);
        let Some(ask) = assessment.asks.first() else { return Ok(None) };
        takes(&assessment, assessment.outcomes(None))?;
        let Some(pool) = ask.pool.filter(|pool| pool.ties_claims_to_a_node()) else { return Ok(None) };
        let mut why = Why::NotOffered;
        let mut suitable = |node: &&Node| match assessment.verdict(node) {
            Ok(_) => true,
            Err(refusal) => {
                why = why.max(refusal.why);
                false
            }
        };
        // Any pod can follow it to an untainted node, and none to a cordoned one.
        let best = self.known_nodes().map(|(node, _)| node).filter(&mut suitable).max_by_key(|node| {
            (
                !node.taints.iter().any(|taint| taint.keeps_off()),
                pool.placement_score(&node.name),
                std::cmp::Reverse(&node.name),
            )
        });
        best.map(Some).ok_or_else(|| ask.explain_for(why, " on any node"))
    }

    /// The usual name may be that of an earlier Hold, which rests or is being removed.
    fn unused_token_name(&self, template: &HoldSpec) -> Name {
        let usual = HoldSpec { device: template.token_name(), ..template.clone() };
        match self.holds.get(&usual.name()) {
            None => usual.device,
            Some(_) => HoldSpec { revision: fresh_value().into(), ..usual }.token_name(),
        }
    }

    fn book(&mut self, uid: &Name, reservation: Reservation, now: Instant) -> Reservation {
        self.dispatch.begin_bind(uid, reservation.devices.keys().cloned().collect(), reservation.holds.len() as u32);
        let mut facts = self.edit();
        for write in &reservation.holds {
            if let HoldWrite::Create(hold) = write {
                facts.reserve_hold(hold.clone(), now);
            }
        }
        reservation
    }

    fn choose(&self, asker: &ObjectRef, shape: &Shape, who: Who, node: Option<&Node>) -> Result<Reservation, String> {
        // Its labels may put it in a Team that has reached its limit.
        if self.teams.has_selectors() && !self.namespaces.contains_key(&shape.namespace) {
            return Err(format!("namespace {} is not known yet", shape.namespace));
        }
        let is_late = self.dispatch.is_late_and_first(&asker.uid);
        let outlook = if is_late { Outlook::unplanned(self, crate::clock::now()) } else { self.outlook() };
        let assessment = outlook.assess(shape, who, &asker.uid);
        let node_name = node.map(|node| node.name.clone()).unwrap_or_default();
        let mut reservation = Reservation { cause: self.start_cause(&asker.uid, shape), ..Reservation::default() };
        for (ask, take) in assessment.asks.iter().zip(takes(&assessment, assessment.choices(node))?) {
            let Some(pool) = ask.pool else { continue };
            let template = template(ask, pool, asker, &node_name);
            let (mut devices, mut missing) = (Vec::new(), i64::from(ask.count));
            let mut keep = |name: &Name, hold: &HoldEntry, pods| {
                devices.push(hold.spec.device.clone());
                missing -= hold.spec.units();
                if ask.source != UnitSource::HeldClaim {
                    reservation.holds.push(HoldWrite::Renew { name: name.clone(), seen: hold.clone(), pods });
                }
            };
            for (name, hold) in assessment.shared(ask, &node_name) {
                let others = hold.spec.pods.iter().filter(|pod| pod.uid != asker.uid);
                keep(name, hold, Some(others.chain([asker]).cloned().collect()));
            }
            let adoptable = |hold: &HoldEntry| {
                hold.spec.node_name == template.node_name
                    && pool.usage.offers(&hold.spec)
                    && hold.spec.count == template.count
                    && !ask.shuns(&node_name, &hold.spec.device)
                    && ask.selects(&node_name, &hold.spec.device)
            };
            let held = ask.held.iter().filter(|(_, hold)| ask.source == UnitSource::HeldClaim || adoptable(hold));
            let is_one = template.count.is_some() && ask.source != UnitSource::HeldClaim;
            held.take(if is_one { 1 } else { ask.count as usize }).for_each(|(name, hold)| keep(name, hold, None));

            let chosen = reservation.devices.entry(ask.pool_name.clone()).or_default();
            // An earlier try's Holds counted as its own, but cannot all be used from here.
            if missing > take.new {
                return Err(ask.explain(Why::Full));
            }
            let (inventory, domain) = (&pool.usage.inventory, pool.usage.domain(&node_name));
            let fresh = match template.count {
                Some(_) => Some(Vec::from_iter((missing > 0).then(|| self.unused_token_name(&template)))),
                None => {
                    let named =
                        Vec::from_iter(take.units.iter().filter_map(|number| inventory.device(domain, *number)));
                    Some(named).filter(|all| all.len() as i64 == missing.max(0))
                }
            };
            let fresh = fresh.ok_or_else(|| ask.explain(Why::Full))?;
            reservation.holds.extend(
                fresh.iter().map(|device| HoldWrite::Create(HoldSpec { device: device.clone(), ..template.clone() })),
            );
            devices.extend(fresh);
            sort_devices(pool, &node_name, &mut devices);
            chosen.extend(devices.iter().cloned());
            sort_devices(pool, &node_name, chosen);

            if shape.is_nodeless() {
                confine(&mut reservation.nodes, ask, pool, &devices);
            }
            // A shared unit that no pod is bound with yet may be one that its taker has to give back.
            let is_bound = |pod: &ObjectRef| self.pods.get(&pod.uid).is_some_and(Asker::is_bound);
            let unproven = assessment.shared(ask, &node_name).any(|(_, hold)| !hold.spec.pods.iter().any(is_bound));
            reservation.audits.extend(audit(ask, pool, &node_name, &shape.namespace, missing > 0, unproven));
            if let Some(seen) = ask.claim.and_then(|claim| self.claims.find(&claim.metadata.to_ref())) {
                let node_name = if seen.is_allocated() { seen.status.node_name.clone() } else { template.node_name };
                let (node_selector, most_sharers) = (pool.spec.node_selector.clone(), pool.spec.most_sharers());
                reservation.claims.push(ClaimWrite {
                    seen: seen.clone(),
                    devices,
                    node_name,
                    node_selector,
                    most_sharers,
                });
            }
        }
        let host = self.pods.get(&asker.uid).map_or_else(|| short_host(&asker.name), |pod| pod.host(&node_name));
        for (name, devices) in &reservation.devices {
            let Some(pool) = self.pools.get(name) else { continue };
            reservation.annotations.extend(pool.annotations(&node_name, devices));
            let seats = Some(self.foreign_seats(pool, &host)).filter(|seats| *seats > 0);
            reservation
                .annotations
                .extend(seats.map(|seats| (format!("{SEATS_BEFORE_PREFIX}{name}"), seats.to_string())));
        }
        if shape.gang.is_some() {
            let note = self.dispatch.run_note_for(&asker.uid).ok_or(WAITS_FOR_ITS_GANG)?;
            reservation.annotations.insert(GANG_RUN.into(), note.to_string());
        }
        if !shape.chosen.is_empty() {
            reservation.annotations.insert(CHOSEN.into(), shape.chosen.to_string());
        }
        Ok(reservation)
    }

    /// Why its start comes now.
    fn start_cause(&self, uid: &str, shape: &Shape) -> StartCause {
        let (now, waiter) = (crate::clock::now(), self.dispatch.get(uid));
        let is_reserved = |pool: &Name| self.dispatch.schedule.on_units(pool).any(|span| span.from > now);
        // Ages are known to the second.
        let since = |waiter: &super::Waiter| self.pods.get(uid).map_or(waiter.rank.created, |pod| pod.asked_at);
        let has_waited =
            waiter.is_some_and(|waiter| now.duration_since(since(waiter)).as_secs() >= 2 || waiter.refused_here);
        match waiter.and_then(|waiter| waiter.turn()).map(|turn| turn.cause) {
            Some(StartCause::InTurn) | None if waiter.is_none() && self.pools_of(shape).iter().any(is_reserved) => {
                StartCause::Backfill
            }
            Some(StartCause::InTurn) | None if !has_waited => StartCause::AtOnce,
            cause => cause.unwrap_or(StartCause::InTurn),
        }
    }
}

fn takes(assessment: &Assessment, outcomes: impl Iterator<Item = Result<Take, Why>>) -> Result<Vec<Take>, String> {
    let checked = assessment.asks.iter().zip(outcomes).map(|(ask, outcome)| {
        outcome.and_then(|take| if take.is_short() { Err(Why::Full) } else { Ok(take) }).map_err(|why| ask.explain(why))
    });
    checked.collect()
}

/// Narrows `nodes` to those that the pool selects, and from which no taint keeps the ask off its devices.
fn confine(nodes: &mut NodeTerm, ask: &Ask, pool: &PoolEntry, devices: &[Name]) {
    let mut shunned: Vec<Name> =
        ask.shunned_nodes(devices).filter(|node| is_object_name(node)).map(Name::from).collect();
    shunned.sort();
    let by_name = shunned.iter().map(|node| LabelRequirement::new("metadata.name", "NotIn", node)).collect();
    let by_label = pool.spec.node_selector.requirements().collect();
    for (known, more) in [(&mut nodes.match_expressions, by_label), (&mut nodes.match_fields, by_name)] {
        let more: Vec<LabelRequirement> = more;
        known.extend(more.into_iter().filter(|each| !known.contains(each)).collect::<Vec<_>>());
    }
}

/// A new Hold for this ask, but for its device.
fn template(ask: &Ask, pool: &PoolEntry, asker: &ObjectRef, node: &Name) -> HoldSpec {
    let hold = HoldSpec {
        pool: ask.pool_name.clone(),
        scope: pool.spec.scope,
        node_name: node.clone(),
        count: pool.has_tokens().then_some(ask.count),
        reset: pool.spec.reset.as_ref().map(|_| Box::default()),
        ..HoldSpec::default()
    };
    match ask.claim {
        Some(claim) => {
            let node_name = if pool.ties_claims_to_a_node() { node.clone() } else { Name::default() };
            let (holder, former_users_before) = (claim.metadata.to_ref(), claim.status.former_users.or(Some(0)));
            HoldSpec { holder_kind: HolderKind::Claim, holder, node_name, former_users_before, ..hold }
        }
        None if ask.source == UnitSource::Host => HoldSpec::shared_by(asker, hold),
        None => HoldSpec { holder_kind: HolderKind::Pod, holder: asker.clone(), ..hold },
    }
}

fn sort_devices(pool: &PoolEntry, node: &str, devices: &mut [Name]) {
    devices.sort_by_key(|device| pool.usage.inventory.number(pool.usage.domain(node), device).unwrap_or(u32::MAX));
}

fn audit(ask: &Ask, pool: &PoolEntry, node: &Name, namespace: &Name, creates: bool, unproven: bool) -> Option<Audit> {
    let took = if ask.source == UnitSource::Host { creates || unproven } else { ask.source != UnitSource::HeldClaim };
    let host_units = (ask.source == UnitSource::Host && creates).then_some(ask.count);
    let capacity_in_doubt = pool.has_tokens()
        || pool.spec.outside.is_some()
        || pool.unaudited
        || pool.usage.has_leftovers(pool.usage.domain(node));
    let has_quota = !ask.limits.is_empty() && ask.source != UnitSource::HeldClaim;
    ((took && capacity_in_doubt) || has_quota || host_units.is_some()).then(|| Audit {
        pool: ask.pool_name.clone(),
        spec: pool.spec.clone(),
        node: node.clone(),
        namespace: namespace.clone(),
        took,
        host_units,
    })
}
