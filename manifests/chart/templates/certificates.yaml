{{- if and .Values.certificates.secretName (ne .Values.certificates.source "secret") }}
{{- fail "certificates.secretName is used only with certificates.source=secret; set that, or remove the name" }}
{{- end }}
{{- if eq .Values.certificates.source "berth" }}
---
# Berth fills this. Because it is made here, Berth needs no right to create Secrets.
apiVersion: v1
kind: Secret
{{ include "berth.metadata" (list . "berth-certificates") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "berth.metadata" (list . "berth-certificates") }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [berth-certificates], verbs: [get, patch]}
---
{{ include "berth.roleBinding" (list . "berth-certificates") }}
{{- end }}
{{- if include "berth.injectsCa" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.clusterMetadata" "berth-ca-bundle" }}
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [berth, zz-berth], verbs: [get, patch]}
---
{{ include "berth.binding" (list . "berth-ca-bundle" "berth-ca-bundle") }}
{{- end }}
