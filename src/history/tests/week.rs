//! A made-up week of 15,000 jobs in 30 teams, played through the planner, a plain queue and EASY backfill.

use serde_json::json;

use crate::Name;
use crate::api::pool::PoolSpec;
use crate::api::team::Tree;
use crate::history::replay::{Demand, starts};

const JOBS: usize = 15_000;
const TEAMS: usize = 30;
const CAPACITY: u32 = 128;
const WEEK: i64 = 7 * 86_400_000;
const SIZES: [u32; 4] = [1, 4, 16, 64];

/// They ask for about 97% of the pool. Each has a time limit of up to three times its length.
fn jobs() -> Vec<Demand> {
    let seed = std::env::var("BERTH_WEEK_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut job = |_| {
        let count = SIZES[[70, 92, 99]
            .iter()
            .filter({
                let drawn = random.u8(..100);
                move |step| drawn >= **step
            })
            .count()];
        let seconds = (60.0 * 120_f64.powf(random.f64())) as i64;
        let limit = Some((seconds as f64 * (1.0 + 2.0 * random.f64())) as u32 + 1);
        let namespace = random.usize(..TEAMS).to_string().into();
        Demand {
            arrival: random.i64(0..WEEK / 1_000) * 1_000,
            duration: seconds * 1_000,
            count,
            namespace,
            limit,
            ..Demand::default()
        }
    };
    let mut jobs = Vec::from_iter((0..JOBS).map(&mut job));
    jobs.sort_by_key(|job| job.arrival);
    jobs
}

/// First come, first served. With `backfills`, a job may pass if it does not delay the first in line.
fn textbook(jobs: &[Demand], backfills: bool) -> Vec<Option<i64>> {
    let (mut starts, mut line, mut running) =
        (vec![None; jobs.len()], Vec::<usize>::new(), Vec::<(i64, i64, u32)>::new());
    let mut arrivals = (0..jobs.len()).peekable();
    while let Some(now) =
        arrivals.peek().map(|at| jobs[*at].arrival).into_iter().chain(running.iter().map(|job| job.0)).min()
    {
        running.retain(|(end, ..)| *end > now);
        line.extend(std::iter::from_fn(|| arrivals.next_if(|at| jobs[*at].arrival <= now)));
        let mut free = CAPACITY - running.iter().map(|job| job.2).sum::<u32>();
        // When the first in line can start, and what is left over then.
        let mut shadow: Option<(i64, u32)> = None;
        line.retain(|at| {
            let Demand { count, duration, limit, .. } = jobs[*at];
            let limit = now + i64::from(limit.unwrap()) * 1_000;
            match &mut shadow {
                None if count > free => {
                    running.sort_unstable_by_key(|job| job.1);
                    let free_at =
                        |time| free + running.iter().filter(|job| job.1 <= time).map(|job| job.2).sum::<u32>();
                    shadow = running
                        .iter()
                        .map(|job| job.1)
                        .find(|time| free_at(*time) >= count)
                        .map(|time| (time, free_at(time) - count));
                    return true;
                }
                Some(_) if !backfills || count > free => return true,
                Some((time, extra)) if limit > *time && count > *extra => return true,
                Some((time, extra)) if limit > *time => *extra -= count,
                _ => {}
            }
            (starts[*at], free) = (Some(now), free - count);
            running.push((now + duration, limit, count));
            false
        });
    }
    starts
}

struct Figures {
    /// Within the week.
    utilisation: f64,
    /// The mean and the worst of the teams' errors.
    share_error: (f64, f64),
    /// By size, in minutes: the mean and the worst.
    waits: [(f64, f64); 4],
}

impl Figures {
    fn of(name: &str, jobs: &[Demand], starts: Vec<Option<i64>>) -> Self {
        let runs = Vec::from_iter(jobs.iter().zip(starts).map(|(job, start)| (job, start.expect("every job starts"))));
        let used = |(job, start): &(&Demand, i64)| {
            f64::from(job.count) * ((start + job.duration).min(WEEK) - start).max(0) as f64
        };
        let total: f64 = runs.iter().map(used).sum();
        // A team's share is an equal part, or all that it asked for if that is less.
        let of_team = |team: usize| runs.iter().filter(move |(job, _)| job.namespace == team.to_string());
        let asked =
            Vec::from_iter((0..TEAMS).map(|team| of_team(team).map(|(job, _)| used(&(job, job.arrival))).sum::<f64>()));
        let levels = (1..=10_000).map(|step| total * f64::from(step) / 10_000.0 / TEAMS as f64 * 3.0);
        let level = levels
            .take_while(|level| asked.iter().map(|asked| asked.min(*level)).sum::<f64>() <= total)
            .last()
            .unwrap();
        let errors = Vec::from_iter(
            (0..TEAMS).map(|team| (of_team(team).map(used).sum::<f64>() / asked[team].min(level) - 1.0).abs()),
        );
        let mean_and_worst =
            |all: &[f64]| (all.iter().sum::<f64>() / all.len() as f64, all.iter().copied().fold(0.0, f64::max));
        let waits = SIZES.map(|size| {
            let sized = runs.iter().filter(|(job, _)| job.count == size);
            mean_and_worst(&Vec::from_iter(sized.map(|(job, start)| (start - job.arrival) as f64 / 60_000.0)))
        });
        let figures = Self {
            utilisation: total / (f64::from(CAPACITY) * WEEK as f64),
            share_error: mean_and_worst(&errors),
            waits,
        };
        let Self { utilisation, share_error: (mean, worst), .. } = figures;
        println!(
            "{name}: {utilisation:.4} in use; share error {mean:.3} (worst {worst:.3}); waits by size {waits:.0?}"
        );
        figures
    }

    fn worst_wait(&self) -> f64 {
        self.waits.iter().map(|(_, worst)| *worst).fold(0.0, f64::max)
    }
}

/// `--nocapture` prints the figures.
#[test]
fn a_busy_week_is_served_no_worse_than_by_easy_backfill() {
    let jobs = jobs();
    let planned = |spec| starts(&jobs, &serde_json::from_value::<PoolSpec>(spec).unwrap(), CAPACITY);
    let plain = Figures::of("First come, first served", &jobs, textbook(&jobs, false));
    let easy = Figures::of("EASY", &jobs, textbook(&jobs, true));
    let by_age = Figures::of("Age", &jobs, planned(json!({"order": "Age"})));
    let by_share = Figures::of("FairShare", &jobs, planned(json!({"order": "FairShare"})));
    assert!(easy.utilisation > plain.utilisation + 0.03, "the week is busy enough to tell them apart");
    // From one week to another, either may be ahead by about a thousandth.
    assert!(by_age.utilisation.min(by_share.utilisation) >= easy.utilisation - 0.002);
    assert!(by_age.worst_wait() <= easy.worst_wait());
    assert!(by_share.share_error.0 < 0.03 && by_share.worst_wait() <= plain.worst_wait());
}

/// The same week's jobs, of up to 4 units and so long that every team is busy. Ten departments of unequal weights have
/// three namespaces each, whose jobs differ in length.
#[test]
fn with_past_use_each_busy_team_gets_its_share_of_a_week() {
    let (mut jobs, weight) = (jobs(), |department: usize| 1 + department % 3);
    let mut random = fastrand::Rng::with_seed(2);
    jobs.retain_mut(|job| {
        let team: usize = job.namespace.parse().unwrap();
        let longer = 5 + team as u32 % 4;
        job.count = job.count.min(4);
        (job.duration, job.limit) = (job.duration * i64::from(longer), job.limit.map(|limit| limit * longer));
        random.u32(..3 * longer) < 5 * weight(team / 3) as u32
    });
    let departments =
        Vec::from_iter((0..TEAMS / 3).map(|at| {
            (Name::from(format!("d{at}")), [0, 1, 2].map(|member| Name::from((at * 3 + member).to_string())))
        }));
    let tree = Tree::new(departments.iter().map(|(name, namespaces)| (name, &namespaces[..], None)));
    let shares = Vec::from_iter(
        departments.iter().enumerate().map(|(at, (name, _))| json!({"team": name, "weight": weight(at)})),
    );
    let spec = json!({"order": "FairShare", "shares": shares, "halfLifeSeconds": 604_800});
    let mut spec: PoolSpec = serde_json::from_value(spec).unwrap();
    spec.divide(&tree.into());
    let mut used = [0.0; TEAMS];
    for (job, start) in jobs.iter().zip(starts(&jobs, &spec, CAPACITY)) {
        let within_the_week = (WEEK - start.unwrap()).clamp(0, job.duration);
        used[job.namespace.parse::<usize>().unwrap()] += f64::from(job.count) * within_the_week as f64;
    }
    let (total, weights) = (used.iter().sum::<f64>(), (0..TEAMS).map(|team| weight(team / 3)).sum::<usize>() as f64);
    let of_its_share = Vec::from_iter((0..TEAMS).map(|team| used[team] / total * weights / weight(team / 3) as f64));
    let error = |teams: &[f64]| (teams.iter().sum::<f64>() / teams.len() as f64 - 1.0).abs();
    let [of_departments, of_namespaces] = [3, 1].map(|size| of_its_share.chunks(size).map(error).fold(0.0, f64::max));
    println!("Worst error of a department: {of_departments:.3}; of a namespace: {of_namespaces:.3}");
    // One long job is a sixth of the least namespace's share.
    assert!(of_departments < 0.05 && of_namespaces < 1.0 / 6.0);
}
