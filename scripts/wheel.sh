#!/usr/bin/env bash
# Builds a wheel with the libraries that it needs inside.
# Usage: wheel.sh PYTHON_TOOLS_FOLDER OUTPUT_FOLDER
set -euo pipefail
tools=$1 output=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$tools/python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" "$(cd "$(dirname "$0")/.." && pwd)"
PATH=$tools:$PATH auditwheel repair --wheel-dir "$output" "$scratch"/*.whl
