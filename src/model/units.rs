//! The annotation `berth.dev/units`: a pod's asks, written as `hspice=1|hspice-mp=2,verdi=1`.

use std::collections::BTreeMap;

use crate::Name;
use crate::api::MAX_ASKS;
use crate::api::keys::{RESOURCE_PREFIX, UNITS, is_object_name};

/// Counts by pool.
pub type Units = BTreeMap<Name, u32>;

/// Asks of which one is to be met, the preferred one first.
pub type Alternatives = Vec<(Name, u32)>;

/// Room for the longest names and counts, and for spaces.
const LONGEST: usize = MAX_ASKS * 128;
/// The planner tries each way of choosing among a request's alternatives.
pub const MOST_WAYS: usize = 16;

/// No pool is there twice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Written {
    pub plain: Units,
    pub groups: Vec<Alternatives>,
}

impl Written {
    pub fn is_an_alternative(&self, pool: &str) -> bool {
        self.groups.iter().flatten().any(|(each, _)| each == pool)
    }

    /// Every ask, whether or not it is an alternative.
    pub fn all(&self) -> impl Iterator<Item = (Name, u32)> {
        self.plain.clone().into_iter().chain(self.groups.concat())
    }

    /// Each way of taking one ask from every group, the preferred one first.
    pub fn choices(&self) -> Vec<Vec<(Name, u32)>> {
        self.groups.iter().fold(vec![Vec::new()], |so_far, group| {
            let extended = |choice: &Vec<_>| {
                Vec::from_iter(group.iter().map(|ask| [&choice[..], std::slice::from_ref(ask)].concat()))
            };
            so_far.iter().flat_map(extended).collect()
        })
    }
}

impl std::fmt::Display for Written {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let ask = |pool: &Name, count: &u32| format!("{pool}={count}");
        let groups = self
            .groups
            .iter()
            .map(|group| Vec::from_iter(group.iter().map(|(pool, count)| ask(pool, count))).join("|"));
        formatter
            .write_str(&Vec::from_iter(groups.chain(self.plain.iter().map(|(pool, count)| ask(pool, count)))).join(","))
    }
}

/// The pools of one choice, as the annotation `berth.dev/chosen` has them.
pub fn name_of(choice: &[(Name, u32)]) -> Name {
    Vec::from_iter(choice.iter().map(|(pool, _)| pool.as_str())).join(",").into()
}

pub fn parse(text: &str) -> Result<Written, String> {
    parse_as(UNITS, text)
}

/// Its errors call the text `subject`.
pub fn parse_as(subject: &str, text: &str) -> Result<Written, String> {
    if text.len() > LONGEST {
        return Err(format!("{subject} may have at most {LONGEST} characters"));
    }
    let (mut written, mut pools, mut ways) = (Written::default(), std::collections::BTreeSet::new(), 1);
    for (entry, place) in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()).zip(1..) {
        let example = if entry.contains('|') { "hspice=1|hspice-mp=2,verdi=1" } else { "matlab=1,solver=16" };
        let mut group = Alternatives::new();
        for ask in entry.split('|').map(str::trim) {
            let mistake = |cause| {
                let shown = String::from_iter(if ask.is_empty() { entry } else { ask }.chars().take(100));
                format!("{subject} has {shown:?} in entry {place}, {cause}; write it as in {example:?}")
            };
            let (pool, count) = parse_ask(ask).map_err(mistake)?;
            if !pools.insert(pool.clone()) {
                return Err(mistake("whose pool is there twice"));
            } else if count == 0 && entry.contains('|') {
                return Err(mistake("an alternative that asks for nothing"));
            }
            group.push((pool, count));
        }
        ways *= group.len();
        if ways > MOST_WAYS {
            return Err(format!(
                "with entry {place}, {subject} can be met in {ways} ways, and the limit is {MOST_WAYS}; list fewer alternatives"
            ));
        }
        if group.len() == 1 { written.plain.extend(group) } else { written.groups.push(group) }
    }
    Ok(written)
}

fn parse_ask(ask: &str) -> Result<(Name, u32), &'static str> {
    let missing = if ask.is_empty() { "with nothing on one side of a bar" } else { "with no count" };
    let (pool, count) = ask.split_once('=').map(|(pool, count)| (pool.trim(), count.trim())).ok_or(missing)?;
    if pool.starts_with(RESOURCE_PREFIX) {
        return Err("with a prefix");
    } else if !is_object_name(pool) {
        return Err("which names no pool");
    }
    let count = count.parse().ok().filter(|_| !count.starts_with('+'));
    Ok((pool.into(), count.ok_or("whose count is not a plain whole number")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spaces_and_line_ends_do_not_matter() {
        for text in ["d=2|c=1,a=1,b=16", " b = 16 ,\r\n d=2 |\n c=1, a=1,\n"] {
            assert_eq!(parse(text).unwrap().to_string(), "d=2|c=1,a=1,b=16");
        }
    }

    #[test]
    fn an_earlier_groups_preference_counts_for_more() {
        let choices = parse("b=1|a=2,x=1,d=1|c=1").unwrap().choices();
        assert_eq!(Vec::from_iter(choices.iter().map(|choice| name_of(choice))), ["b,d", "b,c", "a,d", "a,c"]);
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (text, cause) in [
            ("a", "no count"),
            ("a: 1", "no count"),
            ("a=1;b=2", "whole number"),
            ("a=-1", "whole number"),
            ("a=1k", "whole number"),
            ("a=99999999999", "whole number"),
            ("berth.dev/a=1", "prefix"),
            ("A=1", "names no pool"),
            ("=1", "names no pool"),
            ("a=1,a=1", "twice"),
            ("a=1|a=2", "twice"),
            ("a=1,b=1|a=2", "\"a=2\" in entry 2, whose pool is there twice"),
            ("a|b=1", "\"a\" in entry 1, with no count; write it as in \"hspice=1|"),
            ("a=1||b=1", "one side of a bar"),
            ("a=1|b=0", "asks for nothing"),
            ("a=1|b=1|c=1,d=1|e=1|f=1,g=1|h=1", "with entry 3, berth.dev/units can be met in 18 ways"),
            (&"a".repeat(LONGEST + 1), "at most"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
