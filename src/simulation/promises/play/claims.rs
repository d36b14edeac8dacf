//! Plays Claims, loans and bookings.

use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::super::record::{Asker, KEPT_PREFIX, NEVER};
use super::super::workload::Claim;
use super::objects::{BERTH, object, set};
use super::{Cluster, Player, seconds};

impl<C: Cluster> Player<'_, C> {
    pub(super) async fn claim(&self, claim: &Claim) {
        let mode = if claim.for_pods || claim.idles > 0 { "WaitForFirstConsumer" } else { "Immediate" };
        let mut spec = json!({"pool": claim.pool, "count": claim.count.max(1), "allocationMode": mode});
        let begins = Timestamp::from_second(self.cluster.now().as_second() + i64::from(claim.ahead)).ok();
        let is_booking = claim.ahead > 0 && claim.limit > 0;
        let repeat = (is_booking && claim.every > 0).then(|| json!({"schedule": format!("*/{} * * * *", claim.every)}));
        let optional = [
            ("same", json!(claim.same.then_some(["bench"]))),
            ("repeat", json!(repeat)),
            ("lapseSeconds", json!(is_booking.then_some(claim.lapses))),
            ("selector", json!((!claim.model.is_empty()).then(|| format!("model={}", claim.model)))),
            ("holdSeconds", json!(claim.limit)),
            ("borrower", json!(claim.loan.then(|| self.cluster.user()))),
            ("notBefore", json!(begins.filter(|_| is_booking))),
        ];
        set(&mut spec, optional);
        let object = object(BERTH, "Claim", &claim.namespace, &claim.name, "spec", spec);
        if let Err(refusal) = self.admit(&object).await {
            let at = self.time();
            return self.journal.record.lock().refusals.push((at, format!("{} is refused: {refusal}", claim.name)));
        }
        if repeat.is_some() {
            sleep(seconds(claim.ahead + claim.kept)).await;
            self.cluster.delete(&object).await;
            sleep(seconds(1)).await;
            return self.delete_claims(&claim.namespace, |time| time.made_for == claim.name).await;
        }
        let edit = async |after, spec| {
            sleep(seconds(after)).await;
            let _up = self.berth.read().await;
            self.cluster.patch(&object, json!({"spec": spec})).await;
        };
        if claim.idles > 0 {
            edit(claim.idles, json!({"allocationMode": "Immediate"})).await;
        }
        if !claim.for_pods {
            self.journal.until(&claim.name, |claim| claim.started.min(claim.ended) < NEVER).await;
        }
        let extension = async {
            if claim.extends > 0 && claim.limit > 0 && claim.limit / 2 < claim.kept {
                edit(claim.limit / 2, json!({"holdSeconds": claim.limit + claim.extends})).await;
            }
        };
        futures::join!(extension, sleep(seconds(claim.kept)));
        if claim.called_in {
            self.cluster.patch(&object, json!({"metadata": {"annotations": {"berth.dev/end-reason": "needed"}}})).await;
            self.journal.until(&claim.name, |claim| claim.stopped < NEVER).await;
        }
        self.cluster.delete(&object).await;
        self.journal.until(&claim.name, |claim| claim.ended < NEVER).await;
    }

    /// As `berth borrow` does with an ask of two pools.
    pub(super) async fn borrow_both(&self, loan: &Claim) {
        let asks = Vec::from_iter(
            [(&loan.pool, &loan.count)].into_iter().chain(&loan.with).map(|(pool, count)| (pool, *count.max(&1))),
        );
        let ask = Vec::from_iter(asks.iter().map(|(pool, count)| format!("{pool}={count}"))).join(if loan.either {
            "|"
        } else {
            ","
        });
        let mut parts = Vec::new();
        for (pool, count) in asks {
            let (name, whole) = (format!("{}-{pool}", loan.name), json!({"name": loan.name, "ask": ask}));
            let mut spec = json!({"pool": pool, "count": count, "allocationMode": "Immediate", "partOf": whole});
            set(&mut spec, [("holdSeconds", json!(loan.limit)), ("borrower", json!(self.cluster.user()))]);
            set(&mut spec, [("same", json!(loan.same.then_some(["bench"])))]);
            let part = object(BERTH, "Claim", &loan.namespace, &name, "spec", spec);
            self.admit(&part).await.unwrap();
            parts.push((name, part));
        }
        let starts = parts.iter().map(|(name, _)| Box::pin(self.journal.until(name, |part| part.started < NEVER)));
        if loan.either {
            let ((), first, _) = futures::future::select_all(starts).await;
            self.cluster.delete(&parts[1 - first].1).await;
        } else {
            join_all(starts).await;
        }
        sleep(seconds(loan.kept)).await;
        for (name, part) in &parts {
            if self.journal.record.lock().askers.get(name).is_none_or(|part| part.ended == NEVER) {
                self.cluster.delete(part).await;
            }
            self.journal.until(name, |part| part.ended < NEVER).await;
        }
    }

    /// Those that Berth has made, as their users or the garbage collector would.
    pub(super) async fn delete_claims(&self, namespace: &str, is_meant: impl Fn(&Asker) -> bool) {
        let is_left = |claim: &&Asker| claim.is_claim && claim.ended == NEVER && is_meant(claim);
        let names =
            Vec::from_iter(self.journal.record.lock().askers.values().filter(is_left).map(|it| it.name.clone()));
        for name in names {
            let claim = object(BERTH, "Claim", namespace, name.trim_start_matches(KEPT_PREFIX), "spec", Value::Null);
            self.cluster.delete(&claim).await;
            self.journal.until(&name, |claim| claim.ended < NEVER).await;
        }
    }
}
