//! The policy that keeps a namespace's own people from moving it between Teams by its labels.

use serde_json::{Value, json};

use super::pod_admission::{policy, rule};
use crate::api::TEAMS;
use crate::api::keys::TEAMS_POLICY;

/// The API server checks it once for each Team.
pub fn objects() -> [Value; 2] {
    let labels = |object| format!("{object}.metadata.?labels.orValue({{}})");
    let may = |verb| format!("authorizer.group('').resource('namespaces').check('{verb}').allowed()");
    let [mut policy, mut binding] = policy(
        TEAMS_POLICY,
        json!({
            "paramKind": {"apiVersion": TEAMS.api_version, "kind": TEAMS.kind},
            "matchConstraints": {"resourceRules": [rule("UPDATE", &["namespaces", "namespaces/status", "namespaces/finalize"])]},
            "matchConditions": [{"name": "changes-labels", "expression": format!("{} != {}", labels("object"), labels("oldObject"))}],
            "variables": [
                {"name": "before", "expression": labels("oldObject")},
                {"name": "after", "expression": labels("object")},
            ],
            "validations": [{
                "expression": format!(
                    "!has(params.spec.namespaceSelector) || ({}) == ({}) || {} || {}",
                    selects("variables.before"), selects("variables.after"), may("patch"), may("update")
                ),
                "reason": "Forbidden",
                "messageExpression": "'these labels would move the namespace into or out of the Team ' + params.metadata.name + \
                    ', which takes the right to change every namespace; ask an administrator'",
            }],
        }),
    );
    // While the API server has yet to find the kind, or after it has gone, namespaces must still work.
    policy["spec"]["failurePolicy"] = "Ignore".into();
    binding["spec"]["paramRef"] = json!({"selector": {}, "parameterNotFoundAction": "Allow"});
    [policy, binding]
}

/// CEL: the Team's selector matches these labels.
fn selects(labels: &str) -> String {
    let selector = "params.spec.namespaceSelector";
    let is_listed = format!("(e.key in {labels} && {labels}[e.key] in e.values)");
    format!(
        "{selector}.?matchLabels.orValue({{}}).all(k, k in {labels} && {labels}[k] == {selector}.matchLabels[k]) && \
         {selector}.?matchExpressions.orValue([]).all(e, e.operator in ['In', 'NotIn'] \
         ? {is_listed} == (e.operator == 'In') : (e.key in {labels}) == (e.operator == 'Exists'))"
    )
}
