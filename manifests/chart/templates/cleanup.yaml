{{- define "berth.cleanupMetadata" -}}
metadata:
  name: berth-cleanup
  {{- with index . 0 }}
  namespace: {{ quote . }}
  {{- end }}
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: {{ index . 1 | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if .Values.cleanupJob }}
apiVersion: v1
kind: ServiceAccount
{{ include "berth.cleanupMetadata" (list .Release.Namespace 0) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.cleanupMetadata" (list "" 0) }}
rules:
  - {apiGroups: [berth.dev], resources: [holds, claims], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "berth.cleanupMetadata" (list "" 1) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-cleanup}
subjects:
  - {kind: ServiceAccount, name: berth-cleanup, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
{{ include "berth.cleanupMetadata" (list .Release.Namespace 2) }}
spec:
  backoffLimit: 3
  template:
    spec:
      serviceAccountName: berth-cleanup
      restartPolicy: Never
      {{- include "berth.podSettings" . | nindent 6 }}
      containers:
        - name: cleanup
          image: {{ include "berth.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/berth, uninstall, --finalizers-only, --yes]
          resources: {{ toJson .Values.resources }}
          {{- include "berth.containerSecurity" . | nindent 10 }}
{{- end }}
