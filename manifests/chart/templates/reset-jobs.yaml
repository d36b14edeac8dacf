{{- if and .Values.resetJobs .Values.resetJobs.namespaces (not .Values.resetJobs.enabled) }}
{{- fail "resetJobs.namespaces needs resetJobs.enabled=true" }}
{{- end }}
{{- if and .Values.resetJobs .Values.resetJobs.enabled }}
# It is bound in single namespaces, since whoever may make a Job can run any pod there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.clusterMetadata" "berth-reset-jobs" }}
rules:
  - {apiGroups: [""], resources: [podtemplates], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, create, patch, delete]}
  # Only as a dry run, to learn whether a Job's pod would be admitted.
  - {apiGroups: [""], resources: [pods], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.clusterMetadata" "berth-reset-taints" }}
rules:
  - {apiGroups: [berth.dev], resources: [pooltaints], verbs: [get, create, delete]}
---
{{ include "berth.binding" (list . "berth-reset-taints" "berth-reset-taints") }}
{{- range .Values.resetJobs.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-reset-jobs
  namespace: {{ quote . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-reset-jobs}
subjects:
  - {kind: ServiceAccount, name: berth, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
