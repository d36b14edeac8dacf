//! Pods that were deleted by force while they ran. Their objects go at once, and their processes only later.

use jiff::Timestamp;

use super::time_limits::later;
use crate::Name;
use crate::hash::HashMap;
use crate::model::pod::{Pod, USUAL_GRACE};

/// In seconds. The kubelet gives every container the first; the second keeps a huge grace period from idling a unit.
const SHORTEST_REST: i64 = 2;
const LONGEST_REST: i64 = 60;

/// By UID: when its containers will have been stopped.
#[derive(Default)]
pub struct Forced(HashMap<Name, Timestamp>);

impl Forced {
    /// For an unfinished pod. A kubelet ends a pod before it removes it, so this is never its doing.
    pub(super) fn observe(&mut self, pod: &Pod) {
        if pod.metadata.deletion_grace_period_seconds == Some(0) && pod.may_be_running() {
            let (now, grace) = (crate::clock::now(), pod.spec.termination_grace_period_seconds.unwrap_or(USUAL_GRACE));
            self.0.retain(|_, until| *until > now);
            self.0
                .entry(pod.metadata.uid.clone())
                .or_insert(later(now, grace.clamp(SHORTEST_REST, LONGEST_REST) as u32));
        }
    }

    pub fn may_run_until(&self, uid: &str) -> Option<Timestamp> {
        self.0.get(uid).copied().filter(|until| *until > crate::clock::now())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_forced_pod_that_ran_rests_and_for_its_grace_period_within_bounds() {
        let rest = |deleted_with: i64, phase: &str, grace: Option<i64>| {
            let metadata = json!({"uid": "u", "deletionGracePeriodSeconds": deleted_with});
            let pod = json!({"metadata": metadata, "spec": {"terminationGracePeriodSeconds": grace}, "status": {"phase": phase}});
            let (mut forced, before) = (Forced::default(), crate::clock::now());
            forced.observe(&serde_json::from_value(pod).unwrap());
            forced.0.get("u").map(|until| until.duration_since(before).as_secs())
        };
        assert_eq!([rest(30, "Running", None), rest(0, "Pending", None)], [None, None]);
        assert_eq!([None, Some(0), Some(86_400)].map(|grace| rest(0, "Running", grace)), [Some(30), Some(2), Some(60)]);
    }
}
