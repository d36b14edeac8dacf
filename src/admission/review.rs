//! The AdmissionReview protocol: decodes a request, calls a handler and encodes its answer.

use axum::Router;
use axum::body::Body;
use axum::routing::post;
use base64::Engine;
use http::StatusCode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::cluster::rest::Kind;
use crate::server::Context;
use crate::server::body::{BodyError, BodyLimits, json_reply};

/// The API server takes objects of up to 3 MiB, and a review may carry two.
const MAX_BODY: usize = 8 << 20;
const MAX_BODIES: usize = 64 << 20;

/// The creation of one object. Other operations are allowed without asking the handler.
pub struct Creation {
    pub namespace: String,
    object: Box<RawValue>,
}

impl Creation {
    /// The object, as a type that names only the fields in use.
    pub fn object<T: DeserializeOwned>(&self) -> Result<T, Denial> {
        serde_json::from_str(self.object.get())
            .map_err(|error| Denial::malformed(format!("cannot read the object: {error}")))
    }
}

#[derive(Debug, Default)]
pub struct Admitted {
    pub patch: Patch,
    /// Shown by kubectl.
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Denial {
    code: u16,
    pub message: String,
}

impl Denial {
    /// The object is wrong, and the message says how to fix it.
    pub fn forbidden(message: impl Into<String>) -> Self {
        Self { code: 403, message: message.into() }
    }

    /// Berth cannot tell right now; the same request may pass later.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self { code: 503, message: message.into() }
    }

    fn malformed(message: String) -> Self {
        Self { code: 400, message }
    }
}

/// A JSON patch. Paths are given as segments, so a key with `/` or `~` stays one key.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Patch(Vec<Value>);

impl Patch {
    /// Sets a field, or inserts into a list at an index or at `"-"`. The parent must exist.
    pub fn add(&mut self, path: &[&str], value: impl Serialize) {
        self.0.push(json!({"op": "add", "path": pointer(path), "value": value}));
    }

    pub fn remove(&mut self, path: &[&str]) {
        self.0.push(json!({"op": "remove", "path": pointer(path)}));
    }
}

fn pointer(path: &[&str]) -> String {
    path.iter().map(|segment| format!("/{}", segment.replace('~', "~0").replace('/', "~1"))).collect()
}

/// Serves `handler` at `path`, for creations of `kind`.
pub fn route<F>(
    context: &Context,
    path: &'static str,
    kind: Kind,
    handler: impl Fn(Creation) -> F + Clone + Send + Sync + 'static,
) -> Router
where
    F: Future<Output = Result<Admitted, Denial>> + Send,
{
    let limits = BodyLimits::new(MAX_BODY, MAX_BODIES);
    let duration = context.metrics.request_duration.with_label_values(&[path]);
    let serve = move |body: Body| async move {
        let _timer = duration.start_timer();
        let refuse = |status, message| json_reply(status, &reply("", Err(Denial::malformed(message))));
        let body = match limits.read(body).await {
            Ok(body) => body,
            Err(error @ BodyError::TooLarge(_)) => return refuse(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
            Err(error) => return refuse(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
        };
        let request = match decode(&body.bytes) {
            Ok(request) => request,
            Err(error) => {
                return refuse(
                    StatusCode::BAD_REQUEST,
                    format!("the body is not an AdmissionReview with a request: {error}"),
                );
            }
        };
        let uid = request.uid.clone();
        let answer = match request.into_creation(kind) {
            Ok(Some(creation)) => handler(creation).await,
            Ok(None) => Ok(Admitted::default()),
            Err(denial) => Err(denial),
        };
        json_reply(StatusCode::OK, &reply(&uid, answer))
    };
    Router::new().route(path, post(serve))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Request {
    uid: String,
    kind: Option<RequestKind>,
    operation: Option<String>,
    sub_resource: Option<String>,
    namespace: Option<String>,
    object: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct RequestKind {
    kind: String,
}

pub(super) fn decode(body: &[u8]) -> serde_json::Result<Request> {
    #[derive(Deserialize)]
    struct Review {
        request: Request,
    }
    serde_json::from_slice::<Review>(body).map(|review| review.request)
}

impl Request {
    pub(super) fn into_creation(self, expected: Kind) -> Result<Option<Creation>, Denial> {
        if self.operation.is_some_and(|operation| operation != "CREATE")
            || self.sub_resource.is_some_and(|name| !name.is_empty())
        {
            return Ok(None);
        }
        if let Some(RequestKind { kind }) = self.kind.filter(|found| found.kind != expected.kind) {
            return Err(Denial::malformed(format!(
                "this route admits a {}, not a {kind:?}; fix the webhook's rules",
                expected.kind
            )));
        }
        let object = self.object.filter(|object| object.get().starts_with('{'));
        let object = object.ok_or_else(|| Denial::malformed(format!("request.object must be a {}", expected.kind)))?;
        Ok(Some(Creation { namespace: self.namespace.unwrap_or_default(), object }))
    }
}

fn reply(uid: &str, answer: Result<Admitted, Denial>) -> Value {
    let mut response = json!({"uid": uid, "allowed": answer.is_ok()});
    match answer {
        Ok(Admitted { patch, warnings }) => {
            if !patch.0.is_empty() {
                response["patchType"] = "JSONPatch".into();
                response["patch"] = base64::prelude::BASE64_STANDARD.encode(Value::Array(patch.0).to_string()).into();
            }
            if !warnings.is_empty() {
                response["warnings"] = warnings.into();
            }
        }
        Err(Denial { code, message }) => response["status"] = json!({"code": code, "message": message}),
    }
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}
