//! Makes sure that Berth could lift the gate `berth.dev/assign`, and that nobody else could, before a pod gets it.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::api::keys::{ACCOUNT_POLICY, ANNOTATIONS_POLICY, ASSIGN_GATE, COUNTED_POLICY, GATE_POLICY};
use crate::api::path::{PODS, POLICIES, POLICY_BINDINGS};
use crate::cluster::client::{ApiClient, ApiError};
use crate::server::review::Denial;

const TRUSTED_FOR: Duration = Duration::from_secs(10);
const DOUBTED_FOR: Duration = Duration::from_secs(1);

/// What was last found wrong, if anything, and until when that answer stands.
#[derive(Default)]
pub struct Safeguards(Mutex<Option<(Option<String>, Instant)>>);

impl Safeguards {
    pub async fn check(&self, client: &ApiClient) -> Result<(), Denial> {
        let mut last = self.0.lock().await;
        if last.as_ref().is_none_or(|(_, until)| *until <= Instant::now()) {
            let flaw = match find_flaw(client).await {
                Err(error) if error.is_transient() => {
                    return Err(Denial::unavailable(format!("Berth cannot read its policies; try again: {error}")));
                }
                Err(error) => Some(format!("it may not read its own policies ({error})")),
                Ok(flaw) => flaw,
            };
            let lasts = if flaw.is_some() { DOUBTED_FOR } else { TRUSTED_FOR };
            *last = Some((flaw, Instant::now() + lasts));
        }
        match last.as_ref().and_then(|(flaw, _)| flaw.as_ref()) {
            None => Ok(()),
            Some(flaw) => Err(Denial::forbidden(format!(
                "Berth cannot give units before scheduling, since {flaw}; apply this release's manifests"
            ))),
        }
    }
}

async fn find_flaw(client: &ApiClient) -> Result<Option<String>, ApiError> {
    if !client.may_in("patch", PODS, "").await? {
        return Ok(Some(format!("it may not patch pods, and so could not lift the gate {ASSIGN_GATE}")));
    }
    for name in [COUNTED_POLICY, ANNOTATIONS_POLICY, GATE_POLICY, ACCOUNT_POLICY] {
        let (policy, binding) = tokio::try_join!(
            client.get::<Value>(POLICIES.one("", name)),
            client.get::<Value>(POLICY_BINDINGS.one("", name))
        )?;
        let actions = binding.as_ref().and_then(|binding| binding["spec"]["validationActions"].as_array());
        match policy.filter(|_| actions.is_some_and(|actions| actions.iter().any(|action| action == "Deny"))) {
            Some(_) => {}
            // It confines Berth, and guards nothing that the count rests on.
            None if name == ACCOUNT_POLICY => {}
            None => return Ok(Some(format!("the admission policy {name} is not in force"))),
        }
    }
    Ok(None)
}
