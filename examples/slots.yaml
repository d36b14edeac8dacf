# Two build slots on each node, and a compiler that is licensed by the host. A Job needs both.
# There is one licence, so its four pods run on one node at a time, two at once.
apiVersion: berth.dev/v1
kind: Pool
metadata:
  name: build-slots
spec:
  scope: Node
  capacity: 2
---
apiVersion: berth.dev/v1
kind: Pool
metadata:
  name: compiler
spec:
  capacity: 1
  countPer: Node
---
apiVersion: batch/v1
kind: Job
metadata:
  name: builds
spec:
  completions: 4
  parallelism: 4
  template:
    metadata:
      annotations:
        sandbox.berth.dev/run-seconds: "1"   # in `berth sandbox`, each pod succeeds after a second
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sh, -c, "echo building in slot $BERTH_BUILD_SLOTS_DEVICES"]
          resources:
            limits:
              berth.dev/build-slots: 1
              berth.dev/compiler: 1
