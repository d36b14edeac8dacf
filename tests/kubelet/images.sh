# shellcheck shell=bash
# Builds images with buildah, pulls none, and hands them to containerd.

# Takes the image's name, then the arguments of `buildah build`.
build_image() {
  buildah --storage-driver vfs build --pull-never --isolation chroot --tag "$@" >> buildah.log 2>&1
  buildah --storage-driver vfs push "$1" "docker-archive:built.tar:$1" >> buildah.log 2>&1
  import_image built.tar
  rm built.tar
}

# A checkout's Dockerfile, with a folder in place of its stage `build`. Takes the tag, the checkout and a static berth.
build_berth_image() {
  local stage=$PWD/stage-$1
  install -D "$3" "$stage/src/target/release/berth"
  install -D -m 644 "$2/LICENSE" "$stage/src/LICENSE"
  install -D -m 644 {,"$stage"}/etc/ssl/certs/ca-certificates.crt
  build_image "localhost/berth:$1" --build-context "build=$stage" "$2"
}

# Stands in for the official image, under its name: kube-scheduler on the PATH, and only what loads it.
build_scheduler_image() {
  local program=${bin:?}/kube-scheduler
  install -D "$program" scheduler/root/usr/local/bin/kube-scheduler
  for file in $(ldd "$program" | grep -o '/[^ ]*') /lib64/ld-linux-*.so.* /lib/ld-linux-*.so.*; do
    [ ! -e "$file" ] || install -D "$file" "scheduler/root$file"
  done
  printf 'FROM scratch\nCOPY root /\nENV PATH=/usr/local/bin\n' > scheduler/Dockerfile
  build_image "registry.k8s.io/kube-scheduler:${release:?}" scheduler
}
