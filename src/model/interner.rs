//! One copy of equal values.

use std::hash::Hash;
use std::sync::Arc;

use crate::hash::HashSet;

/// Keeps one copy of equal values, for as long as they are in use.
#[derive(Default)]
pub struct Interner<T> {
    known: HashSet<Arc<T>>,
    sweep_at: usize,
}

impl<T: Eq + Hash> Interner<T> {
    pub fn intern(&mut self, value: T) -> Arc<T> {
        if let Some(known) = self.known.get(&value) {
            return known.clone();
        }
        if self.known.len() >= self.sweep_at {
            self.known.retain(|value| Arc::strong_count(value) > 1);
            self.sweep_at = self.known.len() * 2 + 64;
        }
        let value = Arc::new(value);
        self.known.insert(value.clone());
        value
    }
}
