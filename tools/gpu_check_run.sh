#!/usr/bin/env bash
# The run.sh of the archive that tools/gpu_check.sh packs. Exits with 0 only if every check that it
# started ran on the GPU and passed.
#
#   GRAPHOPT_CUDA_LIBS   folders to search first for the CUDA libraries, separated by colons
#   GRAPHOPT_LOGS        where each check's output goes; logs/ beside this file by default
#   GRAPHOPT_SANITIZERS  compute-sanitizer's tools; "memcheck racecheck" by default, "" for none
#   GRAPHOPT_PYTHON      a Python with PyTorch, for the comparison; python3 by default, "" for none
#
# Arguments go to the comparison, bench/compare_runtimes.py.
set -uo pipefail
shopt -s nullglob
here=$(cd "$(dirname "$0")" && pwd)
logs=${GRAPHOPT_LOGS:-$here/logs}
mkdir -p "$logs" || exit 1

# The usual places come first. The slow search is for Python packages' nvidia/*/lib folders,
# which is where PyTorch keeps its cuDNN.
find_library() {
  local folder folders
  IFS=: read -ra folders <<<"${GRAPHOPT_CUDA_LIBS:-}:${LD_LIBRARY_PATH:-}"
  for folder in "${folders[@]}" "${CUDA_HOME:-/usr/local/cuda}"/lib{64,} /usr/local/cuda*/lib{64,} \
    /usr/lib/*-linux-gnu /usr/lib64; do
    if [[ -n $folder && -e $folder/$1 ]]; then
      echo "$folder/$1"
      return
    fi
  done
  find "${VIRTUAL_ENV:-/usr}" "${CONDA_PREFIX:-/usr}" /opt "${HOME:-/home}" /home /venv /.venv \
    -name "$1" -not -path '*/stubs/*' -print -quit 2>/dev/null
}

library_path=$here/lib
while read -r name; do
  found=$(find_library "$name")
  if [[ -z $found ]]; then
    echo "cannot find $name: set GRAPHOPT_CUDA_LIBS to the folder that holds it" >&2
    exit 1
  fi
  echo "using $found"
  library_path+=:$(dirname "$found")
done <"$here/cuda_libraries"
library_path+=${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

# The system's glibc suits its driver best, so the packed one is for older systems only. Giving the
# path to the loader keeps our libraries out of compute-sanitizer's own process.
packed=$(<"$here/glibc/version")
oldest=$(printf '%s\n' "$packed" "$(getconf GNU_LIBC_VERSION 2>/dev/null)" | sort -V | head -n 1)
if [[ $oldest == "$packed" ]]; then
  launch=("$(<"$here/glibc/system_loader")" --library-path "$library_path")
else
  echo "using the packed $packed"
  launch=("$here/glibc/ld.so" --library-path "$here/glibc:$library_path")
fi

export GRAPHOPT_FIXTURES=$here/fixtures GRAPHOPT_REQUIRE_GPU=1
export GRAPHOPT_CACHE_DIR=${GRAPHOPT_CACHE_DIR:-$here/kernel_cache}
unset GRAPHOPT_CASES
rows=()
status=0

row() { rows+=("$(printf '%-28s %-10s %-8s %s' "$@")"); }

# check NAME TOOL PROOF COMMAND... passes if the command succeeds and prints a line that matches
# PROOF. GoogleTest also succeeds when it runs no test, or skips them all.
check() {
  local log=$logs/${1// /_}.$2.log start=$SECONDS result=passed
  echo "running $1 ($2)"
  if ! "${@:4}" >"$log" 2>&1 || ! grep -Eq "$3" "$log" || grep -q '^\[  SKIPPED \]' "$log"; then
    result=FAILED
    status=1
    tail -n 20 "$log"
  fi
  row "$1" "$2" "$result" "$((SECONDS - start))"
}

# check_all TOOL [WRAPPER...]
check_all() {
  local folder tests=("${@:2}" "${launch[@]}" "$here/bin/graphopt_tests" --gtest_color=no)
  local some_passed='^\[  PASSED  \] [1-9]'
  check "GPU tests" "$1" "$some_passed" "${tests[@]}" --gtest_filter='*/cuda'
  for folder in "$here"/corpus/*; do
    check "corpus ${folder##*/}" "$1" "$some_passed" \
      env GRAPHOPT_CASES="$folder" "${tests[@]}" --gtest_filter='*Cases.*/cuda'
  done
  check "verify example" "$1" '^verified on cuda:' \
    "${@:2}" "${launch[@]}" "$here/bin/graphopt" verify "$here/fp8_mlp.pt2" --device cuda
}

check_all plain

# Before the sanitizers, which take far longer.
python=${GRAPHOPT_PYTHON-python3}
comparison=
if [[ -n $python ]] && "$python" -c 'import torch' 2>/dev/null; then
  # The script starts one file, and PyTorch must not see our libraries.
  command=$logs/graphopt
  printf '#!/usr/bin/env bash\nexec %s"$@"\n' \
    "$(printf '%q ' "${launch[@]}" "$here/bin/graphopt")" >"$command"
  chmod +x "$command"
  comparison=$logs/comparison.plain.log
  check comparison plain 'torch [0-9]' "$python" "$here/bench/compare_runtimes.py" \
    --graphopt "$command" --device cuda --chart "$logs/comparison.svg" "$@"
else
  row "comparison: no PyTorch" plain "not run" -
fi

sanitizer=
for candidate in "$(command -v compute-sanitizer)" "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer" \
  /usr/local/cuda*/{bin,compute-sanitizer}/compute-sanitizer; do
  if [[ -z $sanitizer && -x $candidate ]]; then sanitizer=$candidate; fi
done
for tool in ${GRAPHOPT_SANITIZERS-memcheck racecheck}; do
  if [[ -n $sanitizer ]]; then
    check_all "$tool" "$sanitizer" --tool "$tool" --error-exitcode 1
  else
    row "no compute-sanitizer" "$tool" "not run" -
  fi
done

echo
if [[ -n $comparison ]]; then cat "$comparison" && echo; fi
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null || echo "GPU unknown"
printf '%-28s %-10s %-8s %s\n' check tool result seconds
printf '%s\n' "${rows[@]}"
echo "The logs are in $logs."
exit "$status"
