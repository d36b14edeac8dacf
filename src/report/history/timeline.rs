//! A pool's devices over time: past holds from history, present ones, bookings, and the times that those leave free.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::free_times::FreeTimes;
use super::usage::time;
use crate::Name;
use crate::api::hold::StartCause;
use crate::api::pool::{PoolSpec, Scope};
use crate::history::archive::Archive;
use crate::plan::calendar::Stretch;
use crate::report::status::{PoolReport, ResetState};

const MOST_ROWS: usize = 100;
/// Spans shorter than this part of the period join the one before them.
const FINEST: i32 = 500;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Timeline {
    pub rows: Vec<Row>,
    pub more_devices: usize,
}

#[derive(Debug, Serialize)]
pub struct Row {
    device: Name,
    node: Name,
    spans: Vec<Bar>,
    /// `None` if the user sees too little to know.
    free: Option<Vec<Stretch>>,
}

#[derive(Clone, Debug, Serialize)]
struct Bar {
    kind: Kind,
    from: Timestamp,
    /// `None` if nobody knows when it will end.
    to: Option<Timestamp>,
    current: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    started: Option<StartCause>,
    namespace: Name,
    name: Name,
    borrower: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum Kind {
    Hold,
    Rest,
    Reset,
    FailedReset,
    Booking,
}

impl Bar {
    fn new(kind: Kind, namespace: &Name, from: Timestamp, to: Option<Timestamp>) -> Self {
        let (name, borrower) = Default::default();
        Self { kind, from, to, current: false, started: None, namespace: namespace.clone(), name, borrower }
    }
}

impl Timeline {
    pub fn of(
        (pool, spec): (&PoolReport, &PoolSpec),
        archive: Option<&Archive>,
        free: Option<&FreeTimes>,
        (from, to): (Timestamp, Timestamp),
        now: Timestamp,
    ) -> Result<Self> {
        // By node, then numbered devices in their order.
        let mut rows: BTreeMap<(Name, Option<u32>, Name), Vec<Bar>> = BTreeMap::new();
        let mut add = |node: &Name, device: &Name, bar: Option<Bar>| {
            let node = if spec.scope == Scope::Node { node.clone() } else { Name::default() };
            let bars = rows.entry((node, device.parse().ok(), device.clone())).or_default();
            bars.extend(bar.filter(|bar| bar.from <= to && bar.to.is_none_or(|end| end >= from)));
        };
        if spec.tokens.is_some() {
            return Ok(Self::default());
        }
        let numbered = spec.capacity.filter(|_| spec.scope == Scope::Cluster).unwrap_or(0);
        (0..numbered.min(MOST_ROWS as u32)).for_each(|at| add(&Name::default(), &at.to_string().into(), None));
        spec.devices.iter().flatten().for_each(|device| add(&device.node_name, &device.name, None));

        // Open spans say only when a rest began.
        let open = archive.into_iter().flat_map(Archive::open).filter(|span| span.pool == pool.name);
        let resting = |device: &Name| pool.resting.iter().any(|each| each.device == *device);
        let mut rests_since = BTreeMap::new();
        for span in open.filter(|span| resting(&span.device)) {
            let hold = Bar::new(Kind::Hold, &span.namespace, time(span.start), Some(time(span.released())));
            add(&span.node, &span.device, (span.units > 0).then_some(Bar { started: span.cause, ..hold }));
            rests_since.insert((span.node.clone(), span.device.clone()), time(span.released()));
        }
        let past = archive.map(|archive| {
            archive.each_ended(|span| {
                if span.pool == pool.name && !span.device.is_empty() && span.end() >= from.as_second() {
                    let bar = |kind, from, to| Bar::new(kind, &span.namespace, time(from), Some(time(to)));
                    let rest = match (span.was_reset, span.failed_resets.is_empty()) {
                        (_, false) => Kind::FailedReset,
                        (true, _) => Kind::Reset,
                        (false, _) => Kind::Rest,
                    };
                    let (released, end) = (span.released(), span.end());
                    let hold = || Bar { started: span.cause, ..bar(Kind::Hold, span.start, released) };
                    add(&span.node, &span.device, (span.units > 0).then(hold));
                    add(&span.node, &span.device, (end > released).then(|| bar(rest, released, end)));
                }
            })
        });
        past.transpose()?;
        for holder in &pool.holders {
            let end = holder.expires_at.filter(|_| !holder.renewed);
            let bar = Bar::new(Kind::Hold, &holder.namespace, holder.held_since.unwrap_or(now), end);
            let (name, borrower) = (holder.name.clone(), holder.borrower.clone());
            let bar = Bar { current: true, started: holder.started, name, borrower, ..bar };
            holder.devices.iter().for_each(|device| add(&holder.node, device, Some(bar.clone())));
        }
        for held in &pool.held_by_others {
            let bar = Bar::new(Kind::Hold, &held.namespace, held.since.unwrap_or(now), held.until);
            add(&held.node, &held.device, Some(Bar { current: true, ..bar }));
        }
        for each in &pool.resting {
            let (kind, end) = match each.reset {
                Some(ResetState::Failed) => (Kind::FailedReset, None),
                Some(ResetState::Underway) => (Kind::Reset, None),
                None => (Kind::Rest, Some(each.free_at.max(now))),
            };
            let node = if spec.scope == Scope::Node { each.node.clone() } else { Name::default() };
            let since = rests_since.get(&(node, each.device.clone())).copied().unwrap_or(each.free_at).min(now);
            add(&each.node, &each.device, Some(Bar { current: true, ..Bar::new(kind, &Name::default(), since, end) }));
        }
        for booking in &pool.bookings {
            let bar = Bar::new(Kind::Booking, &booking.namespace, booking.start, Some(booking.end));
            let bar = Bar { name: booking.name.clone(), borrower: booking.borrower.clone(), ..bar };
            booking.devices.iter().for_each(|device| add(&Name::default(), device, Some(bar.clone())));
        }

        let more_devices = rows.len().max(numbered as usize).saturating_sub(MOST_ROWS);
        let rows = rows.into_iter().take(MOST_ROWS).map(|((node, _, device), mut spans)| {
            spans.sort_by_key(|bar| (bar.from, bar.to.is_none(), bar.to));
            spans.dedup_by(|next, kept| join(kept, next, to.duration_since(from) / FINEST));
            Row { free: free.map(|free| free.of_device(pool, &node, &device)), device, node, spans }
        });
        Ok(Self { rows: rows.collect(), more_devices })
    }
}

/// True if `next` was too fine to show, and is now part of `kept`.
fn join(kept: &mut Bar, next: &Bar, finest: jiff::SignedDuration) -> bool {
    let is_plain = |bar: &Bar| !bar.current && !matches!(bar.kind, Kind::FailedReset | Kind::Booking);
    let joins = is_plain(kept) && is_plain(next) && next.to.is_some_and(|end| end.duration_since(kept.from) < finest);
    if joins {
        kept.to = kept.to.max(next.to);
        kept.started = kept.started.filter(|_| next.kind != Kind::Hold);
        if next.kind == Kind::Hold && kept.namespace != next.namespace {
            kept.namespace = Name::default();
        }
        kept.kind = if next.kind == Kind::Hold { Kind::Hold } else { kept.kind };
    }
    joins
}
