#!/usr/bin/env bash
# Sets up, builds and runs the tests.
#
#   tools/test.sh [release|sanitize] [CTEST_ARGUMENT...]
#   tools/test.sh threads [GTEST_ARGUMENT...]
#   tools/test.sh python [PYTEST_ARGUMENT...]
#   tools/test.sh cuda [PYTEST_ARGUMENT...]
#   tools/test.sh conformance [COMMAND]
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ${1:-} == python ]]; then
  python=$(tools/dev/python_env.sh)
  GRAPHOPT_PYTHON=$python tools/setup.sh release graphopt_cli graphopt_python
  PYTHONPATH=$PWD/build/python exec "$python" -m pytest "${@:2}"
fi

# CUDA tensors need a CUDA build of PyTorch, even on the stand-in.
if [[ ${1:-} == cuda ]]; then
  GRAPHOPT_PYTHON=$(tools/dev/python_env.sh) tools/setup.sh release graphopt_python graphopt_stand_in
  python=$(tools/dev/python_env.sh newest)
  unset PYTHONDONTWRITEBYTECODE
  GRAPHOPT_REQUIRE_GPU=1 PYTHONPATH=$PWD/build/python LD_PRELOAD=$PWD/build/lib/libgraphopt_stand_in.so \
    exec "$python" -m pytest python/tests/test_cuda*.py "${@:2}"
fi

if [[ ${1:-} == conformance ]]; then
  python=$(tools/dev/python_env.sh)
  (($# > 1)) || tools/setup.sh release graphopt_cli
  graphopt=${2:-build/bin/graphopt} checks=tests/conformance failed=0
  # PyTorch's results are recorded anew each time, so that they are never those of another release.
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  # The checks run side by side, and their tensors are too small for threads.
  export OMP_NUM_THREADS=1
  "$python" $checks/check_opinfo.py "$graphopt" --quick --cache "$scratch/opinfo" &
  opinfo=$!
  "$python" $checks/check_write_back.py "$graphopt" tests/fixtures --programs &
  write_back=$!
  "$python" $checks/check_models.py "$graphopt" --no-skip --cases "$scratch/models" \
    mistral unet gru || failed=1
  "$python" $checks/check_models.py "$graphopt" --no-export --cases "$scratch/models" \
    --through pt2 --forms default core || failed=1
  "$python" $checks/check_models.py "$graphopt" mistral --no-skip --cases "$scratch/models" \
    --through pt2 --sites --forms eager || failed=1
  wait $opinfo || failed=1
  wait $write_back || failed=1
  exit $failed
fi

if [[ ${1:-} == threads ]]; then
  tools/setup.sh threads graphopt_threads_test
  # OpenMP and oneDNN are not instrumented. LLVM's OpenMP tells the sanitizer of its barriers.
  TSAN_OPTIONS='halt_on_error=1 ignore_noninstrumented_modules=1' \
    exec build-threads/bin/graphopt_threads_test "${@:2}"
fi

preset=${1:-release}
source tools/packages.sh
install_missing chromium locales
tools/setup.sh "$preset"
ctest --preset "$preset" --parallel "$(nproc)" --no-tests=error "${@:2}"
