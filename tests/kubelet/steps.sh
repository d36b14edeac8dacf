# shellcheck shell=bash
# The steps of `install`, in order. Any command that fails ends the test.

release_of() { helm "$@" --namespace berth-system --timeout 3m >> helm.log; }
field() { kubectl get "$1" --output "jsonpath={$2}" "${@:3}"; }
has() { local found; found=$(field "$1" "$2" "${@:4}") && echo "$found" && [[ $found == *"$3"* ]]; }
same() { [ "$1" = "$2" ] || { printf 'expected: %s\nfound: %s\n' "$1" "$2" >&2; return 1; }; }
holds() { field holds '.items[*].metadata.uid' | grep .; }
waits() { until_true has "pod/$1" '.status.conditions[*].message' "$2"; same "" "$(field "pod/$1" .spec.nodeName)"; }
prints() { same "$2" "$(output_of default "$1")"; }
runs_on() { until_true prints "$1" "$2"; }
end() { kubectl delete pod "$@" >> kubectl.log; }

# A pod that prints its unit and keeps it. Takes its name and the pool.
pod() {
  cat <<YAML
---
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/busybox:test
      command: [/busybox, sh, -c, "echo \$BERTH_${2^^}_DEVICES; exec /busybox sleep 3600"]
      resources: {limits: {berth.dev/$2: 1}}
YAML
}
ask() { pod "$@" | kubectl create -f - >> kubectl.log; }
admits() { pod probe seats | kubectl create --dry-run=server -f - --output 'jsonpath={.spec.schedulerName}' | grep -x berth; }
make_seats() { kubectl create -f - >> kubectl.log <<< '{"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": {"name": "seats"}, "spec": {"capacity": 1}}'; }
admits_tokens() { kubectl create --dry-run=server -f - <<< '{"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": {"name": "t"}, "spec": {"tokens": 1}}'; }
refuses_tokens() { [[ $(admits_tokens 2>&1) == *"runs an earlier release"* ]]; }

# Two replicas of this tag are ready, no other is left, and no container has been restarted.
replicas_are() {
  local each='range .items[*]}{.spec.containers[0].image} {.status.containerStatuses[*].ready} {.status.containerStatuses[*].restartCount};{end'
  local one="localhost/berth:$1 true true 0 0;"
  same "$one$one" "$(field pods "$each" --namespace berth-system --selector app.kubernetes.io/name=berth)"
}

# Runs Helm, and asks the webhook about a pod again and again until the rollout to the tag has ended.
roll_to() {
  local tag=$1 asker
  : > admissions
  (until [ -e rolled ]; do admits >> admissions 2>&1 || echo refused >> admissions; sleep 0.2; done) &
  asker=$!
  release_of "${@:2}" --wait
  until_true replicas_are "$tag"
  touch rolled && wait $asker && rm rolled
  same berth "$(sort -u admissions)"
  echo "  $(wc -l < admissions) pods were admitted meanwhile, and none refused"
}

nothing_is_left() {
  local kinds=crds,mutatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings all
  all=$(kubectl get "$kinds,clusterroles,clusterrolebindings,priorityclasses,rolebindings" --all-namespaces --output name) &&
    same "" "$(grep berth <<< "$all")" && none all,secrets,roles,networkpolicies,poddisruptionbudgets --namespace berth-system
}

the_chart_installs() {
  for name in lab berth-system; do kubectl create namespace $name >> kubectl.log; done
  kubectl label namespace berth-system pod-security.kubernetes.io/enforce=restricted >> kubectl.log
  release_of install berth "${root:?}/manifests/chart" --values "${here:?}/values.yaml" --wait
  replicas_are today
  make_seats
}

a_pod_runs_on_a_seat() {
  ask first seats
  runs_on first 0
  ask second seats
  waits second "pool seats has no free unit"
  end first
  runs_on second 0
}

the_meter_leaves_pods_one_seat_of_three() {
  kubectl create -f "$here/pools.yaml" >> kubectl.log
  until_true has reading/solver .spec.inUse 2
  ask solving solver
  until_true has pod/solving .status.phase Running
  ask queued solver
  waits queued "pool solver"
  end queued solving
}

a_job_resets_the_rig_between_holders() {
  ask before rigs
  runs_on before rig-1
  ask after rigs
  end before
  until_true grep -x rig-1 rig/flashing
  waits after "pool rigs"
  touch rig/done
  runs_on after rig-1
  until_true none jobs --namespace lab
}

helm_uninstall_keeps_the_count() {
  local before && before=$(holds)
  has holds '.items[*].metadata.finalizers' berth.dev/in-use >> kubectl.log
  release_of uninstall berth --wait
  same "$before" "$(holds)"
  same "" "$(field holds '.items[*].metadata.finalizers')"
}

a_release_with_no_scheduler_carries_on() {
  release_of install berth "$root/manifests/chart" --set image.repository=localhost/berth,image.tag=today,extender=false --wait
  ask third seats
  waits third "pool seats"
  end second
  runs_on third 0
  same default-scheduler "$(field pod/third .spec.schedulerName)"
}

berth_uninstall_after_helm_leaves_only_the_pods() {
  release_of uninstall berth --wait
  "${berth:?}" uninstall --yes >> berth.log
  until_true nothing_is_left
  same "Running Running" "$(field pods '.items[*].status.phase')"
  end --all
}

the_first_release_installs() {
  release_of install berth first/manifests/chart --set image.repository=localhost/berth,image.tag=first --wait
  replicas_are first
  make_seats
  ask old-1 seats
  runs_on old-1 0
  for name in old-2 old-3; do
    ask $name seats
    waits $name "pool seats"
  done
}

an_upgrade_keeps_holders_and_waiters() {
  local before && before=$(holds)
  until_true refuses_tokens &
  local fenced=$!
  # With so short a front, the next pods are gated, which the rollback must cope with.
  roll_to today upgrade berth "$root/manifests/chart" --reuse-values --set 'image.tag=today,extraArgs={--line-front=1}'
  wait $fenced
  until_true admits_tokens
  same "$before" "$(holds)"
  same "Running 0" "$(field pod/old-1 '.status.phase} {.status.containerStatuses[0].restartCount')"
  waits old-2 "pool seats"
  end old-1
  runs_on old-2 0
  waits old-3 "pool seats"
  ask new-1 seats
  has pod/new-1 .spec.schedulingGates berth.dev/line >> kubectl.log
}

a_rollback_keeps_holders_and_waiters() {
  local before && before=$(holds)
  roll_to first rollback berth 1
  has pod/new-1 .spec.schedulingGates berth.dev/line >> kubectl.log
  "$berth" uninstall --gates-only >> berth.log
  same "$before" "$(holds)"
  same "Running 0" "$(field pod/old-2 '.status.phase} {.status.containerStatuses[0].restartCount')"
  end old-2
  runs_on old-3 0
  waits new-1 "pool seats"
  end old-3
  runs_on new-1 0
}

berth_uninstall_before_helm_leaves_only_the_pods() {
  "$berth" uninstall --yes >> berth.log
  release_of uninstall berth --wait
  until_true nothing_is_left
  same Running "$(field pod/new-1 .status.phase)"
  end --all
}

steps=(
  the_chart_installs
  a_pod_runs_on_a_seat
  the_meter_leaves_pods_one_seat_of_three
  a_job_resets_the_rig_between_holders
  helm_uninstall_keeps_the_count
  a_release_with_no_scheduler_carries_on
  berth_uninstall_after_helm_leaves_only_the_pods
  the_first_release_installs
  an_upgrade_keeps_holders_and_waiters
  a_rollback_keeps_holders_and_waiters
  berth_uninstall_before_helm_leaves_only_the_pods
)

run_steps() {
  for step in "${steps[@]}"; do
    echo "${SECONDS}s: ${step//_/ }"
    $step
  done
  echo "${#steps[@]} passed, 0 failed, in ${SECONDS}s"
}
