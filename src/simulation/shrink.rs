//! Reduces a workload that fails to a small one that still does.

use serde_json::{Value, json};

use super::promises::workload::{Step, Workload, terse};

/// A workload means nothing without these.
const NEEDED: [&str; 13] = [
    "name",
    "step",
    "namespace",
    "pool",
    "runs",
    "kept",
    "lasts",
    "capacity",
    "tokens",
    "devices",
    "claim",
    "order",
    "units",
];

pub fn shrink(mut workload: Workload, fails: impl Fn(&Workload) -> bool) -> Workload {
    loop {
        let before = workload.clone();
        let mut length = workload.steps.len().div_ceil(2);
        while length > 0 {
            simplify(&mut workload, &fails, |workload| without_steps(workload, length));
            length /= 2;
        }
        simplify(&mut workload, &fails, without_a_pool);
        simplify(&mut workload, &fails, without_a_field);
        if workload == before {
            return workload;
        }
    }
}

/// Goes through the simpler workloads once, keeping each that fails.
fn simplify(workload: &mut Workload, fails: impl Fn(&Workload) -> bool, simpler: impl Fn(&Workload) -> Vec<Workload>) {
    let mut tried = 0;
    while let Some((skipped, found)) =
        simpler(workload).into_iter().skip(tried).enumerate().find(|(_, each)| fails(each))
    {
        (*workload, tried) = (found, tried + skipped);
    }
}

fn without_steps(workload: &Workload, length: usize) -> Vec<Workload> {
    let without = |from: usize| {
        let mut simpler = workload.clone();
        simpler.steps.drain(from..workload.steps.len().min(from + length));
        simpler
    };
    (0..workload.steps.len()).step_by(length).map(without).collect()
}

fn without_a_pool(workload: &Workload) -> Vec<Workload> {
    let without = |pool: &String| {
        let mut simpler = workload.clone();
        simpler.pools.remove(pool);
        simpler.steps.retain_mut(|(_, step)| match step {
            Step::Pod(pod) => {
                pod.forget(pool);
                !pod.units.is_empty() || !pod.claim.is_empty()
            }
            Step::Claim(each) => {
                each.with.remove(pool);
                each.pool != *pool
            }
            Step::Taint(each) => each.pool != *pool,
            Step::Desks(each) => each.pool != *pool,
            Step::Restart(_) => true,
        });
        simpler
    };
    workload.pools.keys().map(without).collect()
}

fn without_a_field(workload: &Workload) -> Vec<Workload> {
    let mut whole = json!(workload);
    whole["steps"].as_array_mut().unwrap().iter_mut().for_each(|step| step[1] = terse(step[1].take()));
    let pools = workload.pools.keys().map(|pool| format!("/pools/{pool}"));
    let steps =
        (0..workload.steps.len()).flat_map(|at| ["pod", "claim", "taint"].map(|kind| format!("/steps/{at}/1/{kind}")));
    let mut simpler = Vec::new();
    for path in pools.chain(steps) {
        let fields = whole.pointer(&path).and_then(Value::as_object).into_iter().flat_map(|fields| fields.keys());
        for field in fields.filter(|field| !NEEDED.contains(&field.as_str())) {
            let mut copy = whole.clone();
            copy.pointer_mut(&path).and_then(Value::as_object_mut).unwrap().remove(field);
            let mut copy: Workload = serde_json::from_value(copy).unwrap();
            for (_, step) in &mut copy.steps {
                if let Step::Pod(pod) = step {
                    pod.forget("");
                }
            }
            simpler.push(copy);
        }
    }
    simpler
}

#[test]
fn only_what_the_failure_needs_is_left() {
    let is_urgent_gang = |(_, step): &(u32, Step)| matches!(step, Step::Pod(pod) if pod.gang > 0 && pod.priority > 0 && pod.claim.is_empty());
    let has_restart = |workload: &Workload| workload.steps.iter().any(|(_, step)| matches!(step, Step::Restart(_)));
    let fails = |workload: &Workload| workload.steps.iter().any(is_urgent_gang) && has_restart(workload);
    let small = shrink((0..).map(|seed| Workload::random(seed, "", 1)).find(fails).unwrap(), fails);
    assert!(fails(&small));
    assert_eq!((small.pools.len(), small.steps.len()), (1, 2), "{small}");
    assert!(!small.to_string().contains("grace") && !small.to_string().contains("shareable"), "{small}");
    assert_eq!(serde_json::from_str::<Workload>(&small.to_string()).unwrap(), small);
}
