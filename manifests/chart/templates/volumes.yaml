{{- if include "berth.volumesOn" . }}
{{- $clauses := .Files.Get "generated/volume-clauses.yaml" | fromYaml }}
{{- $scope := list }}
{{- range .Values.volumes.providers }}
{{- $scope = append $scope (get $clauses.providers .) }}
{{- end }}
{{- range .Values.volumes.inventory }}
{{- $scope = append $scope (get $clauses.drivers .driver | default (replace "DRIVER" .driver $clauses.otherDriver)) }}
{{- end }}
{{- $configuration := .Files.Get "generated/volume-admission.yaml" | fromYaml }}
{{- range $configuration.webhooks }}
{{- $located := first .matchConditions }}
{{- $_ := set $located "expression" (print $located.expression ($scope | uniq | join "")) }}
{{- end }}
{{ include "berth.admissionObject" (list . $configuration) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.clusterMetadata" "berth-volumes" }}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch, patch]}
  {{- if include "berth.injectsCa" . }}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [berth-volumes], verbs: [get, patch]}
  {{- end }}
---
{{ include "berth.binding" (list . "berth-volumes" "berth-volumes") }}
{{- with .Values.volumes.inventory }}
---
apiVersion: v1
kind: ConfigMap
{{ include "berth.metadata" (list $ "berth-volume-inventory") }}
data:
  inventory.yaml: |
    {{- toYaml . | nindent 4 }}
{{- end }}
{{- end }}
