//! Finds the pools, Claims and ConfigMaps behind a pod's asks.
//!
//! The cache answers when it says yes. Before any refusal the API server is asked, because the
//! object may be only a moment old.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::review::Denial;
use crate::Name;
use crate::api::pool::PoolSpec;
use crate::api::{CLAIMS, Claim, POOLS, Pool};
use crate::cluster::rest::{CONFIG_MAPS, NAMESPACES, Path, Rest};
use crate::pools::Allocator;
use crate::pools::state::pool::attributes_of;
use crate::pools::state::shape::Shape;
use crate::pools::store::{NamespaceObject, Store};

pub type Parameters = BTreeMap<String, String>;

/// One ask, with all that its variables are made from.
#[derive(Default)]
pub struct Supply {
    pub pool: Name,
    pub claim: Option<Name>,
    pub count: u32,
    pub spec: Arc<PoolSpec>,
    pub attributes: Arc<BTreeSet<String>>,
    pub pool_parameters: Parameters,
    pub claim_parameters: Parameters,
}

pub struct Lookup {
    store: Store,
    rest: Rest,
}

impl Lookup {
    pub fn new(allocator: &Allocator) -> Self {
        Self { store: allocator.store.clone(), rest: allocator.context.rest.clone() }
    }

    pub async fn supplies(&self, shape: &Shape) -> Result<Vec<Supply>, Denial> {
        let namespace = &shape.namespace;
        let mut supplies = Vec::new();
        for (pool, count) in &shape.units {
            supplies.push(Supply { count: *count, ..self.supply(pool, namespace).await? });
        }
        for name in &shape.claims {
            let claim = self.claim(namespace, name).await?;
            let mut supply = self.supply(&claim.spec.pool, namespace).await?;
            if let Some(reference) = &claim.spec.parameters_ref {
                supply.claim_parameters = self.parameters(namespace, &reference.name, format!("claim {name}")).await?;
            }
            supplies.push(Supply { claim: Some(name.clone()), count: claim.spec.count, ..supply });
        }
        Ok(supplies)
    }

    async fn supply(&self, pool: &Name, namespace: &Name) -> Result<Supply, Denial> {
        let cached = self.store.read(|state| {
            let entry = state.pools.get(pool)?;
            let selector = &entry.spec.namespace_selector;
            let welcome = selector.selects_everything() || selector.matches(&state.namespaces.get(namespace)?.labels);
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
            None => Parameters::new(),
        };
        Ok(Supply { pool: pool.clone(), spec, attributes, pool_parameters, ..Supply::default() })
    }

    async fn read_pool(&self, pool: &Name, namespace: &Name) -> Result<PoolSpec, Denial> {
        let addressable = pool.starts_with(|c: char| c.is_ascii_alphanumeric()) && !pool.contains(['/', '%']);
        let found: Option<Pool> = if addressable { self.read(POOLS.one("", pool), "the pool").await? } else { None };
        let missing = || {
            Denial::forbidden(format!(
                "pool {pool:?} does not exist; create it, or see `kubectl get pools` for those that do"
            ))
        };
        let spec = found.ok_or_else(missing)?.spec;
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
        if let Some(claim) =
            self.store.read(|state| state.claims.get(namespace, name).filter(|claim| !claim.is_deleted()).cloned())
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

    async fn parameters(&self, namespace: &str, name: &str, owner: String) -> Result<Parameters, Denial> {
        #[derive(Deserialize)]
        struct ConfigMap {
            #[serde(default)]
            data: Parameters,
        }
        let addressable = [namespace, name].iter().all(|part| !part.contains(['/', '%']) && !part.starts_with('.'));
        let found: Option<ConfigMap> =
            if addressable { self.read(CONFIG_MAPS.one(namespace, name), "a ConfigMap").await? } else { None };
        found.map(|found| found.data).ok_or_else(|| {
            Denial::forbidden(format!("ConfigMap {name:?} in namespace {namespace:?} does not exist; create it, or fix the parametersRef of {owner}"))
        })
    }

    async fn read<T: DeserializeOwned>(&self, path: Path, what: &str) -> Result<Option<T>, Denial> {
        self.rest
            .get(path)
            .await
            .map_err(|error| Denial::unavailable(format!("Berth cannot read {what}; try again: {error}")))
    }
}
