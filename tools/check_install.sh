#!/usr/bin/env bash
# Installs a finished build into a temporary prefix, and uses it as another project would.
#
#   tools/check_install.sh [BUILD_DIR]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
build=${1:-$root/build}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$build" --prefix "$scratch/prefix" >/dev/null
# A copy, so that nothing else of the source tree is within reach.
cp -r "$root/examples/compiler" "$scratch/source"
cmake -S "$scratch/source" -B "$scratch/build" -G Ninja --log-level=WARNING \
  -DCMAKE_PREFIX_PATH="$scratch/prefix"
cmake --build "$scratch/build"

graph=$scratch/source/mlp.graph
"$scratch/build/graphopt_example_compiler"
"$scratch/build/graphopt_example_rewrite" "$graph" | grep 'acme.swiglu('
"$scratch/prefix/bin/graphopt" verify "$graph" --device cpu
echo "the installed package works"
