//! Releases of Kubernetes, and the one that the API server runs.

use std::fmt;

use serde::Deserialize;

use super::client::{ApiClient, ApiError};
use crate::api::path::Path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Release {
    pub minor: u16,
    patch: u16,
}

impl Release {
    /// From text such as `Kubernetes v1.34.3` or `v1.30.4-eks-a737599`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split_once("v1.")?.1.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        Some(Self { minor: numbers.next()?.ok()?, patch: numbers.next()?.ok()? })
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v1.{}.{}", self.minor, self.patch)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ServerRelease {
    pub binary: Release,
    /// The minor release whose APIs and features it serves. With `--emulated-version`, an older one than the binary's.
    pub serves: u16,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VersionInfo {
    git_version: String,
    emulation_minor: String,
}

impl ServerRelease {
    /// `None` if the API server names no release.
    pub async fn read(client: &ApiClient) -> Result<Option<Self>, ApiError> {
        let info: VersionInfo = client.get_existing(Path::raw("/version")).await?;
        Ok(Self::parse(&info.git_version, &info.emulation_minor))
    }

    pub fn parse(git_version: &str, emulation_minor: &str) -> Option<Self> {
        let binary = Release::parse(git_version)?;
        // Vendors write minor releases as `33+`.
        Some(Self { binary, serves: emulation_minor.trim_end_matches('+').parse().unwrap_or(binary.minor) })
    }

    pub fn emulates(self) -> bool {
        self.serves < self.binary.minor
    }
}
