//! Finds the pools, Claims and ConfigMaps behind a pod's asks.
//!
//! The cache answers when it says yes. Before any refusal the API server is asked, because the
//! object may be only a moment old.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::patch::{MAX_PATCH, too_large};
use crate::Name;
use crate::allocator::Allocator;
use crate::api::keys::is_object_name;
use crate::api::path::{CONFIG_MAPS, NAMESPACES, Path};
use crate::api::pool::PoolSpec;
use crate::api::undecodable;
use crate::api::{CLAIMS, Claim, POOLS, Pool};
use crate::facts::pool::attributes_of;
use crate::model::namespace::NamespaceObject;
use crate::model::shape::Shape;
use crate::model::variables::ENTRY_BYTES;
use crate::model::variables::{Parameters, SuppliedAsk, may_not_read_config_maps};
use crate::server::body::BodyError;
use crate::server::memory::BudgetShare;
use crate::server::review::{Denial, MAX_BODY};

/// The look-ups for one pod. What they read counts against its request's memory.
pub struct Lookup<'a> {
    allocator: &'a Allocator,
    namespace: &'a Name,
    memory: &'a BudgetShare,
    /// By namespace and name, so that each is read once.
    parameters: BTreeMap<(String, String), Parameters>,
    /// The least that they will add to a container.
    parameter_bytes: usize,
}

#[derive(Deserialize)]
struct ConfigMap<Value> {
    #[serde(default = "BTreeMap::new")]
    data: BTreeMap<String, Value>,
}

/// Why an object could not be read.
enum Unread {
    NoRole(Denial),
    Other(Denial),
}

impl From<Unread> for Denial {
    fn from((Unread::NoRole(denial) | Unread::Other(denial)): Unread) -> Self {
        denial
    }
}

impl<'a> Lookup<'a> {
    pub fn new(allocator: &'a Allocator, namespace: &'a Name, memory: &'a BudgetShare) -> Self {
        Self { allocator, namespace, memory, parameters: BTreeMap::new(), parameter_bytes: 0 }
    }

    pub async fn supplies(&mut self, shape: &Shape) -> Result<Vec<SuppliedAsk>, Denial> {
        let namespace = self.namespace;
        let mut supplies = Vec::new();
        for (pool, count) in shape.all_units() {
            supplies.push(SuppliedAsk {
                count: *count,
                group: shape.group_of(pool),
                ..self.supply(pool, namespace).await?
            });
        }
        for name in &shape.claims {
            let claim = self.claim(namespace, name).await?;
            let mut supply = match supplies.iter().find(|earlier| earlier.pool == claim.spec.pool) {
                Some(SuppliedAsk { pool, group: Some(_), .. }) => {
                    return Err(Denial::forbidden(format!(
                        "pool {pool} is both an alternative and that of claim {name}; ask for it in only one of those ways"
                    )));
                }
                Some(earlier) => SuppliedAsk { claim_parameters: Parameters::default(), ..earlier.clone() },
                None => self.supply(&claim.spec.pool, namespace).await?,
            };
            if let Some(reference) = &claim.spec.parameters_ref {
                supply.claim_parameters = self.parameters(namespace, &reference.name, format!("claim {name}")).await?;
                supply.claim_config_map = reference.name.as_str().into();
            }
            supplies.push(SuppliedAsk { claim: Some(name.clone()), count: claim.spec.count, ..supply });
        }
        Ok(supplies)
    }

    /// The keys of a ConfigMap in the pod's namespace, if it can be read. An error says what right is missing.
    pub async fn keys(&self, name: &str) -> Result<Option<BTreeMap<String, IgnoredAny>>, String> {
        match self.config_map(self.namespace, name).await {
            Err(Unread::NoRole(_)) => Err(may_not_read_config_maps(self.namespace)),
            read => Ok(read.ok().flatten()),
        }
    }

    pub async fn supply(&mut self, pool: &Name, namespace: &Name) -> Result<SuppliedAsk, Denial> {
        let cached = self.allocator.store.facts(|facts| {
            let entry = facts.pools.get(pool)?;
            let selector = &entry.spec.namespace_selector;
            let welcome = selector.selects_everything() || selector.matches(&facts.namespaces.get(namespace)?.labels);
            welcome.then(|| (entry.spec.clone(), entry.attributes.clone()))
        });
        let (spec, attributes) = match cached {
            Some(cached) => cached,
            None => {
                let spec = self.read_pool(pool, namespace).await?;
                let attributes = attributes_of(&spec);
                (Arc::new(spec), Arc::new(attributes))
            }
        };
        let pool_parameters = match &spec.parameters_ref {
            Some(reference) => self.parameters(&reference.namespace, &reference.name, format!("pool {pool}")).await?,
            None => Parameters::default(),
        };
        Ok(SuppliedAsk { pool: pool.clone(), spec, attributes, pool_parameters, ..SuppliedAsk::default() })
    }

    async fn read_pool(&self, pool: &Name, namespace: &Name) -> Result<PoolSpec, Denial> {
        let found: Option<Pool> =
            if is_object_name(pool) { self.read(POOLS.one("", pool), "the pool").await? } else { None };
        let missing = || {
            Denial::forbidden(format!(
                "pool {pool:?} does not exist; create it, or see `kubectl get pools` for those that do"
            ))
        };
        let Pool { mut spec, status, .. } = found.ok_or_else(missing)?;
        spec.follow(status.issued());
        spec.divide(&self.allocator.store.facts(|facts| facts.teams.tree.clone()));
        if !spec.namespace_selector.selects_everything() {
            let found: Option<NamespaceObject> = self.read(NAMESPACES.one("", namespace), "the namespace").await?;
            if !found.is_some_and(|found| spec.namespace_selector.matches(&found.metadata.labels)) {
                return Err(Denial::forbidden(format!(
                    "namespace {namespace:?} may not use pool {pool:?}; its labels must match the pool's namespaceSelector"
                )));
            }
        }
        Ok(spec)
    }

    async fn claim(&self, namespace: &Name, name: &Name) -> Result<Arc<Claim>, Denial> {
        if let Some(claim) = self
            .allocator
            .store
            .facts(|facts| facts.claims.get(namespace, name).filter(|claim| !claim.is_deleted()).cloned())
        {
            return Ok(claim);
        }
        match self.read::<Claim>(CLAIMS.one(namespace, name), "the claim").await? {
            Some(claim) if claim.is_deleted() => {
                Err(Denial::forbidden(format!("claim {name:?} is being deleted; use another")))
            }
            Some(claim) => Ok(Arc::new(claim)),
            None => Err(Denial::forbidden(format!(
                "claim {name:?} does not exist in namespace {namespace:?}; create it before its pods"
            ))),
        }
    }

    async fn parameters(&mut self, namespace: &str, name: &str, owner: String) -> Result<Parameters, Denial> {
        let key = (namespace.into(), name.into());
        if let Some(known) = self.parameters.get(&key) {
            return Ok(known.clone());
        }
        let found = self.config_map(namespace, name).await.map_err(|unread| match unread {
            Unread::NoRole(_) => Denial::forbidden(format!(
                "{}, or remove the parametersRef of {owner}",
                may_not_read_config_maps(namespace)
            )),
            Unread::Other(denial) => denial,
        })?;
        let data: BTreeMap<String, String> = found.ok_or_else(|| {
            Denial::forbidden(format!("ConfigMap {name:?} in namespace {namespace:?} does not exist; create it, or fix the parametersRef of {owner}"))
        })?;
        self.parameter_bytes += data.iter().map(|(key, value)| key.len() + value.len() + ENTRY_BYTES).sum::<usize>();
        if self.parameter_bytes > MAX_PATCH {
            return Err(too_large());
        }
        Ok(self.parameters.entry(key).or_insert(Arc::new(data)).clone())
    }

    async fn config_map<Value: DeserializeOwned>(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<BTreeMap<String, Value>>, Unread> {
        if ![namespace, name].into_iter().all(is_object_name) {
            return Ok(None);
        }
        let found: Option<ConfigMap<Value>> = self.read(CONFIG_MAPS.one(namespace, name), "a ConfigMap").await?;
        Ok(found.map(|found| found.data))
    }

    async fn read<T: DeserializeOwned>(&self, path: Path, what: &str) -> Result<Option<T>, Unread> {
        let later = |cause: String| Denial::unavailable(format!("Berth cannot read {what}; try again: {cause}"));
        let body = match self.allocator.context.client.stream(path).await {
            Err(error) if error.is_not_found() => return Ok(None),
            Err(error) if error.lacks_a_role() => return Err(Unread::NoRole(later(error.to_string()))),
            opened => opened.map_err(|error| Unread::Other(later(error.to_string())))?,
        };
        let denial = |error| match error {
            BodyError::Busy(_) | BodyError::Incomplete => later(error.to_string()),
            lasting => Denial::forbidden(format!("Berth cannot read {what}: {lasting}")),
        };
        let json = self.memory.read(body, MAX_BODY).await.map_err(denial).map_err(Unread::Other)?;
        self.memory.decode(&json).map(Some).map_err(|error| {
            let object = matches!(error, BodyError::Unreadable(_)).then(|| self.memory.decode(&json).ok()).flatten();
            let field = object.and_then(|object| undecodable::decode::<T>(&object).err());
            Unread::Other(field.map_or_else(|| denial(error), |field| Denial::forbidden(field.to_string())))
        })
    }
}
