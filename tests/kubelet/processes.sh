# shellcheck shell=bash
# The steps that need real processes: how a holder and a reset end, and name lookups in the image.

# A holder of `bench` that keeps writing its name to a file. Takes that name, its grace period, and what it does at SIGTERM.
user_of_bench() {
  kubectl create -f - >> kubectl.log <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  terminationGracePeriodSeconds: $2
  containers:
    - name: main
      image: localhost/busybox:test
      command: [/busybox, sh, -c, "trap '$3' TERM; while :; do echo $1 >> /rig/users; /busybox sleep 0.1; done"]
      resources: {limits: {berth.dev/bench: 1}}
      volumeMounts: [{name: rig, mountPath: /rig}]
  volumes: [{name: rig, hostPath: {path: /run/test/rig, type: DirectoryOrCreate}}]
YAML
}
is_using() { until_true grep -x "$1" rig/users; }
# Two that overlapped would take turns in the file.
users_were() { same "$*" "$(uniq rig/users | xargs)"; }
has_event() { has events '.items[*].message' "$2" --field-selector "reason=$1"; }

a_forced_deletion_rests_the_unit_until_the_process_is_dead() {
  user_of_bench forced 10 ''
  is_using forced
  user_of_bench evicted 30 'echo saving >> /rig/users; /busybox sleep 5; echo saved >> /rig/users; exit'
  waits evicted "pool bench"
  end forced --force --grace-period=0 2>> kubectl.log
  local deleted=$SECONDS lines
  lines=$(wc -l < rig/users)
  until_true has hold/bench.0 .spec.freeAt Z
  is_using evicted
  users_were forced evicted
  echo "  it wrote $(($(grep -c forced rig/users) - lines)) more lines, and the next pod began after $((SECONDS - deleted))s"
}

an_evicted_pod_keeps_its_unit_through_its_grace_period() {
  user_of_bench last 1 exit
  waits last "pool bench"
  "${berth:?}" taint bench example.com/broken:NoExecute >> berth.log
  is_using saving
  "$berth" untaint bench example.com/broken >> berth.log
  is_using last
  users_were forced evicted saving saved last
  end last
}

a_reset_that_is_drained_runs_again() {
  rm rig/done rig/flashing
  ask again rigs
  end after
  until_true grep -x rig-1 rig/flashing
  rm rig/flashing
  kubectl drain real --pod-selector berth.dev/reset --timeout 2m >> kubectl.log
  until_true has_event ResetInterrupted "device rig-1 runs again"
  kubectl uncordon real >> kubectl.log
  until_true grep -x rig-1 rig/flashing
  waits again "pool rigs"
  none pooltaints >> kubectl.log
  touch rig/done
  runs_on again rig-1
}

# The meter reads a report from a host. Takes that host's name, and the container's volumeMounts.
looks_up() {
  kubectl create -f - >> kubectl.log <<YAML
apiVersion: v1
kind: Pod
metadata: {name: lookup}
spec:
  restartPolicy: Never
  hostAliases: [{ip: ${node_ip:?}, hostnames: [in-hosts.test]}]
  dnsPolicy: None
  dnsConfig: {nameservers: [$node_ip]}
  containers:
    - name: main
      image: localhost/berth:today
      args: [meter, --print, --format, flexlm, --url, "http://$1:8081/report"]
      volumeMounts: $2
  volumes: [{name: switch, hostPath: {path: /run/test/nsswitch.conf, type: File}}]
YAML
  until_true has pod/lookup '.status.containerStatuses[0].state' terminated
  output_of default lookup >> lookups.log
  same Completed "$(field pod/lookup '.status.containerStatuses[0].state.terminated.reason')"
  end lookup
}

the_image_looks_up_names_and_loads_no_module_for_it() {
  mkdir pages
  echo "Users of solver:  (Total of 3 licenses issued;  Total of 0 licenses in use)" > pages/report
  # A glibc that heeded this would find no name.
  echo "hosts: absent" > nsswitch.conf
  busybox httpd -f -p "$node_ip:8081" -h pages > httpd.log 2>&1 &
  dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces --listen-address "$node_ip" \
    --local /test/ --host-record "in-dns.test,$node_ip" > dnsmasq.log 2>&1 &
  looks_up in-hosts.test '[]'
  looks_up in-dns.test '[]'
  looks_up in-dns.test '[{name: switch, mountPath: /etc/nsswitch.conf}]'
}
