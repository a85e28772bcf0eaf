#!/usr/bin/env bash
# Installs each named tool that is missing, after printing what it will install.
# Usage: setup.sh TOOL...
set -euo pipefail

packages=()
components=()
targets=()
for tool in "$@"; do
    case $tool in
    rustfmt) cargo fmt --version >/dev/null 2>&1 || components+=(rustfmt) ;;
    lib*-dev | zlib1g-dev) [[ $(dpkg-query -Wf '${db:Status-Status}' "$tool" 2>/dev/null) == installed* ]] || packages+=("$tool") ;;
    tzdata) [[ -d /usr/share/zoneinfo/Europe ]] || packages+=(tzdata) ;;
    *-unknown-linux-*) [[ -d $(rustc --print target-libdir --target "$tool") ]] || targets+=("$tool") ;;
    clippy) cargo clippy --version >/dev/null 2>&1 || components+=(clippy) ;;
    *)
        command -v "$tool" >/dev/null && continue
        case $tool in
        cargo) echo "Rust 1.100 or later is needed: see https://rustup.rs" >&2 && exit 1 ;;
        go) echo "Go 1.27 or later is needed: see https://go.dev/dl" >&2 && exit 1 ;;
        python3) echo "Python 3.15 or later is needed: see https://www.python.org/downloads" >&2 && exit 1 ;;
        cc) packages+=(gcc libc6-dev) ;;
        c++) packages+=(g++) ;;
        promtool) packages+=("$(apt-cache pkgnames promtool 2>/dev/null | grep -x promtool || echo prometheus)") ;;
        aarch64-linux-gnu-gcc) packages+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross) ;;
        x86_64-linux-gnu-gcc) packages+=(gcc-x86-64-linux-gnu libc6-dev-amd64-cross) ;;
        aarch64-linux-musl-gcc) packages+=(musl-dev:arm64) ;;
        x86_64-linux-musl-gcc) packages+=(musl-dev:amd64) ;;
        qemu-*-static) packages+=(qemu-user-static) ;;
        qemu-*) packages+=(qemu-user) ;;
        objcopy | objdump) packages+=(binutils) ;;
        *) packages+=("$tool") ;;
        esac
        ;;
    esac
done

if ((${#components[@]})); then
    echo "Installing with rustup: ${components[*]}"
    rustup component add "${components[@]}"
fi
if ((${#targets[@]})); then
    echo "Installing with rustup: ${targets[*]}"
    rustup target add "${targets[@]}"
fi
if ((${#packages[@]})); then
    if ! command -v apt-get >/dev/null; then
        echo "Please install: ${packages[*]}" >&2
        exit 1
    fi
    echo "Installing with apt-get: ${packages[*]}"
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    apt=("${as_root[@]}" apt-get -qq)
    for package in "${packages[@]}"; do
        [[ $package != *:* ]] || "${as_root[@]}" dpkg --add-architecture "${package#*:}"
    done
    "${apt[@]}" update
    "${apt[@]}" install --yes --no-install-recommends "${packages[@]}"
fi
