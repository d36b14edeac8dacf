//! Loans of several pools in the line. Each pool has a Claim, a *part*, and the parts wait as one request.

use smol_str::format_smolstr;

use super::{Dispatcher, Urgency};
use crate::Name;
use crate::api::Claim;
use crate::api::claim::PartOf;
use crate::api::meta::ObjectRef;
use crate::facts::Facts;
use crate::hash::HashMap;
use crate::model::units;
use crate::plan::Request;

/// With its namespace.
type Loan = (Name, PartOf);

#[derive(Default)]
pub(super) struct Loans {
    /// By the UID of a part, so that its going is noticed.
    of_parts: HashMap<Name, Loan>,
    /// The ID of each one's request.
    in_line: HashMap<Loan, Name>,
}

impl Dispatcher {
    /// False if the Claim is no part of such a loan, and never was.
    pub(super) fn follow_part(&mut self, part: &ObjectRef, facts: &Facts) -> bool {
        let present = facts.claims.find(part).and_then(|claim| Some((part.namespace.clone(), claim.loan()?.clone())));
        let known = self.loans.of_parts.remove(&part.uid);
        self.loans.of_parts.extend(present.clone().map(|loan| (part.uid.clone(), loan)));
        let Some(loan) = present.or(known) else { return false };

        let new = self.request_for(&loan, facts);
        let old = self.loans.in_line.remove(&loan).and_then(|id| self.line.get(&id)).cloned();
        for member in old.iter().flat_map(|old| &old.members) {
            if new.as_ref().is_none_or(|new| !new.has_member(&member.uid)) {
                let claim = member.shape.claims.first().and_then(|name| facts.claims.get(&loan.0, name));
                self.dismiss(&member.uid, claim.is_some_and(|claim| claim.is_allocated()));
            }
        }
        if let Some(old) = old.filter(|old| new.as_ref().is_none_or(|new| new.id() != old.id())) {
            self.line.remove(old.id());
            self.disturb(&old.pools, Urgency::BeforeNextAnswer);
        }
        if let Some(new) = new {
            self.loans.in_line.insert(loan, new.id().clone());
            self.join(new, facts);
        }
        true
    }

    /// `None` while a part is missing, and once the loan has been met.
    fn request_for(&self, (namespace, loan): &Loan, facts: &Facts) -> Option<Request> {
        let asks = units::parse(&loan.ask).ok()?;
        let part = |(pool, _): (Name, u32)| {
            let claim: &Claim = facts.claims.get(namespace, &loan.claim_for(&pool))?;
            (claim.loan() == Some(loan) && claim.spec.pool == pool && !claim.is_deleted() && !claim.is_expired())
                .then_some(claim)
        };
        let parts: Vec<&Claim> = asks.all().map(part).collect::<Option<_>>()?;
        let left_to_take = |choice: &Vec<(Name, u32)>| {
            let is_in = |claim: &&Claim| {
                choice.iter().any(|(pool, _)| *pool == claim.spec.pool) || asks.plain.contains_key(&claim.spec.pool)
            };
            let (taken, passed_over): (Vec<&Claim>, Vec<_>) = parts.iter().copied().partition(is_in);
            let pending = taken.into_iter().filter(|claim| !claim.is_allocated());
            passed_over.iter().all(|claim| !claim.is_allocated()).then(|| Vec::from_iter(pending))
        };
        let ways = Vec::from_iter(asks.choices().iter().filter_map(left_to_take));
        // A part that was made or edited later must not go first on the strength of the others.
        let newest = ways.iter().flatten().map(|claim| facts.claims.in_line_since(claim)).max()?;
        let has_begun = parts.iter().any(|claim| {
            self.is_underway(&claim.metadata.uid) || claim.allocated_at().is_some_and(|time| time.time() >= newest)
        });
        let uid = format_smolstr!("{}/loan", parts.first()?.metadata.uid);
        let object = ObjectRef { namespace: namespace.clone(), name: loan.name.clone(), uid };
        Request::of_loan(facts, &object, Some(&ways).filter(|ways| !ways.iter().any(Vec::is_empty))?, has_begun)
    }
}
