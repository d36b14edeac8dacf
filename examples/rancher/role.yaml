# What Berth's token needs. Apply it to Rancher's own ("local") cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth
  namespace: fleet-default
rules:
  - apiGroups: [provisioning.cattle.io]
    resources: [clusters]
    resourceNames: [lab]   # the clusterName of config.yaml
    verbs: [get, patch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth
  namespace: fleet-default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: berth
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: u-abcde   # the ID, not the login name, of the token's user: kubectl get users.management.cattle.io
