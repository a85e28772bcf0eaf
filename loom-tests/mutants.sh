#!/usr/bin/env bash
# Breaks each protocol on purpose, in a copy of the tree, and fails unless the named model notices.
# With an argument, it tries only the faults whose description or model has that text.
# shellcheck disable=SC2317 # The lists call these functions.
set -euo pipefail
cd "$(dirname "$0")/.."

copy=build/mutants
mkdir -p "$copy"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy"
loom() { (cd "$copy" && LOOM_DEEP=1 cargo test --locked --profile loom -p limitry-loom "$@" >log 2>&1); }
missed=0
only=${1:-}
models=()

# mutant WHAT MODEL FILE OLD NEW
mutant() {
    [[ "$1 $2" == *"$only"* ]] || return 0
    local source
    source=$(<"$3")
    [[ $source == *"$4"* ]] || { echo "$3 no longer has: $4" && exit 1; }
    models+=("$2")
    printf '%s\n' "${source/"$4"/"$5"}" >"$copy/$3"
    loom --no-run || { cat "$copy/log" && exit 1; }
    if loom -- "$2"; then
        echo "MISSED: $1 ($2)"
        missed=1
    else
        echo "caught: $1 ($2)"
    fi
    cp "$3" "$copy/$3"
}

for list in loom-tests/mutants/*.sh; do
    # shellcheck source=/dev/null
    source "$list"
done

# A model that fails with no fault would seem to catch every one.
((${#models[@]})) || { echo "no fault has the text \"$only\"" && exit 1; }
(cd "$copy" && cargo test --locked --profile loom -p limitry-loom -- "${models[@]}" >log 2>&1) ||
    { grep -A2 'panicked at' "$copy/log" | head && echo "a model fails with no fault" && exit 1; }

exit "$missed"
