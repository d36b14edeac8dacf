//! Builds the timelines: the facts' holds and bookings, with a schedule laid over them.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::hash::BuildHasher;
use std::rc::Rc;

use jiff::Timestamp;

use super::schedule::{Account, Schedule};
use super::timeline::{Held, Length, NEVER, Span, Supply, Timeline, end_of};
use crate::Name;
use crate::api::loan::RECALL_NOTICE;
use crate::facts::Facts;
use crate::facts::bookings::Booking;
use crate::facts::holds::HoldEntry;
use crate::facts::pool::PoolEntry;
use crate::facts::taints::Maintenance;
use crate::facts::time_limits::later;
use crate::hash::{HashMap, HashSet};

/// A unit that is this many seconds late in coming back may not come at all.
const OVERDUE: u32 = 60;
/// Recent lengths are a small sample, whose error does not average out along the line. So seeds 1 and 2 draw this much
/// more often from its short end and its long end, 3 and 4 twice as much, and so on.
const LEAN: f64 = 1.0 / 64.0;

/// How long holds last. By default that is as long as their time limits allow.
#[derive(Default)]
pub struct Lengths<'a> {
    /// With a seed, each lasts as long as some recent one did, within its limit.
    pub seed: Option<u64>,
    /// The UIDs of holders that are about to be evicted.
    pub evicted: Option<&'a HashSet<Name>>,
    /// For outlooks that differ only in their seeds, so that they visit each Hold once between them.
    pub shared: Option<&'a KnownHolds>,
}

const BY_LIMITS: &Lengths = &Lengths { seed: None, evicted: None, shared: None };

/// By pool, and then by timeline.
#[derive(Default)]
pub struct KnownHolds(RefCell<HashMap<Name, HashMap<Account, Vec<KnownHold>>>>);

/// What can be said of a Hold with no guess at its length.
#[derive(Clone)]
struct KnownHold {
    held: Held,
    /// The holder's UID, if a forecast is to guess when it ends.
    running: Option<Name>,
}

/// The facts at one moment, and what is set aside.
pub struct Outlook<'a> {
    pub facts: &'a Facts,
    pub now: Timestamp,
    pub schedule: Cow<'a, Schedule>,
    lengths: &'a Lengths<'a>,
    pools: RefCell<HashMap<&'a Name, Rc<PoolOutlook<'a>>>>,
}

/// One pool's holds and bookings, each by timeline, and worked out once they are needed.
pub struct PoolOutlook<'a> {
    pub entry: &'a PoolEntry,
    facts: &'a Facts,
    now: Timestamp,
    lengths: &'a Lengths<'a>,
    held: OnceCell<HashMap<Account, Vec<Held>>>,
    booked: OnceCell<Vec<Span>>,
    booked_by_team: OnceCell<HashMap<Name, Vec<Span>>>,
}

/// What one of a pool's timelines has now.
pub struct TimelineStock<'o> {
    pool: &'o PoolOutlook<'o>,
    account: &'o Account,
}

impl<'a> Outlook<'a> {
    pub fn new(facts: &'a Facts, schedule: Cow<'a, Schedule>, now: Timestamp) -> Self {
        Self { facts, now, schedule, lengths: BY_LIMITS, pools: RefCell::default() }
    }

    /// As if nothing were set aside for anyone.
    pub fn unplanned(facts: &'a Facts, now: Timestamp) -> Self {
        Self::new(facts, Cow::Owned(Schedule::default()), now)
    }

    pub(super) fn given(self, lengths: &'a Lengths<'a>) -> Self {
        Self { lengths, ..self }
    }

    pub fn pool(&self, entry: &'a PoolEntry) -> Rc<PoolOutlook<'a>> {
        let Self { facts, now, lengths, .. } = *self;
        let (held, booked, booked_by_team) = Default::default();
        let new = || Rc::new(PoolOutlook { entry, facts, now, lengths, held, booked, booked_by_team });
        self.pools.borrow_mut().entry(&entry.meta.name).or_insert_with(new).clone()
    }

    /// As it is seen by one whose own spans are those for which `is_own` holds.
    pub fn timeline<'o>(
        &'o self,
        pool: &'o PoolOutlook<'o>,
        account: &'o Account,
        is_own: impl Fn(&Name) -> bool,
    ) -> Timeline<'o, TimelineStock<'o>> {
        let planned = self.schedule.spans(&pool.entry.meta.name, account);
        // A booking whose turn it is would count twice.
        let has_begun =
            |booking: &Span| booking.from <= self.now && planned.iter().any(|span| span.owner == booking.owner);
        let (mut own, mut booked) = (Vec::new(), Vec::with_capacity(pool.booked(account).len()));
        for booking in pool.booked(account).iter().filter(|booking| !has_begun(booking)) {
            if is_own(&booking.owner) { &mut own } else { &mut booked }.push(booking);
        }
        own.extend(planned.iter().filter(|span| is_own(&span.owner)));
        let planned = planned.iter().filter(|span| !is_own(&span.owner)).collect();
        Timeline { now: self.now, supply: TimelineStock { pool, account }, booked, planned, own }
    }

    /// What the team holds and has set aside, less what it is about to give back.
    pub fn used_by(&self, pool: &PoolEntry, team: &Name) -> i64 {
        let spans = self.schedule.spans(&pool.meta.name, &Account::Team(team.clone())).iter();
        pool.usage.used_by(team) + spans.filter(|span| span.from <= self.now).map(|span| span.count).sum::<i64>()
    }
}

impl<'a> PoolOutlook<'a> {
    /// The timelines on which the Hold counts.
    pub fn accounts_of(&self, hold: &HoldEntry) -> Vec<Account> {
        let domain = Account::Domain(self.entry.usage.domain(&hold.spec.node_name).into());
        let teams =
            if self.entry.spec.tells_teams_apart() { self.entry.usage.teams_of(&hold.spec) } else { Vec::new() };
        std::iter::once(domain).chain(teams.into_iter().map(|team| Account::Team(team.clone()))).collect()
    }

    pub fn held(&self, hold: &HoldEntry) -> Held {
        self.with_expected_end(&self.known(hold))
    }

    fn with_expected_end(&self, KnownHold { held, running }: &KnownHold) -> Held {
        let held_for = (self.now.as_second() - held.since.as_second()).max(0) as u32;
        let expected = running.as_ref().and_then(|holder| self.expected(holder, held_for));
        Held { until: end_of(self.now, expected.map(|seconds| seconds.max(1))).min(held.until), ..*held }
    }

    fn known(&self, hold: &HoldEntry) -> KnownHold {
        let Self { entry, facts, now, lengths, .. } = *self;
        let (spec, usage) = (&hold.spec, &entry.usage);
        let users = facts.users_of(spec);
        let first_user = users.iter().filter_map(|pod| facts.pods.get(&pod.uid)?.served_at()).min();
        let since = hold.created.max(first_user.map(|since| since.time())).unwrap_or(now);
        let by_limits = facts.free_by(entry, spec, now).filter(|until| later(*until, OVERDUE) > now).unwrap_or(NEVER);
        let is_evicted = |evicted: &HashSet<Name>| {
            evicted.contains(&spec.holder.uid) || users.iter().any(|pod| evicted.contains(&pod.uid))
        };
        // Only a running pod ends by itself.
        let is_running = || !spec.is_resting() && !facts.outlives_its_pods(spec) && !facts.is_lost(&spec.node_name);
        let gone_in = lengths.evicted.is_some_and(is_evicted).then(|| {
            let graces = users.iter().filter_map(|pod| Some(facts.pods.get(&pod.uid)?.shape.grace_seconds));
            let notice = if facts.outlives_its_pods(spec) { RECALL_NOTICE } else { 0 };
            graces.max().unwrap_or(0).saturating_add(notice + entry.spec.turnaround())
        });
        let held = Held {
            since,
            until: end_of(now, gone_in).min(by_limits).max(later(now, 1)),
            count: spec.units(),
            unit: usage.inventory.number(usage.domain(&spec.node_name), &spec.device).filter(|_| !entry.spec.unlimited),
            holders: users.len(),
        };
        let is_guessed = lengths.seed.is_some() && gone_in.is_none() && is_running();
        KnownHold { held, running: is_guessed.then(|| spec.holder.uid.clone()) }
    }

    fn known_by_account(&self) -> HashMap<Account, Vec<KnownHold>> {
        let (facts, name) = (self.facts, &self.entry.meta.name);
        let uncounted = Vec::from_iter(facts.uncounted.charges(name).map(|(_, spec)| HoldEntry::unwritten(spec)));
        let endless =
            |hold| KnownHold { held: Held { since: self.now, until: NEVER, ..self.held(hold) }, running: None };
        let counted = facts.holds.of_pool(name).map(|(_, hold)| (hold, self.known(hold)));
        let mut all: HashMap<Account, Vec<KnownHold>> = HashMap::default();
        for (hold, known) in counted.chain(uncounted.iter().map(|hold| (hold, endless(hold)))) {
            self.accounts_of(hold).into_iter().for_each(|account| all.entry(account).or_default().push(known.clone()));
        }
        // Each search for a gap sorts by unit, which is quick if they come in order.
        all.values_mut().for_each(|holds| holds.sort_unstable_by_key(|hold| hold.held.unit));
        all
    }

    fn held_by_account(&self) -> HashMap<Account, Vec<Held>> {
        let own = KnownHolds::default();
        let mut pools = self.lengths.shared.unwrap_or(&own).0.borrow_mut();
        let known = pools.entry(self.entry.meta.name.clone()).or_insert_with(|| self.known_by_account());
        let expected = |holds: &[KnownHold]| holds.iter().map(|hold| self.with_expected_end(hold)).collect();
        known.iter().map(|(account, holds)| (account.clone(), expected(holds))).collect()
    }

    /// For a forecast: how much longer units stay away whose owner has had them for this many seconds.
    pub fn expected(&self, owner: &str, held_for: u32) -> Length {
        let (seed, recent) = (self.lengths.seed?, self.facts.recent_hold_seconds(self.entry));
        let draw = foldhash::quality::FixedState::with_seed(seed).hash_one(owner);
        let lean = seed.div_ceil(2) as f64 * if seed.is_multiple_of(2) { LEAN } else { -LEAN };
        let pick = |count: usize| (((draw as f64 / u64::MAX as f64 + lean) * count as f64) as usize).min(count - 1);
        let left = match &recent[recent.partition_point(|length| *length < held_for)..] {
            _ if recent.is_empty() => return None,
            // It has outlasted them all, and may last as long again.
            [] => (draw % (u64::from(held_for) + 1)) as u32,
            longer => longer[pick(longer.len())] - held_for,
        };
        Some(left.saturating_add(self.entry.spec.release_delay_seconds))
    }

    fn booked(&self, account: &Account) -> &[Span] {
        let bookings = || self.facts.bookings(self.entry, self.now);
        let all = self.booked.get_or_init(|| bookings().map(|booking| self.span_of(booking)).collect());
        let by_team = || {
            let mut spans: HashMap<Name, Vec<Span>> = HashMap::default();
            for (booking, span) in bookings().zip(all) {
                for team in self.entry.spec.lineage(&booking.claim.metadata.namespace) {
                    spans.entry(team.clone()).or_default().push(Span { units: Vec::new(), ..span.clone() });
                }
            }
            spans
        };
        match account {
            Account::Domain(node) if node.is_empty() => all,
            Account::Team(team) if self.entry.spec.tells_teams_apart() => {
                self.booked_by_team.get_or_init(by_team).get(team).map_or(&[], Vec::as_slice)
            }
            _ => &[],
        }
    }

    fn span_of(&self, Booking { claim, start, end }: Booking) -> Span {
        let numbers = claim.status.booked_devices.iter().filter_map(|unit| self.entry.usage.inventory.number("", unit));
        Span {
            owner: claim.metadata.uid.clone(),
            from: start,
            until: end,
            count: claim.spec.count.into(),
            units: numbers.collect(),
        }
    }
}

impl Supply for TimelineStock<'_> {
    fn free(&self) -> Option<i64> {
        let entry @ PoolEntry { spec, usage, .. } = self.pool.entry;
        match self.account {
            Account::Domain(domain) => {
                let closes_whole = |each: &Maintenance| each.taint.device.is_empty() && each.selection.is_none();
                let is_counted = !entry.has_numbers()
                    || usage.ceiling.is_some()
                    || usage.has_leftovers(domain)
                    || entry.maintenance.iter().any(closes_whole);
                is_counted.then(|| usage.free(domain, &[]))
            }
            Account::Team(team) => Some(i64::from(spec.limit_for(team)?) - usage.used_by(team)),
            Account::Claim(_) => None,
        }
    }

    fn untaken(&self) -> Option<impl Iterator<Item = u32>> {
        let Account::Domain(domain) = self.account else { return None };
        self.pool.entry.has_numbers().then(|| self.pool.entry.usage.untaken(domain))
    }

    fn is_taken(&self, unit: u32) -> bool {
        matches!(self.account, Account::Domain(domain) if self.pool.entry.usage.is_taken(domain, unit))
    }

    fn held(&self) -> &[Held] {
        let by_account = self.pool.held.get_or_init(|| self.pool.held_by_account());
        by_account.get(self.account).map_or(&[], Vec::as_slice)
    }
}
