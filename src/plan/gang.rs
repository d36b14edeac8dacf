//! Sets units aside for all the pods of a gang, or lets it collect them, or gives it nothing.

use super::assess::Assessment;
use super::line::{Waiter, Who};
use super::planner::{Planner, Share};
use super::promises::{Promise, Promises};
use crate::Name;
use crate::hash::HashMap;
use crate::model::gang::GangId;
use crate::model::shape::Shape;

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
        let collects = wanted.is_some()
            && self.could_place_all(members().map(|(_, waiter)| waiter))
            && self.find_short(&assessment, short, None).is_some();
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

    /// Whether idle pools would have units for all its pods of each shape, within reach of each one's nodes.
    fn could_place_all<'w>(&self, members: impl Iterator<Item = &'w Waiter>) -> bool {
        let (mut alike, nothing) = (HashMap::<&Shape, usize>::default(), Promises::default());
        members.for_each(|waiter| *alike.entry(&waiter.shape).or_default() += 1);
        alike.into_iter().all(|(shape, pods)| {
            Assessment::new(self.state, shape, Who::Pod, "", nothing.seen_by(&[])).asks.iter().all(|ask| {
                let Some(pool) = ask.pool else { return false };
                let room_on = |node: &str| {
                    let (inventory, domain) = (&pool.usage.inventory, pool.usage.domain(node));
                    let usable = match inventory.listed(domain) {
                        [] => (inventory.capacity(domain) as usize).saturating_sub(ask.avoided(node).len()),
                        listed => listed.iter().filter(|(device, _)| ask.could_use(node, device)).count(),
                    };
                    usable / ask.count.max(1) as usize
                };
                let nodes = self
                    .state
                    .known_nodes()
                    .filter(|(node, _)| shape.constraints.allow(node) && pool.spec.node_selector.matches(&node.labels));
                pods <= if pool.ties_claims_to_a_node() {
                    nodes.map(|(node, _)| room_on(&node.name)).sum()
                } else {
                    room_on("")
                }
            })
        })
    }

    /// By pool. `None` if the pools could never give that much at once.
    fn wanted_by_gang<'w>(&self, members: impl Iterator<Item = &'w Waiter>) -> Option<Vec<(Name, i64)>> {
        let mut asks: HashMap<(&Name, &Name), i64> = HashMap::default();
        for shape in members.map(|waiter| &waiter.shape) {
            shape
                .units
                .iter()
                .for_each(|(pool, count)| *asks.entry((&shape.namespace, pool)).or_default() += i64::from(*count));
        }
        let within_bounds = |((namespace, name), wanted): ((&Name, &Name), i64)| {
            let pool = self.state.pools.get(name)?;
            let stock = self.state.stock(pool);
            let bounds = [
                stock.capacity.map(|all| all - stock.tainted),
                pool.usage.ceiling.map(|ceiling| ceiling.at_best),
                pool.spec.limit_for(namespace).map(i64::from),
            ];
            bounds.into_iter().flatten().all(|most| most >= wanted).then(|| (name.clone(), wanted))
        };
        asks.into_iter().map(within_bounds).collect()
    }
}
