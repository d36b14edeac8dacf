//! What `berth what-if` says: the waits that some demand would have met at other capacities.

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde::Serialize;

use super::usage::time;
use crate::Name;
use crate::api::pool::{PoolSpec, Scope};
use crate::api::{MAX_TOKENS, Pool};
use crate::facts::catalogue::Catalogue;
use crate::history::archive::Archive;
use crate::history::demand::Recorded;
use crate::history::replay::{self, Demand, Run};
use crate::history::span::Span;
use crate::history::trace::Trace;
use crate::report::words::{counted, lasting};

const MOST_CAPACITIES: usize = 20;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WhatIf {
    /// This and the next three are `None` for a trace.
    pub pool: Option<Name>,
    /// Today's.
    pub capacity: Option<u32>,
    pub from: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub holds: usize,
    /// From the first of their arrivals to the last of their ends, had none waited.
    pub span_seconds: i64,
    pub made_up: bool,
    pub runs: Vec<Run>,
    pub findings: Vec<String>,
    pub left_out: Vec<String>,
}

/// As in `40,45,50`.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Capacities(Vec<u32>);

impl std::str::FromStr for Capacities {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let one = |part: &str| part.trim().parse().ok().filter(|capacity| (1..=MAX_TOKENS).contains(capacity));
        match text.split(',').map(one).collect::<Option<Vec<u32>>>() {
            Some(all) if all.len() <= MOST_CAPACITIES => Ok(Self(all)),
            Some(_) => Err(format!("give at most {MOST_CAPACITIES} capacities")),
            None => Err(format!("write whole numbers from 1 to {MAX_TOKENS}, with commas between, as in 40,45,50")),
        }
    }
}

impl TryFrom<String> for Capacities {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl WhatIf {
    pub fn of_trace(trace: &Trace, capacities: Capacities) -> Self {
        let mut left_out = vec![
            "Demand that is not in the trace, such as work that gave up.".into(),
            "What a trace does not say: nodes, selectors, shares, gangs and time limits. The order is priority, then arrival.".into(),
        ];
        left_out.extend(
            (trace.asking_nothing > 0).then(|| format!("{} with a count of 0.", counted(trace.asking_nothing, "row"))),
        );
        left_out.extend((trace.unknown > 0).then(|| {
            format!("{} with -1 for a time or a count, as a cancelled job has.", counted(trace.unknown, "row"))
        }));
        Self { left_out, ..Self::default() }.replayed(&trace.demand, &PoolSpec::default(), capacities)
    }

    pub fn of_pool(archive: &Archive, pool: &Pool, capacities: Capacities) -> Result<Self> {
        let (name, spec, from) = (&pool.metadata.name, &pool.spec, archive.detail_from());
        let (mut recorded, mut unfinished, mut bare) = (Recorded::since(from), 0, 0);
        let mut add = |span: &Span| {
            if span.pool == *name {
                bare += usize::from(span.asked > 0 && span.start >= from && span.terms.is_none() && !span.is_restored);
                recorded.add(span);
            }
        };
        archive.each_ended(&mut add)?;
        for span in archive.open() {
            unfinished += usize::from(span.pool == *name && span.asked > 0);
            add(&span);
        }
        let mut demand = recorded.in_order();
        if demand.iter().all(Demand::is_background) {
            bail!("no hold of pool {name} began in that period; try a longer --since, or replay a --trace");
        }
        let unmatched = drop_unmatched_selectors(&mut demand, spec);
        let left_out = [
            Some("Demand that gave up, still waits, or was never made because the wait was long.".to_owned()),
            Some("What history does not record: room on nodes, taints, and waits for other pools.".to_owned()),
            (unfinished > 0).then(|| format!("The rest of {} that had not ended.", counted(unfinished, "hold"))),
            (bare > 0 && !archive.is_made_up()).then(|| {
                format!(
                    "The gangs, selectors, bookings and own time limits of {}, recorded without them.",
                    counted(bare, "hold")
                )
            }),
            (unmatched > 0).then(|| {
                format!("The selectors of {}, which today's devices do not meet.", counted(unmatched, "hold"))
            }),
            (spec.scope == Scope::Node).then(|| "That each node has its own units: here they are all one lot.".into()),
            spec.preempts().then(|| "How long a hold that was in fact preempted would have lasted.".into()),
            spec.outside
                .as_ref()
                .map(|_| "Seats used outside: a capacity here is what is left for the cluster.".into()),
        ];
        let outline = Self {
            pool: Some(name.clone()),
            capacity: todays_capacity(pool),
            from: Some(time(from)),
            until: Some(time(archive.until - 1)),
            made_up: archive.is_made_up(),
            left_out: left_out.into_iter().flatten().chain(archive.caveats()).collect(),
            ..Self::default()
        };
        Ok(outline.replayed(&demand, spec, capacities))
    }

    fn replayed(self, demand: &[Demand], rules: &PoolSpec, Capacities(mut capacities): Capacities) -> Self {
        if capacities.is_empty() {
            // Around today's, or else up to the most that was ever wanted.
            let peak = || replay::peak(demand).clamp(1, MAX_TOKENS.into()) as u32;
            let (top, step) = self
                .capacity
                .map_or_else(|| (peak(), peak().div_ceil(8)), |now| (now + 3 * now.div_ceil(10), now.div_ceil(10)));
            capacities = (0..5).rev().filter_map(|steps| top.checked_sub(steps * step)).collect();
            capacities.retain(|capacity| (1..=MAX_TOKENS).contains(capacity));
        }
        let runs = Vec::from_iter(capacities.iter().map(|capacity| replay::run(demand, rules, *capacity)));
        let usual = self.capacity.or(capacities.first().copied()).unwrap_or(1);
        let known = runs.iter().find(|run| run.capacity == usual).cloned();
        let base = known.unwrap_or_else(|| replay::run(demand, rules, usual));
        let findings = runs.iter().filter(|run| run.capacity != usual).map(|run| finding(&base, run)).collect();
        let asks = || demand.iter().filter(|ask| !ask.is_background());
        let ends = asks().map(|ask| ask.arrival.saturating_add(ask.duration)).max();
        let span_seconds = ends.zip(asks().next()).map_or(0, |(end, first)| (end - first.arrival) / 1_000);
        Self { holds: asks().count(), span_seconds, runs, findings, ..self }
    }
}

/// Any unit then does for those asks. Returns how many they are.
fn drop_unmatched_selectors(demand: &mut [Demand], spec: &PoolSpec) -> usize {
    let catalogue = Catalogue::new(spec.clone().into());
    let is_met =
        |ask: &Demand| catalogue.select(&ask.selector).is_ok_and(|all| all.count_ones(..) >= ask.count as usize);
    let unmatched = demand.iter_mut().filter(|ask| !ask.selector.is_empty() && !is_met(ask));
    unmatched.fold(0, |count, ask| {
        ask.selector = Name::default();
        count + 1
    })
}

/// Without the seats that are used outside, or kept free for that.
fn todays_capacity(Pool { spec, status, .. }: &Pool) -> Option<u32> {
    let outside = spec.outside.as_ref().zip(status.outside.as_ref());
    let left = outside.and_then(|(spec, seats)| Some(seats.issued? - seats.used? - i64::from(spec.keep_free)));
    status.capacity.into_iter().chain(left).min()?.try_into().ok().filter(|capacity| *capacity > 0)
}

fn finding(base: &Run, run: &Run) -> String {
    let difference = run.capacity.abs_diff(base.capacity);
    let way = if run.capacity > base.capacity { "more" } else { "fewer" };
    let change = format!("{difference} {way} unit{} than {}", if difference == 1 { "" } else { "s" }, base.capacity);
    let effect = |what: &str, before: f64, after: f64| {
        let verb = if after < before { "cut" } else { "raise" };
        let [before, after] = [before, after].map(|seconds| lasting(seconds.round() as i64));
        (before != after).then(|| format!("{verb} the {what} wait from {before} to {after}"))
    };
    let effect = effect("95th-percentile", base.p95_wait_seconds, run.p95_wait_seconds)
        .or_else(|| effect("mean", base.mean_wait_seconds, run.mean_wait_seconds))
        .or_else(|| effect("longest", base.longest_wait_seconds, run.longest_wait_seconds))
        .unwrap_or_else(|| "hardly change the waits".into());
    let starts =
        match (run.never_start.saturating_sub(base.never_start), base.never_start.saturating_sub(run.never_start)) {
            (0, 0) => String::new(),
            (0, gained) => format!(", and let {} start at all", counted(gained, "large ask")),
            (lost, _) => format!(", but {} would never start", counted(lost, "large ask")),
        };
    format!("{change} would {effect}{starts}.")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn today_has_only_the_seats_that_desktops_leave() {
        let today = |issued: i64| {
            let spec = json!({"tokens": 200, "outside": {"server": "s", "feature": "f", "keepFree": 8}});
            let status = json!({"capacity": 200, "outside": {"issued": issued, "used": 40}});
            todays_capacity(&serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap())
        };
        assert_eq!([200, 900, 10].map(today), [Some(152), Some(200), None]);
    }

    #[test]
    fn a_finding_falls_back_on_the_mean() {
        let ask = Demand { duration: 60_000, count: 1, ..Demand::default() };
        let trace = Trace { demand: vec![ask; 4], ..Trace::default() };
        let report = WhatIf::of_trace(&trace, "2,3".parse().unwrap());
        assert_eq!(report.findings, ["1 more unit than 2 would cut the mean wait from 30s to 15s."]);
    }
}
