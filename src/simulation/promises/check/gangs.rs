//! Promise 6: a gang starts whole, is preempted whole, and keeps a lost member's units. A loan starts whole too.

use super::super::record::{Asker, NEVER, Time};
use super::request::{Kind, Request};
use super::{Found, KEPT, RECOVERY, SETTLE, SLACK, Story};

pub fn gangs_are_whole(story: &Story) -> Found {
    let of_requests = story.requests.iter().filter(|request| request.members[0].gang.is_some());
    let of_requests = of_requests.filter_map(|request| match request.kind {
        Kind::Granted => lost_its_units(story, request),
        _ => started_in_part(story, request),
    });
    let of_each = |asker| [preempted_in_part, chose_otherwise, lent_in_part].map(|judge| judge(story, asker));
    of_requests.chain(story.record.askers.values().flat_map(of_each).flatten()).collect()
}

/// The end of a span of that many seconds with Berth up.
fn deadline(story: &Story, from: Time, seconds: Time) -> Time {
    let put_off =
        |due: Time, (down, up): &(Time, Time)| if *down < due { due.max(up + RECOVERY + seconds) } else { due };
    story.record.outages.iter().fold(from + seconds, put_off)
}

fn mates<'a>(story: &Story<'a>, pod: &'a Asker) -> impl Iterator<Item = &'a Asker> + use<'a> {
    story
        .record
        .askers
        .values()
        .filter(move |mate| mate.gang.is_some() && mate.gang == pod.gang && mate.name != pod.name)
}

fn started_in_part(story: &Story, gang: &Request) -> Option<(Time, String)> {
    let first = gang.members.iter().map(|member| member.started).fold(NEVER, Time::min);
    let due = deadline(story, first, SLACK);
    let late = gang.members.iter().find(|member| due < member.started.min(member.stopped).min(story.record.end))?;
    let lost_its_claim = late.claim.as_ref().is_some_and(|claim| story.record.askers[claim].stopped < due);
    let is_excused = lost_its_claim
        || gang
            .pools()
            .any(|pool| story.is_diminished(pool, first, due) && !story.at(first - SETTLE).is_diminished(pool));
    (!is_excused).then(|| (due, format!("{} started at {first:.0} s without {}", gang.name, late.name)))
}

fn preempted_in_part<'a>(story: &Story<'a>, victim: &'a Asker) -> Option<(Time, String)> {
    let due = deadline(story, Some(victim.stopped).filter(|_| victim.was_preempted())?, SLACK);
    let spared =
        mates(story, victim).find(|mate| mate.started < victim.stopped && due < mate.stopped.min(story.record.end))?;
    Some((due, format!("{} was preempted, and {} was not", victim.name, spared.name)))
}

fn chose_otherwise<'a>(story: &Story<'a>, pod: &'a Asker) -> Option<(Time, String)> {
    let other = mates(story, pod)
        .find(|mate| (mate.started..mate.stopped).contains(&pod.started) && mate.wants != pod.wants)?;
    Some((pod.started, format!("{} got another alternative than {}", pod.name, other.name)))
}

fn lent_in_part<'a>(story: &Story<'a>, part: &'a Asker) -> Option<(Time, String)> {
    let (loan, is_either) = part.part_of.as_ref().filter(|_| part.started < NEVER)?;
    let other = story.record.askers.values().find(|other| other.part_of == part.part_of && other.name != part.name)?;
    let due = deadline(story, part.started, SLACK);
    match is_either {
        true => (other.started < NEVER).then(|| (part.started, format!("{loan} got both of its alternatives"))),
        false => (due < other.started.min(story.record.end)
            && !story.is_diminished(&other.wants[0].pool, part.started, due))
        .then(|| (due, format!("{loan} got {} without {}", part.name, other.name))),
    }
}

fn lost_its_units<'a>(story: &Story<'a>, replacement: &Request<'a>) -> Option<(Time, String)> {
    let pod = replacement.members[0];
    let is_lost = |mate: &&Asker| mate.started < NEVER && !mate.succeeded && mate.ended <= pod.asked;
    let lost = mates(story, pod).filter(is_lost).min_by(|a, b| a.ended.total_cmp(&b.ended))?;
    let turnaround = replacement.pools().map(|pool| story.record.pools[pool].turnaround).fold(0.0, Time::max);
    let due = deadline(story, pod.asked, turnaround + SLACK);
    let runs_on = mates(story, pod).any(|mate| mate.started < lost.stopped && due < mate.stopped);
    let has_booking =
        |pool| story.during(lost.stopped, due).iter().flat_map(|moment| &moment.bookings).any(|each| each.asks(pool));
    let is_owed = pod.asked + SETTLE < lost.stopped + KEPT
        && runs_on
        && lost.wants_at(lost.stopped).count() == lost.wants.len()
        && !lost.was_preempted()
        && !replacement.pools().any(|pool| story.is_diminished(pool, lost.stopped, due) || has_booking(pool));
    let what = || format!("{} did not get the units that {} lost at {:.0} s", pod.name, lost.name, lost.ended);
    (is_owed && due < replacement.left.min(story.record.end)).then(|| (due, what()))
}
