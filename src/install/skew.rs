//! How far the second scheduler's release is from the API server's.

use crate::cluster::release::{Release, ServerRelease};

#[derive(Clone, Copy, PartialEq)]
pub struct Skew {
    pub scheduler: Release,
    pub cluster: ServerRelease,
}

impl Skew {
    /// The minor release that the scheduler must emulate, if it is as new as the API server's binary allows.
    pub fn emulation(self) -> Option<u16> {
        let ServerRelease { binary, serves } = self.cluster;
        (serves < self.scheduler.minor && self.scheduler.minor <= binary.minor).then_some(serves)
    }

    /// Kubernetes supports 0 and -1.
    pub fn minor_releases_ahead(self) -> i32 {
        i32::from(self.emulation().unwrap_or(self.scheduler.minor)) - i32::from(self.cluster.serves)
    }

    pub fn complaint(self) -> Option<String> {
        let Self { scheduler, cluster: ServerRelease { binary, serves } } = self;
        let consequence = match self.minor_releases_ahead() {
            0 => return None,
            1.. => "a newer scheduler waits for APIs that are not there, and binds nothing",
            -1 => "that works until the cluster's next upgrade",
            _ => "Kubernetes does not support that, and newer pod fields are ignored",
        };
        let emulating = if self.cluster.emulates() { format!(", emulating 1.{serves}") } else { String::new() };
        Some(format!(
            "kube-scheduler is {scheduler} and the cluster is {binary}{emulating}: {consequence}; \
             set the kube-scheduler image's tag to {binary}, or run `helm upgrade`"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skew(cluster: &str, emulation_minor: &str) -> Skew {
        let scheduler = Release::parse("Kubernetes v1.32.3\n").unwrap();
        Skew { scheduler, cluster: ServerRelease::parse(cluster, emulation_minor).unwrap() }
    }

    #[test]
    fn vendors_suffixes_and_patch_releases_are_no_skew() {
        for same in ["v1.32.0", "v1.32.9-eks-a737599", "v1.32.4-gke.1200", "v1.32.1+rke2r1"] {
            assert_eq!(skew(same, "").complaint(), None);
        }
        for (cluster, ahead, part) in
            [("v1.31.2+k3s1", 1, "tag to v1.31.2,"), ("v1.33.0", -1, "next upgrade"), ("v1.34.0", -2, "not support")]
        {
            assert_eq!(skew(cluster, "").minor_releases_ahead(), ahead);
            assert!(skew(cluster, "").complaint().unwrap().contains(part));
        }
        assert_eq!(Release::parse("Kubernetes v0.0.0-master"), None);
    }

    #[test]
    fn the_release_that_the_cluster_emulates_is_the_one_that_counts() {
        for (cluster, emulated, emulation, ahead) in [
            ("v1.32.1", "32", None, 0),
            ("v1.32.1", "31+", Some(31), 0),
            ("v1.33.1", "32", None, 0),
            ("v1.33.1", "31", Some(31), 0),
            ("v1.34.1", "33", None, -1),
            ("v1.31.1", "30", None, 2),
        ] {
            let skew = skew(cluster, emulated);
            assert_eq!((skew.emulation(), skew.minor_releases_ahead()), (emulation, ahead), "{cluster} as {emulated}");
        }
    }
}
