#!/usr/bin/env bash
# Installs the Debian packages that are missing, then configures and builds.
#
#   tools/setup.sh [release|sanitize] [TARGET...]
#
# The CUDA Toolkit is used if it is there, and is never installed. The Python package is built if
# Python has nanobind. GRAPHOPT_PYTHON names the interpreter, which the build then remembers.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

preset=${1:-release}
if [[ $preset != release && $preset != sanitize ]]; then
  echo "expected the preset 'release' or 'sanitize', found '$preset'" >&2
  exit 2
fi

install_missing "${build_packages[@]}" libgtest-dev libgmock-dev libbenchmark-dev python3 graphviz

targets=("${@:2}")
cmake --preset "$preset" ${GRAPHOPT_PYTHON:+"-DPython_EXECUTABLE=$(command -v "$GRAPHOPT_PYTHON")"}
# Ninja's default of two more jobs than cores only adds to the memory that a small machine needs.
cmake --build --preset "$preset" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
  --target "${targets[@]:-all}"
