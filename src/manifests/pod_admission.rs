//! The pod webhook's registration, and the policy that guards pods while Berth is down.

use serde_json::{Value, json};

use super::WebhookTarget;
use crate::api::keys::{ATTRIBUTES_INFIX, CLAIMS, DEVICES_PREFIX, MANAGED, RESOURCE_PREFIX};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";

pub fn objects(target: &WebhookTarget) -> Vec<Value> {
    let mut objects = vec![json!({
        "apiVersion": API_VERSION,
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "berth"},
        "webhooks": [{
            "name": "pods.berth.dev",
            "clientConfig": target.client_config("/mutate/pods"),
            "rules": [rule("CREATE", &["pods"])],
            "matchConditions": [{"name": "asks-for-something", "expression": asks()}],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            // Containers that other webhooks add need the variables too.
            "reinvocationPolicy": "IfNeeded",
            "timeoutSeconds": 10,
            "admissionReviewVersions": ["v1"],
        }],
    })];
    objects.extend(counted_policy());
    objects.extend(annotations_policy());
    objects
}

/// CEL: the pod names a Claim or wants at least one unit.
fn asks() -> String {
    let wanted = format!("k.startsWith('{RESOURCE_PREFIX}') && string(c.resources.limits[k]) != '0'");
    format!(
        "(has(object.metadata.annotations) && '{CLAIMS}' in object.metadata.annotations && object.metadata.annotations['{CLAIMS}'].matches('[^,\\\\s]')) || {}",
        any_container_has_limit(&wanted)
    )
}

fn any_container_has_limit(test: &str) -> String {
    let container = format!("has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(k, {test})");
    format!(
        "object.spec.containers.exists(c, {container}) || (has(object.spec.initContainers) && object.spec.initContainers.exists(c, {container}))"
    )
}

/// Runs after every mutating webhook, so it also catches what a later one undid.
fn counted_policy() -> [Value; 2] {
    policy(
        "berth-counted-pods",
        json!({
            "matchConstraints": {"resourceRules": [rule("CREATE", &["pods"])]},
            "matchConditions": [{"name": "asks-for-something", "expression": asks()}],
            "validations": [
                {
                    "expression": "!has(object.spec.nodeName) || object.spec.nodeName == ''",
                    "message": "spec.nodeName bypasses the scheduler, so the pod's units would not be counted; use a nodeSelector",
                },
                {
                    "expression": any_container_has_limit(&format!("k == '{MANAGED}'")),
                    "message": "the pod asks for Berth's units but was not prepared by its webhook; check the MutatingWebhookConfiguration berth",
                },
            ],
        }),
    )
}

fn annotations_policy() -> [Value; 2] {
    let guarded = |object: &str| {
        format!(
            "has({object}.metadata.annotations) ? {object}.metadata.annotations.filter(k, \
             k == '{CLAIMS}' || k.startsWith('{DEVICES_PREFIX}') || k.contains('{ATTRIBUTES_INFIX}')) : []"
        )
    };
    policy(
        "berth-pod-annotations",
        json!({
            "matchConstraints": {"resourceRules": [rule("UPDATE", &["pods", "pods/status"])]},
            "variables": [{"name": "before", "expression": guarded("oldObject")}, {"name": "after", "expression": guarded("object")}],
            "validations": [{
                "expression": "size(variables.before) == size(variables.after) && variables.after.all(k, \
                               k in variables.before && object.metadata.annotations[k] == oldObject.metadata.annotations[k])",
                "message": format!("the annotations {CLAIMS} and {DEVICES_PREFIX}<pool>, and device attributes, cannot change once the pod exists; make a new pod"),
            }],
        }),
    )
}

fn rule(operation: &str, resources: &[&str]) -> Value {
    json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": resources})
}

fn policy(name: &str, mut spec: Value) -> [Value; 2] {
    spec["failurePolicy"] = "Fail".into();
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    [("ValidatingAdmissionPolicy", spec), ("ValidatingAdmissionPolicyBinding", binding)]
        .map(|(kind, spec)| json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}))
}
