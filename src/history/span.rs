//! One Hold's life, and the sums of many. Times are Unix seconds.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::api::hold::{Ask, HoldSpec, HolderKind, StartCause, Terms};
use crate::api::keys::{ASK, RELEASED_AT, RESET_AT, RESET_FAILED_PREFIX, RESTORED, UNUSED};
use crate::api::meta::null_as_default;
use crate::api::pool::Scope;

pub const DAY: i64 = 86_400;
/// A bind that was given up is cleared sooner. A pod that has its units and finds no node keeps them for longer.
const UNUSED_COUNTS_AFTER: u32 = 60;

/// A Hold with its annotations.
#[derive(Deserialize)]
pub(super) struct AnnotatedHold {
    pub metadata: Metadata,
    spec: HoldSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub uid: Name,
    creation_timestamp: Timestamp,
    #[serde(deserialize_with = "null_as_default")]
    annotations: BTreeMap<String, String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Span {
    pub pool: Name,
    pub namespace: Name,
    /// Empty for tokens.
    #[serde(skip_serializing_if = "is_default")]
    pub device: Name,
    /// Empty unless the unit is that node's own.
    #[serde(skip_serializing_if = "is_default")]
    pub node: Name,
    /// 0 for a health check, or a bind that was given up.
    pub units: u32,
    /// All the units of the ask that it was taken for. Only one Hold of an ask has them.
    pub asked: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i32,
    pub start: i64,
    /// Why the start came when it did. `None` if the Hold did not say.
    #[serde(skip_serializing_if = "is_default")]
    pub cause: Option<StartCause>,
    #[serde(skip_serializing_if = "is_default")]
    pub terms: Option<Box<Terms>>,
    /// Seconds before the start. `None` if the Hold did not say.
    #[serde(skip_serializing_if = "is_default")]
    pub waited: Option<u32>,
    /// Seconds from the start. `None` until its holder lets go.
    #[serde(skip_serializing_if = "is_default")]
    pub held: Option<u32>,
    /// Seconds from then until the unit was free.
    #[serde(skip_serializing_if = "is_default")]
    pub rested: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub was_reset: bool,
    /// Each in seconds from the start.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_resets: Vec<u32>,
    /// It goes on from a Hold that was lost, so it is no new hold.
    #[serde(skip_serializing_if = "is_default")]
    pub is_restored: bool,
    /// A node's pods shared it. The namespace is that of the first.
    #[serde(skip_serializing_if = "is_default")]
    pub is_per_host: bool,
}

fn seconds(from: i64, to: i64) -> u32 {
    to.saturating_sub(from).clamp(0, u32::MAX.into()) as u32
}

impl AnnotatedHold {
    pub fn span(&self) -> Span {
        let (spec, notes) = (&self.spec, &self.metadata.annotations);
        let start = self.metadata.creation_timestamp.as_second();
        let parsed = |text: &String| text.parse().ok().map(Timestamp::as_second);
        let time = |key: &str| notes.get(key).and_then(parsed);
        let ask: Option<Ask> = notes.get(ASK).and_then(|text| serde_json::from_str(text).ok());
        let free_at = spec.free_at.map(Timestamp::as_second);
        // A stored Hold may say only when its rest ends.
        let released = time(RELEASED_AT).or(free_at);
        let held = released.map(|released| seconds(start, released));
        let is_void = notes.contains_key(UNUSED) && held.is_none_or(|held| held <= UNUSED_COUNTS_AFTER);
        let units = if is_void { 0 } else { spec.count.unwrap_or(1) };
        let failures = notes.iter().filter(|(key, _)| key.starts_with(RESET_FAILED_PREFIX));
        let namespace = ask.as_ref().map(|ask| &ask.namespace).or(spec.pods.first().map(|pod| &pod.namespace));
        Span {
            pool: spec.pool.clone(),
            namespace: namespace.unwrap_or(&spec.holder.namespace).clone(),
            device: if spec.count.is_some() { Name::default() } else { spec.device.clone() },
            node: if spec.scope == Scope::Node { spec.node_name.clone() } else { Name::default() },
            units,
            asked: ask.as_ref().filter(|_| units > 0).map_or(units, |ask| ask.units),
            priority: ask.as_ref().map_or(0, |ask| ask.priority),
            start,
            cause: ask.as_ref().and_then(|ask| ask.cause),
            terms: ask.as_ref().and_then(|ask| ask.terms.clone()),
            waited: ask.map(|ask| seconds(ask.at.as_second(), start)),
            held,
            rested: released.zip(time(RESET_AT).max(free_at)).map_or(0, |(from, to)| seconds(from, to)),
            was_reset: spec.due_reset().is_some() || time(RESET_AT).is_some(),
            failed_resets: failures.filter_map(|(_, at)| Some(seconds(start, parsed(at)?))).collect(),
            is_restored: notes.contains_key(RESTORED),
            is_per_host: spec.holder_kind == HolderKind::Node,
        }
    }
}

impl Span {
    /// If its holder has yet to let go, as if it had at this time.
    pub fn ended_by(self, time: i64) -> Self {
        Self { held: self.held.or(Some(seconds(self.start, time))), ..self }
    }

    pub fn released(&self) -> i64 {
        self.start.saturating_add(self.held.unwrap_or(0).into())
    }

    pub fn end(&self) -> i64 {
        let last_failure = self.failed_resets.iter().max().map(|after| self.start.saturating_add((*after).into()));
        self.released().saturating_add(self.rested.into()).max(last_failure.unwrap_or(i64::MIN))
    }

    /// False for the Holds of a bind that was given up.
    pub fn is_worth_keeping(&self) -> bool {
        self.units > 0 || self.was_reset
    }

    pub fn key(&self, facet: Facet) -> Name {
        match facet {
            Facet::Namespace => self.namespace.clone(),
            Facet::Device if self.node.is_empty() => self.device.clone(),
            Facet::Device => smol_str::format_smolstr!("{}/{}", self.node, self.device),
        }
    }

    /// Its part from `from` up to `until`. A hold and its wait belong to the moment of its start.
    pub fn tally(&self, facet: Facet, from: i64, until: i64) -> Tally {
        let is_within = |time: i64| (from..until).contains(&time);
        let units = if facet == Facet::Device { self.units } else { self.asked };
        let counts = is_within(self.start) && units > 0 && !self.is_restored;
        let waited = self.waited.filter(|_| counts).map(u64::from);
        let failures = self.failed_resets.iter().filter(|after| is_within(self.start.saturating_add((**after).into())));
        Tally {
            unit_seconds: u64::from(self.units) * u64::from(seconds(self.start.max(from), self.released().min(until))),
            holds: counts.into(),
            waits: waited.is_some().into(),
            wait_seconds: waited.unwrap_or(0),
            longest_wait: waited.unwrap_or(0),
            failed_resets: failures.count() as u64,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Facet {
    Namespace,
    Device,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tally {
    pub unit_seconds: u64,
    pub holds: u64,
    /// The holds whose wait is known.
    pub waits: u64,
    pub wait_seconds: u64,
    pub longest_wait: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub failed_resets: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.unit_seconds = self.unit_seconds.saturating_add(other.unit_seconds);
        self.holds = self.holds.saturating_add(other.holds);
        self.waits = self.waits.saturating_add(other.waits);
        self.wait_seconds = self.wait_seconds.saturating_add(other.wait_seconds);
        self.longest_wait = self.longest_wait.max(other.longest_wait);
        self.failed_resets = self.failed_resets.saturating_add(other.failed_resets);
    }
}

/// One day of one namespace or device in one pool. Days are those of UTC.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Heading {
    /// Its first second.
    pub day: i64,
    pub pool: Name,
    pub facet: Facet,
    pub key: Name,
}

/// What is left of spans once their detail has gone.
pub type Total = (Heading, Tally);

/// The first second of each day that has any part from `from` to `until`.
pub fn days(from: i64, until: i64) -> impl Iterator<Item = i64> {
    (from.div_euclid(DAY)..=until.div_euclid(DAY)).map(|day| day.saturating_mul(DAY))
}
