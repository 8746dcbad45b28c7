#!/usr/bin/env bash
# Installs the Debian packages that are missing, then configures and builds.
#
#   tools/setup.sh [release|sanitize] [TARGET...]
#
# The CUDA Toolkit is used if it is there, and is never installed.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

preset=${1:-release}
if [[ $preset != release && $preset != sanitize ]]; then
  echo "expected the preset 'release' or 'sanitize', found '$preset'" >&2
  exit 2
fi

install_missing g++ cmake ninja-build ccache pkg-config libabsl-dev libprotobuf-dev \
  protobuf-compiler libdnnl-dev libzip-dev rapidjson-dev libcli11-dev libgtest-dev libgmock-dev \
  libbenchmark-dev zlib1g-dev python3

targets=("${@:2}")
cmake --preset "$preset"
# Ninja's default of two more jobs than cores only adds to the memory that a small machine needs.
cmake --build --preset "$preset" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
  --target "${targets[@]:-all}"
