//! Promises 5 and 7: who may be preempted, and for whom.

use super::super::record::{Asker, NEVER, Pool, Time, Want};
use super::moment::Moment;
use super::rank::Collector;
use super::request::Request;
use super::{Found, GRACE, NOTICE, SLACK, Story};

pub fn guarantees_hold(story: &Story) -> Found {
    let victims = story.record.askers.values().filter(|pod| pod.was_preempted());
    let taken_below = victims.filter(|victim| was_taken_below(story, victim)).map(|victim| {
        (victim.stopped, format!("preempting {} took {} below its guarantee", victim.name, victim.namespace))
    });
    let unmet = story.requests.iter().filter_map(|request| {
        let at = waited_for_its_guarantee(story, request)?;
        Some((at, format!("{} is within its guarantee, and took nothing back from those above theirs", request.name)))
    });
    let overbooked = story.record.askers.values().filter_map(|booking| {
        let (at, _) = booking.booked.0.iter().find(|(_, devices)| devices.is_some())?;
        let (want, pool) = (&booking.wants[0], &story.record.pools[&booking.wants[0].pool]);
        let others = pool.shares.iter().filter(|(namespace, _)| **namespace != booking.namespace);
        let is_too_large = want.count + others.map(|(_, share)| share.guaranteed).sum::<u32>() > pool.size;
        is_too_large.then(|| (*at, format!("{} is certain at the cost of others' guarantees", booking.name)))
    });
    taken_below.chain(unmet).chain(overbooked).collect()
}

fn was_taken_below(story: &Story, victim: &Asker) -> bool {
    let (namespace, from) = (victim.namespace.as_str(), victim.stopped - SLACK);
    let recent = story.during(from, victim.stopped);
    let guaranteed = |pool: &str| story.record.pools[pool].share(namespace).guaranteed;
    let had = |pool: &str| recent.iter().map(|moment| moment.kept_by(pool, namespace)).max().unwrap_or(0);
    let has_a_right = |moment: &Moment, waiter: &Request| {
        waiter.pools().filter(|pool| victim.asks(pool)).any(|pool| match waiter.namespace == namespace {
            true => waiter.priority > victim.priority,
            false => story.may_be_guaranteed(waiter, pool, moment) && had(pool) > guaranteed(pool),
        })
    };
    // What left by itself meanwhile was not taken.
    let falls_below = |want: &Want| {
        let left = story.at(from).holds_of(&want.pool).chain(story.just_before(victim.stopped).holds_of(&want.pool));
        let left = left.filter(|held| held.holder.namespace == namespace && !held.holder.was_preempted());
        let left = left.filter(|held| (from..=victim.stopped).contains(&held.holder.stopped.min(held.hold.released)));
        story.at(victim.stopped).kept_by(&want.pool, namespace) + left.map(|held| held.hold.count).sum::<u32>()
            < guaranteed(&want.pool)
    };
    victim.wants.iter().any(falls_below)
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
        let surplus = pool.shares.iter().map(|(namespace, share)| {
            let own = moment.holds_of(&want.pool).filter(|held| held.holder.namespace == *namespace);
            let can_go = own.filter(|held| held.holder.is_loan || !held.holder.is_claim).map(|held| held.hold.count);
            moment.kept_by(&want.pool, namespace).saturating_sub(share.guaranteed).min(can_go.sum())
        });
        story.leads(request, moment.at, moment.until)
            && story.is_surely_guaranteed(request, &want.pool, moment)
            && !moment.is_diminished(&want.pool)
            && moment.is_within_limits(request, |_| true)
            && pool.size.saturating_sub(held) + surplus.sum::<u32>() >= request.units(&want.pool)
    };
    story.lasting(request, pool.min_run + NOTICE + GRACE + pool.turnaround + SLACK, can_take_it_back)
}

pub fn no_victim_is_needless(story: &Story) -> Found {
    let mut found = Found::new();
    for victim in story.record.askers.values().filter(|pod| pod.was_preempted() && !is_rest_of_gang(story, pod)) {
        let claim = victim.claim.as_ref().and_then(|name| story.record.askers.get(name));
        let wants = victim.wants.iter().chain(claim.into_iter().flat_map(|claim| &claim.wants));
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
