//! Compares a pod's requests with what a node has left, in kube-scheduler's words.

use std::fmt;

use super::node::{Load, Node};
use super::resources::{Resources, is_extended, is_servable};
use crate::Name;
use crate::api::keys::is_word;

/// Extended resources that fit leaves alone.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Ignored {
    /// Extended resources that the fit check skips
    #[arg(long = "ignored-resources", value_name = "NAMES", value_delimiter = ',', value_parser = resource_name)]
    pub names: Vec<String>,
    /// Groups (the text before "/") of extended resources that the fit check skips
    #[arg(long = "ignored-resource-groups", value_name = "GROUPS", value_delimiter = ',', value_parser = group_name)]
    pub groups: Vec<String>,
    /// Skipped only on nodes that advertise none, where DRA or another extender serves them.
    #[arg(skip)]
    pub served: Vec<Name>,
}

fn resource_name(text: &str) -> Result<String, String> {
    let text = text.trim();
    let (prefix, name) = text.split_once('/').unwrap_or(("a", text));
    let valid =
        is_word(name, 63) && is_word(prefix, 253) && !prefix.contains(|c: char| c == '_' || c.is_ascii_uppercase());
    if valid { Ok(text.into()) } else { Err("write a resource's name, such as example.com/gpu".into()) }
}

fn group_name(text: &str) -> Result<String, String> {
    let text = text.trim();
    if is_word(text, 63) {
        Ok(text.into())
    } else {
        Err("write only the part before \"/\", such as example.com".into())
    }
}

impl Ignored {
    fn covers(&self, name: &str) -> bool {
        let group = name.split_once('/').map_or(name, |(group, _)| group);
        is_extended(name)
            && (self.names.iter().any(|each| each == name) || self.groups.iter().any(|each| each == group))
    }
}

/// Why a pod does not fit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Misfit {
    too_many_pods: bool,
    short_of: Vec<Name>,
    /// The pod would not fit on the empty node either, so preemption cannot help.
    pub unresolvable: bool,
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pods = self.too_many_pods.then(|| "Too many pods".to_owned());
        let reasons: Vec<String> =
            pods.into_iter().chain(self.short_of.iter().map(|name| format!("Insufficient {name}"))).collect();
        f.write_str(&reasons.join(", "))
    }
}

pub fn check(pod: &Resources, node: &Node, load: &Load, ignored: &Ignored) -> Result<(), Misfit> {
    compare_all(pod, node, load, ignored, |name| ignored.served.contains(name))
}

/// For a node that the scheduler has passed. Whatever it does not advertise, something else must serve.
pub fn check_offered(pod: &Resources, node: &Node, load: &Load, ignored: &Ignored) -> Result<(), Misfit> {
    compare_all(pod, node, load, ignored, |name| is_servable(name))
}

fn compare_all(
    pod: &Resources,
    node: &Node,
    load: &Load,
    ignored: &Ignored,
    is_served: impl Fn(&Name) -> bool,
) -> Result<(), Misfit> {
    let mut misfit = Misfit { too_many_pods: load.pods >= node.max_pods, ..Misfit::default() };
    let mut compare = |name: &str, wanted: i64, allocatable: i64, used: i128| {
        if wanted > 0 && i128::from(wanted) > i128::from(allocatable) - used {
            misfit.short_of.push(name.into());
            misfit.unresolvable |= wanted > allocatable;
        }
    };
    compare("cpu", pod.milli_cpu, node.allocatable.milli_cpu, load.milli_cpu);
    compare("memory", pod.memory, node.allocatable.memory, load.memory);
    compare("ephemeral-storage", pod.ephemeral_storage, node.allocatable.ephemeral_storage, load.ephemeral_storage);
    for (name, wanted) in pod.scalars.iter().filter(|(name, _)| !ignored.covers(name)) {
        let allocatable = node.allocatable.scalar(name);
        if allocatable > 0 || !is_served(name) {
            compare(name, *wanted, allocatable, load.scalar(name));
        }
    }
    if misfit.too_many_pods || !misfit.short_of.is_empty() { Err(misfit) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn resources(list: Value) -> Resources {
        Resources::from_list(&serde_json::from_value(list).unwrap())
    }

    #[test]
    fn reasons_keep_the_schedulers_order_and_split() {
        let node = Node { allocatable: resources(json!({"cpu": 4, "memory": "1Gi"})), max_pods: 1, ..Node::default() };
        let mut load = Load::default();
        load.add(&resources(json!({"cpu": 3, "memory": "2Gi"})));
        let verdict = |pod| {
            let misfit = check(&resources(pod), &node, &load, &Ignored::default()).unwrap_err();
            (misfit.to_string(), misfit.unresolvable)
        };
        assert_eq!(verdict(json!({"cpu": 1, "memory": 0})), ("Too many pods".into(), false));
        assert_eq!(verdict(json!({"cpu": 2})), ("Too many pods, Insufficient cpu".into(), false));
        let all = "Too many pods, Insufficient memory, Insufficient a.io/gpu";
        assert_eq!(verdict(json!({"a.io/gpu": 1, "memory": 1, "berth.dev/x": 1, "odd": 1})), (all.into(), true));
    }

    #[test]
    fn only_extended_resources_can_be_ignored_and_groups_match_exactly() {
        let names = vec!["a.io/x".into(), "hugepages-2Mi".into()];
        let ignored = Ignored { names, groups: vec!["b.io".into()], ..Ignored::default() };
        let covered = ["a.io/x", "a.io/y", "b.io/x", "sub.b.io/x", "hugepages-2Mi"].map(|name| ignored.covers(name));
        assert_eq!(covered, [true, false, true, false, false]);
        assert!(group_name("b.io/x").is_err() && resource_name("a b").is_err());
    }
}
