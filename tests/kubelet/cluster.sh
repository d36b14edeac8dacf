# shellcheck shell=bash
# A one-node cluster with nothing of Berth's: kubeadm's certificates, a Service network and a pod network. It has no DNS.

node_ip=192.0.2.1 services=10.96.0.0/16 pods=10.244.0.0/24

start_cluster() {
  ip link add node type bridge
  ip address add $node_ip/24 dev node
  ip link set node up
  ip route add default dev node
  cat > cni/pods.conflist <<JSON
{"cniVersion": "1.0.0", "name": "pods",
 "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "$pods", "routes": [{"dst": "0.0.0.0/0"}]}}]}
JSON
  start_containerd
  start_control_plane
  start_kubelet --kubeconfig admin.conf --node-ip $node_ip
  # The size of the conntrack table belongs to the machine, so it is left alone.
  kube-proxy --kubeconfig admin.conf --hostname-override real --cluster-cidr $pods --conntrack-max-per-core 0 > kube-proxy.log 2>&1 &
  until_true kubectl wait --for=condition=Ready node/real --timeout=0
  until_true kubectl get serviceaccount default
}

start_control_plane() {
  local common=(--cert-dir "$PWD/pki" --apiserver-advertise-address "$node_ip" --kubernetes-version "${release:?}")
  kubeadm init phase certs all "${common[@]}" --service-cidr $services > kubeadm.log 2>&1
  for user in super-admin controller-manager scheduler; do
    kubeadm init phase kubeconfig $user "${common[@]}" --kubeconfig-dir "$PWD" >> kubeadm.log 2>&1
  done
  mv super-admin.conf admin.conf
  export KUBECONFIG=$PWD/admin.conf

  etcd --data-dir etcd --unsafe-no-fsync > etcd.log 2>&1 &
  kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $node_ip --service-cluster-ip-range $services \
    --authorization-mode Node,RBAC --client-ca-file pki/ca.crt --tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file pki/sa.pub \
    --service-account-signing-key-file pki/sa.key > kube-apiserver.log 2>&1 &
  until_true kubectl get --raw /readyz
  kube-controller-manager --kubeconfig controller-manager.conf --use-service-account-credentials --root-ca-file pki/ca.crt \
    --service-account-private-key-file pki/sa.key --flex-volume-plugin-dir "$PWD/volume-plugins" --leader-elect=false \
    --secure-port 0 > kube-controller-manager.log 2>&1 &
  kube-scheduler --kubeconfig scheduler.conf --leader-elect=false --secure-port 0 > kube-scheduler.log 2>&1 &
}
