//! What each source wants of one pod, and how far its eviction has got.

use jiff::Timestamp;

use crate::Name;
use crate::api::meta::Version;
use crate::facts::Facts;
use crate::facts::asker::Asker;

/// Who evicts, and in what words. Each source has one constant of this type.
#[derive(Debug, PartialEq)]
pub struct EvictionKind {
    /// Tells this source's orders from the others', and labels its metrics.
    pub source: &'static str,
    /// For the pod's `DisruptionTarget` condition.
    pub condition_reason: &'static str,
    pub condition_message: &'static str,
    /// For the Events that mark and cancel the deletion.
    pub event_reason: &'static str,
    pub budgets: BudgetRule,
    /// The watches that its orders rest on. One that is behind may be hiding that they no longer hold.
    pub watches: &'static [&'static str],
}

/// Whether a PodDisruptionBudget can hold the eviction up. The orders that are least held up go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BudgetRule {
    Ignored,
    /// Only with `--eviction-api`.
    ByFlag,
    Respected,
}

/// One source's wish that a pod should go.
#[derive(Clone, Debug, PartialEq)]
pub struct EvictionOrder {
    pub kind: &'static EvictionKind,
    pub due: Timestamp,
    /// Why this pod must go, for its Events and the log.
    pub message: String,
    /// A version at which the pod was neither finished nor terminating. It saves a read.
    pub version: Option<Version>,
    /// The pool with whose other evictions it takes turns. Empty for a DRA device.
    pub pool: Name,
}

impl EvictionOrder {
    pub fn for_holder(
        facts: &Facts,
        pod: &Asker,
        kind: &'static EvictionKind,
        due: Timestamp,
        message: String,
    ) -> Self {
        let pool = facts.pools_of(&pod.shape).into_iter().next().unwrap_or_default();
        Self { kind, due, message, version: Some(pod.version).filter(|_| !pod.terminating), pool }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CaseState {
    #[default]
    Waiting,
    /// Requests are under way.
    Removing,
    /// The pod needs nothing more, though its sources may not have seen that yet.
    Done(Timestamp),
}

/// What earlier attempts did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempts {
    pub failures: u32,
    /// For this kind of eviction the pod has had its "Marking for deletion" Event, and may carry the condition.
    pub marked: Option<&'static EvictionKind>,
    /// The pod has had a warning that something stands in the way.
    pub warned: bool,
    /// A deletion got no clear answer, so it may have worked.
    pub in_doubt: bool,
}

#[derive(Debug, Default)]
pub struct Case {
    orders: Vec<EvictionOrder>,
    /// The last order that was taken back.
    pub withdrawn: Option<EvictionOrder>,
    /// The deadline that the pod's owner has been told of.
    pub announced: Option<Timestamp>,
    /// A dry run has reported the pod.
    pub spared: bool,
    pub stage: CaseState,
    pub attempts: Attempts,
}

impl Case {
    /// Adds or replaces a source's order, and says whether its time is new.
    pub fn put(&mut self, order: EvictionOrder) -> bool {
        match self.orders.iter_mut().find(|old| old.kind.source == order.kind.source) {
            Some(old) => std::mem::replace(old, order).due != old.due,
            None => {
                self.orders.reserve_exact(1);
                self.orders.push(order);
                true
            }
        }
    }

    /// Takes a source's order back, and says whether it had one.
    pub fn withdraw(&mut self, kind: &EvictionKind) -> bool {
        let place = self.orders.iter().position(|order| order.kind.source == kind.source);
        place.map(|place| self.withdrawn = Some(self.orders.remove(place))).is_some()
    }

    pub fn orders(&self) -> &[EvictionOrder] {
        &self.orders
    }

    /// The order to carry out now. One that a budget cannot hold up comes first.
    pub fn due(&self, now: Timestamp) -> Option<&EvictionOrder> {
        let due = self.orders.iter().filter(|order| order.due <= now);
        due.min_by_key(|order| (order.kind.budgets, order.due))
    }

    /// The next order to fall due.
    pub fn upcoming(&self, now: Timestamp) -> Option<&EvictionOrder> {
        self.orders.iter().filter(|order| order.due > now).min_by_key(|order| order.due)
    }
}

#[cfg(test)]
mod tests {
    use super::super::device_taint;
    use super::*;

    const FIRM: EvictionKind = device_taint("firm", &[]);
    const POLITE: EvictionKind = EvictionKind { budgets: BudgetRule::Respected, ..device_taint("polite", &[]) };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn order(kind: &'static EvictionKind, second: i64) -> EvictionOrder {
        EvictionOrder { kind, due: at(second), message: String::new(), version: None, pool: Name::default() }
    }

    #[test]
    fn each_source_keeps_its_own_order() {
        let mut case = Case::default();
        assert!(case.put(order(&FIRM, 10)) && case.put(order(&POLITE, 20)));
        assert!(!case.put(EvictionOrder { version: Some(Version(7)), ..order(&FIRM, 10) }));
        assert_eq!(case.upcoming(at(0)).unwrap().version, Some(Version(7)));
        assert!(case.put(order(&FIRM, 30)));
        assert_eq!((case.due(at(19)), case.upcoming(at(19))), (None, Some(&order(&POLITE, 20))));
        assert!(case.withdraw(&POLITE) && !case.withdraw(&POLITE));
        assert_eq!(case.orders(), [order(&FIRM, 30)]);
    }

    #[test]
    fn a_budget_that_stops_one_source_does_not_shield_the_pod_from_another() {
        let mut case = Case::default();
        case.put(order(&POLITE, 10));
        case.put(order(&FIRM, 20));
        assert_eq!(case.due(at(10)), Some(&order(&POLITE, 10)));
        assert_eq!(case.due(at(20)), Some(&order(&FIRM, 20)));
    }
}
