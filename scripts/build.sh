#!/usr/bin/env bash
# Builds the library and the command for one platform, and installs them in PREFIX. Run it under cross.sh.
# Usage: build.sh VERSION PREFIX
set -euo pipefail
target_directory=${CARGO_TARGET_DIR:-target}

if [[ $TRIPLE == "$(rustc --print host-tuple)" ]]; then
    cargo=(env -u CC -u AR cargo build)
else
    linker=CARGO_TARGET_$(tr a-z- A-Z_ <<<"$TRIPLE")_LINKER
    cargo=(env "$linker=${TRIPLE%%-*}-linux-gnu-gcc" cargo build --target "$TRIPLE")
    target_directory+=/$TRIPLE
fi
# In one cargo invocation, the library's dependencies would get the features that the command enables.
for package in limitry-capi limitry-cli; do "${cargo[@]}" --locked --release -p $package; done
# musl has no unwinder, so Rust's goes into the archive.
[[ $TRIPLE == *-gnu ]] || export UNWINDER
UNWINDER=$(rustc --print target-libdir --target "$TRIPLE")/self-contained/libunwind.a
scripts/stage.sh "$target_directory/release/liblimitry_capi.a" "$@"
mkdir "$2/bin"
"$OBJCOPY" --strip-all "$target_directory/release/limitry" "$2/bin/limitry"
