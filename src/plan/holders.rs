//! For each Hold in a pass's pools: who would have to go for its units to come back.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use jiff::Timestamp;

use super::assess::Need;
use super::schedule::Account;
use super::timeline::{Held, NEVER};
use super::{Outlook, Victim};
use crate::Name;
use crate::api::Claim;
use crate::api::hold::HoldSpec;
use crate::api::loan::RECALL_NOTICE;
use crate::api::meta::ObjectRef;
use crate::facts::Facts;
use crate::facts::asker::Asker;
use crate::facts::holds::HoldEntry;
use crate::hash::{HashMap, HashSet};

#[derive(Clone)]
pub(super) struct Evictable<'a> {
    pub object: ObjectRef,
    /// `None` for a loan.
    pub pod: Option<&'a Asker>,
    pub since: Timestamp,
}

/// A Hold that is coming back, or could be made to.
pub(super) struct Reclaimable<'a> {
    pub spec: &'a HoldSpec,
    pub held: Held,
    pub accounts: Vec<Account>,
    /// Those who must go first.
    pub holders: Rc<[Evictable<'a>]>,
}

#[derive(Default)]
pub(super) struct Holders<'a> {
    pools: HashMap<Name, PoolHolders<'a>>,
    /// The UIDs of those that count as gone.
    pub doomed: HashSet<Name>,
    pub next_ripe: Cell<Option<Timestamp>>,
}

#[derive(Default)]
struct PoolHolders<'a> {
    taken: Vec<Reclaimable<'a>>,
    positions: HashMap<Account, Vec<usize>>,
    lowest_priority: Option<i32>,
    longest_notice: u32,
}

impl<'a> Evictable<'a> {
    fn of_pod(pod: &'a Asker) -> Self {
        Self {
            object: pod.object.clone(),
            pod: Some(pod),
            since: pod.served_at().map_or(pod.created, |since| since.time()),
        }
    }

    fn of_loan(claim: &Claim) -> Self {
        Self {
            object: claim.metadata.to_ref(),
            pod: None,
            since: claim.allocated_at().map(|since| since.time()).unwrap_or_default(),
        }
    }

    pub fn to_victim(&self) -> Victim {
        if self.pod.is_some() { Victim::Pod(self.object.clone()) } else { Victim::Loan(self.object.clone()) }
    }

    /// In seconds, from its eviction until it is gone.
    fn notice(&self) -> u32 {
        self.pod.map_or(RECALL_NOTICE, |pod| pod.shape.grace_seconds)
    }

    pub fn priority(&self) -> i32 {
        self.pod.map_or(0, |pod| pod.priority)
    }
}

impl<'a> Holders<'a> {
    pub fn new(outlook: &Outlook<'a>, pools: &BTreeSet<Name>) -> Self {
        let (facts, mut all, mut runs) = (outlook.facts, Self::default(), HashMap::default());
        for (name, entry) in pools.iter().filter_map(|name| facts.pools.get_key_value(name)) {
            let (pool, holders) = (outlook.pool(entry), all.pools.entry(name.clone()).or_default());
            let mut add = |hold: &HoldEntry, spec, held, must_go: Rc<[Evictable<'a>]>| {
                let accounts = pool.accounts_of(hold);
                accounts.iter().for_each(|account| {
                    holders.positions.entry(account.clone()).or_default().push(holders.taken.len())
                });
                holders.lowest_priority =
                    must_go.iter().map(Evictable::priority).take(1).chain(holders.lowest_priority).min();
                holders.longest_notice =
                    must_go.iter().take(1).map(Evictable::notice).fold(holders.longest_notice, u32::max);
                holders.taken.push(Reclaimable { spec, held, accounts, holders: must_go });
            };
            for (_, hold) in facts.holds.of_pool(name) {
                must_go(facts, &hold.spec, &mut runs)
                    .into_iter()
                    .for_each(|all| add(hold, &hold.spec, pool.held(hold), all));
            }
            for spec in facts.fleeting_charges(name) {
                let charge = HoldEntry::unwritten(spec);
                add(&charge, spec, Held { until: NEVER, ..pool.held(&charge) }, Rc::default());
            }
        }
        all
    }

    pub fn all(&self) -> impl Iterator<Item = (&Name, &Reclaimable<'a>)> {
        self.pools.iter().flat_map(|(name, pool)| pool.taken.iter().map(move |taken| (name, taken)))
    }

    pub fn lowest_priority(&self, pool: &Name) -> Option<i32> {
        self.pools.get(pool)?.lowest_priority
    }

    /// The most seconds that any holder in the pool has to go.
    pub fn longest_notice(&self, pool: &Name) -> u32 {
        self.pools.get(pool).map_or(0, |pool| pool.longest_notice)
    }

    pub fn on(&self, need: &Need) -> impl Iterator<Item = &Reclaimable<'a>> {
        let pool = self.pools.get(need.pool_name());
        let positions = pool.and_then(|pool| Some((pool, pool.positions.get(&need.account)?)));
        positions.into_iter().flat_map(|(pool, positions)| positions.iter().map(|at| &pool.taken[*at]))
    }
}

/// `None` if no eviction can be counted on to free the unit. A gang goes whole, so `runs` keeps each one's list.
fn must_go<'a>(
    facts: &'a Facts,
    hold: &'a HoldSpec,
    runs: &mut HashMap<&'a Name, Rc<[Evictable<'a>]>>,
) -> Option<Rc<[Evictable<'a>]>> {
    let users = facts.users_of(hold).iter().filter_map(|user| facts.pods.get(&user.uid));
    let pods = Vec::from_iter(users.filter(|pod| !pod.has_given_back(hold)));
    // A pod on a dead node cannot be seen to end.
    if hold.due_reset().is_some_and(|reset| reset.failed)
        || pods.iter().any(|pod| !pod.is_served() || facts.is_lost(&pod.node))
    {
        return None;
    }
    match hold.claim().and_then(|claim| facts.claims.find(claim)) {
        Some(claim) if claim.is_expired() || claim.status.recalled_at.is_some() => return Some(Rc::default()),
        // A certain booking is kept, and was never at the cost of a guarantee.
        Some(claim) if facts.outlives_its_pods(hold) => {
            return (claim.is_allocated() && claim.status.booked_devices.is_empty())
                .then(|| Rc::from([Evictable::of_loan(claim)]));
        }
        _ => {}
    }
    let with_fellows = pods.into_iter().filter(|pod| !pod.terminating).map(|pod| match facts.run_of(pod) {
        Some(run) if run.is_broken() => Rc::default(),
        Some(run) => {
            runs.entry(run.id()).or_insert_with(|| facts.pods_of_run(run).map(Evictable::of_pod).collect()).clone()
        }
        None => Rc::from([Evictable::of_pod(pod)]),
    });
    match &Vec::from_iter(with_fellows)[..] {
        [only] => Some(only.clone()),
        several => {
            let all = several.iter().flat_map(|each| each.iter()).map(|holder| (&holder.object.uid, holder));
            Some(BTreeMap::from_iter(all).into_values().cloned().collect())
        }
    }
}
