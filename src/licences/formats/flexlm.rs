//! Reads `lmutil lmstat -a`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use super::tally::{Checkout, Licence, Tally, sum};
use super::{cut_off, failed, fields, lines, pattern, quote};

static HEADING: LazyLock<Regex> = LazyLock::new(|| pattern(r"^Users of (.+?):(?: (.*))?$"));
static SUMMARY: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\(Total of (\d+) licenses? issued; Total of (\d+) licenses? in use\)"));
/// A queued request has no `start`.
static CHECKOUT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(\S+) (\S+)(?: .*)? \(v[^)]*\) \(\S+ \d+\), start \w+ [\d/]+ [\d:]+(.*)$"));
static TOKENS: LazyLock<Regex> = LazyLock::new(|| pattern(r", (\d+) licenses?"));
static RESERVATION: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(\d+) RESERVATIONs? for \w+ (\S+)"));
static SERVER: LazyLock<Regex> = LazyLock::new(|| pattern(r"^License server status: (.+)$"));
static DAEMONS: LazyLock<Regex> = LazyLock::new(|| pattern(r"^Vendor daemon status"));
static DAEMON_UP: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(\S+): UP(?: |$)"));
static DAEMON_DOWN: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\S+: .*(?:daemon is down|\(-\d+,\d+)"));
static FAILURE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?:Error getting status|lmgrd is not running)"));
static NOT_SERVED: LazyLock<Regex> = LazyLock::new(|| pattern(r"unsupported by licensed server|No such feature"));

/// A summary whose rows are still being read.
struct Section<'a> {
    feature: &'a str,
    key: String,
    licence: Licence,
    own_reserved: u64,
    borrowed: u64,
}

pub fn read(text: &str, own_reservations: &[String]) -> Result<Tally> {
    let mut tally = Tally::default();
    let mut sections: Vec<Section> = Vec::new();
    let (mut servers, mut daemons) = (BTreeMap::new(), BTreeMap::new());
    let (mut server, mut daemon, mut in_section) = (0, 0, false);
    // A server whose members are being listed. One member of a triad may be down in a good report.
    let mut unanswered = None;
    for line in lines(text) {
        if let Some([feature, rest]) = fields(&HEADING, line) {
            let licence = fields(&SUMMARY, rest).and_then(|[issued, in_use]| Licence::parse(issued, in_use));
            (in_section, unanswered) = (licence.is_some(), None);
            let key = format!("{server} {daemon}");
            match licence {
                Some(licence) => sections.push(Section { feature, key, licence, own_reserved: 0, borrowed: 0 }),
                None if rest.starts_with("(Uncounted") => tally.uncounted(feature),
                None if NOT_SERVED.is_match(rest) => tally.not_served(feature, rest),
                None => tally.unreadable(feature, rest),
            }
        } else if let Some([address]) = fields(&SERVER, line) {
            if let Some(earlier) = unanswered.replace(address) {
                bail!("the server {} did not answer; start it, or leave it out of the command", quote(earlier));
            }
            // A triad is one server, in whatever order its members are named.
            let members: BTreeSet<_> = address.split(',').map(|member| member.trim().to_lowercase()).collect();
            (server, daemon, in_section) = (number(&mut servers, members), 0, false);
        } else if DAEMONS.is_match(line) {
            unanswered = None;
        } else if let Some([name]) = fields(&DAEMON_UP, line) {
            (daemon, in_section) = (number(&mut daemons, name), false);
        } else if FAILURE.is_match(line) {
            return Err(failed(line));
        } else if unanswered.is_none() && DAEMON_DOWN.is_match(line) && !line.starts_with("vendor_string") {
            bail!("a vendor daemon is down: {}; start it, or ask for another alone with -S VENDOR", quote(line));
        } else if let Some(section) = sections.last_mut().filter(|_| in_section) {
            section.add_row(line, own_reservations);
        }
    }
    if let Some(address) = unanswered.filter(|_| !sections.is_empty()) {
        return Err(cut_off(format_args!("it has nothing from the server {}", quote(address))));
    }
    sections.into_iter().for_each(|section| section.close(&mut tally));
    Ok(tally)
}

/// The same number for the same name, from 1.
fn number<T: Ord>(known: &mut BTreeMap<T, usize>, name: T) -> usize {
    let next = known.len() + 1;
    *known.entry(name).or_insert(next)
}

impl Section<'_> {
    fn add_row(&mut self, line: &str, own_reservations: &[String]) {
        if let Some([seats, holder]) = fields(&RESERVATION, line) {
            let is_own = own_reservations.iter().any(|own| own == holder);
            let total = if is_own { &mut self.own_reserved } else { &mut self.licence.reserved };
            *total = total.saturating_add(seats.parse().unwrap_or(0));
        } else if let Some([user, host, tail]) = fields(&CHECKOUT, line) {
            let seats = fields(&TOKENS, tail).and_then(|[seats]| seats.parse().ok()).unwrap_or(1);
            if user == "ACTIVATED" {
                self.borrowed = self.borrowed.saturating_add(seats);
            } else {
                // A user name with spaces gives a wrong host, whose seats then count as outside.
                self.licence.checkouts.push(Checkout::new(user, host, seats));
            }
        }
    }

    fn close(self, tally: &mut Tally) {
        let Self { feature, key, mut licence, own_reserved, borrowed } = self;
        // In case a server leaves reservations out of its summary, no seat with another row is taken off.
        let others = sum(licence.checkouts.iter().map(|row| row.seats).chain([licence.reserved, borrowed]));
        licence.in_use -= own_reserved.min(licence.in_use.saturating_sub(others));
        tally.add(feature, key, licence);
    }
}
