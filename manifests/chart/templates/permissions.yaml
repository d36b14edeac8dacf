{{- /* The rights that are confined to some namespaces. Those that hold everywhere are in the role `berth`. */}}
{{- $permissions := .Values.permissions | default dict }}
{{- range $key, $role := dict "deletePods" "berth-delete-pods" "readConfigMaps" "berth-read-configmaps" }}
{{- $right := get $permissions $key | default dict }}
{{- if $right.namespaces }}
{{- if eq (toString $right.enabled) "false" }}
{{- fail (printf "permissions.%s.namespaces needs permissions.%s.enabled=true" $key $key) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.clusterMetadata" $role }}
rules:
  {{- include (print "berth." $key) $ | nindent 2 }}
{{- range $right.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: berth, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
{{- if and (eq (include "berth.extends" .) "second") (not (include "berth.everywhere" (list . "deletePods"))) }}
---
# The second scheduler shares Berth's account, and its role system:kube-scheduler may delete any pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "berth.clusterMetadata" "berth-delete-pods" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: berth
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:berth'
  validations:
    # Whoever binds the right by hand has opened that namespace too.
    - expression: authorizer.group('').resource('pods').subresource('eviction').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      messageExpression: >-
        'Berth may not delete pods in namespace ' + request.namespace + '; allow it with the Helm value permissions.deletePods'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "berth.clusterMetadata" "berth-delete-pods" }}
spec:
  policyName: berth-delete-pods
  validationActions: [Deny]
{{- end }}
