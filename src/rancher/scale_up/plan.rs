//! Works out how many machines the waiting pods need, by placing them in their order of service on
//! nodes that are clearing, then on machines on their way, and only then on new ones.

use std::sync::Arc;

use jiff::Timestamp;

use super::prospect::Prospect;
use super::site::{MachineSite, SiteObstacle};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::dispatch::State;
use crate::facts::asker::{Asker, Gated, LastTry};
use crate::hash::HashMap;
use crate::model::shape::Shape;
use crate::model::verdict::{self, Ignored};
use crate::plan::assess::{Assessment, Take};
use crate::plan::{Outlook, Who};

/// A plan holds the lock that the scheduler's calls need, so it stops after judging a pod against
/// a node this many times. That covers about 10,000 identical pods on 5,000 nodes. The pods that it
/// did not reach get their turn as the line shortens.
const MAX_JUDGEMENTS: usize = 200_000;

#[derive(Debug, Default)]
pub struct ScaleUpPlan {
    /// In the order of the machine pools.
    pub growth: Vec<Growth>,
    /// Pods that need a machine and get none, with the reason.
    pub unhelped: Vec<(ObjectRef, Arc<str>)>,
}

#[derive(Debug, Default)]
pub struct Growth {
    pub pool: Name,
    pub machines: u32,
    pub pods: Vec<ObjectRef>,
}

/// The pods that the scheduler could not place, and for which nothing else is under way.
fn stranded(state: &State) -> impl Iterator<Item = &Asker> {
    state.pods.askers().filter(|pod| {
        let uid = &pod.object.uid;
        pod.can_be_served()
            // One of a gang is in line only once the gang is complete.
            && (pod.shape.gang.is_none() || state.dispatch.get(uid).is_some())
            && !pod.shape.is_nodeless()
            && (pod.last_try != LastTry::None || pod.gated == Gated::InLine)
            && pod.preempting_on.is_none()
            && pod.nominated.is_none()
            && state.holds.gained_at(uid).is_none()
            && !state.dispatch.has_turn(uid)
            && !state.dispatch.is_underway(uid)
    })
}

/// Whether it is worth reading Rancher at all.
pub fn a_machine_might_help(state: &State) -> bool {
    let (mut seen, outlook) = (crate::hash::HashSet::default(), state.outlook());
    stranded(state).any(|pod| {
        let own = state.dispatch.allotted_to(&pod.object.uid);
        (!own.is_empty() || seen.insert(Arc::as_ptr(&pod.shape)))
            && pod.shape.ways().any(|way| !outlook.assess(way, Who::Pod, &pod.object.uid).fails_everywhere())
    })
}

pub fn plan(state: &State, prospects: &[Prospect], now: Timestamp) -> ScaleUpPlan {
    let mut pods: Vec<&Asker> = stranded(state).collect();
    pods.sort_by_cached_key(|pod| pod.rank());
    let mut planner = Planner {
        state,
        prospects,
        ignored: state.ignored_for_waiters(),
        sites: MachineSite::clearing(state, now).into_iter().map(|site| (site, None)).collect(),
        used: vec![0; prospects.len()],
        growth: prospects.iter().map(|each| Growth { pool: each.pool.clone(), ..Growth::default() }).collect(),
        judgements: 0,
    };
    let mut outlook = state.outlook();
    let mut by_shape: HashMap<*const Shape, Outcome> = HashMap::default();
    let mut unhelped = Vec::new();
    for pod in pods {
        if planner.judgements > MAX_JUDGEMENTS {
            break;
        }
        // Room only shrinks during a plan, so a pod can start from where the last of its shape ended.
        let shape = Arc::as_ptr(&pod.shape);
        let outcome = match by_shape.get(&shape) {
            None => planner.serve(pod, None, &mut outlook),
            Some(Outcome::Placed(site)) => planner.serve(pod, Some(*site), &mut outlook),
            Some(settled) => settled.clone(),
        };
        if let Outcome::Unhelped(reason) = &outcome {
            unhelped.push((pod.object.clone(), reason.clone()));
        }
        by_shape.insert(shape, outcome);
    }
    ScaleUpPlan { growth: planner.growth.into_iter().filter(|growth| growth.machines > 0).collect(), unhelped }
}

#[derive(Clone)]
enum Outcome {
    PassedOver,
    /// At this index of the sites.
    Placed(usize),
    Unhelped(Arc<str>),
}

enum Spot {
    /// An index of the sites.
    Listed(usize),
    /// The node of a machine that is coming, or that would have to be asked for.
    Empty { site: Box<MachineSite>, prospect: usize, coming: bool },
}

struct Planner<'a> {
    state: &'a State,
    prospects: &'a [Prospect],
    ignored: Ignored,
    /// Each with the index of its prospect, if it has yet to be asked for.
    sites: Vec<(MachineSite, Option<usize>)>,
    /// How many of each prospect's coming machines are among the sites.
    used: Vec<u32>,
    growth: Vec<Growth>,
    judgements: usize,
}

impl Planner<'_> {
    /// In the first of its ways that a machine would help, unless one can be met without.
    fn serve(&mut self, pod: &Asker, resume_at: Option<usize>, outlook: &mut Outlook) -> Outcome {
        let mut others = pod.shape.ways().skip(1).filter(|_| resume_at.is_none());
        if others.any(|way| self.fits_now(way, &outlook.assess(way, Who::Pod, &pod.object.uid))) {
            return Outcome::PassedOver;
        }
        let mut last = Outcome::PassedOver;
        for way in pod.shape.ways() {
            if outlook.assess(way, Who::Pod, &pod.object.uid).fails_everywhere() {
                continue;
            }
            last = self.serve_way(pod, way, resume_at, outlook);
            if !matches!(last, Outcome::Unhelped(_)) {
                break;
            }
        }
        last
    }

    fn serve_way(&mut self, pod: &Asker, way: &Shape, resume_at: Option<usize>, outlook: &mut Outlook) -> Outcome {
        let own = self.state.dispatch.allotted_to(&pod.object.uid);
        let assessment = outlook.assess(way, Who::Pod, &pod.object.uid);
        let found = self.find_site(&pod.shape, &assessment, resume_at.unwrap_or(0));
        // Explanations may not use up the work that the pods behind need.
        let unexplained = found.is_none() && self.judgements > MAX_JUDGEMENTS / 4;
        if unexplained || (resume_at.is_none() && self.fits_now(&pod.shape, &assessment)) {
            return Outcome::PassedOver;
        }
        let Some((spot, takes)) = found else {
            return Outcome::Unhelped(self.explain(&pod.shape, &assessment).into());
        };
        let at = match spot {
            Spot::Listed(at) => at,
            Spot::Empty { site, prospect, coming } => {
                *if coming { &mut self.used[prospect] } else { &mut self.growth[prospect].machines } += 1;
                self.sites.push((*site, (!coming).then_some(prospect)));
                self.sites.len() - 1
            }
        };
        let (site, asked_of) = &mut self.sites[at];
        site.add(&pod.shape, &assessment, &takes);
        if let Some(prospect) = asked_of {
            self.growth[*prospect].pods.push(pod.object.clone());
        }
        let made = assessment.allot(Some(&site.node));
        own.iter().for_each(|allotment| outlook.schedule.to_mut().withdraw(allotment));
        made.iter().for_each(|allotment| outlook.schedule.to_mut().add(allotment));
        Outcome::Placed(at)
    }

    /// If so, the pod is about to be bound, or waits for something that a new node would not give
    /// it either, such as a volume. Nothing is added for its shape until that room is gone.
    fn fits_now(&mut self, shape: &Shape, assessment: &Assessment) -> bool {
        self.state.known_nodes().inspect(|_| self.judgements += 1).any(|(node, load)| {
            assessment.verdict(node).is_ok()
                && shape.constraints.allow(node)
                && verdict::check(&shape.requests, node, load, &self.ignored).is_ok()
        })
    }

    fn find_site(&mut self, shape: &Shape, assessment: &Assessment, from: usize) -> Option<(Spot, Vec<Take>)> {
        for (at, (site, _)) in self.sites.iter().enumerate().skip(from) {
            self.judgements += 1;
            if let Ok(takes) = site.admit(shape, assessment, &self.ignored) {
                return Some((Spot::Listed(at), takes));
            }
        }
        let all = 0..self.prospects.len();
        let coming = all.clone().filter(|at| self.used[*at] < self.prospects[*at].coming).map(|at| (at, true));
        let new = all.filter(|at| self.growth[*at].machines < self.prospects[*at].headroom).map(|at| (at, false));
        coming.chain(new).find_map(|(prospect, coming)| {
            self.judgements += 1;
            let site = Box::new(MachineSite::new_node(&self.prospects[prospect], self.sites.len(), self.state)?);
            let takes = site.admit(shape, assessment, &self.ignored).ok()?;
            Some((Spot::Empty { site, prospect, coming }, takes))
        })
    }

    /// The pools that came nearest are named first.
    fn explain(&self, shape: &Shape, assessment: &Assessment) -> String {
        let reason = |prospect: &Prospect| {
            let site = MachineSite::new_node(prospect, self.sites.len(), self.state);
            let (distance, text) = match site.map(|site| site.admit(shape, assessment, &self.ignored)) {
                Some(Ok(_)) => (0, prospect.limit.clone()),
                Some(Err(obstacle @ SiteObstacle::Constraints)) => (2, obstacle.explain(assessment)),
                Some(Err(obstacle)) => (1, obstacle.explain(assessment)),
                None => {
                    (1, "it has no node to copy, so it needs the resource-cpu and resource-memory annotations".into())
                }
            };
            (distance, format!("machine pool {}: {text}", prospect.pool))
        };
        let mut reasons: Vec<(u8, String)> = self.prospects.iter().map(reason).collect();
        reasons.sort_by_key(|(distance, _)| *distance);
        let reasons: Vec<String> = reasons.into_iter().take(5).map(|(_, text)| text).collect();
        format!("No machine is added for this pod: {}", reasons.join("; "))
    }
}
