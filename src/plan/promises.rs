//! What is set aside for waiters, and so not on offer to anyone else.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::choice::Wanted;
use crate::Name;
use crate::facts::claims::ClaimKey;
use crate::hash::HashMap;

#[derive(Clone, Debug, PartialEq)]
pub enum Promise {
    /// Negative counts stand for units that are expected to come back.
    Units { pool: Name, domain: Name, count: i64 },
    /// Which device one of those units is, for a waiter that has a selector. It too may be negative.
    Device { pool: Name, domain: Name, number: u32, count: i64 },
    /// Those of the units and devices that may go meanwhile to a holder who gives them back in time.
    Lendable(Box<Loan>),
    /// What counts towards a namespace's limit or share.
    Quota { pool: Name, namespace: Name, count: i64 },
    /// The right to allocate a Claim, or to be one of the few pods that it may have.
    Claim(ClaimKey),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Loan {
    pub pool: Name,
    pub domain: Name,
    pub count: i64,
    pub devices: Vec<u32>,
    pub needed_at: Timestamp,
}

impl Promise {
    /// A multiple of it, if it is a count in this pool.
    pub fn times(&self, of: &str, factor: i64) -> Option<Self> {
        let mut multiple = self.clone();
        let (Self::Units { pool, count, .. } | Self::Quota { pool, count, .. }) = &mut multiple else { return None };
        *count *= factor;
        (pool == of).then_some(multiple)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Promises {
    pools: HashMap<Name, PoolPromises>,
    claims: HashMap<ClaimKey, i64>,
    /// By pool, if any of its waiters has a selector.
    pub wanted: HashMap<Name, Arc<Wanted>>,
}

#[derive(Clone, Debug, Default)]
pub struct PoolPromises {
    domains: HashMap<Name, i64>,
    devices: HashMap<Name, BTreeMap<u32, i64>>,
    namespaces: HashMap<Name, i64>,
    lendable: Vec<Loan>,
}

impl<'a> FromIterator<&'a Promise> for Promises {
    fn from_iter<I: IntoIterator<Item = &'a Promise>>(promises: I) -> Self {
        let mut sum = Self::default();
        promises.into_iter().for_each(|promise| sum.make(promise));
        sum
    }
}

impl Promises {
    /// The units, over all nodes.
    pub fn total(&self, pool: &str) -> i64 {
        self.pools.get(pool).map_or(0, |pool| pool.domains.values().sum())
    }

    pub fn make(&mut self, promise: &Promise) {
        self.shift(promise, 1);
    }

    pub fn withdraw(&mut self, promise: &Promise) {
        self.shift(promise, -1);
    }

    fn shift(&mut self, promise: &Promise, sign: i64) {
        match promise {
            Promise::Units { pool, domain, count } => {
                *self.pools.entry(pool.clone()).or_default().domains.entry(domain.clone()).or_default() += sign * count;
            }
            Promise::Quota { pool, namespace, count } => {
                *self.pools.entry(pool.clone()).or_default().namespaces.entry(namespace.clone()).or_default() +=
                    sign * count;
            }
            Promise::Device { pool, domain, number, count } => {
                let devices = self.pools.entry(pool.clone()).or_default().devices.entry(domain.clone()).or_default();
                *devices.entry(*number).or_default() += sign * count;
            }
            Promise::Lendable(loan) => {
                let all = &mut self.pools.entry(loan.pool.clone()).or_default().lendable;
                match all.iter().position(|each| each == &**loan) {
                    _ if sign > 0 => all.push((**loan).clone()),
                    Some(at) => drop(all.swap_remove(at)),
                    None => {}
                }
            }
            Promise::Claim(key) => *self.claims.entry(key.clone()).or_default() += sign,
        }
    }

    /// The promises as one waiter sees them: without those made to itself.
    pub fn seen_by<'a>(&'a self, own: &'a [Promise]) -> ToOthers<'a> {
        ToOthers { all: self, own, back_by: None }
    }
}

#[derive(Clone, Copy)]
pub struct ToOthers<'a> {
    all: &'a Promises,
    own: &'a [Promise],
    /// When the asker would give its units back, at the latest.
    back_by: Option<Timestamp>,
}

impl ToOthers<'_> {
    /// Without what may be lent for that long.
    pub fn until(self, back_by: Option<Timestamp>) -> Self {
        Self { back_by, ..self }
    }

    fn loans(&self, pool: &str, domain: &str) -> impl Iterator<Item = &Loan> {
        let all = self.back_by.and_then(|_| self.all.pools.get(pool)).into_iter().flat_map(|pool| &pool.lendable);
        let is_own = |loan: &Loan| self.own.iter().any(|own| matches!(own, Promise::Lendable(own) if **own == *loan));
        all.filter(move |loan| loan.domain == domain && Some(loan.needed_at) >= self.back_by && !is_own(loan))
    }

    /// What the namespace is about to get, less what it is about to give back.
    pub fn for_namespace(&self, pool: &str, namespace: &str) -> i64 {
        self.all.pools.get(pool).and_then(|pool| pool.namespaces.get(namespace)).copied().unwrap_or(0)
    }

    pub fn units(&self, pool: &str, domain: &str) -> i64 {
        let Some(all) = self.all.pools.get(pool).and_then(|pool| pool.domains.get(domain)) else { return 0 };
        all - self.own_units(pool, domain) - self.loans(pool, domain).map(|loan| loan.count).sum::<i64>()
    }

    pub fn own_units(&self, pool: &str, domain: &str) -> i64 {
        let own = self.own.iter().map(|promise| match promise {
            Promise::Units { pool: p, domain: s, count } if p == pool && s == domain => *count,
            _ => 0,
        });
        own.sum()
    }

    /// How much of what is `left` of a namespace's limit it may use.
    pub fn quota_of(&self, left: i64, pool: &str, namespace: &str) -> i64 {
        let Some(all) = self.all.pools.get(pool).and_then(|pool| pool.namespaces.get(namespace)) else { return left };
        let own = self.own.iter().map(|promise| match promise {
            Promise::Quota { pool: p, count, .. } if p == pool => *count,
            _ => 0,
        });
        match own.sum::<i64>() {
            0 => left - all,
            // In a stalled pool, several are promised the same.
            own => (left - all + own).max(own.min(left)),
        }
    }

    /// How many have that Claim's promise.
    pub fn claim(&self, key: &ClaimKey) -> usize {
        let own = self.own.iter().filter(|promise| matches!(promise, Promise::Claim(own) if own == key)).count();
        usize::try_from(self.all.claims.get(key).copied().unwrap_or(0)).unwrap_or(0).saturating_sub(own)
    }

    /// By number: how often each of the domain's devices is promised, less how often it is expected back.
    pub fn devices(&self, pool: &str, domain: &str) -> BTreeMap<u32, i64> {
        let mut all = self.all.pools.get(pool).and_then(|pool| pool.devices.get(domain)).cloned().unwrap_or_default();
        for promise in self.own {
            if let Promise::Device { pool: p, domain: d, number, count } = promise
                && p == pool
                && d == domain
            {
                all.entry(*number).and_modify(|sum| *sum -= count);
            }
        }
        self.loans(pool, domain)
            .flat_map(|loan| &loan.devices)
            .for_each(|number| *all.entry(*number).or_default() -= 1);
        all
    }

    pub fn wanted(&self, pool: &str) -> Option<&Wanted> {
        self.all.wanted.get(pool).map(Arc::as_ref)
    }
}
