#!/usr/bin/env bash
# Tests that a program can call every function of the headers through the libraries' symbols alone.
# Usage: abi.sh PREFIX
set -euo pipefail
prefix=$(realpath "$1")
cd "$(dirname "$0")/.."
example=$PWD/ffi-examples/python/rate_limit.py
scripts/setup.sh cc pkg-config python3

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
read -ra flags < <(pkg-config --cflags --libs limitry)
passed=0

report_pass() { echo "ok: $1" && passed=$((passed + 1)); }
report_failure() { echo "FAILED: $1" >&2 && exit 1; }
# assert_matches NAME PATTERN TEXT: passes if all of TEXT matches the regular expression PATTERN.
assert_matches() { if [[ $3 =~ ^$2$ ]]; then report_pass "$1"; else report_failure "$1: got '$3', expected '$2'"; fi; }

# GCC lists the declarations, independently of the pattern that scripts/stage.sh finds them with.
gcc -fsyntax-only -aux-info prototypes -x c "$prefix/include/limitry_internal.h"
sed -nE 's|^/\* [^*]*/limitry(_internal)?\.h:[^*]*\*/ [^(]*[ *]([A-Za-z0-9_]+) \(.*|\2|p' prototypes | sort -u >declared
grep -qx limitry_check declared || report_failure "limitry_check is not among the declared functions"
for library in liblimitry.a liblimitry.so; do
    nm --defined-only --extern-only --just-symbols "$prefix/lib/$library" | sort >exported
    diff declared exported || report_failure "the exports of $library (>) differ from the declared functions (<)"
    report_pass "$library exports exactly the $(wc -l <declared) declared functions"
done

sed -n '/^ \*     #include <limitry.h>/,/^ \*     }/s/^ \*//p' "$prefix/include/limitry.h" >example.c
cc -std=c99 -Wall -Wextra -pedantic -Werror -O2 -c example.c -o inlined.o "${flags[0]}"
cc -std=c99 -Wall -Wextra -pedantic -Werror -O2 -c example.c -o called.o "${flags[0]}" -DLIMITRY_NO_INLINE
assert_matches "limitry_check is inlined by default" 0 "$(nm -u inlined.o | grep -cw limitry_check)"
assert_matches "limitry_check is called with LIMITRY_NO_INLINE" 1 "$(nm -u called.o | grep -cw limitry_check)"
for program in inlined called; do
    cc "$program.o" "${flags[@]}" -o "$program"
    assert_matches "the header's example, $program" $'served\nserved\nrefused' "$("./$program")"
done

library=$prefix/lib/liblimitry.so.1
assert_matches "Python checks requests" "limitry $(pkg-config --modversion limitry)
alice: served, 1 left
alice: served, 0 left
alice: refused, retry in 3[56][0-9][0-9] s
bob: served, 1 left" "$(python3 "$example" "$library" 'token-bucket 1/hour burst 2' alice alice alice bob)"
if python3 "$example" "$library" 'token-bukcet 1/s' alice >/dev/null 2>errors; then report_failure "Python accepts a bad rule"; fi
assert_matches "Python reads an error message" '.*token-bukcet.*' "$(<errors)"

echo "$passed passed, 0 failed"
