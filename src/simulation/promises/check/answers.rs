//! Promise 10: the places and expected starts in `berth status` are those that come true.

use super::super::record::{Answer, Time};
use super::request::Request;
use super::{Found, SETTLE, SLACK, Story};

/// Until this many holders have ended, an expected start rests on time limits alone, and is a bound.
const SAMPLES: usize = 8;

pub fn answers_are_true(story: &Story) -> Found {
    let mut found = Found::new();
    for line in story.record.answers.chunk_by(|a, b| (a.at, &a.pool) == (b.at, &b.pool)) {
        let (at, pool) = (line[0].at, line[0].pool.as_str());
        if story.is_disturbed(at - SETTLE, at) {
            continue;
        }
        let is_settled =
            |request: &&Request| request.is_plain() && request.joined + SETTLE < at && at + SETTLE < request.left;
        let waiting =
            story.at(at).waiting.iter().copied().filter(is_settled).filter(|request| request.want(pool).is_some());
        let rows = Vec::from_iter(waiting.map(|request| {
            (request, line.iter().find(|row| request.has_member(&row.name) || request.name == row.name))
        }));
        for (request, row) in &rows {
            let recent = story.during(at - SETTLE, at);
            if !recent.iter().all(|moment| moment.could_hold(request)) {
                continue;
            }
            let Some((row, place)) = row.and_then(|row| Some((row, row.place?))) else {
                found.push((at, format!("{} waits for {pool}, and is shown no place", request.name)));
                continue;
            };
            let is_wrongly_before = |(other, row): &&(&Request, Option<&Answer>)| {
                let collector = story.collector(other, at);
                row.and_then(|row| row.place).is_some_and(|theirs| theirs < place)
                    && other.members.iter().all(|member| at < member.marked)
                    && recent.iter().all(|moment| story.is_ahead_in(pool, request, other, moment, collector))
            };
            let passer = rows.iter().find(is_wrongly_before);
            found.extend(
                passer.map(|(other, _)| (at, format!("{} is shown before {} in {pool}", other.name, request.name))),
            );
            let missed = row.latest.filter(|latest| is_missed(story, request, at, *latest));
            found.extend(
                missed.map(|latest| {
                    (at, format!("{} is told that it starts by {latest:.0} s, and does not", request.name))
                }),
            );
        }
    }
    found.truncate(1);
    found
}

fn is_missed(story: &Story, request: &Request, at: Time, latest: Time) -> bool {
    let due = latest.max(at) + SLACK;
    let rests_on_limits = |pool: &str| {
        let ended = story.record.holds.values().filter(|hold| hold.pool == pool && hold.released <= at);
        let mut claims = story.record.askers.values().filter(|asker| asker.asks(pool));
        let was_extended = claims.any(|claim| claim.expires.times().any(|time| (at..due).contains(&time)));
        ended.count() < SAMPLES && !was_extended && !story.is_diminished(pool, at, due)
    };
    due < request.left.min(story.record.end)
        && story.leads(request, at - SETTLE, due)
        && request.pools().all(rests_on_limits)
}
