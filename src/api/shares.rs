//! How a Pool is divided between namespaces.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pool::PoolSpec;
use crate::Name;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Age,
    FairShare,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamespaceShare {
    #[schemars(with = "String", length(min = 1, max = 63), regex(pattern = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub namespace: Name,
    /// Its part of the pool, against those of the other namespaces that want it.
    #[serde(default = "super::schema::one")]
    #[schemars(with = "i32", range(min = 1))]
    pub weight: u32,
    /// Up to this many, it goes before any priority, and in a pool that preempts takes them back. Others may use them meanwhile.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0))]
    pub guaranteed: u32,
    /// It never holds more, even if units idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub max: Option<u32>,
}

/// When a namespace last got units. Between equal shares, the one that has waited longest goes first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LastServed {
    #[schemars(with = "String")]
    pub namespace: Name,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub at: jiff::Timestamp,
}

impl PoolSpec {
    pub fn is_fair(&self) -> bool {
        self.order == Some(Order::FairShare)
    }

    fn share_of(&self, namespace: &str) -> Option<&NamespaceShare> {
        self.shares.iter().find(|share| share.namespace == namespace)
    }

    pub fn weight_of(&self, namespace: &str) -> u32 {
        self.share_of(namespace).map_or(1, |share| share.weight.max(1))
    }

    pub fn guarantee_of(&self, namespace: &str) -> i64 {
        self.share_of(namespace).map_or(0, |share| share.guaranteed.into())
    }

    /// The most that the namespace may hold.
    pub fn limit_for(&self, namespace: &str) -> Option<u32> {
        self.share_of(namespace)
            .and_then(|share| share.max)
            .into_iter()
            .chain(self.max_per_namespace)
            .chain(self.quotas.get(namespace).copied())
            .min()
    }

    /// Whether it matters what each namespace holds.
    pub fn tells_teams_apart(&self) -> bool {
        self.is_fair() || !self.shares.is_empty() || self.max_per_namespace.is_some()
    }
}
