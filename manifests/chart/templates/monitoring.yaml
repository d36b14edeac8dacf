{{- /* Takes (list $ name labels). */}}
{{- define "berth.monitoringMetadata" -}}
metadata:
  name: {{ index . 1 }}
  namespace: {{ (index . 0).Release.Namespace | quote }}
  labels: {{ merge (include "berth.labels" . | fromYaml) (index . 2 | default dict) | toJson }}
{{- end }}
{{- $monitoring := .Values.monitoring | default dict }}
{{- if ($monitoring.podMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "berth.monitoringMetadata" (list . "berth" $monitoring.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "berth.labels" . | nindent 6 }}
  podMetricsEndpoints:
    # The label `namespace` is that of the pod which holds or waits.
    - {port: metrics, honorLabels: true}
    {{- if eq (include "berth.extends" .) "second" }}
    - {port: supervisor}
    {{- end }}
{{- end }}
{{- if ($monitoring.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "berth.monitoringMetadata" (list . "berth" $monitoring.prometheusRule.labels) }}
spec:
  {{- .Files.Get "generated/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if ($monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "berth.monitoringMetadata" (list . "berth-dashboard" ($monitoring.dashboard.labels | default (dict "grafana_dashboard" "1"))) }}
data:
  berth.json: {{ .Files.Get "generated/dashboard.json" | toJson }}
{{- end }}
