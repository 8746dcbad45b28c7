#!/usr/bin/env bash
# Makes the environment of the Python tests, unless it is up to date, and prints its interpreter.
# GRAPHOPT_PYTHON names one of your own instead, which must have PyTorch and the requirements.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

if [[ -n ${GRAPHOPT_PYTHON:-} ]]; then
  command -v "$GRAPHOPT_PYTHON" || {
    echo "GRAPHOPT_PYTHON: there is no $GRAPHOPT_PYTHON" >&2
    exit 1
  }
  exit
fi

torch=2.14.1
requirements=python/tests/requirements.txt
env=${XDG_CACHE_HOME:-$HOME/.cache}/graphopt/python-env

# Each marker is written last, so that an interrupted installation is repeated.
{
  if [[ $(cat "$env/torch-version" 2>/dev/null) != "$torch" ]]; then
    rm -rf "$env"
    if command -v micromamba >/dev/null; then
      micromamba create --quiet --yes --prefix "$env" --channel conda-forge \
        python=3.13 "pytorch-cpu=$torch" pip
    else
      echo "There is no micromamba, so PyTorch comes from PyPI, with gigabytes of CUDA libraries."
      install_missing python3-venv python3-dev
      python3 -m venv "$env"
      "$env/bin/python" -m pip install --quiet --disable-pip-version-check "torch==$torch"
    fi
    echo "$torch" >"$env/torch-version"
  fi
  if ! cmp -s "$requirements" "$env/requirements.txt"; then
    "$env/bin/python" -m pip install --quiet --disable-pip-version-check \
      --root-user-action ignore --requirement "$requirements"
    cp "$requirements" "$env/requirements.txt"
  fi
} >&2
echo "$env/bin/python"
