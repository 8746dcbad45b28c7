#!/usr/bin/env bash
# Builds one wheel for Python 3.12 and later, which carries the libraries that it needs but for
# NVIDIA's, and prints its path. Through ccache, most objects come from a finished release build.
#
#   tools/build_wheel.sh OUT_DIR
#
# GRAPHOPT_WHEEL names one that it has built already, which it then only copies.
set -euo pipefail
if (($# != 1)); then
  echo "usage: $0 OUT_DIR" >&2
  exit 2
fi
mkdir -p "$1"
out=$(realpath "$1")
if [[ -n ${GRAPHOPT_WHEEL:-} ]]; then
  cp "$GRAPHOPT_WHEEL" "$out"
  echo "$out/$(basename "$GRAPHOPT_WHEEL")"
  exit
fi
cd "$(dirname "$0")/.."
source tools/packages.sh
exec 3>&1 >&2
install_missing "${build_packages[@]}"

python=$(tools/dev/python_env.sh wheel)
PATH=$(dirname "$python"):$PATH
unset PYTHONPATH
# ccache needs the release preset's flags and name for the compiler, and a folder as deep as its own.
scratch=$(mktemp -d -p "$PWD" build-wheel.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
CCACHE_BASEDIR=$PWD CMAKE_CXX_COMPILER_LAUNCHER=ccache CXX=${CXX:-c++} SKBUILD_BUILD_DIR=$scratch \
  CMAKE_ARGS="-DGRAPHOPT_WERROR=ON ${CMAKE_ARGS:-}" \
  CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
  pip wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation \
  --wheel-dir "$scratch/plain" .
cd "$scratch"

# auditwheel gives each library a name of its own, and drops the run paths that leave the wheel.
# OpenMP must keep its name to be shared with PyTorch: see python/graphopt/_libraries.py.
openmp=libgomp.so.1
auditwheel repair --exclude "$openmp" --exclude 'libcu*' --exclude 'libnv*' \
  --zip-compression-level 0 --wheel-dir repaired plain/*.whl 2>repair.log || { cat repair.log; exit 1; }
wheel unpack --dest unpacked repaired/*.whl >/dev/null
tree=$(echo unpacked/*)
install -D "$("${CXX:-c++}" -print-file-name="$openmp")" "$tree/graphopt/lib/$openmp"

# The licences of what is carried, and of what is compiled in.
info=$(echo "$tree"/*.dist-info)
packages=(libgomp1 libcli11-dev libxbyak-dev rapidjson-dev)
for library in "$tree"/graphopt.libs/*; do
  owner=$(dpkg-query --search "*-linux-gnu/$(basename "$library" | sed -E 's/-[0-9a-f]{8}\.so/.so/')")
  packages+=("${owner%%:*}")
done
for package in "${packages[@]}"; do
  install -D -m 644 "/usr/share/doc/$package/copyright" "$info/licenses/$package"
done
cp "$(dirname "$python")"/../lib/python*/site-packages/nanobind-*.dist-info/licenses/LICENSE \
  "$info/licenses/nanobind"
# Debian's files refer to these for the full texts.
grep -rhoE '/usr/share/common-licenses/[[:alnum:].-]*[[:alnum:]]' "$info/licenses" | sort -u |
  xargs cp --target-directory "$info/licenses"

mkdir packed
wheel pack --dest-dir packed "$tree" >/dev/null
name=$(basename packed/*.whl)
mv "packed/$name" "$out"
echo "$out/$name" >&3
