//! Machine pools and machines in cluster-autoscaler's terms.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::messages::{
    Instance, InstanceError, InstanceState, InstanceStatus, Node, NodeCondition, NodeGroup, NodeMeta, NodeSpec,
    NodeStatus, Quantity, Taint,
};
use crate::rancher::group::Group;
use crate::rancher::inventory::Inventory;
use crate::rancher::machine::Machine;

const OUT_OF_RESOURCES: i32 = 1;
const OTHER_ERROR: i32 = 99;

pub fn node_group(Group { name, min, max, .. }: &Group) -> NodeGroup {
    NodeGroup { id: name.to_string(), min_size: *min, max_size: *max, debug: format!("{name} ({min}:{max})") }
}

pub fn instances(seen: &Inventory, group: &Group, timeout: SignedDuration, now: Timestamp) -> Vec<Instance> {
    let shrinking = seen.live_count(group) > group.quantity;
    let instance = |machine: &Machine| {
        // The autoscaler deletes, without a drain, what fails while creating. So a node never goes back to that.
        let state = match machine {
            _ if machine.deleting || (shrinking && machine.mark.is_some()) => InstanceState::Deleting,
            Machine { joined: true, .. } => InstanceState::Running,
            _ => InstanceState::Creating,
        };
        let error = machine.trouble(timeout, now).filter(|_| state != InstanceState::Deleting).map(|failure| {
            let class = if failure.code == "InsufficientResources" { OUT_OF_RESOURCES } else { OTHER_ERROR };
            InstanceError { code: failure.code.into(), message: failure.message, class }
        });
        Instance { id: machine.instance_id(), status: Some(InstanceStatus { state: state.into(), error }) }
    };
    seen.machines_of(group).map(instance).collect()
}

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
