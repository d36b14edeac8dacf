//! Takes a pod's units, then binds it: all of them, or none.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;
use tracing::{info, warn};

use super::Setback;
use super::clear::Patience;
use super::gates::Gate;
use crate::Name;
use crate::api::hold::HolderKind;
use crate::cluster::meta::ObjectRef;
use crate::cluster::pod::Pod;
use crate::cluster::rest::{NODES, PODS};
use crate::fit::node::Node;
use crate::pools::Allocator;
use crate::pools::decide::reserve::{HoldWrite, Reservation};
use crate::pools::state::State;
use crate::pools::state::pods::Asker;
use crate::pools::state::shape::Shape;

impl Allocator {
    /// Succeeds if the pod ends up on `node`, whether by this call or an earlier one.
    pub async fn bind(&self, pod: &ObjectRef, node: &Name) -> Result<(), Setback> {
        let _own = self.gates.enter(vec![Gate::Pod { uid: pod.uid.clone() }]).await;
        let outcome = self.keep_trying(pod, |first| self.try_bind(pod, node, first)).await;
        if let Err(setback) = &outcome {
            info!(%pod, %node, "not bound: {setback}");
            let mut backed_out = self.back_out(pod).await;
            if backed_out.as_ref().is_err_and(Setback::is_worth_retrying) {
                backed_out = self.back_out(pod).await;
            }
            if let Err(error) = backed_out {
                warn!(%pod, "its units stay taken until the leader can clear them: {error}");
            }
        }
        self.store.update(|state| state.end_bind(&pod.uid, (&outcome).into(), Instant::now()));
        self.metrics.binds.with_label_values(&[if outcome.is_ok() { "bound" } else { "failed" }]).inc();
        outcome
    }

    async fn try_bind(&self, pod: &ObjectRef, node: &Name, first: bool) -> Result<(), Setback> {
        let cached = self.store.read(|state| state.pods.get(&pod.uid).filter(|_| first).cloned());
        let asker = match cached {
            Some(asker) => asker,
            None => self.read_asker(pod).await?,
        };
        if asker.object != *pod {
            return Err(Setback::Refused(format!("the UID belongs to pod {}", asker.object)));
        } else if asker.node == *node {
            return Ok(());
        } else if asker.is_bound() {
            return Err(Setback::Refused(format!("the pod is already bound to {}", asker.node)));
        } else if asker.terminating {
            return Err(Setback::Refused("the pod is being deleted".into()));
        }
        // A Hold never moves between nodes: the binder that took it may yet succeed there.
        if self.store.read(|state| state.holds.of_user(&pod.uid).any(|(_, hold)| hold.spec.node_name != *node)) {
            self.clear_tickets(pod, Patience::None).await?;
            return Err(Setback::Outdated("an earlier try had taken units for another node".into()));
        }
        if self.store.read(|state| state.node(node).is_none())
            && self.context.rest.get::<Node>(NODES.one("", node)).await?.is_some()
        {
            return Err(Setback::Outdated(format!("node {node} is not in the cache yet")));
        }

        let reservation = self.take_tickets(&asker, node).await?;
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
        self.context.rest.create::<IgnoredAny>(PODS.one(&pod.namespace, &pod.name).join("binding"), &binding).await?;
        self.report(&asker, node, &reservation);
        Ok(())
    }

    async fn read_asker(&self, pod: &ObjectRef) -> Result<Asker, Setback> {
        let found: Option<Pod> = self.context.rest.get(PODS.one(&pod.namespace, &pod.name)).await?;
        let found = found
            .filter(|found| found.metadata.uid == pod.uid && !(found.is_finished() && found.spec.node_name.is_empty()));
        let found = found.ok_or_else(|| Setback::Refused(format!("pod {pod} with that UID is gone or has ended")))?;
        Ok(Asker::new(&found, Arc::new(Shape::of(&found))))
    }

    async fn take_tickets(&self, asker: &Asker, node: &Name) -> Result<Reservation, Setback> {
        let shape = &asker.shape;
        let mut gates: Vec<Gate> =
            shape.claims.iter().map(|name| Gate::Claim((shape.namespace.clone(), name.clone()))).collect();
        self.store.read(|state| {
            let per_host =
                shape.units.iter().filter(|(pool, _)| state.pools.get(pool).is_some_and(|pool| pool.is_per_host()));
            gates.extend(per_host.map(|(pool, _)| Gate::Host { pool: pool.clone(), node: node.clone() }));
        });
        let _shared = self.gates.enter(gates).await;
        self.commit(|state| state.reserve_for_pod(&asker.object, shape, node, Instant::now()), Some(&asker.object))
            .await
    }

    /// Makes a reservation, writes its Holds, checks them, then writes the status of its Claims.
    pub(super) async fn commit(
        &self,
        reserve: impl FnOnce(&mut State) -> Result<Reservation, String>,
        pod: Option<&ObjectRef>,
    ) -> Result<Reservation, Setback> {
        let reserved = self.store.update(|state| reserve(state).map(|made| (state.editions(&made), made)));
        let (editions, mut reservation) = reserved.map_err(Setback::Refused)?;
        for write in &mut reservation.claims {
            match self.protect_claim(&write.seen).await {
                Ok(protected) => write.seen = protected,
                Err(setback) => {
                    self.withdraw(&reservation.holds);
                    return Err(setback);
                }
            }
        }
        self.write_holds(&reservation.holds).await?;
        let own = |write: &HoldWrite| matches!(write, HoldWrite::Create(hold) if hold.holder_kind == HolderKind::Pod);
        let unhurried = reservation.claims.is_empty() && reservation.holds.iter().all(own);
        for edition in &editions {
            self.confirm(edition, unhurried).await?;
        }
        for audit in &reservation.audits {
            self.audit(audit, &reservation.holds).await?;
        }
        for write in &reservation.claims {
            self.commit_claim(write, pod).await?;
        }
        Ok(reservation)
    }

    /// Returns whatever a failed bind took. If the pod turns out to be bound, its units stay.
    async fn back_out(&self, pod: &ObjectRef) -> Result<(), Setback> {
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
            let _gate = self.enter_claim(claim).await;
            self.clear_claim(claim, Patience::None).await?;
        }
        Ok(())
    }

    fn report(&self, asker: &Asker, node: &Name, reservation: &Reservation) {
        let waited = jiff::Timestamp::now().duration_since(asker.created).as_secs_f64().max(0.0);
        let mut given = Vec::new();
        for (pool, devices) in &reservation.devices {
            self.metrics.wait.with_label_values(&[pool, &asker.object.namespace]).observe(waited);
            given.push(format!("{} of pool {pool}", devices.join(",")));
        }
        let given = given.join(" and ");
        info!(pod = %asker.object, %node, units = given, "bound");
        if !given.is_empty() {
            self.context.events.routine(PODS, &asker.object, "Allocated", format!("Given {given} on {node}"));
        }
    }
}
