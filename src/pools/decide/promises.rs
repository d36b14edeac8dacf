//! What is set aside for waiters, and so not on offer to anyone else.

use crate::Name;
use crate::hash::{HashMap, HashSet};
use crate::pools::state::claims::ClaimKey;

#[derive(Clone, Debug, PartialEq)]
pub enum Promise {
    /// Negative counts stand for units that are expected to come back.
    Units { pool: Name, shelf: Name, count: i64 },
    /// Part of a namespace's `maxPerNamespace`.
    Quota { pool: Name, namespace: Name, count: i64 },
    /// The right to allocate a Claim, or to be its only pod.
    Claim(ClaimKey),
}

#[derive(Clone, Debug, Default)]
pub struct Promises {
    pools: HashMap<Name, PoolPromises>,
    claims: HashSet<ClaimKey>,
}

#[derive(Clone, Debug, Default)]
pub struct PoolPromises {
    shelves: HashMap<Name, i64>,
    namespaces: HashMap<Name, i64>,
}

impl Promises {
    pub fn make(&mut self, promise: &Promise) {
        self.shift(promise, 1);
    }

    pub fn withdraw(&mut self, promise: &Promise) {
        self.shift(promise, -1);
    }

    fn shift(&mut self, promise: &Promise, sign: i64) {
        match promise {
            Promise::Units { pool, shelf, count } => {
                *self.pools.entry(pool.clone()).or_default().shelves.entry(shelf.clone()).or_default() += sign * count;
            }
            Promise::Quota { pool, namespace, count } => {
                *self.pools.entry(pool.clone()).or_default().namespaces.entry(namespace.clone()).or_default() +=
                    sign * count;
            }
            Promise::Claim(key) if sign > 0 => drop(self.claims.insert(key.clone())),
            Promise::Claim(key) => drop(self.claims.remove(key)),
        }
    }

    /// The promises as one waiter sees them: without those made to itself.
    pub fn seen_by<'a>(&'a self, own: &'a [Promise]) -> ToOthers<'a> {
        ToOthers { all: self, own }
    }
}

#[derive(Clone, Copy)]
pub struct ToOthers<'a> {
    all: &'a Promises,
    own: &'a [Promise],
}

impl ToOthers<'_> {
    pub fn units(&self, pool: &str, shelf: &str) -> i64 {
        let Some(all) = self.all.pools.get(pool).and_then(|pool| pool.shelves.get(shelf)) else { return 0 };
        all - self.own_units(pool, shelf)
    }

    pub fn own_units(&self, pool: &str, shelf: &str) -> i64 {
        let own = self.own.iter().map(|promise| match promise {
            Promise::Units { pool: p, shelf: s, count } if p == pool && s == shelf => *count,
            _ => 0,
        });
        own.sum()
    }

    pub fn quota(&self, pool: &str, namespace: &str) -> i64 {
        let Some(all) = self.all.pools.get(pool).and_then(|pool| pool.namespaces.get(namespace)) else { return 0 };
        let own = self.own.iter().map(|promise| match promise {
            Promise::Quota { pool: p, count, .. } if p == pool => *count,
            _ => 0,
        });
        all - own.sum::<i64>()
    }

    pub fn claim(&self, key: &ClaimKey) -> bool {
        self.all.claims.contains(key)
            && !self.own.iter().any(|promise| matches!(promise, Promise::Claim(own) if own == key))
    }
}
