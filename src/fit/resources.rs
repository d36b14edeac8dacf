//! What a pod requests in all, counted as kube-scheduler counts it.

use crate::Name;
use crate::api::keys::RESOURCE_PREFIX;
use crate::cluster::pod::{Container, Pod, Requirements, ResourceList};

/// Amounts as the scheduler compares them: cpu in thousandths, the rest in whole units.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    pub milli_cpu: i64,
    pub memory: i64,
    pub ephemeral_storage: i64,
    /// Huge pages and extended resources, sorted by name. Berth's own pools are not among them.
    pub scalars: Box<[(Name, i64)]>,
}

impl Resources {
    pub fn from_list(list: &ResourceList) -> Self {
        let amount = |name| list.get(name).copied().unwrap_or_default();
        let scalars = list.iter().filter(|(name, _)| is_scalar(name) && !name.starts_with(RESOURCE_PREFIX));
        Self {
            milli_cpu: amount("cpu").millis(),
            memory: amount("memory").units(),
            ephemeral_storage: amount("ephemeral-storage").units(),
            scalars: scalars.map(|(name, amount)| (name.clone(), amount.units())).collect(),
        }
    }

    pub fn scalar(&self, name: &str) -> i64 {
        self.scalars.iter().find(|(each, _)| each == name).map_or(0, |(_, amount)| *amount)
    }
}

pub fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/") && !name.starts_with("requests.")
}

fn is_scalar(name: &str) -> bool {
    is_extended(name)
        || name.contains("kubernetes.io/")
        || name.starts_with("hugepages-")
        || name.starts_with("attachable-volumes-")
}

/// The pod's effective requests. On a node, a pod that is being resized counts at the largest of
/// its spec, what the kubelet has allocated and what it runs with.
pub fn requests(pod: &Pod) -> ResourceList {
    let mut total = ResourceList::new();
    let mut peak = ResourceList::new();
    for container in &pod.spec.init_containers {
        if container.restart_policy.as_deref() == Some("Always") {
            add(&mut total, &running_requests(pod, container));
        } else {
            let mut step = spec_requests(container);
            add(&mut step, &total);
            raise(&mut peak, &step);
        }
    }
    for container in &pod.spec.containers {
        add(&mut total, &running_requests(pod, container));
    }
    raise(&mut total, &peak);

    if let Some(whole_pod) = pod.spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()) {
        let mut resized = resized(pod, whole_pod.clone(), &pod.status.resources, &pod.status.allocated_resources);
        resized.retain(|name, _| {
            whole_pod.contains_key(name) && (name == "cpu" || name == "memory" || name.starts_with("hugepages-"))
        });
        total.extend(resized);
    }
    if let Some(overhead) = &pod.spec.overhead {
        add(&mut total, overhead);
    }
    total
}

/// A missing request is its limit. The API server fills that in, but a direct caller may not have.
fn spec_requests(container: &Container) -> ResourceList {
    let Some(Requirements { requests, limits }) = &container.resources else { return ResourceList::new() };
    limits.iter().chain(requests).flatten().map(|(name, amount)| (name.clone(), *amount)).collect()
}

fn running_requests(pod: &Pod, container: &Container) -> ResourceList {
    let mut statuses = pod.status.container_statuses.iter().chain(&pod.status.init_container_statuses);
    match statuses.find(|status| status.name == container.name) {
        Some(status) => resized(pod, spec_requests(container), &status.resources, &status.allocated_resources),
        None => spec_requests(container),
    }
}

fn resized(
    pod: &Pod,
    mut spec: ResourceList,
    actual: &Option<Requirements>,
    allocated: &Option<ResourceList>,
) -> ResourceList {
    let Some(actual) = actual.as_ref().filter(|_| !pod.spec.node_name.is_empty()) else { return spec };
    if pod.condition("PodResizePending").is_some_and(|condition| condition.reason == "Infeasible") {
        // Berth's units are never resized, and runtimes do not report them.
        spec.retain(|name, _| name.starts_with(RESOURCE_PREFIX));
    }
    for reported in actual.requests.iter().chain(allocated) {
        raise(&mut spec, reported);
    }
    spec
}

fn add(total: &mut ResourceList, more: &ResourceList) {
    for (name, amount) in more {
        *total.entry(name.clone()).or_default() += *amount;
    }
}

fn raise(floor: &mut ResourceList, to: &ResourceList) {
    for (name, amount) in to {
        let entry = floor.entry(name.clone()).or_insert(*amount);
        *entry = (*entry).max(*amount);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn cpu(amount: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": amount}}})
    }

    fn sidecar(amount: &str) -> Value {
        json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": amount}}})
    }

    fn milli_cpu(pod: Value) -> i64 {
        Resources::from_list(&requests(&serde_json::from_value(pod).unwrap())).milli_cpu
    }

    #[test]
    fn init_containers_run_in_turn_and_sidecars_stay() {
        for (init, main, expected) in [
            (vec![cpu("10"), cpu("10"), cpu("10")], "1", 10_000),
            (vec![sidecar("8")], "10", 18_000),
            (vec![sidecar("2"), cpu("5")], "1", 7_000),
            (vec![cpu("5"), sidecar("2")], "1", 5_000),
        ] {
            assert_eq!(milli_cpu(json!({"spec": {"initContainers": init, "containers": [cpu(main)]}})), expected);
        }
    }

    #[test]
    fn the_pod_level_replaces_the_total_and_overhead_comes_last() {
        let spec =
            json!({"containers": [cpu("1")], "resources": {"requests": {"cpu": "3"}}, "overhead": {"cpu": "250m"}});
        assert_eq!(milli_cpu(json!({"spec": spec})), 3_250);
    }

    #[test]
    fn rounding_happens_once() {
        assert_eq!(milli_cpu(json!({"spec": {"containers": [cpu("400u"), cpu("400u")]}})), 1);
    }

    #[test]
    fn a_resize_counts_at_its_largest_unless_it_is_infeasible() {
        let pod = |spec: &str, reason: &str| {
            json!({
                "spec": {"nodeName": "n", "containers": [cpu(spec)]},
                "status": {
                    "conditions": [{"type": "PodResizePending", "reason": reason}],
                    "containerStatuses": [{"name": "c", "resources": {"requests": {"cpu": "1"}}, "allocatedResources": {"cpu": "3"}}],
                },
            })
        };
        assert_eq!(milli_cpu(pod("1", "Deferred")), 3_000);
        assert_eq!(milli_cpu(pod("9", "Deferred")), 9_000);
        assert_eq!(milli_cpu(pod("9", "Infeasible")), 3_000);
    }
}
