//! Goes down the line once, and says what to set aside for whom, whom to call and whose gate to lift.
//!
//! Only a waiter for which everything is set aside is called, so a freed seat costs one patch, and
//! the pass looks at one pod of each lane of the tail, however long the line.

use super::State;
use super::assess::Assessment;
use super::line::{Assignment, Gate, Line, Plan, Waiter};
use super::planner::{Planner, Share};
use super::promises::Promises;
use crate::Name;
use crate::hash::HashMap;

pub fn plan(state: &State) -> Plan {
    let line = &state.line;
    let mut planner = Planner::new(state, line.set_aside().chain(line.stalls.overbooking()).collect());
    let is_overbooked = line.stalls.overbooking().next().is_some();
    let (mut plan, writes_underway) = (Plan::default(), line.writes_underway());
    let mut at_front: HashMap<&Name, usize> = HashMap::default();
    let mut walk = line.walk();
    while let Some((rank, waiter)) = walk.next() {
        let uid = &rank.object.uid;
        if line.is_underway(uid) {
            continue;
        }
        let contends = !waiter.is_paused() && !line.stalls.has_tried(&waiter.pools, uid);
        let has_hope = contends && !(is_overbooked && lacks_real_units(state, waiter, uid));
        let share = if has_hope { planner.serve(waiter, uid) } else { Share::default() };
        let writes = if share.is_complete { Line::large(state.holds_wanted_by(&waiter.shape)) } else { 0 };
        let is_called = share.is_complete && !Line::is_too_much(writes_underway + plan.called_writes, writes);
        let is_near_front = line.front_length == 0
            || waiter.pools.iter().all(|pool| at_front.get(pool).is_none_or(|ahead| *ahead < line.front_length));
        let mut is_next = false;
        if is_called {
            plan.called_writes += writes;
        } else if contends {
            waiter.pools.iter().for_each(|pool| is_next |= plan.contested.insert(pool.clone()));
            waiter.pools.iter().for_each(|pool| *at_front.entry(pool).or_default() += 1);
        }
        // Units are kept only for a pod that the scheduler can be asked about.
        if waiter.gate != Gate::Closed || is_called || is_near_front || !share.promises.is_empty() {
            plan.assignments.push(Assignment { rank: rank.clone(), share, is_called, is_next });
        } else {
            walk.skip_its_like();
        }
    }
    plan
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
