//! The [`State`] behind its lock, and the watches that feed it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::state::{Change, Namespace, State};
use crate::Name;
use crate::api::selector::Labels;
use crate::api::{CLAIMS, Claim, HOLDS, Hold, POOL_TAINTS, POOLS, Pool, PoolTaint};
use crate::cluster::meta::Meta;
use crate::cluster::pod::Pod;
use crate::cluster::release::ServerRelease;
use crate::cluster::rest::{ApiError, NAMESPACES, NODES, PODS, Path, Rest};
use crate::cluster::undecodable;
use crate::cluster::watch::{self, Listed, Sink};
use crate::fit::node::Node;
use crate::fit::resources::Resizes;
use crate::server::Context;

/// How often the cluster's release is read, since an upgrade changes how resizes count.
const RELEASE_INTERVAL: Duration = Duration::from_secs(60);

type Subscriber = Box<dyn Fn(&Change, &State) + Send + Sync>;

/// One lock for all: a pod's asks are weighed together, and every use of it is brief.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    subscribers: RwLock<Vec<Subscriber>>,
    synced: SetOnce<()>,
}

impl Store {
    pub fn new(state: State) -> Self {
        Self(Arc::new(Shared { state: Mutex::new(state), subscribers: RwLock::default(), synced: Default::default() }))
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.0.state.lock())
    }

    pub fn update<T>(&self, update: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.state.lock();
        let result = update(&mut state);
        if state.synced {
            state.recount_changed(Instant::now());
        }
        let changes = state.take_changes();
        if state.synced {
            let subscribers = self.0.subscribers.read();
            changes.iter().for_each(|change| subscribers.iter().for_each(|subscriber| subscriber(change, &state)));
        }
        result
    }

    /// Calls `subscriber` for each change after [`Self::synced`]. It runs under the lock, so it
    /// should only queue work.
    pub fn subscribe(&self, subscriber: impl Fn(&Change, &State) + Send + Sync + 'static) {
        self.0.subscribers.write().push(Box::new(subscriber));
    }

    pub fn is_synced(&self) -> bool {
        self.0.synced.initialized()
    }

    /// Waits until every watch has delivered its first list.
    pub async fn synced(&self) {
        self.0.synced.wait().await;
    }

    /// Keeps the state current for as long as the process runs.
    pub fn follow(&self, context: &Context) {
        let (store, rest) = (self.clone(), context.rest.clone());
        context.tasks.spawn("version", async move {
            loop {
                store.read_release(&rest).await;
                tokio::time::sleep(RELEASE_INTERVAL).await;
            }
        });
        let pools = context.watch("pools", Pool::path(), self.feed::<Pool>());
        let nodes = context.watch("nodes", Node::path(), self.feed::<Node>());
        let mut checks = vec![
            context.watch("pods", Pod::path(), self.feed::<Pod>()),
            context.watch("namespaces", NamespaceObject::path(), self.feed::<NamespaceObject>()),
            context.watch("claims", Claim::path(), self.feed::<Claim>()),
            context.watch("pooltaints", PoolTaint::path(), self.feed::<PoolTaint>()),
        ];
        let holds = context.health.require("holds");
        checks.push(holds.clone());
        let follow_holds = watch::watch(context.rest.clone(), Hold::path(), self.feed::<Hold>(), holds);
        // After Pools, so that the first list has every Hold that an earlier spec left behind.
        context.tasks.spawn("holds", async move {
            pools.synced().await;
            // And after nodes, whose names the Holds then share.
            nodes.synced().await;
            follow_holds.await;
        });
        let (store, ready) = (self.clone(), context.health.require("state"));
        tokio::spawn(async move {
            for check in checks {
                check.synced().await;
            }
            store.mark_synced();
            ready.mark_synced();
        });
    }

    /// Reads the cluster once, for a command that only looks.
    pub async fn load(rest: &Rest) -> Result<Self, ApiError> {
        let store = Self::new(State::new(Some(Default::default())));
        tokio::try_join!(
            store.read_release(rest).map(Ok),
            store.list::<Pool>(rest),
            store.list::<Pod>(rest),
            store.list::<Node>(rest),
            store.list::<NamespaceObject>(rest),
            store.list::<Claim>(rest),
            store.list::<PoolTaint>(rest),
            store.list::<Hold>(rest),
        )?;
        store.mark_synced();
        store.confirm_uncounted(rest).await?;
        Ok(store)
    }

    /// The lists were of different moments. A pod that is there both before and after a list of Holds ran during it.
    async fn confirm_uncounted(&self, rest: &Rest) -> Result<(), ApiError> {
        let suspects: Vec<Name> = self.read(|state| {
            state.uncounted.all().filter(|each| !each.gaps.is_empty()).map(|each| each.pod.uid.clone()).collect()
        });
        if !suspects.is_empty() {
            tokio::try_join!(self.list::<Claim>(rest), self.list::<Hold>(rest))?;
            self.list::<Pod>(rest).await?;
            self.update(|state| {
                suspects.iter().for_each(|uid| state.settle_suspicion(uid, true, Instant::now()));
                state.plan(Instant::now());
            });
        }
        Ok(())
    }

    /// Until this succeeds, resizes count at the least that any release would make them.
    async fn read_release(&self, rest: &Rest) {
        if let Ok(Some(release)) = ServerRelease::read(rest).await {
            self.update(|state| state.resizes = Resizes::of_release(release.binary.minor));
        }
    }

    fn mark_synced(&self) {
        self.update(|state| {
            state.synced = true;
            state.recount_all(Instant::now());
            state.plan(Instant::now());
        });
        self.0.synced.set(()).ok();
    }

    async fn list<T: Tracked>(&self, rest: &Rest) -> Result<(), ApiError> {
        watch::list(rest, &T::path(), &mut self.feed::<T>()).await.map(drop)
    }

    fn feed<T>(&self) -> Feed<T> {
        Feed(self.clone(), PhantomData)
    }
}

struct Feed<T>(Store, PhantomData<fn(T)>);

/// A kind of object that the state keeps.
trait Tracked: DeserializeOwned + Send + 'static {
    /// Set for Berth's own kinds, which are reported if they do not decode.
    const KIND: &'static str = "";

    fn path() -> Path;
    fn apply(self, state: &mut State);
    fn delete(meta: &Meta, state: &mut State);
    fn retain(listed: &Listed, state: &mut State);
}

impl<T: Tracked> Sink for Feed<T> {
    type Object = T;

    fn apply(&mut self, object: T) {
        self.0.update(|state| object.apply(state));
    }

    fn reject(&mut self, object: &RawValue) {
        let object = serde_json::from_str(object.get()).unwrap_or_default();
        if let Some(object) = undecodable::decode::<T>(&object).err().filter(|_| !T::KIND.is_empty()) {
            self.0.update(|state| state.apply_undecodable(*object));
        }
    }

    fn delete(&mut self, meta: &Meta) {
        self.0.update(|state| {
            state.remove_undecodable(T::KIND, meta);
            T::delete(meta, state);
        });
    }

    fn retain(&mut self, listed: &Listed) {
        self.0.update(|state| {
            state.retain_undecodable(T::KIND, |uid| listed.contains(uid));
            T::retain(listed, state);
        });
    }
}

/// The names of the `(name, uid)` pairs that the list did not contain.
fn unlisted<'a>(listed: &Listed, known: impl Iterator<Item = (&'a Name, &'a Name)>) -> Vec<Name> {
    known.filter(|(_, uid)| !listed.contains(uid)).map(|(name, _)| name.clone()).collect()
}

impl Tracked for Pod {
    fn path() -> Path {
        PODS.all("").query("fieldSelector", "status.phase!=Succeeded,status.phase!=Failed")
    }

    fn apply(self, state: &mut State) {
        state.apply_pod(&self);
    }

    fn delete(meta: &Meta, state: &mut State) {
        state.remove_pod(&meta.uid, meta.resource_version);
    }

    fn retain(listed: &Listed, state: &mut State) {
        state.retain_pods(listed.version, |uid| listed.contains(uid));
    }
}

impl Tracked for Node {
    fn path() -> Path {
        NODES.all("")
    }

    fn apply(self, state: &mut State) {
        state.apply_node(self);
    }

    fn delete(meta: &Meta, state: &mut State) {
        state.remove_node(&meta.name);
    }

    fn retain(listed: &Listed, state: &mut State) {
        for name in unlisted(listed, state.known_nodes().map(|(node, _)| (&node.name, &node.uid))) {
            state.remove_node(&name);
        }
    }
}

#[derive(Deserialize)]
pub struct NamespaceObject {
    pub metadata: NamespaceMeta,
}

#[derive(Deserialize)]
pub struct NamespaceMeta {
    name: Name,
    uid: Name,
    #[serde(default)]
    pub labels: Labels,
}

impl Tracked for NamespaceObject {
    fn path() -> Path {
        NAMESPACES.all("")
    }

    fn apply(self, state: &mut State) {
        let NamespaceMeta { name, uid, labels } = self.metadata;
        state.apply_namespace(name, Namespace { uid, labels });
    }

    fn delete(meta: &Meta, state: &mut State) {
        state.namespaces.remove(&meta.name);
    }

    fn retain(listed: &Listed, state: &mut State) {
        state.namespaces.retain(|_, namespace| listed.contains(&namespace.uid));
    }
}

impl Tracked for Pool {
    const KIND: &'static str = POOLS.kind;

    fn path() -> Path {
        POOLS.all("")
    }

    fn apply(self, state: &mut State) {
        state.remove_undecodable(Self::KIND, &self.metadata);
        state.apply_pool(self);
    }

    fn delete(meta: &Meta, state: &mut State) {
        state.remove_pool(&meta.name);
    }

    fn retain(listed: &Listed, state: &mut State) {
        for name in unlisted(listed, state.pools.iter().map(|(name, pool)| (name, &pool.meta.uid))) {
            state.remove_pool(&name);
        }
        state.pools_listed = true;
    }
}

impl Tracked for PoolTaint {
    const KIND: &'static str = POOL_TAINTS.kind;

    fn path() -> Path {
        POOL_TAINTS.all("")
    }

    fn apply(self, state: &mut State) {
        state.remove_undecodable(Self::KIND, &self.metadata);
        state.apply_pool_taint(self);
    }

    fn delete(meta: &Meta, state: &mut State) {
        state.remove_pool_taint(&meta.name);
    }

    fn retain(listed: &Listed, state: &mut State) {
        for name in unlisted(listed, state.pool_taints.iter().map(|(name, taint)| (name, &taint.metadata.uid))) {
            state.remove_pool_taint(&name);
        }
    }
}

impl Tracked for Claim {
    const KIND: &'static str = CLAIMS.kind;

    fn path() -> Path {
        CLAIMS.all("")
    }

    fn apply(self, state: &mut State) {
        state.remove_undecodable(Self::KIND, &self.metadata);
        state.apply_claim(self, Instant::now());
    }

    fn delete(meta: &Meta, state: &mut State) {
        state.remove_claim(meta, Instant::now());
    }

    fn retain(listed: &Listed, state: &mut State) {
        state.retain_claims(listed.version, |uid| listed.contains(uid), Instant::now());
    }
}

impl Tracked for Hold {
    const KIND: &'static str = HOLDS.kind;

    fn path() -> Path {
        HOLDS.all("")
    }

    fn apply(self, state: &mut State) {
        state.remove_undecodable(Self::KIND, &self.metadata);
        state.apply_hold(self, Instant::now());
    }

    fn delete(meta: &Meta, state: &mut State) {
        state.remove_hold(&meta.name, meta.resource_version, Instant::now());
    }

    fn retain(listed: &Listed, state: &mut State) {
        state.retain_holds(listed.version, |uid| listed.contains(uid), Instant::now());
    }
}
