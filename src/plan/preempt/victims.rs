//! Which holders would free enough, at the least cost.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::VictimHints;
use crate::Name;
use crate::api::hold::HoldSpec;
use crate::api::pool::{Preemption, Scope};
use crate::api::shares::ShareUsed;
use crate::facts::pods::Asker;
use crate::hash::{HashMap, HashSet};
use crate::model::node::Node;
use crate::model::shape::Shape;
use crate::plan::State;
use crate::plan::assess::{Ask, Assessment, Source};
use crate::plan::line::{Waiter, Who};
use crate::plan::planner::Planner;
use crate::plan::promises::{Promise, ToOthers};

/// These bound the work for an ask of tokens, which can have thousands of victims.
const MAX_SORTS: usize = 64;
const MAX_RECONSIDERED: usize = 256;

/// A taken unit or a Hold of tokens, and the pods that must go to free it: none if it is coming back anyway.
struct Unit<'a> {
    hold: &'a HoldSpec,
    /// If it is a listed device.
    number: Option<u32>,
    pods: Vec<&'a Asker>,
}

/// The units that could be freed, by pool and domain.
pub(super) struct Freeable<'a> {
    units: HashMap<(&'a str, &'a str), Vec<Unit<'a>>>,
    /// Pods that count as gone.
    pub doomed: HashSet<&'a str>,
    hints: &'a VictimHints,
    state: &'a State,
}

/// Pods that go together, and the useful units that they free.
struct Group<'a> {
    pods: Vec<&'a Asker>,
    units: i64,
    /// In a FairShare pool: how far their namespace is into its share, once its likelier victims have gone.
    share_used: ShareUsed,
}

/// A pod's asks, as if its namespace's limit in a FairShare pool were no obstacle: for that it can evict its own.
pub(super) struct Contest<'a> {
    assessment: Assessment<'a>,
    /// For each ask: by how much it is over that limit.
    over_limit: Vec<i64>,
}

impl<'a> Contest<'a> {
    pub fn new(mut assessment: Assessment<'a>) -> Self {
        let lift =
            |ask: &mut Ask| match ask.pool.is_some_and(|pool| pool.spec.is_fair()) && ask.source != Source::HeldClaim {
                true => i64::from(ask.together).saturating_sub(std::mem::replace(&mut ask.quota, i64::MAX)).max(0),
                false => 0,
            };
        Self { over_limit: assessment.asks.iter_mut().map(lift).collect(), assessment }
    }
}

/// `None` if no eviction can be counted on to free the unit.
fn must_go<'a>(state: &'a State, hold: &'a HoldSpec, waves: &HashMap<&Name, &[&'a Asker]>) -> Option<Vec<&'a Asker>> {
    if state.outlives_its_pods(hold) || hold.due_reset().is_some_and(|reset| reset.failed) {
        return None;
    }
    let mut pods: Vec<&Asker> = state.users_of(hold).iter().filter_map(|user| state.pods.get(&user.uid)).collect();
    if let Some(wave) = pods.first().and_then(|pod| waves.get(&pod.object.uid)) {
        pods = wave.to_vec();
    }
    // A pod on a dead node cannot be seen to end.
    if pods.iter().any(|pod| !pod.is_served() || state.is_lost(&pod.node)) {
        return None;
    }
    pods.retain(|pod| !pod.terminating);
    Some(pods)
}

impl<'a> Freeable<'a> {
    pub fn new(state: &'a State, pools: &HashSet<Name>, hints: &'a VictimHints) -> Self {
        let mut units: HashMap<_, Vec<Unit>> = HashMap::default();
        // A gang goes whole or not at all.
        let all_waves = Vec::from_iter(state.gangs.ids().flat_map(|id| state.waves(id)));
        let waves =
            all_waves.iter().flat_map(|wave| wave.iter().map(|pod| (&pod.object.uid, wave.as_slice()))).collect();
        for (name, pool) in pools.iter().filter_map(|name| state.pools.get_key_value(name)) {
            let number = |hold: &HoldSpec| {
                pool.usage
                    .inventory
                    .number(pool.usage.domain(&hold.node_name), &hold.device)
                    .filter(|_| pool.spec.devices.is_some())
            };
            for hold in state.holds.of_pool(name).map(|(_, hold)| &hold.spec) {
                let domain = units.entry((name.as_str(), pool.usage.domain(&hold.node_name))).or_default();
                domain.extend(must_go(state, hold, &waves).map(|pods| Unit { hold, number: number(hold), pods }));
            }
            for hold in state.fleeting_charges(name) {
                let domain = units.entry((name.as_str(), pool.usage.domain(&hold.node_name))).or_default();
                domain.push(Unit { hold, number: number(hold), pods: Vec::new() });
            }
        }
        Self { units, doomed: HashSet::default(), hints, state }
    }

    fn is_gone(&self, pod: &Asker) -> bool {
        self.doomed.contains(pod.object.uid.as_str())
    }

    /// The units for which `freed` holds, as promises of their return.
    fn returns(&self, freed: impl Fn(&Unit) -> bool) -> Vec<Promise> {
        let mut promises = Vec::new();
        for ((pool, domain), units) in &self.units {
            let (pool, domain, mut count) = (Name::from(*pool), Name::from(*domain), 0);
            for unit in units.iter().filter(|unit| freed(unit)) {
                count -= unit.hold.units();
                let is_fair = self.state.pools.get(&pool).is_some_and(|pool| pool.spec.is_fair());
                let owners = crate::facts::usage::namespaces_of(unit.hold).into_iter().filter(|_| is_fair);
                promises.extend(owners.map(|owner| Promise::Quota {
                    pool: pool.clone(),
                    namespace: owner.clone(),
                    count: -unit.hold.units(),
                }));
                promises.extend(unit.number.map(|number| Promise::Device {
                    pool: pool.clone(),
                    domain: domain.clone(),
                    number,
                    count: -1,
                }));
            }
            promises.extend((count < 0).then_some(Promise::Units { pool, domain, count }));
        }
        promises
    }

    pub fn leaving(&self) -> Vec<Promise> {
        self.returns(|unit| unit.pods.is_empty())
    }

    /// Counts these pods as gone, and returns the units that this frees.
    pub fn doom(&mut self, victims: &[&'a Asker]) -> Vec<Promise> {
        let fresh: HashSet<&str> = victims.iter().map(|victim| victim.object.uid.as_str()).collect();
        self.doomed.extend(&fresh);
        self.returns(|unit| {
            unit.pods.iter().any(|pod| fresh.contains(pod.object.uid.as_str()))
                && unit.pods.iter().all(|pod| self.is_gone(pod))
        })
    }

    /// The node where the pod costs the least important victims, and then the fewest; `""` if it needs none.
    pub fn best_node(
        &self,
        planner: &Planner<'a>,
        waiter: &Waiter,
        pod: &Asker,
        allowed: impl Fn(&Name) -> bool,
    ) -> Option<(&'a str, Vec<&'a Asker>)> {
        let shape: &Shape = &waiter.shape;
        let contest = Contest::new(Assessment::new(
            planner.state,
            shape,
            Who::Pod,
            &pod.object.uid,
            planner.promised.seen_by(&[]),
        ));
        let assessment = &contest.assessment;
        if shape.is_nodeless() {
            return Some(("", self.victims(&contest, None, pod)?));
        }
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
        let options =
            nodes.into_iter().filter_map(|node| Some((node.name.as_str(), self.victims(&contest, Some(node), pod)?)));
        options.min_by_key(|(_, victims)| {
            let priorities = victims.iter().map(|victim| i64::from(victim.priority));
            (self.newly_chosen(victims) > 0, priorities.clone().max(), victims.len(), priorities.sum::<i64>())
        })
    }

    fn newly_chosen(&self, pods: &[&Asker]) -> usize {
        pods.iter().filter(|pod| !self.hints.chosen.contains(&pod.object.uid)).count()
    }

    /// Who must go for every ask to be met on this node. `None` if no such pods exist.
    pub fn victims(
        &self,
        Contest { assessment, over_limit }: &Contest,
        site: Option<&Node>,
        pod: &Asker,
    ) -> Option<Vec<&'a Asker>> {
        let (mut victims, mut shortages, node) = (Vec::new(), Vec::new(), site.map_or("", |node| &node.name));
        let promised = assessment.promised;
        for ((ask, outcome), over) in assessment.asks.iter().zip(assessment.outcomes(site)).zip(over_limit) {
            let mut take = outcome.ok()?;
            if *over > 0 {
                let (_, mut groups) = self.groups(ask, node, pod, &victims, promised)?;
                groups.retain(|group| group.pods.iter().all(|each| each.object.namespace == pod.object.namespace));
                victims.extend(self.fewest(groups, *over)?);
            }
            // Units on their way back were all counted as room, even those that it cannot use.
            let domain = self.units.get(&(ask.pool_name.as_str(), ask.pool?.usage.domain(node))).into_iter().flatten();
            take.room -= domain
                .filter(|unit| {
                    ask.selection.is_none()
                        && !ask.could_use(node, &unit.hold.device)
                        && unit.pods.iter().all(|pod| self.is_gone(pod))
                })
                .map(|unit| unit.hold.units())
                .sum::<i64>();
            if take.is_short() {
                let (already, groups) = self.groups(ask, node, pod, &victims, promised)?;
                victims.extend(self.fewest(groups, take.new - take.room - already)?);
                shortages.push((ask, take.new - take.room));
            }
        }
        if shortages.len() > 1 && over_limit.iter().all(|over| *over == 0) && victims.len() <= MAX_RECONSIDERED {
            // A victim for a later ask can make one for an earlier ask needless.
            victims.sort_by_key(|victim| victim.priority);
            for at in (0..victims.len()).rev() {
                let spared = victims.remove(at);
                let is_met = |(ask, missing): &(&Ask, i64)| {
                    self.groups(ask, node, pod, &victims, promised).is_some_and(|(freed, _)| freed >= *missing)
                };
                if !shortages.iter().all(is_met) {
                    victims.insert(at, spared);
                }
            }
        }
        Some(victims)
    }

    /// The units that the victims so far free for this ask, and the groups that could free more.
    fn groups(
        &self,
        ask: &Ask,
        node: &str,
        pod: &Asker,
        victims: &[&Asker],
        promised: ToOthers,
    ) -> Option<(i64, Vec<Group<'a>>)> {
        let pool = ask.pool?;
        let domain = pool.usage.domain(node);
        let avoid = ask.avoided(node);
        // Freeing a removed unit makes room in the count, but some offered unit must be there to take.
        let is_usable = |number: &u32| {
            !avoid.contains(number)
                && pool.usage.inventory.device(domain, *number).is_some_and(|device| ask.selects(node, &device))
        };
        let offered = pool.usage.untaken(domain).filter(is_usable).take(ask.count as usize).count();
        let useful = |hold: &HoldSpec| {
            if pool.usage.offers(hold) {
                ask.could_use(node, &hold.device)
            } else {
                pool.has_tokens() || offered >= ask.count as usize
            }
        };
        // Nobody goes because outside use rose, nor because a victim's seat lingers or was taken at a desk.
        let is_spent = pool.spec.outside.is_some() && self.hints.has_evicted.contains(&pod.object.uid);
        let is_overdrawn = pool.usage.ceiling.is_some_and(|ceiling| ceiling.now < pool.usage.used);
        let held_by =
            |namespace: &str| pool.usage.used_by(namespace) + promised.for_namespace(&ask.pool_name, namespace);
        // It takes back only what keeps it within its guarantee, and leaves others theirs. So none takes back in turn.
        let own = &pod.object.namespace;
        let takes_back = pool.spec.is_fair() && held_by(own) + i64::from(ask.together) <= pool.spec.guarantee_of(own);
        let evictable = |holder: &&Asker| {
            pool.spec.preemption == Preemption::LowerPriority
                && !is_overdrawn
                && (!is_spent || self.hints.chosen.contains(&holder.object.uid))
                && (holder.priority < pod.priority || (holder.priority == pod.priority && takes_back))
                && !self.hints.protected.contains(&holder.object.uid)
        };
        let (mut already, victims) = (0, victims.iter().map(|victim| &victim.object.uid).collect::<HashSet<_>>());
        let mut groups: BTreeMap<Vec<&Name>, Group> = BTreeMap::new();
        let units = self.units.get(&(ask.pool_name.as_str(), domain)).into_iter().flatten();
        for unit in units.filter(|unit| useful(unit.hold) && !unit.pods.iter().all(|pod| self.is_gone(pod))) {
            let stays = |pod: &&Asker| !self.is_gone(pod) && !victims.contains(&pod.object.uid);
            let pods: Vec<&Asker> = unit.pods.iter().copied().filter(stays).collect();
            if pods.is_empty() {
                already += unit.hold.units();
            } else if pods.iter().all(evictable) {
                groups
                    .entry(pods.iter().map(|pod| &pod.object.uid).collect())
                    .or_insert(Group { pods, units: 0, share_used: ShareUsed::LEAST })
                    .units += unit.hold.units();
            }
        }
        let mut groups = Vec::from_iter(groups.into_values());
        if pool.spec.is_fair() {
            groups.sort_by_cached_key(|group| {
                (self.newly_chosen(&group.pods) > 0, group.priority(), Reverse(group.youngest()))
            });
            let mut left: HashMap<&Name, i64> = HashMap::default();
            groups.retain_mut(|group| {
                let namespace = &group.pods[0].object.namespace;
                let left = left.entry(namespace).or_insert_with(|| held_by(namespace));
                let may_go =
                    group.priority() < Some(pod.priority) || *left - group.units >= pool.spec.guarantee_of(namespace);
                group.share_used = pool.spec.share_used(namespace, *left);
                *left -= if may_go { group.units } else { 0 };
                may_go
            });
        }
        Some((already, groups))
    }

    /// Reaches no higher in priority than it must. Below that, it takes whoever frees the most
    /// for each pod evicted, and of equals the least important, the furthest above its share, and the youngest.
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

        let (mut taken, mut freed, mut sorts) = (Vec::new(), 0, 0);
        let largest = groups.iter().map(|group| group.units).max()?;
        while freed < missing {
            // The order changes only once a group could free more than is still missing.
            if sorts == 0 || (missing - freed < largest && sorts < MAX_SORTS) {
                groups.sort_by_cached_key(|group @ Group { pods, units, share_used }| {
                    let pods_per_unit = ((pods.len() as i128) << 64) / i128::from((missing - freed).min(*units));
                    Reverse((
                        self.newly_chosen(pods) > 0,
                        pods_per_unit,
                        group.priority(),
                        Reverse(*share_used),
                        *units,
                        Reverse(group.youngest()),
                    ))
                });
                sorts += 1;
            }
            let best = groups.pop()?;
            freed += best.units;
            taken.push(best);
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
    fn youngest(&self) -> Option<(jiff::Timestamp, jiff::Timestamp)> {
        self.pods.iter().map(|pod| pod.rank().age_order()).max()
    }

    fn priority(&self) -> Option<i32> {
        self.pods.iter().map(|pod| pod.priority).max()
    }
}
