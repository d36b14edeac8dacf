{{- if eq .Values.certificates.source "cert-manager" }}
{{- $names := list (printf "berth.%s.svc" .Release.Namespace) "localhost" }}
{{- $addresses := list "127.0.0.1" }}
{{- range include "berth.extraHosts" . | splitList "," | compact }}
{{- if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ else }}{{ $names = append $names . }}{{ end }}
{{- end }}
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "berth.metadata" (list . "berth-self-signed") }}
spec:
  selfSigned: {}
---
# An authority of Berth's own, because any client certificate from it may bind pods.
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "berth.metadata" (list . "berth-ca") }}
spec:
  isCA: true
  commonName: berth-ca
  secretName: berth-ca
  duration: 87600h
  # With the same key, leaves from before and after its renewal trust each other.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: berth-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "berth.metadata" (list . "berth-ca") }}
spec:
  ca: {secretName: berth-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "berth.metadata" (list . "berth-server") }}
spec:
  commonName: berth
  secretName: berth-server
  dnsNames: {{ toJson $names }}
  ipAddresses: {{ toJson $addresses }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {name: berth-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "berth.metadata" (list . "berth-client") }}
spec:
  commonName: berth-client
  secretName: berth-client
  usages: [digital signature, client auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {name: berth-ca}
{{- end }}
