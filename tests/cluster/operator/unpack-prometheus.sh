#!/bin/sh
# Unpacks the distribution's prometheus and promtool under $1/usr/bin. It needs no root and installs nothing.
# conda-forge's prometheus package would not do: it has no promtool.
set -eu
work=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial cache
apt() { apt-get -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" "$@"; }

apt update
# Newer releases have promtool in a package of its own.
for program in prometheus promtool; do
  if [ ! -x "root/usr/bin/$program" ]; then
    apt download "$program"
    dpkg-deb -x "$program"_*.deb root
  fi
done
[ -d "$1" ] || mv root "$1"
