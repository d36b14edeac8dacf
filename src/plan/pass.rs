//! Goes down the line once, and says what to set aside for whom, whom to call and whose gate to lift.
//!
//! Only a waiter for which everything is set aside is called, so a freed seat costs one patch, and
//! the pass looks at one pod of each lane of the tail, however long the line.

use super::State;
use super::assess::Assessment;
use super::choice::Wanted;
use super::line::{Assignment, Gate, Line, Plan, Waiter};
use super::planner::{Planner, Share};
use super::promises::Promises;
use crate::Name;
use crate::hash::{HashMap, HashSet};
use crate::model::gang::GangId;

/// The leader takes the units of this many pods well within their turns. In a burst, the rest keep theirs meanwhile.
const MOST_CALLED_WITHOUT_SCHEDULER: usize = 64;

pub fn plan(state: &State) -> Plan {
    let line = &state.line;
    let mut planner = Planner::new(state, line.set_aside().chain(line.stalls.overbooking()).collect());
    planner.promised.wanted = Wanted::of_line(state);
    let is_overbooked = line.stalls.overbooking().next().is_some();
    let (mut plan, mut front) = (Plan::default(), Front::new(state));
    let (writes_underway, mut is_held_up) = (line.writes_underway(), false);
    let mut nodeless_called = 0;
    let mut gangs = GangShares::default();
    line.starting_gangs().into_iter().for_each(|id| gangs.serve(&mut planner, id));
    let mut walk = state.walk();
    while let Some((rank, waiter)) = walk.next(&planner.promised) {
        let (uid, pools) = (&rank.object.uid, &waiter.pools);
        if line.is_underway(uid) {
            continue;
        }
        let sits_out = waiter.is_paused() || line.stalls.has_tried(pools, uid);
        let is_passed_over = (waiter.shape.has_claimed_volumes && line.stalls.has_given_up_on_volumes(pools))
            || (is_overbooked && lacks_real_units(state, waiter, uid));
        let share = match &waiter.shape.gang {
            Some(id) => {
                if !is_overbooked {
                    gangs.serve(&mut planner, id);
                }
                gangs.shares.remove(uid).unwrap_or_default()
            }
            None if sits_out || is_passed_over => Share::default(),
            None => planner.serve(waiter, uid),
        };

        let writes = if share.is_complete { Line::large(state.holds_wanted_by(&waiter.shape)) } else { 0 };
        // Once a large ask must wait to write, no later one goes before it.
        is_held_up |= Line::is_too_much(writes_underway + plan.called_writes, writes);
        plan.called_writes += writes;
        nodeless_called += usize::from(share.is_complete && waiter.shape.is_nodeless());
        let is_in_backlog = waiter.shape.is_nodeless() && nodeless_called > MOST_CALLED_WITHOUT_SCHEDULER;
        let must_wait = (is_held_up && writes > 0) || is_in_backlog || waiter.is_paused();
        let is_called = share.is_complete && !must_wait;

        // Units are kept only for a pod that the scheduler can be asked about.
        let is_at_front = waiter.gate != Gate::Closed
            || share.is_complete
            || !share.promises.is_empty()
            || (waiter.needs_scheduler()
                && waiter.shape.gang.is_none()
                && front.has_room_for(waiter, &planner.promised));
        let mut is_next = false;
        if !is_called && !waiter.is_paused() {
            pools.iter().for_each(|pool| is_next |= plan.contested.insert(pool.clone()));
        }
        if !is_at_front {
            walk.skip_its_like();
            continue;
        }
        if !is_called && !sits_out && !waiter.shape.is_nodeless() && waiter.shape.gang.is_none() {
            front.add(waiter);
        }
        plan.assignments.push(Assignment { rank: rank.clone(), share, is_called, is_next });
    }
    Plan { wanted: planner.promised.wanted, called_gangs: gangs.called, ..plan }
}

/// A gang is served whole when the first of its pods comes up. Each then finds its share here.
#[derive(Default)]
struct GangShares<'a> {
    seen: HashSet<&'a GangId>,
    called: HashSet<GangId>,
    /// By UID.
    shares: HashMap<Name, Share>,
}

impl<'a> GangShares<'a> {
    fn serve(&mut self, planner: &mut Planner, id: &'a GangId) {
        if self.seen.insert(id) && !planner.state.line.gang_sits_out(id) {
            let shares = planner.serve_gang(id);
            self.called.extend(shares.iter().all(|(_, share)| share.is_complete).then(|| id.clone()));
            self.shares.extend(shares);
        }
    }
}

/// Those so far whom the scheduler sees, and who still wait.
struct Front<'a> {
    state: &'a State,
    lengths: HashMap<&'a Name, usize>,
    /// Each pool with the namespaces that are among them.
    namespaces: HashSet<(&'a Name, &'a Name)>,
    /// By pool, once it has been needed.
    unused: HashMap<&'a Name, i64>,
}

impl<'a> Front<'a> {
    fn new(state: &'a State) -> Self {
        let mut front =
            Self { state, lengths: HashMap::default(), namespaces: HashSet::default(), unused: HashMap::default() };
        // The order of a FairShare pool keeps changing, so all who were let through count, wherever they now stand.
        let open = state
            .line
            .distinct()
            .filter(|(_, waiter)| front_counts_from_the_start(state, waiter) && !waiter.is_paused());
        open.for_each(|(_, waiter)| front.count(waiter));
        front
    }

    fn add(&mut self, waiter: &'a Waiter) {
        if !front_counts_from_the_start(self.state, waiter) {
            self.count(waiter);
        }
    }

    fn count(&mut self, waiter: &'a Waiter) {
        for pool in &waiter.pools {
            *self.lengths.entry(pool).or_default() += 1;
            self.namespaces.insert((pool, &waiter.shape.namespace));
        }
    }

    /// Where units idle, those at the front cannot use them. Each namespace then has one place of its
    /// own, since its pod may only need the scheduler or an autoscaler to make room on a node.
    fn has_room_for(&mut self, waiter: &'a Waiter, promised: &Promises) -> bool {
        let Self { state, lengths, namespaces, unused } = self;
        let unused_of = |name| state.pools.get(name).map_or(0, |pool| state.unused(pool));
        let mut has_room = |pool: &'a Name| {
            lengths.get(pool).is_none_or(|length| *length < state.line.front_length)
                || (!namespaces.contains(&(pool, &waiter.shape.namespace))
                    && *unused.entry(pool).or_insert_with(|| unused_of(pool)) > promised.total(pool).max(0))
        };
        state.line.front_length == 0 || waiter.pools.iter().all(&mut has_room)
    }
}

fn front_counts_from_the_start(state: &State, waiter: &Waiter) -> bool {
    let is_fair = |pool: &Name| state.pools.get(pool).is_some_and(|pool| pool.spec.is_fair());
    waiter.gate != Gate::Closed && waiter.needs_scheduler() && waiter.pools.iter().any(is_fair)
}

/// Whether it would be refused even if nothing were set aside for anyone.
fn lacks_real_units(state: &State, waiter: &Waiter, uid: &str) -> bool {
    Assessment::new(state, &waiter.shape, waiter.who, uid, Promises::default().seen_by(&[])).fails_everywhere()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::plan::testing::{World, gated, pod};

    #[test]
    fn a_pass_over_ten_thousand_is_as_long_as_one_over_a_hundred() {
        let lengths = [100, 10_000].map(|length| {
            let mut world = World::new(&["a"]);
            world.pool("seats", json!({"capacity": 1}));
            world.run(pod("holder", &[("seats", 1)]), "a");
            (0..length).for_each(|at| drop(world.apply(gated(pod(&format!("w{at}"), &[("seats", 1)])))));
            world.woken();
            (world.state.line.distinct().count(), super::plan(&world.state).assignments.len())
        });
        assert_eq!(lengths, [(33, 32); 2]);
    }
}
