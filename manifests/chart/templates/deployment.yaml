{{- $ports := .Values.ports }}
{{- $scheduler := .Values.scheduler }}
{{- $extends := include "berth.extends" . }}
{{- $certificates := .Values.certificates }}
{{- if and .Values.rancher.autoscaler (not .Values.rancher.configSecret) }}
{{- fail "rancher.autoscaler needs rancher.configSecret, a Secret with the key config.yaml" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "berth.metadata" (list . "berth") }}
spec:
  replicas: {{ .Values.replicas }}
  # Time for the Service to pick a new replica up, and for a bad scheduler configuration to show.
  minReadySeconds: 10
  strategy:
    {{- if .Values.hostNetwork }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "berth.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "berth.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $annotations := dict "kubectl.kubernetes.io/default-container" "berth" }}
        {{- if eq $extends "second" }}
        {{- $_ := set $annotations "checksum/scheduler-config" (include "berth.schedulerConfig" . | sha256sum) }}
        {{- end }}
        {{- merge $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    # These pods ask for no unit, so the cluster admits and schedules them without Berth.
    spec:
      serviceAccountName: berth
      priorityClassName: {{ .Values.priorityClassName | default "berth" | quote }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds 25 }}
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "berth.podSettings" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "berth.labels" . | nindent 14 }}
      {{- if eq $extends "second" }}
      initContainers:
        - name: copy-supervisor
          image: {{ include "berth.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/berth, copy-self, /opt/berth]
          resources: {{ toJson .Values.resources }}
          {{- include "berth.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: supervisor, mountPath: /opt/berth}
      {{- end }}
      containers:
        - name: berth
          image: {{ include "berth.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/berth, serve]
          args:
            - --namespace={{ .Release.Namespace }}
            {{- if ne $extends "none" }}
            - --scheduler-name={{ ternary $scheduler.name "default-scheduler" $scheduler.enabled }}
            {{- end }}
            - --webhook-addr=0.0.0.0:{{ $ports.webhook }}
            {{- if ne $extends "none" }}
            - --extender-addr={{ ternary "127.0.0.1" "0.0.0.0" $scheduler.enabled }}:{{ $ports.extender }}
            {{- end }}
            - --probe-addr=0.0.0.0:{{ $ports.probe }}
            - --shutdown-delay={{ .Values.shutdownDelaySeconds }}
            - --log-level={{ .Values.logLevel }}
            - --cert-dir=/var/run/berth/certs
            {{- if eq $certificates.source "berth" }}
            - --cert-secret=berth-certificates
            {{- with include "berth.extraHosts" . }}
            - {{ print "--cert-hosts=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if include "berth.injectsCa" . }}
            - --inject-ca=berth
            - --inject-ca=zz-berth
            {{- if include "berth.volumesOn" . }}
            - --inject-ca=berth-volumes
            {{- end }}
            {{- end }}
            {{- if eq $extends "none" }}
            - --no-extender
            {{- end }}
            {{- if $scheduler.refuseDraPods }}
            - --refuse-dra-pods
            {{- end }}
            {{- with .Values.ignoredResources }}
            - {{ print "--ignored-resources=" (join "," .) | quote }}
            {{- end }}
            {{- with .Values.ignoredResourceGroups }}
            - {{ print "--ignored-resource-groups=" (join "," .) | quote }}
            {{- end }}
            {{- if and .Values.resetJobs .Values.resetJobs.enabled }}
            - --reset-jobs
            {{- end }}
            {{- if .Values.eviction.dra }}
            - --evict-dra
            {{- end }}
            {{- with .Values.volumes.providers }}
            - --volume-providers={{ join "," . }}
            {{- end }}
            {{- if .Values.volumes.inventory }}
            - --volume-inventory=/etc/berth/volumes/inventory.yaml
            {{- end }}
            {{- if .Values.rancher.configSecret }}
            - --rancher-config=/etc/berth/rancher/config.yaml
            {{- end }}
            {{- if .Values.rancher.autoscaler }}
            - --autoscaler-addr=0.0.0.0:{{ $ports.autoscaler }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: webhook, containerPort: {{ $ports.webhook }}}
            - {name: metrics, containerPort: {{ $ports.probe }}}
            {{- if eq $extends "own" }}
            - {name: extender, containerPort: {{ $ports.extender }}}
            {{- end }}
            {{- if .Values.rancher.autoscaler }}
            - {name: autoscaler, containerPort: {{ $ports.autoscaler }}}
            {{- end }}
          {{- include "berth.probes" "metrics" | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          {{- include "berth.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: certificates, mountPath: /var/run/berth/certs}
            {{- if .Values.volumes.inventory }}
            - {name: volume-inventory, mountPath: /etc/berth/volumes, readOnly: true}
            {{- end }}
            {{- if .Values.rancher.configSecret }}
            - {name: rancher, mountPath: /etc/berth/rancher, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if eq $extends "second" }}
        - name: kube-scheduler
          image: {{ include "berth.schedulerImage" . }}
          command: [/opt/berth/berth, supervise]
          args:
            - --berth-addr=127.0.0.1:{{ $ports.probe }}
            - --probe-addr=0.0.0.0:{{ $ports.supervisor }}
            - --ca-file=/var/run/berth/certs/ca.crt
            - --
            - kube-scheduler
            - --config=/etc/berth/scheduler/config.yaml
            - --secure-port={{ $ports.scheduler }}
            # Its metrics then take tokens only, and it needs no right in kube-system.
            - --authentication-skip-lookup
            {{- range $scheduler.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: supervisor, containerPort: {{ $ports.supervisor }}}
            - {name: scheduler, containerPort: {{ $ports.scheduler }}}
          {{- include "berth.probes" "supervisor" | nindent 10 }}
          resources: {{ toJson $scheduler.resources }}
          {{- include "berth.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: supervisor, mountPath: /opt/berth, readOnly: true}
            - {name: certificates, mountPath: /var/run/berth/certs, readOnly: true}
            - {name: scheduler-config, mountPath: /etc/berth/scheduler, readOnly: true}
        {{- end }}
      volumes:
        - name: certificates
          {{- if eq $certificates.source "berth" }}
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
          {{- else if eq $certificates.source "secret" }}
          secret: {secretName: {{ required "certificates.source=secret needs certificates.secretName" $certificates.secretName | quote }}}
          {{- else }}
          projected:
            sources:
              - secret: {name: berth-server}
              - secret:
                  name: berth-client
                  items: [{key: tls.crt, path: client.crt}, {key: tls.key, path: client.key}]
          {{- end }}
        {{- if eq $extends "second" }}
        - {name: supervisor, emptyDir: {}}
        - {name: scheduler-config, configMap: {name: berth-scheduler}}
        {{- end }}
        {{- if .Values.volumes.inventory }}
        - {name: volume-inventory, configMap: {name: berth-volume-inventory}}
        {{- end }}
        {{- with .Values.rancher.configSecret }}
        - {name: rancher, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
