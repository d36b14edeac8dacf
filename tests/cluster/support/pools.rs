//! Pools, Claims and the pods that ask for them.

use std::collections::BTreeMap;

use super::*;

impl Lab {
    /// On the shared control plane, with nodes `n1`, `n2` and so on.
    pub async fn with_nodes(count: usize) -> Self {
        let lab = Self::shared().await;
        for number in 1..=count {
            lab.node(&format!("n{number}"), json!({})).await;
        }
        lab
    }

    /// Creates a Pool with a name of this test's own.
    pub async fn pool(&self, name: &str, spec: Value) -> Value {
        let metadata = json!({"name": self.unique(name)});
        self.create(json!({"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": metadata, "spec": spec})).await
    }

    /// Creates a Claim on the pool. `spec` is merged into its spec.
    pub async fn claim(&self, claim: &str, pool: &Value, spec: Value) -> Value {
        let (metadata, spec) =
            (json!({"namespace": self.id, "name": claim}), merged(json!({"pool": name(pool)}), spec));
        self.create(json!({"apiVersion": "berth.dev/v1", "kind": "Claim", "metadata": metadata, "spec": spec})).await
    }

    /// A pod that asks by limit, not yet created. `more` is merged into it.
    pub fn pod_asking(&self, pod: &str, asks: &[(&Value, u32)], more: Value) -> Value {
        let limits: BTreeMap<String, u32> =
            asks.iter().map(|(pool, count)| (format!("berth.dev/{}", name(pool)), *count)).collect();
        let container = json!({"name": "main", "image": "app", "resources": {"limits": limits}});
        merged(self.plain_pod(pod, json!({"spec": {"containers": [container]}})), more)
    }

    /// Creates a pod that asks for `count` units of one pool.
    pub async fn ask(&self, pod: &str, pool: &Value, count: u32) -> Value {
        self.create(self.pod_asking(pod, &[(pool, count)], json!({}))).await
    }

    /// Creates a pod that asks for `count` units, and waits until it is bound.
    pub async fn holder(&self, pod: &str, pool: &Value, count: u32) -> Value {
        self.until_bound(&self.ask(pod, pool, count).await).await
    }

    /// Creates a pod that asks for `count` units, and waits until the pool has refused it.
    pub async fn waiter(&self, pod: &str, pool: &Value, count: u32) -> Value {
        self.until_refused(&self.ask(pod, pool, count).await, &format!("pool {}", name(pool))).await
    }

    /// A pod that names Claims, not yet created.
    pub fn pod_claiming(&self, pod: &str, claims: &str, more: Value) -> Value {
        merged(self.plain_pod(pod, json!({"metadata": {"annotations": {"berth.dev/claims": claims}}})), more)
    }

    /// Makes a PriorityClass, and returns what gives a pod that priority.
    pub async fn priority(&self, value: i32, policy: &str) -> Value {
        let name = self.unique(&format!("{value}-{}", policy.to_lowercase()));
        let class = json!({"metadata": {"name": name}, "value": value, "preemptionPolicy": policy});
        self.create(merged(json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}), class)).await;
        let given = json!({"spec": {"priorityClassName": name}});
        let probe = self.plain_pod("probe", given.clone());
        until("the class to be served", || async { self.api.dry_run(&probe).await.ok() }).await;
        given
    }

    pub async fn ranked(&self, value: i32) -> Value {
        self.priority(value, "PreemptLowerPriority").await
    }

    /// Lets a bound pod succeed. It waits for the pretend kubelet to start it.
    pub async fn finish(&self, pod: &Value) {
        let manual =
            !pod["metadata"]["annotations"][berth::sandbox::MANUAL].is_null() || !self.sandbox.options().kubelets;
        self.until(pod, "the pod to run", |pod| manual || pod["status"]["phase"] == "Running").await;
        self.api.patch_status(pod, json!({"phase": "Succeeded"})).await.unwrap();
    }

    pub async fn holds(&self, pool: &Value) -> Vec<Value> {
        self.api.list("berth.dev/v1", "Hold", "", &format!("berth.dev/pool={}", name(pool))).await.unwrap()
    }

    pub async fn until_holds(&self, pool: &Value, count: usize) -> Vec<Value> {
        let what = format!("{count} Holds in {}", name(pool));
        until(&what, || async { Some(self.holds(pool).await).filter(|holds| holds.len() == count) }).await
    }

    /// Waits until Berth has seen the object's latest spec.
    pub async fn until_observed(&self, object: &Value) -> Value {
        self.until(object, "Berth to see the spec", |now| {
            now["status"]["observedGeneration"] == now["metadata"]["generation"]
        })
        .await
    }
}

/// What a bound pod was given of a pool.
pub fn devices<'a>(pod: &'a Value, pool: &Value) -> &'a str {
    text(&pod["metadata"]["annotations"][format!("devices.berth.dev/{}", name(pool))])
}

pub fn node_of(pod: &Value) -> &str {
    text(&pod["spec"]["nodeName"])
}

/// The body of a bind call.
pub fn binding(pod: &Value, node: &str) -> Value {
    json!({"PodName": name(pod), "PodNamespace": pod["metadata"]["namespace"], "PodUID": pod["metadata"]["uid"], "Node": node})
}

pub fn is_gated(pod: &Value) -> bool {
    pod["spec"]["schedulingGates"].as_array().into_iter().flatten().any(|gate| gate["name"] == "berth.dev/line")
}
