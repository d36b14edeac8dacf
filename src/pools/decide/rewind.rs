//! Brings the head of a long line near the front of kube-scheduler's own queue.
//!
//! Any change to a bound pod makes the scheduler try every waiter once more, in the order of their
//! last tries. So it goes round a ring, and comes to rest where it was at the last such change.
//! After a hand-off that change is the bind, which leaves it just past the next in line: the worst
//! place. One more change, made just before it reaches that pod, makes it rest there instead.

use crate::Name;
use crate::cluster::meta::{ObjectRef, Version};
use crate::pools::state::State;

/// The scheduler goes round a shorter ring in about a tenth of a second.
const LONG_LINE: usize = 150;
/// How many pods before the head the change is made, so that it reaches the scheduler in time.
const LEAD: usize = 24;

/// A hand-off after which the scheduler's queue is yet to be rewound.
pub struct Rewind {
    /// The pod that was served. It is the one to change, once it is bound.
    served: Name,
    /// The waiter at whose next refusal to do so.
    cue: Name,
}

impl State {
    /// This waiter has passed filter in its turn.
    pub(super) fn prepare_rewind(&mut self, served: &Name) {
        if let Some(cue) = self.find_cue(served) {
            self.line.rewind = Some(Rewind { served: served.clone(), cue });
        }
    }

    fn find_cue(&self, served: &str) -> Option<Name> {
        let pools = self.pools_of(&self.line.get(served)?.shape);
        let (head_rank, head) = self.line.iter().find(|(_, waiter)| {
            waiter.is_next && self.pools_of(&waiter.shape).iter().any(|pool| pools.contains(pool))
        })?;
        // Each priority has a ring of its own.
        let ring = self.line.iter().filter(|(rank, waiter)| rank.ties_in_priority(head_rank) && waiter.refusal > 0);
        let mut before_head: Vec<(u64, &Name)> =
            ring.map(|(rank, waiter)| (head.refusal.wrapping_sub(waiter.refusal), &rank.object.uid)).collect();
        (before_head.len() >= LONG_LINE).then(|| before_head.select_nth_unstable(LEAD).1.1.clone())
    }

    /// The bound pod to change now that this waiter has been refused. At most one for each hand-off.
    pub fn take_rewind(&mut self, refused: &str) -> Option<(ObjectRef, Version)> {
        let rewind = self.line.rewind.as_ref().filter(|rewind| rewind.cue == refused)?;
        let holder = self.pods.get(&rewind.served).filter(|pod| pod.is_bound())?;
        self.line.rewind = None;
        Some((holder.object.clone(), holder.version))
    }
}
