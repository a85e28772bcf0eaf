#!/usr/bin/env bash
# Tests the nginx module in a real nginx on loopback, with a root master and unprivileged workers.
# Usage: nginx.sh NGINX_BINARY MODULE_FILE [GO_TEST_FLAG...]
# Only root can start such a server. So for any other user, the tests run under sudo, and fail without it.
set -euo pipefail
nginx_binary=$(realpath "$1")
module_file=$(realpath "$2")
shift 2
cd "$(dirname "$0")/nginx"

as_root=()
if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
        echo "FAILED: the nginx tests need root for nginx's master, but the user ID is $EUID and sudo is not installed" >&2
        exit 1
    fi
    echo "Running the nginx tests with sudo, because nginx's master must be root"
    as_root=(sudo)
fi

work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
go test -c -o "$work_directory/nginx.test"
"${as_root[@]}" env NGINX_BINARY="$nginx_binary" NGINX_MODULE="$module_file" \
    ../../scripts/with-redis.sh "$work_directory/nginx.test" -test.parallel=4 -test.timeout=5m "$@"
