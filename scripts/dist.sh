#!/usr/bin/env bash
# Packs each platform's install prefix, and one Go module with the static libraries of all of them.
# Usage: dist.sh VERSION OUTPUT_DIRECTORY PLATFORM=PREFIX...
set -euo pipefail
version=$1 output_directory=$2
shift 2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -rf "$output_directory"
mkdir -p "$output_directory"

cp -R go "$work/limitry-go"
rm -r "$work/limitry-go/frameworktest"
cp LICENSE-* "$work/limitry-go"
# `go mod vendor` copies every file in a package's directory, but no subdirectory without Go source.
native=$work/limitry-go/internal/native
cp include/*.h "$native"
rm -f "$native/installed.h"

links='' constraint='' names=''
for pair in "$@"; do
    platform=${pair%%=*} prefix=${pair#*=}
    cp -RP "$prefix" "$work/limitry"
    tar -czf "$output_directory/limitry-$version-$platform.tar.gz" -C "$work" limitry
    rm -r "$work/limitry"

    cp "$prefix/lib/liblimitry.a" "$native/liblimitry-$platform.a"
    IFS=- read -r os arch libc <<<"$platform"
    # `go mod vendor` keeps the files in a module's root whose names start with LICENSE or NOTICE.
    cp "$prefix"/share/doc/limitry/NOTICE-{library,rust-std}.txt "$work/limitry-go"
    [[ -z $libc ]] || cp "$prefix/share/doc/limitry/NOTICE-libunwind.txt" "$work/limitry-go"
    tags=$os,$arch
    [[ $* != *-musl=* ]] || tags+=,${libc:-!musl}
    links+="// #cgo $tags LDFLAGS: -L\${SRCDIR} -llimitry-$platform"$'\n'
    constraint+="${constraint:+ && }!(${tags//,/ \&\& })" names+=_${platform//-/_}
done

cat >"$native/link.go" <<END
package native

// The checksum is here because Go's build cache does not look at the archives.

// #cgo CFLAGS: -DLIMITRY_ARCHIVES=$(cat "$native"/*.a | cksum | cut -d' ' -f1)
$links// #cgo LDFLAGS: -lpthread -ldl -lm
// #cgo linux LDFLAGS: -static-libgcc
// #cgo musl CFLAGS: -DLIMITRY_MUSL
// #include <stdlib.h>
// #if $([[ $* == *-musl=* ]] && echo 1 || echo 0) && defined(__GLIBC__) == defined(LIMITRY_MUSL)
// #error "limitry needs \`-tags musl\` with musl, as on Alpine, and only there"
// #endif
import "C"
END
cat >"$native/platform.go" <<END
//go:build $constraint

package native

var _ = this_copy_of_limitry_is_packed_for${names}_only
END

(($# == 1)) || platform=all
tar -czf "$output_directory/limitry-go-$version-$platform.tar.gz" -C "$work" limitry-go
ls "$output_directory"/*
