//! Berth's own objects whose latest version does not decode. Nothing is handed out by them meanwhile.

use std::collections::BTreeMap;

use super::{Change, Facts};
use crate::Name;
use crate::api::meta::Meta;
use crate::api::undecodable::Undecodable;
use crate::api::{CLAIMS, HOLDS, POOLS};

/// By kind, namespace and name.
#[derive(Default)]
pub struct Undecodables(BTreeMap<(Name, Name, Name), Undecodable>);

impl Undecodables {
    pub fn all(&self) -> impl Iterator<Item = &Undecodable> {
        self.0.values()
    }

    pub fn pool(&self, name: &Name) -> Option<&Undecodable> {
        self.0.get(&(POOLS.kind.into(), Name::default(), name.clone()))
    }

    pub fn claim(&self, namespace: &Name, name: &Name) -> Option<&Undecodable> {
        self.0.get(&(CLAIMS.kind.into(), namespace.clone(), name.clone()))
    }

    /// The Pool itself, or one of its Holds, without which its count is unknown.
    pub fn blocking(&self, pool: &Name) -> Option<&Undecodable> {
        self.pool(pool).or_else(|| self.of_kind(HOLDS.kind).find(|hold| hold.pool == *pool))
    }

    fn of_kind(&self, kind: &'static str) -> impl Iterator<Item = &Undecodable> {
        let from = (kind.into(), Name::default(), Name::default());
        self.0.range(from..).map(|(_, object)| object).take_while(move |object| object.kind == kind)
    }
}

impl Facts {
    pub fn apply_undecodable(&mut self, object: Undecodable) {
        self.note(Change::Pool(object.pool.clone()));
        self.note_room(&object.pool, true);
        self.undecodable.0.insert((object.kind.clone(), object.namespace.clone(), object.name.clone()), object);
    }

    /// The object decodes again, or is gone.
    pub fn remove_undecodable(&mut self, kind: &str, Meta { namespace, name, .. }: &Meta) {
        if let Some(object) = self.undecodable.0.remove(&(kind.into(), namespace.clone(), name.clone())) {
            self.note_room(&object.pool, true);
            self.note(Change::Pool(object.pool));
        }
    }

    pub fn retain_undecodable(&mut self, kind: &'static str, listed: impl Fn(&str) -> bool) {
        let gone = self.undecodable.of_kind(kind).filter(|object| !listed(&object.uid));
        let gone = gone.map(|old| Meta { namespace: old.namespace.clone(), name: old.name.clone(), ..Meta::default() });
        gone.collect::<Vec<_>>().iter().for_each(|meta| self.remove_undecodable(kind, meta));
    }
}
