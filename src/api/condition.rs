//! Standard status conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::terminal::harmless;

/// A condition that keeps its transition time from `previous` while its status is unchanged.
pub fn condition(
    previous: &[Condition],
    kind: &str,
    holds: bool,
    reason: &str,
    message: String,
    generation: i64,
) -> Condition {
    let status = if holds { "True" } else { "False" };
    let unchanged = previous.iter().find(|old| old.type_ == kind && old.status == status);
    Condition {
        type_: kind.into(),
        status: status.into(),
        reason: reason.into(),
        message: harmless(&message),
        observed_generation: Some(generation),
        last_transition_time: unchanged
            .map_or_else(|| Time(crate::clock::now()), |old| old.last_transition_time.clone()),
    }
}
