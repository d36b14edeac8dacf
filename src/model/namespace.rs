//! The fields of a namespace that Berth reads.

use serde::Deserialize;

use crate::Name;
use crate::api::selector::Labels;

#[derive(Deserialize)]
pub struct NamespaceObject {
    pub metadata: NamespaceMeta,
}

#[derive(Deserialize)]
pub struct NamespaceMeta {
    pub name: Name,
    pub uid: Name,
    #[serde(default)]
    pub labels: Labels,
}
