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
make_seats() { kubectl create -f - >> kubectl.log <<< '{"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": {"name": "seats"}, "spec": {"capacity": 1}}'; }

# Two replicas of this tag are ready, no other is left, and no container has been restarted.
replicas_are() {
  local each='range .items[*]}{.spec.containers[0].image} {.status.containerStatuses[*].ready} {.status.containerStatuses[*].restartCount};{end'
  local one="localhost/berth:$1 true true 0 0;"
  same "$one$one" "$(field pods "$each" --namespace berth-system --selector app.kubernetes.io/name=berth)"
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

berth_uninstall_before_helm_leaves_only_the_pods() {
  release_of install berth "$root/manifests/chart" --set image.repository=localhost/berth,image.tag=today --wait
  make_seats
  ask last seats
  runs_on last 0
  "$berth" uninstall --yes >> berth.log
  release_of uninstall berth --wait
  until_true nothing_is_left
  same Running "$(field pod/last .status.phase)"
  end --all
}

steps=(
  the_chart_installs
  a_pod_runs_on_a_seat
  the_meter_leaves_pods_one_seat_of_three
  a_job_resets_the_rig_between_holders
  a_reset_that_is_drained_runs_again
  a_forced_deletion_rests_the_unit_until_the_process_is_dead
  an_evicted_pod_keeps_its_unit_through_its_grace_period
  the_image_looks_up_names_and_loads_no_module_for_it
  helm_uninstall_keeps_the_count
  a_release_with_no_scheduler_carries_on
  berth_uninstall_after_helm_leaves_only_the_pods
  berth_uninstall_before_helm_leaves_only_the_pods
)

run_steps() {
  for step in "${steps[@]}"; do
    echo "${SECONDS}s: ${step//_/ }"
    $step
  done
  echo "${#steps[@]} passed, 0 failed, in ${SECONDS}s"
}
