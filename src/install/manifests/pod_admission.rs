//! The pod webhooks' registration, and the policies that guard pods while Berth is down.

use serde_json::{Value, json};

use super::WebhookTarget;
use crate::admission::{CLAIMS_ROUTE, ROUTE, TAINTS_ROUTE, WARN_ROUTE};
use crate::api::keys::{
    ANNOTATIONS_POLICY, ASK_ANNOTATIONS, ASSIGN_GATE, ASSIGNED_AT, ATTRIBUTES_INFIX, BORROWER_POLICY, CHOSEN, CLAIMS,
    COPIED, COUNTED_POLICY, DEVICES_PREFIX, GANG_RUN, GANG_SIZE, GATE_POLICY, GROUP, HOLD_SECONDS, KEEP_ON_FAILURE,
    LINE_GATE, MANAGED, PARAMETERS_POLICY, POD_ANNOTATIONS, RESET_FAILED, RESOURCE_PREFIX, SAME, SEATS_BEFORE_PREFIX,
    SELECT_PREFIX, UNITS, UNTIL_PREFIX,
};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";

/// The API server calls configurations in the order of their names, and never goes back to a webhook that it skipped.
pub const LATE_CONFIGURATION: &str = "zz-berth";

pub fn objects(target: &WebhookTarget) -> Vec<Value> {
    let webhook = |name: &str, route: &str, rules: Value, condition: &str, expression: String| {
        json!({
            "name": format!("{name}.berth.dev"),
            "clientConfig": target.client_config(route),
            "rules": rules,
            "matchConditions": [{"name": condition, "expression": expression}],
            // Nothing that the count rests on, so the request goes on without Berth.
            "failurePolicy": "Ignore",
            "sideEffects": "None",
            "timeoutSeconds": 3,
            "admissionReviewVersions": ["v1"],
        })
    };
    let pods = |operation| json!([rule(operation, &["pods"])]);
    let preparing = |name, condition, expression| {
        let mut webhook = webhook(name, ROUTE, pods("CREATE"), condition, expression);
        webhook["failurePolicy"] = "Fail".into();
        webhook["timeoutSeconds"] = 10.into();
        // Containers that other webhooks add need the variables too.
        webhook["reinvocationPolicy"] = "IfNeeded".into();
        webhook
    };
    let workloads = [("apps", vec!["deployments", "statefulsets", "daemonsets"]), ("batch", vec!["jobs", "cronjobs"])]
        .map(|(group, resources)| {
            json!({"apiGroups": [group], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": resources})
        });
    let (asks, prepared) = (asks(), prepared("object"));
    let selects = format!(
        "object.metadata.?annotations.orValue({{}}).exists(k, k.startsWith('{SELECT_PREFIX}') || k.startsWith('{UNTIL_PREFIX}') || k in ['{HOLD_SECONDS}', '{GANG_SIZE}', '{SAME}', '{KEEP_ON_FAILURE}'])"
    );
    let odd_pod = format!("{} || (({prepared} || {selects}) && !({asks}))", has_unknown_annotation("object"));
    let claims = json!([{"apiGroups": [GROUP], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["claims"]}]);
    let new_selector = "(has(object.spec.selector) && (oldObject == null || oldObject.spec.?selector != object.spec.?selector)) \
         || (oldObject == null && (has(object.spec.same) || has(object.spec.repeat)))";
    let taints = json!([{"apiGroups": [GROUP], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["pools", "pooltaints"]}]);
    let new_taint = "(oldObject == null && has(object.spec.taint)) || (has(object.spec.taints) && (oldObject == null || oldObject.spec.?taints != object.spec.?taints))";
    let template = "(has(object.spec.jobTemplate) ? object.spec.jobTemplate : object).spec.template";
    let odd_workload =
        format!("{} || {template}.?metadata.?annotations[?'{GANG_SIZE}'].hasValue()", has_unknown_annotation(template));
    let pools = json!([{"apiGroups": [GROUP], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["pools"]}]);
    let late = vec![
        preparing("late-pods", "asks-and-is-not-prepared", format!("({asks}) && !({})", settled())),
        webhook("applied-pods", ROUTE, pods("UPDATE"), "undoes-admission", undoes_admission()),
        webhook("pod-warnings", WARN_ROUTE, pods("CREATE"), "looks-mistaken", odd_pod),
        webhook("workload-warnings", WARN_ROUTE, json!(workloads), "looks-mistaken", odd_workload),
        webhook("pool-warnings", WARN_ROUTE, pools, "has-shares", "has(object.spec.shares)".into()),
        webhook("claims", CLAIMS_ROUTE, claims, "has-a-new-selector", new_selector.into()),
        webhook("taints", TAINTS_ROUTE, taints, "has-a-new-taint", new_taint.into()),
    ];
    let configurations = [("berth", vec![preparing("pods", "asks-for-something", asks)]), (LATE_CONFIGURATION, late)];
    let configurations = configurations.map(|(name, webhooks)| {
        json!({"apiVersion": API_VERSION, "kind": "MutatingWebhookConfiguration", "metadata": {"name": name}, "webhooks": webhooks})
    });
    [
        configurations,
        counted_policy(),
        annotations_policy(),
        gate_policy(),
        borrower_policy(),
        parameters_policy(),
        super::team_policy::objects(),
    ]
    .concat()
}

/// CEL: the webhook has sent the pod to the extender, or put it behind the gate for its units.
fn prepared(pod: &str) -> String {
    format!("{} || {}", marked(pod), has_gate(pod, ASSIGN_GATE))
}

/// CEL: the new pod is prepared, and nobody has since given it a limit that its scheduler would look for on nodes.
fn settled() -> String {
    format!("{} || ({} && !({}))", marked("object"), has_gate("object", ASSIGN_GATE), asks_by_limit())
}

fn has_gate(pod: &str, gate: &str) -> String {
    format!("{pod}.spec.?schedulingGates.orValue([]).exists(g, g.name == '{gate}')")
}

fn lifts(gate: &str) -> String {
    format!("({} && !{})", has_gate("oldObject", gate), has_gate("object", gate))
}

fn annotation(pod: &str, key: &str) -> String {
    format!("{pod}.metadata.?annotations[?'{key}'].orValue('')")
}

fn is_berth() -> String {
    format!("authorizer.group('{GROUP}').resource('holds').check('create').allowed()")
}

fn marked(pod: &str) -> String {
    any_container_has_limit(pod, &format!("k == '{MANAGED}'"))
}

fn has_unknown_annotation(pod: &str) -> String {
    let known = json!(POD_ANNOTATIONS);
    format!(
        "{pod}.?metadata.?annotations.orValue({{}}).exists(k, k.startsWith('{RESOURCE_PREFIX}') && !(k in {known}))"
    )
}

/// CEL: the update changes something that the webhook set. Ordinary updates never wait for Berth.
fn undoes_admission() -> String {
    let differ = |part: &str| format!("object.{part} != oldObject.{part}");
    let variables = |list| differ(&format!("spec.?{list}.orValue([]).map(c, c.?env.orValue([]))"));
    let limits = |list| differ(&format!("spec.?{list}.orValue([]).map(c, c.?resources.?limits.orValue({{}}))"));
    let is_assigned = format!("{} != ''", annotation("oldObject", ASSIGNED_AT));
    let changes = [
        differ("spec.schedulerName"),
        limits("containers"),
        limits("initContainers"),
        variables("containers"),
        variables("initContainers"),
        format!("({is_assigned} && {})", differ("spec.?affinity.orValue({})")),
        format!(
            "(oldObject.metadata.?annotations[?'{COPIED}'].hasValue() && {})",
            differ("metadata.?annotations.orValue({})")
        ),
    ];
    format!("({} || {is_assigned}) && ({})", prepared("oldObject"), changes.join(" || "))
}

/// CEL: the pod names a Claim or wants at least one unit.
fn asks() -> String {
    let only_zeros = r"^([\s,]|[^=,|]+=\s*0+\s*(,|$))*$";
    format!(
        r"{}.matches(r'[^,\s]') || !{}.matches(r'{only_zeros}') || {}",
        annotation("object", CLAIMS),
        annotation("object", UNITS),
        asks_by_limit()
    )
}

fn asks_by_limit() -> String {
    any_container_has_limit(
        "object",
        &format!("k.startsWith('{RESOURCE_PREFIX}') && string(c.resources.limits[k]) != '0'"),
    )
}

fn any_container_has_limit(pod: &str, test: &str) -> String {
    let container = format!("has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(k, {test})");
    format!(
        "{pod}.spec.containers.exists(c, {container}) || (has({pod}.spec.initContainers) && {pod}.spec.initContainers.exists(c, {container}))"
    )
}

/// Runs after every mutating webhook, so it also catches what a later one undid.
fn counted_policy() -> [Value; 2] {
    busy_policy(
        COUNTED_POLICY,
        json!({
            "matchConstraints": {"resourceRules": [rule("CREATE", &["pods"])]},
            "matchConditions": [{"name": "asks-for-something", "expression": asks()}],
            "validations": [
                {
                    "expression": "!has(object.spec.nodeName) || object.spec.nodeName == ''",
                    "message": "spec.nodeName bypasses the scheduler, so the pod's units would not be counted; use a nodeSelector",
                },
                {
                    "expression": settled(),
                    "message": format!(
                        "the pod asks for Berth's units but was not prepared by its webhook; check the MutatingWebhookConfigurations \
                         berth and {LATE_CONFIGURATION}. They run in the order of their names: if another webhook adds the ask, give its \
                         configuration a name that sorts before {LATE_CONFIGURATION}"
                    ),
                },
            ],
        }),
    )
}

fn annotations_policy() -> [Value; 2] {
    let unchanged = |test: String| {
        let keys = |pod| format!("{pod}.metadata.?annotations.orValue({{}}).filter(k, {test})");
        let same = "k in oldObject.metadata.annotations && object.metadata.annotations[k] == oldObject.metadata.annotations[k]";
        format!("size({}) == size({1}) && {1}.all(k, {same})", keys("oldObject"), keys("object"))
    };
    let asks = unchanged(format!(
        "k in {} || k.startsWith('{SELECT_PREFIX}') || k.startsWith('{UNTIL_PREFIX}')",
        json!(ASK_ANNOTATIONS)
    ));
    let given = unchanged(format!(
        "k in ['{ASSIGNED_AT}', '{CHOSEN}'] || k.startsWith('{DEVICES_PREFIX}') || k.contains('{ATTRIBUTES_INFIX}')"
    ));
    let seats = unchanged(format!("k == '{GANG_RUN}' || k.startsWith('{SEATS_BEFORE_PREFIX}')"));
    busy_policy(
        ANNOTATIONS_POLICY,
        json!({
            "matchConstraints": {"resourceRules": [rule("UPDATE", &["pods", "pods/status"])]},
            "matchConditions": [{
                "name": "changes-annotations",
                "expression": "object.metadata.?annotations.orValue({}) != oldObject.metadata.?annotations.orValue({})",
            }],
            "validations": [
                {
                    "expression": asks,
                    "message": format!("the annotations {}, {UNTIL_PREFIX}<pool> and {SELECT_PREFIX}<pool> cannot change once the pod exists; make a new pod", ASK_ANNOTATIONS.join(", ")),
                },
                {
                    "expression": format!("{given} || {} && {}", lifts(ASSIGN_GATE), is_berth()),
                    "message": format!("the annotations {DEVICES_PREFIX}<pool>, {CHOSEN} and {ASSIGNED_AT}, and device attributes, cannot change once the pod exists; make a new pod"),
                },
                {
                    "expression": format!("{seats} || {}", is_berth()),
                    "message": format!("only Berth changes the annotations {GANG_RUN} and {SEATS_BEFORE_PREFIX}<pool>"),
                },
            ],
        }),
    )
}

/// A pod that left the tail early would cost the scheduler what the gate saves. One that left the other gate would run uncounted.
fn gate_policy() -> [Value; 2] {
    let leaves_the_tail = format!("{} && ({})", lifts(LINE_GATE), marked("oldObject"));
    let with_units = format!("{} != '' && {}", annotation("object", ASSIGNED_AT), is_berth());
    busy_policy(
        GATE_POLICY,
        json!({
            "matchConstraints": {"resourceRules": [rule("UPDATE", &["pods"])]},
            "matchConditions": [{"name": "lifts-a-gate", "expression": format!("{} || {leaves_the_tail}", lifts(ASSIGN_GATE))}],
            "validations": [
                {
                    "expression": format!("!{} || {with_units}", lifts(ASSIGN_GATE)),
                    "reason": "Forbidden",
                    "message": format!("Berth lifts the gate {ASSIGN_GATE} as it gives the pod its units; see `berth explain`"),
                },
                {
                    "expression": format!("!{} || {}", lifts(LINE_GATE), is_berth()),
                    "reason": "Forbidden",
                    "message": format!("Berth lifts the gate {LINE_GATE} by the pod's turn in the line; see `berth explain`"),
                },
            ],
        }),
    )
}

/// Those who may write Holds can restore another's Claim from a backup.
fn borrower_policy() -> [Value; 2] {
    let rule = json!({"apiGroups": [GROUP], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["claims"]});
    let borrower = |claim| format!("dyn({claim}).spec.?borrower.orValue('')");
    let (new, old) = (borrower("object"), borrower("oldObject"));
    let repairs =
        |claim| format!("dyn({claim}).spec.?tolerations.orValue([]).exists(t, t.?key.orValue('') == '{RESET_FAILED}')");
    let is_new_name = format!("{new} != '' && (oldObject == null || {old} != {new})");
    let is_new_repair = format!("{} && (oldObject == null || !{})", repairs("object"), repairs("oldObject"));
    let may_taint = format!("authorizer.group('{GROUP}').resource('pooltaints').check('delete').allowed()");
    policy(
        BORROWER_POLICY,
        json!({
            "matchConstraints": {"resourceRules": [rule]},
            "matchConditions": [{"name": "names-a-borrower", "expression": format!("({is_new_name}) || ({is_new_repair})")}],
            "validations": [{
                "expression": format!("!({is_new_name}) || {new} == request.userInfo.username || {}", is_berth()),
                "reason": "Forbidden",
                "message": "spec.borrower must be your own name, as `kubectl auth whoami` shows it",
            }, {
                "expression": format!("!({is_new_repair}) || {may_taint} || {}", is_berth()),
                "reason": "Forbidden",
                "message": "a device whose reset has failed may still have its last holder's data, so borrowing it needs the role berth-pool-admin",
            }],
        }),
    )
}

/// Berth shows a Pool's parameters to all who may use the pool, so naming a ConfigMap there publishes it.
fn parameters_policy() -> [Value; 2] {
    let rule =
        json!({"apiGroups": [GROUP], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["pools"]});
    let (new, old) = ("dyn(object).spec", "dyn(oldObject).spec");
    let is_new = format!(
        "has({new}.parametersRef) && (oldObject == null || !has({old}.parametersRef) || {old}.parametersRef != {new}.parametersRef)"
    );
    let may_read = format!(
        "authorizer.group('').resource('configmaps').namespace({new}.parametersRef['namespace']).name({new}.parametersRef.name).check('get').allowed()"
    );
    // Each device names its Secret, so any change to the spec may publish another.
    let has_new_secrets = format!(
        "has({new}.secrets) && (oldObject == null || dyn(object).metadata.generation != dyn(oldObject).metadata.generation)"
    );
    let may_read_secrets = format!(
        "authorizer.group('').resource('secrets').namespace({new}.secrets['namespace']).check('get').allowed()"
    );
    policy(
        PARAMETERS_POLICY,
        json!({
            "matchConstraints": {"resourceRules": [rule]},
            "matchConditions": [{"name": "publishes-something-new", "expression": format!("({is_new}) || ({has_new_secrets})")}],
            "validations": [{
                "expression": format!("!({has_new_secrets}) || {may_read_secrets}"),
                "reason": "Forbidden",
                "message": "holders get the Secrets that its devices name, so a Pool with spec.secrets needs the right to get Secrets in that namespace",
            }, {
                "expression": format!("!({is_new}) || {may_read}"),
                "reason": "Forbidden",
                "message": "everyone who may use the pool sees its parameters, so spec.parametersRef needs the right to get that ConfigMap",
            }],
        }),
    )
}

pub(crate) fn rule(operation: &str, resources: &[&str]) -> Value {
    json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": resources})
}

/// For writes that every pod makes. The API server converts the pod afresh for each stage of a policy, which costs
/// more than the write itself. So the match condition lets a sound write pass, and the later stages only word a refusal.
fn busy_policy(name: &str, mut spec: Value) -> [Value; 2] {
    let expression = |part: &Value| format!("({})", part["expression"].as_str().unwrap_or_default());
    let is_sound = Vec::from_iter(spec["validations"].as_array().into_iter().flatten().map(expression)).join(" && ");
    let condition = &mut spec["matchConditions"][0];
    condition["expression"] = format!("{} && !({is_sound})", expression(condition)).into();
    policy(name, spec)
}

pub(crate) fn policy(name: &str, mut spec: Value) -> [Value; 2] {
    spec["failurePolicy"] = "Fail".into();
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    [("ValidatingAdmissionPolicy", spec), ("ValidatingAdmissionPolicyBinding", binding)]
        .map(|(kind, spec)| json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}))
}
