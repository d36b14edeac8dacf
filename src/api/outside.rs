//! A Pool's tie to a licence server whose seats are also used outside the cluster.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_TOKENS;
use crate::Name;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OutsideSpec {
    /// The `berth meter` with this --server writes the pool's Readings.
    #[schemars(with = "String", length(min = 1, max = 253), regex(pattern = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub server: Name,
    /// As the licence server spells it.
    #[schemars(with = "String", length(min = 1, max = 253))]
    pub feature: Name,
    /// Seats that pods never take, for those who come between two readings.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0, max = MAX_TOKENS))]
    pub keep_free: u32,
    #[serde(default = "five_minutes")]
    #[schemars(with = "i32", range(min = 1, max = 2_592_000))]
    pub stale_after_seconds: u32,
    /// With a stale reading, Keep goes by the last figure, Block hands out nothing, and Ignore counts only the cluster's use.
    #[serde(default)]
    pub when_stale: WhenStale,
    /// For readings with no hosts: a holder that has run this long is taken to have checked its seats out.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = 2_592_000))]
    pub checkout_seconds: Option<u32>,
}

fn five_minutes() -> u32 {
    300
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WhenStale {
    #[default]
    Keep,
    Block,
    Ignore,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct OutsideStatus {
    /// As the last Reading has it.
    pub issued: Option<i64>,
    /// The seats in use that are not those of the pool's holders.
    pub used: Option<i64>,
    /// Of the Reading behind these figures.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub taken_at: Option<Timestamp>,
    /// Freed units rest until a reading is taken after this time. A meter reads again when it sees this.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub wanted_after: Option<Timestamp>,
    /// The hosts of pods that have gone, and whose seats are still out.
    #[schemars(with = "Vec<String>")]
    pub lingering: Vec<Name>,
}

impl OutsideSpec {
    /// As a Reading names it.
    pub fn source(&self) -> Name {
        format!("{}/{}", self.server, self.feature).into()
    }
}
