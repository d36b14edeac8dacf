//! Reads a pool's parameters for a holder, which gets them with its units and so only through the API server.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Ledger;
use crate::api::Claim;
use crate::api::keys::parameter_annotation;
use crate::api::path::CONFIG_MAPS;
use crate::cluster::client::ApiError;
use crate::model::shape::Shape;
use crate::model::variables::MAX_BYTES;

type Entries = BTreeMap<String, String>;

#[derive(Deserialize)]
struct ConfigMap {
    #[serde(default)]
    data: Entries,
}

impl Ledger {
    /// The annotations to which the pod's variables refer.
    pub(super) async fn parameters_for_pod(&self, shape: &Shape) -> Result<Entries, ApiError> {
        let mut annotations = Entries::new();
        for pool in self.store.read(|state| state.pools_of(shape)) {
            let entries = self.parameters_of(&pool).await?.into_iter().flatten();
            annotations.extend(entries.map(|(key, value)| (parameter_annotation(&pool, &key), value)));
        }
        Ok(annotations)
    }

    /// A loan goes ahead without those that cannot be had, so that `berth borrow` can say why.
    pub(super) async fn parameters_for_claim(&self, claim: &Claim) -> Result<Option<Entries>, ApiError> {
        if claim.is_allocated() || !claim.is_loan() {
            return Ok(claim.status.parameters.clone());
        }
        let fits = |all: &Entries| all.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() <= MAX_BYTES;
        match self.parameters_of(&claim.spec.pool).await {
            Err(error) if error.is_transient() => Err(error),
            read => Ok(read.ok().flatten().filter(fits)),
        }
    }

    async fn parameters_of(&self, pool: &str) -> Result<Option<Entries>, ApiError> {
        let source = self.store.read(|state| state.pools.get(pool)?.spec.parameters_ref.clone());
        let Some(source) = source else { return Ok(None) };
        let found: ConfigMap =
            self.context.client.get_existing(CONFIG_MAPS.one(&source.namespace, &source.name)).await?;
        Ok(Some(found.data))
    }
}
