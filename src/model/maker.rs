//! The Job, Deployment or StatefulSet that makes a gang's pods, and whether it will ever make enough at once.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Name;
use crate::api::meta::Meta;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Maker {
    pub kind: Name,
    pub metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    parallelism: Option<u32>,
    completions: Option<u32>,
    replicas: Option<u32>,
    strategy: Strategy,
    pod_management_policy: Name,
    job_template: Option<Box<Maker>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Strategy {
    pub rolling_update: Option<RollingUpdate>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RollingUpdate {
    max_surge: IntOrString,
    max_unavailable: IntOrString,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    active: u32,
    succeeded: u32,
    /// Those that will not be tried again, as in `1,3-5`.
    failed_indexes: String,
    uncounted_terminated_pods: Uncounted,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Uncounted {
    succeeded: Vec<IgnoredAny>,
}

/// Why a gang would wait for ever, and what to change.
#[derive(Debug, PartialEq)]
pub struct Hang {
    pub cause: String,
    pub cure: String,
}

impl Maker {
    /// How many of a Job's pods have yet to succeed. `None` until some are done, since all must start together till then.
    pub fn pods_left(&self) -> Option<u32> {
        let Status { active, succeeded, failed_indexes, uncounted_terminated_pods } = &self.status;
        let width = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)?.checked_add(1)
        };
        let given_up = failed_indexes.split(',').filter_map(width).fold(0, u32::saturating_add);
        let done = succeeded.saturating_add(given_up).saturating_add(uncounted_terminated_pods.succeeded.len() as u32);
        // With no completions, it makes no pod after the first success.
        let left = self.spec.completions.map_or(*active, |all| all.saturating_sub(done));
        (done > 0 && left > 0).then_some(left)
    }

    /// Whether a Job makes all its pods at once, and so has only retries left after that.
    pub fn has_one_wave(&self) -> bool {
        self.spec.completions.is_none_or(|all| all <= self.spec.parallelism.unwrap_or(1))
    }

    /// A gang with a name may have pods of other makers too, so less can be said of it.
    pub fn hang(&self, size: u32, is_named: bool) -> Option<Hang> {
        let hang = |cause: String, cure: String| Some(Hang { cause, cure });
        let (kind, replicas) = (self.kind.as_str(), self.spec.replicas.unwrap_or(1));
        match kind {
            "CronJob" => self.spec.job_template.as_ref().filter(|_| !is_named)?.hang_of_a_job(size),
            "Job" if !is_named => self.hang_of_a_job(size),
            "StatefulSet" if self.spec.pod_management_policy != "Parallel" && (replicas > 1 || !is_named) => hang(
                "the StatefulSet makes each pod only once the one before is ready, by its OrderedReady policy".into(),
                "make the StatefulSet again with podManagementPolicy: Parallel".into(),
            ),
            "Deployment" | "StatefulSet" if !is_named && !replicas.is_multiple_of(size) => hang(
                format!("the {kind} has replicas: {replicas}, which leaves {} with no whole gang", replicas % size),
                format!("set the {kind}'s replicas to a multiple of {size}"),
            ),
            "Deployment" if replicas > 0 => {
                let (surge, unavailable) = self.spec.strategy.rolling_update.as_ref()?.pods(replicas);
                // Under one name, a new pod takes the place of each old one that is stopped.
                let at_once = surge.saturating_add(unavailable);
                (at_once < size && (!is_named || unavailable == 0)).then(|| Hang {
                    cause: format!(
                        "a rolling update of the Deployment makes only {at_once} of them until those are ready"
                    ),
                    cure: format!("give the Deployment the strategy Recreate, or a maxUnavailable of at least {size}"),
                })
            }
            _ => None,
        }
    }

    fn hang_of_a_job(&self, size: u32) -> Option<Hang> {
        let fields = [("parallelism", self.spec.parallelism.or(Some(1))), ("completions", self.spec.completions)];
        let low = Vec::from_iter(
            fields.into_iter().filter_map(|(field, pods)| Some((field, pods.filter(|pods| *pods < size)?))),
        );
        let ((field, pods), all) = (low.first()?, Vec::from_iter(low.iter().map(|(field, _)| *field)));
        Some(Hang {
            cause: format!("the Job has {field}: {pods}"),
            cure: format!("give the Job {} of at least {size}", all.join(" and ")),
        })
    }
}

impl RollingUpdate {
    /// The surge is rounded up and the rest down. If both are 0, one pod may be unavailable.
    pub fn pods(&self, replicas: u32) -> (u32, u32) {
        let hundredths = |amount: &IntOrString| match amount {
            IntOrString::Int(pods) => (*pods).max(0) as u64 * 100,
            IntOrString::String(share) => {
                u64::from(share.trim_end_matches('%').parse::<u32>().unwrap_or(0)) * u64::from(replicas)
            }
        };
        let pods = [hundredths(&self.max_surge).div_ceil(100), hundredths(&self.max_unavailable) / 100];
        match pods.map(|pods| pods.try_into().unwrap_or(u32::MAX)) {
            [0, 0] => (0, 1),
            [surge, unavailable] => (surge, unavailable),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn maker(kind: &str, spec: Value, status: Value) -> Maker {
        serde_json::from_value(json!({"kind": kind, "spec": spec, "status": status})).unwrap()
    }

    #[test]
    fn a_job_has_left_what_is_neither_done_nor_given_up() {
        let left = |completions: Value, status| maker("Job", json!({"completions": completions}), status).pods_left();
        assert_eq!(left(json!(6), json!({"succeeded": 4})), Some(2));
        assert_eq!(left(json!(6), json!({"succeeded": 3, "uncountedTerminatedPods": {"succeeded": ["u"]}})), Some(2));
        assert_eq!(left(json!(6), json!({"succeeded": 1, "failedIndexes": "0,2-4"})), Some(1));
        assert_eq!(left(json!(null), json!({"succeeded": 4, "active": 2})), Some(2));
        assert_eq!(left(json!(2), json!({"active": 2})), None, "a gang that never ran is not cut down");
        assert_eq!(left(json!(2), json!({"succeeded": 2, "failedIndexes": "9-1,x,0-4294967295"})), None);
    }

    #[test]
    fn each_maker_that_cannot_make_a_gang_of_four_is_named() {
        let rolling = |replicas: u32, surge: Value, unavailable: Value| {
            let update = json!({"maxSurge": surge, "maxUnavailable": unavailable});
            json!({"replicas": replicas, "strategy": {"rollingUpdate": update}})
        };
        for (kind, spec, cause, hangs_with_a_name) in [
            ("Job", json!({"parallelism": 4, "completions": 6}), "", false),
            ("Job", json!({"completions": 4}), "parallelism: 1", false),
            ("Job", json!({"parallelism": 4, "completions": 3}), "completions: 3", false),
            ("CronJob", json!({"jobTemplate": {"spec": {"parallelism": 2}}}), "parallelism: 2", false),
            ("StatefulSet", json!({"replicas": 4}), "OrderedReady", true),
            ("StatefulSet", json!({"replicas": 4, "podManagementPolicy": "Parallel"}), "", false),
            ("StatefulSet", json!({"replicas": 5, "podManagementPolicy": "Parallel"}), "leaves 1", false),
            ("Deployment", rolling(4, json!("25%"), json!("25%")), "only 2", false),
            ("Deployment", rolling(4, json!(1), json!(0)), "only 1", true),
            ("Deployment", rolling(8, json!("25%"), json!("25%")), "", false),
            ("Deployment", rolling(0, json!("25%"), json!("25%")), "", false),
            ("Deployment", json!({"replicas": 4, "strategy": {"type": "Recreate"}}), "", false),
            ("Deployment", json!({"replicas": 6}), "leaves 2", false),
        ] {
            let maker = maker(kind, spec.clone(), json!({}));
            let told = maker.hang(4, false).map(|hang| hang.cause).unwrap_or_default();
            assert!(told.contains(cause) && told.is_empty() == cause.is_empty(), "{kind} {spec}: {told}");
            assert_eq!(maker.hang(4, true).is_some(), hangs_with_a_name, "{kind} {spec}");
        }
    }
}
