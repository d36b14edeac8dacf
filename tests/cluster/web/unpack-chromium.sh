#!/bin/sh
# Unpacks Debian's Chromium and ChromeDriver under $1, with the libraries that this machine lacks.
# It needs no root and installs nothing.
set -eu
work=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial cache/archives/partial root/libraries
apt() { apt-get -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" -o Debug::NoLocking=1 "$@"; }

apt update
apt install --download-only --reinstall --no-install-recommends chromium chromium-common chromium-driver
for package in cache/archives/*.deb; do
  dpkg-deb -x "$package" root
done
# In one folder, for LD_LIBRARY_PATH.
find root -path '*-linux-gnu*' -name '*.so*' -exec ln -sfr -t root/libraries {} +
test -x root/usr/lib/chromium/chromedriver
[ -d "$1" ] || mv root "$1"
