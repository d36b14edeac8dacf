//! How far the second scheduler's release is from the API server's.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Release {
    minor: u16,
    patch: u16,
}

impl Release {
    /// From text such as `Kubernetes v1.34.3` or `v1.30.4-eks-a737599`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split_once("v1.")?.1.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        Some(Self { minor: numbers.next()?.ok()?, patch: numbers.next()?.ok()? })
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v1.{}.{}", self.minor, self.patch)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Skew {
    pub scheduler: Release,
    pub cluster: Release,
}

impl Skew {
    /// Kubernetes supports 0 and -1.
    pub fn minor_releases_ahead(self) -> i32 {
        i32::from(self.scheduler.minor) - i32::from(self.cluster.minor)
    }

    pub fn complaint(self) -> Option<String> {
        let Self { scheduler, cluster } = self;
        let consequence = match self.minor_releases_ahead() {
            0 => return None,
            1.. => "a newer scheduler waits for APIs that are not there, and binds nothing",
            -1 => "that works until the cluster's next upgrade",
            _ => "Kubernetes does not support that, and newer pod fields are ignored",
        };
        Some(format!(
            "kube-scheduler is {scheduler} and the cluster is {cluster}: {consequence}; \
             set the kube-scheduler image's tag to {cluster}, or run `helm upgrade`"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vendors_suffixes_and_patch_releases_are_no_skew() {
        let scheduler = Release::parse("Kubernetes v1.32.3\n").unwrap();
        let skew = |cluster| Skew { scheduler, cluster: Release::parse(cluster).unwrap() };
        for same in ["v1.32.0", "v1.32.9-eks-a737599", "v1.32.4-gke.1200", "v1.32.1+rke2r1"] {
            assert_eq!(skew(same).complaint(), None);
        }
        for (cluster, ahead, part) in
            [("v1.31.2+k3s1", 1, "tag to v1.31.2,"), ("v1.33.0", -1, "next upgrade"), ("v1.34.0", -2, "not support")]
        {
            assert_eq!(skew(cluster).minor_releases_ahead(), ahead);
            assert!(skew(cluster).complaint().unwrap().contains(part));
        }
        assert_eq!(Release::parse("Kubernetes v0.0.0-master"), None);
    }
}
