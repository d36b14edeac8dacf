//! The environment variables that tell a container what it was given.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde_json::{Value, json};

use super::lookup::Supply;
use super::patch::{MAX_PATCH, too_large};
use crate::api::keys::{DEVICES_PREFIX, attribute_annotation};
use crate::server::memory::Share;
use crate::server::review::Denial;

/// Starts the names that Berth makes up.
pub const OWN_PREFIX: &str = "BERTH_";
/// What a variable adds to a patch beside its name and value, at the least.
pub const ENTRY_BYTES: usize = r#"{"name":"","value":""},"#.len();
/// The bookkeeping for one name.
const OFFER_BYTES: usize = 512;
/// Linux starts no program that has a longer `NAME=value`, with its closing NUL.
const MAX_VARIABLE: usize = 128 << 10;

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// As it stands in the pod, escaped for the kubelet.
    Text(String),
    /// A field of the pod that is only known once it is bound.
    Field(String),
}

pub type Variables = BTreeMap<String, Source>;

impl Source {
    pub fn to_env(&self, name: &str) -> Value {
        match self {
            Self::Text(text) => json!({"name": name, "value": text}),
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

pub fn tells_units(variable: &str) -> bool {
    variable.starts_with(OWN_PREFIX) && (variable.ends_with("_DEVICES") || variable.ends_with("_COUNT"))
}

/// The first value offered for a name, and where it and the first other value come from.
struct Offer {
    source: Source,
    origin: String,
    rival: Option<String>,
}

struct Offers<'a> {
    by_name: BTreeMap<String, Offer>,
    /// What they would add to one container.
    size: usize,
    memory: &'a Share,
}

impl Offers<'_> {
    fn add(&mut self, name: String, source: Source, origin: &str) -> Result<(), Denial> {
        match self.by_name.entry(name) {
            Entry::Occupied(taken) => {
                let first = taken.into_mut();
                if first.source != source && first.rival.is_none() {
                    first.rival = Some(origin.into());
                }
            }
            Entry::Vacant(free) => {
                let (Source::Text(value) | Source::Field(value)) = &source;
                let size = free.key().len() + value.len() + ENTRY_BYTES;
                self.size += size;
                if self.size > MAX_PATCH {
                    return Err(too_large());
                }
                self.memory.take(size + origin.len() + OFFER_BYTES).map_err(Denial::unread)?;
                free.insert(Offer { source, origin: origin.into(), rival: None });
            }
        }
        Ok(())
    }

    fn add_text(&mut self, name: String, text: &str, origin: &str) -> Result<(), Denial> {
        if text.contains('\0') {
            return Err(Denial::forbidden(format!("{origin} holds a NUL character, which no variable can; remove it")));
        }
        if name.len() + text.len() + 2 > MAX_VARIABLE {
            return Err(Denial::forbidden(format!(
                "{origin} is longer than the limit of {} KiB for a variable; mount it as a file instead",
                MAX_VARIABLE >> 10
            )));
        }
        self.add(name, Source::Text(escape(text)), origin)
    }
}

/// The variables for these asks, and a warning for each name that had to be dropped.
pub fn collect(supplies: &[Supply], memory: &Share) -> Result<(Variables, Vec<String>), Denial> {
    let annotation = |key: String| Source::Field(format!("metadata.annotations['{key}']"));
    let mut fixed = Variables::new();
    let mut offers = Offers { by_name: BTreeMap::new(), size: 0, memory };
    for (at, supply) in supplies.iter().enumerate() {
        let (pool, prefix) = (&supply.pool, format!("{OWN_PREFIX}{}", upper(&supply.pool)));
        if !supplies[..at].iter().any(|earlier| earlier.pool == *pool) {
            if supply.spec.tokens.is_some() {
                let count: u64 =
                    supplies.iter().filter(|each| each.pool == *pool).map(|each| u64::from(each.count)).sum();
                fixed.insert(format!("{prefix}_COUNT"), Source::Text(count.to_string()));
            } else {
                fixed.insert(format!("{prefix}_DEVICES"), annotation(format!("{DEVICES_PREFIX}{pool}")));
            }
            fixed.insert(format!("{prefix}_NODE"), Source::Field("spec.nodeName".into()));
            for attribute in supply.attributes.iter() {
                let (name, origin) = (upper(attribute), format!("attribute {attribute:?} of pool {pool}"));
                offers.add(format!("{prefix}_{name}"), annotation(attribute_annotation(pool, attribute)), &origin)?;
            }
            for (name, value) in &supply.spec.env {
                offers.add_text(name.clone(), value, &format!("{name} in the env of pool {pool}"))?;
            }
            for (key, value) in supply.pool_parameters.iter() {
                for name in [format!("admin_{}", key.to_lowercase()), format!("{prefix}_ADMIN_{}", upper(key))] {
                    offers.add_text(name, value, &format!("parameter {key} of pool {pool}"))?;
                }
            }
        }
        let claim = supply.claim.as_deref().unwrap_or_default();
        let has_sibling =
            supplies.iter().any(|other| other.pool == *pool && other.claim.is_some() && other.claim != supply.claim);
        for (key, value) in supply.claim_parameters.iter() {
            let own_name = has_sibling.then(|| format!("{prefix}_{}_USER_{}", upper(claim), upper(key)));
            let shared_names = [format!("user_{}", key.to_lowercase()), format!("{prefix}_USER_{}", upper(key))];
            for name in shared_names.into_iter().chain(own_name) {
                offers.add_text(name, value, &format!("parameter {key} of claim {claim}"))?;
            }
        }
    }

    let mut warnings = Vec::new();
    for (name, Offer { source, origin, rival }) in offers.by_name {
        match (fixed.entry(name), rival) {
            (Entry::Occupied(taken), _) => {
                warnings.push(format!("{origin} is not passed as {}, which Berth sets itself", taken.key()))
            }
            (Entry::Vacant(free), Some(other)) => {
                warnings.push(format!("{} is not set, because {origin} and {other} disagree", free.key()));
            }
            (Entry::Vacant(free), None) => _ = free.insert(source),
        }
    }
    Ok((fixed, warnings))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a container sees, by the documented rules for `$(NAME)` and `$$`.
    fn expand(value: &str) -> String {
        match value.split_once('$') {
            None => value.into(),
            Some((before, after)) => {
                match (after.strip_prefix('$'), after.strip_prefix('(').and_then(|client| client.split_once(')'))) {
                    (Some(client), _) => format!("{before}${}", expand(client)),
                    (_, Some((_, client))) => format!("{before}EXPANDED{}", expand(client)),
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
            pool_parameters: BTreeMap::from([("Port".into(), port.into()), ("site".into(), "east".into())]).into(),
            ..Supply::default()
        };
        let memory = crate::server::memory::Budget::new(1 << 20).share();
        let (variables, warnings) = collect(&[supply("a-b", "1"), supply("c", "2")], &memory).unwrap();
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
