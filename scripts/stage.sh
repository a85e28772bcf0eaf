#!/usr/bin/env bash
# Creates a relocatable install prefix from cargo's static library.
# Usage: stage.sh ARCHIVE VERSION PREFIX
# CC, LD, OBJCOPY and AR select another platform's tools. UNWINDER names an unwinder archive to link in.
set -euo pipefail
archive=$1 version=$2 prefix=$3
# Increment the SONAME version when a struct's layout changes or an export is removed.
abi=$(<capi/package/soversion)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -rf "$prefix"
mkdir -p "$prefix"/{include,lib/pkgconfig,lib/cmake/limitry,share/doc/limitry}
sed -nE 's/^[A-Za-z][A-Za-z0-9_ ]*[ *](limitry_[a-z0-9_]+)\(.*/\1/p' include/*.h | sort -u >"$work/exports"
# The header's inline functions are exported too, for bindings from other languages.
"${CC:-cc}" -O2 -fPIC -fno-semantic-interposition -DLIMITRY_INLINE= -x c -c include/limitry.h -o "$work/inline.o"

# Cargo's archive holds Rust's standard library, whose symbols would clash with those of any other Rust
# archive. So it is linked into one object with only what the exports need, and only the exports stay global.
if [[ $(uname) == Darwin ]]; then
    soname=liblimitry.$abi.dylib link=liblimitry.dylib
    sed -i '' 's/^/_/' "$work/exports"
    cc -r -nostdlib "$work/inline.o" -Wl,-force_load,"$archive" -Wl,-exported_symbols_list,"$work/exports" -o "$work/limitry.o"
    cc -dynamiclib -Wl,-dead_strip -install_name "@rpath/$soname" "$work/limitry.o" -o "$prefix/lib/$soname"
else
    soname=liblimitry.so.$abi link=liblimitry.so
    mapfile -t roots < <(sed 's/^/--require-defined=/' "$work/exports")
    inputs=("$work/inline.o" "$archive")
    if [[ ${UNWINDER:-} ]]; then
        "${CC:-cc}" -O2 -fPIC -Wall -Wextra -c capi/package/frames.c -o "$work/frames.o"
        inputs=("$work/frames.o" "${inputs[@]}" "$UNWINDER")
    fi
    # Without --force-group-allocation, the final link would pick another archive's copy of the unwinder's
    # personality routine, and a panic would crash.
    "${LD:-ld}" -r --gc-sections --force-group-allocation "${roots[@]}" "${inputs[@]}" -o "$work/combined.o"
    # ld turns a weak reference from discarded code into a strong one, so its binding is restored. Otherwise another
    # Rust archive's weak reference to the same symbol would fail to link with a libc that lacks it.
    readelf --symbols --wide "${inputs[@]}" |
        awk '$5 == "WEAK" && $7 == "UND" { weak[$8] } $5 == "GLOBAL" { strong[$8] }
            END { for (name in weak) if (!(name in strong)) print name }' >"$work/weak"
    "${OBJCOPY:-objcopy}" --keep-global-symbols="$work/exports" --weaken-symbols="$work/weak" --strip-debug \
        --remove-section=.llvmbc --remove-section=.llvmcmd "$work/combined.o" "$work/limitry.o"
    "${CC:-cc}" -shared -Wl,--eh-frame-hdr,--gc-sections,-z,defs,-soname,"$soname" "$work/limitry.o" -lpthread -ldl -lm -o "$prefix/lib/$soname"
fi
ZERO_AR_DATE=1 "${AR:-ar}" rcs "$prefix/lib/liblimitry.a" "$work/limitry.o"
ln -s "$soname" "$prefix/lib/$link"

cp -R include/. "$prefix/include"
cp LICENSE-* capi/notices/NOTICE-{library,command,rust-std}.txt "$prefix/share/doc/limitry"
[[ -z ${UNWINDER:-} ]] || cp capi/notices/NOTICE-{libunwind,musl}.txt "$prefix/share/doc/limitry"
cp capi/package/limitry-targets.cmake "$prefix/lib/cmake/limitry"
for template in capi/package/*.in; do
    name=$(basename "$template" .in)
    [[ $name == *.pc ]] && subdirectory=pkgconfig || subdirectory=cmake/limitry
    sed "s/@VERSION@/$version/; s/@SONAME@/$soname/" "$template" >"$prefix/lib/$subdirectory/$name"
done
