//! `/check/taints`: refuses a new taint that would do nothing, since its author takes the rig to be out of use.

use std::sync::Arc;

use serde::Deserialize;

use crate::Name;
use crate::allocator::Allocator;
use crate::api::keys::{RESET_FAILED, is_object_name};
use crate::api::meta::Meta;
use crate::api::path::NODES;
use crate::api::pool::PoolSpec;
use crate::api::taint::Taint;
use crate::api::{POOLS, Pool, PoolTaint};
use crate::server::review::{Admitted, Denial, Operation};

#[derive(Deserialize)]
struct Written {
    metadata: Meta,
    spec: PoolSpec,
}

pub async fn review(allocator: Arc<Allocator>, operation: Operation) -> Result<Admitted, Denial> {
    // The API server says better what is wrong with an object that cannot be read.
    let Some((pool, spec, taints)) = new_taints(&allocator, &operation).await else { return Ok(Admitted::default()) };
    let spec = Arc::new(spec);
    for taint in &taints {
        let has_node = may_exist(&allocator, &taint.node_name).await;
        if let Some(mistake) = allocator.store.facts(|facts| facts.mistake_in(taint, &pool, &spec, has_node)) {
            return Err(Denial::forbidden(format!("the taint {} would do nothing, since {mistake}", taint.key)));
        }
    }
    Ok(Admitted::default())
}

/// With the name and spec of their pool. A restore brings back taints whose nodes may be gone, and tries only once.
async fn new_taints(allocator: &Allocator, operation: &Operation) -> Option<(Name, PoolSpec, Vec<Taint>)> {
    let (Written { metadata, mut spec }, old) = match operation {
        Operation::Update(update) => (update.object().ok()?, update.old_object::<Written>().ok()?.spec.taints),
        Operation::Create(creation) => match creation.object::<PoolTaint>() {
            Ok(PoolTaint { metadata, spec, .. }) if !spec.pool.is_empty() => {
                if metadata.labels.restore.is_some() || spec.taint.key == RESET_FAILED || !is_object_name(&spec.pool) {
                    return None;
                }
                // It may be applied together with its Pool, so the cache will not do.
                let pool: Pool = allocator.context.client.get(POOLS.one("", &spec.pool)).await.ok()??;
                return Some((spec.pool, pool.spec, vec![spec.taint]));
            }
            _ => (creation.object().ok().filter(|new: &Written| new.metadata.labels.restore.is_none())?, Vec::new()),
        },
    };
    let mut taints = std::mem::take(&mut spec.taints);
    taints.retain(|taint| !old.contains(taint));
    Some((metadata.name, spec, taints))
}

async fn may_exist(allocator: &Allocator, node: &str) -> bool {
    allocator.store.facts(|facts| facts.nodes.contains_key(node))
        || (is_object_name(node) && !matches!(allocator.context.client.get_meta(NODES.one("", node)).await, Ok(None)))
}
