#!/usr/bin/env bash
# Tests that the pre-forking example's workers share one limit, across worker kills and a server restart.
# Usage: prefork.sh PROGRAM
set -euo pipefail -m
work=$(mktemp -d)
server=
trap '[[ -z $server ]] || kill -KILL -- "-$server"; rm -rf "$work"' EXIT

start_server() {
    rm -f "$work/port" && mkfifo "$work/port"
    "$1" 0 "$work/limits" 'token-bucket 10/day' >"$work/port" &
    server=$!
    disown
    read -r port <"$work/port"
}
# assert_served EXPECTED_COUNT REQUEST_COUNT: sends REQUEST_COUNT requests, of which EXPECTED_COUNT must get status 200.
assert_served() {
    local served=0 status
    for ((request = 0; request < $2; request++)); do
        exec 3<>"/dev/tcp/127.0.0.1/$port"
        echo 'GET / HTTP/1.0' >&3
        read -r _ status _ <&3
        [[ $status == 429 ]] || { [[ $status == 200 ]] && served=$((served + 1)); }
    done
    ((served == $1)) || { echo "FAILED: $served of $2 requests were served, expected $1" && exit 1; }
}

start_server "$1"
assert_served 4 4
read -ra workers <"/proc/$server/task/$server/children" || true
kill -KILL "${workers[@]}"
sleep 0.2
assert_served 6 40
kill -KILL -- "-$server"
start_server "$1"
assert_served 0 40
echo "3 passed, 0 failed"
