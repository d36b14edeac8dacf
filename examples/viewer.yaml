# All that `berth status` and `berth explain` need. Bind it with a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-status
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [berth.dev]
    resources: [pools, claims, holds, pooltaints]
    verbs: [get, list, watch]
