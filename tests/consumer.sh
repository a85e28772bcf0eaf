#!/usr/bin/env bash
# Installs limitry as a consumer would, outside the checkout, and runs a program in each language. Tests both
# the archives of `make dist` and an install from a git URL.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
programs=$checkout/tests/consumer

scripts/setup.sh redis-server
command -v ninja >/dev/null || scripts/setup.sh ninja-build

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PKG_CONFIG_PATH CARGO_TARGET_DIR MAKEFLAGS CGO_CFLAGS
# CMake passes this path to cargo. With another value, cargo would compile the C dependencies again.
CC=$(command -v cc)
export CC
strict=(-Wall -Wextra -pedantic -Werror)
passed=0

report_pass() { echo "ok: $1" && passed=$((passed + 1)); }
report_failure() { echo "FAILED: $1" >&2 && exit 1; }
# assert_decisions NAME COMMAND...: passes if the command prints two admissions and then a denial.
assert_decisions() {
    [[ $("${@:2}") == $'served\nserved\nrefused' ]] || report_failure "$1"
    report_pass "$1"
}
# assert_error NAME TEXT COMMAND...: passes if the command fails, and its output contains TEXT.
assert_error() {
    local output
    if output=$("${@:3}" 2>&1) || [[ $output != *"$2"* ]]; then report_failure "$1: $output"; fi
    report_pass "$1"
}
# assert_notices NAME DIRECTORY: passes if DIRECTORY has the notices of the code that the library links.
assert_notices() {
    local crate
    for crate in redis aws-lc-sys std; do
        grep -qs "^Crate: $crate v" "$2"/NOTICE-{library,rust-std}.txt || report_failure "$1: no notice for $crate"
    done
    report_pass "$1"
}
assert_statically_linked() { [[ $(ldd "$1") != *limitry* ]] || report_failure "$1 needs a limitry library to run"; }
# create_go_service DIRECTORY MODULE: creates a Go module in DIRECTORY that uses the limitry module at path MODULE.
create_go_service() {
    mkdir "$1"
    cp "$programs/go/main.go" "$1"
    go -C "$1" mod init service 2>/dev/null
    go -C "$1" mod edit -require limitry@v0.0.0 -replace "limitry=$2"
}

# Copy the working tree into a new repository, so that uncommitted changes are tested too.
mkdir "$work/origin"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$work/origin"
cd "$work"
git -C origin init --quiet
git -C origin add --all
git -C origin -c user.name=test -c user.email=test@localhost commit --quiet --message test

# Install from the packed archives, in a directory other than the prefix that they were built for.
for archive in "$checkout"/build/dist/*.tar.gz; do tar -xzf "$archive"; done
prefix=$work/limitry
read -ra static < <(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs limitry)
read -ra shared < <(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs limitry-shared)

# The test programs use the newest standards. The headers must also compile in older code that includes them.
cc -std=c99 "${strict[@]}" -fsyntax-only -x c "$prefix/include/limitry.h"
c++ -std=c++17 "${strict[@]}" -fsyntax-only -x c++ "$prefix/include/limitry.h" "$prefix/include/limitry.hpp"
c++ -std=c++20 "${strict[@]}" -fsyntax-only -x c++ "$prefix/include/limitry.hpp"
report_pass "the headers compile alone"

for library in liblimitry.a liblimitry.so; do
    nm --defined-only --extern-only --just-symbols "$prefix/lib/$library" >symbols
    if grep -v '^limitry_' symbols || ! grep -q limitry_run symbols; then report_failure "$library has other exports"; fi
done
[[ $(readelf -SW "$prefix/lib/liblimitry.a") == *.gcc_except_table* ]] || report_failure "the archive has no exception tables, so it cannot catch a panic"
[[ $(readelf -d "$prefix/lib/liblimitry.so") == *'soname: [liblimitry.so.1]'* ]] || report_failure "no SONAME"
report_pass "only limitry_* is exported"
"$prefix/bin/limitry" check "$checkout/examples/mos/rules.toml" >/dev/null || report_failure "the command"
report_pass "the command"
assert_notices "the archive's licence notices" "$prefix/share/doc/limitry"

cc -std=c23 -O2 "${strict[@]}" "$programs/c/main.c" "${static[@]}" -Wl,--gc-sections -s -o static
assert_statically_linked static
assert_decisions "C, static, $(($(stat -c %s static) / 1024)) KB stripped" ./static
cc "$programs/c/main.c" "${shared[@]}" -o shared
assert_decisions "C, shared" env LD_LIBRARY_PATH="$prefix/lib" ./shared

cc -shared -fPIC "$programs/c/main.c" "${static[@]}" -o plugin.so
cc "${strict[@]}" "$programs/link/unload.c" -ldl -lpthread -o unload
assert_decisions "a plugin is unloaded before its thread ends" ./unload ./plugin.so
cc -shared -fPIC "${strict[@]}" "$programs/link/threads.c" "${static[@]}" -o threads-static.so
cc -shared -fPIC "$programs/link/threads.c" "${shared[@]}" -Wl,-rpath,"$prefix/lib" -o threads-shared.so
for plugin in ./threads-*.so; do
    for thread in watcher leases redis guard; do
        THREAD=$thread ./unload "$plugin" || report_failure "$plugin is unloaded after its $thread thread"
        THREAD=$thread LEAK=1 ./unload "$plugin" || report_failure "$plugin is unloaded during its $thread thread"
    done
    report_pass "$plugin is unloaded with each kind of thread"
done

for lto in off fat; do
    rustc --edition 2024 --crate-type staticlib -O -C lto=$lto "$programs/link/other_library.rs" -o other_library.a
    cc "${strict[@]}" "$programs/link/other_library.c" other_library.a "${static[@]}" -o first
    cc "${strict[@]}" "$programs/link/other_library.c" "${static[@]}" other_library.a -o second
    if ./first && ./second; then report_pass "linked with another Rust archive with LTO $lto"; else report_failure "linked with another Rust archive"; fi
done

for target in limitry shared; do
    cp -R "$programs/cpp" "cmake-$target"
    sed -i "s/limitry::limitry/limitry::$target/" "cmake-$target/CMakeLists.txt"
    cmake -S "cmake-$target" -B "cmake-$target/build" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
    cmake --build "cmake-$target/build" >/dev/null
    assert_decisions "C++, with CMake's limitry::$target" "cmake-$target/build/service"
done

cc -std=c23 "${strict[@]}" "$checkout/ffi-examples/c/event_loop.c" "${static[@]}" -o event-loop
assert_decisions "C in an event loop, with Redis" "$checkout/scripts/with-redis.sh" timeout 60 ./event-loop
pkg-config --exists libuv || "$checkout/scripts/setup.sh" libuv1-dev
c++ -std=c++23 "${strict[@]}" "$checkout/ffi-examples/cpp/event_loop.cpp" "${static[@]}" -luv -o event-loop
assert_decisions "C++ coroutines in libuv, with Redis" "$checkout/scripts/with-redis.sh" timeout 60 ./event-loop

create_go_service packed ../limitry-go
go -C packed mod vendor
mv limitry-go gone
assert_notices "the vendored Go module's licence notices" packed/vendor/limitry
PKG_CONFIG=false go -C packed build
assert_statically_linked packed/service
assert_decisions "Go, packed and vendored, with no pkg-config" packed/service
assert_error "Go without cgo" "set_CGO_ENABLED_to_1" env CGO_ENABLED=0 go -C packed build
assert_error "Go for another platform" "is_packed_for" env GOARCH=riscv64 go -C packed build

# Install from a git URL.
git clone --quiet "file://$work/origin" source
# Like CC, this must be the same for every cargo build, so it overrides the Makefile's value.
export PKG_CONFIG_PATH=$work/moved/lib/pkgconfig
make_install=(make -C source --silent install PKG_CONFIG_PATH="$PKG_CONFIG_PATH")
"${make_install[@]}" PREFIX="$work/installed here" 2>/dev/null
mv "installed here" moved
moved/bin/limitry --version >/dev/null || report_failure "the installed command"
read -ra static < <(pkg-config --cflags --libs limitry)
cc "$programs/c/main.c" "${static[@]}" -o c
assert_decisions "C, installed and moved" ./c
c++ -std=c++23 "$programs/cpp/main.cpp" "${static[@]}" -o cpp
assert_decisions "C++, installed and moved" ./cpp
create_go_service installed ../source/go
go -C installed build
assert_statically_linked installed/service
assert_decisions "Go, installed and moved" installed/service

assert_notices "the installed licence notices" moved/share/doc/limitry

# Build from source in a CMake project. Both builds reuse the cargo build of `make install`.
cmake_options=(-DLIMITRY_CARGO_TARGET_DIR="$work/source/target" -DCMAKE_CXX_FLAGS=-pedantic-errors)
mkdir -p "subdirectory project/third_party"
cp "$programs/cpp/main.cpp" "$programs/cmake-subdirectory/CMakeLists.txt" "subdirectory project"
ln -s "$work/source" "subdirectory project/third_party/limitry"
cmake -S "subdirectory project" -B "subdirectory project/build" "${cmake_options[@]}" >/dev/null
cmake --build "subdirectory project/build" >/dev/null
assert_statically_linked "subdirectory project/build/service"
assert_decisions "C++, with CMake's add_subdirectory" "subdirectory project/build/service"
touch before-rebuild
cmake --build "subdirectory project/build" >/dev/null
[[ before-rebuild -nt "subdirectory project/build/service" ]] || report_failure "a second CMake build links again"
report_pass "a second CMake build changes nothing"

cmake -G Ninja -S "$programs/cmake-fetch" -B fetch "${cmake_options[@]}" \
    -DLIMITRY_URL="file://$work/origin" -DLIMITRY_COMMIT="$(git -C origin rev-parse HEAD)" >/dev/null 2>fetch.log ||
    report_failure "FetchContent: $(<fetch.log)"
# Cargo compares modification times, and the new clone has the same contents as `source`.
find fetch/_deps/limitry-src -exec touch --reference=origin/Cargo.toml {} +
cmake --build fetch >fetch.log || report_failure "FetchContent: $(<fetch.log)"
[[ $(ldd fetch/service) == *"$work/fetch/"*liblimitry.so.1* ]] || report_failure "limitry::shared is not the library from source"
assert_decisions "C, with CMake's FetchContent and limitry::shared" fetch/service
assert_error "CMake for another platform" "only for the host" cmake -S source -B cross -DCMAKE_SYSTEM_NAME=Linux

echo 'a later build' >marker
objcopy --add-section .later=marker source/build/prefix/lib/liblimitry.a
"${make_install[@]}" PREFIX="$work/moved" 2>/dev/null
go -C installed build
grep -q 'a later build' installed/service || report_failure "Go links a stale library after a new install"
report_pass "Go after a new install"

sed -i 's/\(INTERFACE_ID 0x\)[0-9a-f]*/\10/' source/go/internal/native/interface_id.h
assert_error "Go with another version's install" "of another version" go -C installed build
sed -i 's/\(INTERFACE_ID 0x\)[0-9a-f]*/\10/' moved/include/limitry.h
assert_error "Go with another version's archive" "of another version" go -C installed run .

cargo new --quiet --vcs none rust
cp "$programs/rust/src/main.rs" rust/src
(cd rust && cargo add --quiet limitry --git "file://$work/origin" && cargo build --quiet)
assert_decisions "Rust, from a git URL" rust/target/debug/rust

echo "$passed passed, 0 failed"
