//! `berth taint` and `berth untaint`. Their taints are PoolTaint objects, which applying the Pool leaves alone.

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::print;
use crate::Name;
use crate::api::keys::POOL_LABEL;
use crate::api::meta::Meta;
use crate::api::pool::Scope;
use crate::api::taint::{PoolTaintSpec, Taint};
use crate::api::undecodable::{Undecodable, decode};
use crate::api::{POOL_TAINTS, POOLS, Pool, PoolTaint};
use crate::cluster::client::{ApiClient, ApiError};
use crate::cluster::connect::ClusterArgs;
use crate::eviction::notation::{TaintPattern, spell, spell_place};
use crate::plan::State;
use crate::report::taints::effects;
use crate::runtime::Store;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth taint rigs broken:NoExecute --device rig-a --dry-run
  berth taint slots maintenance=fans:NoSchedule --node node-3")]
pub struct TaintArgs {
    #[command(flatten)]
    place: Place,
    /// NoSchedule keeps new holders off, NoExecute also evicts, None is only a note
    #[arg(required = true, value_name = "KEY[=VALUE]:EFFECT", value_parser = taint_to_add)]
    taints: Vec<Taint>,
    /// Replace a taint that has the same key and effect but another value
    #[arg(long)]
    overwrite: bool,
    /// Change nothing; list the pods that would go, and the Claims that would be hit
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Args)]
pub struct UntaintArgs {
    #[command(flatten)]
    place: Place,
    /// The taints to remove
    #[arg(required_unless_present = "all", value_name = "KEY[=VALUE][:EFFECT]", value_parser = taint_to_remove)]
    taints: Vec<TaintPattern>,
    /// Also remove taints that are narrowed further; with no key, those of every key
    #[arg(long)]
    all: bool,
    /// Change nothing; list the taints that would be removed
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Args)]
struct Place {
    /// The pool's name
    #[arg(value_parser = pool_name)]
    pool: Name,
    /// Only the units on this node, or in use from it
    #[arg(long, value_name = "NAME", value_parser = name)]
    node: Option<Name>,
    /// Only the units with this name
    #[arg(long, value_name = "NAME", value_parser = name)]
    device: Option<Name>,
}

/// An unset shell variable must not widen a taint to the whole pool.
fn name(text: &str) -> Result<Name, &'static str> {
    Some(text.trim()).filter(|name| !name.is_empty()).map(Name::from).ok_or("the name is empty")
}

fn pool_name(text: &str) -> Result<Name, &'static str> {
    name(text.strip_prefix("pool/").or(text.strip_prefix("pool.berth.dev/")).unwrap_or(text))
}

fn taint_to_add(text: &str) -> Result<Taint, String> {
    if text.ends_with('-') {
        return Err("to remove a taint, use `berth untaint`".into());
    }
    let TaintPattern { key, value, effect } = text.parse()?;
    let effect = effect.ok_or_else(|| format!("add an effect, as in {text}:NoSchedule or {text}:NoExecute"))?;
    Ok(Taint { key, value: value.unwrap_or_default(), effect, ..Taint::default() })
}

fn taint_to_remove(text: &str) -> Result<TaintPattern, String> {
    text.strip_suffix('-').unwrap_or(text).parse()
}

pub async fn taint(args: TaintArgs) -> Result<()> {
    let TaintArgs { place, mut taints, overwrite, dry_run, cluster } = args;
    let client = cluster.connect().await?.patient();
    let store = Store::load(&client).await.map_err(explain)?;
    store.read(|state| place.check(state))?;
    for taint in &mut taints {
        (taint.node_name, taint.device) =
            (place.node.clone().unwrap_or_default(), place.device.clone().unwrap_or_default());
    }
    let pool = &place.pool;
    let present: Vec<PoolTaint> =
        store.read(|state| state.pool_taints.values().filter(|old| old.spec.pool == *pool).cloned().collect());
    let rivals =
        |taint: &Taint| present.iter().filter(|old| differs_in_value(&old.spec.taint, taint)).collect::<Vec<_>>();
    for taint in &taints {
        ensure!(!taints.iter().any(|other| differs_in_value(other, taint)), "{} is given with two values", taint.key);
        if let Some(old) = rivals(taint).first().filter(|_| !overwrite) {
            bail!(
                "{} has {} already; pass --overwrite to replace it",
                spell_place(pool, taint),
                spell(&old.spec.taint)
            );
        }
    }

    for taint in &taints {
        let (place, spelt) = (spell_place(pool, taint), spell(taint));
        if present.iter().any(|old| old.spec.taint == *taint) {
            print(&format!("{place} has {spelt} already\n"))?;
        } else {
            let spec = PoolTaintSpec { pool: pool.clone(), taint: taint.clone() };
            let object = if dry_run { imagine(spec, Timestamp::now()) } else { create(&client, spec).await? };
            store.update(|state| state.edit().apply_pool_taint(object));
            print(&format!("{place} tainted with {spelt}{}\n", dry_run_note(dry_run)))?;
        }
        // Only now, so that the units are never without one.
        for old in rivals(taint) {
            if !dry_run {
                delete(&client, old).await?;
            }
            store.update(|state| state.edit().remove_pool_taint(&old.metadata.name));
        }
    }
    store.read(|state| state.undecodable.all().filter(|object| object.pool == *pool).for_each(warn_of));
    print(&store.read(|state| effects(state, pool, &taints, Timestamp::now(), dry_run)))
}

fn warn_of(object: &Undecodable) {
    eprintln!("warning: {object}");
}

pub async fn untaint(args: UntaintArgs) -> Result<()> {
    let UntaintArgs { place, taints: patterns, all, dry_run, cluster } = args;
    let client = cluster.connect().await?.patient();
    let stored: Vec<Value> = client.list(POOL_TAINTS.all("")).await.map_err(explain)?;
    let of_pool = stored.iter().filter(|object| object["spec"]["pool"] == place.pool.as_str());
    let mut present: Vec<PoolTaint> =
        of_pool.filter_map(|object| decode(object).map_err(|it| warn_of(&it)).ok()).collect();
    // The Pool may be gone while its taints remain.
    let pool: Option<Value> = client.get(POOLS.one("", &place.pool)).await?;
    ensure!(pool.is_some() || !present.is_empty(), no_such_pool(&place.pool));
    let pool: Option<Pool> = pool.and_then(|pool| decode(&pool).map_err(|it| warn_of(&it)).ok());
    let in_spec = pool.map(|pool| pool.spec.taints).unwrap_or_default();

    let agrees =
        |wanted: &Option<Name>, actual: &Name| wanted.as_ref().map_or(all || actual.is_empty(), |name| name == actual);
    let is_here = |taint: &Taint| agrees(&place.node, &taint.node_name) && agrees(&place.device, &taint.device);
    let is_meant =
        |taint: &Taint| is_here(taint) && (patterns.is_empty() || patterns.iter().any(|it| it.matches(taint)));
    let stays = |taint: &Taint| {
        let (pool, place) = (&place.pool, spell_place(&place.pool, taint));
        format!("{} on {place} is in the Pool's spec; remove it there (`kubectl edit pool {pool}`)", spell(taint))
    };
    for pattern in &patterns {
        let mut alike = present.iter().map(|object| &object.spec.taint).filter(|taint| pattern.matches(taint));
        if alike.clone().any(is_here) {
            continue;
        }
        match (in_spec.iter().find(|taint| pattern.matches(taint)), alike.next()) {
            (_, Some(taint)) => bail!(
                "{} is on {}; give the same --node and --device, or pass --all",
                spell(taint),
                spell_place(&place.pool, taint)
            ),
            (Some(taint), None) => bail!(stays(taint)),
            (None, None) => {
                bail!("pool {} has no such taint {}; see `kubectl get pooltaints`", place.pool, pattern.key)
            }
        }
    }
    present.retain(|object| is_meant(&object.spec.taint));
    if present.is_empty() {
        print("no taint to remove\n")?;
    }
    for object in &present {
        if !dry_run {
            delete(&client, object).await?;
        }
        let (taint, note) = (&object.spec.taint, dry_run_note(dry_run));
        print(&format!("{} removed from {}{note}\n", spell(taint), spell_place(&place.pool, taint)))?;
    }
    in_spec.iter().filter(|taint| is_meant(taint)).for_each(|taint| eprintln!("warning: {}", stays(taint)));
    Ok(())
}

impl Place {
    /// A taint on a misspelt name would protect nothing, and nobody would notice.
    fn check(&self, state: &State) -> Result<()> {
        if let Some(pool) = state.undecodable.pool(&self.pool) {
            bail!("{pool}");
        }
        let pool = state.pools.get(&self.pool).with_context(|| no_such_pool(&self.pool))?;
        let devices = || pool.spec.devices.iter().flatten();
        if let Some(node) = &self.node {
            let known = state.nodes.contains_key(node) || devices().any(|device| device.node_name == *node);
            ensure!(known, "there is no node {node:?}; see `kubectl get nodes`");
        }
        let Some(device) = &self.device else { return Ok(()) };
        let here =
            |node: &Name| pool.spec.scope == Scope::Cluster || self.node.as_ref().is_none_or(|name| name == node);
        let offered = pool.offers_device(device, self.node.as_deref().unwrap_or_default());
        let held = || {
            state.holds.of_pool(&self.pool).any(|(_, hold)| hold.spec.device == *device && here(&hold.spec.node_name))
        };
        let advice = match pool.spec.devices {
            Some(_) => format!("see `kubectl get pool {} -o yaml`", self.pool),
            None if pool.has_tokens() => "tokens have no names, so taint the whole pool or a node".into(),
            None => "its units are numbered from 0".into(),
        };
        let place =
            spell_place(&self.pool, &Taint { node_name: self.node.clone().unwrap_or_default(), ..Taint::default() });
        ensure!(offered || held(), "{place} has no device {device:?}; {advice}");
        Ok(())
    }
}

fn no_such_pool(pool: &Name) -> String {
    format!("there is no pool {pool:?}; see `kubectl get pools`")
}

fn explain(error: ApiError) -> anyhow::Error {
    let advice =
        if error.is_not_found() { "Berth is not installed in this cluster" } else { "cannot read the cluster" };
    anyhow::Error::from(error).context(advice)
}

fn dry_run_note(dry_run: bool) -> &'static str {
    if dry_run { " (dry run)" } else { "" }
}

fn differs_in_value(one: &Taint, other: &Taint) -> bool {
    one.value != other.value && Taint { value: other.value.clone(), ..one.clone() } == *other
}

fn imagine(spec: PoolTaintSpec, now: Timestamp) -> PoolTaint {
    let metadata = Meta { name: spec.name(), creation_timestamp: Some(now), ..Meta::default() };
    PoolTaint { metadata, spec, ..PoolTaint::default() }
}

async fn create(client: &ApiClient, spec: PoolTaintSpec) -> Result<PoolTaint> {
    let name = spec.name();
    let metadata = json!({"name": name, "labels": {POOL_LABEL: spec.pool}});
    let object =
        json!({"apiVersion": POOL_TAINTS.api_version, "kind": POOL_TAINTS.kind, "metadata": metadata, "spec": spec});
    match client.create::<IgnoredAny>(POOL_TAINTS.all(""), &object).await {
        Err(error) if !error.is_conflict() => return Err(error).context("cannot create the PoolTaint"),
        _ => {}
    }
    let stored = client.get::<PoolTaint>(POOL_TAINTS.one("", &name)).await?.filter(|stored| stored.spec == spec);
    stored.with_context(|| format!("the PoolTaint {name} is not this taint; see `kubectl get pooltaints`"))
}

async fn delete(client: &ApiClient, object: &PoolTaint) -> Result<()> {
    match client.delete(POOL_TAINTS.one("", &object.metadata.name), &object.metadata.uid).await {
        Err(error) if !error.is_not_found() => Err(error).context("cannot delete the PoolTaint"),
        _ => Ok(()),
    }
}
