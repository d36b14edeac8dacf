# One encoder on each machine of the pool `workers` in machine-pools.yaml, and three pods that need one each.
apiVersion: berth.dev/v1
kind: Pool
metadata:
  name: encoders
spec:
  scope: Node
  capacity: 1
  nodeSelector:
    matchLabels: {lab: east}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: encode
spec:
  replicas: 3
  selector:
    matchLabels: {app: encode}
  template:
    metadata:
      labels: {app: encode}
    spec:
      containers:
        - name: main
          image: busybox
          command: [sh, -c, "echo encoding on $BERTH_ENCODERS_NODE; sleep 3600"]
          resources:
            limits:
              berth.dev/encoders: 1
