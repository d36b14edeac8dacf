//! Bound pods that lack Holds: bound by hand, admitted around the webhook, or robbed of a Hold.
//!
//! Their units count as used from the moment that the cache shows the gap. A watch that lags
//! shows such gaps too, so a pod is reported only once the API server has confirmed it.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::format_smolstr;
use tokio::time::Instant;

use super::asker::Asker;
use super::pool::PoolEntry;
use super::{Change, Facts};
use crate::Name;
use crate::api::hold::{HoldSpec, HolderKind};
use crate::api::meta::ObjectRef;
use crate::api::{Claim, MAX_TOKENS, MAX_UNITS};

#[derive(Default)]
pub struct Uncounted {
    /// By UID.
    pods: BTreeMap<Name, UncountedPod>,
    /// By [`MissingHold::key`]: what the pool's usage was charged, and how many pods have that gap.
    charges: BTreeMap<Name, (HoldSpec, u32)>,
}

#[derive(Clone, Debug)]
pub struct UncountedPod {
    pub pod: ObjectRef,
    pub node: Name,
    /// Empty while its Pool or Claim does not exist, or once it has ended.
    pub gaps: Vec<MissingHold>,
    pub certainty: Certainty,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Certainty {
    Suspected(Instant),
    Confirmed,
    /// The pod has ended, though the watch has yet to say so.
    Refuted,
}

/// One unit, or a number of tokens, that a pod has no Hold for.
#[derive(Clone, Debug, PartialEq)]
pub struct MissingHold {
    /// The same for pods that share the unit.
    pub key: Name,
    /// The Hold that it should have. The device is empty if nothing says which it uses.
    pub hold: HoldSpec,
    /// Berth gave it this very unit, so the Hold can be made again.
    pub restorable: bool,
}

impl Uncounted {
    pub fn all(&self) -> impl Iterator<Item = &UncountedPod> {
        self.pods.values()
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.pods.contains_key(uid)
    }

    pub fn confirmed(&self) -> impl Iterator<Item = &UncountedPod> {
        self.all().filter(|pod| pod.certainty == Certainty::Confirmed && !pod.gaps.is_empty())
    }

    /// What a usage of this pool counts besides its Holds.
    pub fn charges<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = (&'a Name, &'a HoldSpec)> {
        self.charges.iter().map(|(key, (hold, _))| (key, hold)).filter(move |(_, hold)| hold.pool == pool)
    }
}

impl UncountedPod {
    /// How many units it lacks of each pool.
    pub fn units(&self) -> BTreeMap<&Name, i64> {
        let mut units = BTreeMap::new();
        self.gaps.iter().for_each(|gap| *units.entry(&gap.hold.pool).or_default() += gap.hold.units());
        units
    }
}

impl Facts {
    /// Looks again at the pods that the changes noted so far have touched.
    pub fn recount_changed(&mut self, now: Instant) {
        let mut touched = Vec::new();
        for change in &self.changes {
            match change {
                Change::Pod(pod) => touched.push(pod.uid.clone()),
                Change::Claim(claim) => {
                    let Some(claim) = self.claims.find(claim) else { continue };
                    let short = self.holds.of_user(&claim.metadata.uid).count() < claim.status.devices.len();
                    let pods = claim.status.pods.iter().filter(|pod| short || self.uncounted.contains(&pod.uid));
                    touched.extend(pods.map(|pod| pod.uid.clone()));
                }
                _ => {}
            }
        }
        touched.iter().for_each(|uid| self.recount(uid, now));
    }

    pub fn recount_all(&mut self, now: Instant) {
        let uids: Vec<Name> = self.pods.askers().map(|pod| pod.object.uid.clone()).collect();
        uids.iter().for_each(|uid| self.recount(uid, now));
    }

    pub fn recount(&mut self, uid: &Name, now: Instant) {
        let known = self.uncounted.pods.get(uid);
        let new = self.pods.get(uid).filter(|pod| pod.is_served()).and_then(|pod| {
            let gaps = self.gaps(pod)?;
            let certainty = match known {
                Some(known) if known.certainty == Certainty::Refuted || !known.gaps.is_empty() => known.certainty,
                _ => Certainty::Suspected(now),
            };
            let gaps = if certainty == Certainty::Refuted { Vec::new() } else { gaps };
            Some(UncountedPod { pod: pod.object.clone(), node: pod.node.clone(), gaps, certainty })
        });
        if known.map(|known| &known.gaps) == new.as_ref().map(|new| &new.gaps) {
            return;
        }
        if let Some(new) = &new {
            new.gaps.iter().for_each(|gap| self.charge(gap, new));
        }
        let old = match new {
            Some(new) => self.uncounted.pods.insert(uid.clone(), new),
            None => self.uncounted.pods.remove(uid),
        };
        old.iter().flat_map(|old| &old.gaps).for_each(|gap| self.refund(gap));
        self.note(Change::Uncounted);
    }

    /// The pool's charges that are about to end: their pod is leaving, or a watch may only be behind.
    pub fn fleeting_charges<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = &'a HoldSpec> {
        let stays = |each: &&UncountedPod| self.pods.get(&each.pod.uid).is_some_and(|pod| !pod.terminating);
        let gaps = self.uncounted.confirmed().filter(stays).flat_map(|each| &each.gaps);
        let lasting: BTreeSet<&Name> = gaps.map(|gap| &gap.key).collect();
        self.uncounted.charges(pool).filter(move |(key, _)| !lasting.contains(key)).map(|(_, hold)| hold)
    }

    /// After consistent reads of its Holds and Claims, and then of the pod.
    pub fn settle_suspicion(&mut self, uid: &Name, still_runs: bool, now: Instant) {
        if let Some(pod) = self.uncounted.pods.get_mut(uid) {
            pod.certainty = if still_runs { Certainty::Confirmed } else { Certainty::Refuted };
            self.recount(uid, now);
        }
    }

    fn charge(&mut self, MissingHold { key, hold, .. }: &MissingHold, UncountedPod { pod, node, .. }: &UncountedPod) {
        // As a pod's own, so that nobody is sent to share it.
        let own =
            HoldSpec { holder_kind: HolderKind::Pod, holder: pod.clone(), node_name: node.clone(), ..hold.clone() };
        let (_, pods) = self.uncounted.charges.entry(key.clone()).or_insert((own.clone(), 0));
        *pods += 1;
        if *pods == 1
            && let Some(usage) = self.usage_to_change(&own)
        {
            usage.add(key, &own);
            self.note(Change::Pool(hold.pool.clone()));
            self.note_room(&hold.pool, true);
        }
    }

    fn refund(&mut self, MissingHold { key, hold, .. }: &MissingHold) {
        let Some((charged, pods)) = self.uncounted.charges.remove(key) else { return };
        if pods > 1 {
            self.uncounted.charges.insert(key.clone(), (charged, pods - 1));
        } else if let Some(usage) = self.usage_to_change(&charged) {
            usage.remove(key, &charged);
            self.note(Change::Pool(hold.pool.clone()));
            self.note_room(&hold.pool, true);
        }
    }

    /// `None` if all is in order. A Pool or Claim that it names may not exist yet, and then no gap can be told.
    fn gaps(&self, pod: &Asker) -> Option<Vec<MissingHold>> {
        let shape = &pod.shape;
        let claims: Vec<&Claim> =
            shape.claims.iter().filter_map(|name| Some(self.claims.get(&shape.namespace, name)?.as_ref())).collect();
        let mut in_order = claims.len() == shape.claims.len();
        let mut gaps = Vec::new();
        for name in self.pools_of(shape) {
            match self.pools.get(&name) {
                Some(pool) => gaps.extend(self.gaps_in(pool, pod, &claims)),
                None => in_order = false,
            }
        }
        (!in_order || !gaps.is_empty()).then_some(gaps)
    }

    fn gaps_in(&self, pool: &PoolEntry, pod: &Asker, claims: &[&Claim]) -> Vec<MissingHold> {
        let (name, node) = (&pool.meta.name, pod.node_of_holds());
        let template =
            HoldSpec { pool: name.clone(), scope: pool.spec.scope, node_name: node.clone(), ..Default::default() };
        let holds_of = |uid| self.holds.of_user(uid).map(|(_, hold)| &hold.spec).filter(|hold| hold.pool == *name);
        let joined = |claim: &Claim| self.claims.of_pod(&pod.object.uid).any(|each| each.key() == claim.key());
        let (joined, unjoined): (Vec<&Claim>, Vec<&Claim>) =
            claims.iter().filter(|claim| claim.spec.pool == *name).partition(|claim| joined(claim));
        let own: Vec<&HoldSpec> = holds_of(&pod.object.uid).filter(|hold| hold.node_name == *node).collect();
        let most = if pool.has_tokens() { MAX_TOKENS } else { MAX_UNITS };
        let held: i64 = own.iter().map(|hold| hold.units()).sum();
        let lacking = u32::try_from(i64::from(pod.shape.units_of(name).min(most)) - held).unwrap_or(0);

        let mut gaps = Vec::new();
        let mut add = |hold: &HoldSpec, devices: &mut dyn Iterator<Item = Name>, units: u32, restorable: bool| {
            let count = pool.has_tokens().then_some(units);
            for at in 0..if pool.has_tokens() { units.min(1) } else { units } {
                let device = devices.next().unwrap_or_default();
                let owner = if hold.holder.uid.is_empty() { &hold.holder.name } else { &hold.holder.uid };
                let unit = if device.is_empty() { format_smolstr!(",{at}") } else { device.clone() };
                let restorable = restorable && !device.is_empty();
                let key = format_smolstr!("{name}/{owner}/{}/{unit}/{}", pool.usage.domain(node), count.unwrap_or(1));
                gaps.push(MissingHold { key, hold: HoldSpec { device, count, ..hold.clone() }, restorable });
            }
        };
        let of_claim = |claim: &Claim| HoldSpec {
            holder_kind: HolderKind::Claim,
            holder: claim.metadata.to_ref(),
            node_name: claim.status.node_name.clone(),
            ..template.clone()
        };
        for claim in &joined {
            let held: Vec<&Name> = holds_of(&claim.metadata.uid).map(|hold| &hold.device).collect();
            if held.len() < claim.status.devices.len() {
                let lost: Vec<Name> =
                    claim.status.devices.iter().filter(|each| !held.contains(each)).cloned().collect();
                let per_hold = claim.spec.count / claim.status.devices.len() as u32;
                let units = if pool.has_tokens() { per_hold.min(most) } else { 1 }.saturating_mul(lost.len() as u32);
                add(&of_claim(claim), &mut lost.into_iter(), units, true);
            }
        }
        if lacking == 0 && unjoined.is_empty() {
            return gaps;
        }

        let is_explained = |device: &Name| {
            own.iter().any(|hold| hold.device == *device)
                || joined.iter().any(|claim| claim.status.devices.contains(device))
        };
        // The Holds of a Claim that was forced away stay for its pods, even if a namesake is made.
        let is_orphaned = |device: &Name| {
            let hold = self.holds.get(&HoldSpec { device: device.clone(), ..template.clone() }.name());
            let claim = hold.and_then(|hold| hold.spec.claim());
            claim.is_some_and(|claim| self.claims.find(claim).is_none() && self.is_orphan(pod, claim))
        };
        let (orphaned, told): (Vec<Name>, Vec<Name>) =
            pod.devices(name).take(MAX_UNITS as usize * 2).filter(|each| !is_explained(each)).partition(is_orphaned);
        let mut told = told.into_iter();
        let own = match pool.is_per_host_for(&pod.shape) {
            true => HoldSpec::shared_by(&pod.object, template.clone()),
            false => HoldSpec { holder: pod.object.clone(), ..template.clone() },
        };
        add(&own, &mut told, lacking, true);
        for claim in unjoined.iter().filter(|_| orphaned.is_empty()) {
            add(&of_claim(claim), &mut told, claim.spec.count.min(most), false);
        }
        gaps
    }
}
