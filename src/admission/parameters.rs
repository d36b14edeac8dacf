//! Tells a borrower a pool's parameters. Whoever may use a pool gets them, in a pod or not.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::lookup::Lookup;
use crate::Name;
use crate::allocator::Allocator;
use crate::api::keys::PARAMETERS;
use crate::server::review::{Creation, Denial, Patch};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Question {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    annotations: BTreeMap<Name, Name>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    pool: Name,
}

/// Fills in the annotation of a Claim that has it empty. `berth borrow` sends such a Claim as a dry run.
pub async fn answer(allocator: &Allocator, creation: &Creation) -> Result<Patch, Denial> {
    let (question, mut patch) = (creation.object::<Question>().unwrap_or_default(), Patch::default());
    if question.metadata.annotations.get(PARAMETERS).is_some_and(|value| value.is_empty()) {
        let namespace = creation.namespace.as_str().into();
        let supply =
            Lookup::new(allocator, &namespace, &creation.memory).supply(&question.spec.pool, &namespace).await?;
        patch.add(&["metadata", "annotations", PARAMETERS], json!(supply.pool_parameters).to_string());
    }
    Ok(patch)
}
