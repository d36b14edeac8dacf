//! Lines up this replica's own writes to one object, which would otherwise keep failing each
//! other's version checks. The count does not depend on it.

use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::Name;
use crate::pools::state::claims::ClaimKey;

/// Gates are always entered in this order, so no two tasks can wait for each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Gate {
    Pod { uid: Name },
    Claim(ClaimKey),
    Host { pool: Name, node: Name },
    PoolRead(Name),
}

#[derive(Default)]
pub struct Gates(DashMap<Gate, Arc<Mutex<()>>>);

pub struct Entered<'a> {
    gates: &'a Gates,
    guards: Vec<(Gate, OwnedMutexGuard<()>)>,
}

impl Gates {
    pub async fn enter(&self, mut wanted: Vec<Gate>) -> Entered<'_> {
        wanted.sort();
        wanted.dedup();
        let mut entered = Entered { gates: self, guards: Vec::new() };
        for gate in wanted {
            let lock = self.0.entry(gate.clone()).or_default().clone();
            entered.guards.push((gate, lock.lock_owned().await));
        }
        entered
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        for (gate, guard) in self.guards.drain(..) {
            drop(guard);
            self.gates.0.remove_if(&gate, |_, lock| Arc::strong_count(lock) == 1);
        }
    }
}
