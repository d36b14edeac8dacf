//! How Berth knows, and what it says, where the installation does not let it delete pods.

use crate::cluster::client::ApiError;

/// The chart's policy, which stands in for roles where the second scheduler's may delete any pod.
const DELETION_POLICY: &str = "'berth-delete-pods'";

/// For the answer to a deletion or an eviction, or to the status patch before it, whose right is never withheld.
pub fn withholds_deletion(error: &ApiError) -> bool {
    let ApiError::Status { message, .. } = error else { return false };
    (error.lacks_a_role() && !message.contains("\"pods/status\"")) || message.contains(DELETION_POLICY)
}

pub fn may_not_delete_pods(namespace: &str) -> String {
    format!("Berth may not delete pods in namespace {namespace}; allow it with the Helm value permissions.deletePods")
}
