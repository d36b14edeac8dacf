//! What a licence server said about its features.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde::Serialize;

use super::quote;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    pub features: BTreeMap<String, Feature>,
    /// Features that are listed with no usable count, each with the rest of a sentence that says why.
    #[serde(skip)]
    pub(super) unreadable: BTreeMap<String, String>,
    /// Why features may be absent.
    #[serde(skip)]
    pub(super) gap: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Feature {
    pub issued: u64,
    pub in_use: u64,
    /// Seats by host name as printed, never more in all than `in_use`. `None` if only the totals are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts: Option<BTreeMap<String, u64>>,
}

impl Report {
    /// Case matters only between names that differ in nothing else.
    pub fn feature(&self, name: &str) -> Result<&Feature> {
        let name = name.trim();
        let alike: Vec<_> = self.names().filter(|real| real.eq_ignore_ascii_case(name)).collect();
        let real = match alike[..] {
            [] => bail!("the report has no feature {}; {}", quote(name), self.advice(name)),
            [only] => only,
            _ if alike.contains(&name) => name,
            [one, other, ..] => {
                bail!("feature {} could be {} or {}; write it in that case", quote(name), quote(one), quote(other))
            }
        };
        match self.features.get(real) {
            Some(feature) => Ok(feature),
            None => bail!("feature {} {}", quote(real), self.unreadable.get(real).map_or("", String::as_str)),
        }
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.features.keys().chain(self.unreadable.keys()).map(String::as_str)
    }

    fn advice(&self, name: &str) -> String {
        let name = name.to_lowercase();
        let nearest = self.names().min_by_key(|real| strsim::osa_distance(&name, &real.to_lowercase()));
        let nearest = nearest.map_or("it lists none".into(), |real| format!("the nearest is {}", quote(real)));
        self.gap.as_ref().map_or_else(|| nearest.clone(), |gap| format!("{nearest}, and {gap}"))
    }
}
