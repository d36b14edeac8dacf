apiVersion: berth.dev/v1
kind: Pool
metadata: {name: solver}
spec:
  capacity: 3
  outside: {server: eda, feature: solver}
---
apiVersion: berth.dev/v1
kind: Pool
metadata: {name: rigs}
spec:
  reset: {namespace: lab, podTemplate: reflash}
  devices: [{name: rig-1}]
---
apiVersion: berth.dev/v1
kind: Pool
metadata: {name: bench}
spec: {capacity: 1}
---
# The Job says which rig it has, and goes on until the test lets it end.
apiVersion: v1
kind: PodTemplate
metadata: {name: reflash, namespace: lab}
template:
  spec:
    terminationGracePeriodSeconds: 3
    containers:
      - name: main
        image: localhost/busybox:test
        command: [/busybox, sh, -c, "echo $BERTH_RIGS_DEVICES > /rig/flashing; until [ -e /rig/done ]; do /busybox sleep 0.2; done"]
        volumeMounts: [{name: rig, mountPath: /rig}]
    volumes: [{name: rig, hostPath: {path: /run/test/rig, type: DirectoryOrCreate}}]
