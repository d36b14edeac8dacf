//! The annotation `berth.dev/units`: a pod's asks, written as `matlab=1,solver=16`.

use std::collections::BTreeMap;

use crate::Name;
use crate::api::MAX_ASKS;
use crate::api::keys::{RESOURCE_PREFIX, UNITS, is_object_name};

/// Counts by pool.
pub type Units = BTreeMap<Name, u32>;

/// Room for the longest names and counts, and for spaces.
const LONGEST: usize = MAX_ASKS * 128;

pub fn parse(text: &str) -> Result<Units, String> {
    if text.len() > LONGEST {
        return Err(format!("{UNITS} may have at most {LONGEST} characters"));
    }
    let mut units = Units::new();
    for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let mistake = |cause: &str| format!("{UNITS} has {entry:?}, {cause}; write it as in \"matlab=1,solver=16\"");
        let (pool, count) = entry.split_once('=').ok_or_else(|| mistake("with no count"))?;
        let (pool, count) = (pool.trim(), count.trim());
        if pool.starts_with(RESOURCE_PREFIX) {
            return Err(mistake("with a prefix"));
        } else if !is_object_name(pool) {
            return Err(mistake("which names no pool"));
        }
        let count = count.parse().ok().filter(|_| !count.starts_with('+'));
        let count = count.ok_or_else(|| mistake("whose count is not a plain whole number"))?;
        if units.insert(pool.into(), count).is_some() {
            return Err(mistake("whose pool is there twice"));
        }
    }
    Ok(units)
}

pub fn spell(units: &[(Name, u32)]) -> String {
    units.iter().map(|(pool, count)| format!("{pool}={count}")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spaces_and_line_ends_do_not_matter() {
        for text in ["a=1,b=16", " b = 16 ,\r\n a=1,\n"] {
            assert_eq!(spell(&Vec::from_iter(parse(text).unwrap())), "a=1,b=16");
        }
    }

    #[test]
    fn a_mistake_is_named() {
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
            (&"a".repeat(LONGEST + 1), "at most"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
