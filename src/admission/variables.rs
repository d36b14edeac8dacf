//! The environment variables that tell a container what it was given.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde_json::{Value, json};

use super::lookup::Supply;
use crate::api::keys::{DEVICES_PREFIX, attribute_annotation};

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Text(String),
    /// A field of the pod that is only known once it is bound.
    Field(String),
}

pub type Variables = BTreeMap<String, Source>;

impl Source {
    pub fn to_env(&self, name: &str) -> Value {
        match self {
            Self::Text(text) => json!({"name": name, "value": escape(text)}),
            Self::Field(path) => {
                json!({"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}})
            }
        }
    }
}

/// The kubelet expands `$(NAME)` and turns `$$` into `$`. Any other `$` is left alone.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        escaped.push(character);
        if character == '$' && text[at + 1..].starts_with(['$', '(']) {
            escaped.push('$');
        }
    }
    escaped
}

fn upper(text: &str) -> String {
    text.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' }).collect()
}

/// The variables for these asks, and a warning for each name that had to be dropped.
pub fn collect(supplies: &[Supply]) -> (Variables, Vec<String>) {
    let annotation = |key: String| Source::Field(format!("metadata.annotations['{key}']"));
    let mut fixed = Variables::new();
    // Each name with all that want it: their values, and where those come from.
    let mut wanted: BTreeMap<String, Vec<(Source, String)>> = BTreeMap::new();
    let mut want =
        |name: String, source: Source, origin: String| wanted.entry(name).or_default().push((source, origin));
    for supply in supplies {
        let (pool, prefix) = (&supply.pool, format!("BERTH_{}", upper(&supply.pool)));
        fixed.insert(format!("{prefix}_DEVICES"), annotation(format!("{DEVICES_PREFIX}{pool}")));
        fixed.insert(format!("{prefix}_NODE"), Source::Field("spec.nodeName".into()));
        for attribute in supply.attributes.iter() {
            let origin = format!("attribute {attribute:?} of pool {pool}");
            want(format!("{prefix}_{}", upper(attribute)), annotation(attribute_annotation(pool, attribute)), origin);
        }
        for (name, value) in &supply.spec.env {
            want(name.clone(), Source::Text(value.clone()), format!("the env of pool {pool}"));
        }
        for (key, value) in &supply.pool_parameters {
            for name in [format!("admin_{}", key.to_lowercase()), format!("{prefix}_ADMIN_{}", upper(key))] {
                want(name, Source::Text(value.clone()), format!("parameter {key} of pool {pool}"));
            }
        }
        let claim = supply.claim.as_deref().unwrap_or_default();
        let has_sibling =
            supplies.iter().any(|other| other.pool == *pool && other.claim.is_some() && other.claim != supply.claim);
        for (key, value) in &supply.claim_parameters {
            let own_name = has_sibling.then(|| format!("{prefix}_{}_USER_{}", upper(claim), upper(key)));
            for name in [format!("user_{}", key.to_lowercase()), format!("{prefix}_USER_{}", upper(key))]
                .into_iter()
                .chain(own_name)
            {
                want(name, Source::Text(value.clone()), format!("parameter {key} of claim {claim}"));
            }
        }
    }

    let mut warnings = Vec::new();
    for (name, rivals) in wanted {
        let (source, origin) = &rivals[0];
        match (fixed.entry(name), rivals.iter().find(|(other, _)| other != source)) {
            (Entry::Occupied(taken), _) => {
                warnings.push(format!("{origin} is not passed as {}, which Berth sets itself", taken.key()))
            }
            (Entry::Vacant(free), Some((_, other))) => {
                warnings.push(format!("{} is not set, because {origin} and {other} disagree", free.key()));
            }
            (Entry::Vacant(free), None) => _ = free.insert(source.clone()),
        }
    }
    (fixed, warnings)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a container sees, by the documented rules for `$(NAME)` and `$$`.
    fn expand(value: &str) -> String {
        match value.split_once('$') {
            None => value.into(),
            Some((before, after)) => {
                match (after.strip_prefix('$'), after.strip_prefix('(').and_then(|rest| rest.split_once(')'))) {
                    (Some(rest), _) => format!("{before}${}", expand(rest)),
                    (_, Some((_, rest))) => format!("{before}EXPANDED{}", expand(rest)),
                    _ => format!("{before}${}", expand(after)),
                }
            }
        }
    }

    #[test]
    fn values_arrive_as_typed() {
        assert_eq!(escape("$(HOME) costs $5"), "$$(HOME) costs $5");
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2_000 {
            let typed: String = (0..random.usize(..9)).map(|_| ['$', '$', '(', ')', 'é'][random.usize(..5)]).collect();
            assert_eq!(expand(&escape(&typed)), typed);
        }
    }

    #[test]
    fn a_clash_drops_the_bare_name_and_keeps_the_qualified_ones() {
        let supply = |pool: &str, port: &str| Supply {
            pool: pool.into(),
            pool_parameters: [("Port".into(), port.into()), ("site".into(), "east".into())].into(),
            ..Supply::default()
        };
        let (variables, warnings) = collect(&[supply("a-b", "1"), supply("c", "2")]);
        assert_eq!(
            warnings,
            ["admin_port is not set, because parameter Port of pool a-b and parameter Port of pool c disagree"]
        );
        assert!(!variables.contains_key("admin_port"));
        for (name, value) in [("BERTH_A_B_ADMIN_PORT", "1"), ("BERTH_C_ADMIN_PORT", "2"), ("admin_site", "east")] {
            assert_eq!(variables[name], Source::Text(value.into()));
        }
    }
}
