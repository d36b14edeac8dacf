//! Whether a pod can run on a node, apart from Berth's pools: resources, selectors and taints.

pub mod constraints;
pub mod node;
pub mod quantity;
pub mod resources;
pub mod verdict;
