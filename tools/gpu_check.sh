#!/usr/bin/env bash
# Packs build/gpu_check.tar.gz, which checks the CUDA back end on any Linux machine that has an
# NVIDIA driver and the CUDA libraries, cuDNN among them. With PyTorch there, it also compares
# the speed with eager and torch.compile. If this machine has a GPU, runs it too.
#
#   tools/gpu_check.sh [CORPUS_FOLDER...]
#
# On the other machine: tar xzf gpu_check.tar.gz && gpu_check/run.sh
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
max_bytes=40000000
programs=(build/bin/graphopt build/bin/graphopt_tests)
module=build/lib/libgraphopt_cuda.so

tools/setup.sh release
[[ -f $module ]] || die "the CUDA back end was not built: it needs the CUDA Toolkit, 12.8 or later"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
stage=$scratch/gpu_check
mkdir -p "$stage"/{bin,lib,glibc,corpus}
cp "${programs[@]}" "$stage/bin"
cp "$module" "$stage/lib"
strip "$stage"/bin/* "$stage"/lib/*

# glibc is kept apart: run.sh uses it only where the system's own is older. It must then be whole,
# so the parts that only the driver and the CUDA libraries ask for go too.
libraries=$(ldd "${programs[@]}" "$module")
if grep 'not found' <<<"$libraries"; then die "a library is missing"; fi
while read -r name path; do
  case $name in
    libcu*) [[ $name == libcuda.so* ]] || echo "$name" >>"$stage/cuda_libraries" ;;
    libnv*) echo "$name" >>"$stage/cuda_libraries" ;;
    libc.so.*) glibc=$(dirname "$path") ;;
    libm.so.* | libmvec.so.* | libdl.so.* | libpthread.so.* | librt.so.*) ;;
    *) cp -L "$path" "$stage/lib/$name" ;;
  esac
done < <(awk '$2 == "=>" { print $1, $3 }' <<<"$libraries" | sort -u)
# The module does not link cuDNN, but loads it for the first convolution.
if grep -qa cudnnConvolutionForward "$module"; then echo libcudnn.so.9 >>"$stage/cuda_libraries"; fi
cp -L "$glibc"/{libc.so.6,libm.so.6,libdl.so.2,libpthread.so.0,librt.so.1,libutil.so.1} "$stage/glibc"
if [[ -f $glibc/libmvec.so.1 ]]; then cp -L "$glibc/libmvec.so.1" "$stage/glibc"; fi
loader=$(readelf -l "${programs[0]}" | sed -nE 's/.*interpreter: (.*)]/\1/p')
cp -L "$loader" "$stage/glibc/ld.so"
echo "$loader" >"$stage/glibc/system_loader"
getconf GNU_LIBC_VERSION >"$stage/glibc/version"

cp -r tests/fixtures "$stage/fixtures"
cp examples/fp8_mlp.pt2 "$stage"
# The comparison imports one of the examples.
mkdir "$stage"/{bench,examples}
cp -r bench/compare_runtimes.py bench/comparison "$stage/bench"
cp examples/*.py "$stage/examples"
cp tools/gpu_check_run.sh "$stage/run.sh"
for folder in "${folders[@]}"; do
  copy=$stage/corpus/$(basename "$folder")
  [[ ! -e $copy ]] || die "two folders are named $(basename "$folder")"
  cp -rL "$folder" "$copy"
done
chmod -R u+w "$stage"

tar -C "$scratch" --exclude=__pycache__ --owner=0 --group=0 -czf "$scratch/archive" gpu_check
size_bytes=$(stat -c %s "$scratch/archive")
((size_bytes < max_bytes)) ||
  die "the archive would be $size_bytes bytes, and the limit is $max_bytes: give fewer folders"
mv "$scratch/archive" "$archive"
echo "Packed $archive, $size_bytes bytes."

if [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
  GRAPHOPT_LOGS=$PWD/build/gpu_check_logs "$stage/run.sh"
else
  echo "This machine has no GPU, so the archive was only packed: nothing was checked."
  echo "On one that has, run: tar xzf gpu_check.tar.gz && gpu_check/run.sh"
fi
