# Two licence seats, and three pods that each need one. The third waits for its turn.
apiVersion: berth.dev/v1
kind: Pool
metadata:
  name: matlab
spec:
  capacity: 2
  env:
    MLM_LICENSE_FILE: 27000@licences.example.com
---
apiVersion: v1
kind: Pod
metadata:
  name: simulation-1
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo I have seat $BERTH_MATLAB_DEVICES; sleep 3600"]
      resources:
        limits:
          berth.dev/matlab: 1
---
apiVersion: v1
kind: Pod
metadata:
  name: simulation-2
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo I have seat $BERTH_MATLAB_DEVICES; sleep 3600"]
      resources:
        limits:
          berth.dev/matlab: 1
---
apiVersion: v1
kind: Pod
metadata:
  name: simulation-3
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo I have seat $BERTH_MATLAB_DEVICES; sleep 3600"]
      resources:
        limits:
          berth.dev/matlab: 1
