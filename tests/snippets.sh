#!/usr/bin/env bash
# Every line of a C, C++, Go or CMake snippet in the docs must be a line of a program that CI runs. The
# Rust snippets are doctests.
set -euo pipefail
cd "$(dirname "$0")/.."

trim_lines() { sed 's/^[[:space:]]*//; /^$/d'; }
snippets=$(awk '/^```(c|cpp|go|cmake)$/ { inside = 1; next } /^```/ { inside = 0 } inside' README.md docs/*.md | trim_lines)
programs=$(find tests/consumer ffi-examples capi/tests/c go -type f -exec cat {} + | trim_lines)
if grep -vxFf <(echo "$programs") <<<"$snippets"; then
    echo "The lines above are in the docs, but in no program that is tested."
    exit 1
fi
echo "$(wc -l <<<"$snippets") passed, 0 failed"
