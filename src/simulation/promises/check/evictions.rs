//! Promises 5 and 7: who may be preempted, and for whom.

use super::super::record::{Asker, NEVER, Pool, Time, Want};
use super::moment::{Held, Moment};
use super::rank::Collector;
use super::request::Request;
use super::{Found, GRACE, NOTICE, SETTLE, SLACK, Story};

pub fn guarantees_hold(story: &Story) -> Found {
    let victims = story.record.askers.values().filter(|pod| pod.was_preempted());
    let taken_below = victims.filter_map(|victim| {
        let team = story.record.lineage(&victim.namespace).find(|team| was_taken_below(story, victim, team))?;
        Some((victim.stopped, format!("preempting {} took {team} below its guarantee", victim.name)))
    });
    let unmet = story.requests.iter().filter_map(|request| {
        let at = waited_for_its_guarantee(story, request)?;
        Some((at, format!("{} is within its guarantee, and took nothing back from those above theirs", request.name)))
    });
    let overbooked = story.record.askers.values().filter_map(|booking| {
        let (at, _) = booking.booked.0.iter().find(|(_, devices)| devices.is_some())?;
        let (want, pool) = (&booking.wants[0], &story.record.pools[&booking.wants[0].pool]);
        let is_own = |team: &str| story.record.is_in(&booking.namespace, team);
        let is_next_to_its_own =
            |team: &str| !is_own(team) && story.record.parents.get(team).is_none_or(|parent| is_own(parent));
        let others = pool.shares.iter().filter(|(team, _)| is_next_to_its_own(team));
        let is_too_large = want.count + others.map(|(_, share)| share.guaranteed).sum::<u32>() > pool.size;
        is_too_large.then(|| (*at, format!("{} is certain at the cost of others' guarantees", booking.name)))
    });
    taken_below.chain(unmet).chain(overbooked).collect()
}

fn was_taken_below(story: &Story, victim: &Asker, team: &str) -> bool {
    let from = victim.stopped - SLACK;
    let recent = story.during(from, victim.stopped);
    let guaranteed = |pool: &str| story.record.pools[pool].share(team).guaranteed;
    let had = |pool: &str| recent.iter().map(|moment| moment.kept_by(pool, team)).max().unwrap_or(0);
    let claim = victim.claim.as_ref().and_then(|name| story.record.askers.get(name));
    let has_a_right = |moment: &Moment, waiter: &Request| {
        waiter.pools().filter(|pool| victim.asks(pool) || claim.is_some_and(|claim| claim.asks(pool))).any(|pool| {
            match story.record.is_in(waiter.namespace, team) {
                true => waiter.priority > victim.priority || waiter.namespace != victim.namespace,
                false => story.may_be_guaranteed(waiter, pool, moment) && had(pool) > guaranteed(pool),
            }
        })
    };
    // What left by itself meanwhile was not taken.
    let falls_below = |want: &Want| {
        let left = story
            .at(from)
            .holds_in(&want.pool, team)
            .chain(story.just_before(victim.stopped).holds_in(&want.pool, team));
        let end = |held: &Held| held.holder.stopped.min(held.hold.released).min(held.holder.done_with(&want.pool));
        let left = left.filter(|held| {
            let is_kept_by_its_pods = held.holder.is_claim && (held.holder.stopped..held.hold.released).contains(&from);
            is_kept_by_its_pods
                || (!held.holder.was_preempted() || end(held) < held.holder.stopped)
                    && (from..=victim.stopped).contains(&end(held))
        });
        story.at(victim.stopped).kept_by(&want.pool, team) + left.map(|held| held.hold.count).sum::<u32>()
            < guaranteed(&want.pool)
    };
    victim.wants_at(victim.stopped).any(falls_below)
        && !is_rest_of_gang(story, victim)
        && !recent.iter().any(|moment| moment.waiting.iter().any(|waiter| has_a_right(moment, waiter)))
}

/// Once one member has gone, the others must follow whatever has changed.
fn is_rest_of_gang(story: &Story, victim: &Asker) -> bool {
    let went_first = |other: &Asker| other.was_preempted() && (victim.started..victim.stopped).contains(&other.stopped);
    victim.gang.is_some() && story.record.askers.values().any(|other| other.gang == victim.gang && went_first(other))
}

fn waited_for_its_guarantee(story: &Story, request: &Request) -> Option<Time> {
    let want = request.only_want(story.record).filter(|want| want.model.is_empty() && request.is_plain())?;
    let pool = Some(&story.record.pools[&want.pool]).filter(|pool| pool.preempts)?;
    let can_take_it_back = |moment: &Moment| {
        let held: u32 = moment.holds_of(&want.pool).map(|held| held.hold.count).sum();
        let Some(owed) = story.surely_owed(request, &want.pool, moment) else { return false };
        let tops = pool.shares.keys().filter(|team| !story.record.parents.contains_key(*team));
        let surplus = tops.map(|team| surplus(story, moment, &want.pool, team, owed));
        story.leads(request, moment.at, moment.until)
            && !moment.is_diminished(&want.pool)
            && moment.is_within_limits(request, |_| true)
            && pool.size.saturating_sub(held) + surplus.sum::<u32>() >= request.units(&want.pool)
    };
    story.lasting(request, pool.min_run + NOTICE + GRACE + pool.turnaround + SLACK, can_take_it_back)
}

/// What can be taken from a team for the guarantee of `owed`.
fn surplus(story: &Story, moment: &Moment, pool: &str, team: &str, owed: &str) -> u32 {
    let own = moment
        .holds_of(pool)
        .filter(|held| held.holder.namespace == team && (held.holder.is_loan || !held.holder.is_claim));
    let members = story.record.parents.iter().filter(|(_, parent)| *parent == team);
    let can_go =
        own.map(|held| held.hold.count).chain(members.map(|(member, _)| surplus(story, moment, pool, member, owed)));
    match story.record.is_in(owed, team) {
        _ if team == owed => 0,
        true => can_go.sum(),
        false => {
            moment.kept_by(pool, team).saturating_sub(story.record.pools[pool].share(team).guaranteed).min(can_go.sum())
        }
    }
}

pub fn no_victim_is_needless(story: &Story) -> Found {
    let mut found = Found::new();
    for victim in story.record.askers.values().filter(|pod| pod.was_preempted() && !is_rest_of_gang(story, pod)) {
        let claim = victim.claim.as_ref().and_then(|name| story.record.askers.get(name));
        let wants = victim.wants_at(victim.stopped - SETTLE).chain(claim.into_iter().flat_map(|claim| &claim.wants));
        let pools =
            Vec::from_iter(wants.map(|want| want.pool.as_str()).filter(|pool| story.record.pools[*pool].preempts));
        let min_run = pools.iter().map(|pool| story.record.pools[*pool].min_run).fold(NEVER, Time::min);
        // A start is stored in whole seconds, and a Claim's units are as old as its first pod.
        let ran = victim.stopped - claim.map_or(NEVER, |claim| claim.started).min(victim.started);
        if pools.is_empty() {
            found.push((victim.stopped, format!("{} was preempted, and none of its pools preempts", victim.name)));
        } else if ran + 1.5 < min_run {
            found.push((
                victim.stopped,
                format!("{} was preempted after {ran:.0} s, before minRunSeconds", victim.name),
            ));
        } else if !served_anyone(story, victim, &pools) {
            found.push((victim.stopped, format!("{} was preempted for nobody who then started", victim.name)));
        }
    }
    found
}

/// Also true if what happened next could not have been foreseen.
fn served_anyone(story: &Story, victim: &Asker, pools: &[&str]) -> bool {
    let longest = |time: fn(&Pool) -> Time| story.record.pools.values().map(time).fold(0.0, Time::max);
    let (from, due) =
        (victim.stopped - SLACK, victim.stopped + NOTICE + GRACE + longest(|pool| pool.turnaround) + SLACK);
    let may_preempt = |waiter: &Request, moment: &Moment| {
        let has_a_right = |pool| waiter.priority > victim.priority || story.may_be_guaranteed(waiter, pool, moment);
        waiter.has_a_node && waiter.pools().any(|pool| pools.contains(&pool) && has_a_right(pool))
    };
    let was_overtaken = |waiter: &Request| {
        let is_new = |rival: &&Request| rival.meets(waiter) && (from..due).contains(&rival.joined);
        let may_go_first = |rival: &Request| {
            story
                .during(rival.joined, due.min(rival.left))
                .iter()
                .any(|moment| !story.is_ahead(waiter, rival, moment, Collector::First))
        };
        story.requests.iter().filter(is_new).any(may_go_first)
            || waiter.pools().any(|pool| story.is_diminished(pool, victim.stopped, due))
    };
    let is_excused = due > story.record.end || story.is_disturbed(from, due);
    story.during(from, victim.stopped).iter().any(|moment| {
        let mut preemptors = moment.waiting.iter().filter(|waiter| may_preempt(waiter, moment));
        preemptors.any(|waiter| waiter.left < due || is_excused || was_overtaken(waiter))
    })
}
