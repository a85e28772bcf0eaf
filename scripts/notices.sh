#!/usr/bin/env bash
# Maintains capi/notices/NOTICE-*, the licence notices of the third-party code in the libraries and the command.
# Usage: notices.sh check|write
# `check` needs only cargo, and fails if the files do not match Cargo.lock and the Rust version.
# `write` regenerates them. It installs cargo-about, Rust's source and Debian's musl if they are missing.
set -euo pipefail
cd "$(dirname "$0")/.."
notices=$PWD/capi/notices

report_stale_file() { echo "capi/notices/$1 is out of date: $2. Run \`make notices\`." >&2 && exit 1; }

# check_crates FILE PACKAGE: FILE must list every crate that PACKAGE links, and only versions that Cargo.lock has.
check_crates() {
    local listed linked locked difference targets
    mapfile -t targets < <(printf -- '--target=%s\n' {x86_64,aarch64}-unknown-linux-{gnu,musl})
    listed=$(sed -n 's/^Crate: //p' "$notices/$1" | sort -u)
    linked=$(cargo tree --quiet --locked -p "$2" "${targets[@]}" --edges normal,no-proc-macro --prefix none |
        awk 'NF && $1 !~ /^limitry/ { print $1, $2 }' | sort -u)
    locked=$(awk -F'"' '/^name = / { name = $2 } /^version = "/ { print name, "v" $2 }' Cargo.lock | sort -u)
    difference=$(comm -13 <(echo "$listed") <(echo "$linked") | xargs)
    [[ -z $difference ]] || report_stale_file "$1" "it lacks $difference"
    difference=$(comm -23 <(echo "$listed") <(echo "$locked") | xargs)
    [[ -z $difference ]] || report_stale_file "$1" "Cargo.lock lacks $difference"
    # cargo-about only warns about a stale checksum, and then prints a generic licence text.
    grep -q BoringSSL "$notices/$1" || report_stale_file "$1" "it lacks AWS-LC's notices, so update the checksums in about.toml"
    echo "ok: $1 covers the $(wc -l <<<"$linked") crates that $2 links"
}

check_notices() {
    local rust_version
    check_crates NOTICE-library.txt limitry-capi
    check_crates NOTICE-command.txt limitry-cli
    rust_version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    grep -qF "standard library of Rust $rust_version." "$notices/NOTICE-rust-std.txt" ||
        report_stale_file NOTICE-rust-std.txt "it is not from Rust $rust_version"
    echo "ok: NOTICE-rust-std.txt is from Rust $rust_version"
}

# print_crate_licences MANIFEST ARGUMENT...
print_crate_licences() {
    cargo about generate --frozen --fail --config "$notices/about.toml" --manifest-path "$@" "$notices/template.hbs" | tr -d '\r'
}

# print_section TITLE: prints a heading in the format of template.hbs, and then the standard input.
print_section() {
    printf '=%.0s' {1..80} && printf '\n%s\n' "$1" && printf -- '-%.0s' {1..80} && printf '\n\n'
    cat && echo
}

write_notices() {
    local rust_docs rust_source
    command -v cargo-about >/dev/null || cargo install --locked --features cli cargo-about@0.9.3
    rustup component add rust-src
    scripts/setup.sh "$(uname -m)-linux-musl-gcc"
    cargo fetch --locked
    rust_docs=$(rustc --print sysroot)/share/doc/rust
    rust_source=$(rustc --print sysroot)/lib/rustlib/src/rust

    {
        printf 'The limitry libraries are built from these Rust crates.\n\n'
        print_crate_licences capi/Cargo.toml
    } >"$notices/NOTICE-library.txt"
    {
        printf 'The limitry command is built from these Rust crates.\n\n'
        print_crate_licences cli/Cargo.toml
    } >"$notices/NOTICE-command.txt"
    {
        printf 'The limitry libraries and command contain the standard library of Rust %s.\n\n' "$(rustc --version | cut -d' ' -f2)"
        sed -n '/<h2 id="in-tree-files"/,/<h2 id="out-of-tree/ { /<h2/d; s/<[^>]*>//g; s/^ *//; /./p }' "$rust_docs/COPYRIGHT-library.html" |
            print_section "The standard library's copyright holders"
        print_section "Unicode's tables in core" <"$rust_docs/licenses/Unicode-3.0.txt"
        print_section "backtrace" <"$rust_source/library/backtrace/LICENSE-MIT"
        print_section "compiler-builtins" <"$rust_source/library/compiler-builtins/LICENSE.txt"
        # COPYRIGHT-library.html omits some of the crates that std links, such as addr2line and miniz_oxide.
        (cd "$rust_source/library" && RUSTC_BOOTSTRAP=1 print_crate_licences std/Cargo.toml --features 'backtrace panic-unwind')
    } >"$notices/NOTICE-rust-std.txt"
    print_section "For musl, the limitry libraries and command contain LLVM's libunwind." \
        <"$rust_source/src/llvm-project/libunwind/LICENSE.TXT" >"$notices/NOTICE-libunwind.txt"
    print_section "For musl, the limitry command contains the musl C library." \
        </usr/share/doc/musl/copyright >"$notices/NOTICE-musl.txt"
}

case ${1:-} in
check) check_notices ;;
write)
    write_notices
    check_notices
    ;;
*) echo "unknown mode '${1:-}', expected check or write" >&2 && exit 1 ;;
esac
