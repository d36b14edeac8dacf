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
        // With a provider ID it may be a working node whose status Rancher has lost. The autoscaler can see that itself.
        let failure =
            if machine.provider_id.is_some() { machine.failure.clone() } else { machine.trouble(timeout, now) };
        let error = failure.filter(|_| state != InstanceState::Deleting).map(|failure| {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rancher::group::tests::machine_pool;
    use crate::rancher::inventory::tests::{inventory, running};
    use crate::rancher::machine::Failure;

    #[test]
    fn only_a_machine_that_never_ran_pods_is_reported_as_a_failed_creation() {
        let failure = Some(Failure { code: "InsufficientResources".into(), message: String::new() });
        let node = || running("p", "m");
        for (machine, state, class) in [
            (Machine { joined: false, provider_id: None, ..node() }, InstanceState::Creating, Some(OTHER_ERROR)),
            (Machine { joined: false, ..node() }, InstanceState::Creating, None),
            (Machine { failure: failure.clone(), ..node() }, InstanceState::Running, Some(OUT_OF_RESOURCES)),
            (Machine { failure, deleting: true, ..node() }, InstanceState::Deleting, None),
        ] {
            let seen = inventory(&[machine_pool("p", 1, 0, 1)], vec![machine]);
            let mut listed = instances(&seen, &seen.groups[0], SignedDuration::from_mins(15), Timestamp::MAX);
            let status = listed.remove(0).status.unwrap();
            assert_eq!((status.state(), status.error.map(|error| error.class)), (state, class));
        }
    }
}
