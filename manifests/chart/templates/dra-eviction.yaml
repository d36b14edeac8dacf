{{- if .Values.eviction.dra }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.clusterMetadata" "berth-dra-eviction" }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules/status], verbs: [patch]}
---
{{ include "berth.binding" (list . "berth-dra-eviction" "berth-dra-eviction") }}
{{- end }}
