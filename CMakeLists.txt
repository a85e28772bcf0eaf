# Builds the C library from source, for a project that uses add_subdirectory or FetchContent. It defines the targets of
# find_package(limitry): limitry::limitry is the static library, and limitry::shared is the shared one.

cmake_minimum_required(VERSION 4.4)

if(CMAKE_CURRENT_SOURCE_DIR PATH_EQUAL CMAKE_CURRENT_BINARY_DIR)
  message(FATAL_ERROR "limitry's build directory is its source directory, where CMake would overwrite the Makefile. Pass -B.")
endif()

file(STRINGS Cargo.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" VERSION "${version_line}")
project(limitry VERSION ${VERSION} LANGUAGES C)

if(CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "limitry builds from source only for the host, but CMAKE_CROSSCOMPILING is set. Instead, "
                      "run `make dist-all`, unpack that platform's archive, and use find_package(limitry).")
endif()

find_program(LIMITRY_CARGO cargo HINTS ENV CARGO_HOME "$ENV{HOME}/.cargo" PATH_SUFFIXES bin REQUIRED
  DOC "The cargo program, of Rust 1.100 or later")
set(LIMITRY_CARGO_TARGET_DIR "${CMAKE_CURRENT_BINARY_DIR}/cargo" CACHE PATH
  "Cargo's target directory, which several build directories can share")

file(STRINGS capi/package/soversion soversion)
if(APPLE)
  set(SONAME "liblimitry.${soversion}.dylib")
else()
  set(SONAME "liblimitry.so.${soversion}")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml capi/package/soversion)

set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
set(cargo_archive "${LIMITRY_CARGO_TARGET_DIR}/release/liblimitry_capi.a")

# Cargo tracks the Rust sources, so it runs in every build. Every CMake configuration gets the optimised library.
add_custom_target(limitry_cargo_build
  COMMAND "${CMAKE_COMMAND}" -E env "CC=${CMAKE_C_COMPILER}"
    "${LIMITRY_CARGO}" build --locked --release --package limitry-capi --target-dir "${LIMITRY_CARGO_TARGET_DIR}"
  BYPRODUCTS "${cargo_archive}"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  JOB_SERVER_AWARE TRUE USES_TERMINAL VERBATIM)

add_custom_command(
  OUTPUT "${prefix}/lib/liblimitry.a" "${prefix}/lib/${SONAME}"
  COMMAND "${CMAKE_COMMAND}" -E env "CC=${CMAKE_C_COMPILER}"
    bash scripts/stage.sh "${cargo_archive}" "${VERSION}" "${prefix}"
  DEPENDS "${cargo_archive}" include/limitry.h include/limitry_internal.h scripts/stage.sh
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  VERBATIM)
add_custom_target(limitry_libraries ALL DEPENDS "${prefix}/lib/liblimitry.a" "${prefix}/lib/${SONAME}")
add_dependencies(limitry_libraries limitry_cargo_build)

include(capi/package/limitry-targets.cmake)
limitry_add_targets("${CMAKE_CURRENT_SOURCE_DIR}/include" "${prefix}/lib" "${SONAME}" GLOBAL)
add_dependencies(limitry::limitry limitry_libraries)
add_dependencies(limitry::shared limitry_libraries)
