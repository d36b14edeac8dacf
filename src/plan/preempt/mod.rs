//! Chooses which holders must go so that waiters of higher priority can run.
//!
//! The choice is made afresh from the state each time. Holders that are already on their way out
//! count as gone, so nobody is evicted for units that are coming back anyway.

mod nodes;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use self::nodes::Arriving;
pub use self::nodes::Refused;
use super::assess::{Ask, Assessment};
use super::planner::Planner;
use super::promises::{Promise, Promises};
use crate::Name;
use crate::api::hold::HoldSpec;
use crate::api::meta::ObjectRef;
use crate::api::pool::{Preemption, Scope};
use crate::facts::pods::Asker;
use crate::hash::{HashMap, HashSet};
use crate::model::node::Node;
use crate::model::shape::Shape;
use crate::plan::State;
use crate::plan::line::offers::Offer;
use crate::plan::line::{Waiter, Who};

/// Pods for which victims are chosen in one pass, since each choice visits the pool's Holds. The
/// next get their turn as these victims go.
const MAX_PREEMPTORS: usize = 32;

/// A pod that will be able to run once its victims, and the holders already leaving, have gone.
#[derive(Clone, Debug, PartialEq)]
pub struct Preemptor {
    pub pod: ObjectRef,
    pub node: Name,
    /// Empty once they are all on their way out, and until the scheduler has said where the pod can run.
    pub victims: Vec<ObjectRef>,
}

/// Pods, by UID, of which the caller knows more than the state does.
#[derive(Default)]
pub struct VictimHints {
    /// A disruption budget forbids their eviction.
    pub protected: HashSet<Name>,
    /// They were chosen last time and may already have been evicted.
    pub chosen: HashSet<Name>,
    /// Nobody will be evicted, so Berth's own view of the nodes will do where the scheduler's is not known.
    pub dry_run: bool,
}

/// A taken unit or a Hold of tokens, and the pods that must go to free it: none if it is coming back anyway.
struct Unit<'a> {
    hold: &'a HoldSpec,
    pods: Vec<&'a Asker>,
}

/// The units that could be freed, by pool and domain.
struct Freeable<'a> {
    units: HashMap<(&'a str, &'a str), Vec<Unit<'a>>>,
    /// Pods that count as gone.
    doomed: HashSet<&'a str>,
    hints: &'a VictimHints,
}

/// Pods that go together, and the useful units that they free.
struct Group<'a> {
    pods: Vec<&'a Asker>,
    units: i64,
}

impl State {
    fn preempts(&self, pool: &str) -> bool {
        self.pools.get(pool).is_some_and(|pool| pool.spec.preemption == Preemption::LowerPriority)
    }

    pub(super) fn preempts_for(&self, shape: &Shape) -> bool {
        self.pools_of(shape).iter().any(|pool| self.preempts(pool))
    }

    pub fn has_preemption(&self) -> bool {
        self.pools.keys().any(|pool| self.preempts(pool))
    }

    /// Goes down the line as it will be once the leaving holders have left.
    pub fn choose_victims(&self, hints: &VictimHints) -> Vec<Preemptor> {
        let contender = |uid: &str, waiter: &Waiter| {
            let able = !waiter.is_paused() && self.preempts_for(&waiter.shape);
            self.pods.get(uid).filter(|pod| able && pod.may_preempt)
        };
        let contenders = self.line.distinct().filter(|(rank, waiter)| contender(&rank.object.uid, waiter).is_some());
        let pools: HashSet<Name> = contenders.flat_map(|(_, waiter)| waiter.pools.iter().cloned()).collect();
        if pools.is_empty() {
            return Vec::new();
        }
        let mut freeable = Freeable::new(self, &pools, hints);
        let mut planner = Planner::expecting(self, &freeable.leaving());
        let mut hopeless = HashSet::default();
        let mut arriving = Arriving::marked(self);
        let (mut preemptors, mut searches, mut guesses) = (Vec::new(), 0, 0);
        let mut walk = self.line.walk();
        while let Some((rank, waiter)) = walk.next() {
            let uid = &rank.object.uid;
            // A follower is looked at again once the other is bound, and by then may need nothing.
            if self.line.is_underway(uid) || waiter.is_paused() || planner.would_follow(waiter, uid) {
                walk.skip_its_like();
                continue;
            }
            let placed = planner.place(waiter, uid).is_some();
            let Some(pod) = contender(uid, waiter) else {
                if !placed {
                    walk.skip_its_like();
                }
                continue;
            };
            if placed {
                preemptors.extend(pod.preempting_on.clone().map(|node| Preemptor {
                    pod: pod.object.clone(),
                    node,
                    victims: Vec::new(),
                }));
                continue;
            }
            let unmarked = pod.preempting_on.is_none();
            let kind =
                unmarked.then(|| (Arc::as_ptr(&pod.shape), pod.priority, waiter.offered.as_deref().map(Offer::id)));
            if kind.is_some_and(|kind| hopeless.contains(&kind)) || self.refused_node(uid).is_some() {
                walk.skip_its_like();
                continue;
            }
            let needs_offer = self.nodes_differ_for(&pod.shape);
            let unoffered = needs_offer && unmarked && waiter.offered.is_none();
            let is_guess = unoffered && !hints.dry_run;
            let count = if is_guess { &mut guesses } else { &mut searches };
            if *count >= MAX_PREEMPTORS {
                walk.skip_its_like();
                continue;
            }
            let allowed = |node: &Name| {
                !needs_offer || ((unoffered || self.is_on_offer(waiter, pod, node)) && arriving.leave_room(pod, node))
            };
            // Where only the scheduler can tell, a node that it has offered goes before a guess.
            let is_listed = |node: &Name| {
                pod.preempting_on.as_ref() == Some(node)
                    || waiter.confinement().is_none_or(|offer| self.line.offers.lists(offer, node))
            };
            let guess = || {
                waiter
                    .confinement()
                    .filter(|offer| offer.is_sample)
                    .and_then(|_| freeable.best_node(&planner, waiter, pod, allowed))
            };
            let listed = freeable.best_node(&planner, waiter, pod, |node| allowed(node) && is_listed(node));
            let Some((node, mut victims)) = listed.or_else(guess) else {
                walk.skip_its_like();
                hopeless.extend(kind);
                continue;
            };
            *count += 1;
            if is_guess {
                victims.clear();
            } else {
                planner.expect(&freeable.doom(&victims));
                planner.place(waiter, uid);
                if needs_offer {
                    arriving.add(pod, &node.name);
                }
            }
            let victims = victims.iter().map(|victim| victim.object.clone()).collect();
            preemptors.push(Preemptor { pod: pod.object.clone(), node: node.name.clone(), victims });
        }
        preemptors
    }

    /// Of the nodes on which kube-scheduler would evict these pods, those where the pod could then
    /// have its units, if need be by preempting further holders.
    pub fn worth_preempting<'a>(
        &self,
        pod: &Asker,
        candidates: impl Iterator<Item = (&'a Name, Vec<&'a str>)>,
    ) -> HashSet<&'a Name> {
        // A bound pod makes room to grow where it is, and has its units.
        if pod.is_bound() {
            return candidates.map(|(name, _)| name).collect();
        }
        let (pools, hints) = (self.pools_of(&pod.shape).into_iter().collect(), VictimHints::default());
        let mut freeable = Freeable::new(self, &pools, &hints);
        let mut returning = Promises::default();
        freeable.leaving().iter().for_each(|promise| returning.make(promise));
        let mut worthwhile = HashSet::default();
        for (name, victims) in candidates {
            let Some(node) = self.node(name) else { continue };
            let freed = freeable.doom(&victims.iter().filter_map(|uid| self.pods.get(uid)).collect::<Vec<_>>());
            freed.iter().for_each(|promise| returning.make(promise));
            let assessment = Assessment::new(self, &pod.shape, Who::Pod, &pod.object.uid, returning.seen_by(&[]));
            if freeable.victims(&assessment, node, pod).is_some_and(|more| more.is_empty() || pod.may_preempt) {
                worthwhile.insert(name);
            }
            freed.iter().for_each(|promise| returning.withdraw(promise));
            freeable.doomed.clear();
        }
        worthwhile
    }

    /// `None` if no eviction can be counted on to free the unit.
    fn must_go<'a>(&'a self, hold: &'a HoldSpec) -> Option<Vec<&'a Asker>> {
        if self.outlives_its_pods(hold) {
            return None;
        }
        let mut pods: Vec<&Asker> = self.users_of(hold).iter().filter_map(|user| self.pods.get(&user.uid)).collect();
        // A pod on a dead node cannot be seen to end.
        if pods.iter().any(|pod| !pod.is_bound() || self.is_lost(&pod.node)) {
            return None;
        }
        pods.retain(|pod| !pod.terminating);
        Some(pods)
    }
}

impl<'a> Freeable<'a> {
    fn new(state: &'a State, pools: &HashSet<Name>, hints: &'a VictimHints) -> Self {
        let mut units: HashMap<_, Vec<Unit>> = HashMap::default();
        for (name, pool) in pools.iter().filter_map(|name| state.pools.get_key_value(name)) {
            for hold in state.holds.of_pool(name).map(|(_, hold)| &hold.spec) {
                let domain = units.entry((name.as_str(), pool.usage.domain(&hold.node_name))).or_default();
                domain.extend(state.must_go(hold).map(|pods| Unit { hold, pods }));
            }
            for hold in state.fleeting_charges(name) {
                let domain = units.entry((name.as_str(), pool.usage.domain(&hold.node_name))).or_default();
                domain.push(Unit { hold, pods: Vec::new() });
            }
        }
        Self { units, doomed: HashSet::default(), hints }
    }

    fn is_gone(&self, pod: &Asker) -> bool {
        self.doomed.contains(pod.object.uid.as_str())
    }

    /// The units for which `freed` holds, as promises of their return.
    fn returns(&self, freed: impl Fn(&Unit) -> bool) -> Vec<Promise> {
        let counts = self.units.iter().map(|(key, units)| {
            (key, units.iter().filter(|unit| freed(unit)).map(|unit| unit.hold.units()).sum::<i64>())
        });
        let counts = counts.filter(|(_, count)| *count > 0);
        counts
            .map(|((pool, domain), count)| Promise::Units {
                pool: (*pool).into(),
                domain: (*domain).into(),
                count: -count,
            })
            .collect()
    }

    fn leaving(&self) -> Vec<Promise> {
        self.returns(|unit| unit.pods.is_empty())
    }

    /// Counts these pods as gone, and returns the units that this frees.
    fn doom(&mut self, victims: &[&'a Asker]) -> Vec<Promise> {
        let fresh: HashSet<&str> = victims.iter().map(|victim| victim.object.uid.as_str()).collect();
        self.doomed.extend(&fresh);
        self.returns(|unit| {
            unit.pods.iter().any(|pod| fresh.contains(pod.object.uid.as_str()))
                && unit.pods.iter().all(|pod| self.is_gone(pod))
        })
    }

    /// The node where the pod costs the least important victims, and then the fewest.
    fn best_node(
        &self,
        planner: &Planner<'a>,
        waiter: &Waiter,
        pod: &Asker,
        allowed: impl Fn(&Name) -> bool,
    ) -> Option<(&'a Node, Vec<&'a Asker>)> {
        let shape: &Shape = &waiter.shape;
        let assessment =
            Assessment::new(planner.state, shape, Who::Pod, &pod.object.uid, planner.promised.seen_by(&[]));
        let mut nodes: Vec<&Node> = planner
            .state
            .known_nodes()
            .filter(|site| allowed(&site.0.name) && planner.suits(waiter, *site))
            .map(|(node, _)| node)
            .collect();
        nodes.retain(|node| assessment.outcomes(Some(node)).all(|outcome| outcome.is_ok()));
        nodes.sort_by_key(|node| (pod.preempting_on.as_ref() != Some(&node.name), &node.name));
        if assessment.asks.iter().all(|ask| ask.pool.is_some_and(|pool| pool.spec.scope == Scope::Cluster)) {
            nodes.truncate(1);
        }
        let options = nodes.into_iter().filter_map(|node| Some((node, self.victims(&assessment, node, pod)?)));
        options.min_by_key(|(_, victims)| {
            let priorities = victims.iter().map(|victim| i64::from(victim.priority));
            (self.newly_chosen(victims) > 0, priorities.clone().max(), victims.len(), priorities.sum::<i64>())
        })
    }

    fn newly_chosen(&self, pods: &[&Asker]) -> usize {
        pods.iter().filter(|pod| !self.hints.chosen.contains(&pod.object.uid)).count()
    }

    /// Who must go for every ask to be met on this node. `None` if no such pods exist.
    fn victims(&self, assessment: &Assessment, node: &Node, pod: &Asker) -> Option<Vec<&'a Asker>> {
        let (mut victims, mut shortages) = (Vec::new(), Vec::new());
        for (ask, outcome) in assessment.asks.iter().zip(assessment.outcomes(Some(node))) {
            let mut take = outcome.ok()?;
            // Units on their way back were all counted as room, even those that it cannot use.
            let domain =
                self.units.get(&(ask.pool_name.as_str(), ask.pool?.usage.domain(&node.name))).into_iter().flatten();
            take.room -= domain
                .filter(|unit| {
                    ask.shuns(&node.name, &unit.hold.device) && unit.pods.iter().all(|pod| self.is_gone(pod))
                })
                .map(|unit| unit.hold.units())
                .sum::<i64>();
            if take.is_short() {
                let (already, groups) = self.groups(ask, node, pod, &victims)?;
                victims.extend(self.fewest(groups, take.new - take.room - already)?);
                shortages.push((ask, take.new - take.room));
            }
        }
        if shortages.len() > 1 {
            // A victim for a later ask can make one for an earlier ask needless.
            victims.sort_by_key(|victim| victim.priority);
            for at in (0..victims.len()).rev() {
                let spared = victims.remove(at);
                let is_met = |(ask, missing): &(&Ask, i64)| {
                    self.groups(ask, node, pod, &victims).is_some_and(|(freed, _)| freed >= *missing)
                };
                if !shortages.iter().all(is_met) {
                    victims.insert(at, spared);
                }
            }
        }
        Some(victims)
    }

    /// The units that the victims so far free for this ask, and the groups that could free more.
    fn groups(&self, ask: &Ask, node: &Node, pod: &Asker, victims: &[&Asker]) -> Option<(i64, Vec<Group<'a>>)> {
        let pool = ask.pool?;
        let domain = pool.usage.domain(&node.name);
        let avoid = ask.avoided(&node.name);
        // Freeing a removed unit makes room in the count, but some offered unit must be there to take.
        let offered = pool
            .usage
            .untaken(domain, ask.count as usize + avoid.len())
            .iter()
            .filter(|number| !avoid.contains(number))
            .count();
        let useful = |hold: &HoldSpec| {
            if pool.usage.offers(hold) {
                !ask.shuns(&node.name, &hold.device)
            } else {
                pool.has_tokens() || offered >= ask.count as usize
            }
        };
        let evictable = |holder: &&Asker| {
            pool.spec.preemption == Preemption::LowerPriority
                && holder.priority < pod.priority
                && !self.hints.protected.contains(&holder.object.uid)
        };
        let mut already = 0;
        let mut groups: BTreeMap<Vec<&Name>, Group> = BTreeMap::new();
        let units = self.units.get(&(ask.pool_name.as_str(), domain)).into_iter().flatten();
        for unit in units.filter(|unit| useful(unit.hold) && !unit.pods.iter().all(|pod| self.is_gone(pod))) {
            let stays =
                |pod: &&Asker| !self.is_gone(pod) && !victims.iter().any(|victim| victim.object.uid == pod.object.uid);
            let pods: Vec<&Asker> = unit.pods.iter().copied().filter(stays).collect();
            if pods.is_empty() {
                already += unit.hold.units();
            } else if pods.iter().all(evictable) {
                groups
                    .entry(pods.iter().map(|pod| &pod.object.uid).collect())
                    .or_insert(Group { pods, units: 0 })
                    .units += unit.hold.units();
            }
        }
        Some((already, groups.into_values().collect()))
    }

    /// Reaches no higher in priority than it must. Below that, it takes whoever frees the most
    /// for each pod evicted, and of equals the least important and the youngest.
    fn fewest(&self, mut groups: Vec<Group<'a>>, missing: i64) -> Option<Vec<&'a Asker>> {
        if missing <= 0 {
            return Some(Vec::new());
        }
        groups.sort_by_key(Group::priority);
        let mut within_reach = 0;
        let enough = |group: &&Group| {
            within_reach += group.units;
            within_reach >= missing
        };
        let ceiling = groups.iter().find(enough)?.priority();
        groups.retain(|group| group.priority() <= ceiling);

        let (mut taken, mut freed) = (Vec::new(), 0);
        while freed < missing {
            let best = (0..groups.len()).min_by_key(|at| {
                let Group { pods, units } = &groups[*at];
                let pods_per_unit = ((pods.len() as i128) << 64) / i128::from((missing - freed).min(*units));
                let youngest = pods.iter().map(|pod| pod.rank().age_order()).max();
                (self.newly_chosen(pods) > 0, pods_per_unit, groups[*at].priority(), *units, Reverse(youngest))
            })?;
            freed += groups[best].units;
            taken.push(groups.swap_remove(best));
        }
        // A later, larger group can make an earlier one needless.
        taken.sort_by_key(|group| Reverse(group.priority()));
        taken.retain(|group| {
            let needed = freed - group.units < missing;
            freed -= if needed { 0 } else { group.units };
            needed
        });
        let mut victims: Vec<&Asker> = taken.into_iter().flat_map(|group| group.pods).collect();
        victims.sort_by_key(|victim| &victim.object);
        victims.dedup_by_key(|victim| &victim.object);
        Some(victims)
    }
}

impl Group<'_> {
    fn priority(&self) -> Option<i32> {
        self.pods.iter().map(|pod| pod.priority).max()
    }
}
