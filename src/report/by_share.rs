//! Says when it is a share or a guarantee that puts others ahead of a waiter.

use super::explain::Explanation;
use super::obstacles::Reason;
use super::status::PoolReport;
use super::waiting::Waiting;
use super::words::{capitalised, counted};
use crate::api::team::title;
use crate::dispatch::shares::TeamShare;
use crate::hash::HashSet;

/// A sentence for each such pool.
pub fn sentences(about: &Explanation) -> Vec<String> {
    let is_full = |pool: &&PoolReport| {
        about.obstacles.iter().any(|each| each.reason == Reason::PoolFull && each.pool == pool.name)
    };
    about.pools.iter().filter(is_full).filter_map(|pool| sentence(about, pool)).collect()
}

fn sentence(about: &Explanation, pool: &PoolReport) -> Option<String> {
    // Those that neither priority nor age would put ahead.
    let has_passed =
        |other: &&Waiting| !other.preempting && (other.priority, about.created) <= (about.priority, other.created);
    let namespaces = HashSet::from_iter(about.ahead(pool).into_iter().filter(has_passed).map(|other| &other.namespace));
    let passers = Vec::from_iter(pool.shares.iter().filter(|share| namespaces.contains(&share.namespace)));
    let is_ahead = |rival: &TeamShare| match about.hidden_ahead(pool) {
        Some(0) => passers.iter().any(|each| *each == rival || each.parents.contains(&rival.team)),
        hidden => hidden.is_some() && rival.waiting > 0,
    };
    pool.shares_over(&about.subject.namespace).into_iter().find_map(|own| {
        let siblings = || pool.shares.iter().filter(|each| each.parents == own.parents && *each != own && is_ahead(each));
        let (name, own_title) = (&pool.name, capitalised(&title(&own.key())));
        if let Some(owed) = siblings().find(|each| each.used < each.guaranteed && own.used >= own.guaranteed) {
            let (team, TeamShare { used, guaranteed, .. }) = (capitalised(&title(&owed.key())), owed);
            return Some(format!("{team} goes first, since it holds {used} of the {guaranteed} that {name} guarantees it."));
        }
        let least = siblings().min_by(|a, b| load(a).total_cmp(&load(b))).filter(|rival| load(rival) < load(own))?;
        let (rival, share, rivals_share) = (title(&least.key()), own.share?, least.share?);
        Some(match own.past_use.zip(least.past_use) {
            Some((past, rivals)) => format!(
                "{own_title} has lately used {past} of {name} on average, and its share is {share}. So {rival}, with {rivals} \
                 for a share of {rivals_share}, goes first."
            ),
            None => format!(
                "{own_title} holds {} of {name}, and its share is {share}. So {rival}, with {} for a share of {rivals_share}, goes first.",
                counted(own.used, "unit"),
                least.used
            ),
        })
    })
}

fn load(team: &TeamShare) -> f64 {
    team.past_use.unwrap_or(team.used as f64) / f64::from(team.weight.max(1))
}
