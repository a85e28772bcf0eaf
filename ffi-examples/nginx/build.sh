#!/usr/bin/env bash
# Builds the module for Debian's or Ubuntu's nginx. pkg-config must be able to find limitry.
# Usage: build.sh OUTPUT_FILE [SOURCE_DIRECTORY]
# SOURCE_DIRECTORY has the files of the package nginx-dev, and is /usr/share/nginx/src by default.
set -euo pipefail

if (($# < 1 || $# > 2)); then
    echo "usage: build.sh OUTPUT_FILE [SOURCE_DIRECTORY]" >&2
    exit 2
fi
output_file=$1
source_directory=$(realpath -m "${2:-/usr/share/nginx/src}")
if [[ ! -f $source_directory/conf_flags ]]; then
    echo "build.sh: $source_directory/conf_flags does not exist; install the package nginx-dev" >&2
    exit 1
fi

build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT
# configure writes to its working directory, and does not quote the module's path.
ln -s "$source_directory"/{auto,configure,src} "$build_directory"
ln -s "$(realpath "$(dirname "$0")")" "$build_directory/limitry"

# conf_flags sets NGX_CONF_FLAGS to the options that the packaged nginx was configured with.
# shellcheck source=/dev/null
source "$source_directory/conf_flags"
if ! (
    cd "$build_directory" &&
        ./configure "${NGX_CONF_FLAGS[@]}" --add-dynamic-module=limitry \
            --with-cc-opt='-std=gnu23 -O2 -flto -fstack-protector-strong' \
            --with-ld-opt='-O2 -flto -Wl,-z,relro,-z,now' &&
        make -f objs/Makefile modules
) >"$build_directory/log" 2>&1; then
    tail -n 40 "$build_directory/log" >&2
    exit 1
fi
# install replaces the file, whereas cp would overwrite the code of an nginx that has it loaded.
install -D -m 644 "$build_directory/objs/ngx_http_limitry_module.so" "$output_file"
