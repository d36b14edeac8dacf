{{- $ports := .Values.ports }}
{{- $extends := include "berth.extends" . -}}
apiVersion: v1
kind: Service
{{ include "berth.metadata" (list . "berth") }}
spec:
  {{- with .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "berth.labels" . | nindent 4 }}
  ports:
    - {name: webhook, port: {{ .Values.service.webhookPort }}, targetPort: webhook}
    - {name: metrics, port: {{ $ports.probe }}, targetPort: metrics}
    {{- if eq $extends "own" }}
    - {name: extender, port: {{ $ports.extender }}, targetPort: extender}
    {{- end }}
    {{- if .Values.rancher.autoscaler }}
    - {name: autoscaler, port: {{ $ports.autoscaler }}, targetPort: autoscaler}
    {{- end }}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
---
# Egress stays open: no portable selector matches the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "berth.metadata" (list $ "berth") }}
spec:
  podSelector:
    matchLabels:
      {{- include "berth.labels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ $ports.webhook }}
        {{- if eq $extends "own" }}
        - port: {{ $ports.extender }}
        {{- end }}
      {{- with .controlPlaneFrom }}
      from: {{ toJson . }}
      {{- end }}
    - ports:
        - port: {{ $ports.probe }}
        {{- if eq $extends "second" }}
        - port: {{ $ports.supervisor }}
        - port: {{ $ports.scheduler }}
        {{- end }}
      {{- with .metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- if $.Values.rancher.autoscaler }}
    - ports:
        - port: {{ $ports.autoscaler }}
      {{- with .autoscalerFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
