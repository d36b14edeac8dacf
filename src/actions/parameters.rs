//! A pool's parameters, for a borrower. As with a pod, it is enough that the namespace may use the pool.

use anyhow::Result;
use serde_json::Value;

use crate::api::Claim;
use crate::api::path::CONFIG_MAPS;
use crate::cluster::client::ApiClient;
use crate::facts::pool::PoolEntry;
use crate::model::variables::Parameters;

pub async fn of_loan(client: &ApiClient, pool: &PoolEntry, loan: &Claim) -> Result<Parameters> {
    match (&loan.status.parameters, &pool.spec.parameters_ref) {
        (Some(given), _) => Ok(given.clone().into()),
        (None, None) => Ok(Parameters::default()),
        // Berth could not read them. The borrower may, or else learns why not.
        (None, Some(source)) => {
            let mut found: Value = client.get_existing(CONFIG_MAPS.one(&source.namespace, &source.name)).await?;
            Ok(serde_json::from_value(found["data"].take()).unwrap_or_default())
        }
    }
}
