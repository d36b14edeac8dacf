//! Decides which labels and node affinity a volume needs, given where its disk is.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::location::{BETA, GA, Keys, Location, MAX_LABEL, REGION_KEYS, ZONE_KEYS, split_zones};
use super::volume::Volume;
use crate::Name;
use crate::api::selector::Requirement;
use crate::cluster::pod::NodeTerm;

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// Labels that are missing or wrong, with their right values.
    pub labels: BTreeMap<&'static str, String>,
    /// What each affinity term must require as well. Empty if the affinity is to stay as it is.
    pub requirements: Vec<Requirement>,
    /// Where the volume, as written, disagrees with its disk.
    pub contradictions: Vec<String>,
    /// What else its author should know.
    pub cautions: Vec<String>,
}

impl Plan {
    pub fn new(volume: &Volume, location: &Location, keys: Keys) -> Self {
        let mut plan = Self::default();
        plan.set_labels(volume, location, keys);
        // An author who has named one of these chose the topology, and Berth adds none of its own.
        let spoken_for =
            volume.affinity_names(&ZONE_KEYS) || (location.region().is_some() && volume.affinity_names(&REGION_KEYS));
        if spoken_for {
            plan.compare_affinity(&volume.terms, location);
        } else {
            plan.require(location, keys);
        }
        plan
    }

    /// The whole `spec.nodeAffinity` of a volume that has none.
    pub fn new_affinity(&self) -> Option<Value> {
        (!self.requirements.is_empty())
            .then(|| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": self.requirements}]}}))
    }

    fn set_labels(&mut self, volume: &Volume, location: &Location, keys: Keys) {
        let zone_label = location.zone_label();
        if zone_label.is_none() && !location.zones().is_empty() {
            self.cautions
                .push(format!("the disk's zones exceed a label's {MAX_LABEL} characters, so it gets no zone label"));
            for key in [GA.zone, BETA.zone] {
                if volume
                    .label(key)
                    .is_some_and(|value| split_zones(value).any(|zone| !location.zones().contains(zone)))
                {
                    self.contradictions
                        .push(format!("the label {key} names a zone that the disk is not in; remove it"));
                }
            }
        }
        // kube-scheduler enforces both generations of keys, so a stale label of either would strand the pod.
        for generation in [GA, BETA] {
            let zones = (generation.zone, zone_label.as_deref());
            for (key, right) in [zones, (generation.region, location.region())] {
                let Some(right) = right else { continue };
                match volume.label(key) {
                    Some(value) if split_zones(value).collect::<BTreeSet<_>>() == split_zones(right).collect() => {
                        continue;
                    }
                    Some(value) => {
                        self.contradictions
                            .push(format!("the label {key}={value:?} contradicts the disk, which is in {location}"));
                    }
                    None if generation != keys => continue,
                    None => {}
                }
                self.labels.insert(key, right.into());
            }
        }
    }

    fn require(&mut self, location: &Location, keys: Keys) {
        let zones: Vec<Name> = location.zones().iter().cloned().collect();
        for (key, values) in
            [(keys.region, location.region().map(Name::from).into_iter().collect()), (keys.zone, zones)]
        {
            if !values.is_empty() {
                self.requirements.push(Requirement { key: key.into(), operator: "In".into(), values });
            }
        }
        if keys == BETA {
            self.cautions.push(format!(
                "the node affinity follows the volume's deprecated labels, so nodes must carry {}; \
                 if yours do not, rename its keys to {} and {}",
                BETA.zone, GA.zone, GA.region
            ));
        }
    }

    fn compare_affinity(&mut self, terms: &[NodeTerm], location: &Location) {
        let zones = location.zones();
        let accepts = |term, keys, value: &str| on_keys(term, keys).all(|each| each.accepts(Some(value)));
        let reaches_disk = |term| {
            location.region().is_none_or(|region| accepts(term, &REGION_KEYS[..], region))
                && (zones.is_empty() || zones.iter().any(|zone| accepts(term, &ZONE_KEYS[..], zone)))
        };
        let stays_with_disk = |term| {
            on_keys(term, &ZONE_KEYS)
                .any(|each| each.operator == "In" && each.values.iter().all(|zone| zones.contains(zone)))
        };
        let mut terms = terms.iter().filter(|term| !is_empty(term));
        if !terms.clone().any(reaches_disk) {
            self.contradictions.push(format!(
                "the node affinity contradicts the disk, which is in {location}: no node that it allows can attach \
                 the disk; create the volume again without that affinity or, if the disk has moved, without its old zone labels"
            ));
        } else if !zones.is_empty() && !terms.all(stays_with_disk) {
            self.cautions.push(format!(
                "the node affinity is left as written, but it allows nodes outside the disk's {location}"
            ));
        }
    }
}

/// The terms to add requirements to, with their indexes. An empty term matches no node, so filling
/// it would open the volume to nodes that its other terms shut out.
pub fn terms_to_extend(terms: &[NodeTerm]) -> impl Iterator<Item = (usize, &NodeTerm)> {
    let all_empty = terms.iter().all(is_empty);
    terms.iter().enumerate().filter(move |(_, term)| all_empty || !is_empty(term))
}

fn is_empty(term: &NodeTerm) -> bool {
    term.match_expressions.is_empty() && term.match_fields.is_empty()
}

fn on_keys<'a>(term: &'a NodeTerm, keys: &'a [&str]) -> impl Iterator<Item = &'a Requirement> {
    term.match_expressions.iter().filter(|each| keys.contains(&each.key.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(zones: &[&str]) -> Location {
        Location::new(zones, Some("r")).unwrap()
    }

    fn requirement(key: &str, operator: &str, values: &[&str]) -> Requirement {
        Requirement { key: key.into(), operator: operator.into(), values: values.iter().map(Name::new).collect() }
    }

    #[test]
    fn a_drivers_own_zone_key_is_never_joined_by_another_zone() {
        for key in ["topology.cinder.csi.openstack.org/zone", "topology.csi.vmware.com/k8s-zone"] {
            let plan = Plan::new(&with_term(requirement(key, "In", &["b"])), &at(&["a"]), GA);
            assert_eq!((plan.requirements.len(), plan.contradictions.len()), (0, 1), "{key}");
        }
    }

    fn with_term(requirement: Requirement) -> Volume {
        Volume {
            terms: vec![NodeTerm { match_expressions: vec![requirement], ..Default::default() }],
            ..Default::default()
        }
    }

    #[test]
    fn a_bare_volume_gets_both_labels_and_sorted_requirements() {
        let expected = Plan {
            labels: [(GA.region, "r".into()), (GA.zone, "a__b".into())].into(),
            requirements: vec![requirement(GA.region, "In", &["r"]), requirement(GA.zone, "In", &["a", "b"])],
            ..Default::default()
        };
        assert_eq!(Plan::new(&Volume::default(), &at(&["b", "a"]), GA), expected);
    }

    #[test]
    fn a_disk_without_zones_gets_its_region_alone() {
        let plan = Plan::new(&Volume::default(), &at(&[]), GA);
        assert_eq!(plan.labels, [(GA.region, "r".into())].into());
        assert_eq!(plan.requirements, [requirement(GA.region, "In", &["r"])]);
    }

    #[test]
    fn wrong_labels_of_either_generation_are_corrected_and_right_ones_kept() {
        let labels = [(GA.zone, "b__a"), (BETA.zone, "c")].map(|(key, value)| (key.into(), value.into())).into();
        let plan = Plan::new(&Volume { labels, ..Default::default() }, &at(&["a", "b"]), GA);
        assert_eq!(plan.labels, [(BETA.zone, "a__b".into()), (GA.region, "r".into())].into());
        assert_eq!(plan.contradictions.len(), 1);
    }

    #[test]
    fn zones_too_long_for_a_label_still_become_affinity() {
        let plan = Plan::new(&Volume::default(), &at(&[&"a".repeat(31), &"b".repeat(31)]), GA);
        assert!(!plan.labels.contains_key(GA.zone));
        assert_eq!((plan.requirements[1].values.len(), plan.cautions.len()), (2, 1));
    }

    #[test]
    fn existing_topology_keys_are_respected_and_compared_with_the_disk() {
        for (key, operator, values, contradictions, cautions) in [
            (GA.zone, "In", &["a"][..], 0, 0),
            ("topology.ebs.csi.aws.com/zone", "In", &["a"], 0, 0),
            (BETA.zone, "In", &["b"], 1, 0),
            (GA.zone, "NotIn", &["a"], 1, 0),
            (GA.region, "In", &["other"], 1, 0),
            (GA.zone, "In", &["a", "b"], 0, 1),
            (GA.region, "In", &["r"], 0, 1),
        ] {
            let plan = Plan::new(&with_term(requirement(key, operator, values)), &at(&["a"]), GA);
            let found = (plan.new_affinity(), plan.labels.len(), plan.contradictions.len(), plan.cautions.len());
            assert_eq!(found, (None, 2, contradictions, cautions), "{key} {operator} {values:?}");
        }
    }

    #[test]
    fn carrying_out_a_plan_only_narrows_the_nodes_and_leaves_nothing_to_do() {
        const ZONES: [&str; 3] = ["a", "b", "c"];
        let mut random = fastrand::Rng::with_seed(5);
        let allows = |terms: &[NodeTerm], zone: &str, rack: &str| {
            let node = [(GA.zone, zone), (GA.region, "r"), ("rack", rack)].map(|(k, v)| (k.into(), v.into())).into();
            let matches =
                |term: &NodeTerm| !is_empty(term) && term.match_expressions.iter().all(|each| each.matches(&node));
            terms.is_empty() || terms.iter().any(matches)
        };
        for _ in 0..2_000 {
            let mut term = |least| {
                let keys = ["rack", "rack", "rack", GA.zone];
                let expressions = (0..random.usize(least..3)).map(|_| {
                    requirement(
                        keys[random.usize(..4)],
                        ["In", "NotIn"][random.usize(..2)],
                        &[ZONES[random.usize(..3)]],
                    )
                });
                NodeTerm { match_expressions: expressions.collect(), ..Default::default() }
            };
            let mut before = Volume { terms: vec![term(1), term(0), term(0)], ..Default::default() };
            before.terms.truncate(random.usize(..4));
            let location = at(&ZONES[random.usize(..3)..]);
            let plan = Plan::new(&before, &location, GA);

            let mut after = before.clone();
            after.labels.extend(plan.labels.iter().map(|(key, value)| (Name::new(key), value.into())));
            if after.terms.is_empty() {
                after.terms.push(NodeTerm::default());
            }
            for (index, _) in terms_to_extend(&after.terms.clone()) {
                after.terms[index].match_expressions.extend(plan.requirements.clone());
            }

            for (zone, rack) in ZONES.into_iter().flat_map(|zone| ZONES.map(|rack| (zone, rack))) {
                let in_reach = before.is_pinned() || location.zones().contains(zone);
                assert_eq!(
                    allows(&after.terms, zone, rack),
                    allows(&before.terms, zone, rack) && in_reach,
                    "{before:?}"
                );
            }
            let again = Plan::new(&after, &location, GA);
            assert!(again.labels.is_empty() && again.requirements.is_empty(), "{before:?}");
        }
    }
}
