//! Whatever waits: a pod, a gang, a Claim, the Claims of one loan, a Workload, or the places of missing pods.

use std::sync::Arc;

use jiff::Timestamp;

use super::timeline::{Length, length_until};
use crate::Name;
use crate::api::Claim;
use crate::api::meta::{Meta, ObjectRef};
use crate::facts::Facts;
use crate::facts::asker::Asker;
use crate::facts::gangs::Wave;
use crate::facts::workloads::{PodLot, Vacancies};
use crate::model::gang::GangId;
use crate::model::kueue::Workload;
use crate::model::rank::{Grant, Rank, Standing};
use crate::model::shape::Shape;
use crate::model::units::MOST_WAYS;

/// Its members get their units together or not at all.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The UID and the namespace in it are the request's own.
    pub rank: Rank,
    /// Those that it draws on, by limit or through a Claim.
    pub pools: Vec<Name>,
    /// Never empty. Those of one shape are adjacent.
    pub members: Vec<Member>,
    pub may_preempt: bool,
    /// If it has alternatives: what it is with each choice among them, the preferred one first.
    ways: Vec<Request>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub who: Who,
    pub uid: Name,
    pub shape: Arc<Shape>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub enum Who {
    #[default]
    Pod,
    Claim,
    /// A pod that does not exist yet.
    Vacancy,
    /// The first vacancy of one of Kueue's Workloads, which stands for it.
    Workload,
}

impl Member {
    /// False if its units can be taken with no word from the scheduler.
    pub fn needs_scheduler(&self) -> bool {
        self.who != Who::Claim && !self.shape.is_nodeless()
    }

    fn of(pod: &Asker) -> Self {
        Self { who: Who::Pod, uid: pod.object.uid.clone(), shape: pod.shape.clone() }
    }
}

impl Request {
    fn new(facts: &Facts, rank: Rank, mut members: Vec<Member>, may_preempt: bool) -> Self {
        let first_of = |shape: &Arc<Shape>| members.iter().position(|member| Arc::ptr_eq(&member.shape, shape));
        let mut sorted = Vec::from_iter(members.iter().map(|member| (first_of(&member.shape), member.clone())));
        sorted.sort_by_key(|(first, _)| *first);
        members = sorted.into_iter().map(|(_, member)| member).collect();
        let shapes = members.chunk_by(|a, b| Arc::ptr_eq(&a.shape, &b.shape));
        let mut pools = Vec::from_iter(shapes.flat_map(|alike| facts.pools_of(&alike[0].shape)));
        pools.sort();
        pools.dedup();
        Self { rank, pools, members, may_preempt, ways: Vec::new() }
    }

    /// Its ways are those in which its members choose as each other do, and as the `settled` have.
    fn with_choices(mut self, facts: &Facts, settled: &[&Shape]) -> Self {
        if self.members.iter().all(|member| member.shape.ways.is_empty()) {
            return self;
        }
        let kinds = Vec::from_iter(self.members.chunk_by(|a, b| Arc::ptr_eq(&a.shape, &b.shape)));
        let options = Vec::from_iter(kinds.iter().map(|alike| match &alike[0].shape {
            shape if shape.ways.is_empty() => std::slice::from_ref(shape),
            shape => &shape.ways[..],
        }));
        let mut choices: Vec<Vec<&Arc<Shape>>> = vec![Vec::new()];
        for options in &options {
            let extended = choices.iter().flat_map(|so_far| {
                let fits = move |way: &&Arc<Shape>| {
                    so_far.iter().all(|other| way.agrees_with(other))
                        && settled.iter().all(|other| way.agrees_with(other))
                };
                options.iter().filter(fits).map(move |way| [&so_far[..], &[way]].concat())
            });
            choices = extended.take(MOST_WAYS).collect();
        }
        if choices.is_empty() {
            choices.push(options.iter().map(|options| &options[0]).collect());
        }
        let way = |shapes: &Vec<&Arc<Shape>>| {
            let members = kinds.iter().zip(shapes).flat_map(|(alike, shape)| {
                alike.iter().map(|member| Member { shape: Arc::clone(shape), ..member.clone() })
            });
            Self::new(facts, self.rank.clone(), members.collect(), self.may_preempt)
        };
        let ways = choices.iter().map(way).collect();
        self.ways = ways;
        self
    }

    /// The ways in which it can be met, the preferred one first. With no alternatives, that is itself.
    pub fn ways(&self) -> &[Self] {
        if self.ways.is_empty() { std::slice::from_ref(self) } else { &self.ways }
    }

    /// The same request, with another place in line.
    pub fn ranked(&self, rank: &Rank, may_preempt: bool) -> Self {
        let ways = self.ways.iter().map(|way| way.ranked(rank, may_preempt)).collect();
        Self { rank: rank.clone(), may_preempt, ways, pools: self.pools.clone(), members: self.members.clone() }
    }

    pub fn has_member(&self, uid: &str) -> bool {
        self.members.iter().any(|member| member.uid == uid)
    }

    /// Whether its pod or Claim says that it has had its victims.
    pub fn has_evicted(&self, facts: &Facts) -> bool {
        self.members.iter().any(|Member { who, uid, shape }| match (who, shape.claims.first()) {
            (Who::Claim, Some(name)) => {
                facts.claims.get(&shape.namespace, name).is_some_and(|claim| claim.status.has_evicted)
            }
            _ => facts.pods.get(uid).is_some_and(Asker::has_evicted),
        })
    }

    pub fn of_pod(facts: &Facts, pod: &Asker) -> Self {
        Self::new(facts, rank_of(facts, pod), vec![Member::of(pod)], pod.may_preempt).with_choices(facts, &[])
    }

    /// Claims have no priority, and no finer age than the second: they follow that second's pods.
    pub fn of_claim(facts: &Facts, claim: &Claim) -> Self {
        let object = claim.metadata.to_ref();
        let standing = match () {
            () if claim.is_certain() => Standing::Granted(Grant::Booking),
            () if claim.status.preempting => Standing::Granted(Grant::Preemption),
            () => Standing::Waiting,
        };
        let rank = Rank::new(standing, 0, facts.claims.in_line_since(claim), Timestamp::MAX, &object);
        let shape = Arc::new(Shape::of_claim(&object.namespace, &object.name));
        Self::new(facts, rank, vec![Member { who: Who::Claim, uid: object.uid, shape }], true)
    }

    /// The Claims of one loan that have yet to get their units, as each way of meeting it lists them.
    pub fn of_loan(facts: &Facts, loan: &ObjectRef, ways: &[Vec<&Claim>], has_begun: bool) -> Option<Self> {
        let parts =
            std::collections::BTreeMap::from_iter(ways.iter().flatten().map(|claim| (&claim.metadata.uid, *claim)));
        let since = parts.values().map(|claim| facts.claims.in_line_since(claim)).max()?;
        let standing = match has_begun {
            true => Standing::Granted(Grant::Gang),
            false => parts.values().map(|claim| Self::of_claim(facts, claim).rank.standing()).min()?,
        };
        let rank = Rank::new(standing, 0, since, Timestamp::MAX, loan);
        let of = |claims: &[&Claim]| {
            let members = claims.iter().map(|claim| {
                let Meta { namespace, name, uid, .. } = &claim.metadata;
                let others = claims.iter().map(|other| &other.metadata.name).filter(|other| *other != name);
                let shape = Shape { fellows: others.cloned().collect(), ..Shape::of_claim(namespace, name) };
                Member { who: Who::Claim, uid: uid.clone(), shape: Arc::new(shape) }
            });
            Self::new(facts, rank.clone(), members.collect(), true)
        };
        Some(Self { ways: ways.iter().map(|way| of(way)).collect(), ..of(&Vec::from_iter(parts.into_values())) })
    }

    /// It has the lowest priority among its pods, and the age of the newest. `None` if it has no pod.
    pub fn of_wave(facts: &Facts, id: &GangId, wave: &Wave, is_starting: bool) -> Option<Self> {
        let ranks = Vec::from_iter(wave.pods.iter().map(|pod| rank_of(facts, pod)));
        let (created, admitted) = ranks.iter().map(Rank::age_order).max()?;
        let standing = match wave.joins_a_run || is_starting {
            true => Standing::Granted(Grant::Gang),
            false => ranks.iter().map(Rank::standing).min()?,
        };
        let priority = ranks.iter().map(Rank::priority).min()?;
        let rank = Rank::new(standing, priority, created, admitted, &object_of(id, wave.run.clone()));
        let members = wave.pods.iter().map(|pod| Member::of(pod)).collect();
        let may_preempt = wave.pods.iter().all(|pod| pod.may_preempt);
        Some(Self::new(facts, rank, members, may_preempt).with_choices(facts, &wave.fellows))
    }

    /// Keeps the units of the pods that a running gang has lost. `None` if it has lost none.
    pub fn of_vacancies(facts: &Facts, id: &GangId, wave: &Wave) -> Option<Self> {
        let uid = smol_str::format_smolstr!("{}/vacant", wave.run);
        let vacancy = |(at, shape): (usize, &Arc<Shape>)| Member {
            who: Who::Vacancy,
            uid: smol_str::format_smolstr!("{uid}/{at}"),
            shape: shape.clone(),
        };
        let members = Vec::from_iter(wave.vacancies.iter().enumerate().map(vacancy));
        let rank =
            Rank::new(Standing::Granted(Grant::Gang), i32::MIN, Timestamp::MAX, Timestamp::MAX, &object_of(id, uid));
        (!members.is_empty()).then(|| Self::new(facts, rank, members, false))
    }

    /// `None` if it asks for nothing. Like a Claim it follows the pods of its second, unless it is made of pods itself.
    pub fn of_workload(facts: &Facts, workload: &Workload, lots: &[PodLot]) -> Option<Self> {
        let Workload { object, priority, created, .. } = workload;
        let mut members = placeholders(facts, &object.uid, lots, None);
        let first = members.first_mut()?;
        (first.who, first.uid) = (Who::Workload, object.uid.clone());
        let own_pods = facts.pods_of_workload(workload).filter(|_| workload.is_owned_by_pods());
        let (created, admitted) = own_pods.map(Asker::age_order).max().unwrap_or((*created, Timestamp::MAX));
        let rank = Rank::new(Standing::Waiting, *priority, created, admitted, object);
        Some(Self::new(facts, rank, members, workload.may_preempt).with_choices(facts, &[]))
    }

    /// Keeps the units of a Workload that has had its turn, for the pods that it lacks. `None` if it lacks none.
    pub fn kept_for(facts: &Facts, workload: &Workload, id: &Name, vacant: &Vacancies, now: Timestamp) -> Option<Self> {
        // No longer than its pods are planned for, or each one's end would put off reservations for a moment.
        let left = length_until(now, vacant.grant_ends);
        let (members, object) =
            (placeholders(facts, id, &vacant.lots, left), ObjectRef { uid: id.clone(), ..workload.object.clone() });
        let rank = Rank::new(Standing::Granted(Grant::Workload), i32::MIN, Timestamp::MAX, workload.created, &object);
        (!members.is_empty()).then(|| Self::new(facts, rank, members, false).with_choices(facts, &[]))
    }

    pub fn id(&self) -> &Name {
        &self.rank.object.uid
    }

    pub fn namespace(&self) -> &Name {
        &self.rank.object.namespace
    }

    /// Whether it wants more than one unit, and so could be kept out by smaller asks.
    pub fn is_large(&self, facts: &Facts) -> bool {
        self.pools.iter().map(|pool| self.wants(facts, pool)).sum::<i64>() > 1
    }

    /// The units of the pool that it has yet to take, at most.
    pub fn wants(&self, facts: &Facts, pool: &str) -> i64 {
        let mut claims = Vec::new();
        let wanted_by = |alike: &[Member]| {
            let shape = &alike[0].shape;
            let named = shape.claims.iter().filter_map(|name| facts.claims.get(&shape.namespace, name));
            // An Immediate Claim is in line for itself.
            let own = named.filter(|claim| alike[0].who == Who::Claim || !claim.is_immediate());
            let unmet = own.filter(|claim| claim.spec.pool == pool && !claim.is_allocated());
            let new = Vec::from_iter(unmet.filter(|claim| !claims.contains(&&claim.metadata.uid)));
            claims.extend(new.iter().map(|claim| &claim.metadata.uid));
            i64::from(shape.units_of(pool)) * alike.len() as i64
                + new.iter().map(|claim| i64::from(claim.spec.count)).sum::<i64>()
        };
        self.members.chunk_by(|a, b| Arc::ptr_eq(&a.shape, &b.shape)).map(wanted_by).sum()
    }
}

fn placeholders(facts: &Facts, id: &Name, lots: &[PodLot], length: Length) -> Vec<Member> {
    let shapes = lots.iter().flat_map(|(shape, count)| {
        let pools = facts.pools_of(shape);
        let needs_a_node = pools.iter().filter_map(|pool| facts.pools.get(pool)).any(|pool| pool.spec.needs_a_node());
        std::iter::repeat_n(Arc::new(shape.placeholder(needs_a_node, length)), *count as usize)
    });
    let member = |(at, shape)| Member { who: Who::Vacancy, uid: smol_str::format_smolstr!("{id}/{at}"), shape };
    shapes.enumerate().map(member).collect()
}

fn object_of(id: &GangId, uid: Name) -> ObjectRef {
    ObjectRef { namespace: id.namespace.clone(), name: id.name.clone(), uid }
}

/// A pod is no older in line than what its Claims ask for, or editing one would let an old pod pass in any pool.
fn rank_of(facts: &Facts, pod: &Asker) -> Rank {
    let (own, shape) = (pod.rank(), &pod.shape);
    let claims = shape.claims.iter().filter_map(|name| facts.claims.get(&shape.namespace, name));
    match claims.filter(|claim| !claim.is_allocated()).map(|claim| facts.claims.in_line_since(claim)).max() {
        Some(since) if since > own.created => {
            Rank::new(own.standing(), pod.priority, since, own.age_order().1, &pod.object)
        }
        _ => own,
    }
}
