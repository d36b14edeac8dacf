//! What a pod requests in all, counted as kube-scheduler counts it.

use crate::Name;
use crate::api::keys::RESOURCE_PREFIX;
use crate::model::pod::{Container, ContainerStatus, Pod, Requirements, ResourceList};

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

    /// Whether the name is there at all, even with nothing to give.
    pub fn lists(&self, name: &str) -> bool {
        self.scalars.iter().any(|(each, _)| each == name)
    }

    /// The requests that something other than a node's kubelet might serve.
    pub fn servable(&self) -> impl Iterator<Item = &Name> {
        self.scalars.iter().filter(|(name, amount)| *amount > 0 && is_servable(name)).map(|(name, _)| name)
    }

    pub fn scalar(&self, name: &str) -> i64 {
        self.scalars.iter().find(|(each, _)| each == name).map_or(0, |(_, amount)| *amount)
    }
}

pub const DEVICE_CLASS_PREFIX: &str = "deviceclass.resource.kubernetes.io/";

pub fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/") && !name.starts_with("requests.")
}

/// DRA serves extended resources, and also a name of its own for each DeviceClass.
pub fn is_servable(name: &str) -> bool {
    is_extended(name) || name.starts_with(DEVICE_CLASS_PREFIX)
}

fn is_scalar(name: &str) -> bool {
    is_extended(name)
        || name.contains("kubernetes.io/")
        || name.starts_with("hugepages-")
        || name.starts_with("attachable-volumes-")
}

/// How a scheduler counts a pod that is being resized, from its spec, what the kubelet has allocated
/// and what it runs with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Resizes {
    /// The largest of the three for each container, added up.
    ByContainer,
    /// The largest of the three totals, which is never more.
    #[default]
    ByTotal,
}

impl Resizes {
    pub fn of_release(minor: u16) -> Self {
        if minor < 37 { Self::ByContainer } else { Self::ByTotal }
    }
}

/// The pod's effective requests.
pub fn requests(pod: &Pod) -> ResourceList {
    requests_with(pod, Resizes::default())
}

pub fn requests_with(pod: &Pod, resizes: Resizes) -> ResourceList {
    let mut total = match resizes {
        _ if pod.spec.node_name.is_empty() => aggregate(pod, |container, _| spec_requests(container)),
        Resizes::ByContainer => aggregate(pod, |container, stays| match status_of(pod, container).filter(|_| stays) {
            Some(status) => resized(pod, spec_requests(container), &status.resources, &status.allocated_resources),
            None => spec_requests(container),
        }),
        Resizes::ByTotal => largest_total(pod),
    };
    if let Some(whole_pod) = pod.spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()) {
        let is_pod_level = |name: &Name| name == "cpu" || name == "memory" || name.starts_with("hugepages-");
        let mut resized = resized(pod, whole_pod.clone(), &pod.status.resources, &pod.status.allocated_resources);
        let takes_all = resizes == Resizes::ByTotal && whole_pod.keys().any(is_pod_level);
        resized.retain(|name, _| is_pod_level(name) && (takes_all || whole_pod.contains_key(name)));
        total.extend(resized);
    }
    if let Some(overhead) = &pod.spec.overhead {
        add(&mut total, overhead);
    }
    total
}

/// The larger of the running containers and any init step. `amounts` is told whether the container stays.
fn aggregate(pod: &Pod, amounts: impl Fn(&Container, bool) -> ResourceList) -> ResourceList {
    let mut total = ResourceList::new();
    let mut peak = ResourceList::new();
    for container in &pod.spec.init_containers {
        if container.is_sidecar() {
            add(&mut total, &amounts(container, true));
        } else {
            let mut step = amounts(container, false);
            add(&mut step, &total);
            raise(&mut peak, &step);
        }
    }
    for container in &pod.spec.containers {
        add(&mut total, &amounts(container, true));
    }
    raise(&mut total, &peak);
    total
}

fn largest_total(pod: &Pod) -> ResourceList {
    let mut total = feasible(pod, aggregate(pod, |container, _| spec_requests(container)));
    let in_use = |resources: &Option<Requirements>| resources.as_ref()?.requests.clone();
    if let Some((allocated, actual)) = pod.status.allocated_resources.as_ref().zip(in_use(&pod.status.resources)) {
        raise(&mut total, allocated);
        raise(&mut total, &actual);
        return total;
    }
    let allocated = |container: &Container| {
        let reported = status_of(pod, container).and_then(|status| status.allocated_resources.clone());
        reported.unwrap_or_else(|| feasible(pod, spec_requests(container)))
    };
    let actual = |container: &Container| {
        status_of(pod, container).and_then(|status| in_use(&status.resources)).unwrap_or_else(|| allocated(container))
    };
    raise(&mut total, &aggregate(pod, |container, _| allocated(container)));
    raise(&mut total, &aggregate(pod, |container, _| actual(container)));
    total
}

/// A missing request is its limit. The API server fills that in, but a direct caller may not have.
fn spec_requests(container: &Container) -> ResourceList {
    let Some(Requirements { requests, limits }) = &container.resources else { return ResourceList::new() };
    limits.iter().chain(requests).flatten().map(|(name, amount)| (name.clone(), *amount)).collect()
}

fn status_of<'a>(pod: &'a Pod, container: &Container) -> Option<&'a ContainerStatus> {
    let mut statuses = pod.status.container_statuses.iter().chain(&pod.status.init_container_statuses);
    statuses.find(|status| status.name == container.name)
}

/// A spec that the kubelet can never grant does not count.
fn feasible(pod: &Pod, mut spec: ResourceList) -> ResourceList {
    if pod.condition("PodResizePending").is_some_and(|condition| condition.reason == "Infeasible") {
        // Berth's units are never resized, and runtimes do not report them.
        spec.retain(|name, _| name.starts_with(RESOURCE_PREFIX));
    }
    spec
}

fn resized(
    pod: &Pod,
    spec: ResourceList,
    actual: &Option<Requirements>,
    allocated: &Option<ResourceList>,
) -> ResourceList {
    let Some(actual) = actual.as_ref().filter(|_| !pod.spec.node_name.is_empty()) else { return spec };
    let mut largest = feasible(pod, spec);
    for reported in actual.requests.iter().chain(allocated) {
        raise(&mut largest, reported);
    }
    largest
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

    #[test]
    fn cpu_that_moves_between_containers_counts_twice_only_before_1_37() {
        let named = |name: &str, amount: &str| json!({"name": name, "resources": {"requests": {"cpu": amount}}});
        let mut pod = json!({
            "spec": {"nodeName": "n", "containers": [named("a", "1"), named("b", "3")]},
            "status": {"containerStatuses": [named("a", "3"), named("b", "1")]},
        });
        let by_release = |pod: &Value| {
            let pod = serde_json::from_value(pod.clone()).unwrap();
            [36, 37].map(|minor| Resources::from_list(&requests_with(&pod, Resizes::of_release(minor))).milli_cpu)
        };
        assert_eq!(by_release(&pod), [6_000, 4_000]);
        pod["status"]["allocatedResources"] = json!({"cpu": "5"});
        pod["status"]["resources"] = json!({"requests": {"cpu": "4"}});
        assert_eq!(by_release(&pod), [6_000, 5_000], "1.37 prefers the totals that the kubelet reports");
    }
}
