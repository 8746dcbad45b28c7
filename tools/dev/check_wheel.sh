#!/usr/bin/env bash
# Builds the wheel, and uses it where the Debian libraries that it was built with cannot be found:
# alone, and with the oldest and the newest PyTorch. Then builds the last commit from source, by git.
#
# GRAPHOPT_SKIP_FETCH=1 leaves out the last, which compiles the extension anew.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tools/packages.sh
install_missing git python3-venv python3-dev unzip

root=$PWD
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
# PyTorch is imported many times, and uv compiles none of it.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
bare=$root/tools/dev/without_packages.sh
cd "$scratch"

echo "== the wheel"
wheel=$("$root/tools/build_wheel.sh" dist)
du -h "$wheel"
[[ $wheel == *-cp312-abi3-manylinux_* ]]
unzip -q "$wheel" -d unpacked
if find unpacked -name 'libcu*' -o -name 'libnv*' | grep .; then exit 1; fi
if grep -rlF -e "$root/" -e "$HOME/." -e /usr/local/cuda unpacked; then
  echo "these name a folder of this machine" >&2
  exit 1
fi
ls unpacked/*.dist-info/licenses/{libabsl*,libprotobuf*,libdnnl*,libzip*,libgomp*,Apache-2.0} >/dev/null

# use ENVIRONMENT [COMMAND...] uses the package and its command, each behind COMMAND.
use() {
  "${@:2}" "$1/bin/python" "$root/tools/dev/use_package.py" "$root/examples/fp8_mlp.pt2"
  "${@:2}" "$1/bin/graphopt" verify "$root/examples/fp8_mlp.pt2" --device cpu | tail -n 1
}

echo "== without PyTorch"
"$("$root/tools/dev/python_env.sh" wheel)" -m venv alone
alone/bin/pip install --quiet "$wheel"
use alone "$bare"

# with KIND TEST... runs those of python/tests. graphopt is in another folder than PyTorch.
alone/bin/pip install --quiet --no-deps --target target "$wheel"
with() {
  local python
  python=$("$root/tools/dev/python_env.sh" "$1")
  echo "== $("$python" -c 'import importlib.metadata as m; print("torch", m.version("torch"))')"
  (cd "$root/python/tests" && PYTHONPATH=$scratch/target "$bare" "$python" -m pytest -q -rs "${@:2}")
}

dynamic_shapes=(
  test_backend.py::test_{one_graph_serves_every_shape,inference_follows_a_change_of_shape}
  test_backend_fp8.py::test_sizes_that_need_padding_may_change
  test_backend_delayed.py::test_state_moves_once_a_backward_pass_whatever_graphs_run
)
with oldest test_libraries.py "${dynamic_shapes[@]}"
with newest test_libraries.py "${dynamic_shapes[@]}"
with tests test_libraries.py

if [[ -z ${GRAPHOPT_SKIP_FETCH:-} ]]; then
  echo "== from source, with $(python3 --version)"
  python3 -m venv source
  # As in tools/build_wheel.sh, for ccache.
  CCACHE_BASEDIR=$scratch TMPDIR=$scratch SKBUILD_BUILD_DIR=build CMAKE_CXX_COMPILER_LAUNCHER=ccache \
    CXX=${CXX:-c++} CMAKE_ARGS="-DGRAPHOPT_WERROR=ON ${CMAKE_ARGS:-}" \
    CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
    source/bin/pip install --quiet "git+file://$root"
  use source
fi
echo "the wheel works"
