//! Lets a container's `envFrom` win over a pool's variables.
//!
//! Berth's variables go into `env`, which the kubelet puts above `envFrom`. So Berth leaves out
//! those that a ConfigMap there sets. It may not read Secrets, and can only warn of them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::lookup::Lookup;
use crate::Name;
use crate::hash::HashSet;
use crate::model::variables::{OWN_PREFIX, Variables};

/// Each can cost a read.
const MAX_SOURCES: usize = 32;
const MAX_NAMES_SHOWN: usize = 5;

#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvFrom {
    prefix: Name,
    config_map_ref: Option<Reference>,
    secret_ref: Option<Reference>,
}

#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default)]
struct Reference {
    name: Name,
}

/// The names of Berth's variables that each source sets too.
#[derive(Default)]
pub struct Overrides<'a> {
    names: BTreeMap<&'a EnvFrom, Vec<&'a str>>,
    pub warnings: Vec<String>,
}

impl<'a> Overrides<'a> {
    pub async fn find(lookup: &Lookup<'_>, sources: BTreeSet<&'a EnvFrom>, variables: &'a Variables) -> Self {
        let mut overrides = Self::default();
        let contested: Vec<&str> =
            variables.keys().map(String::as_str).filter(|name| !name.starts_with(OWN_PREFIX)).collect();
        if sources.len() > MAX_SOURCES && !contested.is_empty() {
            let source = format!("a source past the limit of {MAX_SOURCES}");
            overrides.warnings.push(warning(&source, &contested));
        }
        for source in sources.into_iter().take(MAX_SOURCES) {
            let mut names = contested.clone();
            names.retain(|name| name.starts_with(source.prefix.as_str()));
            match (&source.config_map_ref, &source.secret_ref) {
                _ if names.is_empty() => {}
                (Some(Reference { name }), _) => match lookup.keys(name).await {
                    Ok(Some(keys)) => {
                        names.retain(|name| keys.contains_key(&name[source.prefix.len()..]));
                        overrides.names.insert(source, names);
                    }
                    unseen => {
                        overrides.warnings.push(warning(&format!("the ConfigMap {name:?}"), &names));
                        overrides.warnings.extend(unseen.err().filter(|cause| !overrides.warnings.contains(cause)));
                    }
                },
                (_, Some(Reference { name })) => {
                    overrides.warnings.push(warning(&format!("the Secret {name:?}"), &names))
                }
                (None, None) => {}
            }
        }
        overrides
    }

    /// The names that a container with these sources sets itself.
    pub fn of(&self, sources: &[EnvFrom]) -> HashSet<&'a str> {
        let sources: BTreeSet<&EnvFrom> = sources.iter().collect();
        let used = self.names.iter().filter(|(source, _)| sources.contains(**source));
        used.flat_map(|(_, names)| names).copied().collect()
    }
}

fn warning(source: &str, names: &[&str]) -> String {
    let mut shown = names[..names.len().min(MAX_NAMES_SHOWN)].join(" or ");
    if names.len() > MAX_NAMES_SHOWN {
        shown += &format!(" or one of {} more", names.len() - MAX_NAMES_SHOWN);
    }
    format!(
        "Berth cannot see into this envFrom: if {source} sets {shown}, the pool's value wins; to keep your own, name it under env"
    )
}
