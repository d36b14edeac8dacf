//! Whatever waits: a pod, a gang, a Claim, or the place of a gang's lost member.

use std::sync::Arc;

use jiff::Timestamp;

use crate::Name;
use crate::api::Claim;
use crate::api::meta::ObjectRef;
use crate::facts::Facts;
use crate::facts::gangs::Wave;
use crate::facts::pods::Asker;
use crate::model::gang::GangId;
use crate::model::rank::{Grant, Rank, Standing};
use crate::model::shape::Shape;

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
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub who: Who,
    pub uid: Name,
    pub shape: Arc<Shape>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Who {
    #[default]
    Pod,
    Claim,
    /// A pod that does not exist yet.
    Vacancy,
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
        Self { rank, pools, members, may_preempt }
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
        Self::new(facts, rank_of(facts, pod), vec![Member::of(pod)], pod.may_preempt)
    }

    /// Claims have no priority, and no finer age than the second: they follow that second's pods.
    pub fn of_claim(facts: &Facts, claim: &Claim) -> Self {
        let object = claim.metadata.to_ref();
        let standing = if claim.is_certain() { Standing::Granted(Grant::Booking) } else { Standing::Waiting };
        let rank = Rank::new(standing, 0, facts.claims.in_line_since(claim), Timestamp::MAX, &object);
        let shape = Arc::new(Shape::of_claim(&object.namespace, &object.name));
        Self::new(facts, rank, vec![Member { who: Who::Claim, uid: object.uid, shape }], true)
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
        Some(Self::new(facts, rank, members, wave.pods.iter().all(|pod| pod.may_preempt)))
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

    pub fn id(&self) -> &Name {
        &self.rank.object.uid
    }

    pub fn namespace(&self) -> &Name {
        &self.rank.object.namespace
    }

    /// The units of the pool that it has yet to take, at most.
    pub fn wants(&self, facts: &Facts, pool: &str) -> i64 {
        let mut claims = Vec::new();
        let wanted_by = |alike: &[Member]| {
            let shape = &alike[0].shape;
            let named = shape.claims.iter().filter_map(|name| facts.claims.get(&shape.namespace, name));
            let unmet = named.filter(|claim| claim.spec.pool == pool && !claim.is_allocated());
            let new = Vec::from_iter(unmet.filter(|claim| !claims.contains(&&claim.metadata.uid)));
            claims.extend(new.iter().map(|claim| &claim.metadata.uid));
            i64::from(shape.units_of(pool)) * alike.len() as i64
                + new.iter().map(|claim| i64::from(claim.spec.count)).sum::<i64>()
        };
        self.members.chunk_by(|a, b| Arc::ptr_eq(&a.shape, &b.shape)).map(wanted_by).sum()
    }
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
