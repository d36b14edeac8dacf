//! Tells whether a list continues what a watch has seen, or comes from an etcd that was put back.
//!
//! The collection's version alone cannot tell: new writes soon carry it past the old one, and
//! `--bump-revision` does so at once. But an object that has not changed since the watch's version
//! must be exactly as the watch left it.

use crate::api::meta::{Meta, Version};
use crate::hash::HashMap;

/// A collection as it was at one version.
#[derive(Default)]
pub struct VersionedList {
    pub version: Version,
    /// By a hash of the UID, to keep it small. A collision would cost one needless restart.
    objects: HashMap<u64, Version>,
}

#[derive(Debug, thiserror::Error)]
#[error("{what} has gone back to version {found}, though Berth had seen {seen}; was etcd restored?")]
pub struct Rewound {
    what: String,
    found: Version,
    seen: Version,
}

impl VersionedList {
    pub fn put(&mut self, object: &Meta) {
        self.objects.insert(key(object), object.resource_version);
    }

    pub fn remove(&mut self, object: &Meta) {
        self.objects.remove(&key(object));
    }

    /// `version` is that of a later, consistent list.
    pub fn check_version(&self, version: Version) -> Result<(), Rewound> {
        if version < self.version { Err(self.rewound("the collection".into(), version)) } else { Ok(()) }
    }

    /// `object` is from a later, consistent list.
    pub fn check_object(&self, object: &Meta) -> Result<(), Rewound> {
        let version = object.resource_version;
        if self.version == Version::default()
            || version > self.version
            || self.objects.get(&key(object)) == Some(&version)
        {
            return Ok(());
        }
        Err(self.rewound(object.to_ref().to_string(), version))
    }

    fn rewound(&self, what: String, found: Version) -> Rewound {
        Rewound { what, found, seen: self.version }
    }
}

fn key(object: &Meta) -> u64 {
    crate::hash::hash_of(object.uid.as_str())
}
