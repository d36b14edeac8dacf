//! Reads `rlmutil rlmstat -a`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use super::tally::{Checkout, Licence, Positions, Tally};
use super::{cut_off, failed, fields, lines, pattern, quote};

static SECTION: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(\S+) (?:license |ISV )?(pool|usage|server)?\s*status on (\S+)(?: \(port (\d+)\))?"));
static POOL: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(\S+) v[^\s,:]+(?:,.*)?$"));
static FIELD: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:^|, )(?:# )?(\w+): (\S*[^\s,])"));
static CHECKOUT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(\S+) v[^:]+: (.+)@(\S+) (\d+)/\d+ at "));
static STOPPED: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(\S+) -?\d+ No \d+$"));
static FAILURE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^Error connecting to"));

pub fn read(text: &str) -> Result<Tally> {
    let mut tally = Tally::default();
    tally.rows_share_seats = true;
    let (mut section, mut server, mut positions) = ("", 0, Positions::default());
    let mut servers = BTreeMap::new();
    // A pool whose counts are on the next line.
    let mut opened: Option<String> = None;
    // A full report follows an ISV's busy pools with their users, which shows that no pool is missing.
    let (mut is_full, mut owes_users) = (false, false);
    for line in lines(text) {
        if let Some(product) = opened.take() {
            match counts(line) {
                Some(licence) => {
                    owes_users |= is_full && licence.in_use > licence.reserved;
                    tally.add(&product, format!("{server} {}", positions.next(&product)), licence);
                }
                None if line.contains("UNCOUNTED") => tally.uncounted(&product),
                None => tally.unreadable(&product, line),
            }
        }
        if FAILURE.is_match(line) {
            return Err(failed(line));
        } else if let Some([isv, kind, host, port]) = fields(&SECTION, line) {
            let next = servers.len();
            server = *servers.entry((isv, host.to_lowercase(), port)).or_insert(next);
            (section, positions, owes_users) = (kind, Positions::default(), false);
            is_full |= kind == "server";
        } else if section == "pool" {
            // RLM ignores the case of names.
            opened = fields(&POOL, line).map(|[product]| product.to_lowercase());
        } else if section == "usage" {
            if let Some([product, user, host, seats]) = fields(&CHECKOUT, line) {
                tally.add_checkout(&product.to_lowercase(), Checkout::new(user, host, seats.parse().unwrap_or(0)));
            }
        } else if let Some([isv]) = fields(&STOPPED, line) {
            tally.gap = Some(format!("the ISV server {} is not running", quote(isv)));
        }
    }
    if let Some(product) = opened {
        return Err(cut_off(format_args!("it ends before the counts of {}", quote(&product))));
    }
    if owes_users {
        return Err(cut_off("it ends before the users of its pools, which `rlmstat -a` lists"));
    }
    if let Some(gap) = tally.gap.as_ref().filter(|_| tally.is_empty()) {
        bail!("{gap}; start it");
    }
    Ok(tally)
}

/// By name, since the fields vary with the version and the licence.
fn counts(line: &str) -> Option<Licence> {
    let named: BTreeMap<_, _> = FIELD.captures_iter(line).map(|found| found.extract().1.into()).collect();
    let mut licence = Licence::parse(named.get("count")?, named.get("inuse")?)?;
    licence.reserved = named.get("reservations").or(named.get("res")).map_or(Some(0), |seats| seats.parse().ok())?;
    licence.in_use = licence.in_use.saturating_add(licence.reserved);
    Some(licence)
}
