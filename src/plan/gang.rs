//! Sets units aside for all the pods of a gang, or lets it collect them, or gives it nothing.

use super::assess::Assessment;
use super::line::Waiter;
use super::planner::{Planner, Share};
use super::promises::Promise;
use crate::Name;
use crate::hash::HashMap;
use crate::model::gang::GangId;

impl Planner<'_> {
    /// By UID: the shares of those of its pods that get any. Either all of them are complete, or none.
    pub fn serve_gang(&mut self, id: &GangId) -> Vec<(Name, Share)> {
        let line = &self.state.line;
        let members = || line.members_of(id).filter(|(uid, _)| !line.is_underway(uid));
        let (mut shares, mut short) = (Vec::new(), None);
        for (uid, waiter) in members() {
            let share = self.place_or_collect(waiter, uid);
            short = (!share.is_complete).then_some((uid, waiter));
            shares.push((uid.clone(), share));
            if short.is_some() {
                break;
            }
        }
        let Some((uid, short)) = short.filter(|_| shares.iter().any(|(_, share)| !share.promises.is_empty())) else {
            return shares;
        };

        let promised = std::mem::take(&mut self.promised);
        let assessment = Assessment::new(self.state, &short.shape, short.who, uid, promised.seen_by(&[]));
        let wanted = self.wanted_by_gang(members().map(|(_, waiter)| waiter));
        let collects = wanted.is_some() && self.find_short(&assessment, short, None).is_some();
        // Held back by its own namespace, it collects that namespace's allowance and no units.
        let lacks_units = assessment.outcomes(None).all(|outcome| outcome.is_ok());
        self.promised = promised;
        for ((_, share), (_, waiter)) in shares.iter_mut().zip(members()) {
            let is_kept = |promise: &Promise| collects && (lacks_units || matches!(promise, Promise::Quota { .. }));
            share
                .promises
                .extract_if(.., |promise| !is_kept(promise))
                .for_each(|promise| self.promised.withdraw(&promise));
            if !(collects && lacks_units) {
                self.unplace(waiter, share.node.take().as_ref());
            }
            share.is_complete = false;
        }
        let loans = self
            .lend(&Vec::from_iter(shares.iter().flat_map(|(_, share)| &share.promises)), &wanted.unwrap_or_default());
        shares[0].1.promises.extend(loans);
        shares
    }

    /// By pool. `None` if the pools could never give that much at once.
    fn wanted_by_gang<'w>(&self, members: impl Iterator<Item = &'w Waiter>) -> Option<Vec<(Name, i64)>> {
        let mut asks: HashMap<(&Name, &Name, &str), i64> = HashMap::default();
        for shape in members.map(|waiter| &waiter.shape) {
            for (pool, count) in &shape.units {
                let selectors = ["", shape.selector_of(pool)];
                for selector in &selectors[..if selectors[1].is_empty() { 1 } else { 2 }] {
                    *asks.entry((&shape.namespace, pool, selector)).or_default() += i64::from(*count);
                }
            }
        }
        for ((namespace, name, selector), wanted) in &asks {
            let pool = self.state.pools.get(*name)?;
            let stock = self.state.stock(pool);
            let matching = (!selector.is_empty())
                .then(|| pool.catalogue.select(selector).map_or(0, |all| all.count_ones(..) as i64));
            let bounds = [
                stock.capacity.map(|all| all - stock.tainted),
                pool.usage.ceiling.map(|ceiling| ceiling.at_best),
                pool.spec.limit_for(namespace).map(i64::from),
                matching,
            ];
            if bounds.into_iter().flatten().any(|most| most < *wanted) {
                return None;
            }
        }
        Some(
            asks.into_iter()
                .filter(|((.., selector), _)| selector.is_empty())
                .map(|((_, pool, _), wanted)| (pool.clone(), wanted))
                .collect(),
        )
    }
}
