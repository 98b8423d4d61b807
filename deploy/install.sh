#!/usr/bin/env bash
# Installs or upgrades ranklinkd as a systemd service. docs/guides/operations.md is the guide.
set -euo pipefail
umask 022

here=$(dirname "$(realpath "$0")")
prefix=/opt/ranklink
config=/etc/ranklink/ranklinkd.toml
key=/etc/ranklink/cluster.key
unit=/etc/systemd/system/ranklinkd.service

usage() {
  cat <<END
usage: install.sh [--key FILE] [--python PATH] [WHEEL]

Installs or upgrades ranklink in $prefix, and starts ranklinkd. It never replaces
$config or $key.

  WHEEL          a ranklink wheel (default: build this checkout)
  --key FILE     the key of the cluster to join (default: make a new key, if there is none)
  --python PATH  Python 3.11 or later (default: /usr/bin/python3)
END
}

fail() {
  echo "install.sh: $*" >&2
  exit 1
}

read_arguments() {
  python=/usr/bin/python3 given_key='' wheel=''
  while (($#)); do
    case $1 in
      -h | --help) usage && exit ;;
      --key=* | --python=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
      --key | --python)
        [[ -n ${2:-} ]] || fail "$1 needs a path; see install.sh --help"
        if [[ $1 == --key ]]; then given_key=$2; else python=$2; fi
        shift
        ;;
      -*) fail "unknown option '$1'; see install.sh --help" ;;
      *)
        [[ -z $wheel ]] || fail "both '$wheel' and '$1' were given; name one wheel"
        [[ -f $1 && ${1##*/} == ranklink-*.whl ]] ||
          fail "'$1' is not a ranklink wheel; build one with: pip wheel --no-deps ."
        wheel=$(realpath -s -- "$1")
        ;;
    esac
    shift
  done
}

check_host() {
  ((EUID == 0)) || fail "this needs root; run it with sudo"
  [[ -d /run/systemd/system ]] || fail "systemd is not running here; start ranklinkd another way"
  local program
  program=$("$python" -Ic 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' \
    2>/dev/null) || fail "'$python' is not Python 3.11 or later; name one with --python"
  # The real interpreter, behind any shim, link or virtual environment.
  python=$(realpath -m "$program")
  case $python in
    /root/* | /home/* | /tmp/* | /var/tmp/* | /run/user/*)
      fail "the service cannot see '$python'; name a system-wide Python with --python"
      ;;
  esac
  "$python" -Ic 'import ensurepip' 2>/dev/null ||
    fail "'$python' cannot make a virtual environment; install the package python3-venv"
  if [[ -n $given_key ]]; then
    [[ -f $given_key ]] || fail "the key '$given_key' is not a file; copy $key from another node"
    [[ ! -e $key ]] || cmp -s -- "$given_key" "$key" ||
      fail "$key differs from '$given_key'; leave out --key to keep it, or remove it first"
  fi
}

build_wheel() {
  echo "building $(dirname "$here")"
  "$python" -Im venv "$work/builder"
  "$work/builder/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" \
    --config-settings "build-dir=$work/build" "$here/.." ||
    fail "the build failed; it needs a C++20 compiler and Python's headers (g++, python3-dev)"
  wheel=$(echo "$work"/ranklink-*.whl)
}

# Each build has an environment of its own, so that no file changes under a running process.
install_release() {
  local version digest
  version=$(basename "$wheel" | cut -d- -f2)
  "$python" -I "$here/constraints.py" >"$work/constraints.txt" ||
    fail "cannot read uv.lock; run install.sh from a whole checkout"
  digest=$({ cat "$wheel" "$work/constraints.txt" && "$python" -V && echo "$python"; } | sha256sum)
  release=$prefix/releases/$version-${digest::8}
  [[ ! -e $release/complete ]] || return 0
  echo "installing $release"
  "$python" -Im venv --clear "$release"
  "$release/bin/pip" install --quiet --constraint "$work/constraints.txt" "$wheel" ||
    fail "pip could not install $wheel with the versions in uv.lock; the service is as it was"
  touch "$release/complete"
}

# A build with no RDMA only gets a warning, since channels fall back to TCP.
check_rdma() {
  "$release/bin/python" -I - <<'END'
from ranklink import Unavailable, nics

try:
    if nics.device_marks():
        nics.list_ports()
except Unavailable as error:
    print(f"warning: this host's RDMA devices will not be used: {error}")
END
}

# The new release must accept the settings and the key before anything is replaced.
install_settings() {
  local next_config=$config next_key=$key
  [[ -e $config ]] || next_config=$here/ranklinkd.toml
  if [[ ! -e $key ]]; then
    next_key=$work/cluster.key
    if [[ -n $given_key ]]; then
      install -m 600 -- "$given_key" "$next_key"
    else
      "$release/bin/ranklink" keygen "$next_key" >/dev/null
    fi
  fi
  "$release/bin/ranklinkd" --config "$next_config" --key-file "$next_key" --check ||
    fail "correct that, and run this again; the service is as it was"
  [[ -e $config ]] || install -D -m 644 "$next_config" "$config"
  if [[ ! -e $key ]]; then
    install -D -m 600 "$next_key" "$key"
    [[ -n $given_key ]] || echo "made a new key, $key; give it to the other nodes with --key"
  fi
}

# Takes a release, its unit file, and start or restart.
switch_to() {
  install -m 644 "$2" "$unit" &&
    ln -sfn "$1" "$prefix/current" &&
    systemctl daemon-reload &&
    systemctl enable --quiet ranklinkd &&
    systemctl "$3" ranklinkd
}

start_service() {
  local action=start
  previous=$(readlink "$prefix/current" || true)
  if [[ $previous != "$release" ]] || ! cmp -s "$here/ranklinkd.service" "$unit"; then
    action=restart
  fi
  [[ ! -e $unit ]] || cp "$unit" "$work/previous.service"
  systemd-sysusers --inline 'u ranklink - "ranklink daemon"'
  ln -sf "$prefix"/current/bin/{ranklink,ranklinkd} /usr/local/bin/
  switch_to "$release" "$here/ranklinkd.service" "$action" && return
  journalctl --unit ranklinkd --lines 10 --no-pager >&2
  if [[ $action == restart && -n $previous && -e $work/previous.service ]]; then
    switch_to "$previous" "$work/previous.service" restart ||
      fail "neither ${release##*/} nor ${previous##*/} starts; correct the fault above"
    fail "ranklinkd ${release##*/} did not start, so ${previous##*/} is running again"
  fi
  fail "ranklinkd did not start; correct the fault above, and run this again"
}

# A rank maps its release's compiled module, and a command has the release's path as an argument.
is_in_use() {
  grep -qsFf - /proc/[0-9]*/{maps,cmdline} <<<"$1/"
}

# The previous release stays, to go back to.
remove_old_releases() {
  local old
  for old in "$prefix"/releases/*; do
    [[ $old != "$release" && $old != "$previous" ]] || continue
    if is_in_use "$(realpath "$old")" || is_in_use "$old"; then
      echo "keeping ${old##*/}, which a process still uses"
    else
      rm -rf "$old"
    fi
  done
}

read_arguments "$@"
check_host
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$prefix/releases"
exec {lock}<"$prefix/releases"
flock --nonblock "$lock" || fail "another install.sh is running; wait for it"
[[ -n $wheel ]] || build_wheel
install_release
check_rdma
install_settings
start_service
[[ $previous == "$release" ]] || remove_old_releases
echo "ranklinkd ${release##*/} is running; check this node with: ranklink doctor"
