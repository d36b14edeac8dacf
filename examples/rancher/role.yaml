# What Berth's token needs. Apply it to Rancher's own ("local") cluster, and bind it to the token's user.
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
