cmake_minimum_required(VERSION 4.4)
project(service C)

include(FetchContent)
FetchContent_Declare(limitry GIT_REPOSITORY ${LIMITRY_URL} GIT_TAG ${LIMITRY_COMMIT})
FetchContent_MakeAvailable(limitry)

add_executable(service ../c/main.c)
target_link_libraries(service PRIVATE limitry::shared)
