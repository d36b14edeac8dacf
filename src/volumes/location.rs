//! Where a disk can attach, and the label keys that say so.

use std::collections::BTreeSet;
use std::fmt;

use crate::Name;

/// The longest label value.
pub const MAX_LABEL: usize = 63;
const ZONE_SEPARATOR: &str = "__";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Keys {
    pub zone: &'static str,
    pub region: &'static str,
}

pub const GA: Keys = Keys { zone: "topology.kubernetes.io/zone", region: "topology.kubernetes.io/region" };
pub const BETA: Keys =
    Keys { zone: "failure-domain.beta.kubernetes.io/zone", region: "failure-domain.beta.kubernetes.io/region" };

/// Every node label whose value is a zone's name: Kubernetes' two, then those of CSI drivers.
pub const ZONE_KEYS: [&str; 7] = [
    GA.zone,
    BETA.zone,
    "topology.ebs.csi.aws.com/zone",
    "topology.gke.io/zone",
    "topology.disk.csi.azure.com/zone",
    "topology.cinder.csi.openstack.org/zone",
    "topology.csi.vmware.com/k8s-zone",
];
pub const REGION_KEYS: [&str; 3] = [GA.region, BETA.region, "topology.csi.vmware.com/k8s-region"];

/// At least one zone or a region, each of them a valid label value.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    zones: BTreeSet<Name>,
    region: Option<Name>,
}

impl Location {
    pub fn new(zones: impl IntoIterator<Item = impl AsRef<str>>, region: Option<&str>) -> Result<Self, String> {
        let zones = zones.into_iter().map(|zone| checked("zone", zone.as_ref())).collect::<Result<BTreeSet<_>, _>>()?;
        let region = region.map(|region| checked("region", region)).transpose()?;
        if zones.is_empty() && region.is_none() {
            return Err("there is neither a zone nor a region".into());
        }
        Ok(Self { zones, region })
    }

    /// Empty for a disk that attaches anywhere in its region.
    pub fn zones(&self) -> &BTreeSet<Name> {
        &self.zones
    }

    pub fn region(&self) -> Option<&str> {
        self.region.as_deref()
    }

    /// `None` if there is no zone, or if the zones do not fit in a label.
    pub fn zone_label(&self) -> Option<String> {
        Some(self.joined_zones(ZONE_SEPARATOR)).filter(|label| (1..=MAX_LABEL).contains(&label.len()))
    }

    fn joined_zones(&self, separator: &str) -> String {
        self.zones.iter().map(Name::as_str).collect::<Vec<_>>().join(separator)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.zones.len(), self.region()) {
            (0, region) => write!(f, "region {}", region.unwrap_or_default()),
            (count, region) => {
                write!(f, "{} {}", if count == 1 { "zone" } else { "zones" }, self.joined_zones(", "))?;
                region.map_or(Ok(()), |region| write!(f, " of region {region}"))
            }
        }
    }
}

/// The zones in a label's value.
pub fn split_zones(label: &str) -> impl Iterator<Item = &str> {
    label.split(ZONE_SEPARATOR).map(str::trim)
}

/// Whether this is a label value other than the empty one.
pub fn is_label_value(text: &str) -> bool {
    crate::api::keys::is_word(text, MAX_LABEL)
}

fn checked(what: &str, name: &str) -> Result<Name, String> {
    let name = name.trim();
    if is_label_value(name) && !name.contains(ZONE_SEPARATOR) {
        return Ok(name.into());
    }
    Err(format!(
        "{name:?} cannot name a {what}: use 1 to {MAX_LABEL} letters, digits, '-', '.' and single '_', \
         with a letter or digit at each end"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zones_are_trimmed_sorted_and_counted_once() {
        let location = Location::new(split_zones("b __a__b"), Some("r")).unwrap();
        assert_eq!(location.zone_label().as_deref(), Some("a__b"));
        assert_eq!(location.to_string(), "zones a, b of region r");
    }

    #[test]
    fn what_cannot_be_a_label_is_no_location() {
        for zone in ["", "a b", "-a", "a__b", "é", &"z".repeat(64)] {
            assert!(Location::new([zone], None).unwrap_err().contains("cannot name a zone"), "{zone}");
        }
        assert!(Location::new([""; 0], None).is_err());
    }
}
