//! A trace's times and lengths, in the ways that logs and spreadsheets write them. Results are in seconds.

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo, Timestamp};

/// What a column's plain numbers count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Milliseconds,
    Seconds,
    Minutes,
    Hours,
    Days,
}

/// How a time is written. Those of one column must be alike, or they have no common start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notation {
    /// From any start.
    Elapsed,
    /// Taken to be in UTC.
    LocalDate,
    ZonedDate,
}

impl Unit {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "ms" | "millisecond" | "milliseconds" => Self::Milliseconds,
            "s" | "sec" | "secs" | "second" | "seconds" => Self::Seconds,
            "m" | "min" | "mins" | "minute" | "minutes" => Self::Minutes,
            "h" | "hr" | "hrs" | "hour" | "hours" => Self::Hours,
            "d" | "day" | "days" => Self::Days,
            _ => return None,
        })
    }

    pub fn seconds(self) -> f64 {
        match self {
            Self::Milliseconds => 0.001,
            Self::Seconds => 1.0,
            Self::Minutes => 60.0,
            Self::Hours => 3_600.0,
            Self::Days => 86_400.0,
        }
    }
}

/// With the year first. In any other order, day and month cannot be told apart.
pub fn date(text: &str) -> Option<(f64, Notation)> {
    let (year, rest) = text.split_at_checked(4)?;
    if !year.bytes().all(|byte| byte.is_ascii_digit()) || !rest.starts_with(['-', '/']) {
        return None;
    }
    let text = text.replacen('/', "-", 2).replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
    let local = || {
        let unpadded =
            ["%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M"].iter().map(|format| DateTime::strptime(format, &text));
        TimeZone::UTC.to_timestamp([text.parse()].into_iter().chain(unpadded).flatten().next()?).ok()
    };
    let zoned = text.parse::<Timestamp>().ok().map(|time| (time, Notation::ZonedDate));
    let (time, notation) = zoned.or_else(|| Some((local()?, Notation::LocalDate)))?;
    Some((time.as_millisecond() as f64 / 1_000.0, notation))
}

/// As in `1:30:00`, Slurm's `2-01:30:00`, `1h30m` or `PT1H30M`.
pub fn length(text: &str) -> Option<f64> {
    // Most traces have only numbers, and a failed parse is slow.
    text.parse::<f64>().err()?;
    let (days, rest) = text.split_once('-').filter(|(days, _)| !days.is_empty()).unwrap_or(("0", text));
    let rest = rest.parse::<Span>().ok()?.total((jiff::Unit::Second, SpanRelativeTo::days_are_24_hours())).ok()?;
    Some(f64::from(days.parse::<u16>().ok()?) * Unit::Days.seconds() + rest)
}
