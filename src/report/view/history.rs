//! `berth usage` and `berth what-if` as text.

use jiff::Timestamp;

use super::{View, spaced};
use crate::report::history::usage::{By, Row, Usage};
use crate::report::history::what_if::WhatIf;
use crate::report::words::{counted, lasting};
use crate::terminal::Column::{Always, IfRoom};
use crate::terminal::{Style, Table, Text};

const BAR_CELLS: usize = 20;

fn period(from: Timestamp, until: Timestamp) -> String {
    format!("from {} to {}", from.strftime("%Y-%m-%d %H:%M"), until.strftime("%Y-%m-%d %H:%M UTC"))
}

impl View {
    pub fn usage(self, usage: &Usage) -> Vec<Text> {
        let (title, chart) = match usage.by {
            By::Namespace => ("NAMESPACE", "OVER TIME"),
            By::Team => ("TEAM", "OVER TIME"),
            By::Device => ("DEVICE", "OVER TIME"),
            By::Day => ("DAY", "USE"),
        };
        let tables = usage.rows.chunk_by(|a, b| a.pool == b.pool).map(|rows| {
            // One scale for a pool, so that its rows can be compared.
            let most = rows.iter().map(|row| row.unit_seconds).max().unwrap_or(0);
            let highest = rows.iter().flat_map(|row| &row.series).max().copied().unwrap_or(0);
            let row = |row: &Row| {
                let failed =
                    (row.failed_resets > 0).then(|| Style::Alarm.of(counted(row.failed_resets, "failed reset")));
                let cells = [
                    Text::spaces(2 * row.parents.len())
                        + if row.key.text().is_empty() { Style::Faint.of("-") } else { row.key.text().into() },
                    format!("{:.1}", row.unit_seconds as f64 / 3_600.0).into(),
                    row.holds.to_string().into(),
                    lasting(row.mean_wait_seconds as i64).into(),
                    match usage.by {
                        By::Day => self.part(row.unit_seconds as f64 / most.max(1) as f64),
                        _ => self.sparkline(&row.series, highest),
                    },
                    lasting(row.longest_wait_seconds as i64).into(),
                ];
                (cells, failed.unwrap_or_default())
            };
            let columns = [
                Always(title),
                Always("UNIT-HOURS"),
                Always("HOLDS"),
                IfRoom("MEAN WAIT"),
                IfRoom(chart),
                IfRoom("LONGEST WAIT"),
            ];
            let table = Table::new(columns, rows.iter().map(row)).lines(self.narrowed(2).screen);
            [self.prose(Style::Strong.of(&rows[0].pool)), Text::spaces(2).before(table)].concat()
        });
        let heading = match usage.rows.is_empty() {
            true => format!("Nothing was held {}.", period(usage.from, usage.until)),
            false => format!("Use {}.", period(usage.from, usage.until)),
        };
        let notes = usage.notes.iter().flat_map(|note| self.prose(Style::Warning.of(note)));
        spaced(std::iter::once(self.prose(heading).into_iter().chain(notes).collect()).chain(tables))
    }

    pub fn what_if(self, report: &WhatIf) -> Vec<Text> {
        let source = match (&report.pool, report.from.zip(report.until)) {
            (Some(pool), Some((from, until))) => format!("of pool {pool}, {}", period(from, until)),
            _ => "of the trace".into(),
        };
        let made_up = Style::Warning.of(if report.made_up { " Some are MADE UP." } else { "" });
        let (holds, span) = (counted(report.holds, "hold"), lasting(report.span_seconds));
        let heading = Text::from(format!("Replayed {holds} {source}, spanning {span}.")) + made_up;
        let longest = report.runs.iter().map(|run| run.p95_wait_seconds).fold(1.0, f64::max);
        let rows = report.runs.iter().map(|run| {
            let wait = |seconds: f64| Text::from(lasting(seconds.round() as i64));
            let today = (report.capacity == Some(run.capacity)).then(|| Style::Accent.of("today"));
            let never = (run.never_start > 0).then(|| Style::Alarm.of(format!("{} never start", run.never_start)));
            let preempted = (run.preempted > 0).then(|| Style::Warning.of(format!("{} preempted", run.preempted)));
            let cells = [
                run.capacity.to_string().into(),
                format!("{:.0}%", run.utilisation * 100.0).into(),
                wait(run.mean_wait_seconds),
                wait(run.p95_wait_seconds),
                self.part(run.p95_wait_seconds / longest),
                wait(run.longest_wait_seconds),
            ];
            (cells, Text::join(today.into_iter().chain(never).chain(preempted), ", "))
        });
        let columns = [
            Always("CAPACITY"),
            Always("USED"),
            Always("MEAN WAIT"),
            Always("95% WITHIN"),
            IfRoom(""),
            IfRoom("LONGEST"),
        ];
        let bullet = Style::Faint.of(self.screen.glyph("• ", "- "));
        let left_out = report.left_out.iter().flat_map(|text| bullet.clone().before(self.narrowed(2).prose(text)));
        spaced([
            self.prose(heading),
            Table::new(columns, rows).lines(self.screen),
            report.findings.iter().flat_map(|text| self.prose(text)).collect(),
            std::iter::once(Style::Strong.of("Left out")).chain(left_out).collect(),
        ])
    }

    /// A bar for a part of the whole, from 0 to 1.
    fn part(self, part: f64) -> Text {
        Style::Accent.of(self.screen.glyph("█", "#").repeat((part * BAR_CELLS as f64).ceil() as usize))
    }

    fn sparkline(self, series: &[u64], highest: u64) -> Text {
        let levels = Vec::from_iter(self.screen.glyph("·▁▂▃▄▅▆▇█", "_.:-=+*#@").chars());
        let level = |value: &u64| (*value as f64 / highest.max(1) as f64 * (levels.len() - 1) as f64).ceil() as usize;
        Style::Accent.of(String::from_iter(series.iter().filter_map(|value| levels.get(level(value)))))
    }
}
