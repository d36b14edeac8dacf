//! Watches a DRA kind in whichever version the API server offers, and follows it through upgrades.

use std::time::Duration;

use serde::Deserialize;
use tracing::{info, warn};

use crate::Name;
use crate::api::path::{Kind, Path};
use crate::cluster::client::{ApiClient, ApiError};
use crate::cluster::health::Check;
use crate::cluster::watch::{Listed, Sink, watch};

/// Well below the time after which a broken watch makes the replica unready.
const RECHECK: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

/// The versions of one kind, best first.
pub type Versions = [Kind; 3];

pub const CLAIMS: Versions = versions("ResourceClaim", "resourceclaims", "resource.k8s.io/v1beta1");
pub const SLICES: Versions = versions("ResourceSlice", "resourceslices", "resource.k8s.io/v1beta1");
pub const CLASSES: Versions = versions("DeviceClass", "deviceclasses", "resource.k8s.io/v1beta1");
pub const RULES: Versions = versions("DeviceTaintRule", "devicetaintrules", "resource.k8s.io/v1alpha3");

const fn versions(kind: &'static str, plural: &'static str, oldest: &'static str) -> Versions {
    let (v1, v1beta2) = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2");
    [Kind::new(v1, kind, plural), Kind::new(v1beta2, kind, plural), Kind::new(oldest, kind, plural)]
}

#[derive(Clone, Copy, PartialEq)]
pub struct Served {
    pub kind: Kind,
    pub has_status: bool,
}

#[derive(Deserialize)]
struct ResourceList {
    #[serde(default)]
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    name: Name,
}

/// Feeds `sink` for ever. A kind that is not served counts as empty. `found` hears of each version.
pub async fn follow(
    client: ApiClient,
    versions: Versions,
    mut sink: impl Sink + Clone,
    check: Check,
    found: impl Fn(Option<Served>),
) {
    let plural = versions[0].plural;
    let mut served = loop {
        match discover(&client, versions).await {
            Ok(served) => break served,
            Err(error) => {
                warn!("cannot find out which version of {plural} is served; will retry: {error}");
                check.mark_failing(error.to_string());
                tokio::time::sleep(RETRY).await;
            }
        }
    };
    loop {
        found(served);
        let changed = next_change(&client, versions, served);
        served = if let Some(Served { kind, .. }) = served {
            info!("watching {plural} in {}", kind.api_version);
            tokio::select! {
                next = changed => next,
                () = watch(client.clone(), kind.all(""), sink.clone(), check.clone()) => return,
            }
        } else {
            info!("this cluster serves no {plural}; they will be watched if it starts to");
            sink.retain(&Listed::default());
            check.mark_working();
            check.mark_synced();
            changed.await
        };
    }
}

async fn next_change(client: &ApiClient, versions: Versions, current: Option<Served>) -> Option<Served> {
    loop {
        tokio::time::sleep(RECHECK).await;
        match discover(client, versions).await {
            Ok(served) if served != current => return served,
            _ => {}
        }
    }
}

async fn discover(client: &ApiClient, versions: Versions) -> Result<Option<Served>, ApiError> {
    for kind in versions {
        let Some(list) = client.get::<ResourceList>(Path::raw(format!("/apis/{}", kind.api_version))).await? else {
            continue;
        };
        let offers = |name: &str| list.resources.iter().any(|resource| resource.name == name);
        if offers(kind.plural) {
            return Ok(Some(Served { kind, has_status: offers(&format!("{}/status", kind.plural)) }));
        }
    }
    Ok(None)
}
