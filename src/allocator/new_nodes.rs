//! Has the scheduler try again the pods that a new node has room for.
//!
//! When a node appears or changes, kube-scheduler 1.30 retries only the pods that pass a fit check
//! which knows nothing of `ignoredResourceGroups`. A pod with a `berth.dev/<pool>` limit never
//! does, and would wait five minutes beside its new node. The waiting line wakes the pods that
//! Berth refused; this wakes those that the scheduler refused by itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tracing::debug;

use crate::Name;
use crate::allocator::Allocator;
use crate::api::meta::{ObjectRef, Version};
use crate::dispatch::State;
use crate::facts::Change;
use crate::facts::asker::{Asker, LastTry};
use crate::hash::{HashMap, HashSet};
use crate::model::node::{Load, Node};

const PERIOD: Duration = Duration::from_secs(1);
/// A node counts as new for this many periods, since a refusal may reach the cache after it does.
const NEW_FOR: u8 = 10;

pub async fn wake_pods(this: Arc<Allocator>) {
    let Allocator { context, store, .. } = this.as_ref();
    let changed = Arc::new(AtomicBool::new(false));
    let flag = changed.clone();
    store.subscribe(move |change, _| {
        flag.fetch_or(*change == Change::Nodes, Ordering::Relaxed);
    });
    store.synced().await;
    let mut arrivals = store.read(Arrivals::new);
    loop {
        tokio::time::sleep(PERIOD).await;
        let due = store.read(|state| arrivals.due(state));
        // After the pods are chosen, so that the scheduler has had a period to see the node and act alone.
        if changed.swap(false, Ordering::Relaxed) {
            store.read(|state| arrivals.notice(state));
        }
        for (pod, version) in due.into_iter().filter(|_| context.leadership.is_leader()) {
            if let Err(error) = this.ledger.nudge(&pod, version, None).await {
                debug!(%pod, "cannot wake the pod for a new node: {error}");
                arrivals.woken.remove(&pod.uid);
            }
        }
    }
}

struct Arrivals {
    known: HashMap<Name, Node>,
    /// The nodes that came or changed, with the periods for which they stay new.
    recent: HashMap<Name, u8>,
    /// The UIDs of the pods woken since the last such node.
    woken: HashSet<Name>,
}

impl Arrivals {
    fn new(state: &State) -> Self {
        let known = state.known_nodes().map(|(node, _)| (node.name.clone(), node.clone())).collect();
        Self { known, recent: HashMap::default(), woken: HashSet::default() }
    }

    fn notice(&mut self, state: &State) {
        self.known.retain(|name, node| state.node(name) == Some(node));
        for (node, _) in state.known_nodes() {
            if !self.known.contains_key(&node.name) {
                self.known.insert(node.name.clone(), node.clone());
                self.recent.insert(node.name.clone(), NEW_FOR);
                self.woken.clear();
            }
        }
    }

    /// As many pods as the new nodes have room for, in their order of service.
    fn due(&mut self, state: &State) -> Vec<(ObjectRef, Version)> {
        let entries = self.recent.keys().filter_map(|name| state.site(name));
        let mut sites: Vec<(&Node, Load)> = entries.map(|(node, load)| (node, load.clone())).collect();
        self.recent.retain(|_, periods| {
            *periods -= 1;
            *periods > 0
        });
        if sites.is_empty() {
            return Vec::new();
        }
        let overlooked = |pod: &&Asker| {
            let uid = &pod.object.uid;
            // A pod with Holds is being bound, and a patch would fail its Binding.
            let idle = pod.can_be_served() && state.holds.gained_at(uid).is_none();
            idle && pod.last_try == LastTry::Elsewhere && !self.woken.contains(uid)
        };
        let mut pods: Vec<&Asker> = state.pods.askers().filter(overlooked).collect();
        pods.sort_by_cached_key(|pod| pod.rank());
        // For each shape, how many of the sites have proved useless.
        let mut tried = HashMap::default();
        pods.retain(|Asker { shape, .. }| {
            let at = tried.entry(Arc::as_ptr(shape)).or_insert(0);
            while let Some((node, load)) = sites.get_mut(*at) {
                if shape.constraints.allow(node) && state.check_fit(&shape.requests, node, load).is_ok() {
                    load.add(&shape.requests);
                    return true;
                }
                *at += 1;
            }
            false
        });
        self.woken.extend(pods.iter().map(|pod| pod.object.uid.clone()));
        pods.into_iter().map(|pod| (pod.object.clone(), pod.version)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_pod_that_a_new_node_suits_is_woken_once_and_a_nodeful_at_a_time() {
        let mut state = State::new(Some(Default::default()));
        let node = |name: &str| {
            let node = json!({"metadata": {"name": name}, "status": {"allocatable": {"cpu": 4, "pods": 110}}});
            serde_json::from_value(node).unwrap()
        };
        for (name, cpu, refusal) in [("a", 3, ""), ("b", 3, ""), ("huge", 5, ""), ("in-line", 1, "berth: full")] {
            let pod = json!({
                "metadata": {"name": name, "uid": name},
                "spec": {"containers": [{"resources": {"limits": {"berth.dev/p": 1, "cpu": cpu}}}]},
                "status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": refusal}]},
            });
            state.edit().apply_pod(&serde_json::from_value(pod).unwrap());
        }
        state.edit().apply_node(node("old"));
        let mut arrivals = Arrivals::new(&state);
        arrivals.notice(&state);
        assert!(arrivals.due(&state).is_empty());

        state.edit().apply_node(node("new"));
        arrivals.notice(&state);
        let mut round = || arrivals.due(&state).iter().map(|(pod, _)| pod.name.as_str()).collect::<String>();
        assert_eq!([round(), round(), round()], ["a", "b", ""]);
    }
}
