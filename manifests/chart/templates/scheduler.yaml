{{- if eq (include "berth.extends" .) "second" }}
{{- if eq .Values.scheduler.name "default-scheduler" }}
{{- fail "two schedulers cannot both be default-scheduler; choose another scheduler.name, or set scheduler.enabled=false" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
{{ include "berth.metadata" (list . "berth-scheduler") }}
data:
  config.yaml: |
    {{- include "berth.schedulerConfig" . | nindent 4 }}
---
# The cluster's own roles for a scheduler, which follow its release.
{{ include "berth.binding" (list . "berth-kube-scheduler" "system:kube-scheduler") }}
---
{{ include "berth.binding" (list . "berth-volume-scheduler" "system:volume-scheduler") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.clusterMetadata" "berth-feature-gates" }}
rules:
  # The API server shows its feature gates only here.
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
{{ include "berth.binding" (list . "berth-feature-gates" "berth-feature-gates") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "berth.metadata" (list . "berth-scheduler") }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ .Values.scheduler.name }}-scheduler], verbs: [get, update]}
---
{{ include "berth.roleBinding" (list . "berth-scheduler") }}
{{- end }}
