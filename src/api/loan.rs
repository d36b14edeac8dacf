//! What `berth borrow` and the leader tell each other through a loan's Claim.

use std::time::Duration;

use jiff::Timestamp;

use super::Claim;
use super::claim::{AllocationMode, PartOf};
use crate::Name;

/// An annotation. While `berth borrow` waits, it keeps giving it new values. It is absent if no process attends the loan.
pub const ATTENDED: &str = "berth.dev/attended";
/// Its value while a command uses the units.
pub const RUNNING: &str = "running";

pub const SIGN_OF_LIFE_EVERY: Duration = Duration::from_secs(8);
/// After this long with none, the Claim is deleted.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(25);
/// The most for which a loan that is cut short keeps its units, so that its command ends before they go on.
pub const TIME_TO_STOP: Duration = Duration::from_secs(15);
/// As long as its Events are, by default.
pub const ENDED_KEPT_FOR: Duration = Duration::from_secs(3_600);
/// A recalled Claim has this many seconds left.
pub const RECALL_NOTICE: u32 = 60;
pub const RECALLED: &str = "recalled for a team that is below its guarantee";

impl Claim {
    pub fn is_loan(&self) -> bool {
        !self.spec.borrower.is_empty() && self.spec.allocation_mode == AllocationMode::Immediate
    }

    /// The loan with whose other Claims it waits. Those of a booking have their units kept one by one.
    pub fn loan(&self) -> Option<&PartOf> {
        self.spec.part_of.as_ref().filter(|_| self.spec.not_before.is_none())
    }

    /// `None` unless its borrower has yet to take the units over.
    pub fn sign_of_life(&self) -> Option<&Name> {
        self.metadata.annotations.attended.as_ref().filter(|value| *value != RUNNING)
    }

    pub fn runs_a_command(&self) -> bool {
        self.metadata.annotations.attended.as_ref().is_some_and(|value| value == RUNNING)
    }

    /// For one that was deleted or has expired: until when its command may still be using the units.
    pub fn command_stops_by(&self) -> Option<Timestamp> {
        let after_deletion = self.metadata.deletion_timestamp.and_then(|time| time.checked_add(TIME_TO_STOP).ok());
        after_deletion.into_iter().chain(self.status.expires_at).min().filter(|_| self.runs_a_command())
    }
}
