//! Units that a pod has for one step.

use serde_json::{Value, json};

use super::site::{Site, ask, noted, ranked};
use crate::dispatch::testing::with;

/// It has `seats` for its init container, and `sim` to its end.
fn running_flow() -> (Site, Value) {
    let mut site = Site::new(json!({"capacity": 1, "preemption": "LowerPriority", "maxHoldSeconds": 600}));
    site.world.pool("sim", json!({"capacity": 1}));
    site.world.served_at = Some(crate::clock::now());
    let mut flow =
        with(noted(ask("a-flow", 1), "units", "sim=1"), "spec", "initContainers", json!([{"name": "compile"}]));
    flow["metadata"]["annotations"]["until.berth.dev/seats"] = "compile".into();
    let flow = site.world.run(with(flow, "spec", "restartPolicy", "Never".into()), "a");
    (site, flow)
}

fn compiled(flow: &Value, reason: &str) -> Value {
    let statuses = json!([{"name": "compile", "state": {"terminated": {"reason": reason}}}]);
    with(flow.clone(), "status", "initContainerStatuses", statuses)
}

#[test]
fn the_units_are_due_back_only_once_the_container_has_ended_for_good() {
    let (mut site, flow) = running_flow();
    let could_restart = with(compiled(&flow, "Error"), "spec", "restartPolicy", "OnFailure".into());
    for pod in [flow.clone(), compiled(&flow, "ContainerStatusUnknown"), could_restart] {
        site.world.apply(pod);
        assert_eq!(site.world.state.tickets_due("a-flow"), None);
    }
    site.world.apply(compiled(&flow, "Completed"));
    assert!(site.world.state.tickets_due("a-flow").is_some());
}

#[test]
fn after_its_step_the_pod_is_no_victim_and_has_no_limit_for_that_pool() {
    let (mut site, flow) = running_flow();
    let (state, now) = (&site.world.state, crate::clock::now());
    let ends = ["seats", "sim"]
        .map(|pool| state.free_by(&state.pools[pool], &state.holds.of_pool(pool).next().unwrap().1.spec, now));
    assert!(ends[0].is_some() && ends[1].is_none(), "the first pool's limit says nothing of the second's units");
    assert_eq!(site.add([ranked(ask("urgent", 1), 10)]).victims(), ["a-flow"]);
    site.world.apply(compiled(&flow, "Completed"));
    assert!(site.victims().is_empty());
    assert_eq!(site.world.state.time_is_up_at(site.world.state.pods.get("a-flow").unwrap()), None);
}
