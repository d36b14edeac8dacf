//! The [`State`] behind its lock, and the watches that feed it.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use super::Context;
use super::feeds::GangPod;
use super::feeds::Tracked;
use crate::Name;
use crate::api::meta::Version;
use crate::api::reading::Reading;
use crate::api::{Claim, Hold, Pool, PoolTaint, Team};
use crate::cluster::client::{ApiClient, ApiError};
use crate::cluster::health::Check;
use crate::cluster::release::ServerRelease;
use crate::cluster::watch;
use crate::dispatch::{Reader, Signal, State};
use crate::facts::{Change, Facts};
use crate::model::namespace::NamespaceObject;
use crate::model::node::Node;
use crate::model::pod::Pod;
use crate::model::quota::ResourceQuota;
use crate::model::resources::Resizes;

/// How often the cluster's release is read, since an upgrade changes how resizes count.
const RELEASE_INTERVAL: Duration = Duration::from_secs(60);

type Subscribers<News> = RwLock<Vec<Box<dyn Fn(&News, &State) + Send + Sync>>>;

/// One lock for all, since a pod's asks are weighed together.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    facts: Reader<Facts>,
    to_facts: Subscribers<Change>,
    to_line: Subscribers<Signal>,
    synced: SetOnce<()>,
    /// The version up to which the watch has delivered every change to Holds.
    holds_reached: Mutex<Version>,
    holds_moved: Notify,
}

impl Store {
    pub fn new(state: State) -> Self {
        let (to_facts, to_line, synced, holds_reached, holds_moved) = Default::default();
        let (facts, state) = (state.facts_reader(), Mutex::new(state));
        Self(Arc::new(Shared { state, facts, to_facts, to_line, synced, holds_reached, holds_moved }))
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.0.state.lock())
    }

    /// Unlike [`Self::read`], it waits for no plan or summary, but only while the facts themselves change.
    pub fn facts<T>(&self, read: impl FnOnce(&Facts) -> T) -> T {
        read(&self.0.facts.read())
    }

    pub fn update<T>(&self, update: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.state.lock();
        let result = update(&mut state);
        let (changes, signals) = state.take_news();
        if state.synced {
            let (to_facts, to_line) = (self.0.to_facts.read(), self.0.to_line.read());
            changes.iter().for_each(|change| to_facts.iter().for_each(|subscriber| subscriber(change, &state)));
            signals.iter().for_each(|signal| to_line.iter().for_each(|subscriber| subscriber(signal, &state)));
        }
        result
    }

    pub fn edit<T>(&self, edit: impl FnOnce(&mut Facts) -> T) -> T {
        self.update(|state| edit(&mut state.edit()))
    }

    /// Calls `subscriber` for each change after [`Self::synced`]. It runs under the lock, so it
    /// should only queue work.
    pub fn subscribe(&self, subscriber: impl Fn(&Change, &State) + Send + Sync + 'static) {
        self.0.to_facts.write().push(Box::new(subscriber));
    }

    /// As [`Self::subscribe`], for what happens to the line.
    pub fn subscribe_to_line(&self, subscriber: impl Fn(&Signal, &State) + Send + Sync + 'static) {
        self.0.to_line.write().push(Box::new(subscriber));
    }

    pub fn is_synced(&self) -> bool {
        self.0.synced.initialized()
    }

    /// Waits until every watch has delivered its first list.
    pub async fn synced(&self) {
        self.0.synced.wait().await;
    }

    /// Waits until the facts have every Hold that was written up to this version, and still exists.
    pub async fn holds_reach(&self, version: Version) {
        loop {
            let moved = self.0.holds_moved.notified();
            if *self.0.holds_reached.lock() >= version {
                return;
            }
            moved.await;
        }
    }

    pub(super) fn note_holds_reached(&self, version: Version) {
        *self.0.holds_reached.lock() = version;
        self.0.holds_moved.notify_waiters();
    }

    /// Keeps the state current for as long as the process runs.
    pub fn follow(&self, context: &Context) {
        let quotas = context.watch("resourcequotas", ResourceQuota::path(""), self.feed::<ResourceQuota>());
        let teams = context.watch("teams", Team::path(""), self.feed::<Team>());
        self.follow_with(context, vec![quotas, teams, self.follow_kueue(context, "", true)]);
    }

    /// For a command that only looks, and can do without this kind.
    pub(super) fn follow_if_allowed<T: Tracked>(&self, context: &Context, name: &'static str, namespace: &str) {
        let (client, path, feed) = (context.client.clone(), T::path(namespace), self.feed::<T>());
        context.tasks.spawn(name, async move {
            match client.can_list(path.clone()).await {
                Ok(false) => std::future::pending().await,
                _ => watch::watch(client, path, feed, Check::new(name)).await,
            }
        });
    }

    pub(super) async fn list_if_allowed<T: Tracked>(
        &self,
        client: &ApiClient,
        namespace: &str,
    ) -> Result<(), ApiError> {
        let listed = self.list_in::<T>(client, namespace).await;
        listed.or_else(|error| if matches!(error.code(), Some(403 | 404)) { Ok(()) } else { Err(error) })
    }

    /// `checks` are those of other watches that the state must wait for.
    pub(super) fn follow_with(&self, context: &Context, mut checks: Vec<Check>) {
        let (store, client) = (self.clone(), context.client.clone());
        context.tasks.spawn("version", async move {
            loop {
                store.read_release(&client).await;
                tokio::time::sleep(RELEASE_INTERVAL).await;
            }
        });
        let pools = context.watch("pools", Pool::path(""), self.feed::<Pool>());
        let nodes = context.watch("nodes", Node::path(""), self.feed::<Node>());
        checks.extend([
            context.watch("pods", Pod::path(""), self.feed::<Pod>()),
            context.watch("namespaces", NamespaceObject::path(""), self.feed::<NamespaceObject>()),
            context.watch("claims", Claim::path(""), self.feed::<Claim>()),
            context.watch("pooltaints", PoolTaint::path(""), self.feed::<PoolTaint>()),
        ]);
        let holds = context.health.require("holds");
        checks.push(holds.clone());
        let follow_holds = watch::watch(context.client.clone(), Hold::path(""), self.feed::<Hold>(), holds);
        // After Pools, so that the first list has every Hold that an earlier spec left behind.
        context.tasks.spawn("holds", async move {
            pools.synced().await;
            // And after nodes, whose names the Holds then share.
            nodes.synced().await;
            follow_holds.await;
        });
        context.tasks.spawn("readings", self.clone().follow_readings(context.client.clone()));
        context.tasks.spawn("gangs", self.clone().follow_gangs(context.client.clone()));
        self.sync_after(context, checks);
    }

    pub(super) fn sync_after(&self, context: &Context, checks: Vec<Check>) {
        context.tasks.spawn("maintenance", self.clone().follow_maintenance());
        let (store, ready) = (self.clone(), context.health.require("state"));
        tokio::spawn(async move {
            for check in checks {
                check.synced().await;
            }
            store.mark_synced();
            ready.mark_synced();
        });
    }

    /// Only once a Pool needs them, so that a cluster with none needs no right to them. Readiness does not
    /// wait for this watch: if it fails, the readings go stale.
    async fn follow_readings(self, client: ApiClient) {
        self.until_needed(|change| matches!(change, Change::Rules(_)), Self::needs_readings).await;
        let age = async {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                self.edit(Facts::age_readings);
            }
        };
        let follow = watch::watch(client, Reading::path(""), self.feed::<Reading>(), Check::new("readings"));
        tokio::select! { () = follow => {}, () = age => {} }
    }

    /// Brings planned taints into force, and lifts them.
    async fn follow_maintenance(self) {
        // A timer stands still while a laptop sleeps.
        const LONGEST_WAIT: Duration = Duration::from_secs(60);
        let changed = self.notifier(|change| matches!(change, Change::Taints(_)));
        self.synced().await;
        loop {
            let now = crate::clock::now();
            self.edit(Facts::renew_taints);
            let Some(next) = self.read(|state| state.next_taint_change(now)) else {
                changed.notified().await;
                continue;
            };
            let left = crate::clock::until(next).unwrap_or_default().clamp(Duration::from_millis(1), LONGEST_WAIT);
            tokio::time::timeout(left, changed.notified()).await.ok();
        }
    }

    /// Only once there is a gang.
    async fn follow_gangs(self, client: ApiClient) {
        self.until_needed(|change| matches!(change, Change::Gang(_)), Self::has_gangs).await;
        watch::watch(client, GangPod::path(""), self.feed::<GangPod>(), Check::new("gangs")).await;
    }

    fn notifier(&self, may_matter: fn(&Change) -> bool) -> Arc<Notify> {
        let changed = Arc::new(Notify::new());
        let notify = changed.clone();
        self.subscribe(move |change, _| {
            if may_matter(change) {
                notify.notify_one();
            }
        });
        changed
    }

    async fn until_needed(&self, may_matter: fn(&Change) -> bool, is_needed: fn(&Self) -> bool) {
        let changed = self.notifier(may_matter);
        self.synced().await;
        while !is_needed(self) {
            changed.notified().await;
        }
    }

    fn has_gangs(&self) -> bool {
        self.read(|state| state.gangs.ids().next().is_some())
    }

    fn needs_readings(&self) -> bool {
        self.read(|state| state.pools_with_outside().next().is_some())
    }

    /// Reads the cluster once, for a command that only looks.
    pub async fn load(client: &ApiClient) -> Result<Self, ApiError> {
        let store = Self::new(State::new(Some(Default::default())));
        tokio::try_join!(
            store.read_release(client).map(Ok),
            store.list::<Pool>(client),
            store.list::<Pod>(client),
            store.list::<Node>(client),
            store.list::<NamespaceObject>(client),
            store.list::<Claim>(client),
            store.list::<PoolTaint>(client),
            store.list::<Hold>(client),
            store.list_if_allowed::<ResourceQuota>(client, ""),
            store.list_if_allowed::<Team>(client, ""),
            store.list_kueue(client, ""),
        )?;
        if store.needs_readings() {
            store.list::<Reading>(client).await?;
        }
        if store.has_gangs() {
            store.list::<GangPod>(client).await?;
        }
        store.mark_synced();
        store.confirm_uncounted(client).await?;
        Ok(store)
    }

    /// The lists were of different moments. A pod that is there both before and after a list of Holds ran during it.
    async fn confirm_uncounted(&self, client: &ApiClient) -> Result<(), ApiError> {
        let suspects: Vec<Name> = self.read(|state| {
            state.uncounted.all().filter(|each| !each.gaps.is_empty()).map(|each| each.pod.uid.clone()).collect()
        });
        if !suspects.is_empty() {
            tokio::try_join!(self.list::<Claim>(client), self.list::<Hold>(client))?;
            self.list::<Pod>(client).await?;
            self.update(|state| {
                suspects.iter().for_each(|uid| state.edit().settle_suspicion(uid, true, Instant::now()));
                state.plan(Instant::now());
            });
        }
        Ok(())
    }

    /// Until this succeeds, resizes count at the least that any release would make them.
    async fn read_release(&self, client: &ApiClient) {
        if let Ok(Some(release)) = ServerRelease::read(client).await {
            self.edit(|facts| facts.resizes = Resizes::of_release(release.binary.minor));
        }
    }

    pub(super) fn mark_synced(&self) {
        self.update(|state| {
            state.edit().regroup();
            state.edit().synced = true;
            state.edit().recount_all(Instant::now());
            state.plan(Instant::now());
        });
        self.0.synced.set(()).ok();
    }

    async fn list<T: Tracked>(&self, client: &ApiClient) -> Result<(), ApiError> {
        self.list_in::<T>(client, "").await
    }

    pub(super) async fn list_in<T: Tracked>(&self, client: &ApiClient, namespace: &str) -> Result<(), ApiError> {
        watch::list(client, &T::path(namespace), &mut self.feed::<T>()).await.map(drop)
    }
}
