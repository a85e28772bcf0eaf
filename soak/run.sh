#!/usr/bin/env bash
# Runs the named parts of `make soak`, or all of them. SOAK_SECONDS is the duration of `mixed`. The other timed parts take a fifth.
set -euo pipefail
cd "$(dirname "$0")/.."
long_seconds=${SOAK_SECONDS:-600}
short_seconds=$((long_seconds / 5))
target_directory=${CARGO_TARGET_DIR:-target}
sanitizer_flags='-Zsanitizer=address --cfg limitry_sanitized'
host=$(rustc --print host-tuple)

run_nightly_cargo() {
    rustup toolchain list | grep -q '^nightly' || rustup toolchain install nightly --profile minimal
    cargo +nightly "$@"
}

run_sanitizer() {
    RUSTFLAGS=$sanitizer_flags CARGO_TARGET_DIR=$target_directory/sanitizer run_nightly_cargo test --locked --target "$host" \
        -p limitry -p limitry-capi --all-features --lib --tests
}

run_fuzzers() {
    local flags="$sanitizer_flags -Cpasses=sancov-module --cfg fuzzing" option name
    for option in level=4 inline-8bit-counters pc-table trace-compares; do
        flags+=" -Cllvm-args=-sanitizer-coverage-$option"
    done
    for name in parsers calls; do
        RUSTFLAGS=$flags CARGO_TARGET_DIR=$target_directory/fuzz run_nightly_cargo build --locked --target "$host" -p "limitry-fuzz-$name"
    done
    for name in rule file forwarded host calls; do
        mkdir -p "build/fuzz/$name"
        cp examples/mos/rules.toml "build/fuzz/$name"
        "$target_directory/fuzz/$host/debug/fuzz-$name" "build/fuzz/$name" -max_total_time="$short_seconds" -timeout=10 \
            -dict=soak/parsers/words.dict -artifact_prefix="build/fuzz/$name-" 2>"build/fuzz/$name.log" ||
            { tail -60 "build/fuzz/$name.log" && exit 1; }
        echo "fuzz: $name, $(tail -1 "build/fuzz/$name.log")"
    done
}

(($#)) || set -- mixed flood spike suspension kills outages shedding loom sanitizer fuzz
for part; do
    case $part in
    sanitizer) run_sanitizer ;;
    fuzz) run_fuzzers ;;
    loom) LOOM_DEEP=1 cargo test --locked --profile loom -p limitry-loom ;;
    mixed) cargo run --quiet --locked --release -p limitry-soak -- mixed "$long_seconds" ;;
    *) cargo run --quiet --locked --release -p limitry-soak -- "$part" "$short_seconds" ;;
    esac
done
