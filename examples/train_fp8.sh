#!/usr/bin/env bash
# Trains layernorm_mlp.pt2 for 200 steps in bf16 and under each FP8 recipe, on the same batches.
# Fails unless the loss falls, and every recipe ends within 5% of bf16.
#
#   examples/train_fp8.sh GRAPHOPT [FLAG...]
set -euo pipefail
export LC_ALL=C

run=("${1:?the path of the graphopt command}" run "$(dirname "$0")/layernorm_mlp.pt2" "${@:2}")

loss_after() {
  "${run[@]}" --steps "$@" | awk '$1 == "output_0:" { print $NF }'
}

first=$(loss_after 1)
bf16=$(loss_after 200)
echo "bf16      $bf16  (from $first)"
awk -v first="$first" -v last="$bf16" 'BEGIN { exit !(last < first / 4) }'

for recipe in delayed current rowwise mxfp8 blockwise; do
  loss=$(loss_after 200 --fp8 "$recipe" --fp8-gradient tangent --fp8-skip teacher)
  awk -v recipe="$recipe" -v loss="$loss" -v bf16="$bf16" 'BEGIN {
    percent = 100 * (loss / bf16 - 1)
    printf "%-9s %s  (%+.1f%%)\n", recipe, loss, percent
    exit !(loss ~ /^[0-9]/ && percent > -5 && percent < 5)
  }'
done
