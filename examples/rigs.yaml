# Lab rigs with addresses. A team keeps one rig in a Claim, and its pods share it.
apiVersion: berth.dev/v1
kind: Pool
metadata:
  name: rigs
spec:
  shareable: true
  releaseDelaySeconds: 30   # time for a rig to reset between teams
  devices:
    - name: rig-a
      attributes: {host: rig-a.example.com}
    - name: rig-b
      attributes: {host: rig-b.example.com}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: bench
data:
  firmware: "4.2"
---
apiVersion: berth.dev/v1
kind: Claim
metadata:
  name: bench
spec:
  pool: rigs
  allocationMode: Immediate
  parametersRef: {name: bench}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rig-tests
spec:
  replicas: 2
  selector:
    matchLabels: {app: rig-tests}
  template:
    metadata:
      labels: {app: rig-tests}
      annotations:
        berth.dev/claims: bench
    spec:
      containers:
        - name: main
          image: busybox
          command: [sh, -c, "echo testing firmware $user_firmware on $BERTH_RIGS_HOST; sleep 3600"]
