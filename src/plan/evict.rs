//! Starts a request by evicting. Nobody is chosen unless the whole request then fits.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use jiff::Timestamp;

use super::assess::MOST_GROUPS_TRIED;
use super::holders::{Evictable, Holders};
use super::pass::{Pass, Undo};
use super::schedule::Allotment;
use super::timeline::{NOBODY, Span};
use super::victims::Contender;
use super::{Assumptions, Decision, Line, Member, Outlook, Purpose, Request, Verdict, VictimHints, Who};
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::facts::Facts;
use crate::facts::asker::Asker;
use crate::facts::pool::PoolEntry;
use crate::hash::{HashMap, HashSet};
use crate::model::constraints::Reach;
use crate::model::node::Node;
use crate::model::shape::Shape;

/// Requests for which victims are chosen in one pass, since each choice visits the pool's Holds. The next get
/// their turn as these victims go.
const MOST_PREEMPTORS: usize = 32;
const MOST_SEARCHES: usize = 4 * MOST_PREEMPTORS;

#[derive(Default)]
pub(super) struct Evictions<'a> {
    pub holders: Holders<'a>,
    preemptors: usize,
    searches: usize,
    /// The preemptors that are on their way to a node, by node and by namespace. The scheduler's offers know nothing
    /// of them, so two that could rule each other out take turns.
    arriving: [HashMap<&'a Name, Reach>; 2],
    /// The last request that evicted nobody for a reason of its own, which others of its shape need not share.
    barred: Cell<Option<&'a Name>>,
    /// Whether any node could hold a pod of this shape.
    placeable: RefCell<HashMap<*const Shape, bool>>,
}

impl<'a> Evictions<'a> {
    pub fn spare(&mut self, uid: &Name) {
        self.holders.doomed.remove(uid);
    }

    pub fn was_barred(&self, request: &Request) -> bool {
        self.barred.get() == Some(request.id())
    }

    /// When the next holder that was too young to be evicted no longer is.
    pub fn next_ripe(&self) -> Option<Timestamp> {
        self.holders.next_ripe.get()
    }

    /// Whether a request could yet evict in the pool, by this priority or else by a grant or a guarantee.
    pub fn could_serve(&self, pool: &PoolEntry, priority: Option<i32>) -> bool {
        let outranks = |priority| self.holders.lowest_priority(&pool.meta.name).is_some_and(|lowest| lowest < priority);
        pool.spec.preempts() && self.has_room() && priority.is_none_or(outranks)
    }

    fn has_room(&self) -> bool {
        self.preemptors < MOST_PREEMPTORS && self.searches < MOST_SEARCHES
    }

    fn arrive(&mut self, pod: &'a Asker, node: &'a Name) {
        for (arriving, key) in self.arriving.iter_mut().zip([node, &pod.object.namespace]) {
            let reach = arriving.entry(key).or_default();
            *reach = pod.shape.constraints.reach.max(*reach);
        }
    }

    fn leave_room(&self, pod: &Asker, node: &Name) -> bool {
        let within = |others: Option<&Reach>| others.map(|reach| pod.shape.constraints.reach.max(*reach));
        pod.preempting_on.as_ref() == Some(node)
            || (within(self.arriving[0].get(node)) < Some(Reach::Node)
                && within(self.arriving[1].get(&pod.object.namespace)) < Some(Reach::Zone))
    }
}

impl<'a> Pass<'a> {
    pub fn count_leavers_as_gone(&mut self) {
        let facts = self.outlook.facts;
        self.evictions.holders = Holders::new(&self.outlook, self.given.pools);
        self.give_back(|holders| holders.is_empty());
        for pod in facts.pods.preemptors().filter(|pod| facts.nodes_differ_for(&pod.shape)) {
            pod.preempting_on.iter().for_each(|node| self.evictions.arrive(pod, node));
        }
    }

    /// Frees, from now on, the units whose holders pass the test.
    fn give_back(&mut self, is_freed: impl Fn(&[Evictable]) -> bool) {
        let freed = self.evictions.holders.all().filter(|(_, taken)| is_freed(&taken.holders));
        let allotments = freed.flat_map(|(pool, taken)| {
            let (from, until, count) = (self.outlook.now, taken.held.until, -taken.held.count);
            let span = Span { owner: NOBODY, from, until, count, units: Vec::from_iter(taken.held.unit) };
            taken.accounts.iter().map(move |account| Allotment {
                pool: pool.clone(),
                account: account.clone(),
                span: span.clone(),
            })
        });
        Vec::from_iter(allotments).iter().for_each(|allotment| self.allot(allotment));
        self.nodes.forget_refusals();
    }

    fn doom<'v>(&mut self, uids: impl Iterator<Item = &'v Name>) {
        let fresh: HashSet<&Name> = uids.collect();
        for uid in &fresh {
            self.evictions.holders.doomed.insert((*uid).clone());
            self.record(Undo::Evicted((*uid).clone()));
        }
        let doomed = self.evictions.holders.doomed.clone();
        self.give_back(|holders| {
            holders.iter().all(|holder| doomed.contains(&holder.object.uid))
                && holders.iter().any(|holder| fresh.contains(&holder.object.uid))
        });
    }

    pub fn could_evict(&self, request: &Request) -> bool {
        let facts = self.outlook.facts;
        let could_in = |pool: &PoolEntry| {
            let has_a_guarantee = pool.spec.lineage(request.namespace()).any(|team| pool.spec.guarantee_of(team) > 0);
            let priority = (!has_a_guarantee).then(|| request.rank.priority());
            self.evictions.could_serve(pool, priority)
        };
        matches!(self.given.purpose, Purpose::Preempt(_))
            && request.may_preempt
            && request.pools.iter().filter_map(|pool| facts.pools.get(pool)).any(could_in)
    }

    pub fn evict(&mut self, request: &'a Request) -> Option<Decision> {
        let (Purpose::Preempt(hints), true) = (self.given.purpose, self.could_evict(request)) else { return None };
        let facts = self.outlook.facts;
        if !self.given.dispatch.may_evict(request)
            || !request.members.iter().all(|member| self.could_find_a_node(member))
        {
            self.evictions.barred.set(Some(request.id()));
            return None;
        }
        // The scheduler has said nothing of a gang's pods, which wait behind the gate.
        let single = facts.pods.get(request.id()).filter(|pod| facts.nodes_differ_for(&pod.shape));
        let may_clear = |_: &Member, node: &Node| {
            single.is_none_or(|pod| {
                self.given.dispatch.may_clear(pod, &node.name) && self.evictions.leave_room(pod, &node.name)
            })
        };
        let contender = Contender::new(self, hints, request);
        let locate = |groups_skipped| {
            let mut costs = HashMap::default();
            self.locate((request, groups_skipped), may_clear, |needs| {
                let key = needs.iter().map(|need| (need.pool_name().clone(), need.account.clone(), need.count));
                *costs.entry(Vec::from_iter(key)).or_insert_with(|| Some(contender.cost(&contender.victims(needs)?)))
            })
        };
        let is_related = |each: &Member| self.outlook.assess(&each.shape, each.who, &each.uid).has_related_devices();
        let kinds = request.members.chunk_by(|a, b| std::sync::Arc::ptr_eq(&a.shape, &b.shape));
        let tries = if kinds.map(|alike| &alike[0]).any(is_related) { MOST_GROUPS_TRIED } else { 1 };
        let options =
            (0..tries).map_while(locate).filter_map(|location| Some((contender.victims(&location.needs)?, location)));
        let best = options.min_by_key(|(victims, _)| contender.cost(victims));
        self.evictions.searches += 1;
        let (victims, location) = best.filter(|(victims, _)| !victims.is_empty())?;
        let seats = self.trial(|pass| {
            pass.doom(victims.iter().map(|victim| &victim.object.uid));
            pass.seat_all(request, Some(&location.nodes))
        })?;
        self.evictions.preemptors += 1;
        if let Some((pod, node)) = single.and_then(|pod| Some((pod, *location.nodes.get(&pod.object.uid)?))) {
            self.evictions.arrive(pod, &node.name);
        }
        let verdict = Verdict::Evict(victims.iter().map(Evictable::to_victim).collect());
        Some(Decision { request: request.id().clone(), verdict, seats })
    }

    /// A pod that gets its units before scheduling must not evict if no present node could hold it.
    fn could_find_a_node(&self, member: &Member) -> bool {
        let facts = self.outlook.facts;
        let wants = facts.pods.get(&member.uid).and_then(|pod| pod.wants_of_a_node.as_ref());
        wants.is_none_or(|wants| {
            let mut known = self.evictions.placeable.borrow_mut();
            *known.entry(std::sync::Arc::as_ptr(wants)).or_insert_with(|| facts.could_any_node_hold(wants))
        })
    }
}

/// Runs `look` on these pools as they will be once the holders that are leaving have left.
fn after_leaving<T>(
    facts: &Facts,
    pod: &Asker,
    now: Timestamp,
    look: impl for<'p> FnOnce(&mut Pass<'p>, &'p Request) -> T,
) -> T {
    let (request, line, hints) = (Request::of_pod(facts, pod), Line::default(), VictimHints::default());
    let pools = BTreeSet::from_iter(request.pools.iter().cloned());
    let assumptions = Assumptions::new(&pools, Purpose::Preempt(&hints));
    look(&mut Pass::new(facts, &line, &assumptions, now), &request)
}

/// Runs `look` on the pod's pools as they will be once the holders that are leaving have left.
pub fn once_leavers_have_left<T>(facts: &Facts, pod: &Asker, now: Timestamp, look: impl FnOnce(&Outlook) -> T) -> T {
    after_leaving(facts, pod, now, |pass, _| look(&pass.outlook))
}

/// The fewest of the holders without nodes that must go for these requests to start.
pub fn in_the_way_of(facts: &Facts, requests: &[&Request], hints: &VictimHints, now: Timestamp) -> Vec<ObjectRef> {
    let (pools, line) = (requests.iter().flat_map(|request| request.pools.clone()).collect(), Line::default());
    let assumptions = Assumptions::new(&pools, Purpose::Preempt(hints));
    let mut pass = Pass::new(facts, &line, &assumptions, now);
    let mut make_room = |request| {
        let location = pass.locate((request, 0), |_, _| true, |_| Some(()))?;
        let victims = Contender::new(&pass, hints, request).victims(&location.needs)?;
        pass.trial(|pass| {
            pass.doom(victims.iter().map(|victim| &victim.object.uid));
            pass.seat_all(request, None)
        })?;
        Some(victims.into_iter().map(|victim| victim.object))
    };
    requests.iter().filter_map(|request| request.ways().iter().find_map(&mut make_room)).flatten().collect()
}

/// Of the nodes on which kube-scheduler would evict these pods, those where the pod could then
/// have its units, if need be by preempting further holders.
pub fn worth_preempting<'n>(
    facts: &Facts,
    pod: &Asker,
    candidates: impl Iterator<Item = (&'n Name, Vec<&'n str>)>,
    now: Timestamp,
) -> HashSet<&'n Name> {
    // A bound pod makes room to grow where it is, and has its units.
    if pod.is_bound() {
        return candidates.map(|(name, _)| name).collect();
    }
    let (mut worthwhile, hints) = (HashSet::default(), VictimHints::default());
    after_leaving(facts, pod, now, |pass, request| {
        for (name, victims) in candidates {
            pass.trial(|pass| -> Option<()> {
                pass.doom(victims.iter().filter_map(|uid| Some(&facts.pods.get(uid)?.object.uid)));
                let could_start = |way: &Request| {
                    let assessment = pass.outlook.assess(&way.members[0].shape, Who::Pod, way.id());
                    let more =
                        Contender::new(pass, &hints, way).victims(&assessment.needs(Some(facts.node(name)?)).ok()?)?;
                    (more.is_empty() || pod.may_preempt).then_some(name)
                };
                worthwhile.extend(request.ways().iter().find_map(could_start));
                None
            });
        }
    });
    worthwhile
}
