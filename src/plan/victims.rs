//! Which holders may be evicted for a request, and which of those would free enough at the least cost.
//!
//! A request evicts holders of lower priority, but takes no other team below its guarantee. If it keeps one of its own
//! teams within its guarantee, it also evicts from outside that team, wherever each level is above its own guarantee: loans
//! too, and whatever their priority.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Request;
use super::assess::Need;
use super::holders::{Evictable, Reclaimable};
use super::pass::Pass;
use super::schedule::Account;
use super::timeline::end_of;
use crate::Name;
use crate::api::meta::ObjectRef;
use crate::api::team;
use crate::facts::asker::Asker;
use crate::facts::pool::PoolEntry;
use crate::facts::time_limits::later;
use crate::hash::{HashMap, HashSet};

/// These bound the work for an ask of tokens, which can have thousands of victims.
const MOST_SORTS: usize = 64;
const MOST_RECONSIDERED: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub enum Victim {
    Pod(ObjectRef),
    /// An Immediate Claim. It is recalled: it expires after a minute's warning.
    Loan(ObjectRef),
}

/// Holders, by UID, of which the caller knows more than the facts do.
#[derive(Default)]
pub struct VictimHints {
    /// A disruption budget forbids their eviction.
    pub protected: HashSet<Name>,
    /// They were chosen last time and may already have been evicted.
    pub chosen: HashSet<Name>,
    /// Preemptors that have had their victims, while they wait.
    pub has_evicted: HashSet<Name>,
    /// They have found no node. If there are any, only they may go, and for anyone.
    pub without_nodes: HashSet<Name>,
    /// Nobody will be evicted, so Berth's own view of the nodes will do where the scheduler's is not known.
    pub dry_run: bool,
}

/// Holders that go together, and the useful units that they free.
struct Group<'h, 'a> {
    holders: Vec<&'h Evictable<'a>>,
    units: i64,
    excess: Excess,
}

/// Of two groups that are alike in all else, the one with the greater goes.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Excess {
    /// A guarantee comes back from within a Team that has had its own, and from outside one that has not.
    kinship: i64,
    /// What each of their teams holds for its weight, once its likelier victims have gone. It begins with the highest
    /// that is not the request's too.
    shares: Vec<i128>,
}

/// A request in search of victims.
pub(super) struct Contender<'p, 'a> {
    pass: &'p Pass<'a>,
    hints: &'p VictimHints,
    request: &'p Request,
}

impl Victim {
    pub fn object(&self) -> &ObjectRef {
        let (Self::Pod(object) | Self::Loan(object)) = self;
        object
    }
}

impl<'p, 'a> Contender<'p, 'a> {
    pub fn new(pass: &'p Pass<'a>, hints: &'p VictimHints, request: &'p Request) -> Self {
        Self { pass, hints, request }
    }

    /// Those who may be on their way out cost least, then the least important, then the fewest.
    pub fn cost(&self, victims: &[Evictable]) -> (bool, Option<i32>, usize, i64) {
        let priorities = || victims.iter().map(Evictable::priority);
        (self.any_new(victims.iter()), priorities().max(), victims.len(), priorities().map(i64::from).sum())
    }

    fn any_new<'h>(&self, mut holders: impl Iterator<Item = &'h Evictable<'h>>) -> bool {
        holders.any(|holder| !self.hints.chosen.contains(&holder.object.uid))
    }

    /// Who must go for every need to be met. `None` if no such holders exist.
    pub fn victims(&self, needs: &[Need<'a>]) -> Option<Vec<Evictable<'a>>> {
        let (mut groups, mut shortages) = (Vec::<Vec<&Evictable>>::new(), Vec::new());
        // It starts only once they have gone, and must still end before a booking.
        let wait = |need: &Need| {
            let notice = self.pass.evictions.holders.longest_notice(need.pool_name());
            notice.saturating_add(need.pool.entry.spec.turnaround())
        };
        let wait = needs.iter().map(wait).max().unwrap_or(0);
        let needs = Vec::from_iter(needs.iter().map(|need| need.clone().longer_by(wait)));
        for (at, need) in needs.iter().enumerate() {
            let earlier = needs[..at].iter().filter(|other| need.covers(other)).map(|other| other.count).sum::<i64>();
            let missing = (need.count + earlier).saturating_sub(self.pass.outlook.room_for(need));
            if missing > 0 {
                let (already, candidates) = self.groups(need, groups.iter().flatten().copied());
                groups.extend(self.fewest(candidates, missing - already)?);
                shortages.push((need, missing));
            }
        }
        if shortages.len() > 1 && groups.len() * shortages.len() <= MOST_RECONSIDERED {
            // A victim for a later need can make one for an earlier need needless.
            groups.sort_by_key(|group| group.iter().map(|holder| holder.priority()).max());
            for at in (0..groups.len()).rev() {
                let spared = groups.remove(at);
                if shortages
                    .iter()
                    .any(|(need, missing)| self.groups(need, groups.iter().flatten().copied()).0 < *missing)
                {
                    groups.insert(at, spared);
                }
            }
        }
        let victims = groups.into_iter().flatten().map(|holder| (&holder.object, holder));
        Some(BTreeMap::from_iter(victims).into_values().cloned().collect())
    }

    /// What the team holds, less what is on its way back.
    fn held_by(&self, pool: &PoolEntry, team: &Name) -> i64 {
        let spans = self.pass.outlook.schedule.spans(&pool.meta.name, &Account::Team(team.clone()));
        pool.usage.used_by(team) + spans.iter().map(|span| span.count.min(0)).sum::<i64>()
    }

    /// The units that the victims so far free for this need, and the groups that could free more.
    fn groups(&self, need: &Need<'a>, victims: impl Iterator<Item = &'p Evictable<'a>>) -> (i64, Vec<Group<'p, 'a>>) {
        let (Pass { outlook, evictions, reservations, .. }, pool) = (self.pass, need.pool.entry);
        let (namespace, victims) = (self.request.namespace(), Vec::from_iter(victims));
        let wants = self.request.wants(outlook.facts, &pool.meta.name);
        let is_owed = |team: &&Name| outlook.used_by(pool, team) + wants <= pool.spec.guarantee_of(team);
        let owed = Vec::from_iter(pool.spec.lineage(namespace).filter(is_owed));
        let is_for_a_teams_limit = matches!(&need.account, Account::Team(key) if team::name_in(key).is_some());
        let timeline = outlook.timeline_of(need);
        let spoken_for = timeline.spoken_for(end_of(outlook.now, need.length));
        // Freeing a removed unit makes room in the count, but some offered unit must be there to take.
        let has_units = timeline.open(end_of(outlook.now, need.length)).is_none_or(|open| {
            open.filter(|unit| need.can_use(*unit)).take(need.count as usize).count() as i64 == need.count
        });
        let is_useful = |Reclaimable { held, spec, .. }: &Reclaimable| match held.unit {
            _ if !need.is_for_units() => {
                pool.spec.is_fair() || is_for_a_teams_limit || !self.hints.without_nodes.is_empty()
            }
            _ if owed.is_empty() && reservations.is_awaited(need, held.unit) => false,
            Some(unit) => need.can_use(unit) && !spoken_for.contains(unit as usize),
            None => has_units || pool.usage.offers(spec),
        };
        let gone: HashSet<&Name> = victims.iter().map(|victim| &victim.object.uid).collect();
        let (mut already, mut groups) = (0, BTreeMap::<(&Name, usize), Group>::new());
        for taken in evictions.holders.on(need).filter(|taken| is_useful(taken)) {
            let mut staying =
                taken.holders.iter().filter(|holder| !evictions.holders.doomed.contains(&holder.object.uid)).peekable();
            if staying.peek().is_none() {
                continue;
            }
            let holders = Vec::from_iter(staying.filter(|holder| !gone.contains(&holder.object.uid)));
            match holders.first() {
                None => already += taken.held.count,
                Some(first) => {
                    let key = (&first.object.uid, holders.len());
                    groups.entry(key).or_insert(Group { holders, units: 0, excess: Excess::default() }).units +=
                        taken.held.count;
                }
            }
        }
        let idle = &self.hints.without_nodes;
        if !idle.is_empty() {
            let is_idle = |holder: &&Evictable| idle.contains(&holder.object.uid);
            // The rest of a gang goes with it, but not those who merely share its Claim.
            let follows =
                |holder: &&Evictable| is_idle(holder) || holder.pod.is_some_and(|pod| pod.shape.gang.is_some());
            let may_go = |group: &Group| group.holders.iter().any(is_idle) && group.holders.iter().all(follows);
            return (already, groups.into_values().filter(may_go).collect());
        }
        let mut groups = Vec::from_iter(
            groups.into_values().filter(|group| group.holders.iter().all(|holder| self.may_go(pool, holder))),
        );
        groups.sort_by_cached_key(|group| {
            (self.any_new(group.holders.iter().copied()), group.priority(), Reverse(group.youngest()))
        });
        // By pool and team: what is left to it once its likelier victims have gone.
        let mut left: HashMap<(&Name, &Name), i64> = HashMap::default();
        let losses = |holders: &[&'p Evictable<'a>]| self.losses(holders, pool);
        for (key, units) in losses(&victims) {
            left.insert(key, self.held_by(&outlook.facts.pools[key.0], key.1) - units);
        }
        groups.retain_mut(|group| {
            let is_outranked = group
                .holders
                .iter()
                .all(|holder| holder.pod.is_some() && holder.priority() < self.request.rank.priority());
            let (mut spares_guarantees, mut is_above) = (true, true);
            let (losses, own_pool) = (losses(&group.holders), &pool.meta.name);
            let is_own = |of: &PoolEntry, team: &Name| of.spec.lineage(namespace).any(|own| own == team);
            for (key @ (name, loser), units) in &losses {
                let of = &outlook.facts.pools[*name];
                let (held, guaranteed) =
                    (*left.entry(*key).or_insert_with(|| self.held_by(of, loser)), of.spec.guarantee_of(loser));
                spares_guarantees &= is_own(of, loser) || guaranteed == 0 || held - units >= guaranteed;
                is_above &= *name != own_pool || is_own(of, loser) || held > guaranteed;
            }
            let takes_back = is_above && owed.iter().any(|team| !losses.contains_key(&(own_pool, *team)));
            for (level, team) in pool.spec.lineage(&group.holders[0].object.namespace).enumerate() {
                if level > 0 && is_own(pool, team) {
                    group.excess.kinship += i64::from(takes_back) * if owed.contains(&team) { -1 } else { 1 };
                } else if pool.spec.is_fair() {
                    let held = left.get(&(own_pool, team)).copied().unwrap_or(0);
                    group
                        .excess
                        .shares
                        .insert(0, (i128::from(held) << 32) / i128::from(pool.spec.terms_of(team).weight));
                }
            }
            let may_go = (is_outranked && spares_guarantees) || takes_back;
            losses.into_iter().filter(|_| may_go).for_each(|(key, units)| *left.entry(key).or_default() -= units);
            may_go
        });
        (already, groups)
    }

    /// By pool and team: the units that go with these holders, in this pool and any that has shares.
    fn losses(&self, holders: &[&'p Evictable<'a>], own: &PoolEntry) -> HashMap<(&'p Name, &'p Name), i64> {
        let (facts, mut seen, mut losses) = (self.pass.outlook.facts, HashSet::default(), HashMap::default());
        for Evictable { object, .. } in holders {
            let owners =
                facts.claims.of_pod(&object.uid).filter(|claim| !claim.is_immediate()).map(|claim| &claim.metadata.uid);
            for (name, hold) in owners.chain([&object.uid]).flat_map(|uid| facts.holds.of_user(uid)) {
                let matters = |pool: &&PoolEntry| pool.meta.name == own.meta.name || !pool.spec.shares.is_empty();
                let Some(pool) = facts.pools.get(&hold.spec.pool).filter(matters) else { continue };
                for team in pool.spec.lineage(&object.namespace).filter(|team| seen.insert((name, *team))) {
                    *losses.entry((&hold.spec.pool, team)).or_default() += hold.spec.units();
                }
            }
        }
        losses
    }

    fn may_go(&self, pool: &PoolEntry, holder: &Evictable) -> bool {
        let (uid, now, next_ripe) = (&holder.object.uid, self.pass.outlook.now, &self.pass.evictions.holders.next_ripe);
        let facts = self.pass.outlook.facts;
        // Nobody goes because outside use rose, nor because a victim's seat lingers or was taken at a desk.
        let is_spent = pool.spec.outside.is_some()
            && (self.hints.has_evicted.contains(self.request.id()) || self.request.has_evicted(facts));
        let is_overdrawn = pool.usage.ceiling.is_some_and(|ceiling| ceiling.now < pool.usage.used);
        let others =
            holder.pod.into_iter().flat_map(|pod| &pod.shape.units).filter_map(|(name, _)| facts.pools.get(name));
        // Its start is known to the second, rounded down.
        let ripe =
            others.chain([pool]).filter_map(|pool| pool.spec.min_run_seconds.filter(|seconds| *seconds > 0)).max();
        let ripe = ripe.map(|seconds| later(holder.since, seconds.saturating_add(1))).filter(|ripe| *ripe > now);
        next_ripe.set(next_ripe.get().into_iter().chain(ripe).min());
        pool.spec.preempts()
            && ripe.is_none()
            && !is_overdrawn
            && (!is_spent || self.hints.chosen.contains(uid))
            && !self.hints.protected.contains(uid)
    }

    /// Reaches no higher in priority than it must. Below that, it takes whoever frees the most
    /// for each pod evicted, and of equals the least important, the furthest above its share, and the youngest.
    fn fewest(&self, mut groups: Vec<Group<'p, 'a>>, missing: i64) -> Option<Vec<Vec<&'p Evictable<'a>>>> {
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
            if sorts == 0 || (missing - freed < largest && sorts < MOST_SORTS) {
                groups.sort_by_cached_key(|group @ Group { holders, units, excess }| {
                    let holders_per_unit = ((holders.len() as i128) << 64) / i128::from((missing - freed).min(*units));
                    let is_new = self.any_new(holders.iter().copied());
                    Reverse((
                        is_new,
                        holders_per_unit,
                        group.priority(),
                        Reverse(excess.clone()),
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
        Some(taken.into_iter().map(|group| group.holders).collect())
    }
}

impl Group<'_, '_> {
    fn youngest(&self) -> Option<(Timestamp, Timestamp)> {
        self.holders.iter().map(|holder| holder.pod.map_or((holder.since, holder.since), Asker::age_order)).max()
    }

    fn priority(&self) -> Option<i32> {
        self.holders.iter().map(|holder| holder.priority()).max()
    }
}
