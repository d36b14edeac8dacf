//! Who is surely ahead of whom. Where two readings of a rule differ, each side gets the one that suits it.

use super::super::record::{NEVER, Time};
use super::moment::Moment;
use super::request::{Kind, Request};
use super::{SETTLE, Story};

/// Ages are stored in whole seconds.
const TICK: Time = 1.5;

/// Of two requests, which keeps its place by having collected first.
#[derive(Clone, Copy, PartialEq)]
pub enum Collector {
    First,
    MaybeSecond,
    Neither,
}

impl Story<'_> {
    pub fn first_collect(&self, request: &Request) -> Time {
        let has_idle = |moment: &&Moment| request.wants.iter().any(|want| moment.has_idle(want));
        let moments = if request.is_large() { self.while_waiting(request) } else { &[] };
        moments.iter().find(has_idle).map_or(NEVER, |moment| moment.at)
    }

    /// Whether the rival may have kept its place since before that time: by collecting, or by being ahead of one that did.
    pub fn collector(&self, rival: &Request, before: Time) -> Collector {
        let is_fair = rival.pools().any(|pool| self.record.pools[pool].is_fair);
        let may_be_behind = |other: &&Request| is_fair && other.meets(rival) && rival.joined < other.left;
        let mut collectors = self.requests.iter().filter(may_be_behind).chain([rival]);
        let may_keep_it = collectors.any(|each| self.first_collects[each.index] < before);
        if may_keep_it { Collector::MaybeSecond } else { Collector::Neither }
    }

    /// The most that its namespace could have of the pool by its turn.
    fn most_before(&self, request: &Request, pool: &str, moment: &Moment) -> u32 {
        let may_precede = |mate: &&Request| {
            let is_later = mate.priority == request.priority && mate.joined > request.joined + TICK;
            let is_behind =
                mate.kind == Kind::Ordinary && (mate.priority < request.priority || is_later && !mate.is_large());
            mate.namespace == request.namespace && !(is_behind && mate.units(pool) >= request.units(pool))
        };
        let mates: u32 = moment.rivals(request).filter(may_precede).map(|mate| mate.units(pool)).sum();
        moment.charged_to(pool, request.namespace) + mates
    }

    pub fn is_surely_guaranteed(&self, request: &Request, pool: &str, moment: &Moment) -> bool {
        let guaranteed = self.record.pools[pool].share(request.namespace).guaranteed;
        guaranteed > 0 && self.most_before(request, pool, moment) + request.units(pool) <= guaranteed
    }

    pub fn may_be_guaranteed(&self, request: &Request, pool: &str, moment: &Moment) -> bool {
        let guaranteed = self.record.pools[pool].share(request.namespace).guaranteed;
        guaranteed > 0 && moment.kept_by(pool, request.namespace) + request.units(pool) <= guaranteed
    }

    /// In every pool that both ask.
    pub fn is_ahead(&self, first: &Request, second: &Request, moment: &Moment, collector: Collector) -> bool {
        let mut shared = first.pools().filter(|pool| second.want(pool).is_some());
        second.kind == Kind::Ordinary && shared.all(|pool| self.is_ahead_in(pool, first, second, moment, collector))
    }

    pub fn is_ahead_in(
        &self,
        pool: &str,
        first: &Request,
        second: &Request,
        moment: &Moment,
        collector: Collector,
    ) -> bool {
        let (rules, are_mates) = (&self.record.pools[pool], first.namespace == second.namespace);
        // What its victims free is its own, unless it is a lesser preemptor.
        if second.priority >= first.priority && second.members.iter().any(|member| member.marked < moment.until) {
            return false;
        }
        let is_guaranteed = self.is_surely_guaranteed(first, pool, moment);
        match self.may_be_guaranteed(second, pool, moment) {
            false if is_guaranteed => return true,
            true if !is_guaranteed && (!are_mates || first.units(pool) > second.units(pool)) => return false,
            _ => {}
        }
        let weight = |request: &Request| rules.share(request.namespace).weight;
        match collector {
            _ if first.priority != second.priority => first.priority > second.priority,
            Collector::First => true,
            Collector::MaybeSecond => false,
            Collector::Neither if rules.is_fair && !are_mates => {
                self.most_before(first, pool, moment) * weight(second)
                    < moment.kept_by(pool, second.namespace) * weight(first)
            }
            Collector::Neither => first.joined + TICK < second.joined,
        }
    }

    /// It begins to collect once it has been first, with a unit idle, for long enough that Berth must know.
    pub fn leads_of(&self, request: &Request) -> Vec<(Time, Time)> {
        let (mut spans, mut idle_since) = (Vec::<(Time, Time)>::new(), None);
        for moment in self.while_waiting(request).iter().filter(|_| request.is_plain()) {
            let collector = |rival| match idle_since {
                Some(since) if moment.at >= since + SETTLE => Collector::First,
                since => self.collector(rival, since.unwrap_or(moment.at)),
            };
            let leads = !moment.is_disturbed
                && !request.pools().any(|pool| moment.is_spoken_for(pool))
                && moment.rivals(request).all(|rival| self.is_ahead(request, rival, moment, collector(rival)));
            idle_since = (leads && self.must_collect(request, moment)).then(|| idle_since.unwrap_or(moment.at));
            match spans.last_mut() {
                Some((_, until)) if leads && *until == moment.at => *until = moment.until,
                _ => spans.extend(leads.then_some((moment.at, moment.until))),
            }
        }
        spans
    }

    /// Whether the idle units are surely its own, given that it is first.
    pub fn must_collect(&self, request: &Request, moment: &Moment) -> bool {
        request.only_want(self.record).is_some_and(|want| {
            moment.until + SETTLE < request.joined + self.record.pools[&want.pool].collect
                && moment.has_idle(want)
                && moment.could_hold(request)
                && moment.is_within_limits(request, |_| true)
        })
    }

    /// Whether it was first in all its pools for the whole span, with no booking or gang to make way for.
    pub fn leads(&self, request: &Request, from: Time, until: Time) -> bool {
        self.leads[request.index].iter().any(|(first, last)| *first <= from && until <= *last)
    }
}
