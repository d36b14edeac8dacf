//! What is set aside, and so not on offer to anyone else.

use std::sync::Arc;

use jiff::Timestamp;

use super::assess::Wanted;
use super::timeline::Span;
use crate::Name;
use crate::hash::HashMap;

/// One of a pool's timelines.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Account {
    /// The units of a node, or with `""` of the whole pool.
    Domain(Name),
    /// What counts towards a team's limit, share and guarantee.
    Team(Name),
    /// The pods that the Claim with this UID may have.
    Claim(Name),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allotment {
    pub pool: Name,
    pub account: Account,
    pub span: Span,
}

#[derive(Clone, Debug, Default)]
pub struct Schedule(HashMap<Name, PoolSchedule>);

#[derive(Clone, Debug, Default)]
pub struct PoolSchedule {
    spans: HashMap<Account, Vec<Span>>,
    pub wanted: Arc<Wanted>,
    /// The pass ended before all who could start had, so what is left is theirs.
    pub is_closed: bool,
}

impl Allotment {
    /// How many of the pool's units it keeps at that time.
    pub fn units_at(&self, pool: &str, time: Timestamp) -> i64 {
        let applies = self.pool == pool && matches!(self.account, Account::Domain(_)) && self.span.from <= time;
        if applies { self.span.count } else { 0 }
    }
}

impl<'a> FromIterator<&'a Allotment> for Schedule {
    fn from_iter<I: IntoIterator<Item = &'a Allotment>>(allotments: I) -> Self {
        let mut schedule = Self::default();
        allotments.into_iter().for_each(|allotment| schedule.add(allotment));
        schedule
    }
}

impl Schedule {
    pub fn of(&self, pool: &str) -> Option<&PoolSchedule> {
        self.0.get(pool)
    }

    pub fn of_mut(&mut self, pool: &Name) -> &mut PoolSchedule {
        self.0.entry(pool.clone()).or_default()
    }

    pub fn spans(&self, pool: &str, account: &Account) -> &[Span] {
        self.of(pool).and_then(|pool| pool.spans.get(account)).map_or(&[], Vec::as_slice)
    }

    /// Those of all the pool's domains.
    pub fn on_units(&self, pool: &str) -> impl Iterator<Item = &Span> {
        let all = self.of(pool).into_iter().flat_map(|pool| &pool.spans);
        all.filter(|(account, _)| matches!(account, Account::Domain(_))).flat_map(|(_, spans)| spans)
    }

    /// The domain in which units are set aside for this owner.
    pub fn domain_of(&self, pool: &str, owner: &str) -> Option<Name> {
        self.of(pool)?.spans.iter().find_map(|(account, spans)| match account {
            Account::Domain(domain) if spans.iter().any(|span| span.owner == owner) => Some(domain.clone()),
            _ => None,
        })
    }

    /// The units that are kept at that time, less those that are given back.
    pub fn kept(&self, pool: &str, time: Timestamp) -> i64 {
        self.on_units(pool).filter(|span| span.from <= time).map(|span| span.count).sum()
    }

    pub fn add(&mut self, Allotment { pool, account, span }: &Allotment) {
        self.of_mut(pool).spans.entry(account.clone()).or_default().push(span.clone());
    }

    pub fn withdraw(&mut self, Allotment { pool, account, span }: &Allotment) {
        let Some(spans) = self.0.get_mut(pool).map(|pool| &mut pool.spans) else { return };
        let Some(on_account) = spans.get_mut(account) else { return };
        if let Some(at) = on_account.iter().rposition(|each| each == span) {
            on_account.remove(at);
        }
        if on_account.is_empty() {
            spans.remove(account);
        }
    }

    /// Takes over what `newer` has for these pools.
    pub fn replace<'p>(&mut self, pools: impl IntoIterator<Item = &'p Name>, mut newer: Self) {
        for pool in pools {
            self.0.remove(pool);
            self.0.extend(newer.0.remove_entry(pool));
        }
    }
}
