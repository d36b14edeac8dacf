//! The nodes that a pod's selector, required affinity and tolerations allow.
//!
//! kube-scheduler enforces these itself. Berth needs them where no scheduler offers it nodes:
//! to keep units for a waiting pod, to choose victims and to choose a machine pool.

use super::node::Node;
use crate::api::selector::{Labels, contains_all};
use crate::api::taint::{Taint, Toleration};
use crate::cluster::pod::{NodeTerm, NodeTerms, PodSpec};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Constraints {
    node_selector: Labels,
    required: Option<NodeTerms>,
    pub tolerations: Vec<Toleration>,
    /// The pod has further rules, such as volumes or host ports, that only the scheduler can weigh.
    pub incomplete: bool,
}

impl Constraints {
    pub fn of(spec: &PodSpec) -> Self {
        Self {
            node_selector: spec.node_selector.clone(),
            required: spec.affinity.node_affinity.required.clone(),
            tolerations: spec.tolerations.clone(),
            incomplete: spec.affinity.pod_affinity.is_some()
                || spec.affinity.pod_anti_affinity.is_some()
                || !spec.topology_spread_constraints.is_empty()
                || spec.resource_claims.is_some()
                || spec
                    .volumes
                    .iter()
                    .any(|volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some())
                || spec.containers.iter().flat_map(|container| &container.ports).any(|port| port.host_port.is_some()),
        }
    }

    /// False if the node has a `PreferNoSchedule` taint that the pod does not tolerate.
    pub fn is_welcome(&self, node: &Node) -> bool {
        node.taints.iter().filter(|taint| taint.effect == "PreferNoSchedule").all(|taint| self.tolerate(taint))
    }

    fn tolerate(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| toleration.tolerates(taint))
    }

    pub fn allow(&self, node: &Node) -> bool {
        contains_all(&node.labels, &self.node_selector)
            && self
                .required
                .as_ref()
                .is_none_or(|terms| terms.node_selector_terms.iter().any(|term| matches(term, node)))
            && node.taints.iter().filter(|taint| taint.keeps_off()).all(|taint| self.tolerate(taint))
    }
}

/// An empty term matches no node. The only field that a term may name is `metadata.name`.
fn matches(term: &NodeTerm, node: &Node) -> bool {
    !(term.match_expressions.is_empty() && term.match_fields.is_empty())
        && term.match_expressions.iter().all(|each| each.matches(&node.labels))
        && term.match_fields.iter().all(|each| each.accepts(Some(&node.name)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn selector_affinity_and_taints_must_all_agree() {
        let node = json!({"metadata": {"name": "n", "labels": {"lab": "east"}}, "spec": {"unschedulable": true}});
        let node: Node = serde_json::from_value(node).unwrap();
        let allowed = |mut spec: Value| {
            spec["tolerations"] = json!([{"operator": "Exists"}]);
            Constraints::of(&serde_json::from_value(spec).unwrap()).allow(&node)
        };
        let terms = |terms| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
        assert!(!Constraints::default().allow(&node));
        assert!(allowed(json!({"nodeSelector": {"lab": "east"}})));
        assert!(!allowed(json!({"nodeSelector": {"lab": "west"}})));
        assert!(!allowed(terms(json!([{}]))));
        assert!(allowed(terms(
            json!([{}, {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}])
        )));
    }
}
