apiVersion: v2
name: berth
description: Hands scarce things to Kubernetes pods, with an exact count and no node agent
type: application
version: 0.1.0
appVersion: 0.1.0
# The suffix admits vendors' versions, such as v1.30.4-eks-a737599.
kubeVersion: ">=1.30.0-0"
annotations:
  licenses: Apache-2.0
