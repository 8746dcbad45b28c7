#!/usr/bin/env bash
# Installs the Debian packages that are missing, then configures and builds.
#
#   tools/setup.sh [release|sanitize|threads] [TARGET...]
#
# The CUDA Toolkit is used if it is there, and is never installed. The Python package is built if
# Python has nanobind. GRAPHOPT_PYTHON names the interpreter, which the build then remembers.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

preset=${1:-release}
case $preset in
  release) clang=() ;;
  sanitize | threads) clang=(clang-19 libclang-rt-19-dev libomp-19-dev llvm-19 mold) ;;
  *)
    echo "expected the preset 'release', 'sanitize' or 'threads', found '$preset'" >&2
    exit 2
    ;;
esac

install_missing "${build_packages[@]}" libgtest-dev libgmock-dev libbenchmark-dev python3 graphviz libz3-4 \
  "${clang[@]}"

# Two scripts that run side by side take turns to build.
exec 9<CMakePresets.json
flock 9
targets=("${@:2}")
cmake --preset "$preset" ${GRAPHOPT_PYTHON:+"-DPython_EXECUTABLE=$(command -v "$GRAPHOPT_PYTHON")"}
# Ninja's default of two more jobs than cores only adds to the memory that a small machine needs.
cmake --build --preset "$preset" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
  --target "${targets[@]:-all}"
