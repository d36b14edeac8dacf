//! ResourceQuotas on pools. The API server sees no ask that is made before scheduling or through a Claim, so each
//! quota is also its namespace's limit in the pool.

use std::collections::BTreeMap;

use super::Facts;
use crate::Name;
use crate::api::meta::Meta;
use crate::model::pod::Pod;
use crate::model::quota::ResourceQuota;
use crate::model::units::Units;

/// By namespace and name: those that name a pool, each with its limits.
#[derive(Default)]
pub struct Quotas(BTreeMap<(Name, Name), (ResourceQuota, Units)>);

impl Quotas {
    /// By namespace: the least of the quotas that count all its pods.
    pub(super) fn of_pool(&self, pool: &Name) -> BTreeMap<Name, u32> {
        let mut least = BTreeMap::new();
        for ((namespace, _), (_, limits)) in self.0.iter().filter(|(_, (quota, _))| !quota.is_scoped()) {
            if let Some(limit) = limits.get(pool) {
                least
                    .entry(namespace.clone())
                    .and_modify(|least: &mut u32| *least = (*least).min(*limit))
                    .or_insert(*limit);
            }
        }
        least
    }

    /// A quota with scopes that covers this pod, and which of these pools it limits.
    pub fn scoped_for<'a>(&'a self, pod: &Pod, pools: &'a Units) -> Option<(&'a Name, &'a Name)> {
        let namespace = &pod.metadata.namespace;
        let here = self.0.range((namespace.clone(), Name::default())..).take_while(|((each, _), _)| each == namespace);
        here.filter(|(_, (quota, _))| quota.is_scoped() && quota.covers(pod))
            .find_map(|((_, name), (_, limits))| Some((name, pools.keys().find(|pool| limits.contains_key(*pool))?)))
    }
}

impl Facts {
    pub fn apply_quota(&mut self, quota: ResourceQuota) {
        let (key, limits) = ((quota.metadata.namespace.clone(), quota.metadata.name.clone()), quota.limits());
        if limits.is_empty() {
            return self.remove_quota(&quota.metadata);
        }
        let is_scoped = quota.is_scoped();
        match self.quotas.0.insert(key, (quota, limits.clone())) {
            // Its status changes with every pod.
            Some((old, before)) if before == limits && old.is_scoped() == is_scoped => {}
            old => {
                self.follow_quotas(limits.into_keys().chain(old.into_iter().flat_map(|(_, before)| before.into_keys())))
            }
        }
    }

    pub fn remove_quota(&mut self, meta: &Meta) {
        if let Some((_, limits)) = self.quotas.0.remove(&(meta.namespace.clone(), meta.name.clone())) {
            self.follow_quotas(limits.into_keys());
        }
    }

    pub fn retain_quotas(&mut self, listed: impl Fn(&str) -> bool) {
        let known = self.quotas.0.values().map(|(quota, _)| &quota.metadata);
        for meta in Vec::from_iter(known.filter(|meta| !listed(&meta.uid)).cloned()) {
            self.remove_quota(&meta);
        }
    }

    fn follow_quotas(&mut self, pools: impl Iterator<Item = Name>) {
        for name in pools {
            if self.pools.get(&name).is_some_and(|pool| pool.spec.quotas != self.quotas.of_pool(&name)) {
                self.reapply_pool(&name);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn quota(name: &str, most: u32, mut spec: Value) -> ResourceQuota {
        spec["hard"] =
            json!({"requests.berth.dev/seats": most.to_string(), "limits.berth.dev/seats": "0", "pods": "1"});
        from_value(json!({"metadata": {"namespace": "a", "name": name, "uid": name}, "spec": spec})).unwrap()
    }

    #[test]
    fn the_least_quota_is_the_limit_whichever_comes_first_and_until_it_goes() {
        let (mut facts, limits) =
            (Facts::default(), |facts: &Facts| ["a", "b"].map(|each| facts.pools["seats"].spec.limit_for(each)));
        facts.apply_quota(quota("wide", 5, json!({})));
        let pool = json!({"metadata": {"name": "seats"}, "spec": {"capacity": 9, "maxPerNamespace": 7}});
        facts.apply_pool(from_value(pool).unwrap());
        assert_eq!(limits(&facts), [Some(5), Some(7)]);
        facts.apply_quota(quota("narrow", 2, json!({})));
        assert_eq!(limits(&facts), [Some(2), Some(7)]);
        facts.apply_quota(quota("narrow", 2, json!({"scopes": ["Terminating"]})));
        assert_eq!(limits(&facts), [Some(5), Some(7)]);
        facts.retain_quotas(|uid| uid == "narrow");
        assert_eq!(limits(&facts), [Some(7), Some(7)]);
    }

    #[test]
    fn a_scoped_quota_covers_only_its_pods() {
        let class = |operator| json!({"scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": ["high"]}]}});
        let cpu = json!({"containers": [{"resources": {"requests": {"cpu": "1m"}}}]});
        for (scope, inside, outside) in [
            (class("In"), json!({"priorityClassName": "high"}), json!({})),
            (class("NotIn"), json!({}), json!({"priorityClassName": "high"})),
            (json!({"scopes": ["Terminating"]}), json!({"activeDeadlineSeconds": 5}), json!({})),
            (json!({"scopes": ["NotBestEffort"]}), cpu, json!({})),
        ] {
            let (mut facts, seats) = (Facts::default(), Units::from([("seats".into(), 1)]));
            facts.apply_quota(quota("some", 1, scope));
            let pod = |spec| from_value::<Pod>(json!({"metadata": {"namespace": "a"}, "spec": spec})).unwrap();
            assert_eq!(
                [inside, outside].map(|spec| facts.quotas.scoped_for(&pod(spec), &seats).is_some()),
                [true, false]
            );
        }
    }
}
