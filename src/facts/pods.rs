//! The pods that have not finished: what each bound one takes of its node, and who asks for units.

use std::collections::VecDeque;
use std::sync::Arc;

use super::asker::Asker;
use super::{Change, Facts};
use crate::Name;
use crate::api::meta::Version;
use crate::api::reading::short_host;
use crate::api::selector::Labels;
use crate::hash::{HashMap, HashSet, hash_of};
use crate::model::interner::Interner;
use crate::model::pod::Pod;
use crate::model::resources::{Resources, requests_with};
use crate::model::shape::Shape;

/// Enough to outlast the binds that were under way when they ended.
const NEVER_BOUND_KEPT: usize = 512;

/// Unfinished pods, by UID.
#[derive(Default)]
pub struct Pods {
    residents: HashMap<Name, Resident>,
    askers: HashMap<Name, Box<Asker>>,
    preemptors: HashSet<Name>,
    shapes: Interner<Shape>,
    requests: Interner<Resources>,
    /// The last few askers that ended unbound, the newest last.
    never_bound: VecDeque<Name>,
    /// The newest version that the watch has delivered.
    watched: Version,
}

#[derive(PartialEq)]
struct Resident {
    node: Name,
    namespace: Name,
    /// Of its host name, which takes less room; 0 if that is its node's.
    host_hash: u64,
    requests: Arc<Resources>,
}

impl Pods {
    pub fn get(&self, uid: &str) -> Option<&Asker> {
        self.askers.get(uid).map(Box::as_ref)
    }

    pub fn was_never_bound(&self, uid: &str) -> bool {
        self.never_bound.iter().any(|each| each == uid)
    }

    /// Of these host names, those of bound pods, each with such a pod's namespace. It looks at every pod.
    pub fn namespaces_of<'a>(&'a self, hosts: impl Iterator<Item = &'a Name>) -> HashMap<&'a Name, &'a Name> {
        let wanted: HashMap<u64, &Name> = hosts.map(|host| (hash_of(host), host)).collect();
        let residents = self.residents.values().take_while(|_| !wanted.is_empty());
        residents.filter_map(|pod| Some((*wanted.get(&pod.host_hash)?, &pod.namespace))).collect()
    }

    /// The pods for which holders are being evicted.
    pub fn preemptors(&self) -> impl Iterator<Item = &Asker> {
        self.preemptors.iter().filter_map(|uid| self.get(uid))
    }

    pub fn askers(&self) -> impl Iterator<Item = &Asker> {
        self.askers.values().map(Box::as_ref)
    }
}

impl Facts {
    /// From the watch.
    pub fn apply_pod(&mut self, pod: &Pod) {
        let (uid, version) = (&pod.metadata.uid, pod.metadata.resource_version);
        if pod.is_finished() {
            if !pod.is_served() {
                self.note_if_it_waited(uid);
            }
            return self.forget_pod(uid, version);
        }
        self.pods.watched = self.pods.watched.max(version);
        let requests = requests_with(pod, self.resizes);
        let node = self.node_name(&pod.spec.node_name);
        let resident = (!node.is_empty()).then(|| Resident {
            node,
            namespace: pod.metadata.namespace.clone(),
            host_hash: match pod.other_host() {
                Some("") => 0,
                other => hash_of(short_host(other.unwrap_or(&pod.metadata.name))),
            },
            requests: self.pods.requests.intern(Resources::from_list(&requests)),
        });
        self.set_resident(uid, resident);
        self.set_asker(pod, Shape::with_requests(pod, &requests));
        if self.pods.askers.contains_key(uid) {
            self.forced.observe(pod);
        }
    }

    pub fn labels_for_history(&self, pod: &Pod) -> Labels {
        let labels =
            self.history_labels.iter().filter_map(|key| Some((key.clone(), pod.metadata.labels.get(key)?.clone())));
        labels.filter(|(_, value)| !value.is_empty()).collect()
    }

    /// From the scheduler or a direct read, either of which may be ahead of the watch.
    pub fn observe_pod(&mut self, pod: &Pod, shape: &Shape) {
        // Only the watch removes pods, so one that it may have removed already must stay out.
        let version = pod.metadata.resource_version;
        if version > self.pods.watched && self.pods.get(&pod.metadata.uid).is_none_or(|known| known.version < version) {
            self.set_asker(pod, shape.clone());
        }
    }

    /// From the watch, which has shown every earlier version of the pod.
    pub fn remove_pod(&mut self, uid: &Name, version: Version) {
        if self.pods.get(uid).is_some_and(|pod| !pod.is_bound()) {
            if self.pods.never_bound.len() == NEVER_BOUND_KEPT {
                self.pods.never_bound.pop_front();
            }
            self.pods.never_bound.push_back(uid.clone());
        }
        self.note_if_it_waited(uid);
        self.forget_pod(uid, version);
    }

    fn forget_pod(&mut self, uid: &Name, version: Version) {
        self.pods.watched = self.pods.watched.max(version);
        self.set_resident(uid, None);
        self.follow_companion(uid, None);
        self.pods.preemptors.remove(uid);
        if let Some(asker) = self.pods.askers.remove(uid) {
            self.remember_host(&asker);
            self.note(Change::Asker(uid.clone()));
            self.follow_member(&asker, Some(&asker));
            self.follow_owned(Some(&asker), None);
            self.note(Change::Pod(asker.object));
        }
    }

    /// Drops the pods that a list at `version` did not contain.
    pub fn retain_pods(&mut self, version: Version, listed: impl Fn(&str) -> bool) {
        let askers = self.pods.askers.iter().filter(|(_, asker)| asker.version <= version).map(|(uid, _)| uid);
        let gone: Vec<Name> = askers
            .chain(self.pods.residents.keys())
            .chain(self.companions())
            .filter(|uid| !listed(uid))
            .cloned()
            .collect();
        gone.iter().for_each(|uid| self.forget_pod(uid, version));
        self.pods.watched = version;
    }

    fn set_resident(&mut self, uid: &Name, resident: Option<Resident>) {
        if self.pods.residents.get(uid) == resident.as_ref() {
            return;
        }
        if let Some(old) = self.pods.residents.remove(uid) {
            self.nodes.entry(old.node.clone()).or_default().load.remove(&old.requests);
            self.drop_node_if_unused(&old.node);
            self.note(Change::Load);
        }
        if let Some(new) = resident {
            self.nodes.entry(new.node.clone()).or_default().load.add(&new.requests);
            self.pods.residents.insert(uid.clone(), new);
        }
    }

    /// Its Workload has changed its rank.
    pub(super) fn revise_pod(&mut self, pod: Asker) {
        let old = self.pods.askers.insert(pod.object.uid.clone(), Box::new(pod.clone()));
        self.note(Change::Asker(pod.object.uid.clone()));
        self.follow_member(&pod, old.as_deref());
    }

    fn set_asker(&mut self, pod: &Pod, shape: Shape) {
        let uid = &pod.metadata.uid;
        let known = self.pods.get(uid);
        if known.is_none() && shape.asks_nothing() {
            return self.follow_companion(uid, shape.gang.as_ref().map(|_| pod));
        } else if known.is_some_and(|known| known.version > pod.metadata.resource_version) {
            return;
        }
        let mut asker = Asker::new(pod, self.pods.shapes.intern(shape));
        asker.labels = self.labels_for_history(pod);
        if asker.shape.is_nodeless() && !asker.is_bound() {
            asker.wants_of_a_node =
                Some(self.pods.shapes.intern(Shape::on_a_node(pod, &requests_with(pod, self.resizes))));
        }
        if let Some(known) = self.pods.get(uid) {
            (asker.is_granted, asker.asked_at) = (known.is_granted, known.asked_at.min(asker.created));
            asker.priority = if known.is_granted { known.priority } else { asker.priority };
        }
        let old = self.pods.askers.insert(uid.clone(), Box::new(asker.clone()));
        let old = old.as_deref();
        if asker.preempting_on.is_some() {
            self.pods.preemptors.insert(uid.clone());
        } else {
            self.pods.preemptors.remove(uid);
        }

        self.note(Change::Asker(uid.clone()));
        self.follow_member(&asker, old);
        self.follow_owned(old, Some(&asker));
        if asker.terminating && old.is_some_and(|old| !old.terminating) {
            self.pools_of(&asker.shape).iter().for_each(|pool| self.note_room(pool, false));
        }
        if old.is_some_and(|old| old.shape.given_back != asker.shape.given_back) {
            self.remember_host(&asker);
            self.pools_of(&asker.shape).iter().for_each(|pool| self.note_room(pool, false));
        }
        let same = |old: &Asker| {
            old.node == asker.node
                && old.assigned_at == asker.assigned_at
                && old.preempting_on == asker.preempting_on
                && old.terminating == asker.terminating
                && old.shape == asker.shape
        };
        if !old.is_some_and(same) {
            self.note(Change::Pod(asker.object));
        }
    }
}
