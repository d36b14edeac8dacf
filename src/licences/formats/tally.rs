//! Adds up the licences of each feature, and gives their seats to hosts.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Result, bail};

use crate::licences::{Feature, Report, quote};

/// One summary, with its rows.
#[derive(Default)]
pub struct Licence {
    pub issued: u64,
    /// Includes `reserved`.
    pub in_use: u64,
    /// Seats that are kept for someone, and so have no row.
    pub reserved: u64,
    pub checkouts: Vec<Checkout>,
}

pub struct Checkout {
    user: String,
    host: String,
    pub seats: u64,
}

#[derive(Default)]
pub struct Tally {
    /// By feature, then by what tells its licences apart.
    licences: BTreeMap<String, BTreeMap<String, Licence>>,
    /// Rows that do not say which licence they belong to.
    loose: BTreeMap<String, Vec<Checkout>>,
    /// The reason why a feature has no count, unless another licence gives it one.
    excuses: BTreeMap<String, String>,
    /// The reason why a feature has no count, whatever its other licences say.
    faults: BTreeMap<String, String>,
    /// Each process has a row, even where several share a seat.
    pub rows_share_seats: bool,
    /// The source has no rows to give.
    pub totals_only: bool,
    /// Why features may be absent.
    pub gap: Option<String>,
}

impl Checkout {
    pub fn new(user: &str, host: &str, seats: u64) -> Self {
        Self { user: user.into(), host: host.into(), seats }
    }
}

impl Licence {
    pub fn parse(issued: &str, in_use: &str) -> Option<Self> {
        Some(Self { issued: issued.parse().ok()?, in_use: in_use.parse().ok()?, ..Self::default() })
    }

    fn free(&self) -> i128 {
        i128::from(self.issued) - i128::from(self.in_use)
    }
}

impl Tally {
    /// Licences with different keys add up. Those with one key are the same seats, and the fullest account stands.
    pub fn add(&mut self, feature: &str, key: String, licence: Licence) {
        match self.licences.entry(feature.into()).or_default().entry(key) {
            Entry::Vacant(place) => drop(place.insert(licence)),
            Entry::Occupied(mut known) if licence.free() < known.get().free() => drop(known.insert(licence)),
            Entry::Occupied(_) => {}
        }
    }

    pub fn add_checkout(&mut self, feature: &str, checkout: Checkout) {
        self.loose.entry(feature.into()).or_default().push(checkout);
    }

    pub fn uncounted(&mut self, feature: &str) {
        let reason = "is uncounted, so the server sets it no limit; remove `outside` from its Pool";
        self.excuses.insert(feature.into(), reason.into());
    }

    pub fn not_served(&mut self, feature: &str, words: &str) {
        self.excuses.insert(feature.into(), format!("is not served: {}; check its licence", quote(words)));
    }

    pub fn unreadable(&mut self, feature: &str, words: &str) {
        self.fault(feature, format!("has no count that can be read: {}; check it on the server", quote(words)));
    }

    /// `reason` follows the feature's name in a sentence.
    pub fn fault(&mut self, feature: &str, reason: String) {
        self.faults.insert(feature.into(), reason);
    }

    pub fn is_empty(&self) -> bool {
        self.licences.is_empty() && self.excuses.is_empty() && self.faults.is_empty()
    }

    pub fn into_report(mut self) -> Result<Report> {
        let all = || self.licences.values().flat_map(BTreeMap::values);
        let has_rows = !self.loose.is_empty() || all().any(|licence| !licence.checkouts.is_empty());
        let names_hosts = !self.totals_only && (has_rows || all().all(|licence| licence.in_use <= licence.reserved));
        let mut features = BTreeMap::new();
        for (name, licences) in self.licences.into_iter().filter(|(name, _)| !self.faults.contains_key(name)) {
            let issued = sum(licences.values().map(|licence| licence.issued));
            let in_use = sum(licences.values().map(|licence| licence.in_use));
            let reserved = sum(licences.values().map(|licence| licence.reserved));
            let mut rows = self.loose.remove(&name).unwrap_or_default();
            rows.extend(licences.into_values().flat_map(|licence| licence.checkouts));
            let hosts = if self.rows_share_seats {
                shared_seats(&rows, in_use.saturating_sub(reserved))
            } else {
                within(in_use, rows.iter().map(|row| (row.host.as_str(), row.seats)))
            };
            self.excuses.remove(&name);
            features.insert(name, Feature { issued, in_use, hosts: hosts.filter(|_| names_hosts) });
        }
        let mut unreadable = self.excuses;
        unreadable.extend(self.faults);
        if let Some((name, reason)) = unreadable.first_key_value().filter(|_| features.is_empty()) {
            bail!("no feature has a count: {} {reason}", quote(name));
        }
        Ok(Report { features, unreadable, gap: self.gap })
    }
}

pub fn sum(numbers: impl Iterator<Item = u64>) -> u64 {
    numbers.fold(0, u64::saturating_add)
}

/// Rows that claim more seats than are out could pass a desk's seat off as a pod's, so none of them is believed.
fn within<'a>(out: u64, rows: impl Iterator<Item = (&'a str, u64)>) -> Option<BTreeMap<String, u64>> {
    let mut hosts = BTreeMap::<String, u64>::new();
    for (host, seats) in rows.filter(|(host, seats)| !host.is_empty() && *seats > 0) {
        let total = hosts.entry(host.into()).or_default();
        *total = total.saturating_add(seats);
    }
    (sum(hosts.values().copied()) <= out).then_some(hosts)
}

/// Unless the rows add up, takes one user's rows on a host to share their seats, or failing that all of the host's.
fn shared_seats(rows: &[Checkout], out: u64) -> Option<BTreeMap<String, u64>> {
    if sum(rows.iter().map(|row| row.seats)) == out {
        return within(out, rows.iter().map(|row| (row.host.as_str(), row.seats)));
    }
    [true, false].into_iter().find_map(|by_user| {
        let mut largest = BTreeMap::new();
        for row in rows {
            let seats = largest.entry((row.host.as_str(), by_user.then_some(&row.user))).or_insert(0);
            *seats = row.seats.max(*seats);
        }
        within(out, largest.into_iter().map(|((host, _), seats)| (host, seats)))
    })
}

/// Numbers the licences of each feature in one server's list, so that a redundant server's get the same keys.
#[derive(Default)]
pub struct Positions(BTreeMap<String, usize>);

impl Positions {
    pub fn next(&mut self, feature: &str) -> String {
        let seen = self.0.entry(feature.into()).or_default();
        *seen += 1;
        seen.to_string()
    }
}
