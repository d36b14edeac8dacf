//! The node from which cluster-autoscaler grows a pool that has none.

use std::collections::BTreeMap;

use super::messages::{Node, NodeCondition, NodeMeta, NodeSpec, NodeStatus, Quantity, Taint};
use crate::rancher::group::Group;

/// An empty node of the pool, as its annotations describe it.
pub fn template(cluster: &str, group: &Group) -> Node {
    let name = format!("{cluster}-{}-template", group.name);
    let labels = group.node_labels(&name).into_iter().map(|(key, value)| (key.into(), value.into())).collect();
    let taints = group.taints.iter().map(|taint| Taint {
        key: taint.key.to_string(),
        value: taint.value.to_string(),
        effect: taint.effect.to_string(),
    });
    let resources: BTreeMap<String, Quantity> = (group.resources.iter())
        .map(|(name, amount)| {
            let text = if amount.is_whole() { amount.units().to_string() } else { format!("{}m", amount.millis()) };
            (name.to_string(), Quantity { text })
        })
        .collect();
    let ready = NodeCondition { kind: "Ready".into(), status: "True".into() };
    Node {
        metadata: Some(NodeMeta { name, labels }),
        spec: Some(NodeSpec { taints: taints.collect() }),
        status: Some(NodeStatus { capacity: resources.clone(), allocatable: resources, conditions: vec![ready] }),
    }
}
