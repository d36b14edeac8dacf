//! Tells a DeviceTaintRule's author what it does: in Events, and in its status where it has one.

use std::time::Duration;

use anyhow::Result;
use foldhash::HashSet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tracing::warn;

use super::Source;
use super::discovery::Served;
use super::index::Touched;
use super::taints::{Rule, Selector};
use crate::Name;
use crate::api::condition::condition;
use crate::api::taint::NO_EXECUTE;
use crate::cluster::queue::Next;
use crate::cluster::rest::Kind;
use crate::server::Context;

const CONDITION: &str = "EvictionInProgress";
/// How often a rule's status is refreshed while its pods come and go.
pub const REFRESH: Duration = Duration::from_secs(2);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reported {
    status: ReportedStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReportedStatus {
    conditions: Vec<Condition>,
}

/// A rule as it stands now.
pub struct Report {
    rule: Rule,
    served: Served,
    /// The pods that it evicts, or would with the effect `NoExecute`.
    pods: usize,
    namespaces: usize,
}

impl Report {
    pub fn new(rule: Rule, served: Served, reach: &Touched) -> Self {
        let namespaces = reach.iter().map(|pod| &pod.namespace).collect::<HashSet<_>>().len();
        Self { rule, served, pods: reach.len(), namespaces }
    }

    /// Once for each version of a rule's spec.
    pub fn announce(&self, context: &Context) {
        let (Rule { object, selector, unsupported, seen, .. }, kind) = (&self.rule, self.served.kind);
        let warning = if *unsupported && seen.taint.effect == NO_EXECUTE {
            Some(("UnsupportedSelector", self.summary().2))
        } else if *selector == Some(Selector::default()) {
            let advice = "To narrow it, set driver, pool or device in spec.deviceSelector";
            Some(("SelectsEveryDevice", format!("This rule selects every device. {}. {advice}", self.summary().2)))
        } else {
            None
        };
        match warning {
            Some((reason, message)) => {
                warn!(rule = %object, "{message}");
                context.events.warning(kind, object, reason, message);
            }
            None if selector.is_some() => context.events.normal(kind, object, "EvictionPreview", self.summary().2),
            None => {}
        }
    }

    /// The condition's status, reason and message.
    fn summary(&self) -> (bool, &'static str, String) {
        let plural = |count| if count == 1 { "" } else { "s" };
        let (pods, namespaces) = (self.pods, self.namespaces);
        let reach = format!("{pods} pod{} in {namespaces} namespace{}", plural(pods), plural(namespaces));
        match self.rule.seen.taint.effect.as_str() {
            _ if self.rule.unsupported => (
                false,
                "UnsupportedSelector",
                "Berth evicts nothing for a rule with deviceClassName or selectors; select by driver, pool or device"
                    .into(),
            ),
            NO_EXECUTE if pods > 0 => (true, "PodsPendingEviction", format!("{reach} must go")),
            NO_EXECUTE => (false, "Completed", "No pod needs to go".into()),
            effect => {
                let reason = if effect == "None" { "NoEffect" } else { "OtherEffect" };
                (false, reason, format!("With the effect NoExecute, {reach} would go"))
            }
        }
    }

    async fn write_status(&self, context: &Context) -> Result<()> {
        let (Kind { api_version, kind, .. }, object) = (self.served.kind, &self.rule.object);
        let path = self.served.kind.one("", &object.name);
        let Some(Reported { status }) = context.rest.get(path.clone()).await? else { return Ok(()) };
        let (holds, reason, message) = self.summary();
        let current = condition(&status.conditions, CONDITION, holds, reason, message, self.rule.generation);
        if !status.conditions.contains(&current) {
            let metadata = json!({"name": object.name, "uid": object.uid});
            let status = json!({"conditions": [current]});
            let body = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "status": status});
            context.rest.apply::<IgnoredAny>(path.join("status"), "berth", &body).await?;
        }
        Ok(())
    }
}

/// Keeps one rule's status current.
pub async fn refresh(source: &Source, name: Name) -> Result<Next> {
    let Some(report) = source.state.lock().report(&name).filter(|report| report.served.has_status) else {
        return Ok(Next::Done);
    };
    report.write_status(&source.context).await?;
    Ok(if report.summary().0 { Next::After(REFRESH) } else { Next::Done })
}
