//! `/mutate/persistentvolumes`

use std::sync::Arc;

use axum::Router;
use prometheus::CounterVec;
use tracing::warn;

use super::cloud::Provider;
use super::locator::{Failure, Locator};
use super::plan::{Plan, terms_to_extend};
use super::volume::{Object, VOLUMES, Volume};
use crate::admission::review::{self, Admitted, Creation, Denial, Patch};
use crate::server::Context;

pub const ROUTE: &str = "/mutate/persistentvolumes";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum OnFailure {
    /// Refuse the volume, and say why
    Refuse,
    /// Admit the volume with a warning, and label it when a lookup works
    Admit,
}

struct Webhook {
    locator: Arc<Locator>,
    on_failure: OnFailure,
    outcomes: CounterVec,
}

pub fn routes(context: &Context, locator: Arc<Locator>, on_failure: OnFailure) -> Router {
    let outcomes = context.metrics.counter("berth_volume_admissions_total", "New volumes reviewed.", &["outcome"]);
    let webhook = Arc::new(Webhook { locator, on_failure, outcomes });
    review::route(context, ROUTE, VOLUMES, move |creation| webhook.clone().review(creation))
}

impl Webhook {
    async fn review(self: Arc<Self>, creation: Creation) -> Result<Admitted, Denial> {
        let Object { meta, volume } = creation.object()?;
        let (outcome, answer) = match self.locator.locate(&volume).await {
            Ok(Some((location, keys))) => {
                let admitted = carry_out(&volume, Plan::new(&volume, &location, keys));
                (if admitted.patch == Patch::default() { "unchanged" } else { "labelled" }, Ok(admitted))
            }
            Ok(None) => ("unchanged", Ok(untouched(self.provider_is_off(&volume)))),
            Err(failure) => {
                warn!(volume = ?meta.name, "cannot find the zone of a new volume: {failure}");
                // A cloud may not show a disk that was made a moment ago, and provisioning must go on.
                if self.on_failure == OnFailure::Admit || volume.is_pinned() {
                    let warning = format!("admitted without checking the disk's zone: {failure}");
                    ("deferred", Ok(untouched(Some(warning))))
                } else {
                    ("refused", Err(denial(&failure)))
                }
            }
        };
        self.outcomes.with_label_values(&[outcome]).inc();
        answer
    }

    fn provider_is_off(&self, volume: &Volume) -> Option<String> {
        let provider = Provider::of(volume.source.as_ref()?)?;
        (!volume.is_pinned() && !self.locator.covers(volume)).then(|| {
            format!(
                "this volume is not tied to its disk's zone; for that, start Berth with --volume-providers {provider}"
            )
        })
    }
}

fn untouched(warning: Option<String>) -> Admitted {
    Admitted { patch: Patch::default(), warnings: warning.into_iter().collect() }
}

fn denial(failure: &Failure) -> Denial {
    let message = format!("cannot find the zone of this volume's disk: {failure}");
    match failure {
        Failure::Invalid(_) | Failure::NotFound(_) => Denial::forbidden(message),
        Failure::Unavailable(_) => {
            Denial::unavailable(format!("{message}; try again, or name the zone in spec.nodeAffinity"))
        }
    }
}

fn carry_out(volume: &Volume, plan: Plan) -> Admitted {
    let mut patch = Patch::default();
    if volume.labels.is_empty() && !plan.labels.is_empty() {
        patch.add(&["metadata", "labels"], &plan.labels);
    } else {
        plan.labels.iter().for_each(|(key, value)| patch.add(&["metadata", "labels", key], value));
    }
    match plan.new_affinity() {
        None => {}
        Some(affinity) if volume.terms.is_empty() => patch.add(&["spec", "nodeAffinity"], affinity),
        Some(_) => {
            for (index, term) in terms_to_extend(&volume.terms) {
                let index = index.to_string();
                let end = ["spec", "nodeAffinity", "required", "nodeSelectorTerms", &index, "matchExpressions", "-"];
                if term.match_expressions.is_empty() {
                    patch.add(&end[..end.len() - 1], &plan.requirements);
                } else {
                    plan.requirements.iter().for_each(|requirement| patch.add(&end, requirement));
                }
            }
        }
    }
    Admitted { patch, warnings: [plan.contradictions, plan.cautions].concat() }
}
