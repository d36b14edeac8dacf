# A pool with a rig under repair, and a pod that may finish its step if its own rig breaks.
# Try: berth taint benches example.com/broken:NoExecute --device rig-a --dry-run
apiVersion: berth.dev/v1
kind: Pool
metadata:
  name: benches
spec:
  devices:
    - name: rig-a
    - name: rig-b
  taints:
    - key: example.com/repair
      effect: NoSchedule
      device: rig-b
---
apiVersion: v1
kind: Pod
metadata:
  name: soak-test
spec:
  tolerations:
    - key: example.com/broken
      operator: Exists
      effect: NoExecute
      tolerationSeconds: 300
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo I have $BERTH_BENCHES_DEVICES; sleep 3600"]
      resources:
        limits:
          berth.dev/benches: 1
