#!/usr/bin/env bash
# Checks the format, the lints and the types of the Python example. Installs ruff and mypy in build/python-tools.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/build/python-tools

scripts/setup.sh python3
cd ffi-examples/python
if ! cmp -s pyproject.toml "$tools/pyproject.toml"; then
    echo "Installing with pip, in build/python-tools: mypy ruff"
    python3 -m venv --clear "$tools"
    "$tools/bin/pip" install --quiet --disable-pip-version-check --group lint
    cp pyproject.toml "$tools"
fi
"$tools/bin/ruff" format --no-cache --diff
"$tools/bin/ruff" check --no-cache
"$tools/bin/mypy" --cache-dir "$tools/mypy-cache" .
