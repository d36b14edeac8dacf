//! Numbers and times, as people say them.

use jiff::Timestamp;

use crate::Name;

pub fn counted(count: impl TryInto<i64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(i64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn ordinal(number: usize) -> String {
    let suffix = match (number % 100, number % 10) {
        (11..=13, _) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        (_, 3) => "rd",
        _ => "th",
    };
    format!("{number}{suffix}")
}

/// The time between, in at most two units. Never negative, since clocks differ.
pub fn span(from: Timestamp, to: Timestamp) -> String {
    lasting(to.duration_since(from).as_secs())
}

pub fn lasting(seconds: i64) -> String {
    let pair = |large: i64, unit: &str, small: i64, small_unit: &str| match small {
        1.. if large < 10 => format!("{large}{unit}{small}{small_unit}"),
        _ => format!("{large}{unit}"),
    };
    match seconds.max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3_600 => pair(seconds / 60, "m", seconds % 60, "s"),
        seconds @ ..86_400 => pair(seconds / 3_600, "h", seconds / 60 % 60, "m"),
        seconds => pair(seconds / 86_400, "d", seconds / 3_600 % 24, "h"),
    }
}

/// `in 5m`, or how late it is.
pub fn due(at: Timestamp, now: Timestamp) -> String {
    match at.duration_since(now).as_secs() {
        1.. => format!("in {}", span(now, at)),
        -5..=0 => "now".into(),
        _ => format!("{} overdue", span(at, now)),
    }
}

/// `a, b and c`.
pub fn all_of(names: impl IntoIterator<Item = String>) -> String {
    match names.into_iter().collect::<Vec<_>>().as_slice() {
        [] => String::new(),
        [only] => only.clone(),
        [most @ .., last] => format!("{} and {last}", most.join(", ")),
    }
}

/// The first three, and how many more there are.
pub fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let mut names: Vec<String> = names.into_iter().collect();
    if names.len() > 3 {
        let more = names.drain(3..).count();
        names.push(format!("{more} more"));
    }
    all_of(names)
}

pub fn capitalised(sentence: &str) -> String {
    let mut letters = sentence.chars();
    letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters).collect()
}

/// `device 0` or `devices 0-3`.
pub fn named_devices(names: &[Name]) -> String {
    format!("device{} {}", if names.len() == 1 { "" } else { "s" }, devices(names))
}

/// Sorted device names, with runs of numbers as `0-3`.
pub fn devices(names: &[Name]) -> String {
    let follows = |a: &Name, b: &Name| a.parse::<u32>().is_ok_and(|a| (u64::from(a) + 1).to_string() == *b);
    let runs = names.chunk_by(follows).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.join(","),
    });
    runs.collect::<Vec<_>>().join(",")
}

pub fn qualified(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.into() } else { format!("{namespace}/{name}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_as_people_say_it() {
        let after = |seconds| span(Timestamp::UNIX_EPOCH, Timestamp::from_second(seconds).unwrap());
        assert_eq!([-3, 59, 60, 61, 725, 3_900, 90_000].map(after), ["0s", "59s", "1m", "1m1s", "12m", "1h5m", "1d1h"]);
        assert_eq!([1, 2, 3, 11, 21, 112].map(ordinal), ["1st", "2nd", "3rd", "11th", "21st", "112th"]);
        assert_eq!(devices(&["0", "1", "2", "4", "5", "rig"].map(Name::from)), "0-2,4,5,rig");
        assert_eq!(some_of(["a", "b", "c", "d"].map(String::from)), "a, b, c and 1 more");
    }
}
