#!/usr/bin/env bash
# Installs the toolchain for a Linux platform, and runs a command with it in the environment.
# Usage: cross.sh PLATFORM COMMAND...
# PLATFORM is linux-amd64 or linux-arm64, with the suffix -musl for that C library.
set -euo pipefail
IFS=- read -r _ GOARCH libc <<<"$1"
case $GOARCH in
amd64) cpu=x86_64 ;;
arm64) cpu=aarch64 ;;
*) echo "unknown PLATFORM '$1', expected linux-amd64 or linux-arm64, with an optional -musl" >&2 && exit 1 ;;
esac

export GOARCH CGO_ENABLED=1 GOFLAGS=${libc:+-tags=$libc} TRIPLE=$cpu-unknown-linux-${libc:-gnu}
export CC=$cpu-linux-${libc:-gnu}-gcc LD=$cpu-linux-gnu-ld AR=$cpu-linux-gnu-ar OBJCOPY=$cpu-linux-gnu-objcopy
# The command that runs a program built for PLATFORM.
export RUN=env
if [[ $cpu != "$(uname -m)" ]]; then
    RUN=qemu-$cpu
    [[ $libc ]] || export QEMU_LD_PREFIX=/usr/$cpu-linux-gnu
fi
scripts/setup.sh cargo "$cpu-linux-gnu-gcc" "$CC" "$TRIPLE" >&2
shift
"$@"
