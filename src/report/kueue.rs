//! What `berth explain` says of work that Kueue holds or has started.

use jiff::Timestamp;

use super::advice::{Act, run, say};
use super::explain::Explanation;
use super::group::Group;
use super::obstacles::{Obstacle, Reason};
use crate::dispatch::State;
use crate::dispatch::answers::why_cut;
use crate::facts::asker::Asker;
use crate::model::kueue::Workload;

/// What keeps a Workload that is in line from its turn, apart from units.
pub fn obstacle(state: &State, uid: &str) -> Option<Obstacle> {
    let workload = state.workloads.get(uid).filter(|_| state.lacks_quota(uid))?;
    let message = match workload.quota_since {
        Some(_) => "Kueue has admitted too few of its pods for its gang",
        None => "Kueue has given it no quota yet",
    };
    Some(Obstacle::general(Reason::NoQuota, message))
}

impl Group {
    /// `uid` is that of its Workload.
    pub fn add_kueue(&mut self, state: &mut State, uid: &str, now: Timestamp) {
        let Some(workload) = state.workloads.get(uid) else { return };
        let was_cut = |cause: &String| state.workloads.check_of(workload).is_some_and(|check| check.message == *cause);
        let cut = workload.gang_size().map(why_cut).filter(was_cut);
        let never = state.why_never(workload, &state.lots_of(workload)).or(cut);
        self.advice.clear();
        self.advice.extend(never.clone().map(|cause| say(cause + ".")));
        if let Some(check) = state.workloads.check_of(workload).filter(|_| !workload.is_admitted) {
            self.message = format!("Kueue holds it. Berth's check is {:?}: {}", check.state, check.message);
        } else if !workload.is_admitted {
            self.message = "Kueue holds it, and does not ask Berth.".into();
            self.advice.push(say(WITHOUT_QUOTA));
        }
        self.first_waiting = Explanation::of_workload(state, uid, now);
        if let Some(about) = self.first_waiting.as_mut() {
            self.message = "Kueue holds it until it has both quota and units.".into();
            if never.is_some() {
                about.advice = std::mem::take(&mut self.advice);
            }
        }
    }
}

pub const WITHOUT_QUOTA: &str = "Wait for Kueue's quota. The Workload's conditions say what its queue lacks.";

impl Explanation {
    /// For a pod that waits.
    pub(super) fn add_kueue(&mut self, state: &State, pod: &Asker) {
        let Some(workload @ Workload { object, .. }) = state.workloads.of_pod(pod) else { return };
        if let Some(warning) = state.lacks_a_check(workload) {
            self.advice.insert(0, say(warning + "."));
        } else if state.dispatch.get(&object.uid).is_some() {
            let command = format!("berth explain workload/{} -n {}", object.name, object.namespace);
            let act = Act::Explains("workload", object.namespace.clone(), object.name.clone());
            self.advice = vec![run("Kueue holds it, and its Workload waits in line for it:", command).which(act)];
        }
    }
}
