//! Gathers a shape's asks, with all that can be said of them without a node.

use std::cell::OnceCell;

use super::{Ask, Assessment, Source};
use crate::Name;
use crate::api::MAX_UNITS;
use crate::api::hold::HolderKind;
use crate::api::taint::{Taint, Toleration};
use crate::facts::Facts;
use crate::facts::annotations::ANNOTATIONS_LIMIT;
use crate::facts::holds::HoldEntry;
use crate::facts::pool::PoolEntry;
use crate::hash::HashMap;
use crate::model::shape::Shape;
use crate::plan::line::Who;
use crate::plan::promises::ToOthers;
use crate::plan::reason::Why;
use crate::plan::score::shares_units;

impl<'a> Assessment<'a> {
    /// `uid` is that of the pod or Claim that asks.
    pub fn new(facts: &'a Facts, shape: &'a Shape, who: Who, uid: &str, promised: ToOthers<'a>) -> Self {
        let preemptors = shares_units(facts, shape).then(|| facts.pods.preemptors());
        let rivals = preemptors.into_iter().flatten().filter(|pod| pod.object.uid != uid && pod.can_be_served());
        let contested = rivals.flat_map(|pod| facts.pools_of(&pod.shape)).collect();
        let mut assessment = Self { facts, namespace: &shape.namespace, promised, contested, asks: Vec::new() };
        let keyed = shape.constraints.tolerations.iter().filter(|toleration| toleration.is_for_devices_too());
        for (pool, count) in &shape.units {
            let mut ask = assessment.ask(pool, *count, shape.selector_of(pool), keyed.clone());
            if ask.pool.is_some_and(|pool| pool.is_per_host_for(shape)) {
                ask.source = Source::Host;
            } else {
                let own = |hold: &HoldEntry| hold.spec.pool == *pool && hold.spec.holder_kind == HolderKind::Pod;
                ask.held = facts.holds.of_user(uid).filter(|(_, hold)| own(hold)).collect();
            }
            assessment.asks.push(ask);
        }
        for name in &shape.claims {
            let ask = assessment.claim_ask(name, who, uid);
            assessment.asks.push(ask);
        }
        assessment.asks.iter_mut().for_each(|ask| ask.heed_time(facts, shape));
        for ask in assessment.asks.iter_mut().filter(|_| shape.is_nodeless()) {
            let is_tied = ask.pinned.is_some() || ask.pool.is_some_and(PoolEntry::ties_claims_to_a_node);
            ask.barred = ask.barred.or(is_tied.then_some(Why::NeedsANode));
            ask.heed_taints_on_all_nodes(facts);
        }
        let strictness = |ask: &Ask| {
            let matching = ask.selection.as_ref().map_or(usize::MAX, |selection| selection.count_ones(..));
            (matching, std::cmp::Reverse(ask.taints.values().map(Vec::len).sum::<usize>()))
        };
        assessment.asks.sort_by_key(|ask| (ask.pool_name.clone(), ask.source != Source::HeldClaim, strictness(ask)));
        for at in 1..assessment.asks.len() {
            if let [before, ask] = &mut assessment.asks[at - 1..=at]
                && before.pool_name == ask.pool_name
            {
                ask.together = ask.count.saturating_add(before.together);
            }
        }
        let mut bytes = shape.annotation_bytes;
        for asks in assessment.asks.chunk_by_mut(|a, b| a.pool_name == b.pool_name).filter(|_| who == Who::Pod) {
            let Some(last) = asks.last_mut() else { continue };
            bytes += last.pool.map_or(0, |pool| pool.annotation_sizes.at_most(last.together));
            last.barred = last.barred.or((bytes > ANNOTATIONS_LIMIT).then_some(Why::TooLong));
        }
        assessment
    }

    fn ask(
        &self,
        pool_name: &Name,
        count: u32,
        selector: &'a str,
        tolerations: impl Iterator<Item = &'a Toleration> + Clone,
    ) -> Ask<'a> {
        let pool = self.facts.pools.get(pool_name);
        let mut taints: HashMap<&str, Vec<&Taint>> = HashMap::default();
        for taint in pool.into_iter().flat_map(|pool| &pool.taints).map(|active| &active.taint) {
            if taint.keeps_off() && !tolerations.clone().any(|toleration| toleration.tolerates(taint)) {
                taints.entry(&taint.node_name).or_default().push(taint);
            }
        }
        let welcome = |pool: &PoolEntry| {
            let selector = &pool.spec.namespace_selector;
            selector.selects_everything()
                || self
                    .facts
                    .namespaces
                    .get(self.namespace)
                    .is_some_and(|namespace| selector.matches(&namespace.labels))
        };
        let undecodable = self.facts.undecodable.blocking(pool_name);
        let selection = pool.filter(|_| !selector.is_empty()).map(|pool| pool.catalogue.select(selector));
        let barred = match pool {
            _ if undecodable.is_some() => Some(Why::Undecodable),
            None => Some(Why::NoPool),
            Some(pool) if count > MAX_UNITS && !pool.has_tokens() => Some(Why::TooMany),
            _ if selection.as_ref().is_some_and(|selection| {
                selection.as_ref().map_or(true, |all| all.count_ones(..) < count as usize)
            }) =>
            {
                Some(Why::NoMatch)
            }
            Some(pool) => (!welcome(pool)).then_some(Why::NamespaceBarred),
        };
        let limit = pool.and_then(|pool| pool.spec.limit_for(self.namespace));
        let quota = pool.and_then(|pool| {
            let left = i64::from(limit?) - pool.usage.used_by(self.namespace);
            Some(self.promised.quota_of(left, pool_name, self.namespace))
        });
        Ask {
            pool_name: pool_name.clone(),
            claim_name: None,
            count,
            together: count,
            source: Source::Own,
            selector,
            selection: selection.and_then(Result::ok),
            pool,
            claim: None,
            barred,
            undecodable,
            pinned: None,
            held: Vec::new(),
            taints,
            limit,
            quota: quota.unwrap_or(i64::MAX),
            back_by: None,
            booked: Vec::new(),
            contested: self.contested.contains(pool_name),
            usual_choice: OnceCell::new(),
        }
    }

    fn claim_ask(&self, name: &Name, who: Who, uid: &str) -> Ask<'a> {
        let undecodable = self.facts.undecodable.claim(self.namespace, name);
        let Some(claim) = self.facts.claims.get(self.namespace, name).filter(|_| undecodable.is_none()) else {
            let barred = Some(undecodable.map_or(Why::NoClaim, |_| Why::Undecodable));
            let ask = self.ask(&Name::default(), 0, "", [].iter());
            return Ask { claim_name: Some(name.clone()), source: Source::NewClaim, barred, undecodable, ..ask };
        };
        // Once it has its devices, they need not match any more.
        let selector = if claim.is_allocated() { "" } else { claim.spec.selector.trim() };
        let mut ask = self.ask(&claim.spec.pool, claim.spec.count, selector, claim.spec.tolerations.iter());
        (ask.claim_name, ask.claim) = (Some(name.clone()), Some(claim.as_ref()));
        ask.source = if claim.is_allocated() { Source::HeldClaim } else { Source::NewClaim };
        let holds = self.facts.holds.of_user(&claim.metadata.uid).filter(|(_, hold)| hold.spec.pool == claim.spec.pool);
        ask.held = holds.filter(|(_, hold)| !claim.is_allocated() || claim.has_committed(&hold.spec)).collect();
        // Sharers follow the first to its node even before its bind has finished.
        ask.pinned = ask.held.first().map(|(_, hold)| &hold.spec.node_name).filter(|node| !node.is_empty());

        let others = claim.status.pods.iter().filter(|pod| pod.uid != uid).count();
        let exclusive = ask.pool.is_some_and(|pool| !pool.spec.shareable);
        let promised = self.promised.claim(&claim.key());
        let (spoken_for, most) = (promised > 0, ask.pool.map_or(usize::MAX, |pool| pool.spec.most_sharers()));
        let pending = match ask.source {
            // The status is not proof: only the Holds are.
            Source::HeldClaim => ask.held.len() < claim.status.devices.len(),
            _ => who == Who::Pod && claim.is_immediate(),
        };
        let problems = [
            (claim.is_deleted(), Why::ClaimDeleted),
            (claim.is_expired(), Why::ClaimExpired),
            (pending, Why::ClaimPending),
            (exclusive && (others > 0 || spoken_for), Why::ClaimInUse),
            (spoken_for && !claim.is_allocated(), Why::ClaimPending),
            (others + promised >= most, Why::ClaimCrowded),
            (ask.contested && !claim.is_immediate() && self.any_leaving(&claim.status.pods), Why::BeingPreempted),
            (who == Who::Pod && claim.is_allocated() && self.facts.claim_lacks_a_seat(claim), Why::NoReading),
        ];
        ask.barred = ask.barred.or(problems.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why));
        ask
    }
}
