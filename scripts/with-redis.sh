#!/usr/bin/env bash
# Starts a temporary Redis on a free loopback port, runs a command, and stops Redis.
# Usage: with-redis.sh COMMAND...
# The command gets REDIS_URL and REDIS_PID in its environment. REDIS_SERVER selects another server program.
set -euo pipefail

work=$(mktemp -d)
REDIS_PID=
trap 'kill -KILL "$REDIS_PID" 2>/dev/null || true; rm -rf "$work"' EXIT
for _ in {1..20}; do
    port=$((RANDOM % 9000 + 2000))
    : >"$work/log"
    "${REDIS_SERVER:-redis-server}" --port $port --bind 127.0.0.1 --dir "$work" --save '' >"$work/log" &
    REDIS_PID=$!
    disown
    while kill -0 $REDIS_PID 2>/dev/null; do
        if grep -q 'Ready to accept' "$work/log"; then
            export REDIS_PID REDIS_URL=redis://127.0.0.1:$port
            "$@"
            exit
        fi
        sleep 0.02
    done
done
cat "$work/log" >&2
exit 1
