//! What `berth usage` says: who held how much, and how long they waited.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::api::team::Tree;
use crate::hash::HashMap;
use crate::history::archive::Archive;
use crate::history::span::{DAY, Facet, Span, Tally, days};

/// Of a chart in a terminal, and of one on the page.
pub const FEW_STEPS: i64 = 32;
pub const MANY_STEPS: i64 = 96;
const STEPS: [i64; 9] = [1, 10, 60, 300, 900, 3_600, 4 * 3_600, 12 * 3_600, DAY];

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub enum By {
    #[default]
    Namespace,
    Team,
    Device,
    Day,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    #[serde(skip)]
    pub by: By,
    pub from: Timestamp,
    pub until: Timestamp,
    pub step_seconds: i64,
    pub made_up: bool,
    pub notes: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub pool: Name,
    #[serde(flatten)]
    pub key: Key,
    /// By team: those that it is part of, from the top. Its figures count for them too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<Name>,
    pub unit_seconds: u64,
    /// Those that began in the period. An ask for several units is one, except by device.
    pub holds: u64,
    pub mean_wait_seconds: u64,
    pub longest_wait_seconds: u64,
    pub failed_resets: u64,
    /// Unit-seconds in each step from the period's start.
    pub series: Vec<u64>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Key {
    Namespace(Name),
    /// A namespace, or `team/NAME`.
    Team(Name),
    Device(Name),
    Day(Name),
}

impl Row {
    /// After which it stands for this many.
    fn absorb(&mut self, other: &Self, count: usize) {
        let (Key::Namespace(name) | Key::Team(name) | Key::Device(name) | Key::Day(name)) = &mut self.key;
        *name = format!("({count} others)").into();
        let waited = self.mean_wait_seconds * self.holds + other.mean_wait_seconds * other.holds;
        self.holds += other.holds;
        self.mean_wait_seconds = waited / self.holds.max(1);
        self.longest_wait_seconds = self.longest_wait_seconds.max(other.longest_wait_seconds);
        self.unit_seconds += other.unit_seconds;
        self.failed_resets += other.failed_resets;
        self.series.iter_mut().zip(&other.series).for_each(|(sum, part)| *sum += part);
    }
}

impl Key {
    pub fn text(&self) -> &Name {
        let (Self::Namespace(text) | Self::Team(text) | Self::Device(text) | Self::Day(text)) = self;
        text
    }
}

impl By {
    pub fn title(self) -> &'static str {
        match self {
            Self::Namespace => "namespace",
            Self::Team => "team",
            Self::Device => "device",
            Self::Day => "day",
        }
    }

    fn facet(self) -> Facet {
        if self == Self::Device { Facet::Device } else { Facet::Namespace }
    }
}

/// Rows as they grow: by pool, then by day or by name.
struct Sums<'a> {
    /// What counts for a name counts for each above it.
    tree: &'a Tree,
    from: i64,
    until: i64,
    step: i64,
    rows: BTreeMap<(Name, i64, Name), (Tally, Vec<f64>)>,
}

impl Sums<'_> {
    /// Its unit-seconds are spread evenly from `from` to `until`, which lie within the period.
    fn add(&mut self, (pool, day, name): (Name, i64, Name), tally: Tally, from: i64, until: i64) {
        for name in self.tree.lineage(&name).filter(|_| tally != Tally::default()) {
            self.add_to_row((pool.clone(), day, name.clone()), tally, from, until);
        }
    }

    fn add_to_row(&mut self, row: (Name, i64, Name), tally: Tally, from: i64, until: i64) {
        let steps = ((self.until - self.from) as u64).div_ceil(self.step as u64) as usize;
        let (sum, series) = self.rows.entry(row).or_insert_with(|| (Tally::default(), vec![0.0; steps]));
        *sum += tally;
        let first = (from - self.from) / self.step;
        let starts = (first..).map(|at| self.from + at * self.step).take_while(|start| *start < until && from < until);
        for (part, start) in series.iter_mut().skip(first as usize).zip(starts) {
            let overlap = until.min(start + self.step) - from.max(start);
            *part += tally.unit_seconds as f64 * overlap as f64 / (until - from) as f64;
        }
    }
}

impl Usage {
    /// `tree` is empty unless the rows are by team.
    pub fn of(archive: &Archive, pool: Option<&str>, (by, tree): (By, &Tree), most_steps: i64) -> Result<Self> {
        let (from, until, facet) = (archive.from, archive.until, by.facet());
        // The second that has just begun does not make a month's chart coarser.
        let length = until - from - 1;
        let fitting = STEPS.into_iter().find(|step| step * most_steps >= length);
        let step = fitting.unwrap_or(((length / most_steps) / DAY + 1) * DAY);
        let mut sums = Sums { tree, from, until: from + length.max(1), step, rows: BTreeMap::new() };
        let is_chosen = |name: &Name| pool.is_none_or(|pool| pool == name);
        let row = |pool: &Name, day: i64, key: Name| match by {
            By::Day => (pool.clone(), day, Name::default()),
            _ => (pool.clone(), 0, key),
        };
        let mut has_per_host = false;
        let mut add = |span: &Span| {
            has_per_host |= span.is_per_host && is_chosen(&span.pool);
            let parts = match by {
                _ if !is_chosen(&span.pool) => Vec::new(),
                By::Day => days(span.start.max(from), span.end().min(until)).map(|day| (day, day + DAY)).collect(),
                _ => vec![(from, until)],
            };
            for (start, end) in parts {
                let (row, start, end) = (row(&span.pool, start, span.key(facet)), start.max(from), end.min(until));
                sums.add(row, span.tally(facet, start, end), span.start.max(start), span.released().min(end));
            }
        };
        archive.each_ended(&mut add)?;
        archive.open().for_each(|span| add(&span));
        archive.each_total(|(heading, tally)| {
            if heading.facet == facet && is_chosen(&heading.pool) {
                let (start, end) = (heading.day.max(from), (heading.day + DAY).min(until));
                sums.add(row(&heading.pool, heading.day, heading.key.clone()), *tally, start, end);
            }
        })?;

        let mut rows = Vec::from_iter(sums.rows.into_iter().map(|((pool, day, name), (tally, series))| Row {
            pool,
            parents: Vec::from_iter(tree.lineage(&name).skip(1)).into_iter().rev().cloned().collect(),
            key: match by {
                By::Namespace => Key::Namespace(name),
                By::Team => Key::Team(name),
                By::Device => Key::Device(name),
                By::Day => Key::Day(time(day).strftime("%Y-%m-%d").to_string().into()),
            },
            unit_seconds: tally.unit_seconds,
            holds: tally.holds,
            mean_wait_seconds: (tally.wait_seconds as f64 / tally.waits.max(1) as f64).round() as u64,
            longest_wait_seconds: tally.longest_wait,
            failed_resets: tally.failed_resets,
            series: series.into_iter().map(|part| part.round() as u64).collect(),
        }));
        match by {
            By::Namespace => rows.sort_by_key(|row| (row.pool.clone(), std::cmp::Reverse(row.unit_seconds))),
            By::Team => sort_as_a_tree(&mut rows),
            By::Device => rows.sort_by_key(|row| (row.pool.clone(), row.key.text().parse::<u32>().ok())),
            By::Day => {}
        }
        let (made_up, mut notes) = (archive.is_made_up(), archive.caveats());
        if rows.iter().any(|row| !row.parents.is_empty()) {
            notes.push("A Team's figures include those of its members, which are the ones that it has today.".into());
        }
        if has_per_host && matches!(by, By::Namespace | By::Team) {
            notes.push("A unit that a node's pods share counts for the namespace of the pod that took it.".into());
        }
        Ok(Self { by, from: time(from), until: time(until - 1), step_seconds: step, made_up, notes, rows })
    }

    /// Past this many names in a pool, the rest share one row. A Team and its members count as one.
    pub fn folded_past(mut self, most: usize) -> Self {
        let (mut kept, mut in_pool) = (Vec::<Row>::new(), 0);
        for row in std::mem::take(&mut self.rows) {
            let is_first = kept.last().is_none_or(|last| last.pool != row.pool);
            in_pool = if is_first { 1 } else { in_pool + usize::from(row.parents.is_empty()) };
            match kept.last_mut() {
                _ if in_pool > most && !row.parents.is_empty() => {}
                Some(others) if in_pool > most + 1 && self.by != By::Day => others.absorb(&row, in_pool - most),
                _ => kept.push(row),
            }
        }
        Self { rows: kept, ..self }
    }

    pub fn to_csv(&self) -> Result<String> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        let figures = ["unitSeconds", "holds", "meanWaitSeconds", "longestWaitSeconds", "failedResets"];
        let has_parents = self.by == By::Team;
        csv.write_record(["pool", self.by.title()].into_iter().chain(has_parents.then_some("parent")).chain(figures))?;
        for row in &self.rows {
            let key = if self.by == By::Day { row.key.text().to_string() } else { as_text(row.key.text()) };
            let figures =
                [row.unit_seconds, row.holds, row.mean_wait_seconds, row.longest_wait_seconds, row.failed_resets];
            let parent = has_parents.then(|| as_text(row.parents.last().map_or("", Name::as_str)));
            csv.write_record(
                [as_text(&row.pool), key].into_iter().chain(parent).chain(figures.map(|figure| figure.to_string())),
            )?;
        }
        Ok(String::from_utf8(csv.into_inner()?)?)
    }
}

/// Each Team is followed by its members. Among siblings, the one that used most is first.
fn sort_as_a_tree(rows: &mut [Row]) {
    let used =
        HashMap::from_iter(rows.iter().map(|row| ((row.pool.clone(), row.key.text().clone()), row.unit_seconds)));
    rows.sort_by_cached_key(|row| {
        let step =
            |team: &Name| (std::cmp::Reverse(used.get(&(row.pool.clone(), team.clone())).copied()), team.clone());
        (row.pool.clone(), Vec::from_iter(row.parents.iter().chain([row.key.text()]).map(step)))
    });
}

pub(super) fn time(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap_or_default()
}

/// With an apostrophe first, if a spreadsheet would take the name for a formula, or change it as a number or a date.
fn as_text(name: &str) -> String {
    const TAKEN: [&str; 14] =
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec", "true", "false"];
    let letters = name.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_lowercase();
    let is_date = TAKEN.iter().any(|word| letters.starts_with(word))
        && (letters.len() <= 5 || jiff::fmt::strtime::parse("%B", &letters).is_ok())
        && !name.chars().skip(letters.chars().count()).any(char::is_alphabetic);
    let stays = name.is_empty() || name.parse::<u32>().is_ok_and(|number| number.to_string() == name);
    let quote = if stays || !(letters.is_empty() || is_date) { "" } else { "'" };
    // Where the list separator is another, these would begin a new cell.
    format!("{quote}{}", crate::terminal::harmless(name).replace(';', ";'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_in_a_spreadsheet() {
        for name in ["team-a", "marketing", "rig_7", "12", "", "décor"] {
            assert_eq!(as_text(name), name);
        }
        for name in ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "007", "1e5", "1-2", "mar-1", "september-2", "TRUE", "'x"] {
            assert_eq!(as_text(name), format!("'{name}"));
        }
        assert_eq!(as_text("a;=1"), "a;'=1");
        assert!(!as_text("a\t=1\n=2").contains(['\t', '\n']));
    }
}
