apiVersion: v1
kind: ConfigMap
metadata: {name: site, namespace: berth-system}
data: {Server: licences.example.com}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: bench}
data: {MODE: "$(BERTH_RIGS_NODE) costs $$5"}
---
apiVersion: berth.dev/v1
kind: Pool
metadata: {name: matlab}
spec:
  capacity: 5
  env: {TYPED: "$(HOME) and $(BERTH_MATLAB_NODE)"}
  parametersRef: {namespace: berth-system, name: site}
---
apiVersion: berth.dev/v1
kind: Pool
metadata: {name: rigs}
spec:
  devices:
    - {name: rig-b, attributes: {ip-address: b.example.com}}
    - {name: rig-a, attributes: {ip-address: a.example.com}}
---
apiVersion: berth.dev/v1
kind: Claim
metadata: {name: bench}
spec: {pool: rigs, count: 2, parametersRef: {name: bench}}
---
apiVersion: v1
kind: Pod
metadata:
  name: printer
  annotations: {berth.dev/claims: bench, sandbox.berth.dev/manual: ""}
spec:
  hostNetwork: true
  dnsPolicy: Default
  restartPolicy: Never
  containers:
    - name: main
      image: localhost/busybox:test
      imagePullPolicy: Never
      command: [/busybox, env]
      env: [{name: OWN, value: "seats $(BERTH_MATLAB_DEVICES)"}]
      resources:
        limits: {berth.dev/matlab: 2}
