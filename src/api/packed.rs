//! The two kinds in which Berth publishes what it knows. Their content is JSON, deflated and in base64, so
//! that the API server has one short string to check and store.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Berth writes a small part of this.
const MOST_UNPACKED: u64 = 64 << 20;

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1",
    kind = "PoolSummary",
    plural = "poolsummaries",
    root = "PoolSummaryResource",
    doc = "The totals of the Pool of this name, with no pod's name in them. Berth writes it, for `berth status`."
)]
pub struct PoolSummarySpec {
    /// JSON, deflated and in base64.
    #[schemars(with = "String")]
    pub content: Packed,
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1",
    kind = "HistoryPage",
    root = "HistoryPageResource",
    doc = "A part of the record of holds and waits, with no pod's name in it. Berth writes it, for `berth usage`."
)]
pub struct HistoryPageSpec {
    /// JSON, deflated and in base64.
    #[schemars(with = "String")]
    pub content: Packed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Packed(Arc<str>);

impl Packed {
    pub fn of(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let mut deflated = DeflateEncoder::new(Vec::new(), Compression::default());
        std::io::Write::write_all(&mut deflated, &serde_json::to_vec(value)?)?;
        Ok(Self(BASE64_STANDARD.encode(deflated.finish()?).into()))
    }

    pub fn open<T: DeserializeOwned>(&self) -> Result<T> {
        let (deflated, mut json) = (BASE64_STANDARD.decode(&*self.0).context("it is not base64")?, Vec::new());
        DeflateDecoder::new(&deflated[..]).take(MOST_UNPACKED).read_to_end(&mut json).context("it is not deflated")?;
        Ok(serde_json::from_slice(&json)?)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
