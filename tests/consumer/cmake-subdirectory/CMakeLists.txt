cmake_minimum_required(VERSION 4.4)
project(service CXX)

add_subdirectory(third_party/limitry)
add_executable(service main.cpp)
target_link_libraries(service PRIVATE limitry::limitry)
