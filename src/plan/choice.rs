//! Which devices an ask gets: of those that it may have, the ones that other waiters need least.

use std::sync::{Arc, OnceLock};

use super::State;
use super::assess::{Ask, Source};
use super::promises::ToOthers;
use crate::Name;
use crate::facts::catalogue::Selection;
use crate::hash::{HashMap, HashSet};

/// The selections of a pool's waiters.
#[derive(Debug, Default)]
pub struct Wanted {
    selections: Vec<Selection>,
    /// By position. Most plans give out no unit, and so never need it.
    need: OnceLock<Vec<u32>>,
}

impl Wanted {
    /// By pool.
    pub fn of_line(state: &State) -> HashMap<Name, Arc<Self>> {
        let (mut all, mut seen) = (HashMap::<Name, Self>::default(), HashSet::default());
        for (_, waiter) in state.line.distinct() {
            let shape = &waiter.shape;
            let claims = shape.claims.iter().filter_map(|name| state.claims.get(&shape.namespace, name));
            let claimed =
                claims.filter(|claim| !claim.is_allocated()).map(|claim| (&claim.spec.pool, &claim.spec.selector));
            for (pool, selector) in shape.selectors.iter().map(|(pool, selector)| (pool, selector)).chain(claimed) {
                let entry = state.pools.get(pool).filter(|_| !selector.is_empty() && seen.insert((pool, selector)));
                if let Some(selection) = entry.and_then(|entry| entry.catalogue.select(selector).ok()) {
                    all.entry(pool.clone()).or_default().selections.push(selection);
                }
            }
        }
        all.into_iter().map(|(pool, wanted)| (pool, Arc::new(wanted))).collect()
    }

    /// Each selector's need is shared among its devices, so a rare one counts for more.
    fn need_of(&self, position: usize) -> u32 {
        let need = self.need.get_or_init(|| {
            let mut need = vec![0_u32; self.selections.iter().map(|selection| selection.len()).max().unwrap_or(0)];
            for selection in &self.selections {
                let share = (1 << 16) / selection.count_ones(..).max(1) as u32;
                selection.ones().for_each(|position| need[position] = need[position].saturating_add(share));
            }
            need
        });
        need.get(position).copied().unwrap_or(0)
    }
}

impl Ask<'_> {
    /// Whether the ask's selector matches the device.
    pub fn selects(&self, node: &str, device: &str) -> bool {
        let position = || self.pool.and_then(|pool| pool.usage.inventory.position(pool.usage.domain(node), device));
        self.selection.as_ref().is_none_or(|selection| position().is_some_and(|at| selection.contains(at)))
    }

    /// Whether it could take this device, were that free.
    pub fn could_use(&self, node: &str, device: &str) -> bool {
        !self.shuns(node, device)
            && self.selects(node, device)
            && self.booked.binary_search_by_key(&device, Name::as_str).is_err()
    }

    /// The numbers of up to `count` devices that it may take, the best first. Others of its pod have `spoken_for`.
    pub fn choose(&self, node: &str, promised: ToOthers, spoken_for: &[u32], count: usize) -> Vec<u32> {
        let Some(pool) = self.pool.filter(|_| count > 0 && self.source != Source::HeldClaim) else { return Vec::new() };
        let (usage, avoid, promised) = (&pool.usage, self.avoided(node), promised.until(self.back_by));
        let domain = usage.domain(node);
        let (listed, others) = (usage.inventory.listed(domain), promised.devices(&self.pool_name, domain));
        let position = |number: u32| listed.get(number as usize).map(|(_, position)| *position);
        let returning = others.iter().filter(|(number, count)| **count < 0 && usage.is_taken(domain, **number));
        let is_open = |number: &u32| {
            self.selection.as_ref().is_none_or(|selection| position(*number).is_some_and(|at| selection.contains(at)))
                && others.get(number).is_none_or(|count| *count <= 0)
                && avoid.binary_search(number).is_err()
                && !spoken_for.contains(number)
        };
        let open = usage.untaken(domain).chain(returning.map(|(number, _)| *number)).filter(is_open);

        // A tolerated taint comes last, unless others wait for the domain, who may not tolerate it.
        let taints = pool.taints.iter().map(|active| &active.taint);
        let taints = taints.filter(|taint| taint.keeps_off() && (node.is_empty() || taint.covers_node(node)));
        let tainted: Vec<u32> = taints.filter_map(|taint| usage.inventory.number(domain, &taint.device)).collect();
        let is_contended = promised.units(&self.pool_name, domain) > 0;
        let wanted = promised.wanted(&self.pool_name).filter(|_| !listed.is_empty());
        let mut numbers: Vec<u32> =
            open.take(if wanted.is_some() { usize::MAX } else { count + tainted.len() }).collect();
        let further = tainted
            .iter()
            .filter(|number| !usage.is_taken(domain, **number) && is_open(number) && !numbers.contains(number));
        numbers.extend(std::collections::BTreeSet::from_iter(further));
        if numbers.len() > count {
            let is_confining = |number: u32| {
                let device =
                    usage.inventory.device(domain, number).filter(|_| node.is_empty() && tainted.contains(&number));
                device.is_some_and(|device| self.shunned_nodes(&[device]).next().is_some())
            };
            let need = |number: u32| wanted.zip(position(number)).map_or(0, |(wanted, at)| wanted.need_of(at));
            numbers.sort_by_cached_key(|number| {
                (is_confining(*number), need(*number), tainted.contains(number) != is_contended, *number)
            });
            numbers.truncate(count);
        }
        numbers
    }
}
