//! The Team: namespaces that share pools as one, within a tree of other Teams.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Team;
use super::selector::Selector;
use crate::Name;
use crate::hash::HashMap;

/// Of Teams, from the top of the tree to its bottom.
pub const MOST_LEVELS: usize = 8;
/// No namespace's name has a slash.
const KEY_PREFIX: &str = "team/";

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1",
    kind = "Team",
    root = "TeamResource",
    status = "TeamStatus",
    category = "berth",
    doc = "Namespaces that have one share of each pool, such as a department's.",
    printcolumn(name = "Parent", type_ = "string", json_path = ".spec.parent"),
    printcolumn(name = "Namespaces", type_ = "string", json_path = ".status.namespaces"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.conditions[?(@.type==\"Sound\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {}))]
pub struct TeamSpec {
    /// Its namespaces, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        with = "Vec<String>",
        length(max = 4_096),
        inner(length(min = 1, max = 63), regex(pattern = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))
    )]
    pub namespaces: Vec<Name>,
    /// More of its namespaces, by their labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<Selector>,
    /// The Team that it is part of.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    #[schemars(with = "String", length(max = 63), regex(pattern = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$"))]
    pub parent: Name,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TeamStatus {
    pub observed_generation: Option<i64>,
    /// The namespaces that count as its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub namespaces: Vec<Name>,
    /// The Team that it counts as part of.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub parent: Option<Name>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// Which team is part of which. A *team* is a namespace, known by its name, or a Team, known by its [`key`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tree {
    parents: HashMap<Name, Name>,
}

pub fn key(team: &str) -> Name {
    smol_str::format_smolstr!("{KEY_PREFIX}{team}")
}

/// `None` for a namespace.
pub fn name_in(key: &str) -> Option<&str> {
    key.strip_prefix(KEY_PREFIX)
}

/// As in "team digital" or "namespace dv1".
pub fn title(team: &str) -> String {
    name_in(team).map_or_else(|| format!("namespace {team}"), |name| format!("team {name}"))
}

impl Tree {
    /// From each Team's name, its namespaces and its parent.
    pub fn new<'a>(teams: impl IntoIterator<Item = (&'a Name, &'a [Name], Option<&'a Name>)>) -> Self {
        let mut parents = HashMap::default();
        for (name, namespaces, parent) in teams {
            let own = key(name);
            parents.extend(namespaces.iter().map(|namespace| (namespace.clone(), own.clone())));
            parents.extend(parent.map(|parent| (own, key(parent))));
        }
        Self { parents }
    }

    /// As the leader last saw it.
    pub fn of_statuses(teams: &[Team]) -> Self {
        Self::new(
            teams.iter().map(|team| (&team.metadata.name, &team.status.namespaces[..], team.status.parent.as_ref())),
        )
    }

    pub fn parent(&self, team: &str) -> Option<&Name> {
        self.parents.get(team)
    }

    /// The team, then each that it is part of.
    pub fn lineage<'a>(&'a self, team: &'a Name) -> impl Iterator<Item = &'a Name> + Clone {
        // Statuses are written one by one, and so may make a circle for a moment.
        std::iter::successors(Some(team), |team| self.parent(team)).take(MOST_LEVELS + 1)
    }
}
