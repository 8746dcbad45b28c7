#!/usr/bin/env bash
# Sets up and builds the command, then rewrites, runs and verifies an FP8 MLP training step.
#
#   tools/demo.sh [DEVICE]      auto by default
set -euo pipefail
cd "$(dirname "$0")/.."

device=${1:-auto}
model=examples/fp8_mlp.pt2
out=build/demo
graphopt=build/bin/graphopt

heading() { printf '\n== %s\n' "$1"; }

show() {
  echo "\$ $*"
  "$@"
}

launches() { "$graphopt" plan "$@" | sed -nE '$s/^([0-9]+) steps.*/\1/p' | grep .; }

tools/setup.sh release graphopt_cli
mkdir -p "$out"

heading "Rewrite: the rules that fired, and how often"
show "$graphopt" opt "$model" -o "$out/fp8_mlp.pb" --report "$out/report.json"

heading "Launches"
eager=$(launches "$model" --device reference --no-opt)
fused=$(launches "$model" --device cuda --no-opt)
rewritten=$(launches "$out/fp8_mlp.pb" --device cuda)
printf '%4d  %s\n' \
  "$eager" "before: one step for each node of the original graph, views included" \
  "$fused" "planned for cuda, fused but not rewritten" \
  "$rewritten" "planned for cuda, rewritten and fused"

heading "Run the rewritten graph on random inputs"
show "$graphopt" run "$out/fp8_mlp.pb" --device "$device" --seed 0 \
  --outputs "$out/results.safetensors"

heading "Verify it against the original graph on the reference evaluator"
show "$graphopt" verify "$model" --device "$device"
