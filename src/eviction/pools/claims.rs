//! Tells a Claim's owner of a `NoExecute` taint on its device. With no pod to evict, nothing else would.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::Name;
use crate::api::CLAIMS;
use crate::api::meta::ObjectRef;
use crate::api::taint::Taint;
use crate::cluster::queue::{Next, Queue};
use crate::eviction::notation::spell;
use crate::facts::Change;
use crate::facts::Facts;
use crate::hash::{HashMap, HashSet};
use crate::model::deadline::deadline;
use crate::runtime::Context;
use crate::runtime::Store;

pub fn start(context: &Context, store: &Store) {
    let queue = Queue::new("tainted claims");
    let changed = queue.clone();
    store.subscribe(move |change, _| {
        if let Change::Taints(pool) = change {
            changed.add(pool.clone());
        }
    });
    let (this, store) = (context.clone(), store.clone());
    context.tasks.spawn("tainted claims", async move {
        store.synced().await;
        let told = Mutex::new(HashMap::<Name, HashSet<ObjectRef>>::default());
        let all_pools = || store.read(|facts| facts.pools.keys().for_each(|pool| queue.add(pool.clone())));
        let tell = |pool: Name| {
            let tainted = store.read(|facts| tainted_claims(facts, &pool));
            let mut told = told.lock();
            let before = told.remove(&pool).unwrap_or_default();
            for (claim, message) in tainted.iter().filter(|(claim, _)| !before.contains(claim)) {
                this.events.warning(CLAIMS, claim, "DeviceTainted", message);
            }
            told.extend((!tainted.is_empty()).then(|| (pool, tainted.into_keys().collect())));
            async { Ok(Next::Done) }
        };
        queue.run_as_leader(&this.leadership, all_pools, 1, tell).await;
    });
}

/// The Claims that hold a unit under a taint that they do not tolerate for ever, each with its message.
fn tainted_claims(facts: &Facts, name: &str) -> BTreeMap<ObjectRef, String> {
    let Some(pool) = facts.pools.get(name).filter(|pool| !pool.taints.is_empty()) else { return BTreeMap::new() };
    let describe = |hold: &crate::api::hold::HoldSpec| {
        let claim = facts.claims.find(hold.claim()?).filter(|claim| claim.has_committed(hold))?;
        let evicts = |taint: &&Taint| {
            taint.covers(&hold.node_name, &hold.device)
                && deadline(taint, Default::default(), claim.spec.tolerations.iter()).is_some()
        };
        let taint = spell(pool.taints.iter().map(|active| &active.taint).find(evicts)?);
        let effect = "Pods on this Claim are evicted, and no new one can use it until the taint is lifted";
        let message = match hold.count {
            _ if claim.is_loan() => {
                format!("What it borrowed of pool {name} has the taint {taint}, which ends the loan")
            }
            Some(_) => format!("Its tokens of pool {name} have the taint {taint}. {effect}"),
            None => format!(
                "Its device {} of pool {name} has the taint {taint}. {effect}. \
                 To get another device, delete the Claim and make it again",
                hold.device
            ),
        };
        Some((claim.metadata.to_ref(), message))
    };
    facts.holds.of_pool(name).filter_map(|(_, hold)| describe(&hold.spec)).collect()
}
