# For `cluster-autoscaler --cloud-provider=externalgrpc --cloud-config=<this file>`.
# The host must be one of the names in Berth's tls.crt.
address: berth.berth-system.svc:8086
# From Berth's certificates, by default the Secret berth-certificates. Mount only these three keys.
cert: /etc/berth/client.crt
key: /etc/berth/client.key
cacert: /etc/berth/ca.crt
# A deletion takes four requests to Rancher.
grpc_timeout: 30s
