//! Keeps a [`Sink`] in step with a collection: list in pages, watch from there, and list again
//! when the watch cannot be resumed.

use std::time::Duration;

use foldhash::HashSet;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tracing::{debug, error, warn};

use super::meta::{Meta, MetaOnly, Version};
use super::rest::{ApiError, Page, Path, Rest, decode};
use crate::server::health::Check;

/// The server ends each watch after this long, so a longer silence means a dead connection.
const WATCH_SECONDS: u64 = 60;
const SILENCE_LIMIT: Duration = Duration::from_secs(WATCH_SECONDS + 15);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(3);

/// Receives a collection's changes, in order.
pub trait Sink: Send + 'static {
    type Object: DeserializeOwned + Send;

    /// The object was added or changed. It may replace a namesake whose deletion was missed.
    fn apply(&mut self, object: Self::Object);

    /// The object is gone, or has left the watch's selector.
    fn delete(&mut self, meta: &Meta);

    /// A full list has been applied: drop whatever it did not contain.
    fn retain(&mut self, listed: &Listed);
}

/// What a full list contained.
#[derive(Default)]
pub struct Listed {
    uids: HashSet<Box<str>>,
    pub version: Version,
}

impl Listed {
    pub fn contains(&self, uid: &str) -> bool {
        self.uids.contains(uid)
    }
}

/// Feeds `sink` for ever. `check` turns ready after the first list and reports a lasting failure.
///
/// It ends only if the API server's versions go back, after which no cache that orders by them can be trusted.
pub async fn watch<S: Sink>(rest: Rest, path: Path, mut sink: S, check: Check) {
    let mut resume_at = None;
    let mut newest = Version::default();
    let mut pause = FIRST_RETRY;
    loop {
        let step = match &mut resume_at {
            Some(version) => follow(&rest, &path, version, &mut sink, &check).await,
            None => match list(&rest, &path, &mut sink).await {
                Ok(version) if version < newest => {
                    error!(
                        watch = check.name(),
                        "versions have gone back from {newest} to {version}; was etcd restored?"
                    );
                    return;
                }
                listed => listed.map(|version| {
                    resume_at = Some(version);
                    check.mark_synced();
                }),
            },
        };
        newest = newest.max(resume_at.unwrap_or_default());
        match step {
            Ok(()) => pause = FIRST_RETRY,
            Err(error) => {
                // 410: the version is too old. 504: it is too new, as after a restore of etcd.
                if matches!(error.code(), Some(410 | 504)) {
                    resume_at = None;
                    check.mark_behind();
                }
                if error.code() == Some(410) {
                    debug!(watch = check.name(), "the watch expired; listing again");
                } else {
                    let hint = match error.code() {
                        Some(404) => "; install the definitions with `berth manifests crds | kubectl apply -f -`",
                        _ => "",
                    };
                    warn!(watch = check.name(), "the watch failed and will be retried: {error}{hint}");
                    check.mark_failing(format!("{error}{hint}"));
                }
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LAST_RETRY);
            }
        }
    }
}

/// Lists the collection into `sink` once, and returns the version to watch from.
pub async fn list<S: Sink>(rest: &Rest, path: &Path, sink: &mut S) -> Result<Version, ApiError> {
    let mut listed = Listed::default();
    let mut token = String::new();
    loop {
        let bytes = rest.page(path, &token).await?;
        let page: Page<&RawValue> = decode(&bytes)?;
        for item in page.items {
            listed.uids.insert(meta_of(item)?.uid.as_str().into());
            apply(item, sink)?;
        }
        token = page.metadata.r#continue;
        if token.is_empty() {
            listed.version = page.metadata.resource_version;
            sink.retain(&listed);
            return Ok(listed.version);
        }
    }
}

async fn follow<S: Sink>(
    rest: &Rest,
    path: &Path,
    version: &mut Version,
    sink: &mut S,
    check: &Check,
) -> Result<(), ApiError> {
    let path = path
        .clone()
        .query("watch", "true")
        .query("allowWatchBookmarks", "true")
        .query("timeoutSeconds", &WATCH_SECONDS.to_string())
        .query("resourceVersion", &version.to_string());
    let mut body = rest.stream(path).await?;
    let opened = tokio::time::Instant::now();
    let mut pending = Vec::new();
    // A watch that is accepted and then ends in an error at once is still broken.
    let mut proven = false;
    loop {
        let patience = if proven { SILENCE_LIMIT } else { Duration::from_secs(1) };
        let frame = match tokio::time::timeout(patience, body.frame()).await {
            Ok(Some(frame)) => frame.map_err(ApiError::unanswered)?,
            Ok(None) => {
                tokio::time::sleep_until(opened + FIRST_RETRY).await;
                return Ok(());
            }
            Err(_) if proven => return Err(ApiError::Unanswered("the watch went silent".into())),
            Err(_) => hyper::body::Frame::data(bytes::Bytes::new()),
        };
        let Ok(data) = frame.into_data() else { continue };
        pending.extend_from_slice(&data);
        if let Some(end) = data.iter().rposition(|byte| *byte == b'\n') {
            let whole = pending.len() - data.len() + end + 1;
            for event in serde_json::Deserializer::from_slice(&pending[..whole]).into_iter() {
                *version = dispatch(event.map_err(ApiError::unanswered)?, sink)?;
            }
            pending.drain(..whole);
        }
        if !std::mem::replace(&mut proven, true) {
            check.mark_working();
        }
    }
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

fn dispatch<S: Sink>(event: Event<'_>, sink: &mut S) -> Result<Version, ApiError> {
    if event.r#type == "ERROR" {
        let status: serde_json::Value = decode(event.object.get().as_bytes())?;
        let code = status["code"].as_u64().and_then(|code| code.try_into().ok()).unwrap_or(500);
        return Err(ApiError::from_status(code, event.object.get().as_bytes()));
    }
    let meta = meta_of(event.object)?;
    match event.r#type {
        "ADDED" | "MODIFIED" => apply(event.object, sink)?,
        "DELETED" => sink.delete(&meta),
        _ => {}
    }
    Ok(meta.resource_version)
}

/// One unreadable object must not stop the rest. Its last readable state stays in the sink.
fn apply<S: Sink>(object: &RawValue, sink: &mut S) -> Result<(), ApiError> {
    match serde_json::from_str(object.get()) {
        Ok(object) => sink.apply(object),
        Err(cause) => {
            let object = meta_of(object)?.to_ref();
            error!(%object, "cannot read this object, so its change is ignored: {cause}");
        }
    }
    Ok(())
}

fn meta_of(object: &RawValue) -> Result<Meta, ApiError> {
    decode::<MetaOnly>(object.get().as_bytes()).map(|object| object.metadata)
}
