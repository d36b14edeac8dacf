//! Each race that the protocol must close, forced to happen: a proxy holds one replica's request
//! while another replica acts. The tests make the scheduler's calls themselves.

mod assigning;
mod binding;
mod evictions;
mod leaders;
mod limits;
mod refusals;
mod sharing;
mod watches;

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard, OnceCell};

use crate::faults::witness::Witness;
use crate::faults::{Proxied, admitted, bare_sandbox};
use crate::support::proxy::{Fault, Stall};
use crate::support::*;

/// Two nodes, `n1` and `n2`, and one pool, with no Berth yet.
struct Scene {
    lab: Lab,
    pool: Value,
    witness: Witness,
    /// One scene's leader would tidy up after another's replicas, so they take turns.
    _turn: MutexGuard<'static, ()>,
}

async fn sandbox() -> Arc<Sandbox> {
    static SANDBOX: OnceCell<Arc<Sandbox>> = OnceCell::const_new();
    SANDBOX.get_or_init(bare_sandbox).await.clone()
}

impl Scene {
    async fn new(spec: Value) -> Self {
        static TURN: Mutex<()> = Mutex::const_new(());
        let _turn = TURN.lock().await;
        let lab = Lab::on(sandbox().await).await;
        tokio::join!(lab.node("n1", json!({})), lab.node("n2", json!({})));
        let (witness, pool) = tokio::join!(Witness::start(&lab), lab.pool("p", spec));
        witness.judge(&pool);
        Self { lab, pool, witness, _turn }
    }

    async fn leader(&self) -> Proxied {
        let leader = Proxied::start(&self.lab, |_| {}).await;
        until("the replica to lead", || async { leader.leads().await.then_some(()) }).await;
        leader
    }

    /// A replica that never gets the Lease, and so does only what it is asked to.
    async fn follower(&self) -> Proxied {
        Proxied::start(&self.lab, |proxy| proxy.always("GET /leases/", Fault::Refuse(503))).await
    }

    async fn followers(&self) -> (Proxied, Proxied) {
        tokio::join!(self.follower(), self.follower())
    }

    async fn create(&self, pod: Value) -> Value {
        self.lab.create(admitted(pod, "none")).await
    }

    /// A pod that asks for one unit.
    async fn pod(&self, pod: &str) -> Value {
        self.create(self.lab.pod_asking(pod, &[(&self.pool, 1)], json!({}))).await
    }

    async fn remove(&self, pod: &Value) {
        self.lab.api.delete_with(pod, json!({"gracePeriodSeconds": 0})).await.unwrap();
    }

    async fn bind(&self, through: &Proxied, pod: &Value, node: &str) -> Result<(), String> {
        let reply = self.lab.extender(&through.replica).post("/bind", &binding(pod, &self.lab.unique(node))).await;
        match text(&reply["Error"]) {
            "" => Ok(()),
            error => Err(error.into()),
        }
    }

    /// Whether the pod passes on this node, the only one offered.
    async fn passes(&self, through: &Proxied, pod: &Value, node: &str) -> bool {
        let request = json!({"Pod": pod, "NodeNames": [self.lab.unique(node)]});
        self.lab.extender(&through.replica).post("/filter", &request).await["NodeNames"][0].is_string()
    }

    /// Tries again after a failure, as the scheduler would. Returns the pod's devices.
    async fn insist(&self, through: &Proxied, pod: &Value, node: &str) -> String {
        until(&format!("{} to be bound", name(pod)), || async { self.bind(through, pod, node).await.ok() }).await;
        self.devices(pod).await
    }

    /// Empty while the pod is not bound.
    async fn devices(&self, pod: &Value) -> String {
        devices(&self.lab.reread(pod).await, &self.pool).into()
    }

    /// For a proxy: a change to one of the pool's Holds.
    fn hold_patch(&self) -> String {
        format!("PATCH /holds/{}.", name(&self.pool))
    }

    async fn until_metric(&self, of: &Proxied, gauge: &str, value: u32) {
        let series = format!("berth_pool_{gauge}_units{{pool=\"{}\"", name(&self.pool));
        let reads = || async { (metric(&of.replica, &series).await == f64::from(value)).then_some(()) };
        until(&format!("{series}}} to be {value}"), reads).await;
    }

    /// The checker found nothing wrong at any time, and this many Holds are left.
    async fn assert_sound(&self, holds: usize) {
        self.lab.until_holds(&self.pool, holds).await;
        self.witness.verdict(&self.lab).await.unwrap();
    }
}
