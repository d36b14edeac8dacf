//! Compute Engine persistent disks, zonal and regional.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, anyhow, ensure};
use http::request::Parts;
use http::{Request, StatusCode};
use reqsign_core::{Context, ProvideCredential};
use reqsign_google::{FileCredentialProvider, ServiceAccountTokenCredentialProvider, VmMetadataCredentialProvider};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::Handle;
use super::host::{endpoint, variable};
use super::session::{Api, Lease, Refusal, Session, add_bearer, time_until};
use crate::volumes::location::{Location, split_zones};
use crate::volumes::locator::Failure;

/// In the handle of a set of disks that can spread to more zones later, so that no affinity would stay true.
pub const MULTI_ZONE: &str = "/zones/multi-zone/";
/// In a handle: left for the driver to find.
const UNSPECIFIED: &str = "UNSPECIFIED";
const CREDENTIALS_FILE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
const MAX_PAGES: usize = 20;

/// Every part has been checked, so none needs escaping.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Disk {
    /// `None` for Berth's own project.
    project: Option<String>,
    place: Place,
    name: String,
}

/// `zones/Z` or `regions/R`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Place {
    Stated(String),
    /// From the volume's label, which may be out of date.
    Hinted(String),
    Unknown,
}

pub fn parse_handle(handle: &str, zone_label: Option<&str>) -> Result<Handle<Disk>, &'static str> {
    const ADVICE: &str =
        "is not a persistent disk; write projects/P/zones/Z/disks/NAME or projects/P/regions/R/disks/NAME";
    let ["projects", project, scope @ ("zones" | "regions"), place, "disks", name] =
        handle.split('/').collect::<Vec<_>>()[..]
    else {
        return Err(ADVICE);
    };
    let mut disk = parse_name(name, zone_label).map_err(|_| ADVICE)?;
    if project != UNSPECIFIED {
        disk.project = Some(is_project(project).then(|| project.into()).ok_or(ADVICE)?);
    }
    match (scope, place) {
        (_, UNSPECIFIED) => {}
        ("zones", zone) => return location_of(&[zone]).map(Handle::Located).ok_or(ADVICE),
        (_, region) if is_name(region) => disk.place = Place::Stated(format!("regions/{region}")),
        _ => return Err(ADVICE),
    }
    Ok(Handle::Names(disk))
}

pub fn parse_name(name: &str, zone_label: Option<&str>) -> Result<Disk, &'static str> {
    if !is_name(name) {
        return Err("is not the name of a persistent disk; use lower-case letters, digits and '-'");
    }
    let zones: Vec<&str> = zone_label.into_iter().flat_map(split_zones).collect();
    let place = match (&zones[..], location_of(&zones).as_ref().and_then(Location::region)) {
        (_, None) => Place::Unknown,
        ([zone], _) => Place::Hinted(format!("zones/{zone}")),
        (_, Some(region)) => Place::Hinted(format!("regions/{region}")),
    };
    Ok(Disk { project: None, place, name: name.into() })
}

fn is_name(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

/// Old projects have a domain in front, as in example.com:project.
fn is_project(text: &str) -> bool {
    text.len() <= 320 && text.split(['.', ':']).all(is_name)
}

/// A zone is its region, which ends in a digit, and one more part.
fn location_of(zones: &[&str]) -> Option<Location> {
    let (region, _) = zones.first()?.rsplit_once('-')?;
    let in_region = |zone: &&str| is_name(zone) && zone.rsplit_once('-').is_some_and(|(start, _)| start == region);
    let well_formed = region.ends_with(|c: char| c.is_ascii_digit()) && zones.iter().all(in_region);
    Location::new(zones, Some(region)).ok().filter(|_| well_formed)
}

pub struct Compute {
    session: Session<Google>,
    own_project: OnceCell<String>,
}

impl Compute {
    pub fn new(host: Context) -> Self {
        Self { session: Session::new(Google, host), own_project: OnceCell::new() }
    }

    pub async fn locate(&self, Disk { project, place, name }: &Disk) -> Result<Location, Failure> {
        let project = match project {
            Some(project) => project,
            None => {
                let found = self.own_project.get_or_try_init(|| own_project(&self.session.host)).await;
                found.context("cannot tell the Google Cloud project; set GOOGLE_CLOUD_PROJECT")?
            }
        };
        if let Place::Stated(path) | Place::Hinted(path) = place {
            match self.get::<Described>(&format!("{project}/{path}/disks/{name}")).await {
                Err(Failure::NotFound(_)) if matches!(place, Place::Hinted(_)) => {}
                answer => return answer?.location(),
            }
        }
        self.search(project, name).await
    }

    /// One call covers every zone and region of the project.
    async fn search(&self, project: &str, name: &str) -> Result<Location, Failure> {
        let mut found = Vec::new();
        let mut token = String::new();
        for _ in 0..MAX_PAGES {
            let query = {
                let mut query = url::form_urlencoded::Serializer::new(String::new());
                query.append_pair("filter", &format!("name = \"{name}\""));
                query.extend_pairs(Some(("pageToken", &token)).filter(|_| !token.is_empty())).finish()
            };
            let page: Page = self.get(&format!("{project}/aggregated/disks?{query}")).await?;
            if !page.unreachables.is_empty() {
                return Err(anyhow!("Compute Engine could not search {}", page.unreachables.join(", ")).into());
            }
            let disks = page.items.into_values().flat_map(|scope| scope.disks);
            for disk in disks.filter(|disk| disk.name == name) {
                found.push(disk.location()?);
            }
            token = page.next_page_token;
            if token.is_empty() {
                return match &found[..] {
                    [] => Err(Failure::NotFound(format!("the project {project} has no disk {name}; check the name"))),
                    [only] => Ok(only.clone()),
                    [one, other, ..] => Err(Failure::Invalid(format!(
                        "there is a disk {name} in {one} and another in {other}; say which with a zone label"
                    ))),
                };
            }
        }
        Err(anyhow!("the search for {name} took more than {MAX_PAGES} pages; give the volume a zone label").into())
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        let public = "https://compute.googleapis.com/compute/v1";
        let base = endpoint(&self.session.host, "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", public);
        let body = self.session.get(&format!("{base}/projects/{path}")).await?;
        Ok(serde_json::from_slice(&body).context("cannot read Compute Engine's reply")?)
    }
}

async fn own_project(host: &Context) -> Result<String> {
    let from_file = credentials_file(host).await?.and_then(|(_, file)| file["project_id"].as_str().map(String::from));
    let project = match variable(host, "GOOGLE_CLOUD_PROJECT").or(from_file) {
        Some(project) => project,
        None => {
            let server = variable(host, "GCE_METADATA_HOST").unwrap_or_else(|| "metadata.google.internal".into());
            let request = Request::get(format!("http://{server}/computeMetadata/v1/project/project-id"));
            let reply = host.http_send_as_string(request.header("Metadata-Flavor", "Google").body("".into())?).await?;
            ensure!(reply.status().is_success(), "the metadata server answered {}", reply.status());
            reply.body().trim().into()
        }
    };
    ensure!(is_project(&project), "{project:?} is not a project ID");
    Ok(project)
}

async fn credentials_file(host: &Context) -> Result<Option<(String, Value)>> {
    let Some(path) = variable(host, CREDENTIALS_FILE) else { return Ok(None) };
    let file = serde_json::from_slice(&host.file_read(&path).await?).with_context(|| format!("{path} is not JSON"))?;
    Ok(Some((path, file)))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Described {
    name: String,
    zone: Option<String>,
    replica_zones: Vec<String>,
}

impl Described {
    fn location(&self) -> Result<Location, Failure> {
        let urls = self.zone.iter().chain(&self.replica_zones);
        let zones: Vec<&str> = urls.filter_map(|url| url.rsplit('/').next()).collect();
        Ok(location_of(&zones).ok_or_else(|| anyhow!("Compute Engine gives the disk no usable zone: {zones:?}"))?)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Page {
    items: BTreeMap<String, Scope>,
    next_page_token: String,
    unreachables: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Scope {
    disks: Vec<Described>,
}

struct Google;

impl Api for Google {
    const NAME: &str = "Compute Engine";
    const PERMISSION: &str = "compute.disks.get and compute.disks.list";
    type Secret = String;

    async fn credential(&self, host: &Context) -> Result<Lease<String>> {
        let credential = match credentials_file(host).await? {
            Some((path, file)) if file["type"] == "service_account" => {
                let mut exchange =
                    ServiceAccountTokenCredentialProvider::from_provider(FileCredentialProvider::new(path));
                if let Some(uri) = file["token_uri"].as_str() {
                    exchange = exchange.with_token_uri(uri)?;
                }
                exchange.provide_credential(host).await?
            }
            Some((path, _)) => FileCredentialProvider::new(path).provide_credential(host).await?,
            None => VmMetadataCredentialProvider::new().provide_credential(host).await.with_context(advice)?,
        };
        let token = credential.and_then(|credential| credential.token).with_context(advice)?;
        Ok((token.access_token, token.expires_at.map(time_until)))
    }

    async fn sign(&self, _: &Context, token: &String, request: &mut Parts) -> Result<()> {
        add_bearer(token, request)
    }

    fn refusal(status: StatusCode, body: &[u8]) -> (Refusal, String) {
        let reply: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = &reply["error"];
        // Compute Engine throttles with a 403.
        let throttled =
            matches!(error["errors"][0]["reason"].as_str(), Some("rateLimitExceeded" | "userRateLimitExceeded"));
        (if throttled { Refusal::Busy } else { status.into() }, error["message"].as_str().unwrap_or_default().into())
    }
}

fn advice() -> String {
    format!("use Workload Identity or the instance's service account, or set {CREDENTIALS_FILE}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zonal_handle_needs_no_lookup() {
        let expected = Location::new(["us-central1-a"], Some("us-central1")).unwrap();
        for project in ["p", "example.com:p", UNSPECIFIED] {
            let handle = format!("projects/{project}/zones/us-central1-a/disks/d");
            assert_eq!(parse_handle(&handle, Some("us-east1-b")), Ok(Handle::Located(expected.clone())));
        }
    }

    #[test]
    fn a_label_is_a_hint_only_if_it_names_zones_of_one_region() {
        let place = |label| parse_name("d", Some(label)).unwrap().place;
        assert_eq!(place("us-east1-b"), Place::Hinted("zones/us-east1-b".into()));
        assert_eq!(place("us-east1-b__us-east1-c"), Place::Hinted("regions/us-east1".into()));
        for label in ["us-east1-b__us-west1-a", "us-east1", "../x1-a"] {
            assert_eq!(place(label), Place::Unknown);
        }
    }

    #[test]
    fn nothing_in_a_handle_can_change_the_request() {
        for handle in [
            "d",
            "projects/../regions/r/disks/d",
            "projects/p/regions/r?x=/disks/d",
            "projects/p/regions/r/disks/d\" OR name = \"e",
            "projects/p/zones/us-central1/disks/d",
            "projects/p/regions/r/disks/d/more",
        ] {
            assert!(parse_handle(handle, None).is_err(), "{handle}");
        }
    }
}
