#!/usr/bin/env bash
# Packs the GPU check, and runs a little of each of its commands on the stand-in: from the unpacked
# archive, with the oldest PyTorch, and without the libraries that graphopt was built with.
set -euo pipefail
cd "$(dirname "$0")/../.."

tools/gpu_check.sh
GRAPHOPT_PYTHON=$(tools/dev/python_env.sh oldest)
export GRAPHOPT_PYTHON
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tar -C "$scratch" -xzf build/gpu_check.tar.gz

rehearse() {
  tools/dev/without_packages.sh "$scratch/gpu_check/run.sh" "$1" "$scratch/results" --stand-in "${@:2}" ||
    { cat "$scratch/results/$1.log" && exit 1; }
}
rehearse tests --cases 'test_llama*float32-delayed*' '*captures*delayed*' '*FLASH*' verify \
  'OnGpu.TakesItsPlace*' '*ConvolveWithA*'
rehearse speed --cases delayed --runners graphopt
rehearse sanitize --cases answers '*TakesItsPlace*'
