{{- range .Files.Get "generated/pod-admission.yaml" | replace "\r\n" "\n" | splitList "\n---\n" }}
---
{{ include "berth.admissionObject" (list $ (fromYaml .)) }}
{{- end }}
---
# RBAC cannot keep an administrator, or a tool with `*`, from breaking the count by accident.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "berth.clusterMetadata" "berth-ledger" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [berth.dev], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [holds]}
      - {apiGroups: [berth.dev], apiVersions: ["*"], operations: [UPDATE], resources: [claims]}
  matchConditions:
    - name: not-berth
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:berth'
  validations:
    # Storage migrations rewrite every object unchanged.
    - expression: >-
        request.resource.resource != 'holds' || request.operation == 'UPDATE' && object.spec == oldObject.spec
        && object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({})
        && object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([])
      reason: Forbidden
      message: only Berth writes Holds; delete the pod or Claim to free its unit, or run `berth uninstall`
    - expression: >-
        request.resource.resource != 'claims'
        || !('berth.dev/in-use' in oldObject.metadata.?finalizers.orValue([]))
        || 'berth.dev/in-use' in object.metadata.?finalizers.orValue([])
        || authorizer.group('berth.dev').resource('holds').check('patch').allowed()
      reason: Forbidden
      message: keep the finalizer berth.dev/in-use; Berth removes it when the Claim is deleted and its pods have ended
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "berth.clusterMetadata" "berth-ledger" }}
spec:
  policyName: berth-ledger
  validationActions: [Deny]
