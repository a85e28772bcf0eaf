#!/usr/bin/env bash
# Tests that each replay program gives the same outputs and errors.
# Usage: replay.sh PROGRAM...
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
passed=0 failed=0

# assert_result STATUS TEXT ARGUMENT...: runs $program, which must exit with STATUS. If STATUS is 0, standard output
# must equal TEXT. Otherwise standard error must contain TEXT.
assert_result() {
    local status=0 expected_status=$1 expected_text=$2
    shift 2
    "$program" "$@" >"$work/out" 2>"$work/err" || status=$?
    if ((status == expected_status)) && { ((status == 0)) && [[ $(<"$work/out") == "$expected_text" ]] ||
        { ((status != 0)) && grep -qF -- "$expected_text" "$work/err"; }; }; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1))
        printf '%s %s: exit %s, expected %s and:\n%s\nbut got:\n' "$program" "$*" "$status" "$expected_status" "$expected_text"
        head -c 600 "$work/out" "$work/err"
    fi
}

write_trace() { printf '%b' "$1" >"$work/trace"; }

documented_output=$(sed -n '/^\$ limitry replay/,/^```/p' docs/command.md | sed '1d;$d')
per_request_output=$'allow 1 0\ndelay 0 250000000\ndeny 0 250000000\nnever 2 0\nallow 0 0'

for program in "$@"; do
    assert_result 0 "$documented_output" "token-bucket 2/s burst 5" examples/api.trace

    for text in \
        '1700000000 a\n1700000000.25 a\n1700000000.25 a 1\n1700000001 b 3\n1700000001 b 2\n' \
        '\xef\xbb\xbf# saved on Windows\r\n1700000000.\ta\r\n\r\n 1700000000.2500000009  a \r\n1700000000.1 a 01\r\n1700000001 \xff 3\r\n1700000001 \xff 2'; do
        write_trace "$text"
        assert_result 0 "$per_request_output" --each "leaky-bucket 2/s" "$work/trace"
    done

    write_trace '1 g\n1 f\n1 e\n1 d\n1 cc\n1 c\n1 g\n'
    assert_result 0 "7 requests: 0 allowed, 0 delayed, 7 refused$(printf '\n%8d refused  %s' 2 g 1 c 1 cc 1 d 1 e)" "fixed-window 0/s" "$work/trace"
    write_trace ''
    assert_result 0 "0 requests: 0 allowed, 0 delayed, 0 refused" "token-bucket 1/s" "$work/trace"
    write_trace "1 $(printf '%065534d' 0)\n"
    assert_result 0 "allow 0 0" --each "token-bucket 1/s" "$work/trace"

    while IFS='|' read -r line expected_error; do
        write_trace "1 a\n\n$line\n2 a\n"
        assert_result 1 "$work/trace:3: $expected_error" "token-bucket 1/s" "$work/trace"
    done <<END
1700000000|expected UNIX_SECONDS KEY [COST]
1 a 2 b|expected UNIX_SECONDS KEY [COST]
# a comment\r1 a\r2 a|a carriage return
noon a|the time is not
-1 a|the time is not
+1 a|the time is not
1,5 a|the time is not
1.5.2 a|the time is not
1.0000000001x a|the time is not
1700000000000 a|the time is not
1\0 a|the time is not
1 a -1|the cost is not
1 a 1.5|the cost is not
1 a 18446744073709551616|the cost is not
1 $(printf '%065535d' 0)|the line is longer
END
    assert_result 1 "/dev/zero:1: the line is longer" "token-bucket 1/s" /dev/zero
    assert_result 1 "$work/missing" "token-bucket 1/s" "$work/missing"
    assert_result 1 "$work" "token-bucket 1/s" "$work"
    assert_result 1 '"fortnight"' "token-bucket 1/fortnight" "$work/trace"
    assert_result 2 "usage:" --each "token-bucket 1/s"
done

echo "$passed passed, $failed failed"
((failed == 0))
