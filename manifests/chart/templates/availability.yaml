apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "berth.metadata" (list . "berth") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "berth.labels" . | nindent 6 }}
{{- if not .Values.priorityClassName }}
---
# The highest that is not reserved. Some managed clusters keep the system classes to kube-system.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
{{ include "berth.clusterMetadata" "berth" }}
value: 1000000000
description: For Berth's own pods, without which pods that ask for units cannot start.
{{- end }}
