#!/usr/bin/env bash
# Tests one platform's packed archives as a consumer would use them. Run it under cross.sh and with-redis.sh.
# Usage: platform.sh PLATFORM ARCHIVE_DIRECTORY [all]
# With `all`, it also runs the C and the Go tests on that platform.
set -euo pipefail
platform=$1 archive_directory=$PWD/$2 checkout=$PWD
programs=$checkout/tests/consumer

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
scripts/setup.sh go pkg-config "$RUN"
cd "$work"
tar -xzf "$archive_directory"/limitry-[0-9]*-"$platform".tar.gz
tar -xzf "$archive_directory"/limitry-go-*.tar.gz
read -ra flags < <(PKG_CONFIG_PATH=limitry/lib/pkgconfig pkg-config --cflags --libs limitry)
passed=0

report_pass() { echo "ok: $platform: $1" && passed=$((passed + 1)); }
report_failure() { echo "FAILED: $platform: $1" >&2 && exit 1; }
# assert_output NAME EXPECTED COMMAND...: passes if the command prints EXPECTED.
assert_output() { if [[ $("${@:3}") == "$2" ]]; then report_pass "$1"; else report_failure "$1"; fi; }
# list_needed_libraries PROGRAM: omits the loader, and libm, whose presence depends on the processor.
list_needed_libraries() { readelf -d "$1" | sed -n 's/.*Shared library: \[\(.*\)\]/\1/p' | grep -v '^ld-linux\|^libm\.' | sort | xargs; }

"$CC" "$programs/c/main.c" "${flags[@]}" -o c
assert_output "a C program" $'served\nserved\nrefused' "$RUN" ./c
"$CC" -DLIMITRY_NO_INLINE "$programs/c/main.c" "${flags[@]}" -o no-inline
assert_output "the exported copies of the inline functions" $'served\nserved\nrefused' "$RUN" ./no-inline

assert_output "the command" "/dev/stdin: ok" "$RUN" limitry/bin/limitry check /dev/stdin <<<'[limit]'

expected_notices='NOTICE-command.txt NOTICE-library.txt NOTICE-rust-std.txt'
[[ $platform != *-musl ]] || expected_notices='NOTICE-command.txt NOTICE-library.txt NOTICE-libunwind.txt NOTICE-musl.txt NOTICE-rust-std.txt'
assert_output "the licence notices" "$expected_notices" env -C limitry/share/doc/limitry sh -c 'echo NOTICE-*'
[[ $platform != *-musl || -s limitry-go/NOTICE-libunwind.txt ]] || report_failure "the Go module lacks the unwinder's notice"

mkdir service
cp "$programs/scratch/main.go" service
go -C service mod init service 2>/dev/null
go -C service mod edit -require limitry@v0.0.0 -replace limitry=../limitry-go
go -C service build
assert_output "a Go program" 'allow redis <nil>' "$RUN" service/service "$REDIS_URL"

if [[ $platform == *-musl ]]; then
    assert_output "the C and Go programs link only musl" 'libc.so libc.so' echo "$(list_needed_libraries c)" "$(list_needed_libraries service/service)"
    mkdir -p root/etc
    echo '127.0.0.1 redis.test' >root/etc/hosts
    go -C service build -ldflags '-extldflags -static' -o ../root/service
    "$CC" -static "$programs/c/main.c" "${flags[@]}" -o root/c
    in_empty_root=(unshare --map-root-user --root root)
    if [[ $RUN != env ]]; then
        "$checkout/scripts/setup.sh" "$RUN-static"
        cp "$(command -v "$RUN-static")" root/qemu
        in_empty_root+=(/qemu)
    fi
    assert_output "static C, in an empty root" $'served\nserved\nrefused' "${in_empty_root[@]}" /c
    assert_output "static Go, in an empty root, finds Redis by name" 'allow redis <nil>' \
        "${in_empty_root[@]}" /service "${REDIS_URL/127.0.0.1/redis.test}"
    cp -R "$programs/panic" service
    go -C service build -ldflags '-extldflags -static' -o ../panic ./panic
    assert_output "static Go catches a panic" 'limitry: a bug in limitry was caught' "$RUN" ./panic
    if GOFLAGS='' go -C service build 2>errors || ! grep -q 'musl' errors; then report_failure "a Go build without the musl tag did not fail with an explanation"; fi
    report_pass "a missing tag is explained"
else
    assert_output "the C program's shared libraries" 'libc.so.6 libgcc_s.so.1' list_needed_libraries c
    assert_output "the Go program's shared libraries" 'libc.so.6' list_needed_libraries service/service
fi

if [[ ${3:-} == all ]]; then
    for name in limiter guard shared registry fork host; do
        # Debian's cross compilers know C23 by its draft's name.
        "$CC" -std=c2x "$checkout/capi/tests/c/$name.c" "${flags[@]}" -o "$name"
        # QEMU cannot start a thread in the child of a process that has several.
        [[ $RUN == env ]] && speed=() || speed=(slow)
        "$checkout/scripts/with-redis.sh" "$RUN" "./$name" "${speed[@]}" || report_failure "$name.c"
        report_pass "$name.c"
    done
    go -C limitry-go test -count=1 -exec "$RUN" ./... || report_failure "the Go tests"
    report_pass "the Go tests"
fi
echo "$passed passed, 0 failed"
