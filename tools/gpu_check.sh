#!/usr/bin/env bash
# Packs build/gpu_check.tar.gz, which checks and times the CUDA back end on a machine that has a GPU,
# Python 3.12 and PyTorch, and no network. docs/gpu-check.md says how to use it.
#
#   tools/gpu_check.sh [FOLDER_OF_CASES...]
set -euo pipefail

die() {
  echo "gpu_check.sh: $*" >&2
  exit 1
}

folders=()
for folder in "$@"; do
  [[ -d $folder && -n $(find -L "$folder" -name case.json -print -quit) ]] ||
    die "no case in $folder"
  folders+=("$(realpath "$folder")")
done
cd "$(dirname "$0")/.."

archive=build/gpu_check.tar.gz
max_bytes=$((50 << 20))
programs=(build/bin/graphopt_tests build/lib/libgraphopt_stand_in.so)

tools/setup.sh release
[[ -f ${programs[1]} ]] || die "the GPU check needs the CUDA Toolkit, 13.0 or later"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
stage=$scratch/gpu_check
mkdir -p "$stage"/{bin,lib,bench,python/tests}

wheel=$(tools/build_wheel.sh "$stage/wheels")
python=$(tools/dev/python_env.sh wheel)
"$python" -m pip download --quiet --disable-pip-version-check \
  --only-binary=:all: --dest "$stage/wheels" --constraint python/tests/requirements.txt pytest torchao

# The tests take the libraries that the wheel carries, once that is installed in site/.
cp "${programs[@]}" "$stage/bin"
strip "$stage"/bin/*
"$(dirname "$python")/patchelf" --force-rpath \
  --set-rpath "\$ORIGIN/../lib:\$ORIGIN/../site/graphopt.libs:\$ORIGIN/../site/graphopt/lib" "$stage"/bin/*
carried=$(python3 -m zipfile --list "$wheel" | grep -oE '^graphopt(\.libs|/lib)/\S+')
while read -r name path; do
  [[ -f $path ]] || die "$name is missing"
  if copy=$(grep -m 1 -E "/${name%%.so*}(-[0-9a-f]{8})?\.so" <<<"$carried"); then
    ln -s "../site/$copy" "$stage/lib/$name"
  elif [[ ! $name =~ ^lib(c|m|mvec|z|gcc_s|stdc\+\+)\.so ]]; then
    cp -L "$path" "$stage/lib/$name"
  fi
done < <(ldd "${programs[@]}" | awk '$2 == "=>" { print $1, $3 }' | sort -u)

cp -r tools/dev/gpu_check/. tests/fixtures examples/fp8_mlp.pt2 "$stage"
cp -r bench/compare_jobs.py bench/comparison "$stage/bench"
cp python/tests/{conftest,compiling,experts,llama,on_cuda,torch_on_stand_in,test_cuda*}.py "$stage/python/tests"
for folder in "${folders[@]}"; do
  copy=$stage/corpus/$(basename "$folder")
  [[ ! -e $copy ]] || die "two folders are named $(basename "$folder")"
  mkdir -p "$stage/corpus"
  cp -rL "$folder" "$copy"
done
chmod -R u+w "$stage"

tar -C "$scratch" --exclude=__pycache__ --owner=0 --group=0 -czf "$scratch/archive" gpu_check
size_bytes=$(stat -c %s "$scratch/archive")
((size_bytes < max_bytes)) ||
  die "the archive would be $size_bytes bytes, and the limit is $max_bytes: give fewer folders"
mv "$scratch/archive" "$archive"
echo "Packed $archive, $size_bytes bytes. Nothing has been checked yet."
echo "On a machine with a GPU: tar xzf gpu_check.tar.gz && gpu_check/run.sh tests RESULTS"
