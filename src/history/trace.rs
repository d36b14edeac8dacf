//! Demand from a CSV file, as a script or a spreadsheet saves it.

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;

use super::replay::Demand;
use crate::api::MAX_TOKENS;

const NEEDED: [&str; 3] = ["arrival", "duration", "count"];
const OPTIONAL: [&str; 2] = ["namespace", "priority"];
const SEPARATORS: [u8; 4] = *b",;\t|";
/// Room for a title above the header.
const HEADER_WITHIN: usize = 20;
const MOST_ROWS: usize = 1_000_000;
/// Past any Unix time in seconds, and short of one in milliseconds.
const MOST_SECONDS: f64 = 1e11;

#[derive(Debug, PartialEq)]
pub struct Trace {
    /// In the order of arrival, and else in the file's.
    pub demand: Vec<Demand>,
    /// The rows whose count is 0.
    pub asking_nothing: usize,
}

struct Layout {
    separator: u8,
    needed: [usize; 3],
    optional: [Option<usize>; 2],
    width: usize,
}

fn records(text: &str, separator: u8) -> csv::StringRecordsIntoIter<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(separator).trim(csv::Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}

pub fn parse(text: &str) -> Result<Trace> {
    let (layout, header_at) = find_header(text)?;
    let (above, table) = text.split_at(header_at);
    let mut trace = Trace { demand: Vec::new(), asking_nothing: 0 };
    for record in records(table, layout.separator).skip(1) {
        let record = record?;
        if record.iter().all(str::is_empty) {
            continue;
        }
        ensure!(trace.demand.len() < MOST_ROWS, "it has more than {MOST_ROWS} rows; replay a shorter period");
        // The reader's own position is before any blank lines that it has skipped.
        let row = || {
            let (before, rest) = table.split_at(record.position().map_or(0, |at| at.byte() as usize));
            above.lines().count() + before.lines().count() + rest.lines().take_while(|line| line.is_empty()).count() + 1
        };
        match layout.read(&record).with_context(|| format!("row {}", row()))? {
            ask if ask.count == 0 => trace.asking_nothing += 1,
            ask => trace.demand.push(ask),
        }
    }
    ensure!(!trace.demand.is_empty(), "it has a header, but no row that asks for anything");
    trace.demand.sort_by_key(|ask| ask.arrival);
    Ok(trace)
}

/// With the header's offset in the text.
fn find_header(text: &str) -> Result<(Layout, usize)> {
    let lines = text.split_inclusive('\n').scan(0, |at, line| Some((std::mem::replace(at, *at + line.len()), line)));
    let mut nearest = NEEDED.to_vec();
    for (at, line) in lines.filter(|(_, line)| !line.trim().is_empty()).take(HEADER_WITHIN) {
        for separator in SEPARATORS {
            let names = records(&line.to_lowercase(), separator).flatten().next().unwrap_or_default();
            let column = |wanted: &str| names.iter().position(|name| name == wanted);
            if let [Some(arrival), Some(duration), Some(count)] = NEEDED.map(column) {
                let mut known = NEEDED.iter().chain(&OPTIONAL);
                if let Some(twice) = known.find(|wanted| names.iter().filter(|name| name == *wanted).count() > 1) {
                    bail!("its header has the column {twice} twice; remove one");
                }
                let (needed, optional) = ([arrival, duration, count], OPTIONAL.map(column));
                return Ok((Layout { separator, needed, optional, width: names.len() }, at));
            }
            let missing = Vec::from_iter(NEEDED.into_iter().filter(|name| column(name).is_none()));
            nearest = if missing.len() < nearest.len() { missing } else { nearest };
        }
    }
    bail!(
        "it has no column {}; save it as CSV, with a header such as arrival,duration,count,namespace,priority",
        nearest.join(" or ")
    )
}

impl Layout {
    fn read(&self, record: &StringRecord) -> Result<Demand> {
        ensure!(
            record.iter().skip(self.width).all(str::is_empty),
            "it has more fields than the header; write numbers without a comma, or put them in quotes"
        );
        ensure!(!record.iter().any(|field| self.runs_on(field)), "a quote is never closed");
        let field = |column: usize| record.get(column).unwrap_or_default();
        let ([arrival, duration, count], [namespace, priority]) =
            (self.needed.map(field), self.optional.map(|column| column.map_or("", field)));
        let millis = |name: &str, text: &str| {
            let seconds = self.number(name, text, "a number of seconds")?;
            ensure!(seconds >= 0.0, "{name} is {text}; it cannot be negative");
            ensure!(seconds <= MOST_SECONDS, "{name} is {text}, which is too large; times are in seconds");
            Ok((seconds * 1_000.0).round() as i64)
        };
        let whole = |name: &str, text: &str, least: i64, most: i64| {
            let value = self.number(name, text, "a whole number")?;
            let fits = value.fract() == 0.0 && (least as f64..=most as f64).contains(&value);
            ensure!(fits, "{name} is {text}; write a whole number from {least} to {most}");
            Ok(value as i64)
        };
        Ok(Demand {
            arrival: millis("arrival", arrival)?,
            duration: millis("duration", duration)?,
            count: whole("count", count, 0, MAX_TOKENS.into())? as u32,
            namespace: namespace.into(),
            priority: match priority {
                "" => 0,
                text => whole("priority", text, i32::MIN.into(), i32::MAX.into())? as i32,
            },
            is_background: false,
        })
    }

    /// Whether a field has swallowed the rows after it.
    fn runs_on(&self, field: &str) -> bool {
        field.contains('\n')
            && field
                .lines()
                .skip(1)
                .all(|line| line.is_empty() || line.split(char::from(self.separator)).count() >= NEEDED.len())
    }

    /// With a decimal point or a decimal comma.
    fn number(&self, name: &str, text: &str, what: &str) -> Result<f64> {
        let shown = || text.chars().take(40).collect::<String>();
        ensure!(!text.is_empty(), "{name} is empty; write {what}");
        // Where semicolons separate, points mark thousands.
        for (mark, called) in [(',', "comma")].into_iter().chain((self.separator == b';').then_some(('.', "point"))) {
            ensure!(
                text.split_once(mark).is_none_or(|(whole, after)| after.len() != 3 || whole.len() > 3 || whole == "0"),
                "{name} is {:?}, whose {called} may mark thousands or decimals; write it with no {called}",
                shown()
            );
        }
        let value = text.replace(',', ".").parse().ok().filter(|value: &f64| value.is_finite());
        value.with_context(|| format!("{name} is {:?}; write {what}", shown()))
    }
}
