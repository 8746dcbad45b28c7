# shellcheck shell=bash
# Sourced by the scripts that install Debian packages.

# What the libraries and the command need.
# shellcheck disable=SC2034
build_packages=(g++ cmake ninja-build ccache pkg-config libabsl-dev libprotobuf-dev protobuf-compiler
  libdnnl-dev libxbyak-dev libzip-dev rapidjson-dev libcli11-dev zlib1g-dev)

# install_missing PACKAGE... leaves apt alone if all of them are there.
install_missing() {
  if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
    if [[ -n ${GRAPHOPT_SKIP_INSTALL:-} ]]; then return; fi
    echo "graphopt's set-up installs Debian packages, and this system has no apt." >&2
    echo "Install the equivalents of these, then run again with GRAPHOPT_SKIP_INSTALL=1: $*" >&2
    return 1
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  if ((${#missing[@]} == 0)) || [[ -n ${GRAPHOPT_SKIP_INSTALL:-} ]]; then return; fi
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "There is no sudo. As root, run: apt-get update && apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  # Two scripts that run side by side take turns, since apt fails if another is running.
  (
    flock 9
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "${missing[@]}"
  ) 9</var/lib/dpkg
}
