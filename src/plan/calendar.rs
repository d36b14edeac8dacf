//! When each device could be booked, by the timeline that judges bookings.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::Outlook;
use super::schedule::Account;
use super::timeline::{NEVER, Supply};
use crate::Name;
use crate::facts::Facts;
use crate::facts::pool::PoolEntry;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceTimes {
    pub device: Name,
    /// Empty unless the device is that node's own.
    pub node: Name,
    pub free: Vec<Stretch>,
}

/// A hold may begin at `from` and last until `to`. `None` is now, or for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

/// For the devices that are taken or booked. Taints apart, any other is free throughout.
pub fn calendar(facts: &Facts, entry: &PoolEntry, now: Timestamp) -> Vec<DeviceTimes> {
    let outlook = Outlook::unplanned(facts, now);
    let (pool, turnaround) = (outlook.pool(entry), SignedDuration::from_secs(entry.spec.turnaround().into()));
    let domains = facts.holds.of_pool(&entry.meta.name).map(|(_, hold)| entry.usage.domain(&hold.spec.node_name));
    let mut all = Vec::new();
    for domain in BTreeSet::from_iter(domains.chain([""])) {
        let account = Account::Domain(domain.into());
        let timeline = outlook.timeline(&pool, &account, |_| false);
        let Some(gaps) = timeline.gaps(0, &|_| true) else { continue };
        let mut units =
            BTreeMap::from_iter(timeline.supply.held().iter().filter_map(|held| Some((held.unit?, Vec::new()))));
        for gap in gaps {
            // Its unit must have rested by the time that the next span begins.
            let to = gap.until.checked_sub(turnaround).ok().filter(|_| gap.until < NEVER);
            let stretch = Stretch { from: (gap.from > now).then_some(gap.from), to };
            units.entry(gap.unit).or_default().extend(to.is_none_or(|to| to > gap.from).then_some(stretch));
        }
        all.extend(units.into_iter().filter_map(|(unit, free)| {
            Some(DeviceTimes { device: entry.usage.inventory.device(domain, unit)?, node: domain.into(), free })
        }));
    }
    all
}
