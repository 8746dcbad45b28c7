#!/usr/bin/env bash
# Installs a wheel of the working tree, and then the last commit by git, each in a new virtual
# environment outside the checkout, and uses them. Through ccache, both builds take most of their
# objects from a finished release build.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh
install_missing git python3-venv python3-dev "${build_packages[@]}"

root=$PWD
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch" "$root/build-wheel"' EXIT
unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1 CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
# The release preset's flags and name for the compiler, and a build folder as deep as its own.
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_ARGS="-DGRAPHOPT_WERROR=ON ${CMAKE_ARGS:-}"
export CXX=${CXX:-c++} SKBUILD_BUILD_DIR=build-wheel
cp examples/fp8_mlp.pt2 tools/use_package.py "$scratch"
cd "$scratch"

use() {
  "$1/bin/python" use_package.py fp8_mlp.pt2
  "$1/bin/graphopt" verify fp8_mlp.pt2 --device cpu | tail -n 1
}

python3 -m venv from-wheel
CCACHE_BASEDIR=$root from-wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
rm -rf "$root/build-wheel"
from-wheel/bin/pip install --quiet dist/graphopt-*.whl
use from-wheel

python3 -m venv from-git
CCACHE_BASEDIR=$scratch TMPDIR=$scratch from-git/bin/pip install --quiet "git+file://$root"
use from-git
echo "the wheel and the installation by git work"
