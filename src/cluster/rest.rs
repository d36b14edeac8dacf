//! Single requests to the API server, each with a deadline and decoded into a type of the
//! caller's choice, so that only the fields in use are ever parsed.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, header};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::meta::{Meta, MetaOnly, Version};

const DEADLINE: Duration = Duration::from_secs(10);
const LIST_DEADLINE: Duration = Duration::from_secs(60);
const PAGE_SIZE: &str = "500";
const JSON: &str = "application/json";

/// A kind of object, by where the API server keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    /// `v1`, or `group/version`.
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

pub const PODS: Kind = Kind::new("v1", "Pod", "pods");
pub const NODES: Kind = Kind::new("v1", "Node", "nodes");
pub const NAMESPACES: Kind = Kind::new("v1", "Namespace", "namespaces");
pub const CONFIG_MAPS: Kind = Kind::new("v1", "ConfigMap", "configmaps");

impl Kind {
    pub const fn new(api_version: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self { api_version, kind, plural }
    }

    /// The collection in one namespace; with `""`, across the cluster.
    pub fn all(&self, namespace: &str) -> Path {
        Path::collection(self.api_version, namespace, self.plural)
    }

    /// One object; `namespace` is `""` for a cluster-scoped kind.
    pub fn one(&self, namespace: &str, name: &str) -> Path {
        self.all(namespace).join(name)
    }
}

/// A request path. Whatever is added to it is escaped, so a name stays a name.
#[derive(Clone, Debug)]
pub struct Path(String);

impl Path {
    /// A path that holds no user's text, such as `/version`.
    pub fn raw(path: impl Into<String>) -> Self {
        Self(path.into())
    }

    /// For a kind whose version is known only at run time; otherwise see [`Kind::all`].
    pub fn collection(api_version: &str, namespace: &str, plural: &str) -> Self {
        let root = Self::raw(if api_version.contains('/') { "/apis" } else { "/api" });
        let mut path = api_version.split('/').fold(root, Self::join);
        if !namespace.is_empty() {
            path = path.join("namespaces").join(namespace);
        }
        path.join(plural)
    }

    pub fn join(mut self, segment: &str) -> Self {
        self.0.push('/');
        self.0.extend(url::form_urlencoded::byte_serialize(segment.as_bytes()));
        self
    }

    pub fn query(mut self, key: &str, value: &str) -> Self {
        self.0.push(if self.0.contains('?') { '&' } else { '?' });
        self.0.push_str(key);
        self.0.push('=');
        self.0.extend(url::form_urlencoded::byte_serialize(value.as_bytes()));
        self
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the API server answered {code}: {message}")]
    Status { code: u16, message: String },
    /// No usable reply came. A write may or may not have taken effect.
    #[error("no answer from the API server: {0}")]
    Unanswered(String),
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Status { code, .. } => Some(*code),
            Self::Unanswered(_) => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// The name is taken, or a UID or version precondition failed.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// The same request may succeed in a moment.
    pub fn is_transient(&self) -> bool {
        self.code().is_none_or(|code| code >= 500 || code == 429 || code == 408)
    }

    pub(super) fn unanswered(error: impl Into<anyhow::Error>) -> Self {
        Self::Unanswered(format!("{:#}", error.into().root_cause()))
    }

    pub(super) fn from_status(code: u16, body: &[u8]) -> Self {
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        let message = match status["message"].as_str() {
            Some(message) => message.to_owned(),
            None => String::from_utf8_lossy(body).trim().chars().take(200).collect(),
        };
        Self::Status { code, message }
    }
}

#[derive(Deserialize)]
pub(super) struct Page<T> {
    pub metadata: PageMeta,
    #[serde(default = "Vec::new", deserialize_with = "super::meta::null_as_default")]
    #[serde(bound(deserialize = "T: Deserialize<'de>"))]
    pub items: Vec<T>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PageMeta {
    pub resource_version: Version,
    pub r#continue: String,
}

/// A connection to one API server. Nothing is retried here: what a failure means is the caller's call.
#[derive(Clone)]
pub struct Rest {
    client: kube::Client,
}

impl Rest {
    pub fn new(client: kube::Client) -> Self {
        Self { client }
    }

    pub fn from_config(mut config: kube::Config) -> anyhow::Result<Self> {
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(5));
        let agent = concat!("berth/", env!("CARGO_PKG_VERSION"));
        config.headers.push((header::USER_AGENT, header::HeaderValue::from_static(agent)));
        Ok(Self::new(kube::Client::try_from(config)?))
    }

    /// The namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// A consistent read; `None` if there is no such object.
    pub async fn get<T: DeserializeOwned>(&self, path: Path) -> Result<Option<T>, ApiError> {
        match self.get_existing(path).await {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(Some),
        }
    }

    /// As [`Self::get`], but absence is an error.
    pub async fn get_existing<T: DeserializeOwned>(&self, path: Path) -> Result<T, ApiError> {
        self.call(Method::GET, path, JSON, Vec::new()).await
    }

    /// As [`Self::get`], but the server sends only the metadata.
    pub async fn get_meta(&self, path: Path) -> Result<Option<Meta>, ApiError> {
        let metadata_only = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
        match self.call::<MetaOnly>(Method::GET, path, metadata_only, Vec::new()).await {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(|object| Some(object.metadata)),
        }
    }

    /// A consistent read of a whole collection.
    pub async fn list<T: DeserializeOwned>(&self, path: Path) -> Result<Vec<T>, ApiError> {
        let mut items = Vec::new();
        let mut token = String::new();
        loop {
            let page: Page<T> = decode(&self.page(&path, &token).await?)?;
            items.extend(page.items);
            token = page.metadata.r#continue;
            if token.is_empty() {
                return Ok(items);
            }
        }
    }

    pub async fn create<T: DeserializeOwned>(&self, path: Path, body: &impl Serialize) -> Result<T, ApiError> {
        self.call(Method::POST, path, JSON, encode(body)?).await
    }

    /// A JSON merge patch. Put `metadata.resourceVersion` or `metadata.uid` in it to make it conditional.
    pub async fn merge<T: DeserializeOwned>(&self, path: Path, patch: &Value) -> Result<T, ApiError> {
        self.call(Method::PATCH, path, "application/merge-patch+json", encode(patch)?).await
    }

    /// A merge patch that merges a built-in kind's lists, such as conditions, by their keys.
    pub async fn merge_lists(&self, path: Path, patch: &Value) -> Result<(), ApiError> {
        self.call::<IgnoredAny>(Method::PATCH, path, "application/strategic-merge-patch+json", encode(patch)?)
            .await
            .map(drop)
    }

    /// A JSON patch: a list of operations, of which all or none are made.
    pub async fn edit<T: DeserializeOwned>(&self, path: Path, operations: &Value) -> Result<T, ApiError> {
        self.call(Method::PATCH, path, "application/json-patch+json", encode(operations)?).await
    }

    /// A server-side apply that takes over the fields it names.
    pub async fn apply<T: DeserializeOwned>(&self, path: Path, manager: &str, object: &Value) -> Result<T, ApiError> {
        let path = path.query("fieldManager", manager).query("force", "true");
        self.call(Method::PATCH, path, "application/apply-patch+yaml", encode(object)?).await
    }

    /// Deletes the object with this UID, never a namesake.
    pub async fn delete(&self, path: Path, uid: &str) -> Result<(), ApiError> {
        self.delete_with(path, &json!({"preconditions": {"uid": uid}})).await
    }

    pub async fn delete_with(&self, path: Path, options: &Value) -> Result<(), ApiError> {
        self.call::<IgnoredAny>(Method::DELETE, path, JSON, encode(options)?).await.map(drop)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: Path,
        content_type: &'static str,
        body: Vec<u8>,
    ) -> Result<T, ApiError> {
        decode(&within(DEADLINE, async { read(self.open(method, path, content_type, body).await?).await }).await?)
    }

    pub(super) async fn page(&self, path: &Path, token: &str) -> Result<Bytes, ApiError> {
        let mut path = path.clone().query("limit", PAGE_SIZE);
        if !token.is_empty() {
            path = path.query("continue", token);
        }
        within(LIST_DEADLINE, async { read(self.open(Method::GET, path, JSON, Vec::new()).await?).await }).await
    }

    pub async fn stream(&self, path: Path) -> Result<Body, ApiError> {
        within(DEADLINE, self.open(Method::GET, path, JSON, Vec::new())).await
    }

    async fn open(
        &self,
        method: Method,
        path: Path,
        content_type: &'static str,
        body: Vec<u8>,
    ) -> Result<Body, ApiError> {
        let request = http::Request::builder()
            .header(if method == Method::GET { header::ACCEPT } else { header::CONTENT_TYPE }, content_type)
            .method(method)
            .uri(path.0)
            .body(Body::from(body))
            .map_err(ApiError::unanswered)?;
        let response = self.client.send(request).await.map_err(ApiError::unanswered)?;
        let status = response.status();
        if status.is_success() {
            Ok(response.into_body())
        } else {
            Err(ApiError::from_status(status.as_u16(), &read(response.into_body()).await?))
        }
    }
}

async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    let late = |_| ApiError::Unanswered(format!("timed out after {} s", deadline.as_secs()));
    tokio::time::timeout(deadline, call).await.map_err(late)?
}

async fn read(body: Body) -> Result<Bytes, ApiError> {
    Ok(body.collect().await.map_err(ApiError::unanswered)?.to_bytes())
}

fn encode(body: &impl Serialize) -> Result<Vec<u8>, ApiError> {
    serde_json::to_vec(body).map_err(ApiError::unanswered)
}

pub(super) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, ApiError> {
    serde_json::from_slice(bytes).map_err(|error| ApiError::Unanswered(format!("cannot decode the reply: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_leave_their_place_in_a_path() {
        let path = PODS.one("a/../b", "c?watch=1").query("labelSelector", "k=v&x");
        assert_eq!(path.0, "/api/v1/namespaces/a%2F..%2Fb/pods/c%3Fwatch%3D1?labelSelector=k%3Dv%26x");
    }
}
