#!/usr/bin/env bash
# Sets up, builds and runs the tests.
#
#   tools/test.sh [release|sanitize] [CTEST_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."

preset=${1:-release}
source tools/packages.sh
install_missing graphviz chromium
tools/setup.sh "$preset"
ctest --preset "$preset" --parallel "$(nproc)" --no-tests=error "${@:2}"
