# What `berth sandbox --busy` starts with. busy.rs adds the work, the loans and the history.
apiVersion: v1
kind: PodTemplate
metadata: {name: reflash, namespace: default}
template:
  metadata:
    annotations: {sandbox.berth.dev/run-seconds: "20"}
  spec:
    containers: [{name: flash, image: busybox}]
---
apiVersion: berth.dev/v1
kind: Pool
metadata: {name: matlab}
spec:
  capacity: 12
  order: FairShare
  maxHoldSeconds: 28800
  shares:
    - {namespace: simulation, weight: 2, guaranteed: 4}
    - {namespace: chip-design, guaranteed: 2}
    - {namespace: firmware, max: 4}
---
apiVersion: berth.dev/v1
kind: Pool
metadata: {name: solver}
spec:
  tokens: 200
  outside: {server: eda, feature: solver, keepFree: 8}
---
apiVersion: berth.dev/v1
kind: Pool
metadata: {name: rigs}
spec:
  maxHoldSeconds: 28800
  maxBookingDays: 14
  reset: {namespace: default, podTemplate: reflash}
  devices:
    - {name: rig-1, attributes: {model: x, firmware: "2.4"}}
    - {name: rig-2, attributes: {model: x, firmware: "2.4"}}
    - {name: rig-3, attributes: {model: x, firmware: "1.9"}}
    - {name: rig-4, attributes: {model: z, firmware: "3.0"}}
    - {name: rig-5, attributes: {model: z, firmware: "3.0"}}
    - {name: rig-6, attributes: {model: z, firmware: "2.8"}}
---
apiVersion: berth.dev/v1
kind: PoolTaint
metadata: {name: rigs-fan}
spec:
  pool: rigs
  taint: {key: maintenance, value: fan, effect: NoSchedule, device: rig-6}
---
apiVersion: berth.dev/v1
kind: Pool
metadata: {name: encoders}
spec: {scope: Node, capacity: 2}
