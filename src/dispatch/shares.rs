//! Each team's share of a pool, beside what it holds and waits for.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::State;
use crate::Name;
use crate::api::shares::Share;
use crate::api::team;
use crate::facts::pool::PoolEntry;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TeamShare {
    /// One of these two is empty.
    pub namespace: Name,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub team: Name,
    /// The Teams that it is part of, from the top.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<Name>,
    pub weight: u32,
    pub guaranteed: i64,
    pub max: Option<u32>,
    /// Its part by weight among its siblings that hold or wait, within its guarantee and its limit.
    pub share: Option<i64>,
    pub used: i64,
    pub waiting: usize,
    /// With a half-life: the units that it has held on average, with recent times counting most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub past_use: Option<f64>,
}

impl TeamShare {
    /// As the tree knows it.
    pub fn key(&self) -> Name {
        if self.team.is_empty() { self.namespace.clone() } else { team::key(&self.team) }
    }

    fn is_active(&self) -> bool {
        self.waiting > 0 || self.used > 0
    }
}

impl State {
    /// Each Team is followed by its members. There are none unless the pool has shares or goes by them.
    pub fn shares(&self, pool @ PoolEntry { spec, usage, .. }: &PoolEntry, now: Timestamp) -> Vec<TeamShare> {
        if !spec.is_fair() && spec.shares.is_empty() {
            return Vec::new();
        }
        let mut waiting: BTreeMap<&Name, usize> = BTreeMap::new();
        let waiters = self.dispatch.waiters_of(&pool.meta.name);
        waiters.for_each(|waiter| *waiting.entry(&waiter.shape.namespace).or_default() += 1);
        for (namespace, count) in waiting.clone() {
            spec.lineage(namespace).skip(1).for_each(|team| *waiting.entry(team).or_default() += count);
        }
        let mut past = pool.past_units(now);
        past.iter_mut().flatten().for_each(|(_, units)| *units = (*units * 100.0).round() / 100.0);
        let listed = Vec::from_iter(spec.shares.iter().map(Share::holder));
        let former = past.iter().flatten().filter(|(_, units)| **units > 0.0).map(|(team, _)| team);
        let known =
            listed.iter().chain(waiting.keys().copied()).chain(usage.teams().map(|(team, _)| team)).chain(former);
        let mut members: BTreeMap<Option<&Name>, BTreeSet<&Name>> = BTreeMap::new();
        for team in known.flat_map(|team| spec.lineage(team)) {
            members.entry(spec.division.tree.parent(team)).or_default().insert(team);
        }
        let describe = |key: &Name| {
            let parents = Vec::from_iter(spec.lineage(key).skip(1).filter_map(|key| team::name_in(key)));
            TeamShare {
                namespace: team::name_in(key).map_or_else(|| key.clone(), |_| Name::default()),
                team: team::name_in(key).unwrap_or_default().into(),
                parents: parents.into_iter().rev().map(Name::from).collect(),
                weight: spec.terms_of(key).weight,
                guaranteed: spec.guarantee_of(key),
                max: spec.limit_for(key),
                share: None,
                used: usage.used_by(key),
                waiting: waiting.get(key).copied().unwrap_or(0),
                past_use: past.as_ref().map(|past| past.get(key).copied().unwrap_or(0.0)),
            }
        };
        let members_of = |parent: Option<&Name>, whole: Option<i64>| {
            divided(whole, members.get(&parent).into_iter().flatten().map(|key| describe(key)).collect())
        };
        let (mut all, mut next) = (Vec::new(), members_of(None, self.capacity(pool).filter(|_| spec.is_fair())));
        while let Some(team) = next.pop() {
            next.extend(members_of(Some(&team.key()), team.share));
            all.push(team);
        }
        all
    }
}

/// Gives siblings their parts of the whole, and puts the first last.
fn divided(whole: Option<i64>, mut siblings: Vec<TeamShare>) -> Vec<TeamShare> {
    let active: i128 = siblings.iter().filter(|each| each.is_active()).map(|each| i128::from(each.weight)).sum();
    for each in &mut siblings {
        let weight = i128::from(each.weight);
        let part =
            whole.map(|all| (i128::from(all) * weight / (active + if each.is_active() { 0 } else { weight })) as i64);
        each.share = part.map(|part| part.max(each.guaranteed).min(each.max.map_or(i64::MAX, i64::from)));
    }
    siblings.reverse();
    siblings
}
