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
    /// It goes first until it holds this many. Others may use them meanwhile.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0))]
    pub guaranteed: u32,
    /// It never holds more, even if units idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub max: Option<u32>,
}

/// How far a namespace is into its share. The least is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShareUsed {
    has_its_guarantee: bool,
    /// In fixed point.
    held_for_its_weight: i128,
}

impl ShareUsed {
    pub const LEAST: Self = Self { has_its_guarantee: false, held_for_its_weight: i128::MIN };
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
        self.share_of(namespace).and_then(|share| share.max).into_iter().chain(self.max_per_namespace).min()
    }

    pub fn share_used(&self, namespace: &str, held: i64) -> ShareUsed {
        ShareUsed {
            has_its_guarantee: held >= self.guarantee_of(namespace),
            held_for_its_weight: (i128::from(held) << 32) / i128::from(self.weight_of(namespace)),
        }
    }
}
