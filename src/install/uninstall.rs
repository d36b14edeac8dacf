//! Removes what would otherwise wait for ever on Berth's finalizer. Every step can be repeated,
//! and it works whether Berth is running, stopped or gone.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;

use crate::api::keys::{FINALIZER, GROUP};
use crate::api::{CLAIMS, HOLDS, POOL_TAINTS, POOLS};
use crate::cluster::meta::{Meta, MetaOnly};
use crate::cluster::rest::{ApiError, Kind, Rest};
use crate::manifests::WEBHOOK_CONFIGURATIONS;

const DEFINITIONS: Kind = Kind::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");
const POLICIES: Kind =
    Kind::new(WEBHOOK_CONFIGURATIONS.api_version, "ValidatingAdmissionPolicy", "validatingadmissionpolicies");
const BINDINGS: Kind = Kind::new(
    WEBHOOK_CONFIGURATIONS.api_version,
    "ValidatingAdmissionPolicyBinding",
    "validatingadmissionpolicybindings",
);
const RESOURCES: [Kind; 4] = [POOLS, CLAIMS, HOLDS, POOL_TAINTS];
/// The policy that lets only Berth write Holds.
const LEDGER_POLICY: &str = "berth-ledger";
const POD_POLICIES: [&str; 2] = ["berth-counted-pods", "berth-pod-annotations"];
const WEBHOOKS: [&str; 3] = ["berth", "berth-volumes", crate::manifests::pod_admission::LATE_CONFIGURATION];
/// Without any progress.
const PATIENCE: Duration = Duration::from_secs(45);
const PARALLEL_WRITES: usize = 16;

/// What [`remove_everything`] would delete, such as `2 pools, 0 claims, ...`.
pub async fn census(rest: &Rest) -> Result<String> {
    let mut counts = Vec::new();
    for kind in RESOURCES {
        counts.push(format!("{} {}", list(rest, kind).await?.len(), kind.plural));
    }
    Ok(counts.join(", "))
}

pub async fn remove_everything(rest: &Rest) -> Result<()> {
    // The definitions go first: from then on, a Berth that still runs can take no unit.
    for kind in RESOURCES {
        delete(rest, DEFINITIONS, &definition_of(kind)).await?;
    }
    delete_policy(rest, LEDGER_POLICY).await?;
    remove_finalizers(rest).await?;
    until_none_left("remove any finalizers of other tools from its objects", async || {
        let mut left = Vec::new();
        for name in RESOURCES.map(definition_of) {
            let found: Option<IgnoredAny> = rest.get(DEFINITIONS.one("", &name)).await?;
            left.extend(found.map(|_| format!("{name} is still being deleted")));
        }
        Ok(left)
    })
    .await?;
    for name in POD_POLICIES {
        delete_policy(rest, name).await?;
    }
    for name in WEBHOOKS {
        delete(rest, WEBHOOK_CONFIGURATIONS, name).await?;
    }
    Ok(())
}

/// Takes Berth's finalizer off every Hold and Claim, and leaves other finalizers alone.
pub async fn remove_finalizers(rest: &Rest) -> Result<()> {
    until_none_left("remove Berth first, and run this as an administrator", async || {
        let mut left = Vec::new();
        for kind in [HOLDS, CLAIMS] {
            let mut marked = list(rest, kind).await?;
            marked.retain(|object| object.finalizers.iter().any(|each| each == FINALIZER));
            let writes: Vec<_> = marked.iter().map(|object| unmark(rest, kind, object)).collect();
            let failures: Vec<_> = futures::stream::iter(writes).buffer_unordered(PARALLEL_WRITES).collect().await;
            left.extend(failures.into_iter().flatten());
        }
        Ok(left)
    })
    .await
}

/// Why it failed, if it did.
async fn unmark(rest: &Rest, kind: Kind, object: &Meta) -> Option<String> {
    let others: Vec<_> = object.finalizers.iter().filter(|each| *each != FINALIZER).collect();
    let patch = json!({"metadata": {"resourceVersion": object.resource_version, "finalizers": others}});
    let error = rest.merge::<IgnoredAny>(kind.one(&object.namespace, &object.name), &patch).await.err()?;
    (!error.is_not_found()).then(|| format!("{} {} keeps its finalizer: {error}", kind.kind, object.to_ref()))
}

/// Repeats `round` until it reports nothing left to do.
async fn until_none_left(fix: &str, round: impl AsyncFn() -> Result<Vec<String>>) -> Result<()> {
    let (mut fewest, mut progressed) = (usize::MAX, Instant::now());
    loop {
        let left = round().await?;
        let Some(first) = left.first() else { return Ok(()) };
        if left.len() < fewest {
            (fewest, progressed) = (left.len(), Instant::now());
        } else if progressed.elapsed() > PATIENCE {
            bail!("{first}; {fix}, then run this command again");
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn definition_of(kind: Kind) -> String {
    format!("{}.{GROUP}", kind.plural)
}

/// Empty if the kind is no longer defined.
async fn list(rest: &Rest, kind: Kind) -> Result<Vec<Meta>> {
    let items: Vec<MetaOnly> =
        ignore_missing(rest.list(kind.all("")).await).with_context(|| format!("cannot list {}", kind.plural))?;
    Ok(items.into_iter().map(|item| item.metadata).collect())
}

async fn delete_policy(rest: &Rest, name: &str) -> Result<()> {
    delete(rest, BINDINGS, name).await?;
    delete(rest, POLICIES, name).await
}

async fn delete(rest: &Rest, kind: Kind, name: &str) -> Result<()> {
    ignore_missing(rest.delete_with(kind.one("", name), &json!({})).await)
        .with_context(|| format!("cannot delete the {} {name}", kind.kind))
}

fn ignore_missing<T: Default>(result: Result<T, ApiError>) -> Result<T, ApiError> {
    result.or_else(|error| if error.is_not_found() { Ok(T::default()) } else { Err(error) })
}
