//! Takes a pod's units, all of them or none, then binds it or lifts its gate.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;

use super::Ledger;
use super::LedgerError;
use super::clear::Patience;
use super::locks::Lock;
use super::parameters;
use crate::Name;
use crate::api::hold::{AskRecord, HoldSpec, HoldTerms, HolderKind};
use crate::api::keys::{ASSIGN_GATE, ASSIGNED_AT, GANG_RUN};
use crate::api::meta::ObjectRef;
use crate::api::path::{NODES, PODS};
use crate::dispatch::State;
use crate::dispatch::tickets::{HoldWrite, Reservation};
use crate::facts::asker::Asker;
use crate::model::node::Node;
use crate::model::pod::{NodeTerms, Pod};
use crate::model::shape::Shape;

impl Ledger {
    /// One try. With no `node`, the pod gets its units before scheduling. `None` if it had them already.
    /// The caller has taken the pod's lock.
    pub async fn try_serve(
        &self,
        pod: &ObjectRef,
        node: Option<&Name>,
        first: bool,
    ) -> Result<Option<(Asker, Reservation)>, LedgerError> {
        let cached = self.store.read(|state| state.pods.get(&pod.uid).filter(|_| first).cloned());
        let asker = match cached {
            Some(asker) => asker,
            None => self.read_asker(pod).await?,
        };
        if asker.object != *pod {
            return Err(LedgerError::Refused(format!("the UID belongs to pod {}", asker.object)));
        } else if node.map_or(asker.is_served(), |node| asker.node == *node) {
            return Ok(None);
        } else if asker.is_bound() {
            return Err(LedgerError::Refused(format!("the pod is already bound to {}", asker.node)));
        } else if asker.terminating {
            return Err(LedgerError::Refused("the pod is being deleted".into()));
        }
        // A scheduler that sends Berth every pod also sends those that have their units.
        if let Some(node) = node.filter(|_| asker.is_served()) {
            return self.post_binding(&asker, node, &Reservation::default()).await.map(|()| None);
        } else if node.is_none() != asker.shape.is_nodeless() {
            return Err(LedgerError::Refused(format!("the pod gets its units {:?}", asker.shape.assign)));
        }
        // A Hold never moves between nodes: the binder that took it may yet succeed there.
        let here = node.map_or("", Name::as_str);
        if self.store.read(|state| state.holds.of_user(&pod.uid).any(|(_, hold)| hold.spec.node_name != here)) {
            self.clear_tickets(pod, Patience::None).await?;
            return Err(LedgerError::Outdated("an earlier try had taken units for another node".into()));
        }
        if let Some(node) = node
            && self.store.read(|state| state.node(node).is_none())
            && self.context.client.get::<Node>(NODES.one("", node)).await?.is_some()
        {
            return Err(LedgerError::Outdated(format!("node {node} is not in the cache yet")));
        }
        let parameters = self.parameters_for_pod(&asker.shape).await?;
        let mut reservation = self.take_tickets(&asker, node).await?;
        let told =
            self.store.read(|state| parameters::annotations(state, &asker.shape, &reservation, parameters, here));
        reservation.annotations.extend(told);
        match node {
            Some(node) => self.post_binding(&asker, node, &reservation).await?,
            None => self.lift_gate(&asker, &reservation).await?,
        }
        Ok(Some((asker, reservation)))
    }

    async fn post_binding(&self, asker: &Asker, node: &Name, reservation: &Reservation) -> Result<(), LedgerError> {
        let pod = &asker.object;
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {
                "name": pod.name,
                "uid": pod.uid,
                "resourceVersion": asker.version,
                "annotations": reservation.annotations,
            },
            "target": {"apiVersion": "v1", "kind": "Node", "name": node},
        });
        self.context.client.create::<IgnoredAny>(PODS.one(&pod.namespace, &pod.name).join("binding"), &binding).await?;
        Ok(())
    }

    /// This one patch has the Binding's place in the rules.
    async fn lift_gate(&self, asker: &Asker, reservation: &Reservation) -> Result<(), LedgerError> {
        let pod = &asker.object;
        let mut patch = json!({
            "metadata": {"uid": pod.uid, "resourceVersion": asker.version, "annotations": reservation.annotations},
            "spec": {"schedulingGates": [{"name": ASSIGN_GATE, "$patch": "delete"}]},
        });
        patch["metadata"]["annotations"][ASSIGNED_AT] = json!(crate::clock::now());
        if !reservation.nodes.is_empty() {
            // The cache does not keep its terms. If they have changed since, the patch fails.
            let own = self.read_pod(pod).await?.spec.affinity.node_affinity.required;
            let required = NodeTerms::narrowed(own, &reservation.nodes);
            patch["spec"]["affinity"] =
                json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
        }
        Ok(self.context.client.merge_lists(PODS.one(&pod.namespace, &pod.name), &patch).await?)
    }

    async fn read_asker(&self, pod: &ObjectRef) -> Result<Asker, LedgerError> {
        let found = self.read_pod(pod).await?;
        let mut asker = Asker::new(&found, Arc::new(Shape::of(&found)));
        self.store.read(|state| {
            asker.labels = state.labels_for_history(&found);
            if let Some(known) = state.pods.get(&pod.uid) {
                (asker.asked_at, asker.priority) = (known.asked_at, known.priority);
            }
        });
        Ok(asker)
    }

    async fn read_pod(&self, pod: &ObjectRef) -> Result<Pod, LedgerError> {
        let found: Option<Pod> = self.context.client.get(PODS.one(&pod.namespace, &pod.name)).await?;
        let found = found
            .filter(|found| found.metadata.uid == pod.uid && !(found.is_finished() && found.spec.node_name.is_empty()));
        found.ok_or_else(|| LedgerError::Refused(format!("pod {pod} with that UID is gone or has ended")))
    }

    async fn take_tickets(&self, asker: &Asker, node: Option<&Name>) -> Result<Reservation, LedgerError> {
        let shape = &asker.shape;
        let mut locks: Vec<Lock> =
            shape.claims.iter().map(|name| Lock::Claim((shape.namespace.clone(), name.clone()))).collect();
        self.store.read(|state| {
            let per_host =
                shape.all_units().filter(|(pool, _)| state.pools.get(pool).is_some_and(|pool| pool.is_per_host()));
            locks.extend(per_host.filter_map(|(pool, _)| Some(Lock::Host { pool: pool.clone(), node: node?.clone() })));
        });
        let _queued = self.joiners.queue(&asker.object, shape);
        let _shared = self.locks.take(locks).await;
        let node = node.map(Name::as_str);
        self.commit(|state| state.reserve_for_pod(&asker.object, shape, node, Instant::now()), Some(asker)).await
    }

    /// Makes a reservation, writes its Holds, checks them, then writes the status of its Claims.
    pub async fn commit(
        &self,
        reserve: impl FnOnce(&mut State) -> Result<Reservation, String>,
        pod: Option<&Asker>,
    ) -> Result<Reservation, LedgerError> {
        let reserved = self.store.update(|state| reserve(state).map(|made| (state.generations(&made), made)));
        let (generations, mut reservation) = reserved.map_err(LedgerError::Refused)?;
        for write in &mut reservation.claims {
            match self.protect_claim(&write.seen).await {
                Ok(protected) => write.seen = protected,
                Err(error) => {
                    self.withdraw(&reservation.holds);
                    return Err(error);
                }
            }
        }
        let terms = |hold: &HoldSpec| terms_of(pod, &reservation, hold);
        let written = self.write_holds(&reservation.holds, ask_of(pod, &reservation), terms).await?;
        let own = |write: &HoldWrite| matches!(write, HoldWrite::Create(hold) if hold.holder_kind == HolderKind::Pod);
        let unhurried = reservation.claims.is_empty() && reservation.holds.iter().all(own);
        for generation in &generations {
            self.confirm(generation, unhurried).await?;
        }
        self.audit(&reservation, written).await?;
        for write in &reservation.claims {
            self.commit_claim(write, pod.map(|pod| &pod.object)).await?;
        }
        Ok(reservation)
    }

    /// Returns whatever a failed bind took. If the pod turns out to be served, its units stay.
    pub async fn back_out(&self, pod: &ObjectRef) -> Result<(), LedgerError> {
        self.clear_tickets(pod, Patience::None).await?;
        let claims: Vec<ObjectRef> = self.store.read(|state| {
            let Some(shape) = state.pods.get(&pod.uid).map(|asker| &asker.shape) else { return Vec::new() };
            shape
                .claims
                .iter()
                .filter_map(|name| Some(state.claims.get(&shape.namespace, name)?.metadata.to_ref()))
                .collect()
        });
        for claim in &claims {
            let _lock = self.lock_claim(claim).await;
            self.clear_claim(claim, Patience::None).await?;
        }
        Ok(())
    }
}

/// Without a pod, it is an Immediate Claim that asks.
fn ask_of(pod: Option<&Asker>, reservation: &Reservation) -> AskRecord {
    let of_pod = |pod: &Asker| (pod.asked_at, pod.object.namespace.clone(), pod.priority);
    let of_claim =
        reservation.claims.first().map(|write| (write.seen.in_line_since(), write.seen.metadata.namespace.clone(), 0));
    let (at, namespace, priority) = pod.map(of_pod).or(of_claim).unwrap_or_default();
    let labels = pod.map(|pod| pod.labels.clone()).unwrap_or_default();
    AskRecord { at, namespace, priority, units: 0, cause: Some(reservation.cause), terms: None, labels }
}

fn terms_of(pod: Option<&Asker>, reservation: &Reservation, hold: &HoldSpec) -> HoldTerms {
    let claim = reservation.claims.iter().map(|write| &write.seen).find(|claim| claim.metadata.uid == hold.holder.uid);
    let (shape, run) = (pod.map(|pod| &pod.shape), reservation.annotations.get(GANG_RUN));
    let selector = claim.map(|claim| claim.spec.selector.trim()).or(shape.map(|shape| shape.selector_of(&hold.pool)));
    let booking = claim.filter(|claim| claim.spec.not_before.is_some());
    HoldTerms {
        gang: run.and_then(|note| note.split('/').next()).unwrap_or_default().into(),
        selector: selector.unwrap_or_default().into(),
        limit: claim.map_or(shape.and_then(|shape| shape.hold_seconds), |claim| claim.firm_seconds()),
        grace: shape.map(|shape| shape.grace_seconds),
        booked_at: booking.and_then(|claim| claim.metadata.creation_timestamp).map(|made| made.as_second()),
        never_preempts: pod.is_some_and(|pod| !pod.may_preempt),
    }
}
